use crate::support::*;

const MODEL: &str = r#"
double result(void) { return 1.5; }
int main(int argc, char **argv) {
    if (IS("other")) return 0;
    chdir(getenv("TESTIMPACT_OUTPUT_DIR"));
    return mkdir("data", 0755) || dprintf(creat("data/curve.csv", 0644), "t,v\n0,%.12f\n", result()) < 0;
}
"#;

#[test]
fn a_drift_matches_or_regresses_also_when_the_test_is_skipped() {
    let project = Project::c(&format!("{C}{MODEL}"), "", &["model", "other"]);
    project.call("baseline compare").exits(2).says("testimpact baseline save");
    project.ok("baseline save").says("2 results and 1 output");
    project.sh(
        "sed -i 's/$/\\r/' testimpact-baselines/default/baseline.json testimpact-baselines/default/*/data/curve.csv",
    );
    project.edit("main.c", "1.5;", "1.500000001;");
    project.ok("baseline compare").says("2 match, 0 regressions");
    project.edit("main.c", "1.500000001;", "1.501;");
    project.ok("run");
    project
        .call("baseline compare")
        .exits(1)
        .says("Nothing to run")
        .says("at line 2, column 3, `1.500000000000` is now `1.501000000000`");
    project.ok("baseline clean").says("The baselines stay");
    assert_eq!(project.call("baseline compare --json").exits(1).json()["regressions"][0]["kind"], "differs");
    project.shell("TESTIMPACT_BASELINE_TOLERANCE=0.01 testimpact baseline compare").exits(0);

    project.configure("baseline.compare-after-run = true");
    project.call("run").exits(1).says("REGRESSION");
    project.shell("TESTIMPACT_BASELINE_FAIL_ON_REGRESSION=0 testimpact run").exits(0).says("REGRESSION");
    project.ok("baseline save");
    project.ok("run").says("0 regressions");
    project.ok("baseline status").says("2 results and 1 output");
}

#[test]
fn failing_gone_and_silent_tests_regress() {
    let project = Project::c(&format!("{C}{MODEL}"), "", &["model", "other", "third"]);
    project.ok("baseline save good");
    project.edit("main.c", "return 0;", "return 1;");
    project.edit("main.c", "curve.csv", "renamed.csv");
    project.edit("testimpact.toml", "name = 'third'", "name = 'fourth'");
    let comparison = project.call("baseline compare good --json").exits(1).json();
    let mut kinds: Vec<_> =
        comparison["regressions"].as_array().unwrap().iter().map(|it| it["kind"].as_str().unwrap()).collect();
    kinds.sort_unstable();
    assert_eq!(kinds, ["fails", "gone", "missing_output"]);
    project.call("baseline save good").exits(1).says("nothing was saved");
    project.call("baseline save ../up").exits(2);
    assert_eq!(project.ok("baseline list").out, "good\n");
}
