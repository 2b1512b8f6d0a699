//! The observation of one test: all of its processes, from their paused calls to a [`Footprint`].

use crate::modules::Module;
use crate::observer::Observer;
use crate::paths::{PathLog, Scratch};
use crate::searches::Searches;
use crate::services::{self, Endpoints};
use crate::stamp::FileStamp;
use crate::variables;
use roaring::RoaringBitmap;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use testimpact_binary::VariableLog;
use testimpact_harness::{Environment, Framework};
use testimpact_schemas::impact::Incomplete;
use testimpact_schemas::input::{Claim, Input, View};
use testimpact_schemas::manifest::Positions;
use testimpact_schemas::{Digest, ModuleKey, Root};
use testimpact_trace::{Access, Diversion, Endpoint, Event, Group, Listener, LoadBias, Mapping, Notification};
use testimpact_trace::{RemoteAddress, SharedCode, SharedMap, Task};

/// libtest reads these once, and then the terminal's description, whatever the test does.
const TERMINAL: [&str; 3] = ["TERM", "TERMINFO", "TERMINFO_DIRS"];

/// All that one test depended on.
#[derive(Clone, Default)]
pub struct Footprint {
    /// Indexes into each module's manifest.
    pub methods: Vec<(Arc<Module>, RoaringBitmap)>,
    pub positions: Positions,
    pub inputs: Vec<(Input, Digest)>,
    pub incomplete: Option<Incomplete>,
    /// Whether our watching could have made it fail.
    pub sensitive: bool,
    pub changed_own_input: bool,
    /// What it talked to outside itself, before any role has answered for that.
    pub contacted: Vec<Endpoint>,
    pub written: Vec<PathBuf>,
    pub disturbed: Option<PathBuf>,
}

impl Footprint {
    /// Adds what a fixture or a role did on the test's behalf.
    pub fn absorb(&mut self, other: &Footprint) {
        for (module, methods) in &other.methods {
            match self
                .methods
                .iter_mut()
                .find(|(own, _)| own.key == module.key && own.manifest_id == module.manifest_id)
            {
                Some((_, own)) => *own |= methods,
                None => self.methods.push((module.clone(), methods.clone())),
            }
        }
        self.positions = self.positions.max(other.positions);
        self.inputs.extend(other.inputs.iter().cloned());
        self.inputs.sort();
        self.inputs.dedup();
        let new: Vec<_> =
            other.contacted.iter().filter(|endpoint| !self.contacted.contains(endpoint)).cloned().collect();
        self.contacted.extend(new);
        self.incomplete = self.incomplete.take().or(other.incomplete.clone());
    }
}

/// Maps that the last test has finished with. New ones cost more than clearing these.
#[derive(Default)]
pub struct SpareMaps(Vec<Probes>);

struct Probes {
    code: Arc<SharedCode>,
    map: SharedMap,
}

struct ModuleUse {
    module: Arc<Module>,
    probes: Option<Probes>,
    /// How often its file was opened, and how often the loader went on to map it.
    opened: u32,
    mapped: u32,
    started: u32,
    /// Its code ran somewhere without probes.
    unprobed: bool,
}

/// What a diverted thread is installing.
struct Installing {
    diversion: Diversion,
    module: FileStamp,
}

pub struct Session<'a> {
    observer: &'a Observer<'a>,
    paths: PathLog,
    spare: SpareMaps,
    modules: FxHashMap<FileStamp, ModuleUse>,
    variable_logs: Vec<Probes>,
    /// Tasks that have asked for a new program, which may be a module.
    starting: FxHashMap<Task, Option<FileStamp>>,
    /// For each starting task, its C library's hook and where that library is.
    c_libraries: FxHashMap<Task, (Arc<SharedCode>, LoadBias)>,
    /// The library that a task is in the middle of mapping.
    mapping: FxHashMap<Task, FileStamp>,
    installing: FxHashMap<Task, Installing>,
    searches: Searches,
    pub endpoints: Endpoints,
    pub groups: Vec<Group>,
    /// Claims that the caller has not taken yet.
    pub new_claims: Vec<Claim>,
    /// Leave out listings of the build folder, as rustdoc makes them only to find libraries that it then reads.
    pub is_doctest: bool,
    reads_any_variable: bool,
    has_leak_checker: bool,
    attaches_tracer: bool,
    /// Modules whose metadata it asked for by path. Mostly that is only to see that they are there.
    looked_for: FxHashSet<ModuleKey>,
    ran_foreign_program: bool,
    sensitive: bool,
    incomplete: Option<Incomplete>,
}

