//! The observation of one test: all of its processes, from their paused calls to a [`Footprint`].

mod footprint;
mod probing;

pub use footprint::Footprint;
pub use probing::SpareMaps;

use crate::module::Module;
use crate::observer::Observer;
use crate::paths::{PathLog, Scratch};
use crate::searches::Searches;
use crate::services::{self, Endpoints};
use crate::stamp::FileStamp;
use probing::{Installing, ModuleUse, Probes};
use rustc_hash::{FxHashMap, FxHashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use testimpact_schemas::impact::Incomplete;
use testimpact_schemas::input::{Claim, View};
use testimpact_schemas::{ModuleKey, Root};
use testimpact_trace::{Access, Endpoint, Event, Group, Listener, LoadBias, Notification, SharedCode, Task};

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
        self.handle_then(listener, call, events, |_| {});
    }

    /// As [`Session::handle`], with something to do before an ordinary call goes ahead.
    pub fn handle_then(
        &mut self,
        listener: &Listener,
        call: &Notification,
        events: Vec<Event>,
        first: impl FnOnce(&mut Self),
    ) {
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
        first(self);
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

    /// Makes the record depend on the test's own program, even if a runner hid its start from us.
    pub fn expect_module(&mut self, module: &Arc<Module>) {
        let used = self.module_use(module);
        used.unprobed |= used.started == 0;
    }

    /// Makes the record depend on a file that we check for on the test's behalf.
    pub fn expect_file(&mut self, path: &Path) {
        self.paths.look(self.observer.inputs, path, View::Metadata);
    }

    /// For a server: starts a new spell. Returns whether the last one changed a file, other than by adding to it.
    pub fn forget_paths(&mut self) -> bool {
        self.endpoints.contacted.clear();
        self.paths.forget_looks()
    }
}
