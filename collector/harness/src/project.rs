//! Finds the project, and builds it with whichever system it uses.

use crate::suite::{Environment, Split, Suite};
use crate::{HarnessError, cargo, cmake, custom, scan};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use testimpact_schemas::settings::{self, Settings, SettingsError};
use testimpact_schemas::{Configuration, Digest, ModuleKey, Root, Roots};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum System {
    Cargo,
    CMake,
    /// Whatever testimpact.toml describes, which may be nothing.
    Custom,
}

#[derive(Clone, Debug)]
pub struct Project {
    pub root: PathBuf,
    /// Where the user is, which decides Cargo's default packages and its settings.
    pub folder: PathBuf,
    pub system: System,
}

#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct BuildOptions {
    pub cargo: cargo::Options,
    /// CMake's build folder.
    pub build_dir: Option<PathBuf>,
    /// The name given with `--config`.
    pub name: Option<String>,
    /// Show nothing, and put the messages of a failed build in its error.
    #[serde(skip)]
    pub quiet: bool,
    #[serde(skip)]
    pub colour: bool,
    /// Only describe a CMake build, as `ctest` would find it.
    #[serde(skip)]
    pub as_it_is: bool,
}

impl BuildOptions {
    /// A digest of what chooses the packages and targets that are built.
    pub fn scope(&self, project: &Project) -> Digest {
        let neutral = ["--locked", "--offline", "--frozen", "--ignore-rust-version"];
        let arguments: Vec<_> =
            self.cargo.arguments.iter().filter(|argument| !neutral.contains(&argument.as_str())).collect();
        let chosen = self.cargo.manifest_path.as_ref().and_then(|path| project.folder.join(path).canonicalize().ok());
        let nearest =
            || project.folder.ancestors().map(|folder| folder.join("Cargo.toml")).find(|manifest| manifest.is_file());
        let manifest = chosen.or_else(nearest).filter(|_| project.system == System::Cargo);
        Digest::of(format!(
            "{arguments:?} {:?}",
            manifest.as_ref().and_then(|path| path.strip_prefix(&project.root).ok())
        ))
    }
}

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct ModuleFile {
    pub key: ModuleKey,
    pub path: PathBuf,
    /// Its file's name has a hash that changes with the package's version.
    pub has_hashed_name: bool,
}

/// The outcome of a build.
#[derive(Clone, Debug)]
pub struct Built {
    pub roots: Roots,
    pub modules: Vec<ModuleFile>,
    /// The project's own Rust libraries, which doctests link.
    pub libraries: Vec<PathBuf>,
    pub suites: Vec<Suite>,
    pub consulted: Option<cargo::Consulted>,
}

impl Project {
    /// Finds the project that `folder` is in. The nearest description wins, and Cargo before CMake.
    pub fn find(folder: &Path, options: &BuildOptions) -> Result<Project, HarnessError> {
        let project = |root: &Path, system| Ok(Project { root: root.to_owned(), folder: folder.to_owned(), system });
        if let Some(build_dir) = &options.build_dir
            && let Some(root) = cmake::source_of(&folder.join(build_dir))
        {
            return project(&root, System::CMake);
        }
        if let Some(manifest) = &options.cargo.manifest_path {
            return project(&cargo::workspace_root(&folder.join(manifest))?, System::Cargo);
        }
        for ancestor in folder.ancestors() {
            let has = |name: &str| ancestor.join(name).is_file();
            if has("Cargo.toml") && options.build_dir.is_none() {
                return project(&cargo::workspace_root(&ancestor.join("Cargo.toml"))?, System::Cargo);
            } else if let Some(root) = cmake::source_of(ancestor) {
                return project(&root, System::CMake);
            } else if has("CMakeLists.txt") {
                return project(&cmake::top_folder(ancestor), System::CMake);
            } else if has(settings::FILE_NAME) {
                return project(ancestor, System::Custom);
            }
        }
        Err(HarnessError::NoProject(folder.to_owned()))
    }