impl<'a> Session<'a> {
    pub fn new(observer: &'a Observer<'a>, scratch: Scratch, spare: SpareMaps) -> Session<'a> {
        Session {
            observer,
            paths: PathLog::new(scratch),
            spare,
            modules: FxHashMap::default(),
            variable_logs: Vec::new(),
            starting: FxHashMap::default(),
            c_libraries: FxHashMap::default(),
            mapping: FxHashMap::default(),
            installing: FxHashMap::default(),
            searches: Searches::default(),
            endpoints: Endpoints::default(),
            groups: Vec::new(),
            new_claims: Vec::new(),
            is_doctest: false,
            reads_any_variable: false,
            has_leak_checker: false,
            attaches_tracer: false,
            looked_for: FxHashSet::default(),
            ran_foreign_program: false,
            sensitive: false,
            incomplete: None,
        }
    }

    pub fn cannot_observe(&mut self, what: &str) {
        self.incomplete.get_or_insert_with(|| Incomplete::Unobservable(what.to_owned()));
    }

    /// Takes note of a paused call, whose meaning is `events`, and answers it.
    pub fn handle(&mut self, listener: &Listener, call: &Notification, events: Vec<Event>) {
        let task = call.task;
        if self.installing.get(&task).is_some_and(|it| it.diversion.has_returned(call))
            && let Some(Installing { diversion, module }) = self.installing.remove(&task)
        {
            if !diversion.finish() {
                self.went_unprobed(module);
            }
            return listener.resume(call);
        }
        self.follow_loader(listener, call, &events);
        let mut diverted = false;
        for event in events {
            match event {
                Event::Path(access, path) => self.path(task, access, path),
                Event::ProgramStarts => diverted = self.program_starts(listener, call),
                Event::LibraryData { descriptor, offset, address } => {
                    diverted = self.library_data(listener, call, descriptor, offset, address)
                }
                Event::Binds(endpoint) => {
                    self.new_claims.extend(services::contested(&endpoint).map(Claim::Address));
                    if let Endpoint::Path(path) = &endpoint {
                        self.path(task, Access::Create, path.clone());
                    }
                    self.endpoints.own.insert(endpoint);
                }
                Event::Listens(endpoint) => _ = self.endpoints.own.insert(endpoint),
                // The C library looks for a name server's socket whether or not there is one.
                Event::Connects(Endpoint::Path(path)) if !path.exists() => {
                    self.path(task, Access::Look(View::Metadata), path)
                }
                Event::Connects(endpoint) => _ = self.endpoints.contacted.insert(endpoint),
                Event::NewGroup(group) => self.groups.push(group),
                Event::Exits(_) => {}
                Event::Sensitive | Event::Signals => self.sensitive = true,
                Event::AttachesTracer => self.attaches_tracer = true,
                Event::Unobservable(what) => self.cannot_observe(what),
            }
        }
        if !diverted {
            listener.resume(call);
        }
    }

    /// Takes note of the paths that a loader has found missing without pausing.
    pub fn follow_loader(&mut self, listener: &Listener, call: &Notification, events: &[Event]) {
        let look = Access::Look(View::Metadata);
        for path in self.searches.follow(listener, call, events) {
            if let Some(path) = self.ordinary_path(call.task, look, self.paths.escape(path, look)) {
                self.paths.found_missing(path);
            }
        }
    }

    /// `/proc`, `/sys` and `/dev` describe the machine and the moment, and are not inputs. But some of their paths lead
    /// to files that are.
    fn ordinary_path(&mut self, task: Task, access: Access, path: PathBuf) -> Option<PathBuf> {
        let text = path.as_os_str().as_encoded_bytes();
        if ![&b"/proc"[..], b"/sys", b"/dev"]
            .iter()
            .any(|top| text.strip_prefix(*top).is_some_and(|rest| rest.first().is_none_or(|&next| next == b'/')))
        {
            return Some(path);
        }
        let parts: Vec<_> = path.iter().skip(1).map(|part| part.to_str().unwrap_or_default()).collect();
        let (link, used) = match parts[..] {
            ["dev", "shm", _, ..] => return Some(path),
            ["dev", "fd", number, ..] => (task.proc(format_args!("fd/{number}")), 3),
            ["proc", .., "environ"] => {
                self.reads_any_variable = true;
                return None;
            }
            ["proc", .., "status" | "mem" | "smaps" | "statm" | "fd" | "cmdline"] => {
                self.sensitive = true;
                return None;
            }
            ["proc", process, ref rest @ ..] => {
                let owner = process.parse().map_or(task, Task);
                match rest {
                    [name @ ("exe" | "cwd" | "root"), ..] => (owner.proc(name), 3),
                    ["fd", number, ..] => (owner.proc(format_args!("fd/{number}")), 4),
                    _ => return None,
                }
            }
            _ => return None,
        };
        if access == Access::Look(View::Link) && used == parts.len() {
            return None;
        }
        let target = link.read_link().ok().filter(|target| target.is_absolute() && target.exists())?;
        self.ordinary_path(task, access, target.components().chain(path.components().skip(used + 1)).collect())
    }

    fn path(&mut self, task: Task, access: Access, path: PathBuf) {
        self.mapping.remove(&task);
        if access == Access::Execute {
            self.starting.insert(task, None);
            self.c_libraries.remove(&task);
        }
        let Some(path) = self.ordinary_path(task, access, self.paths.escape(path, access)) else { return };
        let inputs = self.observer.inputs;
        match access {
            Access::Execute => self.execute(task, &path, 0),
            Access::Look(view) if self.paths.counts(&path, view) => self.look(&path, view),
            Access::Look(_) => {}
            _ => {
                if self.paths.change(inputs, &path, access) {
                    self.new_claims.push(Claim::Write(inputs.roots().place(&path)));
                }
            }
        }
    }

    fn look(&mut self, path: &Path, mut view: View) {
        let inputs = self.observer.inputs;
        let found = if view == View::Link { path.symlink_metadata() } else { path.metadata() };
        match &found {
            Ok(folder)
                if folder.is_dir() && self.is_doctest && path.starts_with(inputs.roots().folder(Root::Build)) =>
            {
                return;
            }
            Ok(file) if file.is_file() => {
                if let Some(module) = self.observer.module(path, FileStamp::new(file)) {
                    if view == View::Content {
                        self.module_use(&module).opened += 1;
                        view = View::Program;
                    } else {
                        self.looked_for.insert(module.key.clone());
                    }
                    if module.has_hashed_name && path == module.path && self.modules.contains_key(&module.stamp) {
                        return;
                    }
                }
            }
            _ => {}
        }
        self.paths.look_at_found(inputs, path, view, &found);
    }

    fn module_use(&mut self, module: &Arc<Module>) -> &mut ModuleUse {
        let new =
            || ModuleUse { module: module.clone(), probes: None, opened: 0, mapped: 0, started: 0, unprobed: false };
        self.modules.entry(module.stamp).or_insert_with(new)
    }

    /// The kernel reads a script's interpreter and a program's loader without a system call, so we follow them here.
    fn execute(&mut self, task: Task, path: &Path, depth: u32) {
        let found = path.metadata();
        let file = found.as_ref().ok().filter(|file| file.is_file() && file.mode() & 0o111 != 0);
        let module = file.and_then(|file| self.observer.module(path, FileStamp::new(file)));
        let known_by_key = module.as_ref().is_some_and(|module| module.has_hashed_name && path == module.path);
        if !known_by_key && self.paths.counts(path, View::Program) {
            self.paths.look_at_found(self.observer.inputs, path, View::Program, &found);
        }
        let Some(file) = file else { return };
        if file.mode() & 0o6000 != 0 {
            self.cannot_observe("a setuid program");
        }
        let program = self.observer.program(path, FileStamp::new(file));
        if let Some(interpreter) = program.script_interpreter.as_ref().filter(|_| depth < 5) {
            return self.execute(task, &task.proc("cwd").read_link().unwrap_or_default().join(interpreter), depth + 1);
        }
        if let Some(loader) = &program.linkage.interpreter {
            self.paths.look(self.observer.inputs, loader, View::Program);
        }
        self.has_leak_checker |= program.linkage.has_leak_checker;
        match module {
            Some(module) => {
                self.module_use(&module);
                self.starting.insert(task, Some(module.stamp));
            }
            None => (self.reads_any_variable, self.ran_foreign_program) = (true, true),
        }
    }

    fn program_starts(&mut self, listener: &Listener, call: &Notification) -> bool {
        let task = call.task;
        // A thread that execs takes over its process's id.
        let asked = if self.starting.contains_key(&task) {
            Some(task)
        } else {
            self.starting.keys().copied().find(|it| !it.exists())
        };
        let Some(expected) = asked.and_then(|asked| self.starting.remove(&asked)) else { return false };
        let (c_library, exe) = (self.c_libraries.remove(&task), task.proc("exe"));
        let actual = FileStamp::of(&exe);
        if let Some(expected) = expected.filter(|&expected| Some(expected) != actual) {
            self.went_unprobed(expected);
        }
        let Some(module) = actual.and_then(|stamp| self.observer.inputs.modules.find(stamp)) else {
            // It may be an interpreter that binfmt_misc chose.
            (self.reads_any_variable, self.ran_foreign_program) = (true, true);
            if let Some(real) = exe.read_link().ok().filter(|real| FileStamp::of(real) == actual) {
                self.paths.look(self.observer.inputs, &real, View::Program);
            }
            return false;
        };
        self.module_use(&module).started += 1;
        self.reads_any_variable |= c_library.is_none();
        let entry = self.observer.program(&module.path, module.stamp).linkage.entry;
        self.install(
            listener,
            call,
            &module,
            task.entry().ok().map(|loaded| LoadBias::between(entry, loaded)),
            c_library,
        )
    }

    fn library_data(
        &mut self,
        listener: &Listener,
        call: &Notification,
        descriptor: i32,
        offset: u64,
        address: RemoteAddress,
    ) -> bool {
        let path = call.task.proc(format_args!("fd/{descriptor}"));
        let Some(stamp) = FileStamp::of(&path).filter(|stamp| self.mapping.get(&call.task) != Some(stamp)) else {
            return false;
        };
        let library = self.observer.program(&path, stamp);
        let Some((_, declared)) = library.linkage.first_data.filter(|data| data.0 == offset) else { return false };
        self.mapping.insert(call.task, stamp);
        self.has_leak_checker |= library.linkage.has_leak_checker;
        let bias = LoadBias::between(declared, address);
        if let Some(module) = self.observer.inputs.modules.find(stamp) {
            self.module_use(&module).mapped += 1;
            return self.install(listener, call, &module, Some(bias), None);
        }
        match &library.hook {
            Some(hook) => _ = self.c_libraries.insert(call.task, (hook.clone(), bias)),
            None => self.reads_any_variable |= library.linkage.imports_environ || library.linkage.is_c_library,
        }
        false
    }

    fn probes_for(&mut self, code: Arc<SharedCode>) -> Option<Probes> {
        match self.spare.0.iter().position(|spare| Arc::ptr_eq(&spare.code, &code)) {
            Some(index) => Some(self.spare.0.swap_remove(index)),
            None => Some(Probes { map: SharedMap::new(&code).ok()?, code }),
        }
    }

    /// Diverts the calling thread to map a module's probes, and perhaps the hook on `getenv`. Returns whether it did.
    fn install(
        &mut self,
        listener: &Listener,
        call: &Notification,
        module: &Arc<Module>,
        bias: Option<LoadBias>,
        c_library: Option<(Arc<SharedCode>, LoadBias)>,
    ) -> bool {
        let has_sites = module.analysis().and_then(|analysis| analysis.plan.get()).is_none_or(|plan| plan.has_probes());
        if module.collected && !has_sites {
            // A module that is one method needs no probes, and counts as reading every variable.
            return false;
        }
        if module.collected && self.module_use(module).probes.is_none() {
            self.module_use(module).probes = self.observer.probed(module).and_then(|code| self.probes_for(code));
        }
        if let Some((hook, _)) =
            c_library.as_ref().filter(|(hook, _)| !self.variable_logs.iter().any(|log| Arc::ptr_eq(&log.code, hook)))
        {
            let log = self.probes_for(hook.clone());
            self.reads_any_variable |= log.is_none();
            self.variable_logs.extend(log);
        }
        let log = c_library.as_ref().and_then(|(hook, bias)| {
            Some((self.variable_logs.iter().find(|log| Arc::ptr_eq(&log.code, hook))?, *bias))
        });
        let own = self.modules.get(&module.stamp).and_then(|used| used.probes.as_ref()).zip(bias);
        let mappings: Vec<_> = log
            .into_iter()
            .chain(own)
            .map(|(probes, bias)| Mapping { code: &probes.code, map: &probes.map, bias })
            .collect();
        match own.and_then(|_| Diversion::start(listener, call, &mappings).ok()) {
            Some(diversion) => {
                self.installing.insert(call.task, Installing { diversion, module: module.stamp });
                true
            }
            None => {
                self.went_unprobed(module.stamp);
                false
            }
        }
    }

    fn went_unprobed(&mut self, module: FileStamp) {
        // Its code may list the environment without our knowing.
        self.reads_any_variable = true;
        if let Some(used) = self.modules.get_mut(&module) {
            used.unprobed = true;
        }
    }

    /// Makes the record depend on the test's own program, even if a runner hid its start from us.
    pub fn expect_module(&mut self, module: &Arc<Module>) {
        let used = self.module_use(module);
        used.unprobed |= used.started == 0;
    }

    /// Makes the record depend on a file that we check for on the test's behalf.
    pub fn expect_file(&mut self, path: &Path) {
        self.paths.look(self.observer.inputs, path, View::Metadata);
    }

    /// The methods that have run since the last call, for each module that has been loaded.
    pub fn take_methods(&mut self) -> Vec<(Arc<Module>, RoaringBitmap)> {
        let loaded = self.modules.values().filter(|used| used.module.collected && used.started + used.mapped > 0);
        let reached = loaded.filter_map(|used| {
            let map = used.probes.as_ref().map(|probes| probes.map.take()).unwrap_or_default();
            Some((used.module.clone(), used.module.analysis()?.plan.get()?.reached(&map)))
        });
        reached.collect()
    }

    /// Judges what has been seen so far, given the `methods` that ran and the environment that the test was given.
    pub fn footprint(&self, methods: Vec<(Arc<Module>, RoaringBitmap)>, environment: &Environment) -> Footprint {
        let (inputs, salt) = (self.observer.inputs, self.observer.salt);
        let behaviours =
            methods.iter().filter_map(|(module, reached)| Some(module.analysis()?.plan.get()?.behaviour(reached)));
        let behaviours: Vec<_> = behaviours.collect();
        let did = |what: fn(&testimpact_binary::Behaviour) -> bool| behaviours.iter().any(what);

        let paths = self.paths.findings(inputs, did(|it| it.ensured_folder) || self.ran_foreign_program);
        let mut footprint = Footprint {
            methods,
            positions: behaviours.iter().map(|it| it.positions).max().unwrap_or_default(),
            inputs: paths.inputs,
            incomplete: self.incomplete.clone(),
            sensitive: self.sensitive
                || self.ran_foreign_program
                || self.attaches_tracer
                || self.paths.used_private_folder,
            contacted: self.endpoints.outside().cloned().collect(),
            written: self.paths.touched().cloned().collect(),
            disturbed: paths.disturbed,
            changed_own_input: paths.changed_own_input,
        };
        let mut others = vec![Input::PathShape, Input::Variable(variables::LOADER.into())];
        if did(|it| it.asked_file_size) {
            others.extend(self.looked_for.iter().cloned().map(Input::WholeModule));
        }
        // A panic's backtrace reads each module, but shows only names and positions.
        let reads_are_harmless = did(|it| it.printed_panic_backtrace) && !did(|it| it.resolved_backtrace);
        for used in self.modules.values() {
            let never_started = self.starting.values().any(|&stamp| stamp == Some(used.module.stamp));
            let is_recorded = footprint.methods.iter().any(|(module, _)| module.stamp == used.module.stamp);
            let was_read = used.opened > used.mapped && !(reads_are_harmless && is_recorded);
            if used.unprobed || never_started || was_read || !is_recorded {
                others.push(Input::WholeModule(used.module.key.clone()));
                footprint.positions = if used.unprobed { Positions::All } else { footprint.positions };
                footprint.disturbed =
                    footprint.disturbed.take().or((!used.module.is_intact()).then(|| used.module.path.clone()));
            }
            others.extend((used.mapped > 0).then_some(Input::Suppliers));
        }
        match self.variables_read().filter(|_| !self.reads_any_variable && !did(|it| it.walked_environment)) {
            Some(names) => {
                if !names.iter().any(|name| name == TERMINAL[0]) {
                    footprint.inputs.retain(|(input, _)| !input.place().is_some_and(is_terminal_description));
                }
                others.extend(names.into_iter().map(Input::Variable));
            }
            None => {
                let all = variables::all_that_count(environment, &inputs.settings.ignore.variables).cloned();
                others.extend(
                    all.chain(self.variables_read().into_iter().flatten())
                        .map(Input::Variable)
                        .chain([Input::VariableNames]),
                );
            }
        }
        footprint.inputs.extend(
            others
                .into_iter()
                .map(|input| (inputs.digest(&input, environment, salt), input))
                .map(|(digest, input)| (input, digest)),
        );

        let unobservable = [
            (self.attaches_tracer && !self.has_leak_checker, "a tracer of its own"),
            (self.searches.are_incomplete(), "a program that ended while its libraries were being loaded"),
            (self.paths.moved_foreign_folder, "a renamed folder that it did not make"),
        ];
        let unobservable = unobservable.into_iter().find(|it| it.0).map(|it| Incomplete::Unobservable(it.1.into()));
        let disturbed = footprint
            .disturbed
            .as_ref()
            .map(|path| Incomplete::ChangedWhileRunning(inputs.roots().place(path).to_string()));
        footprint.incomplete = footprint.incomplete.take().or(unobservable);
        footprint.sensitive |= footprint.incomplete.is_some();
        footprint.incomplete = footprint.incomplete.take().or(disturbed);
        footprint
    }

    /// For a server: starts a new spell. Returns whether the last one changed a file, other than by adding to it.
    pub fn forget_paths(&mut self) -> bool {
        self.endpoints.contacted.clear();
        self.paths.forget_looks()
    }

    pub fn may_have_asked_for(&self, variable: &std::ffi::OsStr) -> bool {
        self.variables_read().is_none_or(|names| names.iter().any(|name| name == variable))
    }

    /// The names that `getenv` was asked for, unless a log overflowed.
    fn variables_read(&self) -> Option<Vec<OsString>> {
        let mut counts = BTreeMap::<OsString, u32>::new();
        for log in &self.variable_logs {
            VariableLog(&log.map.read())
                .names()?
                .into_iter()
                .for_each(|(name, count)| *counts.entry(name).or_default() += count);
        }
        let harnesses = self.modules.values().filter(|used| used.module.framework == Some(Framework::Libtest));
        let by_harness: u32 = harnesses.map(|used| used.started).sum();
        let by_harness_alone = counts.get(std::ffi::OsStr::new(TERMINAL[0])).is_some_and(|&count| count <= by_harness);
        counts.retain(|name, _| {
            !(variables::never_counts(name) || (by_harness_alone && TERMINAL.iter().any(|it| name == it)))
        });
        Some(counts.into_keys().collect())
    }

    /// Clears its maps for another test. No process of this one may be left.
    pub fn into_spare(self) -> SpareMaps {
        let probes = self.modules.into_values().filter_map(|used| used.probes).chain(self.variable_logs);
        SpareMaps(probes.inspect(|probes| probes.map.clear()).collect())
    }
}

fn is_terminal_description(place: &testimpact_schemas::Place) -> bool {
    place.root != Root::Project && place.path().iter().any(|part| part == "terminfo" || part == ".terminfo")
}
