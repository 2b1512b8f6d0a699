//! Builds, comparisons and the test plan.

use crate::support::*;
use serde_json::Value;

fn pairs(answer: &Value, state: Option<&str>) -> Vec<String> {
    let tests =
        answer["tests"].as_array().unwrap().iter().filter(|test| state.is_none_or(|state| test["state"] == state));
    let mut pairs: Vec<_> =
        tests.map(|test| format!("{} {}", names([test])[0], test["configuration"].as_str().unwrap())).collect();
    pairs.sort();
    pairs
}

#[test]
fn a_tester_compares_three_builds_in_two_configurations() {
    let project = Project::copy("calculator");
    project.write("Cargo.toml", &(project.read("Cargo.toml") + "[features]\nextra = []"));
    project.commit("Start on AB#1, in UTF-8");
    let run_both = || [project.ran(""), project.ran("--features extra")];
    run_both();
    project.ok("build add 41");

    project.edit("src/lib.rs", "a * b", "b * a");
    project.commit("Swap factors for #12");
    project.edit("src/lib.rs", "a.max(b)", "b.max(a)");
    project.commit("Finish #12 and CALC-7");
    project.ok("build add 42");
    project.ok("build use 42");
    project.sh("cargo clean");
    let comparison = project.json("compare 41");
    assert_eq!(pairs(&comparison, Some("passed")), ["multiplies test", "multiplies test+extra"]);
    assert_eq!(comparison["tests"][0]["last_passed"], "41");
    assert_eq!(comparison["tests"][0]["reasons"][0]["line"], 9);
    assert_eq!(names(comparison["unreached"].as_array().unwrap()), ["larger"]);
    let items = comparison["work_items"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| (it["id"].as_str().unwrap(), it["commits"].as_array().unwrap().len()));
    assert_eq!(items.collect::<Vec<_>>(), [("#12", 2), ("CALC-7", 1), ("AB#1", 1)]);

    project.ok("reset --recommended");
    project.ok("reset refuses_unknown --config test");
    let active = ["multiplies test", "multiplies test+extra", "refuses_unknown test"];
    assert_eq!(pairs(&project.json("status"), Some("active")), active);
    project.call("reset adds refuses_unkown").exits(2).says("refuses_unknown");
    project.call("build use 24").exits(2);
    project.sh("rm -r .testimpact/index");
    assert_eq!(pairs(&project.json("status"), Some("active")), active);
    assert_eq!(run_both(), [vec!["multiplies", "refuses_unknown"], vec!["multiplies"]]);
    assert_eq!(pairs(&project.json("status"), Some("passed")).len(), 12);

    project.write("tests/difference.txt", "5\n");
    project.edit("src/lib.rs", "    #[test]", "    #[test] fn new() {}\n    #[test]");
    project.commit("Expect more");
    project.ok("build add 43");
    project.call("build add 41").exits(2).says("already");
    assert_eq!(
        pairs(&project.json("compare 42 --in-use 43 --config test"), None),
        ["new test", "program_subtracts test"]
    );
    assert_eq!(listed(&project.json("compare 41 --in-use 43")).len(), 6);
    project.ok("build show 43").says("tests/difference.txt changed").says("never passed");
    project.call("run").exits(1);

    project.ok("reset adds --config test");
    project.ok("clean");
    let status = project.json("status");
    assert_eq!(
        [pairs(&status, Some("active")), pairs(&status, Some("failed"))],
        [["adds test"], ["program_subtracts test"]]
    );
    assert_eq!(project.json("build list")["builds"][1]["in_use"], true);
    assert_eq!(project.selected().len(), 7);
}

#[test]
fn a_developer_qualifies_a_commit_and_a_branch() {
    let project = Project::copy("calculator");
    project.commit("Start");
    project.sh("git checkout -qb feature");
    // The first run is on a changed tree, so the merge base has to be built in another folder.
    project.write("notes.txt", "");
    project.ok("run");
    project.edit("src/lib.rs", "a + b", "b + a");
    assert_eq!(project.ran(""), ["adds", "dispatches_add"]);
    project.edit("src/lib.rs", "a - b", "-b + a");
    assert_eq!(project.ran(""), ["program_subtracts", "subtracts"]);
    let before = project.sh("git status --porcelain; git for-each-ref; cksum .git/index");
    assert_eq!(project.ran("--since HEAD"), ["adds", "dispatches_add", "program_subtracts", "subtracts"]);
    assert_eq!(project.sh("cksum .git/index").trim(), before.lines().last().unwrap());

    project.commit("Reorder");
    project.edit("src/lib.rs", "a * b", "b * a");
    assert_eq!(project.ran("--since HEAD"), ["multiplies"]);
    let all_three = ["adds", "dispatches_add", "multiplies", "program_subtracts", "subtracts"];
    assert_eq!(project.ran("--since main"), all_three);
    project
        .ok("select --since main -v")
        .says("committed notes.txt")
        .says("modified  src/lib.rs")
        .says("relevant  src/lib.rs");

    project.sh("git worktree add -q ../main main && cd ../main && sed -i 's/_ => None/_ => Some(0)/' src/lib.rs && git commit -qam Moved");
    assert_eq!(project.ran("--since main"), all_three);
    assert_eq!(listed(&project.json("compare HEAD")), ["multiplies"]);
}

