//! What other programs read: JSON, JUnit and Markdown.

use crate::support::*;
use schemars::schema_for;
use serde_json::Value;
use testimpact_schemas::report::*;

fn schemas() -> Vec<(&'static str, Value)> {
    let all = [
        ("event", schema_for!(Event)),
        ("selection", schema_for!(Selection)),
        ("comparison", schema_for!(Comparison)),
        ("explanation", schema_for!(Explanation)),
        ("status", schema_for!(Status)),
        ("test-list", schema_for!(TestList)),
        ("build-list", schema_for!(BuildList)),
        ("build-details", schema_for!(BuildDetails)),
        ("export", schema_for!(Export)),
        ("coverage", schema_for!(Coverage)),
        ("baseline-comparison", schema_for!(BaselineComparison)),
        ("diagnosis", schema_for!(Diagnosis)),
    ];
    all.into_iter().map(|(name, schema)| (name, schema.to_value())).collect()
}

fn schema_path(name: &str) -> String {
    format!("{}/schemas/json/{name}.schema.json", env!("CARGO_MANIFEST_DIR"))
}

#[test]
fn the_schemas_have_not_drifted() {
    for (name, schema) in schemas() {
        crate::docs::assert_generated(&schema_path(name), &(serde_json::to_string_pretty(&schema).unwrap() + "\n"));
    }
}

fn validate(name: &str, value: &Value) {
    let (mut schemas, mut compiler) = (boon::Schemas::new(), boon::Compiler::new());
    let schema = compiler.compile(&schema_path(name), &mut schemas).unwrap();
    schemas.validate(value, schema).unwrap_or_else(|error| panic!("{error:#}\nin {value}"));
    assert!(schemas.validate(&serde_json::json!({ "event": "run_finished" }), schema).is_err());
}

const ODD_NAME: &str = "<b>&\"\u{1}|";

fn awkward() -> Project {
    let source = r#"int main(int c, char **v) { printf("<a>]]>&\x01\x1b[31m\xff\xef\xbf\xbf done"); return v[1][0] == '<' ? 1 : v[1][0] == 's' ? sleep(9) : 0; }"#;
    let project = Project::c(&format!("{C}{source}"), "", &["passes", "sleeps", "odd"]);
    project.edit(
        "testimpact.toml",
        "name = 'odd'\nprogram = 'out/main'\narguments = ['odd']",
        "name = \"<b>&\\\"\\u0001|\"\nprogram = 'out/main'\narguments = ['<']",
    );
    project
}

#[test]
fn every_answer_matches_its_schema() {
    let project = awkward();
    let mut events = project.call("run --json --timeout 0.5 --slow-after 0.1").exits(1).events();
    events.extend(project.ok("audit --json passes").events());
    let kinds: std::collections::BTreeSet<_> = events.iter().map(|event| event["event"].as_str().unwrap()).collect();
    assert_eq!(
        Vec::from_iter(kinds),
        ["audit_finished", "diagnostic", "run_finished", "run_started", "selection", "test_finished"]
    );
    events
        .iter()
        .chain([&serde_json::to_value(Event::FilesChanged { paths: vec!["a".into()] }).unwrap()])
        .for_each(|event| validate("event", event));
    project.ok("build add 1");
    for (schema, command) in [
        ("selection", "select"),
        ("build-list", "build add 2"),
        ("build-details", "build show 2"),
        ("comparison", "compare 1"),
        ("explanation", "why passes"),
        ("status", "status"),
        ("test-list", "who main"),
        ("test-list", "reset passes"),
        ("export", "export"),
        ("coverage", "coverage"),
        ("diagnosis", "doctor"),
    ] {
        validate(schema, &project.json(command));
    }
}

#[test]
fn junit_and_markdown_keep_text_as_text() {
    let project = awkward();
    project.ok("run passes");
    project.call("run --junit out/junit.xml --summary out/summary.md --timeout 0.2").exits(1);
    let text = project.read("out/junit.xml");
    let document = roxmltree::Document::parse(&text).unwrap();
    let child_of = |tag: &str| {
        document
            .descendants()
            .find(|node| node.has_tag_name(tag) && node.parent().unwrap().attribute("name") != Some("sleeps"))
            .unwrap()
    };
    assert!(child_of("skipped").attribute("message").unwrap().starts_with("not impacted"));
    assert_eq!(child_of("failure").parent().unwrap().attribute("name"), Some(&*ODD_NAME.replace('\u{1}', "")));
    assert!(child_of("failure").text().unwrap().starts_with("<a>]]>&"));
    let summary = project.read("out/summary.md");
    assert!(summary.contains("| 0 | 2 | 1 |") && !summary.contains("<b>"), "{summary}");
}

#[test]
fn a_closed_pipe_and_no_color() {
    let project = awkward();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(Said::of(project.command(PROGRAM).args(["run", "passes"]).stdout(writer)).exits(0).err, "");
    assert!(project.shell("CLICOLOR_FORCE=1 testimpact status").out.contains('\x1b'));
    assert!(!project.shell("CLICOLOR_FORCE=1 NO_COLOR=1 testimpact status").out.contains('\x1b'));
    project.shell("testimpact completions bash | bash -n").exits(0);
}
