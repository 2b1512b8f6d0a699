use super::run::{self, Ran};
use crate::args::{BuildArgs, ChoiceArgs, RunnerArgs};
use crate::baseline::{self, Baseline};
use crate::exit::Exit;
use crate::ui::{self, BAD, GOOD, STRONG};
use crate::workspace::Workspace;
use anyhow::Result;
use serde_json::json;
use std::collections::BTreeSet;
use testimpact_schemas::TestId;
use testimpact_schemas::impact::{History, TestResult};
use testimpact_schemas::report::{BaselineComparison, Event, SCHEMA};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run what is impacted and, if all pass, save each test's result and outputs
    Save(Box<Args>),
    /// Run what is impacted, and hold the results and outputs against a baseline
    Compare(Box<Args>),
    /// Show the settings, and what the configuration's baseline holds
    Status(Box<BuildArgs>),
    /// List the baselines
    List,
    /// Remove the outputs of past runs; baselines stay
    Clean,
}

#[derive(clap::Args)]
pub struct Args {
    /// The baseline [default: the configuration's name]
    name: Option<String>,
    #[command(flatten)]
    build: BuildArgs,
    #[command(flatten)]
    runner: RunnerArgs,
}

pub fn run(command: &Command) -> Result<Exit> {
    let workspace = match command {
        Command::Save(args) | Command::Compare(args) => Workspace::open(&args.build)?,
        Command::Status(build) => Workspace::open(build)?,
        Command::List | Command::Clean => Workspace::open(&BuildArgs::default())?,
    };
    match command {
        Command::Save(args) => return save(&workspace, args),
        Command::Compare(args) => {
            let baseline = Baseline::new(&workspace, args.name.as_deref())?;
            baseline.index()?;
            let ran = bring_up_to_date(&workspace, args)?;
            let comparison = compare(&workspace, &baseline, &ran)?;
            ui::json(&comparison);
            return Ok(if !comparison.regressions.is_empty() || ran.exit == Exit::Failure {
                Exit::Failure
            } else {
                ran.exit
            });
        }
        Command::Status(_) => status(&workspace)?,
        Command::List => {
            let names = baseline::names(&workspace);
            names.iter().for_each(|name| say!("{name}"));
            names.is_empty().then(|| ui::note("there is no baseline yet; `testimpact baseline save` makes one"));
            ui::json(&json!({ "schema": SCHEMA, "baselines": names }));
        }
        Command::Clean => {
            let removed = workspace.store.clean_outputs()?;
            say!("Removed {} of past runs. The baselines stay.", ui::count(removed, "output"));
            ui::json(&json!({ "schema": SCHEMA, "removed": removed }));
        }
    }
    Ok(Exit::Success)
}

fn bring_up_to_date(workspace: &Workspace, args: &Args) -> Result<Ran> {
    let choice = ChoiceArgs { build: args.build.clone(), needs_outputs: true, ..ChoiceArgs::default() };
    ui::without_json(|| run::execute(workspace.clone(), &run::Args { choice, runner: args.runner.clone() }, None))
}

/// Each test's result: the new one or, if it was skipped, that of the record which holds.
fn results<'a>(ran: &'a Ran, history: &'a History) -> Vec<(&'a TestId, &'a TestResult)> {
    let result = |id, run: &Option<_>| {
        history.tests.get(id)?.results.iter().find(|result| run.is_none_or(|run| result.run == run))
    };
    ran.results.iter().filter_map(|(id, run)| Some((id, result(id, run)?))).collect()
}

/// Whether a saved test without a result is gone, and not merely outside this run's packages or filters.
fn is_gone<'a>(workspace: &'a Workspace, ran: &'a Ran) -> impl Fn(&str) -> bool + 'a {
    let (ids, suites): (BTreeSet<_>, BTreeSet<_>) =
        ran.built.iter().map(|id| (id.to_string(), id.suite.as_str())).unzip();
    let is_whole = workspace.project.folder == workspace.project.root
        && workspace.options.cargo.arguments.iter().all(|it| it == "--workspace" || it == "--release");
    move |id| {
        !ids.contains(id)
            && (is_whole || suites.iter().any(|suite| id.strip_prefix(suite).is_some_and(|rest| rest.starts_with(' '))))
    }
}

