//! Gathers a run's results into an impact file.

use crate::module::Module;
use crate::observer::Observer;
use crate::services;
use crate::session::Footprint;
use rayon::prelude::*;
use roaring::RoaringBitmap;
use rustc_hash::FxHashMap;
use std::sync::Arc;
use testimpact_harness::Environment;
use testimpact_schemas::file::Packed;
use testimpact_schemas::impact::{
    Evidence, ImpactFile, Incomplete, ModuleTable, Outcome, Record, Run, Tables, TestResult,
};
use testimpact_schemas::input::{Claim, Input};
use testimpact_schemas::manifest::MethodTable;
use testimpact_schemas::{Digest, Hasher, Stamp, TestId, TestKind};

/// A test that has ended.
#[derive(Clone, Debug)]
pub struct Finished {
    pub id: TestId,
    pub kind: TestKind,
    pub outcome: Outcome,
    pub seconds: f64,
    /// What it printed, if it failed.
    pub output: Vec<u8>,
    /// How it failed.
    pub cause: Option<String>,
    /// Why it has no record, if it passed.
    pub incomplete: Option<Incomplete>,
    pub claims: Vec<Claim>,
    pub outputs: Vec<(String, Digest)>,
}

impl Finished {
    pub fn new(id: TestId, kind: TestKind, outcome: Outcome, seconds: f64) -> Finished {
        Finished {
            id,
            kind,
            outcome,
            seconds,
            output: Vec::new(),
            cause: None,
            incomplete: None,
            claims: Vec::new(),
            outputs: Vec::new(),
        }
    }
}

pub struct Recorder<'a> {
    observer: &'a Observer<'a>,
    modules: Vec<Arc<Module>>,
    inputs: FxHashMap<(Input, Digest), u32>,
    /// Until [`Recorder::finish`], the records' bitmaps index the modules' whole manifests.
    results: Vec<(TestId, TestResult)>,
}

/// The stamp of results whose run has not ended.
const UNSTAMPED: Stamp = Stamp { nanoseconds: 0, nonce: 0 };

impl<'a> Recorder<'a> {
    pub fn new(observer: &'a Observer<'a>) -> Recorder<'a> {
        Recorder { observer, modules: Vec::new(), inputs: FxHashMap::default(), results: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.results.is_empty()
    }

    pub fn add(&mut self, test: &Finished, evidence: Evidence) {
        let Finished { kind, outcome, seconds, .. } = *test;
        let (claims, outputs) = (test.claims.clone(), test.outputs.clone());
        self.results.push((
            test.id.clone(),
            TestResult { run: UNSTAMPED, kind, outcome, seconds: seconds as f32, evidence, claims, outputs },
        ));
    }

    /// The evidence of a test that passed with this footprint.
    pub fn evidence(
        &mut self,
        id: &TestId,
        command: Digest,
        footprint: Footprint,
        environment: &Environment,
    ) -> Evidence {
        if let Some(why) = footprint.incomplete {
            return Evidence::Incomplete(why);
        }
        let Observer { inputs, salt, .. } = *self.observer;
        let declared = inputs.settings.inputs.iter().filter(|extra| extra.tests.matches_test(id)).flat_map(|extra| {
            let variables = extra.variables.iter().map(|name| Input::Variable(name.into()));
            extra.paths.patterns.iter().cloned().map(Input::Declared).chain(variables)
        });
        let services = footprint.contacted.iter().map(|endpoint| Input::Service(services::address(endpoint)));
        let further = declared
            .chain(services)
            .map(|input| (inputs.digest(&input, environment, salt), input))
            .map(|(digest, input)| (input, digest));
        let mut numbers: Vec<u32> = Vec::new();
        for input in footprint.inputs.into_iter().chain(further) {
            let next = self.inputs.len() as u32;
            numbers.push(*self.inputs.entry(input).or_insert(next));
        }
        numbers.sort_unstable();
        let mut inputs = RoaringBitmap::from_iter(numbers);
        inputs.optimize();
        let methods = footprint.methods.into_iter().map(|(module, methods)| {
            let known = self.modules.iter().rposition(|known| Arc::ptr_eq(known, &module));
            let index = known.unwrap_or(self.modules.len());
            self.modules.extend(known.is_none().then_some(module));
            (index as u32, methods)
        });
        Evidence::Record(Record { command, positions: footprint.positions, methods: methods.collect(), inputs })
    }

