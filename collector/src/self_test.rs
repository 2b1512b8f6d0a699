//! Tries the whole mechanism on this machine, by observing our own program.

use crate::cancel::Cancel;
use crate::inputs::Inputs;
use crate::modules::Modules;
use crate::observer::Observer;
use crate::paths::Scratch;
use crate::session::{Session, SpareMaps};
use crate::worker::{End, Limits, Worker};
use std::process::Command;
use std::time::Duration;
use testimpact_harness::{Environment, ModuleFile};
use testimpact_schemas::input::Input;
use testimpact_schemas::settings::Names;
use testimpact_schemas::{ModuleKey, Roots};
use testimpact_trace::keeper::Keeper;

/// An error says what does not work, what follows from that, and how to mend it.
pub fn self_test() -> Result<(), String> {
    let broken = |error: std::io::Error| format!("the test of observation could not run: {error}");
    let (program, scratch) = (std::env::current_exe().map_err(broken)?, tempfile::tempdir().map_err(broken)?);
    let (keeper, cancel) = (Keeper::start().map_err(broken)?, Cancel::new().map_err(broken)?);
    let mut worker = Worker::new(&keeper, &cancel);
    worker.prepare().map_err(|why| format!("{why}. Until then tests run, but are not recorded"))?;

    let module = ModuleFile { key: ModuleKey("testimpact".into()), path: program.clone(), has_hashed_name: false };
    let modules = Modules::load(
        &[module],
        &Roots::default(),
        scratch.path().join("cache"),
        &Names::default(),
        &Default::default(),
    );
    let inputs = Inputs::new(modules, Default::default(), scratch.path().to_owned());
    let observer = Observer::new(&inputs);
    let mut session = Session::new(&observer, Scratch::default(), SpareMaps::default());
    let mut command = Command::new(program);
    command.arg("--version").envs(std::env::vars_os());
    let limits = Limits {
        timeout: Some(Duration::from_secs(20)),
        after_match: None,
        slow_after: Duration::from_secs(60),
        output_bytes: 4096,
    };
    let attempt = worker.run(&command, Some(&mut session), &limits, &mut drop).map_err(broken)?;
    let methods = session.take_methods();
    let footprint = session.footprint(methods, &Environment::new());

    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    if !matches!(attempt.end, End::Exited(status) if status.success()) {
        Err(format!(
            "a program failed under observation ({:?}). Tests that do so are run again unobserved, and get no record",
            attempt.end
        ))
    } else if footprint.incomplete.is_some() && scope.trim() > "1" {
        Err(format!(
            "kernel.yama.ptrace_scope is {}, so tests get no record. Run `sudo sysctl kernel.yama.ptrace_scope=1`",
            scope.trim()
        ))
    } else if let Some(why) = footprint.incomplete {
        Err(format!("tests get no record, as a trial shows: {why}. A container has to allow process_vm_readv"))
    } else if footprint.inputs.iter().any(|(input, _)| matches!(input, Input::WholeModule(_))) {
        Err("probes cannot be mapped into programs, so any change to a program selects all of its tests. This needs \
             writes through /proc/PID/mem (boot option proc_mem.force_override=always) and memory that is both writable \
             and executable (vm.memfd_noexec below 2, and SELinux's execmem)"
            .into())
    } else {
        Ok(())
    }
}
