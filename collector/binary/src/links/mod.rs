//! A module as a graph. Each function and chunk of data is a node whose content has no addresses left in it, and each
//! address is an edge.

mod code;
mod data;
mod draft;
mod referrers;
mod rest;

pub use referrers::Referrers;

use crate::arena::Arena;
use crate::elf::{Elf, Pointee, Role, THREAD_LOCALS};
use crate::extents::{Cut, Extents, Use};
use crate::functions::Code;
use crate::graph::{Edge, Node, NodeIndex};
use crate::meanings::Meaning;
use crate::memo::Memo;
use crate::names::{is_environ, is_rust_symbol, redirects_output};
use crate::objects::ObjectNames;
use crate::outline::{FunctionIndex, through_tables};
use crate::type_ids;
use crate::x86::scan::Usage;
use draft::{Draft, Notes};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use std::borrow::Cow;
use std::ops::Range;
use std::sync::Mutex;
use testimpact_schemas::Roots;
use testimpact_schemas::probe::Address;

pub struct Links<'a> {
    /// The functions in their own order, then the chunks, the exact spans that instructions access, the
    /// identities of variables that share a name, and `rest`.
    pub nodes: Vec<Node<'a>>,
    /// What the loader uses, and what no function accounts for.
    pub rest: NodeIndex,
    /// Data that nothing refers to. It belongs to `rest`, in no order.
    pub strays: Vec<NodeIndex>,
    pub notes: Notes,
    /// Nodes whose content only has to tell them apart from each other, and would follow crates' versions.
    pub tokens: Vec<NodeIndex>,
    spans: Vec<(Address, u64)>,
}

struct Linker<'a> {
    elf: &'a Elf<'a>,
    code: &'a Code<'a>,
    extents: &'a Extents<'a>,
    roots: &'a Roots,
    /// Each section's bytes with addresses and test positions zeroed.
    blanked: Vec<Cow<'a, [u8]>>,
    objects: ObjectNames,
    /// Those that count only by which of them are equal.
    type_ids: &'a [Address],
    /// The module's own copy of `environ`, under any of its names.
    environs: Vec<Address>,
    /// Sorted.
    spans: Vec<(Address, u64)>,
    /// Whether we would notice a panic, and may therefore leave positions out.
    sees_panics: bool,
    /// Whether this toolchain ends a `Location`'s file name with a NUL, which tells it from the user's own data.
    locations_end_in_nul: bool,
    /// The ends of the file names in `Location`s that go to the standard library. The user's own strings lie elsewhere.
    location_files: FxHashSet<Address>,
}

