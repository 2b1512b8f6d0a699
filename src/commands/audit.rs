use super::run::Args;
use crate::args::ChoiceArgs;
use crate::execution::Execution;
use crate::exit::Exit;
use crate::live::Live;
use crate::selection::{Prepared, REASONS};
use crate::ui::{self, BAD, GOOD, WARY};
use crate::workspace::Workspace;
use anyhow::Result;
use std::collections::HashMap;
use testimpact_collector::Job;
use testimpact_recommender::Judge;
use testimpact_schemas::impact::Outcome;
use testimpact_schemas::report::Event;

/// How often a suspected miss is run again, to see whether it is flaky.
const RETRIES: usize = 3;

pub fn run(args: &Args) -> Result<Exit> {
    ui::start_events();
    let prepared = Prepared::new(Workspace::open(&args.choice.build)?, &args.choice)?;
    let Prepared { workspace, current, recorded, .. } = &prepared;
    let mut entries = prepared.in_scope(&args.choice)?;
    entries.retain(|entry| entry.test.is_some());
    let select = |choice: &ChoiceArgs| {
        prepared.select(entries.clone(), &ChoiceArgs { impacted: true, ..choice.clone() }, &|_| REASONS)
    };
    let (narrow, everything) = (
        select(&ChoiceArgs { all: false, ..args.choice.clone() }),
        select(&ChoiceArgs { all: true, ..args.choice.clone() }),
    );

    // Nothing at all has changed for a test whose record was made on this very build, and holds with no input ignored.
    let mut live = Live::new(&current.inputs, &current.tests.tests);
    live.obeys_ignore = false;
    let (mut judge, content) = (Judge::new(&live, &recorded.history), current.inputs.modules.content());
    let skipped = narrow.choice.skipped.iter().map(|&(index, _)| narrow.entries[index]).filter_map(|entry| {
        let mut records = recorded.history.tests.get(entry.id)?.records();
        let same_build = |run| recorded.history.runs.get(&run).is_some_and(|run| run.build.content == content);
        let unchanged = records.any(|(result, record)| {
            same_build(result.run) && judge.holds(result.run, record, live.subject(entry.test))
        });
        Some((entry.id, (entry.test?, unchanged)))
    });
    let skipped: HashMap<_, _> = skipped.collect();

    let execution = Execution { workspace, current, recorded, args: &args.runner };
    let executed = execution.run_and_report(&everything)?;
    let (mut misses, mut flaky, mut seconds_saved) = (Vec::new(), Vec::new(), 0.0);
    for finished in &executed.finished {
        let Some(&(test, unchanged)) = skipped.get(&finished.id) else { continue };
        seconds_saved += finished.seconds;
        if finished.outcome != Outcome::Passed {
            let job = [Job { test, seconds: None, claims: Vec::new(), reads: Vec::new(), spares: Vec::new() }];
            let passes =
                |_| execution.try_again(&job).is_ok_and(|again| again.iter().any(|it| it.outcome == Outcome::Passed));
            if unchanged || (0..RETRIES).any(passes) { &mut flaky } else { &mut misses }.push(finished.id.to_string());
        }
    }
    flaky
        .iter()
        .for_each(|id| say!("{WARY}    FLAKY{WARY:#} {id} failed with nothing changed, or passed when run again"));
    misses.iter().for_each(|id| say!("{BAD}     MISS{BAD:#} {id} would have been skipped, and failed"));
    let (ink, total) =
        (if misses.is_empty() { GOOD } else { BAD }, executed.finished.iter().map(|test| test.seconds).sum());
    if !ui::style().quiet || !misses.is_empty() {
        say!(
            "{ink}Audit: {} missed, {} flaky.{ink:#} Selection would have skipped {} of {}, and saved {} of {}.",
            misses.len(),
            flaky.len(),
            skipped.len(),
            ui::count(entries.len(), "test"),
            ui::duration(seconds_saved),
            ui::duration(total),
        );
    }
    ui::json(&Event::AuditFinished { misses, flaky, seconds_saved });
    Ok(executed.exit)
}
