//! A project with its settings and its store, and the same once it is built.

use crate::args::BuildArgs;
use crate::exit::Usage;
use crate::known::Known;
use crate::{RESERVE, ui};
use anyhow::{Context, Result};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::SystemTime;
use testimpact_collector::{Ignored, Inputs, Modules, Opened, Tests, discover};
use testimpact_harness::{BuildOptions, Built, HarnessError, ModuleFile, Project, Stage, System, cargo};
use testimpact_schemas::impact::History;
use testimpact_schemas::settings::Settings;
use testimpact_schemas::{Configuration, Root, Roots};
use testimpact_store::{Catalog, Contents, Scope, Store};

const STATE: &str = ".testimpact";

#[derive(Clone)]
pub struct Workspace {
    pub project: Project,
    pub settings: Arc<Settings>,
    pub store: Store,
    pub options: BuildOptions,
    pub configuration: Configuration,
    pub ignored: Ignored,
}

/// A project that has just been built.
pub struct Current {
    pub inputs: Inputs,
    pub tests: Tests,
    pub libraries: Vec<PathBuf>,
    pub consulted: Option<cargo::Consulted>,
    pub started: SystemTime,
}

impl Current {
    /// The folders of path dependencies that lie outside the project.
    pub fn outside_packages(&self) -> Vec<PathBuf> {
        self.consulted.iter().flat_map(|consulted| consulted.outside_packages(self.inputs.roots())).collect()
    }
}

/// What the store says about one configuration.
#[derive(Default)]
pub struct Recorded {
    pub catalog: Catalog,
    pub history: History,
}

impl Workspace {
    pub fn open(args: &BuildArgs) -> Result<Workspace> {
        Workspace::find(args, false)
    }

    /// As [`Workspace::open`], but outside a project the present folder becomes one, for delivered programs.
    pub fn open_anywhere(args: &BuildArgs) -> Result<Workspace> {
        Workspace::find(args, true)
    }

    fn find(args: &BuildArgs, anywhere: bool) -> Result<Workspace> {
        let folder =
            std::env::current_dir().map_err(|error| anyhow::anyhow!("cannot tell the present folder: {error}"))?;
        let options = args.options();
        let moved = std::env::var_os("TESTIMPACT_DIR").filter(|it| !it.is_empty()).map(|it| folder.join(it));
        let mut project = match Project::find(&folder, &options) {
            Err(error @ HarnessError::NoProject(_)) => {
                let with_state = folder.ancestors().find(|ancestor| ancestor.join(STATE).is_dir());
                let stands_alone = anywhere || moved.as_ref().is_some_and(|state| state.join(".gitignore").exists());
                Project::bare(with_state.or(stands_alone.then_some(&folder)).ok_or(error)?)
            }
            found => found?,
        };
        let settings = Arc::new(project.settings()?);
        let store = Store::new(moved.unwrap_or(project.root.join(STATE)));
        let workspace = Workspace {
            configuration: project.configuration(&options),
            project,
            settings,
            store,
            options,
            ignored: Ignored::default(),
        };
        if !args.last {
            return Ok(workspace);
        }
        let last =
            Known::latest(&workspace.store).context(Usage("--last needs an earlier `run` in this project".into()))?;
        Ok(workspace.like(&last))
    }

    /// The same project in a configuration that has been used before.
    pub fn like(&self, known: &Known) -> Workspace {
        let folder = Some(self.project.root.join(&known.folder))
            .filter(|folder| folder.is_dir())
            .unwrap_or(self.project.root.clone());
        let project = Project { folder, ..self.project.clone() };
        Workspace {
            project,
            options: known.options.clone(),
            configuration: known.configuration.clone(),
            ..self.clone()
        }
    }

    pub fn load(&self, scope: Scope) -> Result<Contents> {
        let contents = self.store.load(scope)?;
        contents.warnings.iter().for_each(ui::warn);
        Ok(contents)
    }

    pub fn recorded(&self) -> Result<Recorded> {
        let Contents { catalog, mut histories, .. } = self.load(Scope::One(&self.configuration))?;
        Ok(Recorded { catalog, history: histories.remove(&self.configuration).unwrap_or_default() })
    }

    fn build_options(&self) -> BuildOptions {
        BuildOptions { quiet: ui::style().quiet, colour: ui::has_colour(), ..self.options.clone() }
    }

    pub fn build(&self) -> Result<Current> {
        self.build_with(&self.build_options())
    }

    pub fn build_silently(&self) -> Result<Current> {
        self.build_with(&BuildOptions { quiet: true, ..self.options.clone() })
    }

    /// For commands that do not build, and learn of modules as they run.
    pub fn unbuilt_inputs(&self) -> Inputs {
        self.inputs(&[], &self.project.usual_roots(&self.options, &self.settings))
    }