impl<'a> Links<'a> {
    pub fn build(elf: &Elf, code: &Code, extents: &Extents, roots: &Roots, memo: &Memo, arena: &'a Arena) -> Links<'a> {
        let linker = Linker::new(elf, code, extents, roots, memo);
        let (rest, notes) = (linker.namesake_node(linker.objects.namesakes.len()), Mutex::default());
        let make = |draft: &mut Draft, index| {
            linker.fill(draft, NodeIndex(index));
            draft.finish(NodeIndex(index), arena, &notes)
        };
        let mut nodes: Vec<_> = (0..rest.0 + 1).into_par_iter().map_init(Draft::default, make).collect();
        linker.attach_test_descriptors(&mut nodes, arena);
        let namesakes = (0..linker.objects.namesakes.len()).map(|number| linker.namesake_node(number));
        Links {
            strays: linker.strays(&nodes, rest),
            tokens: namesakes
                .chain(linker.type_ids.iter().map(|&it| linker.chunk_node(extents.chunk_at(it))))
                .collect(),
            notes: notes.into_inner().expect("nothing panics while it is held"),
            nodes,
            rest,
            spans: linker.spans,
        }
    }

    /// Where a node's data starts.
    pub fn data_address(&self, node: usize, code: &Code, extents: &Extents) -> Option<Address> {
        let chunk = node.checked_sub(code.functions.len())?;
        chunk
            .checked_sub(extents.cuts.len() - 1)
            .map_or_else(|| Some(extents.cuts[chunk].0), |span| Some(self.spans.get(span)?.0))
    }
}

impl<'a> Linker<'a> {
    fn new(
        elf: &'a Elf<'a>,
        code: &'a Code<'a>,
        extents: &'a Extents<'a>,
        roots: &'a Roots,
        memo: &Memo,
    ) -> Linker<'a> {
        let references = || {
            code.functions
                .par_iter()
                .flat_map_iter(|it| it.registration.iter().chain([&it.scan]).flat_map(|scan| scan.references))
        };
        let accessed = references().filter_map(|reference| match reference.usage {
            Usage::Access(size)
                if elf.section_at(reference.target).is_some_and(|it| it.holds_data() && it.role != Role::Got) =>
            {
                Some((reference.target, u64::from(size)))
            }
            _ => None,
        });
        let mut spans: Vec<_> = accessed.collect();
        spans.sort_unstable();
        spans.dedup();
        let mut linker = Linker {
            elf,
            code,
            extents,
            roots,
            blanked: elf.sections.iter().map(|section| Cow::Borrowed(section.bytes)).collect(),
            objects: ObjectNames::find(elf, memo),
            type_ids: if type_ids::are_only_compared(elf, code) { &extents.type_ids } else { &[] },
            environs: elf.objects.iter().filter(|object| is_environ(object.name)).map(|object| object.start).collect(),
            spans,
            sees_panics: code.has(Meaning::StartsPanic),
            locations_end_in_nul: false,
            location_files: FxHashSet::default(),
        };
        let locations = references().filter_map(|reference| {
            let is_passed = reference.callee.is_some() && !matches!(reference.usage, Usage::Branch | Usage::Access(_));
            let file_end = is_passed.then(|| extents.location_file(reference.target))??;
            let callee = code.callee_name(elf, reference).filter(|callee| callee.is_standard())?;
            Some((file_end, callee.text == "core::panicking::panic_fmt"))
        });
        let locations: Vec<_> = locations.collect();
        let certain = locations.iter().find(|(_, is_certain)| *is_certain);
        linker.locations_end_in_nul = certain.is_none_or(|(end, _)| elf.bytes_at(*end).first() == Some(&0));
        linker.location_files = locations.into_iter().map(|(end, _)| end).collect();
        linker.blank_addresses();
        linker
    }

    /// The length of a slice, as it would be in any checkout.
    fn neutral_length(&self, target: Address, length: u64) -> u64 {
        if self.extents.text(target, length.min(1)).is_none() {
            return length;
        }
        // A length can be tagged, or no length at all, and then spans whatever the linker put next.
        let own = self.extents.firm_end(target, length) - target;
        let neutral = self.extents.text(target, own).map_or(own, |text| self.roots.neutralise(text).len() as u64);
        (length - own).wrapping_add(neutral)
    }

    fn is_environ(&self, address: Address) -> bool {
        self.environs.contains(&address)
    }

    fn chunk_node(&self, chunk: usize) -> NodeIndex {
        NodeIndex((self.code.functions.len() + chunk) as u32)
    }

    fn span_node(&self, index: usize) -> NodeIndex {
        self.chunk_node(self.extents.cuts.len() - 1 + index)
    }

    fn namesake_node(&self, number: usize) -> NodeIndex {
        self.span_node(self.spans.len() + number)
    }

    fn fill(&self, draft: &mut Draft, node: NodeIndex) {
        let past = |first: NodeIndex| node.get().checked_sub(first.get());
        if let Some(number) = past(self.namesake_node(0)) {
            match self.objects.namesakes.get(number) {
                Some(&object) => _ = draft.content.bytes(self.elf.objects[object].name).number(number as u64),
                None => self.rest(draft),
            }
        } else if let Some((start, size)) = past(self.span_node(0)).map(|span| self.spans[span]) {
            self.data(draft, start..start + size);
        } else if let Some(chunk) = past(self.chunk_node(0)) {
            self.chunk(draft, chunk);
        } else {
            self.function(draft, FunctionIndex(node.0));
        }
    }

    fn add_pointee(&self, draft: &mut Draft, pointee: Pointee, usage: Use) {
        match pointee {
            Pointee::Import(name, addend) => {
                draft.content.bytes(name).number(addend as u64);
                draft.reads_environ |= is_environ(name);
                draft.redirects |= redirects_output(name);
            }
            Pointee::ThreadLocal(offset) => {
                draft.content.number(offset as u64);
                let first = self.extents.cuts.partition_point(|cut| cut.0 < THREAD_LOCALS);
                if let Some((start, end)) = self.extents.cuts.get(first).zip(self.extents.cuts.last()) {
                    self.add_range(draft, start.0..end.0, start.0);
                }
            }
            Pointee::Local(target) | Pointee::Guessed(target) => {
                draft.reads_environ |= self.is_environ(target);
                self.add_address(draft, target, usage, matches!(pointee, Pointee::Local(_)));
            }
        }
    }

