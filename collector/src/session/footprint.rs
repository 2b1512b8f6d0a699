//! Turns what a session has seen into the methods and inputs that its test depended on.

use super::Session;
use crate::module::Module;
use crate::variables;
use roaring::RoaringBitmap;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use testimpact_binary::VariableLog;
use testimpact_harness::{Environment, Framework};
use testimpact_schemas::impact::Incomplete;
use testimpact_schemas::input::Input;
use testimpact_schemas::manifest::Positions;
use testimpact_schemas::{Digest, Root};
use testimpact_trace::Endpoint;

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

impl Session<'_> {
    /// Judges what has been seen so far, given the `methods` that ran and the environment that the test was given.
    pub fn footprint(&self, methods: Vec<(Arc<Module>, RoaringBitmap)>, environment: &Environment) -> Footprint {
        let (inputs, salt) = (self.observer.inputs, self.observer.salt);
        let behaviours =
            methods.iter().filter_map(|(module, reached)| Some(module.analysis()?.plan.get()?.behaviour(reached)));
        let behaviours: Vec<_> = behaviours.collect();
        let did = |what: fn(&testimpact_binary::Behaviour) -> bool| behaviours.iter().any(what);

        let paths = self.paths.findings(inputs, did(|it| it.ensured_folder) || self.ran_foreign_program);
        // libtest judges a panic by its message alone. Any other program may be reading where it happened.
        let is_libtest_alone = !self.sensitive
            && !self.ran_foreign_program
            && self.modules.values().map(|used| used.started + used.mapped).sum::<u32>() == 1
            && self.modules.values().any(|used| used.started == 1 && used.module.framework == Some(Framework::Libtest));
        let seen =
            behaviours.iter().map(|it| if it.panicked && !is_libtest_alone { Positions::All } else { it.positions });
        let mut footprint = Footprint {
            methods,
            positions: seen.max().unwrap_or_default(),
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
}

fn is_terminal_description(place: &testimpact_schemas::Place) -> bool {
    place.root != Root::Project && place.path().iter().any(|part| part == "terminfo" || part == ".terminfo")
}
