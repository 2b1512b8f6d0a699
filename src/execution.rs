//! Runs a choice of tests, reports on it, and stores what it showed.

use crate::args::RunnerArgs;
use crate::builds;
use crate::exit::Exit;
use crate::known::Known;
use crate::reporters::{human::Human, junit, markdown};
use crate::selection::{self, Entry, Selected};
use crate::ui::{self, BAD, GOOD, STRONG, WARY};
use crate::unreached::Rebuilt;
use crate::workspace::{Current, Recorded, Workspace};
use anyhow::Result;
use std::collections::{HashMap, HashSet};
use std::sync::{LazyLock, Mutex, mpsc};
use std::time::{Duration, Instant};
use testimpact_collector::{Cancel, Finished, Job, Observer, Progress, Recorder, Roles, RunOptions};
use testimpact_schemas::impact::{Evidence, Outcome, Run};
use testimpact_schemas::report::{self, Event, Selection};

pub struct Execution<'a> {
    pub workspace: &'a Workspace,
    pub current: &'a Current,
    pub recorded: &'a Recorded,
    pub args: &'a RunnerArgs,
}

pub struct Executed {
    pub finished: Vec<Finished>,
    pub exit: Exit,
    /// Whether all there was to say is that nothing has to run.
    pub said_nothing_more: bool,
}

