//! Turns Cargo's JSON messages and our stand-in's reports into modules and suites.

use super::shim::{self, Report};
use super::{Configured, Consulted, Options};
use crate::HarnessError;
use crate::project::{Built, ModuleFile, Project};
use crate::suite::{Environment, Split, Suite};
use serde::Deserialize;
use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use testimpact_schemas::{Digest, Hasher, ModuleKey, Root, Roots, TestId, TestKind, file};

#[derive(Deserialize)]
pub(super) struct Artifact {
    package_id: String,
    manifest_path: PathBuf,
    target: Target,
    profile: Profile,
    filenames: Vec<PathBuf>,
    executable: Option<PathBuf>,
    fresh: bool,
}

#[derive(Deserialize)]
struct ScriptOutput {
    package_id: String,
    out_dir: PathBuf,
}

#[derive(Deserialize)]
struct Target {
    name: String,
    kind: Vec<String>,
}

#[derive(Deserialize)]
struct Profile {
    test: bool,
}

impl Artifact {
    /// From an id such as `path+file:///shop/till#0.1.0` or `path+file:///shop/cli#till@0.1.0`.
    fn package(&self) -> &str {
        let (url, fragment) = self.package_id.rsplit_once('#').unwrap_or((&self.package_id, ""));
        fragment.split_once('@').map_or_else(|| url.rsplit('/').next().unwrap_or(url), |(name, _)| name)
    }

    fn kind(&self) -> &str {
        self.target.kind.first().map_or("", String::as_str)
    }

    fn is_library(&self) -> bool {
        !matches!(self.kind(), "bin" | "example" | "test" | "bench" | "custom-build")
    }

    /// Named as nextest names it.
    fn suite(&self) -> String {
        let (package, name) = (self.package(), &self.target.name);
        match self.kind() {
            "test" => format!("{package}::{name}"),
            kind @ ("bin" | "example" | "bench") => format!("{package}::{kind}/{name}"),
            _ => package.to_owned(),
        }
    }

    pub fn module(&self) -> Option<ModuleFile> {
        let library = || {
            self.filenames.iter().find(|path| path.extension() == Some("so".as_ref()) && self.kind() != "proc-macro")
        };
        let path = self.executable.as_ref().or_else(library).filter(|_| self.kind() != "custom-build")?.clone();
        let is_suite = self.profile.test || matches!(self.kind(), "test" | "bench");
        let key = match self.kind() {
            _ if is_suite => self.suite(),
            "example" => format!("examples/{}", self.target.name),
            "bin" => format!("bin/{}", self.target.name),
            _ => format!("lib/{}", self.target.name),
        };
        Some(ModuleFile { key: ModuleKey(key), path, has_hashed_name: is_suite })
    }
}

#[derive(Default)]
pub(super) struct Description {
    artifacts: Vec<Artifact>,
    script_outputs: Vec<Vec<u8>>,
    pub reports: Vec<Report>,
}

impl Description {
    /// Tells `rebuilt` of each artifact that Cargo has just finished.
    pub fn read(output: impl Read, rebuilt: &dyn Fn(&Artifact)) -> Result<Description, HarnessError> {
        let unreadable =
            |error: &dyn std::fmt::Display| HarnessError::Unreadable(format!("cannot read Cargo's messages: {error}"));
        let mut description = Description::default();
        let mut output = BufReader::with_capacity(1 << 16, output);
        let mut line = Vec::new();
        while output.read_until(b'\n', &mut line).map_err(|it| unreadable(&it))? > 0 {
            if line.starts_with(br#"{"reason":"compiler-artifact""#) {
                description.artifacts.push(serde_json::from_slice(&line).map_err(|it| unreadable(&it))?);
                description.artifacts.last().into_iter().filter(|artifact| !artifact.fresh).for_each(rebuilt);
            } else if line.starts_with(br#"{"reason":"build-script-executed""#) {
                description.script_outputs.push(line.clone());
            } else if let Some(length) = line.strip_prefix(shim::HEADER.as_bytes()) {
                let length = String::from_utf8_lossy(length).trim_end().parse().map_err(|it| unreadable(&it))?;
                line.clear();
                output.by_ref().take(length).read_to_end(&mut line).map_err(|it| unreadable(&it))?;
                description.reports.push(file::decode(&line).map_err(|it| unreadable(&it))?);
            }
            line.clear();
        }
        // Cargo reports artifacts as they finish.
        description.artifacts.sort_by(|a, b| (&a.package_id, &a.filenames).cmp(&(&b.package_id, &b.filenames)));
        Ok(description)
    }

