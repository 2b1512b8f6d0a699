//! Any other build system, and extra tests, as testimpact.toml describes them.

use crate::project::{BuildOptions, Built, Project, own_environment, run_step};
use crate::suite::{Split, Suite};
use crate::{HarnessError, scan};
use std::process::Command;
use testimpact_schemas::settings::Settings;

pub(crate) fn build(project: &Project, options: &BuildOptions, settings: &Settings) -> Result<Built, HarnessError> {
    let build = settings.build.as_ref();
    if let Some(script) = build.and_then(|build| build.command.as_ref()) {
        let mut command = Command::new("sh");
        command.arg("-c").arg(script).current_dir(&project.root);
        run_step(command, options, &|line| {
            !line.contains("Nothing to be done") && !line.contains("up to date") && !line.contains("no work to do")
        })?;
    }
    let folder = build_folder(project, settings);
    let mut paths = Vec::new();
    // A folder that describes nothing may be anything, such as a home, so it is not searched.
    if build.is_some() || !settings.test.is_empty() {
        scan::modules_below(folder.as_ref().unwrap_or(&project.root), usize::MAX, &mut paths);
    }
    let modules = scan::named(paths, &[folder.as_ref().unwrap_or(&project.root)]);
    Ok(Built {
        roots: project.roots(folder.as_deref(), None),
        modules,
        libraries: Vec::new(),
        suites: Vec::new(),
        consulted: None,
    })
}

pub(crate) fn add_tests(project: &Project, settings: &Settings, built: &mut Built) {
    let environment = (!settings.test.is_empty()).then(own_environment).unwrap_or_default();
    for test in &settings.test {
        let folder = project.root.join(test.folder.clone().unwrap_or_default()).components().collect();
        let program = test.program.as_ref().map_or("/bin/sh".into(), |program| project.root.join(program));
        let file_name = program.file_name().unwrap_or_default().display().to_string();
        let mut suite = Suite::command(test.name.as_ref().unwrap_or(&file_name), program, folder, environment.clone());
        let script = test.command.iter().flat_map(|script| ["-c", script]);
        suite.arguments = script.chain(test.arguments.iter().map(String::as_str)).map(Into::into).collect();
        match (&test.command, &test.arguments[..]) {
            (Some(_), _) => built.suites.push(Suite { name: "command".into(), ..suite }),
            (None, []) => add_program(project, Suite { split: Split::Any, ..suite }, built),
            (None, _) => add_program(project, Suite { name: file_name, ..suite }, built),
        }
    }
}

pub(crate) fn add_program(project: &Project, suite: Suite, built: &mut Built) {
    let real = suite.program.canonicalize().unwrap_or_default();
    if !built.modules.iter().any(|module| module.path == real) && scan::is_module(&real) {
        built.modules.extend(scan::named(vec![real.clone()], &[&project.root]));
    }
    let module = built.modules.iter().find(|module| module.path == real).map(|module| module.key.clone());
    built.suites.push(Suite { module, ..suite });
}

pub(crate) fn build_folder(project: &Project, settings: &Settings) -> Option<std::path::PathBuf> {
    let folder = project.root.join(settings.build.as_ref()?.folder.as_ref()?);
    Some(folder.canonicalize().unwrap_or(folder))
}