impl Execution<'_> {
    fn options(&self) -> RunOptions {
        let (args, settings) = (self.args, &self.workspace.settings);
        RunOptions {
            jobs: args.jobs.or(settings.jobs).or(std::thread::available_parallelism().ok()).map_or(1, usize::from),
            fail_fast: args.fail_fast,
            timeout: args.timeout.or(settings.timeout).map(|it| it.0),
            slow_after: args.slow_after.or(settings.slow_after).map_or(Duration::from_secs(60), |it| it.0),
            outputs: self.workspace.store.outputs(),
            roles: Roles::new(&self.workspace.store.folder),
        }
    }

    /// Runs `jobs` without recording or showing anything.
    pub fn try_again(&self, jobs: &[Job]) -> Result<Vec<Finished>> {
        let finished = Mutex::new(Vec::new());
        let keep = |progress: Progress| {
            if let (Progress::Finished(test), Ok(mut finished)) = (progress, finished.lock()) {
                finished.push(test.clone());
            }
        };
        testimpact_collector::run(
            jobs,
            &Observer::new(&self.current.inputs),
            &self.options(),
            &Cancel::on_signals()?,
            &keep,
        )
        .1?;
        Ok(finished.into_inner().unwrap_or_default())
    }

    pub fn run_and_report(&self, selected: &Selected) -> Result<Executed> {
        let Execution { workspace, current, recorded, .. } = *self;
        let (style, started) = (ui::style(), Instant::now());
        let rebuilt = LazyLock::new(|| Rebuilt::new(workspace, current));
        let unreached = LazyLock::new(|| rebuilt.unreached(&recorded.history, &selected.choice.changed));
        // Unless it is shown first, the tests need not wait for it.
        let mut selection = selected.report(workspace);
        let is_shown_first = style.json || style.verbose;
        if is_shown_first {
            selection.add_unreached(&unreached);
        }
        let jobs = selected.chosen().filter_map(|(entry, chosen)| {
            Some(Job {
                test: entry.test?,
                seconds: chosen.seconds,
                claims: chosen.claims.clone(),
                reads: chosen.reads.clone(),
                spares: chosen.stale.clone(),
            })
        });
        let jobs: Vec<_> = jobs.collect();
        let (skipped, seconds_saved) = (selected.choice.skipped.len(), selected.seconds_saved(recorded));
        announce(&selection, seconds_saved);

        let (observer, options) = (Observer::new(&current.inputs), self.options());
        let housekeeping = || {
            current.inputs.modules.all().iter().for_each(|module| module.start_saving());
            LazyLock::force(&unreached);
            Known::remember(workspace, &current.tests.tests, current.outside_packages(), Default::default());
            rebuilt.mark_seen();
            // A build that is not stored is made again when it is needed.
            _ = builds::keep_if_clean(workspace, current, &recorded.catalog);
        };
        let (finished, outcome) = if jobs.is_empty() {
            housekeeping();
            (Vec::new(), self.store(Recorder::new(&observer), selected))
        } else {
            ui::json(&Event::RunStarted { tests: jobs.len() });
            let (human, cancel, finished) = (Human::new(jobs.len()), Cancel::on_signals()?, Mutex::new(Vec::new()));
            let reported: HashMap<_, _> =
                selection.tests.iter().filter(|_| style.json).map(|test| (test.test_id(), test)).collect();
            let show = |progress: Progress| {
                human.show(&progress);
                if let (Progress::Finished(test), Ok(mut finished)) = (progress, finished.lock()) {
                    reported.get(&test.id).inspect(|reported| ui::json(&finished_event(reported, test)));
                    finished.push(test.clone());
                }
            };
            let outcome = std::thread::scope(|scope| {
                // The first test has the processors first.
                let (under_way, waiting) = mpsc::sync_channel(1);
                scope.spawn(move || {
                    _ = waiting.recv();
                    housekeeping()
                });
                let follow = move |progress: Progress| {
                    _ = under_way.try_send(());
                    show(progress)
                };
                let (recorder, outcome) = testimpact_collector::run(&jobs, &observer, &options, &cancel, &follow);
                self.store(recorder, selected).and(outcome.map_err(Into::into))
            });
            let finished = finished.into_inner().unwrap_or_default();
            human.finish(&finished);
            (finished, outcome)
        };

        if !is_shown_first {
            selection.add_unreached(&unreached);
        }
        let passed = finished.iter().filter(|test| test.outcome == Outcome::Passed).count();
        let (failed, unfinished, seconds) =
            (finished.len() - passed, jobs.len() - finished.len(), started.elapsed().as_secs_f64());
        if !style.quiet {
            selection::describe_unreached(&selection.unreached);
            describe_due(selected);
            crate::commands::manual::mention_open(workspace);
        }
        if !jobs.is_empty() && (!style.quiet || failed + unfinished > 0) {
            let ink = if failed + unfinished == 0 { GOOD } else { BAD };
            let not_run = if unfinished > 0 { format!(", {unfinished} not finished") } else { String::new() };
            let saved = if skipped > 0 { format!(", saving {}", ui::duration(seconds_saved)) } else { String::new() };
            say!(
                "{ink}{passed} passed, {failed} failed{ink:#}{not_run}, {skipped} skipped in {}{saved}",
                ui::duration(seconds)
            );
        }
        ui::json(&Event::RunFinished { passed, failed, skipped, unfinished, seconds, seconds_saved });
        if let Some(path) = &self.args.junit {
            junit::write(path, &finished, &self.not_run(selected, &finished))?;
        }
        if let Some(path) = &self.args.summary {
            markdown::append(path, &selection, &finished, seconds_saved)?;
        }
        outcome?;
        let exit = if failed > 0 {
            Exit::Failure
        } else if unfinished > 0 {
            Exit::Interrupted
        } else {
            Exit::Success
        };
        Ok(Executed { finished, exit, said_nothing_more: selection.tests.is_empty() && selection.unreached.is_empty() })
    }

    /// Writes the impact file, if anything happened. A store that cannot take it changes no verdict.
    fn store(&self, mut recorder: Recorder, selected: &Selected) -> Result<()> {
        let Execution { workspace, current, recorded, .. } = *self;
        for &(index, run) in &selected.choice.skipped {
            let Entry { id, kind, .. } = selected.entries[index];
            let test = recorded.history.tests.get(id).filter(|test| test.last_failed());
            if let Some(earlier) = test.and_then(|test| test.results.iter().find(|result| result.run == run)) {
                recorder
                    .add(&Finished::new(id.clone(), kind, Outcome::Passed, earlier.seconds.into()), Evidence::Earlier);
            }
        }
        if recorder.is_empty() {
            return Ok(());
        }
        let run = Run {
            skipped: selected.choice.skipped.len() as u32,
            seconds_saved: selected.seconds_saved(recorded) as f32,
            ..builds::new_run(workspace, &recorded.catalog, current.inputs.modules.content(), &self.args.label)
        };
        if let Err(error) = workspace.store.add_impact(&recorder.finish(run)) {
            ui::warn(format_args!("this run was not recorded: {error}"));
        }
        Ok(())
    }

    /// Each test that has no result in this run, and why.
    fn not_run<'s>(
        &self,
        selected: &Selected<'s>,
        finished: &[Finished],
    ) -> Vec<(&'s testimpact_schemas::TestId, String)> {
        let skipped = selected.choice.skipped.iter().map(|&(index, run)| {
            let build = self.recorded.catalog.build_label(run).unwrap_or_default();
            (
                selected.entries[index].id,
                format!("not impacted: nothing that it reached has changed since it passed on {build}"),
            )
        });
        let ended: HashSet<_> = finished.iter().map(|test| &test.id).collect();
        let left = selected.chosen().map(|(entry, _)| entry).filter(|entry| !ended.contains(entry.id));
        let why = |entry: Entry| {
            if entry.test.is_some() { "the run was stopped" } else { "it is due, and has to be run by hand" }
        };
        skipped.chain(left.map(|entry| (entry.id, why(entry).to_owned()))).collect()
    }
}

fn finished_event(reported: &report::Test, test: &Finished) -> Event {
    let output = (test.outcome != Outcome::Passed).then(|| String::from_utf8_lossy(&test.output).into_owned());
    Event::TestFinished { test: reported.clone(), outcome: test.outcome, seconds: test.seconds, output }
}

fn describe_due(selected: &Selected) {
    let due: Vec<_> = selected.chosen().filter(|(entry, _)| entry.test.is_none()).collect();
    if !due.is_empty() {
        say!("{WARY}Due, to be run by hand or under `collect`:{WARY:#}");
        due.iter().for_each(|(entry, chosen)| say!("  {}: {}", entry.id, chosen.reasons[0]));
    }
}

/// Says what is about to run.
pub fn announce(selection: &Selection, seconds_saved: f64) {
    if ui::style().verbose {
        selection::describe_changes(selection);
    }
    if !ui::style().quiet {
        let saves_all = selection.tests.is_empty() && selection.total > 0;
        let saved = if saves_all { format!(", saving {}", ui::duration(seconds_saved)) } else { String::new() };
        say!("{STRONG}{}{STRONG:#}{saved}", selection::headline(selection));
    }
    if ui::style().json {
        ui::json(&Event::Selection(selection.clone()));
    }
}