    /// The manifests and Cargo's settings, which say what a test is started with.
    pub fn settings_files(&self, project: &Project) -> BTreeSet<PathBuf> {
        let cargo_home = project.roots(None, None).folder(Root::CargoHome).to_owned();
        let folders = project.folder.ancestors().map(|folder| folder.join(".cargo")).chain([cargo_home.clone()]);
        let manifests = self
            .artifacts
            .iter()
            .map(|artifact| artifact.manifest_path.clone())
            .filter(|path| !path.starts_with(&cargo_home));
        folders
            .flat_map(|folder| ["config", "config.toml"].map(|name| folder.join(name)))
            .chain(manifests)
            .chain([project.root.join("Cargo.toml")])
            .collect()
    }

    /// A digest of all that the stand-in's reports follow from, besides the call itself.
    pub fn digest(&self, project: &Project) -> Digest {
        let mut digest = Hasher::default();
        for path in self.settings_files(project) {
            digest.bytes(std::fs::read(path).unwrap_or_default());
        }
        for artifact in &self.artifacts {
            artifact.filenames.iter().for_each(|path| _ = digest.bytes(path.as_os_str().as_encoded_bytes()));
        }
        digest.digest(Digest::unordered(self.script_outputs.iter().map(Digest::of))).finish()
    }

    pub fn is_empty(&self) -> bool {
        self.artifacts.is_empty()
    }

    pub fn modules(&self) -> Vec<ModuleFile> {
        let mut modules: Vec<ModuleFile> = Vec::new();
        for mut module in self.artifacts.iter().filter_map(Artifact::module) {
            if !modules.iter().any(|known| known.path == module.path) {
                while modules.iter().any(|known| known.key == module.key) {
                    module.key.0.push('\'');
                }
                modules.push(module);
            }
        }
        modules
    }

    pub fn into_built(
        self,
        project: &Project,
        options: &Options,
        configured: &Configured,
    ) -> Result<Built, HarnessError> {
        let roots = roots(self.artifacts.first().and_then(|it| it.filenames.first()), &self.reports, project, options);
        let modules = self.modules();
        let own = self
            .artifacts
            .iter()
            .filter(|artifact| artifact.manifest_path.starts_with(&project.root) && artifact.executable.is_none());
        let libraries =
            own.flat_map(|artifact| &artifact.filenames).filter(|path| path.extension().is_some()).cloned().collect();

        let scripts = self.library_scripts(&roots);
        let mut suites = Vec::new();
        for report in &self.reports {
            let mut environment: Environment = report.environment.iter().cloned().collect();
            // A test must not see what we told Cargo.
            for name in configured
                .runner_variables
                .iter()
                .map(OsString::as_os_str)
                .chain(["RUSTDOC", shim::REAL_RUSTDOC].map(OsStr::new))
            {
                match std::env::var_os(name) {
                    Some(value) => environment.insert(name.to_owned(), value),
                    None => environment.remove(name),
                };
            }
            let suite = Suite::command("", PathBuf::new(), report.folder.clone(), Arc::new(environment));
            suites.push(match &report.arguments[..] {
                [first, program, ..] if first == shim::RUNNER => {
                    self.program_suite(suite, program.as_ref(), &modules, configured, options)?
                }
                arguments => doctest_suite(Suite { context: scripts, ..suite }, arguments, configured, options),
            });
        }
        let mut seen = std::collections::HashSet::new();
        for suite in &mut suites {
            while TestId::new(&suite.name, "").is_external() || !seen.insert(suite.name.clone()) {
                suite.name.push('\'');
            }
        }
        Ok(Built { roots, modules, libraries, suites, consulted: Some(self.consulted(project)) })
    }

    fn consulted(&self, project: &Project) -> Consulted {
        let package = |artifact: &Artifact| artifact.manifest_path.with_file_name("");
        let outputs =
            self.artifacts.iter().filter_map(|artifact| Some((artifact.filenames.first()?.clone(), package(artifact))));
        let scripts = self.script_outputs.iter().filter_map(|line| {
            let script: ScriptOutput = serde_json::from_slice(line).ok()?;
            Some((
                script.out_dir,
                package(self.artifacts.iter().find(|artifact| artifact.package_id == script.package_id)?),
            ))
        });
        Consulted { folder: project.folder.clone(), outputs: outputs.collect(), scripts: scripts.collect() }
    }

