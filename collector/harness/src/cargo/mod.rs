//! Cargo. One `cargo test` builds the project and, through [`shim`], describes its suites without running them.

mod consulted;
mod describe;
mod linking;
pub mod outline;
mod remembered;
pub mod shim;
mod sources;

pub use consulted::Consulted;
pub use sources::Sources;

use crate::HarnessError;
use crate::project::{BuildOptions, Built, ModuleFile, Project, Stage, Tell, failure, relay};
use describe::{Artifact, Description};
use linking::Linking;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Once;
use testimpact_schemas::ModuleKey;

/// Cargo's own options, as `cargo test` takes them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Options {
    /// Passed on as they are, each with its value attached. They include those that the next three fields repeat.
    pub arguments: Vec<String>,
    pub profile: Option<String>,
    pub features: Vec<String>,
    pub targets: Vec<String>,
    pub manifest_path: Option<PathBuf>,
    pub target_dir: Option<PathBuf>,
    /// For the test programs.
    pub test_arguments: Vec<String>,
}

impl Options {
    fn command(&self, verb: &str, project: &Project, colour: bool) -> Command {
        let mut command = cargo();
        command.args([
            verb,
            "--message-format=json-render-diagnostics",
            if colour { "--color=always" } else { "--color=never" },
        ]);
        for (option, path) in [("--manifest-path", &self.manifest_path), ("--target-dir", &self.target_dir)] {
            command.args(path.iter().flat_map(|path| [option.as_ref(), path.as_os_str()]));
        }
        command.current_dir(&project.folder).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub(crate) fn configuration(&self) -> String {
        let mut features: Vec<_> =
            self.features.iter().flat_map(|list| list.split([',', ' '])).filter(|it| !it.is_empty()).collect();
        features.sort_unstable();
        features.dedup();
        let parts = [self.profile.as_deref().unwrap_or("test")].into_iter().chain(features);
        parts.chain(self.targets.iter().map(String::as_str)).collect::<Vec<_>>().join("+")
    }
}

fn cargo() -> Command {
    Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()))
}

pub(crate) fn workspace_root(manifest: &Path) -> Result<PathBuf, HarnessError> {
    let manifest = manifest
        .canonicalize()
        .map_err(|error| HarnessError::Usage(format!("cannot open {}: {error}", manifest.display())))?;
    let folder = manifest.parent().unwrap_or(&manifest);
    // Asking Cargo takes as long as the rest of a run with nothing to do, so the plain cases are settled here.
    let table =
        std::fs::read_to_string(&manifest).ok().and_then(|text| text.parse::<toml::Table>().ok()).unwrap_or_default();
    let names_other = table.get("package").is_some_and(|package| package.get("workspace").is_some());
    let has_outer = || folder.ancestors().skip(1).any(|ancestor| ancestor.join("Cargo.toml").exists());
    if table.contains_key("workspace") || !(names_other || has_outer()) {
        return Ok(folder.to_owned());
    }
    let mut command = cargo();
    command.args(["locate-project", "--workspace", "--message-format=plain", "--manifest-path"]).arg(&manifest);
    let output = command.output().map_err(HarnessError::missing(&command))?;
    let root = String::from_utf8_lossy(&output.stdout);
    let root = Path::new(root.trim_end()).parent().filter(|_| output.status.success());
    root.map(Path::to_owned)
        .ok_or_else(|| HarnessError::BuildFailed(String::from_utf8_lossy(&output.stderr).trim_end().to_owned()))
}

/// Gives a copy the files that decide its build but that git may not hold, and a build folder of its own.
pub(crate) fn prepare_copy(project: &Project, copy: &Project, options: &mut Options) {
    for name in ["Cargo.lock", ".cargo/config.toml"].into_iter().filter(|name| !copy.root.join(name).exists()) {
        // If there is no such file, the copy needs none.
        _ = std::fs::read(project.root.join(name)).and_then(|bytes| {
            testimpact_schemas::file::write_bytes(
                &copy.root.join(name),
                &bytes,
                testimpact_schemas::file::Durability::Cache,
            )
        });
    }
    let manifest = options.manifest_path.take().and_then(|path| project.folder.join(path).canonicalize().ok());
    options.manifest_path = manifest.and_then(|path| Some(copy.root.join(path.strip_prefix(&project.root).ok()?)));
    options.target_dir = Some(copy.root.join("target"));
}

/// What the user's own settings say about running tests, which our stand-in overrides.
struct Configured {
    runner_variables: Vec<OsString>,
    /// For each target in turn, the last being the host.
    runners: Vec<(String, Vec<OsString>)>,
    rustdoc: Option<PathBuf>,
    target_dir: Option<PathBuf>,
}