    fn add_address(&self, draft: &mut Draft, target: Address, usage: Use, may_enter: bool) {
        let own = draft.owner.filter(|&owner| !may_enter && target == self.code[owner].symbol.end());
        let own = own.map(|owner| (owner, self.code[owner].symbol.size));
        if let Some((function, offset)) = own.or_else(|| self.code.outline.locate(target)) {
            draft.content.number(offset);
            if Some(function) != draft.owner {
                draft.edges.push(Edge::to(NodeIndex(function.0)));
            }
            if offset > 0 {
                let returning =
                    draft.owner.is_some_and(|owner| owner == function || self.code[owner].name.cold_parent().is_some());
                draft.enter(function, offset, may_enter && !returning);
            }
            return;
        }
        match self.elf.section_at(target) {
            Some(section) if section.role == Role::Plt => match through_tables(self.elf, target) {
                Pointee::Local(it) | Pointee::Guessed(it) if self.elf.role_at(it) == Some(Role::Plt) => {
                    draft.content.number(target - section.range.start);
                }
                pointee => self.add_pointee(draft, pointee, usage),
            },
            Some(section) if section.holds_data() && section.role != Role::Got => {
                self.add_range(draft, self.extents.reach(target, usage), target);
            }
            Some(section) if usage.stride.is_none() => _ = draft.content.bytes(section.name),
            // Just outside a section: the end of its last table, or a biased pointer to its first.
            _ => {
                let next = self.elf.sections.partition_point(|section| section.range.start <= target);
                let before =
                    next.checked_sub(1).map(|index| &self.elf.sections[index]).filter(|it| it.range.end == target);
                let after =
                    self.elf.sections.get(next).filter(|it| usage.stride.is_some() && it.range.start - target < 4096);
                for (section, inside) in
                    before.map(|it| (it, target - 1)).into_iter().chain(after.map(|it| (it, it.range.start)))
                {
                    if section.holds_data() && section.role != Role::Got {
                        self.add_range(draft, self.extents.reach(inside, usage), target);
                    }
                }
            }
        }
    }

    /// Adds edges to the chunks that overlap `range`, and notes where each lies from `origin`.
    fn add_range(&self, draft: &mut Draft, range: Range<Address>, origin: Address) {
        let first = self.extents.chunk_at(range.start);
        let cuts = self.extents.cuts[..self.extents.cuts.len() - 1].iter().enumerate().skip(first);
        // From the very start of an object, C could also be reaching one of its own beside it. What else lies between
        // them comes and goes with the layout.
        let object = |address| self.elf.object_at(address).map(|index| &self.elf.objects[index]);
        let is_foreign = |address| object(address).is_some_and(|it| !is_rust_symbol(it.name));
        let is_margin =
            range.start < origin && object(origin).is_some_and(|it| it.start == origin) && is_foreign(origin);
        for (index, &(start, cut)) in cuts.take_while(|(_, cut)| cut.0 < range.end) {
            // A chunk behind a soft cut is covered by the one before it.
            if if is_margin { is_foreign(start) } else { index == first || cut != Cut::Soft } {
                draft.content.number(if is_margin { u64::from(start == origin) } else { start - origin });
                draft.edges.push(Edge::to(self.chunk_node(index)));
            }
        }
    }

    /// A test depends on its own entry in the table of tests, through the function that the entry names.
    fn attach_test_descriptors<'k>(&self, nodes: &mut [Node<'k>], arena: &'k Arena) {
        let Some(table) = &self.extents.test_table else { return };
        let mut attached = FxHashMap::<_, Vec<_>>::default();
        for &descriptor in table.descriptors.iter().filter(|&&it| self.elf.section_at(it).is_some()) {
            let chunk = self.extents.chunk_at(descriptor);
            let slots = self.elf.pointers_in(&self.extents.chunk(chunk));
            let function = slots.iter().find_map(|it| self.code.at(self.elf.local_pointer_at(it.0)?));
            attached.entry(function.unwrap_or(table.main)).or_default().push(Edge::to(self.chunk_node(chunk)));
        }
        for (function, edges) in attached {
            let node = &mut nodes[function.get()];
            node.edges = arena.keep(&[node.edges, &edges].concat());
        }
    }
}
