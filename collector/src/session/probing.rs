//! Maps probes into each of the project's programs and libraries as it is loaded, and reads them afterwards.

use super::Session;
use crate::module::Module;
use crate::stamp::FileStamp;
use roaring::RoaringBitmap;
use std::sync::Arc;
use testimpact_schemas::input::View;
use testimpact_trace::{Diversion, Listener, LoadBias, Mapping, Notification, RemoteAddress, SharedCode, SharedMap};

/// Maps that the last test has finished with. New ones cost more than clearing these.
#[derive(Default)]
pub struct SpareMaps(Vec<Probes>);

pub(super) struct Probes {
    code: Arc<SharedCode>,
    pub map: SharedMap,
}

pub(super) struct ModuleUse {
    pub module: Arc<Module>,
    pub probes: Option<Probes>,
    /// How often its file was opened, and how often the loader went on to map it.
    pub opened: u32,
    pub mapped: u32,
    pub started: u32,
    /// Its code ran somewhere without probes.
    pub unprobed: bool,
}

/// What a diverted thread is installing.
pub(super) struct Installing {
    pub diversion: Diversion,
    pub module: FileStamp,
}

impl Session<'_> {
    pub(super) fn module_use(&mut self, module: &Arc<Module>) -> &mut ModuleUse {
        let new =
            || ModuleUse { module: module.clone(), probes: None, opened: 0, mapped: 0, started: 0, unprobed: false };
        self.modules.entry(module.stamp).or_insert_with(new)
    }

    pub(super) fn program_starts(&mut self, listener: &Listener, call: &Notification) -> bool {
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

    pub(super) fn library_data(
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

    pub(super) fn went_unprobed(&mut self, module: FileStamp) {
        // Its code may list the environment without our knowing.
        self.reads_any_variable = true;
        if let Some(used) = self.modules.get_mut(&module) {
            used.unprobed = true;
        }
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

    /// Clears its maps for another test. No process of this one may be left.
    pub fn into_spare(self) -> SpareMaps {
        let probes = self.modules.into_values().filter_map(|used| used.probes).chain(self.variable_logs);
        SpareMaps(probes.inspect(|probes| probes.map.clear()).collect())
    }
}
