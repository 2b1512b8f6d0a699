use super::baseline;
use crate::args::{ChoiceArgs, RunnerArgs};
use crate::execution::{self, Execution};
use crate::exit::Exit;
use crate::known::Known;
use crate::selection::{Prepared, REASONS};
use crate::ui;
use crate::warm::{NothingToRun, Server};
use crate::workspace::Workspace;
use anyhow::Result;
use testimpact_schemas::report::{Event, Selection};
use testimpact_schemas::{Stamp, TestId};

pub const EXAMPLES: &str = "\
Examples:
  testimpact run                    The tests that changes since their last pass can affect
  testimpact run -q                 The same, silently unless one fails: for hooks
  testimpact run --since main       All that this branch can affect, passed since or not
  testimpact run money --release    Every test with `money` in its id, optimised";

#[derive(clap::Args, Clone)]
pub struct Args {
    #[command(flatten)]
    pub choice: ChoiceArgs,
    #[command(flatten)]
    pub runner: RunnerArgs,
}

/// What a baseline needs to know of a run.
pub struct Ran {
    pub exit: Exit,
    /// Every test of the build.
    pub built: Vec<TestId>,
    /// Those that ran, and those that were skipped, each with the run whose record held.
    pub results: Vec<(TestId, Option<Stamp>)>,
}

pub fn run(args: &Args) -> Result<Exit> {
    ui::start_events();
    let workspace = Workspace::open(&args.choice.build)?;
    if baseline::after_run_settings(&workspace)?.0 {
        let choice = ChoiceArgs { needs_outputs: true, ..args.choice.clone() };
        return baseline::after_run(&workspace, &execute(workspace.clone(), &Args { choice, ..args.clone() }, None)?);
    }
    let (choice, runner) = (&args.choice, &args.runner);
    // These depend on, or write, something that the server does not look at.
    let has_more = [&runner.junit, &runner.summary, &choice.timings].iter().any(|path| path.is_some())
        || [&choice.since, &choice.remote.remote, &workspace.settings.remote].iter().any(|text| text.is_some())
        || choice.build.last;
    let server = Server::of(&workspace).filter(|_| !has_more);
    if let Some(NothingToRun { total, seconds_saved }) = server.as_ref().and_then(Server::ask) {
        execution::announce(&Selection::of_none(total), seconds_saved);
        if !ui::style().quiet {
            super::manual::mention_open(&workspace);
        }
        ui::json(&Event::RunFinished {
            passed: 0,
            failed: 0,
            skipped: total,
            unfinished: 0,
            seconds: 0.0,
            seconds_saved,
        });
        Known::mark_latest(&workspace);
        return Ok(Exit::Success);
    }
    Ok(execute(workspace.clone(), args, server)?.exit)
}

pub fn execute(workspace: Workspace, args: &Args, server: Option<Server>) -> Result<Ran> {
    let prepared = Prepared::new(workspace, &args.choice)?;
    let Prepared { workspace, current, recorded, .. } = &prepared;
    let selected = prepared.select(prepared.in_scope(&args.choice)?, &args.choice, &|_| REASONS);
    let executed = Execution { workspace, current, recorded, args: &args.runner }.run_and_report(&selected)?;
    if let Some(server) = server.filter(|_| executed.said_nothing_more) {
        server.keep(
            NothingToRun { total: selected.entries.len(), seconds_saved: selected.seconds_saved(recorded) },
            current,
            recorded,
        );
    }
    let skipped = selected
        .choice
        .skipped
        .iter()
        .map(|&(index, run)| (selected.entries[index], run))
        .filter(|(entry, _)| entry.test.is_some());
    let results = executed
        .finished
        .into_iter()
        .map(|test| (test.id, None))
        .chain(skipped.map(|(entry, run)| (entry.id.clone(), Some(run))));
    let built = current.tests.tests.iter().filter(|_| args.choice.needs_outputs).map(|test| test.id.clone());
    Ok(Ran {
        exit: executed.exit,
        built: built.collect(),
        results: results.filter(|_| args.choice.needs_outputs).collect(),
    })
}
