//! Whether a record holds in some state of the project, and if not, what differs.

use rayon::prelude::*;
use roaring::RoaringBitmap;
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use std::sync::Arc;
use testimpact_schemas::impact::{History, ModuleTable, Record, Tables, TestHistory};
use testimpact_schemas::input::{Input, Salt};
use testimpact_schemas::labels::Labels;
use testimpact_schemas::manifest::{Manifest, Method, Positions};
use testimpact_schemas::report::{ChangeKind, Reason, ReasonKind};
use testimpact_schemas::{Digest, MethodId, ModuleKey, Stamp};

/// Tells apart the environments that tests start in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct EnvironmentId(pub u32);

/// A state of the project that records are held against.
pub trait World {
    /// The id of the module's manifest, which is cheaper to get than the manifest.
    fn manifest_id(&self, module: &ModuleTable) -> Option<Digest>;
    fn manifest(&self, module: &ModuleTable) -> Option<&Manifest>;
    /// Whether a method counts as changed when this world has no such module.
    fn changed_without_module(&self, _method: MethodId) -> bool {
        true
    }
    /// How the input differs from the recorded digest, if it does.
    fn input_change(&self, input: &Input, recorded: Digest, salt: Salt, environment: EnvironmentId) -> Option<Reason>;
}

/// How a test would be started.
#[derive(Clone, Copy, Debug, Default)]
pub struct Subject {
    /// `None` if the world does not say, as for a manual test.
    pub command: Option<Digest>,
    pub environment: EnvironmentId,
}

/// Changed entries of one table, with what to say about each.
#[derive(Default)]
struct Changes {
    bits: RoaringBitmap,
    /// For methods this is filled on demand, since names take time to unpack.
    reasons: Option<FxHashMap<u32, Reason>>,
    in_project: RoaringBitmap,
    /// Those that made some test's record fail.
    blamed: RoaringBitmap,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Part {
    Methods { table: u32, positions: Positions },
    Files,
    Variables(EnvironmentId),
}

/// Holds records against a world. Each table of each run is compared once; after that a record costs a few bitmap tests.
pub struct Judge<'a> {
    world: &'a dyn World,
    history: &'a History,
    changes: FxHashMap<(Stamp, Part), Changes>,
    labels: FxHashMap<ModuleKey, Arc<Labels>>,
}

fn parts(record: &Record, subject: Subject) -> impl Iterator<Item = (Part, &RoaringBitmap)> {
    let methods =
        record.methods.iter().map(|(table, bits)| (Part::Methods { table: *table, positions: record.positions }, bits));
    methods.chain([(Part::Files, &record.inputs), (Part::Variables(subject.environment), &record.inputs)])
}