    /// Analyses each program that is finished while others are still being built.
    fn build_with(&self, options: &BuildOptions) -> Result<Current> {
        let (started, opened) = (SystemTime::now(), &Opened::default());
        let ((told, queue), has_ended) = (mpsc::channel(), &AtomicBool::new(false));
        let queue = &Mutex::new(queue);
        let next = || queue.lock().ok()?.recv().ok().filter(|_| !has_ended.load(Ordering::Relaxed));
        let follow = |(stage, module, roots): (Stage, ModuleFile, Roots)| match stage {
            Stage::Compiling => {
                opened.expect(&module, &self.load_modules(&[], &roots, opened));
                // An analysis takes up to about twice its program's size.
                RESERVE.warm(module.path.metadata().map_or(0, |previous| 2 * previous.len()));
            }
            Stage::Linked => _ = self.load_modules(&[module], &roots, opened),
        };
        std::thread::scope(move |scope| {
            let _reserve = RESERVE.keep();
            (0..Modules::AT_ONCE).for_each(|_| _ = scope.spawn(move || std::iter::from_fn(next).for_each(follow)));
            let tell = |stage, module, roots| _ = told.send((stage, module, roots));
            let built = self.project.build(options, &self.settings, &tell);
            has_ended.store(true, Ordering::Relaxed);
            let mut built = built?;
            if built.suites.is_empty() && self.project.system == System::Custom {
                Known::add_collected_suites(self, &mut built);
            }
            self.analyse(built, started, opened)
        })
    }

    pub fn analyse(&self, built: Built, started: SystemTime, opened: &Opened) -> Result<Current> {
        let inputs = self.inputs_of(self.load_modules(&built.modules, &built.roots, opened));
        let tests = discover(built.suites, &inputs, self.ignored)?;
        Ok(Current { inputs, tests, libraries: built.libraries, consulted: built.consulted, started })
    }

    pub fn inputs(&self, modules: &[ModuleFile], roots: &Roots) -> Inputs {
        self.inputs_of(self.load_modules(modules, roots, &Opened::default()))
    }

    fn inputs_of(&self, modules: Modules) -> Inputs {
        Inputs::new(modules, self.settings.clone(), self.store.folder.clone())
    }

    fn load_modules(&self, modules: &[ModuleFile], roots: &Roots, opened: &Opened) -> Modules {
        let build = roots.folder(Root::Build);
        // A project that is built among its sources keeps the cache with the state, where git does not see it.
        let apart = build != Path::new("/") && build != roots.folder(Root::Project) && build.is_dir();
        if !apart {
            // If the folder cannot be made, the cache fails too and only costs time.
            _ = self.store.create();
        }
        let cache = if apart { build.join(testimpact_harness::CACHE_FOLDER) } else { self.store.folder.join("cache") };
        Modules::load(modules, roots, cache, &self.settings.not_collected, opened)
    }

    /// Builds the project, and reads the store meanwhile.
    pub fn prepare(&self) -> Result<(Current, Recorded)> {
        self.prepare_after(|| ())
    }

    /// As [`Workspace::prepare`], with something to do to the store first.
    pub fn prepare_after(&self, first: impl FnOnce() + Send) -> Result<(Current, Recorded)> {
        let (current, recorded) = std::thread::scope(|scope| {
            let recorded = scope.spawn(|| {
                first();
                // Every choice unpacks the newest run's inputs.
                let unpack = |it: &Recorded| _ = it.history.tables.values().next_back().map(|run| run.inputs.get());
                self.recorded().inspect(unpack)
            });
            (self.build(), recorded.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        let (current, recorded) = (current?, recorded?);
        self.add_unreported_modules(&current, &recorded.history)?;
        Ok((current, recorded))
    }

    /// Roles and collected commands can run programs that the tests' build does not make.
    pub fn add_unreported_modules(&self, current: &Current, history: &History) -> Result<()> {
        let modules = &current.inputs.modules;
        let unreported = || {
            let external = history.tests.iter().filter(|(id, _)| id.is_external()).flat_map(|(_, test)| test.records());
            let tables =
                external.filter_map(|(result, _)| history.tables.get(&result.run)).flat_map(|tables| &tables.modules);
            let is_undescribed = self.project.system == System::Custom;
            let in_roles = history
                .tables
                .values()
                .rev()
                .flat_map(|tables| &tables.modules)
                .filter(move |module| module.in_role || is_undescribed);
            tables.chain(in_roles).filter(|module| modules.get(&module.key).is_none())
        };
        if unreported().any(|module| module.place.root == Root::Build) {
            self.add_programs(current)?;
        }
        for module in unreported() {
            modules.add(ModuleFile {
                key: module.key.clone(),
                path: modules.roots.resolve(&module.place),
                has_hashed_name: false,
            });
        }
        Ok(())
    }

    /// Adds the programs that `cargo test` does not build.
    pub fn add_programs(&self, current: &Current) -> Result<()> {
        let modules = &current.inputs.modules;
        if self.project.system == System::Cargo
            && cargo::has_unbuilt_programs(modules.all().iter().map(|module| &module.key))
        {
            let programs = cargo::build_programs(&self.project, &self.build_options())?;
            programs
                .into_iter()
                .filter(|program| modules.get(&program.key).is_none())
                .for_each(|program| _ = modules.add(program));
        }
        Ok(())
    }
}
