//! The working tree, as the world that records are held against.

use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use testimpact_collector::{Inputs, Module};
use testimpact_harness::{Environment, Test};
use testimpact_recommender::{EnvironmentId, Subject, World};
use testimpact_schemas::impact::ModuleTable;
use testimpact_schemas::input::{Input, Salt};
use testimpact_schemas::manifest::Manifest;
use testimpact_schemas::report::{ChangeKind, Reason};
use testimpact_schemas::{Digest, ModuleKey};

/// Stands for the environment of a tester or a role, which we cannot know here.
const UNKNOWN: EnvironmentId = EnvironmentId(u32::MAX);

pub struct Live<'a> {
    inputs: &'a Inputs,
    modules: BTreeMap<ModuleKey, Arc<Module>>,
    environments: Vec<Arc<Environment>>,
    ids: HashMap<*const Environment, EnvironmentId>,
    /// Many runs record the same paths.
    digests: RefCell<FxHashMap<Input, Digest>>,
    pub obeys_ignore: bool,
}

impl<'a> Live<'a> {
    pub fn new(inputs: &'a Inputs, tests: &[Test]) -> Live<'a> {
        let modules = inputs.modules.all().into_iter().map(|module| (module.key.clone(), module)).collect();
        let mut live = Live {
            inputs,
            modules,
            environments: Vec::new(),
            ids: HashMap::new(),
            digests: RefCell::default(),
            obeys_ignore: true,
        };
        for environment in tests.iter().map(|test| &test.suite.environment) {
            live.ids.entry(Arc::as_ptr(environment)).or_insert_with(|| {
                live.environments.push(environment.clone());
                EnvironmentId(live.environments.len() as u32 - 1)
            });
        }
        live
    }

    /// How a test of the build is started or, given none, a test that somebody else runs.
    pub fn subject(&self, test: Option<&Test>) -> Subject {
        let environment = test.and_then(|test| self.ids.get(&Arc::as_ptr(&test.suite.environment)));
        Subject { command: test.map(|test| test.command), environment: environment.copied().unwrap_or(UNKNOWN) }
    }
}

impl World for Live<'_> {
    fn manifest_id(&self, module: &ModuleTable) -> Option<Digest> {
        Some(self.modules.get(&module.key)?.manifest_id)
    }

    fn manifest(&self, module: &ModuleTable) -> Option<&Manifest> {
        self.modules.get(&module.key)?.manifest()
    }

    fn input_change(&self, input: &Input, recorded: Digest, salt: Salt, environment: EnvironmentId) -> Option<Reason> {
        let now = if input.is_variable() {
            self.inputs.digest(input, self.environments.get(environment.0 as usize)?, salt)
        } else {
            let known = self.digests.borrow().get(input).copied();
            known.unwrap_or_else(|| {
                let digest = self.inputs.digest(input, &Environment::new(), salt);
                *self.digests.borrow_mut().entry(input.clone()).or_insert(digest)
            })
        };
        if now == recorded || (self.obeys_ignore && self.inputs.is_ignored(input)) {
            return None;
        }
        let reason = Reason::input(input);
        Some(match input {
            Input::Path(..) if recorded == Inputs::MISSING => Reason { change: Some(ChangeKind::Added), ..reason },
            Input::Path(..) if now == Inputs::MISSING => Reason { change: Some(ChangeKind::Removed), ..reason },
            _ => reason,
        })
    }
}