fn two_cases() -> Project {
    let source = "int left(void) { return 0; } int right(void) { return 0 * 1; } int main(int c, char **v) { return v[1][0] == 'l' ? left() : right(); }";
    Project::c(source, "", &["left", "right"])
}

#[test]
fn a_revision_that_cannot_be_used_selects_everything() {
    let project = two_cases();
    project.ok("run");
    let reason = |revision: &str| {
        let selection = project.json(&format!("select --since {revision}"));
        assert_eq!((selection["mode"].as_str().unwrap(), listed(&selection).len()), ("all", 2));
        selection["reason"].as_str().unwrap().to_owned()
    };
    assert!(reason("HEAD").contains("not in a git repository"));
    project.sh("git init -q -b main");
    assert!(reason("HEAD").contains("no commit"));
    project.edit("main.c", "int left", "nonsense nonsense left");
    project.commit("Broken");
    project.edit("main.c", "nonsense nonsense left", "int left");
    project.commit("Mended");
    assert!(reason("HEAD~").contains("does not build"));
    assert!(reason("gone").contains("git fetch"));
    project.sh("git clone -q --depth 1 file://$PWD ../shallow");
    project.shell("cd ../shallow && testimpact select --since HEAD~").exits(0).says("--unshallow");
    project.call("compare nonsense").exits(2);
}

#[test]
fn since_works_in_unusual_checkouts() {
    let project = two_cases();
    project.sh("mkdir ../inner && cd ../inner && git init -q && echo '#define ZERO 0' > zero.h && git add . && git commit -qm Zero");
    project.edit(
        "main.c",
        "int left(void) { return 0; }",
        "#include \"inner/zero.h\"\nint left(void) { return ZERO; }",
    );
    project.sh(
        "mkdir ../top && cp -R . ../top/sub && cd ../top && git init -q -b main && mkdir other && touch other/file",
    );
    project.sh("cd ../top && git -c protocol.file.allow=always submodule -q add ../inner sub/inner && git add -A && git commit -qm Start");
    project.sh("cd ../top && git worktree add -q --detach ../tree && cd ../tree && git -c protocol.file.allow=always submodule -q update --init");
    project.sh("cd ../top && git sparse-checkout set --sparse-index sub");
    for checkout in ["top", "tree"] {
        let inside = |script: &str| project.shell(&format!("cd ../{checkout}/sub && {script}")).exits(0);
        inside("sed -i 's/0 \\* 1/left()/' main.c && testimpact run");
        assert_eq!(listed(&inside("testimpact select --since HEAD --json").json()), ["right"], "{checkout}");
    }
}

#[test]
fn who_and_export() {
    let project = Project::copy("calculator");
    project.ok("run");
    for target in ["subtract", "calculator::subtract", "src/lib.rs:6"] {
        assert_eq!(listed(&project.json(&format!("who {target}"))), ["program_subtracts", "subtracts"]);
    }
    assert_eq!(listed(&project.json("who tests/difference.txt")), ["program_subtracts"]);
    assert_eq!(listed(&project.json("who src/lib.rs")).len(), 6);
    project.call("who subtrcat").exits(2).says("calculator::subtract");

    let exported = project.json("export multiplies");
    assert!(
        exported["tests"][0]["methods"]
            .as_array()
            .unwrap()
            .iter()
            .any(|it| it["name"] == "calculator::multiply" && it["line"] == 9)
    );
    project.ok("export --format xml -o out");
    let documents: Vec<_> = project.files("out").iter().map(|path| std::fs::read_to_string(path).unwrap()).collect();
    let reaches_add = |text: &&String| {
        roxmltree::Document::parse(text)
            .unwrap()
            .descendants()
            .any(|it| it.attribute("name") == Some("calculator::add"))
    };
    assert_eq!((documents.len(), documents.iter().filter(reaches_add).count()), (6, 2));
}