    fn program_suite(
        &self,
        suite: Suite,
        program: &Path,
        modules: &[ModuleFile],
        configured: &Configured,
        options: &Options,
    ) -> Result<Suite, HarnessError> {
        let artifact = self.artifacts.iter().find(|artifact| artifact.executable.as_deref() == Some(program));
        let artifact = artifact.ok_or_else(|| {
            HarnessError::Unreadable(format!("Cargo ran {} without having reported it", program.display()))
        })?;
        Ok(Suite {
            name: artifact.suite(),
            whole_name: artifact.target.name.clone(),
            kind: TestKind::Test,
            split: Split::Rust,
            runner: runner_for(configured, |triple| program.iter().any(|part| part == triple)),
            program: program.to_owned(),
            module: modules.iter().find(|module| module.path == program).map(|module| module.key.clone()),
            arguments: options.test_arguments.iter().map(OsString::from).collect(),
            ..suite
        })
    }

    /// What a build script told Cargo reaches a dependency's code without being in any file that rustdoc reads.
    fn library_scripts(&self, roots: &Roots) -> Digest {
        let is_of_library = |line: &&Vec<u8>| {
            let Ok(script) = serde_json::from_slice::<ScriptOutput>(line) else { return true };
            self.artifacts.iter().any(|it| it.package_id == script.package_id && it.is_library())
        };
        let (roots, scripts) = (roots.embedded(), self.script_outputs.iter().filter(is_of_library));
        Digest::unordered(scripts.map(|line| Digest::of(roots.neutralise(line))))
    }
}

fn doctest_suite(suite: Suite, given: &[OsString], configured: &Configured, options: &Options) -> Suite {
    let mut arguments = Vec::new();
    let mut given = given.iter();
    while let Some(argument) = given.next() {
        match argument.to_str().unwrap_or_default() {
            "--test-runtool" | "--test-runtool-arg" | "--error-format" | "--color" => _ = given.next(),
            option if option.starts_with("--json=") || option.starts_with("--error-format=") => {}
            _ => arguments.push(argument.clone()),
        }
    }
    let runner = runner_for(configured, |triple| arguments.iter().any(|argument| argument == triple));
    for (index, word) in runner.into_iter().enumerate() {
        arguments.extend([if index == 0 { "--test-runtool" } else { "--test-runtool-arg" }.into(), word]);
    }
    arguments.extend(options.test_arguments.iter().flat_map(|argument| ["--test-args".into(), argument.into()]));

    let variable = |name: &str| suite.environment.get(OsStr::new(name)).cloned().unwrap_or_default();
    let beside_cargo = Some(Path::new(&variable("CARGO")).with_file_name("rustdoc")).filter(|path| path.is_file());
    Suite {
        name: format!("doc:{}", variable("CARGO_PKG_NAME").display()),
        whole_name: "doctests".into(),
        kind: TestKind::Doctest,
        program: configured.rustdoc.clone().or(beside_cargo).unwrap_or("rustdoc".into()),
        arguments,
        source_folder: variable("CARGO_MANIFEST_DIR").into(),
        ..suite
    }
}

pub(super) fn roots(output: Option<&PathBuf>, reports: &[Report], project: &Project, options: &Options) -> Roots {
    let marked = output.and_then(|output| output.ancestors().take(7).find(|it| it.join(".rustc_info.json").exists()));
    let build = marked.map_or_else(|| super::usual_build_folder(project, options), Path::to_owned);
    let cargo = reports.iter().flat_map(|report| &report.environment).find(|variable| variable.0 == "CARGO");
    let toolchain = cargo
        .and_then(|variable| Path::new(&variable.1).ancestors().nth(2))
        .filter(|it| it.join("lib/rustlib").is_dir());
    project.roots(Some(&build), toolchain)
}

fn runner_for(configured: &Configured, is_target: impl Fn(&str) -> bool) -> Vec<OsString> {
    let runner = configured.runners.iter().find(|(triple, _)| is_target(triple)).or(configured.runners.last());
    runner.map(|(_, runner)| runner.clone()).unwrap_or_default()
}
