use crate::args::{BuildArgs, LabelArg};
use crate::builds;
use crate::exit::Exit;
use crate::outside::{self, External};
use crate::ui;
use crate::workspace::Workspace;
use anyhow::{Result, anyhow};
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use testimpact_collector::{Finished, Foreground, Observer, Recorder, Role, Roles};
use testimpact_schemas::impact::{Outcome, Run};
use testimpact_schemas::{TestId, TestKind};
use testimpact_store::Catalog;

pub const EXAMPLES: &str = "\
Examples:
  testimpact role api -- target/debug/server --port 8080
  testimpact role api --run nightly-17 -- ./server    On another machine, for `import` to join";

#[derive(clap::Args)]
pub struct Args {
    /// What to call it in messages
    name: String,
    /// The server and its arguments
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    #[command(flatten)]
    label: LabelArg,
    #[command(flatten)]
    build: BuildArgs,
}

pub fn run(args: &Args) -> Result<Exit> {
    let workspace = Workspace::open_anywhere(&args.build)?;
    let foreground = Foreground::new()?;
    if let Some(why) = &foreground.refusal {
        ui::warn(format_args!("{why}. The server runs, but is not recorded."));
        return Err(anyhow!("cannot run {}: {}", args.command[0].display(), outside::command(&args.command).exec()));
    }
    workspace.store.create()?;
    let (inputs, roles) = (workspace.unbuilt_inputs(), Roles::new(&workspace.store.folder));
    let observer = Observer::new(&inputs)
        .adopting(Box::new(|path| workspace.project.module_at(path, inputs.roots())))
        .for_servers();
    let mut role = Role::start(&args.name, &roles, &observer)
        .map_err(|error| anyhow!("cannot open the role's socket in {}: {error}", workspace.store.folder.display()))?;
    let status = role.run(foreground, outside::command(&args.command));
    let footprint = role.finish(status.as_ref().is_ok_and(|status| status.success()));
    let status = status?;
    if args.label.run.is_some() {
        let mut recorder = Recorder::new(&observer);
        External {
            test: Finished::new(TestId::new(TestId::ROLE, &args.name), TestKind::Command, Outcome::Passed, 0.0),
            footprint,
        }
        .record(&mut recorder);
        let run = Run {
            ports: role.ports(),
            ..builds::new_run(&workspace, &Catalog::default(), inputs.modules.content(), &args.label)
        };
        let path = workspace.store.add_part(&recorder.finish(run))?;
        ui::note(format_args!("wrote {}; `testimpact import` it where the tests ran", path.display()));
    }
    Ok(Exit::of(status))
}
