use crate::args::{BuildArgs, ChoiceArgs, RemoteArgs};
use crate::exit::Exit;
use crate::scope::find_test;
use crate::selection::Prepared;
use crate::ui::{self, FAINT, GOOD, WARY};
use crate::workspace::Workspace;
use anyhow::Result;
use testimpact_schemas::input::Input;
use testimpact_schemas::report::{Explanation, Reason, SCHEMA, Test};

#[derive(clap::Args)]
pub struct Args {
    /// The test's id, or any part of it that matches one test
    #[arg(value_name = "TEST")]
    name: String,
    /// Also count what changed since the merge base with REV
    #[arg(long, value_name = "REV")]
    since: Option<String>,
    #[command(flatten)]
    remote: RemoteArgs,
    #[command(flatten)]
    build: BuildArgs,
}

pub fn run(args: &Args) -> Result<Exit> {
    let choice = ChoiceArgs { since: args.since.clone(), remote: args.remote.clone(), ..ChoiceArgs::default() };
    let prepared = Prepared::new(Workspace::open(&args.build)?, &choice)?;
    let Prepared { workspace, current, recorded, .. } = &prepared;
    let entries = prepared.in_scope(&choice)?;
    let id = find_test(
        &args.name,
        entries.iter().map(|entry| entry.id).chain(current.tests.left_out.iter().map(|test| &test.id)),
    )?;
    let kind =
        entries.iter().find(|entry| entry.id == id).map_or(testimpact_schemas::TestKind::Test, |entry| entry.kind);
    // Other tests can be why this one runs, by writing what it reads or by needing it as a fixture.
    let selected = prepared.select(entries, &choice, &|other| if other == id { usize::MAX } else { 1 });

    let reasons = selected.chosen().find(|(entry, _)| entry.id == id).map(|(_, chosen)| chosen.reasons.clone());
    let held = selected.choice.skipped.iter().find(|(index, _)| selected.entries[*index].id == id).map(|(_, run)| *run);
    let mut test = Test::new(id, kind, &workspace.configuration, reasons.clone().unwrap_or_default());
    test.last_passed = held.and_then(|run| recorded.catalog.build_label(run));
    ui::json(&Explanation { schema: SCHEMA, selected: reasons.is_some(), test: test.clone() });

    let record =
        recorded.history.tests.get(id).and_then(|test| test.records().find(|(result, _)| Some(result.run) == held));
    match (reasons, record) {
        (Some(reasons), _) => {
            say!("{id} {WARY}would run{WARY:#}:");
            ui::list(reasons.iter(), 25);
            describe_hints(reasons.iter().cloned());
        }
        (None, Some((result, record))) => {
            let methods = record.methods.iter().map(|(_, methods)| methods.len() as usize).sum();
            let (methods, inputs) = (ui::count(methods, "method"), ui::count(record.inputs.len() as usize, "input"));
            say!(
                "{id} {GOOD}would be skipped{GOOD:#}: it passed on {}, and its {methods} and {inputs} are unchanged.",
                test.last_passed.unwrap_or_default()
            );
            let table = recorded.history.tables.get(&result.run).and_then(|tables| tables.inputs.get());
            let inputs = || record.inputs.iter().filter_map(|index| Some(&table?.get(index as usize)?.0));
            inputs().filter(|_| ui::style().verbose).for_each(|input| say!("  {input}"));
            let undeclared = inputs().filter(
                |input| matches!(input, Input::Service(address) if workspace.settings.service_at(address).is_none()),
            );
            describe_hints(
                undeclared
                    .inspect(|service| {
                        say!("It talks to {service}, which is not recorded, so any change in the project selects it.")
                    })
                    .map(Reason::input),
            );
        }
        (None, None) => {
            say!("{id} {GOOD}would be skipped{GOOD:#}: it is marked as ignored. `run -- --ignored` runs such tests.")
        }
    }
    Ok(Exit::Success)
}

fn describe_hints(reasons: impl Iterator<Item = Reason>) {
    let hints: std::collections::BTreeSet<_> = reasons.filter_map(|reason| reason.hint).collect();
    hints.iter().for_each(|hint| say!("{FAINT}hint:{FAINT:#} {hint}"));
}
