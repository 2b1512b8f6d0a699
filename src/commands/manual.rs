use crate::args::{BuildArgs, LabelArg};
use crate::exit::{Exit, Usage, unknown};
use crate::outside::{self, External};
use crate::ui::{self, BAD, GOOD};
use crate::workspace::Workspace;
use anyhow::{Result, anyhow, bail};
use serde::{Deserialize, Serialize};
use std::time::SystemTime;
use testimpact_collector::{Finished, Footprint, Observer, Recorder, Roles};
use testimpact_schemas::impact::{Incomplete, Outcome};
use testimpact_schemas::input::Input;
use testimpact_schemas::report::{SCHEMA, State, Test, TestList};
use testimpact_schemas::{Configuration, Digest, TestId, TestKind, file};
use testimpact_store::Scope;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Open a test: what roles and collected programs do from now on counts for it
    Start {
        /// The test's name
        name: String,
        #[command(flatten)]
        label: LabelArg,
        #[command(flatten)]
        build: Box<BuildArgs>,
    },
    /// Close the open test as passed, and keep its record
    Pass(Which),
    /// Close the open test as failed
    Fail(Which),
    /// Close the open test with no result
    Cancel(Which),
}

#[derive(clap::Args)]
pub struct Which {
    /// The test, if several are open
    name: Option<String>,
}

/// What `start` leaves for the command that closes the test.
#[derive(Serialize, Deserialize)]
struct Details {
    name: String,
    configuration: Configuration,
    label: Option<String>,
    started: SystemTime,
}

fn open_tests(roles: &Roles) -> Vec<Details> {
    roles.named_tests().iter().filter_map(|bytes| file::decode(bytes).ok()).collect()
}

/// Tells of the tests that somebody left open, for commands that would otherwise pass over them in silence.
pub fn mention_open(workspace: &Workspace) {
    for test in open_tests(&Roles::new(&workspace.store.folder)) {
        ui::warn(format_args!(
            "the manual test `{}` is still open, and has no result until `testimpact manual pass`, `fail` or `cancel`",
            test.name
        ));
    }
}

pub fn run(command: &Command) -> Result<Exit> {
    match command {
        Command::Start { name, label, build } => start(&Workspace::open_anywhere(build)?, name, label),
        Command::Pass(which) => close(which, Some(Outcome::Passed)),
        Command::Fail(which) => close(which, Some(Outcome::Failed)),
        Command::Cancel(which) => close(which, None),
    }
}

fn start(workspace: &Workspace, name: &str, label: &LabelArg) -> Result<Exit> {
    if name.trim().is_empty() {
        bail!(Usage("a manual test needs a name".into()));
    }
    workspace.store.create()?;
    let roles = Roles::new(&workspace.store.folder);
    if open_tests(&roles).iter().any(|test| test.name == name) {
        ui::warn(format_args!("`{name}` was left open; that attempt is dropped, and it starts afresh"));
    }
    roles.close(roles.named(name), &workspace.unbuilt_inputs(), &mut Footprint::default());
    mention_open(workspace);
    let details = Details {
        name: name.to_owned(),
        configuration: workspace.configuration.clone(),
        label: label.run.clone(),
        started: SystemTime::now(),
    };
    let running = roles
        .open_named(name, &file::encode(&details))
        .map_err(|error| anyhow!("cannot open the test in {}: {error}", workspace.store.folder.display()))?;
    if running == 0 && label.run.is_none() {
        ui::note(
            "no role is running; start what you test with `testimpact role NAME -- ...` or `testimpact collect -- ...`",
        );
    }
    say!("Started `{name}`, with {}. End it with `testimpact manual pass` or `fail`.", ui::count(running, "role"));
    report(&details, State::Active);
    Ok(Exit::Success)
}

fn report(details: &Details, state: State) {
    let test =
        Test::new(&TestId::new(TestId::MANUAL, &details.name), TestKind::Manual, &details.configuration, Vec::new());
    ui::json(&TestList { schema: SCHEMA, tests: vec![Test { state: Some(state), ..test }] });
}

fn close(which: &Which, outcome: Option<Outcome>) -> Result<Exit> {
    let mut workspace = Workspace::open(&BuildArgs::default())?;
    let roles = Roles::new(&workspace.store.folder);
    let open = open_tests(&roles);
    let names = || open.iter().map(|test| test.name.as_str());
    let details = match (&which.name, &open[..]) {
        (_, []) => bail!(Usage("no manual test is open; `testimpact manual start NAME` opens one".into())),
        (Some(name), _) => {
            open.iter().find(|test| test.name == *name).ok_or_else(|| unknown("open test", name, names()))?
        }
        (None, [only]) => only,
        (None, _) => {
            bail!(Usage(format!("several tests are open; say which:\n  {}", names().collect::<Vec<_>>().join("\n  "))))
        }
    };
    workspace.configuration = details.configuration.clone();
    let (inputs, mut footprint, name) = (workspace.unbuilt_inputs(), Footprint::default(), &details.name);
    let observed = roles.close(roles.named(name), &inputs, &mut footprint);
    let Some(outcome) = outcome else {
        say!("Cancelled `{name}`.");
        report(details, State::Active);
        return Ok(Exit::Success);
    };
    match (observed, &details.label) {
        (true, _) => {}
        (false, Some(_)) => footprint.inputs.push((Input::RemoteRole, Digest::default())),
        (false, None) => _ = footprint.incomplete.get_or_insert(Incomplete::NothingObserved),
    }
    let observer = Observer::new(&inputs);
    let mut recorder = Recorder::new(&observer);
    let seconds = details.started.elapsed().unwrap_or_default().as_secs_f64();
    let finished = External {
        test: Finished::new(TestId::new(TestId::MANUAL, name), TestKind::Manual, outcome, seconds),
        footprint,
    }
    .record(&mut recorder);
    let run = outside::run(
        &workspace,
        &workspace.load(Scope::None)?.catalog,
        &inputs,
        &LabelArg { run: details.label.clone() },
    );
    workspace.store.add_impact(&recorder.finish(run))?;
    if let Some(why) = finished.incomplete {
        bail!("`{name}` passed, but has no record and stays due: {why}");
    }
    let (ink, state) = if outcome == Outcome::Passed { (GOOD, State::Passed) } else { (BAD, State::Failed) };
    say!("`{name}` {ink}{state}{ink:#}.");
    report(details, state);
    Ok(Exit::Success)
}