impl<'a> Judge<'a> {
    pub fn new(world: &'a dyn World, history: &'a History) -> Judge<'a> {
        Judge { world, history, changes: FxHashMap::default(), labels: FxHashMap::default() }
    }

    fn changes(&mut self, run: Stamp, part: Part) -> &mut Changes {
        let (world, tables) = (self.world, self.history.tables.get(&run));
        self.changes.entry((run, part)).or_insert_with(|| {
            let changes = tables.and_then(|tables| match part {
                Part::Methods { table, positions } => {
                    changed_methods(world, tables.modules.get(table as usize)?, positions)
                }
                Part::Files => changed_inputs(world, tables, None),
                Part::Variables(environment) => changed_inputs(world, tables, Some(environment)),
            });
            // Unknown means changed.
            changes.unwrap_or_else(|| Changes {
                bits: RoaringBitmap::full(),
                reasons: Some(FxHashMap::default()),
                ..Changes::default()
            })
        })
    }

    pub fn holds(&mut self, run: Stamp, record: &Record, subject: Subject) -> bool {
        subject.command.is_none_or(|command| command == record.command)
            && parts(record, subject).all(|(part, bits)| self.changes(run, part).bits.is_disjoint(bits))
    }

    /// The run of the test's newest record that holds.
    pub fn holding(&mut self, test: &TestHistory, subject: Subject) -> Option<Stamp> {
        test.records().find(|(result, record)| self.holds(result.run, record, subject)).map(|(result, _)| result.run)
    }

    /// Up to `limit` of the differences that keep a record from holding, those in the project's own sources first.
    pub fn reasons(&mut self, run: Stamp, record: &Record, subject: Subject, limit: usize) -> Vec<Reason> {
        let (mut own, mut others) = (Vec::new(), Vec::new());
        if subject.command.is_some_and(|command| command != record.command) {
            own.push(Reason::new(
                ReasonKind::Unrecorded,
                "it has no record with its present command, folder and properties",
            ));
        }
        let mut differs = false;
        for (part, bits) in parts(record, subject) {
            let hit = &self.changes(run, part).bits & bits;
            if hit.is_empty() {
                continue;
            }
            differs = true;
            self.describe(run, part);
            let changes = self.changes(run, part);
            let said = |bits: RoaringBitmap| {
                bits.into_iter().filter_map(|bit| changes.reasons.as_ref()?.get(&bit).cloned()).take(limit)
            };
            own.extend(said(&hit & &changes.in_project));
            others.extend(said(&hit - &changes.in_project));
            changes.blamed |= hit;
        }
        own.sort();
        others.sort();
        own.extend(others);
        own.dedup();
        own.truncate(limit);
        if own.is_empty() && differs {
            own.push(Reason::new(ReasonKind::Unrecorded, "its record cannot be read"));
        }
        own
    }

    fn describe(&mut self, run: Stamp, part: Part) {
        let Part::Methods { table, .. } = part else { return };
        let Some(changes) = self.changes.get_mut(&(run, part)).filter(|changes| changes.reasons.is_none()) else {
            return;
        };
        let module = &self.history.tables[&run].modules[table as usize];
        let reasons = changes.reasons.insert(FxHashMap::default());
        let Some(manifest) = self.world.manifest(module) else {
            let gone = Reason { change: Some(ChangeKind::Removed), ..Reason::new(ReasonKind::File, &module.key) };
            let labels = module.table.labels();
            let whole = self.world.changed_without_module(MethodId::REST);
            let named = |bit: u32| {
                labels.describe(bit as usize).filter(|_| !whole).map(|it| Reason::method(it, Some(ChangeKind::Changed)))
            };
            reasons.extend(changes.bits.iter().map(|bit| (bit, named(bit).unwrap_or(gone.clone()))));
            return;
        };
        let old = module.table.methods_once().unwrap_or_default();
        // One module's labels at a time is enough, since tests come suite by suite.
        if self.labels.len() > 2 {
            self.labels.clear();
        }
        let labels = self.labels.entry(module.key.clone()).or_insert_with(|| manifest.table.labels());
        let old_labels = std::cell::LazyCell::new(|| module.table.labels());
        for bit in &changes.bits {
            let reason = match manifest.find(old[bit as usize].id) {
                Some((index, _)) => labels
                    .describe(index)
                    .or_else(|| old_labels.describe(bit as usize))
                    .map(|it| Reason::method(it, Some(ChangeKind::Changed))),
                None => old_labels.describe(bit as usize).map(|it| Reason::method(it, Some(ChangeKind::Removed))),
            };
            changes.in_project.extend(reason.as_ref().filter(|reason| reason.is_in_project()).map(|_| bit));
            reasons.extend(reason.map(|reason| (bit, reason)));
        }
    }

    /// Every difference that [`Judge::reasons`] has met, whether or not it was within the limit.
    pub fn blamed(&self) -> Vec<Reason> {
        let all = self
            .changes
            .values()
            .flat_map(|changes| changes.blamed.iter().filter_map(|bit| changes.reasons.as_ref()?.get(&bit)));
        let mut all: Vec<_> = all.collect::<BTreeSet<_>>().into_iter().cloned().collect();
        all.sort_by_key(|reason| reason.kind == ReasonKind::Method && !reason.is_in_project());
        all
    }
}

fn changed_methods(world: &dyn World, module: &ModuleTable, positions: Positions) -> Option<Changes> {
    if world.manifest_id(module) == Some(module.manifest) {
        return Some(Changes::default());
    }
    let old = module.table.methods_once()?;
    let bits = match world.manifest(module) {
        Some(new) => {
            let differs =
                |it: &Method| new.find(it.id).is_none_or(|(_, now)| now.digest(positions) != it.digest(positions));
            let changed = old.par_iter().with_min_len(4096).positions(differs);
            changed.map(|index| index as u32).collect::<Vec<_>>().into_iter().collect()
        }
        None => (0..).zip(&old).filter(|it| world.changed_without_module(it.1.id)).map(|it| it.0).collect(),
    };
    Some(Changes { bits, ..Changes::default() })
}

/// The variables that differ in `environment` or, without one, the other inputs.
fn changed_inputs(world: &dyn World, tables: &Tables, environment: Option<EnvironmentId>) -> Option<Changes> {
    let inputs =
        tables.inputs.get()?.iter().enumerate().filter(|(_, (input, _))| input.is_variable() == environment.is_some());
    let changed = inputs.filter_map(|(index, (input, recorded))| {
        Some((index as u32, world.input_change(input, *recorded, tables.salt, environment.unwrap_or_default())?))
    });
    let reasons: FxHashMap<_, _> = changed.collect();
    let bits: RoaringBitmap = reasons.keys().collect();
    Some(Changes { in_project: bits.clone(), bits, reasons: Some(reasons), blamed: RoaringBitmap::new() })
}