    /// A folder without a build system, for delivered programs and manual tests.
    pub fn bare(root: &Path) -> Project {
        Project { root: root.to_owned(), folder: root.to_owned(), system: System::Custom }
    }

    /// Reads its settings. A `[build]` table there takes the place of Cargo or CMake.
    pub fn settings(&mut self) -> Result<Settings, SettingsError> {
        let settings = Settings::load(&self.root)?;
        if settings.build.is_some() {
            self.system = System::Custom;
        }
        Ok(settings)
    }

    pub fn configuration(&self, options: &BuildOptions) -> Configuration {
        Configuration(options.name.clone().unwrap_or_else(|| match self.system {
            System::Cargo => options.cargo.configuration(),
            System::CMake => {
                let folder = cmake::build_folder(self, options);
                folder
                    .strip_prefix(&self.root)
                    .ok()
                    .or(folder.file_name().map(Path::new))
                    .unwrap_or(&folder)
                    .display()
                    .to_string()
            }
            System::Custom => "default".into(),
        }))
    }

    pub fn build(&self, options: &BuildOptions, settings: &Settings, tell: Tell) -> Result<Built, HarnessError> {
        if self.system != System::Cargo && !options.cargo.arguments.is_empty() {
            return Err(HarnessError::Usage(format!(
                "`{}` is an option of Cargo, which does not build this project",
                options.cargo.arguments[0]
            )));
        }
        let mut built = match self.system {
            System::Cargo => cargo::build(self, options, tell)?,
            System::CMake => cmake::build(self, options, tell)?,
            System::Custom => custom::build(self, options, settings)?,
        };
        custom::add_tests(self, settings, &mut built);
        Ok(built)
    }

    /// Another checkout of this project at `root`, with options that build it as this one is built, but apart from it.
    pub fn copy_at(&self, root: &Path, options: &BuildOptions) -> Result<(Project, BuildOptions), HarnessError> {
        let moved = |path: &Path| path.strip_prefix(&self.root).ok().map(|inside| root.join(inside));
        let folder = moved(&self.folder).filter(|folder| folder.is_dir()).unwrap_or(root.to_owned());
        let (copy, mut options) =
            (Project { root: root.to_owned(), folder, system: self.system.clone() }, options.clone());
        match self.system {
            System::Cargo => cargo::prepare_copy(self, &copy, &mut options.cargo),
            System::CMake => options.build_dir = Some(cmake::prepare_copy(self, &copy, &options)?),
            System::Custom => {}
        }
        Ok((copy, options))
    }

    /// Adds a test program that was not described, but seen to run in `folder`. Both are relative to the project.
    pub fn add_program(&self, program: &Path, folder: &Path, built: &mut Built) {
        if self.root.join(program).is_file() {
            let name = program.display().to_string();
            let folder = self.root.join(folder).components().collect();
            let suite = Suite::command(&name, self.root.join(program), folder, own_environment());
            custom::add_program(self, Suite { split: Split::Any, ..suite }, built);
        }
    }

    /// Names a program or library that was seen to run as the build would, unless it belongs to the system or a tool.
    pub fn module_at(&self, path: &Path, roots: &Roots) -> Option<ModuleFile> {
        let path = path.canonicalize().ok().filter(|real| scan::is_module(real))?;
        let (place, name) = (roots.place(&path), path.file_name()?.to_string_lossy());
        let is_tool = ["usr", "lib", "lib64", "bin", "sbin", "etc", "nix", "snap"]
            .iter()
            .any(|top| place.path().starts_with(top))
            || place.path().iter().any(|part| part.as_encoded_bytes().starts_with(b"."));
        let key = match place.root {
            Root::Build if self.system == System::Cargo => cargo::key_of(place.path())?,
            Root::Build | Root::Project => place.path().display().to_string(),
            Root::Home | Root::System if !is_tool => name.into_owned(),
            _ => return None,
        };
        Some(ModuleFile { key: ModuleKey(key), path, has_hashed_name: false })
    }