    pub fn finish(mut self, run: Run) -> ImpactFile {
        let mut uses: Vec<Vec<&mut RoaringBitmap>> = self.modules.iter().map(|_| Vec::new()).collect();
        for (_, result) in &mut self.results {
            result.run = run.stamp;
            if let Evidence::Record(record) = &mut result.evidence {
                record.methods.iter_mut().for_each(|(module, methods)| uses[*module as usize].push(methods));
            }
        }
        let modules = self.modules.par_iter().zip(uses).map(|(module, uses)| table(module, uses)).collect();
        let mut inputs: Vec<_> = self.inputs.into_iter().collect();
        inputs.sort_unstable_by_key(|entry| entry.1);
        let inputs = Packed::compressed(&inputs.into_iter().map(|entry| entry.0).collect());
        ImpactFile {
            run,
            tables: Tables { salt: self.observer.salt, modules, inputs },
            results: Packed::compressed(&self.results),
        }
    }
}

/// The methods of `module` that any of `uses` reaches, with `uses` renumbered to index them. Methods that the same tests
/// reach form a block, and the most widely reached blocks come first, so each bitmap becomes a few runs.
fn table(module: &Module, uses: Vec<&mut RoaringBitmap>) -> ModuleTable {
    let (all, all_labels) =
        module.manifest().map(|it| (it.table.methods().unwrap_or_default(), it.table.labels())).unwrap_or_default();
    let mut reach = vec![(0u32, 0u64); all.len()];
    // For each method, how many reach it and a digest of who. Neighbouring tests differ little, so only changes count.
    let none = RoaringBitmap::new();
    let each = || uses.iter().map(|it| &**it);
    for ((before, now), number) in [&none].into_iter().chain(each()).zip(each().chain([&none])).zip(0u32..) {
        let mark = Hasher::default().number(number.into()).finish().0;
        for (methods, step) in [(now - before, number.wrapping_neg()), (before - now, number)] {
            methods.iter().for_each(|method| {
                let (count, who) = &mut reach[method as usize];
                (*count, *who) = (count.wrapping_add(step), who.wrapping_add(mark));
            });
        }
    }
    let mut order: Vec<_> = (0..all.len()).filter(|&method| reach[method].0 > 0).collect();
    order.sort_unstable_by_key(|&method| {
        (std::cmp::Reverse(reach[method]), all_labels.labels.get(method).map(|label| label.file))
    });
    let mut block_led_by = vec![0..0; all.len()];
    let mut start = 0;
    for block in order.chunk_by(|&a, &b| reach[a] == reach[b]) {
        block_led_by[block[0]] = start..start + block.len() as u32;
        start += block.len() as u32;
    }
    let leaders: RoaringBitmap = (0..all.len() as u32).filter(|&it| !block_led_by[it as usize].is_empty()).collect();
    for methods in uses {
        *methods &= &leaders;
        let mut blocks: Vec<_> = methods.iter().map(|method| block_led_by[method as usize].clone()).collect();
        blocks.sort_unstable_by_key(|block| block.start);
        methods.clear();
        for run in blocks.chunk_by(|a, b| a.end == b.start) {
            methods.insert_range(run[0].start..run[run.len() - 1].end);
        }
        methods.optimize();
    }
    let table = MethodTable::new(&order.iter().map(|&method| all[method]).collect(), &all_labels.select(&order));
    ModuleTable {
        key: module.key.clone(),
        place: module.place.clone(),
        in_role: module.in_role.load(std::sync::atomic::Ordering::Relaxed),
        manifest: module.manifest_id,
        table,
    }
}
