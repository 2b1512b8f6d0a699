//! Where the probes go, and how a map of counters becomes the set of methods that ran.

use super::REST;
use super::signs::{self, Sign};
use crate::elf::Elf;
use crate::functions::Code;
use crate::graph::NodeIndex;
use crate::links::{Links, Referrers};
use crate::lists::Lists;
use crate::outline::FunctionIndex;
use crate::sources::Sources;
use crate::x86::probe::{COUNTER, Trampolines};
use crate::x86::scan::Usage;
use roaring::RoaringBitmap;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use testimpact_schemas::probe::Address;

/// Functions are numbered here by their place: first those with a probe, in the order of the counters.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sites {
    /// The entries that can take a probe.
    entries: Vec<Address>,
    /// How many of them need one. A server needs all, as a caller may have been entered before the test began.
    needed: usize,
    /// Each function's index: in the code and, once [`Sites::numbered`], in the manifest.
    methods: Vec<u32>,
    /// For each function, those that count as run with it.
    implied: Lists,
    /// Those that count as run whenever the module is loaded.
    always: Vec<u32>,
}

impl Sites {
    pub fn make(elf: &Elf, code: &Code, links: &Links, sources: &Sources, referrers: &Referrers) -> Sites {
        let exported: FxHashSet<_> = elf.dynamic.iter().filter_map(|symbol| symbol.address).collect();
        let (signs, mut order) = rayon::join(
            || signs::of_each(elf, code, links, sources, &exported),
            || call_order(links, code.functions.len()),
        );
        let sign = |function: FunctionIndex| signs[function.0 as usize];

        let mut parents = FxHashMap::<&str, Vec<FunctionIndex>>::default();
        if code.outline.names.distinct.iter().any(|name| name.cold_parent().is_some()) {
            code.iter().for_each(|(index, it)| parents.entry(&it.name.text).or_default().push(index));
        }
        let (mut implied, mut always) = (Vec::new(), Vec::new());
        for (index, function) in code.iter().filter(|it| !it.1.only_registers) {
            if sign(index) == Sign::Callers {
                implied.extend(referrers.direct(NodeIndex(index.0)).map(|caller| (FunctionIndex(caller.0), index)));
            }
            if sign(index) != Sign::Referrers && !links.notes.entered_midway.contains(&index) {
                continue;
            }
            let mut causes = referrers.of(NodeIndex(index.0));
            let parents = function.name.cold_parent().and_then(|name| parents.get(name));
            causes.extend(parents.into_iter().flatten().copied().map(Some));
            let unseen = sign(index) == Sign::Referrers
                && (causes.is_empty() || exported.contains(&function.symbol.start) || function.is_nameless());
            // Code before it may run on into it.
            let previous =
                index.0.checked_sub(1).map(FunctionIndex).filter(|&it| code[it].symbol.end() >= function.symbol.start);
            let previous = previous.filter(|&it| !code[it].name.is_rust() && function.name.cold_parent().is_none());
            if unseen || causes.contains(&None) {
                always.push(index);
            } else {
                implied.extend(causes.into_iter().flatten().chain(previous).map(|cause| (cause, index)));
            }
        }
        if elf.is_static() {
            always.extend(start_up(elf, code));
        }

        order = [Sign::Probe, Sign::Callers, Sign::Referrers]
            .map(|wanted| Vec::from_iter(order.iter().copied().filter(|&it| sign(it) == wanted)))
            .concat();
        let mut places = vec![0; order.len()];
        order.iter().zip(0..).for_each(|(function, place)| places[function.0 as usize] = place);
        let place = |function: FunctionIndex| places[function.0 as usize];
        let probed = &order[..order.partition_point(|&it| sign(it) != Sign::Referrers)];
        Sites {
            entries: probed.iter().map(|&it| code.outline.start(it)).collect(),
            needed: probed.partition_point(|&it| sign(it) == Sign::Probe),
            methods: order.iter().map(|it| it.0).collect(),
            implied: Lists::new(order.len(), implied.iter().map(|&(cause, effect)| (place(cause), place(effect)))),
            always: always.into_iter().map(place).collect(),
        }
    }