impl Configured {
    fn build_folder(&self, project: &Project, options: &Options) -> PathBuf {
        options
            .target_dir
            .as_ref()
            .or(self.target_dir.as_ref())
            .map_or(project.root.join("target"), |folder| project.folder.join(folder))
    }

    fn load(project: &Project, options: &Options) -> Result<Configured, cargo_config2::Error> {
        // Naming the host spares a call of rustc. It is the one that we were built for.
        let host = if cfg!(target_env = "musl") { "x86_64-unknown-linux-musl" } else { "x86_64-unknown-linux-gnu" };
        let config = cargo_config2::Config::load_with_options(
            &project.folder,
            cargo_config2::ResolveOptions::default().host_triple(host),
        )?;
        let mut triples = config.build_target_for_cli(&options.targets)?;
        triples.push(host.to_owned());
        let mut runners = Vec::new();
        for triple in &triples {
            let runner =
                config.runner(triple.as_str())?.map(|it| [it.path.into()].into_iter().chain(it.args).collect());
            runners.push((triple.clone(), runner.unwrap_or_default()));
        }
        let variable =
            |triple: &String| format!("CARGO_TARGET_{}_RUNNER", triple.to_uppercase().replace(['-', '.'], "_")).into();
        let runner_variables = triples.iter().map(variable).collect();
        Ok(Configured { runner_variables, runners, rustdoc: config.build.rustdoc, target_dir: config.build.target_dir })
    }
}

/// Builds the project's programs, which `cargo test` does only for a package with integration tests.
pub fn build_programs(project: &Project, options: &BuildOptions) -> Result<Vec<ModuleFile>, HarnessError> {
    let mut command = options.cargo.command("build", project, options.colour);
    for argument in &options.cargo.arguments {
        match argument.split('=').next().unwrap_or_default() {
            "--lib" | "--bin" | "--bins" | "--example" | "--examples" | "--test" | "--tests" | "--bench"
            | "--benches" | "--all-targets" | "--doc" => {}
            _ => _ = command.arg(argument),
        }
    }
    Ok(converse(command, options, &|_| {}, &|| {})?.modules())
}

pub(crate) fn build(project: &Project, options: &BuildOptions, tell: Tell) -> Result<Built, HarnessError> {
    let configured = Configured::load(project, &options.cargo).map_err(|error| {
        let cause = std::error::Error::source(&error).map(|cause| format!(": {cause}")).unwrap_or_default();
        HarnessError::BuildFailed(format!("{error}{cause}"))
    })?;
    let memory = remembered::Memory::new(project, options, &configured.build_folder(project, &options.cargo));
    // A value given with --config can be a secret, and --doc cannot go with --no-run.
    let can_remember =
        !options.cargo.arguments.iter().any(|argument| argument == "--doc" || argument.starts_with("--config"));
    if let Some(remembered) = memory.recall() {
        let mut command = options.cargo.command("test", project, options.colour);
        command.arg("--no-run").args(&options.cargo.arguments);
        let reports = remembered.reports();
        let tell = |stage, module: ModuleFile| {
            let roots = describe::roots(Some(&module.path), &reports, project, &options.cargo);
            tell(stage, module, roots)
        };
        let mut description = converse_and_watch(command, options, &remembered.modules, &tell)?;
        if description.digest(project) == remembered.build {
            description.reports = reports;
            return description.into_built(project, &options.cargo, &configured);
        }
    }
    // Cargo splits a runner at spaces, and this path has none.
    let own_program = format!("/proc/{}/exe", std::process::id());
    let mut command = options.cargo.command("test", project, options.colour);
    command.arg("--no-fail-fast").args(&options.cargo.arguments);
    command.envs(configured.runner_variables.iter().map(|name| (name, format!("{own_program} {}", shim::RUNNER))));
    command
        .env("RUSTDOC", &own_program)
        .env(shim::REAL_RUSTDOC, configured.rustdoc.as_deref().unwrap_or("rustdoc".as_ref()));
    let started = std::time::SystemTime::now();
    let description = converse(command, options, &|_| {}, &|| {})?;
    // A change since Cargo started may or may not be in the reports.
    let is_settled = |path: &PathBuf| path.metadata().and_then(|it| it.modified()).map_or(true, |time| time < started);
    if can_remember && description.settings_files(project).iter().all(is_settled) {
        memory.keep(description.digest(project), description.modules(), &description.reports);
    }
    description.into_built(project, &options.cargo, &configured)
}