fn save(workspace: &Workspace, args: &Args) -> Result<Exit> {
    let baseline = Baseline::new(workspace, args.name.as_deref())?;
    let ran = bring_up_to_date(workspace, args)?;
    if ran.exit != Exit::Success {
        ui::error("a baseline needs a clean pass, so nothing was saved");
        return Ok(ran.exit);
    }
    let (history, is_gone) = (workspace.recorded()?.history, is_gone(workspace, &ran));
    let results = results(&ran, &history);
    anyhow::ensure!(results.len() == ran.results.len(), "the run was not recorded, so nothing was saved");
    let replaced: BTreeSet<_> = results.iter().map(|(id, _)| id.to_string()).collect();
    let index = baseline.save(&results, |id| !replaced.contains(id) && !is_gone(id))?;
    let (tests, outputs) = (index.tests.len(), index.tests.values().map(Vec::len).sum());
    say!("Saved {} and {} in {}.", ui::count(tests, "result"), ui::count(outputs, "output"), baseline.folder.display());
    ui::json(&json!({ "schema": SCHEMA, "baseline": baseline.name, "tests": tests, "outputs": outputs }));
    Ok(Exit::Success)
}

fn compare(workspace: &Workspace, baseline: &Baseline, ran: &Ran) -> Result<BaselineComparison> {
    let history = workspace.recorded()?.history;
    let comparison = baseline.compare(&results(ran, &history), is_gone(workspace, ran))?;
    comparison.regressions.iter().for_each(|it| say!("{BAD}REGRESSION{BAD:#} {}: {}", it.test, it.message));
    if !ui::style().quiet || !comparison.regressions.is_empty() {
        let ink = if comparison.regressions.is_empty() { GOOD } else { BAD };
        let (regressions, new) = (ui::count(comparison.regressions.len(), "regression"), comparison.new.len());
        say!("{ink}Baseline {}: {} match, {regressions}{ink:#}, {new} new", baseline.name, comparison.matches);
    }
    Ok(comparison)
}

/// Whether each run is compared, and whether a regression then fails it.
pub fn after_run_settings(workspace: &Workspace) -> Result<(bool, bool)> {
    let configured = &workspace.settings.baseline;
    Ok((
        baseline::setting("TESTIMPACT_BASELINE_COMPARE_AFTER_RUN", configured.compare_after_run)?.unwrap_or(false),
        baseline::setting("TESTIMPACT_BASELINE_FAIL_ON_REGRESSION", configured.fail_on_regression)?.unwrap_or(true),
    ))
}

/// Compares a run with its configuration's baseline, and returns how the run should exit.
pub fn after_run(workspace: &Workspace, ran: &Ran) -> Result<Exit> {
    let baseline = Baseline::new(workspace, None)?;
    if !baseline::names(workspace).contains(&baseline.name) {
        baseline.index().err().into_iter().for_each(ui::warn);
        return Ok(ran.exit);
    }
    let comparison = compare(workspace, &baseline, ran)?;
    let fails = !comparison.regressions.is_empty() && after_run_settings(workspace)?.1;
    ui::json(&Event::BaselineCompared(comparison));
    Ok(if fails { Exit::Failure } else { ran.exit })
}

fn status(workspace: &Workspace) -> Result<()> {
    let (baseline, (compares, fails)) = (Baseline::new(workspace, None)?, after_run_settings(workspace)?);
    let exists = baseline::names(workspace).contains(&baseline.name);
    let index = exists.then(|| baseline.index()).transpose()?.unwrap_or_default();
    let (tests, outputs) = (index.tests.len(), index.tests.values().map(Vec::len).sum());
    let holds = if exists {
        format!("{} and {}", ui::count(tests, "result"), ui::count(outputs, "output"))
    } else {
        "not saved yet; `testimpact baseline save` does that".into()
    };
    say!("{STRONG}Baseline {}{STRONG:#} in {}: {holds}", baseline.name, baseline.folder.display());
    say!("Compared after each run: {compares}. A regression then fails the run: {fails}.");
    ui::json(&json!({
        "schema": SCHEMA, "baseline": baseline.name, "exists": exists, "tests": tests, "outputs": outputs,
        "compare_after_run": compares, "fail_on_regression": fails,
    }));
    Ok(())
}
