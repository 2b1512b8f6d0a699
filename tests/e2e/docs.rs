//! Files that are generated from the code, and must not fall behind it.

use crate::support::*;
use std::process::Command;

/// With `E2E_UPDATE` set, writes the file instead.
pub fn assert_generated(path: &str, expected: &str) {
    if std::env::var_os("E2E_UPDATE").is_some() {
        std::fs::write(path, expected).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap() == expected,
        "{path} is out of date; run this test with E2E_UPDATE=1"
    );
}

fn help(words: &[&str]) -> String {
    Said::of(Command::new(PROGRAM).args(words).arg("-h").env_clear()).exits(0).out
}

/// Adds the help of a command and of those below it. The sections that many commands share are given once.
fn describe(words: &[&str], page: &mut String, shared: &mut Vec<String>) {
    let text = help(words);
    let mut sections: Vec<_> = text.trim_end().split("\n\n").map(str::to_owned).collect();
    for section in &mut sections {
        let heading = section.lines().next().unwrap().to_owned();
        if ["Output:", "Configuration:", "Cargo:", "Running:"].contains(&&*heading) {
            let whole = std::mem::replace(section, format!("{heading} see below"));
            shared.extend((!shared.iter().any(|known| known.starts_with(&heading))).then_some(whole));
        }
    }
    let commands = text.split("\n\n").filter_map(|section| section.strip_prefix("Commands:\n")).flat_map(str::lines);
    let commands: Vec<_> =
        commands.filter_map(|line| line.split_whitespace().next()).filter(|name| *name != "help").collect();
    if commands.is_empty() || words.is_empty() {
        let body = sections
            .join("\n\n")
            .replace("see below\n\n", "see below\n")
            .lines()
            .map(str::trim_end)
            .collect::<Vec<_>>()
            .join("\n");
        *page += &format!("\n## {}\n\n```text\n{body}\n```\n", [&["testimpact"], words].concat().join(" "));
    }
    commands.into_iter().for_each(|command| describe(&[words, &[command]].concat(), page, shared));
}

#[test]
fn the_command_reference_matches_help() {
    let (mut page, mut shared) = ("# Commands\n\nThis page is generated from `--help`.\n".to_owned(), Vec::new());
    describe(&[], &mut page, &mut shared);
    let shared = shared.join("\n\n").lines().map(str::trim_end).collect::<Vec<_>>().join("\n");
    assert_generated(
        concat!(env!("CARGO_MANIFEST_DIR"), "/docs/commands.md"),
        &format!("{page}\n## Shared options\n\n```text\n{shared}\n```\n"),
    );
}

fn blocks(page: &str, language: &str) -> Vec<String> {
    let text = std::fs::read_to_string(format!("{}/docs/{page}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    text.split(&format!("```{language}\n")).skip(1).map(|rest| rest.split("```").next().unwrap().to_owned()).collect()
}

#[test]
fn the_documented_settings_parse() {
    let examples = blocks("settings.md", "toml");
    assert!(!examples.is_empty());
    examples.iter().for_each(|text| _ = testimpact_schemas::settings::Settings::parse(text).unwrap());
}

#[test]
fn actionlint_accepts_the_workflows() {
    if !has("actionlint", "command -v actionlint") {
        return;
    }
    let workflows: Vec<_> = blocks("ci.md", "yaml").into_iter().filter(|text| text.contains("runs-on")).collect();
    assert_eq!(workflows.len(), 3);
    for workflow in workflows {
        Project::new(&[("workflow.yml", &workflow)]).sh("actionlint workflow.yml");
    }
}
