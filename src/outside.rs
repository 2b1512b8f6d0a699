//! What `collect`, `role` and `manual` share: recording tests that we do not run ourselves.

use crate::args::LabelArg;
use crate::builds;
use crate::workspace::Workspace;
use std::ffi::OsString;
use std::process::Command;
use testimpact_collector::{Finished, Footprint, Inputs, Recorder};
use testimpact_schemas::Digest;
use testimpact_schemas::impact::{Evidence, Incomplete, Outcome, Run};
use testimpact_store::Catalog;

pub fn command(words: &[OsString]) -> Command {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    command
}

pub fn unless_refused(footprint: Footprint, refusal: Option<String>) -> Footprint {
    Footprint { incomplete: refusal.map(Incomplete::Refused).or(footprint.incomplete.clone()), ..footprint }
}

/// A test whose command and environment are not ours to know.
pub struct External {
    pub test: Finished,
    pub footprint: Footprint,
}

impl External {
    pub fn record(self, recorder: &mut Recorder) -> Finished {
        let External { test, footprint } = self;
        let incomplete = footprint.incomplete.clone().filter(|_| test.outcome == Outcome::Passed);
        let evidence = match test.outcome {
            Outcome::Passed => {
                recorder.evidence(&test.id, Digest::default(), footprint, &std::env::vars_os().collect())
            }
            _ => Evidence::Failure { spares: Vec::new() },
        };
        recorder.add(&test, evidence);
        Finished { incomplete, ..test }
    }
}

/// A new run. It is tied to the build in use if that holds the programs which ran.
pub fn run(workspace: &Workspace, catalog: &Catalog, inputs: &Inputs, label: &LabelArg) -> Run {
    let mut run = builds::new_run(workspace, catalog, inputs.modules.content(), label);
    let modules = inputs.modules.all();
    let holds_modules = |name: &&str| {
        let build = catalog
            .named_build(name, &workspace.configuration)
            .and_then(|header| workspace.store.build(catalog, header).ok());
        let mut found =
            modules.iter().filter_map(|module| Some((build.as_ref()?.module(&module.key)?, module))).peekable();
        (modules.is_empty() || found.peek().is_some())
            && found.all(|(built, module)| built.manifest.id == module.manifest_id)
    };
    let latest = catalog.build_names().into_iter().rev().take(3).filter(|_| !modules.is_empty());
    run.build.name =
        run.build.name.or_else(|| catalog.in_use().into_iter().chain(latest).find(holds_modules).map(str::to_owned));
    run
}