    /// The roots as they are without asking the build system, which is nearly always as a build would give them.
    pub fn usual_roots(&self, options: &BuildOptions, settings: &Settings) -> Roots {
        match self.system {
            System::Cargo => self.roots(Some(&cargo::usual_build_folder(self, &options.cargo)), None),
            System::CMake => self.roots(Some(&cmake::build_folder(self, options)), None),
            System::Custom => self.roots(custom::build_folder(self, settings).as_deref(), None),
        }
    }

    /// The roots, for a project whose build is in `build`.
    pub(crate) fn roots(&self, build: Option<&Path>, toolchain: Option<&Path>) -> Roots {
        let home = std::env::home_dir();
        let cargo_home =
            std::env::var_os("CARGO_HOME").map(PathBuf::from).or(home.as_ref().map(|home| home.join(".cargo")));
        let folders = [
            (Root::Project, Some(self.root.clone())),
            (Root::Build, build.map(Path::to_owned)),
            (Root::Toolchain, toolchain.map(Path::to_owned)),
            (Root::CargoHome, cargo_home),
            (Root::Home, home),
        ];
        Roots::new(folders.into_iter().filter_map(|(root, folder)| Some((root, folder?))))
    }
}

/// How far the build has come with a module.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The file at its path, if any, is still the previous build's.
    Compiling,
    Linked,
}

/// Told of modules while the build goes on, with the roots that the build is likely to have.
pub type Tell<'a> = &'a (dyn Fn(Stage, ModuleFile, Roots) + Sync);

pub(crate) fn own_environment() -> Arc<Environment> {
    Arc::new(std::env::vars_os().collect())
}

/// Runs a step of a build. Its output goes to standard error as it comes, but not before `is_news` accepts a line or
/// the step fails, so that a build with nothing to do says nothing.
pub(crate) fn run_step(
    mut command: Command,
    options: &BuildOptions,
    is_news: &dyn Fn(&str) -> bool,
) -> Result<(), HarnessError> {
    let (reader, writer) = std::io::pipe().map_err(HarnessError::missing(&command))?;
    let copy = writer.try_clone().map_err(HarnessError::missing(&command))?;
    command.stdin(Stdio::null()).stdout(copy).stderr(writer);
    let mut child = command.spawn().map_err(HarnessError::missing(&command))?;
    drop(command);
    let held = relay(reader, options, |line| Some(is_news(line)));
    if child.wait().is_ok_and(|status| status.success()) { Ok(()) } else { Err(failure(&held, options)) }
}

/// Passes lines on once `is_news` has accepted one, and returns those that were held back. `None` drops a line.
pub(crate) fn relay(
    output: impl std::io::Read,
    options: &BuildOptions,
    is_news: impl Fn(&str) -> Option<bool>,
) -> Vec<u8> {
    use std::io::{BufRead, Write};
    let (mut held, mut showing) = (Vec::new(), false);
    for line in std::io::BufReader::new(output).split(b'\n').map_while(Result::ok) {
        let Some(news) = is_news(&String::from_utf8_lossy(&line)) else { continue };
        held.extend(line.into_iter().chain(*b"\n"));
        showing |= news && !options.quiet;
        if showing {
            // A closed standard error must not stop the build.
            _ = std::io::stderr().write_all(&std::mem::take(&mut held));
        }
    }
    held
}

pub(crate) fn failure(held: &[u8], options: &BuildOptions) -> HarnessError {
    if options.quiet {
        return HarnessError::BuildFailed(String::from_utf8_lossy(held).trim_end().to_owned());
    }
    _ = std::io::Write::write_all(&mut std::io::stderr(), held);
    HarnessError::BuildFailed(String::new())
}