    /// `methods` has each function's index in the manifest.
    pub fn numbered(mut self, methods: &[u32]) -> Sites {
        self.methods.iter_mut().for_each(|function| *function = methods[*function as usize]);
        self
    }

    /// Entry `n` counts in the map's `n`th counter.
    pub fn entries(&self, trampolines: Trampolines) -> &[Address] {
        match trampolines {
            Trampolines::Retiring => &self.entries[..self.needed],
            Trampolines::Lasting => &self.entries,
        }
    }

    pub fn reached(&self, map: &[u8]) -> RoaringBitmap {
        let mut ran = vec![0u64; self.methods.len().div_ceil(64)];
        for (word, counters) in ran.iter_mut().zip(map.as_chunks::<{ 64 * COUNTER }>().0) {
            let counters = counters.as_chunks::<COUNTER>().0.iter().zip(0..);
            *word = counters.fold(0, |word, (counter, place)| word | u64::from(*counter != [0; COUNTER]) << place);
        }
        self.always.iter().for_each(|&function| ran[function as usize / 64] |= 1 << (function % 64));
        let (mut methods, mut done) = (vec![0u8; self.methods.len() / 8 + 1], vec![0u64; ran.len()]);
        let mut count = |method: u32| methods[method as usize / 8] |= 1 << (method % 8);
        count(REST);
        // Sweeps go through memory in order, and most of what a function implies comes after it.
        while ran != done {
            for word in 0..ran.len() {
                while let new @ 1.. = ran[word] & !done[word] {
                    done[word] |= 1 << new.trailing_zeros();
                    let function = word as u32 * 64 + new.trailing_zeros();
                    // The map is the test's to scribble on.
                    let Some(&method) = self.methods.get(function as usize) else { continue };
                    count(method);
                    self.implied
                        .of(function)
                        .iter()
                        .for_each(|&effect| ran[effect as usize / 64] |= 1 << (effect % 64));
                }
            }
        }
        RoaringBitmap::from_lsb0_bytes(0, &methods)
    }
}

/// Each function comes just before what it is the first to lead to, and so beside those that run with it.
fn call_order(links: &Links, functions: usize) -> Vec<FunctionIndex> {
    let (mut order, mut seen) = (Vec::with_capacity(functions), vec![false; links.nodes.len()]);
    // A node's edges are looked up when it is queued, so that the cache misses of several overlap.
    let (with_edges, mut pending) = (|node: NodeIndex| (node, links.nodes[node.get()].edges), Vec::new());
    for first in (0..functions as u32).map(NodeIndex) {
        pending.push(with_edges(first));
        while let Some((node, edges)) = pending.pop() {
            if !std::mem::replace(&mut seen[node.get()], true) {
                order.extend((node.get() < functions).then_some(FunctionIndex(node.0)));
                pending.extend(edges.iter().rev().map(|it| it.to).filter(|it| !seen[it.get()]).map(with_edges));
            }
        }
    }
    order
}

/// What a static program can run before its probes are in place: all that its entry and its IFUNC resolvers call directly.
fn start_up(elf: &Elf, code: &Code) -> FxHashSet<FunctionIndex> {
    let mut pending: Vec<_> =
        elf.loader_calls.iter().chain([&elf.entry]).filter_map(|&address| code.at(address)).collect();
    let mut found = FxHashSet::default();
    while let Some(function) = pending.pop() {
        if found.insert(function) {
            let calls =
                code[function].scan.references.iter().filter(|it| matches!(it.usage, Usage::Branch | Usage::Access(8)));
            let callees = code[function].called().chain(calls.filter_map(|it| code.callee(elf, it.target)));
            pending.extend(callees.filter(|&it| code.name(it).text != "main"));
        }
    }
    found
}