/// As [`converse`]. It tells of each module that is linked anew, perhaps twice, and sooner of those that are `expected`.
fn converse_and_watch(
    command: Command,
    options: &BuildOptions,
    expected: &[ModuleFile],
    tell: &(dyn Fn(Stage, ModuleFile) + Sync),
) -> Result<Description, HarnessError> {
    let (end, ender) = std::io::pipe().ok().unzip();
    let folder = expected.iter().filter(|module| module.has_hashed_name).find_map(|module| module.path.parent());
    let seen = |stage, path: PathBuf| {
        let is_meant = |it: &&ModuleFile| it.path == path || (stage == Stage::Compiling && may_become(&path, &it.path));
        expected.iter().filter(is_meant).for_each(|it| tell(stage, it.clone()))
    };
    // If we cannot watch, Cargo's message still comes.
    let watch = || Linking::watch(folder?).ok()?.follow(end.as_ref()?, seen).ok();
    let is_watching = Once::new();
    std::thread::scope(|scope| {
        let _ender = ender;
        let compiles = || is_watching.call_once(|| _ = scope.spawn(watch));
        let rebuilt = |artifact: &Artifact| artifact.module().into_iter().for_each(|it| tell(Stage::Linked, it));
        converse(command, options, &rebuilt, &compiles)
    })
}

/// Whether Cargo could give rustc's `output` the plainer name `path`.
fn may_become(output: &Path, path: &Path) -> bool {
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    name(output).rsplit_once('-').is_some_and(|(stem, _)| stem == name(path).replace('-', "_"))
}

/// Runs Cargo, reading its messages and relaying what it says to people. `on_work` is called when it starts on something.
fn converse(
    mut command: Command,
    options: &BuildOptions,
    rebuilt: &dyn Fn(&Artifact),
    on_work: &(dyn Fn() + Sync),
) -> Result<Description, HarnessError> {
    let mut child = command.spawn().map_err(HarnessError::missing(&command))?;
    let (stdout, stderr) = child.stdout.take().zip(child.stderr.take()).expect("both are piped");
    let (description, held) = std::thread::scope(|scope| {
        let heed = |line: &str| is_news(line).inspect(|&is_news| _ = is_news.then(on_work));
        let held = scope.spawn(move || relay(stderr, options, heed));
        (Description::read(stdout, rebuilt), held.join().unwrap_or_default())
    });
    if child.wait().is_ok_and(|status| status.success()) {
        return description;
    }
    let text = String::from_utf8_lossy(&held);
    let bad_choice = [
        "did not match any packages",
        "not found in workspace",
        "target named",
        "is not defined",
        "does not contain th",
        "none of the selected packages",
    ];
    if description.is_ok_and(|it| it.is_empty()) && bad_choice.iter().any(|it| text.contains(it)) {
        return Err(HarnessError::Usage(format!("Cargo refused the options:\n{}", text.trim_end())));
    }
    Err(failure(&held, options))
}

/// Drops Cargo's lines about running tests, which it is not doing.
fn is_news(line: &str) -> Option<bool> {
    let mut plain = line
        .split('\x1b')
        .enumerate()
        .map(|(index, it)| if index == 0 { it } else { it.split_once('m').map_or(it, |it| it.1) });
    let status = plain
        .find(|part| !part.is_empty())
        .filter(|part| part.starts_with("  "))
        .and_then(|part| part.split_whitespace().next());
    match status {
        Some("Running" | "Doc-tests" | "Executable" | "Finished") => None,
        status => Some(matches!(status, Some("Compiling" | "Downloading" | "Updating" | "Blocking"))),
    }
}

/// Whether the modules include a program's unit tests, but not the program.
pub fn has_unbuilt_programs<'a>(modules: impl Iterator<Item = &'a ModuleKey>) -> bool {
    let keys: Vec<_> = modules.map(|key| key.0.as_str()).collect();
    keys.iter()
        .filter_map(|key| key.split_once("::"))
        .any(|(_, target)| target.starts_with("bin/") && !keys.contains(&target))
}

pub(crate) fn usual_build_folder(project: &Project, options: &Options) -> PathBuf {
    Configured::load(project, options)
        .map_or(project.root.join("target"), |configured| configured.build_folder(project, options))
}

/// The key that Cargo's messages would give the file at `path` in the build folder, if its path alone tells.
pub(crate) fn key_of(path: &Path) -> Option<String> {
    let (folder, name) = (path.parent()?.file_name()?, path.file_name()?.to_str()?);
    match name.strip_prefix("lib").and_then(|name| name.strip_suffix(".so")) {
        _ if path.iter().any(|part| part == "build") => None,
        Some(library) => (!library.contains('-')).then(|| format!("lib/{library}")),
        None if folder == "deps" => None,
        None => Some(format!("{}/{name}", if folder == "examples" { "examples" } else { "bin" })),
    }
}
