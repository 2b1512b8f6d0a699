//! A module as a graph. Each function and chunk of data is a node whose content has no addresses left in it, and each
//! address is an edge.

use crate::callsite::Callsite;
use crate::elf::{Elf, Pointee, Role, THREAD_LOCALS, is_mangled};
use crate::extents::{Cut, Extents, FAR_BIAS, Use};
use crate::functions::{Code, Function, FunctionIndex, Origin, through_tables};
use crate::graph::{Edge, Node, NodeIndex};
use crate::meanings::Meaning;
use crate::names::Name;
use crate::names::{is_environ, is_rust_symbol, redirects_output};
use crate::objects::ObjectNames;
use crate::type_ids::{self, TYPE_ID};
use crate::x86::scan::{Reference, Scan, Usage};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use std::borrow::Cow;
use std::ops::Range;
use testimpact_schemas::manifest::Positions;
use testimpact_schemas::probe::Address;
use testimpact_schemas::{Digest, Hasher, Roots};

pub struct Links {
    /// The functions in their own order, then the chunks, the exact spans that instructions access, the
    /// identities of variables that share a name, and `rest`.
    pub nodes: Vec<Node>,
    /// What the loader uses, and what no function accounts for.
    pub rest: NodeIndex,
    /// Data that nothing refers to. It belongs to `rest`, in no order.
    pub strays: Vec<NodeIndex>,
    /// Addresses past a function's entry that something outside its own branches leads to, each with whether control
    /// can arrive there without the entry having run.
    pub side_entries: Vec<(FunctionIndex, Address, bool)>,
    /// The nodes that refer to `environ`.
    pub environ_readers: Vec<NodeIndex>,
    /// The nodes that refer to a way of redirecting the program's own output.
    pub redirectors: Vec<NodeIndex>,
    /// Nodes whose content only has to tell them apart from each other, and would follow crates' versions.
    pub tokens: Vec<NodeIndex>,
    spans: Vec<(Address, u64)>,
}

/// A node being made.
#[derive(Default)]
struct Draft {
    content: Hasher,
    position: Option<Digest>,
    edges: Vec<Edge>,
    side_entries: Vec<(FunctionIndex, Address, bool)>,
    reads_environ: bool,
    redirects: bool,
    /// The function that this is.
    owner: Option<FunctionIndex>,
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

impl Links {
    pub fn build(elf: &Elf, code: &Code, extents: &Extents, roots: &Roots) -> Links {
        let linker = Linker::new(elf, code, extents, roots);
        let functions =
            code.functions.par_iter().enumerate().map(|(index, it)| linker.function(FunctionIndex(index as u32), it));
        let chunks = (0..extents.cuts.len() - 1).into_par_iter().map(|index| linker.chunk(index));
        let spans = linker.spans.par_iter().map(|&(start, size)| linker.data(start..start + size));
        let namesakes = linker.objects.namesakes.par_iter().enumerate().map(|(number, &object)| {
            let mut draft = Draft::default();
            draft.content.bytes(elf.objects[object].name).number(number as u64);
            draft
        });
        let mut drafts: Vec<Draft> = functions.chain(chunks).chain(spans).chain(namesakes).collect();
        linker.attach_test_descriptors(&mut drafts);
        drafts.push(linker.rest());

        let rest = NodeIndex(drafts.len() as u32 - 1);
        let mut links = Links {
            nodes: Vec::new(),
            rest,
            strays: Vec::new(),
            side_entries: Vec::new(),
            environ_readers: Vec::new(),
            redirectors: Vec::new(),
            tokens: Vec::from_iter((0..linker.objects.namesakes.len()).map(|number| linker.namesake_node(number))),
            spans: Vec::new(),
        };
        links.tokens.extend(linker.type_ids.iter().map(|&it| linker.chunk_node(extents.chunk_at(it))));
        links.nodes.reserve_exact(drafts.len());
        for (index, draft) in drafts.into_iter().enumerate() {
            links.side_entries.extend(draft.side_entries);
            links.environ_readers.extend(draft.reads_environ.then_some(NodeIndex(index as u32)));
            links.redirectors.extend(draft.redirects.then_some(NodeIndex(index as u32)));
            links.nodes.push(Node { content: draft.content.finish(), position: draft.position, edges: draft.edges });
        }
        links.strays = linker.strays(&links);
        Links { spans: linker.spans, ..links }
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
    fn new(elf: &'a Elf<'a>, code: &'a Code<'a>, extents: &'a Extents<'a>, roots: &'a Roots) -> Linker<'a> {
        let scans = || code.functions.iter().flat_map(|it| it.registration.iter().chain([&it.scan]));
        let accessed = scans().flat_map(|scan| &scan.references).filter_map(|reference| match reference.usage {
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
            objects: ObjectNames::find(elf),
            type_ids: if type_ids::are_only_compared(elf, code) { &extents.type_ids } else { &[] },
            environs: elf.objects.iter().filter(|object| is_environ(object.name)).map(|object| object.start).collect(),
            spans,
            sees_panics: code.functions.iter().any(|function| function.name.means(Meaning::StartsPanic)),
            locations_end_in_nul: false,
            location_files: FxHashSet::default(),
        };
        let locations = scans().flat_map(|scan| &scan.references).filter_map(|reference| {
            let is_passed = reference.callee.is_some() && !matches!(reference.usage, Usage::Branch | Usage::Access(_));
            let file_end = is_passed.then(|| extents.location_file(reference.target))??;
            let callee = linker.callee_name(reference).filter(|callee| callee.is_standard())?;
            Some((file_end, callee.text == "core::panicking::panic_fmt"))
        });
        let locations: Vec<_> = locations.collect();
        let certain = locations.iter().find(|(_, is_certain)| *is_certain);
        linker.locations_end_in_nul = certain.is_none_or(|(end, _)| elf.bytes_at(*end).first() == Some(&0));
        linker.location_files = locations.into_iter().map(|(end, _)| end).collect();
        linker.blank_addresses();
        linker
    }

    fn overwrite(&mut self, slot: Address, word: u64) {
        let Some(index) = self.elf.section_index(slot).filter(|_| self.elf.word(slot).is_some_and(|old| old != word))
        else {
            return;
        };
        let offset = (slot - self.elf.sections[index].range.start) as usize;
        self.blanked[index].to_mut()[offset..offset + 8].copy_from_slice(&word.to_le_bytes());
    }

    fn blank_addresses(&mut self) {
        let (elf, extents) = (self.elf, self.extents);
        for &(slot, _) in &elf.pointers {
            self.overwrite(slot, 0);
            if let (Some(target), Some(length)) = (elf.local_pointer_at(slot), Use::stored(elf, slot).length) {
                self.overwrite(slot + 8, self.neutral_length(target, length));
            }
        }
        // A descriptor has the test's file, its message for being ignored, then the lines and columns of its name.
        for &descriptor in extents.test_table.iter().flat_map(|table| &table.descriptors) {
            let Some(section) = elf.section_at(descriptor).filter(|it| it.holds_data()) else { continue };
            let range = descriptor..extents.chunk(extents.chunk_at(descriptor)).end.min(section.range.end);
            let file =
                elf.pointers_in(&range).iter().map(|it| it.0).find(|&slot| extents.source_file_at(slot).is_some());
            let Some(slots) = file.map(|file| [32, 40, 48, 56].map(|offset| file + offset)) else { continue };
            let is_position = |&slot: &Address| {
                elf.pointer_at(slot).is_none() && elf.word(slot).is_some_and(|it| (1..1 << 24).contains(&it))
            };
            if slots.iter().all(is_position) && slots[3] < range.end {
                slots.into_iter().for_each(|slot| self.overwrite(slot, 0));
            }
        }
    }

    /// The length of a slice, as it would be in any checkout.
    fn neutral_length(&self, target: Address, length: u64) -> u64 {
        self.extents.text(target, length).map_or(length, |text| self.roots.neutralise(text).len() as u64)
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

    fn callee_name(&self, reference: &Reference) -> Option<&Name> {
        Some(&self.code[self.code.callee(self.elf, reference.callee?)?].name)
    }

    fn function(&self, index: FunctionIndex, function: &Function) -> Draft {
        let mut draft = Draft { owner: Some(index), ..Draft::default() };
        for scan in [&function.scan].into_iter().chain(&function.registration) {
            self.add_scan(&mut draft, function, scan);
        }
        if function.name.means(Meaning::PrintsTypeIds) {
            let values = self.type_ids.iter().map(|&it| Digest::of(&self.elf.bytes_at(it)[..TYPE_ID as usize]));
            draft.content.digest(Digest::unordered(values));
        }
        if let Some(handlers) = &function.handlers {
            draft.content.digest(handlers.digest);
            for target in &handlers.targets {
                let pointee = match *target {
                    gimli::Pointer::Direct(address) => Some(Pointee::Local(Address(address))),
                    gimli::Pointer::Indirect(slot) => self.elf.pointer_at(Address(slot)),
                };
                let usage = Use::plain(Origin::Literal);
                self.add_pointee(&mut draft, pointee.unwrap_or(Pointee::Import(b"", 0)), usage);
            }
            let pad = handlers.first_landing_pad.map(|offset| (index, function.symbol.start + offset, false));
            draft.side_entries.extend(pad);
        }
        draft
    }

    fn add_scan(&self, draft: &mut Draft, function: &Function, scan: &Scan) {
        draft.content.digest(scan.code);
        for reference in &scan.references {
            let table = self.extents.test_table.as_ref();
            if table.is_some_and(|table| Some(table.main) == draft.owner && table.range.start == reference.target) {
                continue;
            }
            if self.is_toolchains_constant(function, reference) {
                // The linker puts other things around it, which must not disturb a function that every test runs.
                let mut unseen = Draft::default();
                self.add_reference(&mut unseen, function, reference);
                draft.edges.extend(unseen.edges.into_iter().map(|edge| Edge { positions: None, ..edge }));
                draft.content.number(reference.length.unwrap_or(0));
            } else {
                if let Some(length) = reference.length {
                    draft.content.number(self.neutral_length(reference.target, length));
                }
                self.add_reference(draft, function, reference);
            }
        }
    }

    /// Such data changes only with the toolchain, whose version counts for every test. The C runtime only compares
    /// the addresses that it takes.
    fn is_toolchains_constant(&self, function: &Function, reference: &Reference) -> bool {
        let is_data =
            || self.elf.role_at(reference.target) == Some(Role::Constants) && !self.is_jump_table(reference.target);
        let is_compared = || reference.usage == Usage::Pointer && function.name.is_c_runtime();
        function.origin == Origin::Precompiled && ((function.name.wholly_toolchains && is_data()) || is_compared())
    }

    /// The `TypeId` that `address` is in, if it counts only by being equal to others.
    fn type_id_at(&self, address: Address) -> Option<Address> {
        Some(address - address.0 % TYPE_ID).filter(|start| self.type_ids.binary_search(start).is_ok())
    }

    fn add_reference(&self, draft: &mut Draft, function: &Function, reference: &Reference) {
        let callee = if reference.usage == Usage::Pointer || reference.length.is_some() {
            self.callee_name(reference)
        } else {
            None
        };
        let (target, usage) = (reference.target, Use::by(function, reference, callee));
        draft.reads_environ |= self.is_environ(target);
        if self.elf.role_at(target) == Some(Role::Got) {
            match self.elf.pointer_at(target) {
                Some(pointee) => self.add_pointee(draft, pointee, usage),
                None => _ = draft.content.number(self.elf.word(target).unwrap_or(0)),
            }
            // A library's thread-local is a pair of slots: its module, and its offset there.
            if let Some(Pointee::ThreadLocal(_)) = self.elf.pointer_at(target) {
                match self.elf.pointer_at(target + 8) {
                    Some(Pointee::ThreadLocal(offset)) => draft.content.number(offset as u64),
                    Some(_) => &mut draft.content,
                    None => draft.content.number(self.elf.word(target + 8).unwrap_or(0)),
                };
            }
        } else if let Usage::Access(size) = reference.usage
            && let Some(start) = self.type_id_at(target).filter(|&it| target + size.into() <= it + TYPE_ID)
        {
            draft.content.number(target - start);
            draft.edges.push(Edge::to(self.chunk_node(self.extents.chunk_at(start))));
        } else if let Usage::Access(size) = reference.usage
            && let Ok(span) = self.spans.binary_search(&(target, size.into()))
        {
            draft.edges.push(Edge::to(self.span_node(span)));
        } else if let Some(entries) = self.extents.offset_tables.get(&target) {
            for &entry in entries {
                self.add_pointee(draft, Pointee::Guessed(entry), Use::plain(usage.origin));
            }
            // Numbers can pass for offsets into data, so those count as bytes too.
            if entries.first().is_some_and(|&first| self.elf.role_at(first) != Some(Role::Code)) {
                self.add_pointee(draft, Pointee::Local(target), usage);
            }
        } else if reference.usage == Usage::Guess
            && reference.stride.is_none()
            && self.code.at(target).is_some_and(|it| self.code[it].symbol.start != target && Some(it) != draft.owner)
        {
            draft.content.number(target.0);
        } else if let Some(positions) = self.as_position(function, reference) {
            draft.edges.push(Edge { to: self.chunk_node(self.extents.chunk_at(target)), positions: Some(positions) });
        } else {
            self.add_pointee(draft, Pointee::Local(target), usage);
            if !function.name.is_rust() && self.extents.is_far_off(reference) {
                for object in self.elf.objects.iter().filter(|it| it.start > target && it.start - target < FAR_BIAS) {
                    draft.edges.push(Edge::to(self.chunk_node(self.extents.chunk_at(object.start))));
                }
            }
        }
    }

    /// For a reference to a `Location` that cannot be read without our noticing, what a test has to see for it to count.
    /// Optimised code reads one without a call, so there it must go straight to a panic. Unoptimised code calls a
    /// method of `Location`. Any other function than the standard library's may be taking the user's own data, unless
    /// the file's name is the compiler's own copy.
    fn as_position(&self, function: &Function, reference: &Reference) -> Option<Positions> {
        let is_passed = self.sees_panics && reference.callee.is_some() && reference.usage != Usage::Branch;
        let file_end = is_passed.then(|| self.extents.location_file(reference.target))??;
        let callee = self.callee_name(reference)?;
        let made_by_compiler = self.locations_end_in_nul && self.elf.bytes_at(file_end).first() == Some(&0);
        let tracks_caller = || self.location_files.contains(&file_end) && self.stays_unoptimised(reference);
        let is_passed =
            function.origin != Origin::Folded && made_by_compiler && (callee.is_standard() || tracks_caller());
        if callee.only_panics() { Some(Positions::All) } else { is_passed.then_some(Positions::Passed) }
    }

    /// Whether all that the callee can hand a `Location` on to is unoptimised too, or the standard library's.
    fn stays_unoptimised(&self, reference: &Reference) -> bool {
        const MOST_FUNCTIONS: usize = 32;
        let mut found = Vec::from_iter(reference.callee.and_then(|callee| self.code.callee(self.elf, callee)));
        for next in 0..MOST_FUNCTIONS {
            let Some(function) = found.get(next).map(|&index| &self.code[index]) else { return true };
            if function.origin != Origin::Literal {
                return false;
            }
            for callee in function.scan.references.iter().filter_map(|it| self.code.callee(self.elf, it.target)) {
                if !self.code[callee].name.is_standard() && !found.contains(&callee) {
                    found.push(callee);
                }
            }
        }
        false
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
        let own = draft.owner.filter(|&owner| target == self.code[owner].symbol.end() && !may_enter);
        if let Some(function) = own.or(self.code.at(target)) {
            let offset = target - self.code[function].symbol.start;
            draft.content.number(offset);
            if Some(function) != draft.owner {
                draft.edges.push(Edge::to(NodeIndex(function.0)));
            }
            if offset > 0 {
                let returning =
                    draft.owner.is_some_and(|owner| owner == function || self.code[owner].name.cold_parent().is_some());
                draft.side_entries.push((function, target, may_enter && !returning));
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

    fn chunk(&self, index: usize) -> Draft {
        let range = self.extents.chunk(index);
        if self.is_jump_table(range.start)
            || self.elf.section_at(range.start).is_none_or(|it| !it.holds_data() || it.role == Role::Got)
        {
            return Draft::default();
        }
        let near_end = self.extents.near_end(index);
        let mut draft = self.data(range.start..near_end.unwrap_or(range.end));
        if near_end.is_none() && self.extents.cuts[index + 1].1 == Cut::Soft {
            draft.content.number(range.end - range.start);
            draft.edges.push(Edge::to(self.chunk_node(index + 1)));
        }
        draft
    }

    fn is_jump_table(&self, address: Address) -> bool {
        let entries = self.extents.offset_tables.get(&address).filter(|_| self.elf.object_at(address).is_none());
        entries.is_some_and(|entries| self.elf.role_at(entries[0]) == Some(Role::Code))
    }

    /// The bytes in `range` without trailing zeros, which may be filler.
    fn filled_bytes(&self, range: &Range<Address>) -> &[u8] {
        let Some(index) = self.elf.section_index(range.start) else { return &[] };
        let bytes = self.blanked[index]
            .get((range.start - self.elf.sections[index].range.start) as usize..)
            .unwrap_or_default();
        let bytes = &bytes[..bytes.len().min((range.end - range.start) as usize)];
        &bytes[..bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)]
    }

    fn data(&self, range: Range<Address>) -> Draft {
        let mut draft = Draft::default();
        let callsite = self.callsite_position(&range);
        match &callsite {
            Some(callsite) => draft.position = Some(callsite.split(self.filled_bytes(&range), &mut draft.content)),
            None => _ = draft.content.bytes(self.roots.neutralise(self.filled_bytes(&range))),
        }
        // Two variables with the same first value are still two variables.
        if let Some(index) = self.elf.object_at(range.start) {
            let object = &self.elf.objects[index];
            self.add_object_name(&mut draft, index);
            draft.content.number(range.start - object.start);
        } else if let Some(section) = self.elf.section_at(range.start).filter(|it| it.role == Role::Variables) {
            let before = self.elf.objects.partition_point(|object| object.start <= range.start).checked_sub(1);
            match before.filter(|&index| self.elf.objects[index].start >= section.range.start) {
                Some(index) => {
                    self.add_object_name(&mut draft, index);
                    draft.content.number(range.start - self.elf.objects[index].end())
                }
                None => draft.content.bytes(section.name).number(range.start - section.range.start),
            };
        }
        for &(slot, pointee) in self.elf.pointers_in(&range) {
            draft.content.number(slot - range.start);
            if callsite.as_ref().is_some_and(|callsite| callsite.name == Some((slot - range.start) as usize)) {
                let mut name = Draft::default();
                self.add_pointee(&mut name, pointee, Use::stored(self.elf, slot));
                draft
                    .edges
                    .extend(name.edges.into_iter().map(|edge| Edge { positions: Some(Positions::Passed), ..edge }));
            } else {
                self.add_pointee(&mut draft, pointee, Use::stored(self.elf, slot));
            }
        }
        draft
    }

    fn add_object_name(&self, draft: &mut Draft, object: usize) {
        draft.content.digest(self.objects.names[object]);
        draft.edges.extend(self.objects.namesakes.binary_search(&object).map(|it| Edge::to(self.namesake_node(it))));
    }

    /// Optimised code would read the position without a call.
    fn callsite_position(&self, range: &Range<Address>) -> Option<Callsite> {
        Callsite::find(
            self.elf,
            &self.elf.objects[self.elf.object_at(range.start).filter(|_| self.code.is_unoptimised)?],
            range,
        )
    }

    /// A test depends on its own entry in the table of tests, through the function that the entry names.
    fn attach_test_descriptors(&self, drafts: &mut [Draft]) {
        let Some(table) = &self.extents.test_table else { return };
        for &descriptor in table.descriptors.iter().filter(|&&it| self.elf.section_at(it).is_some()) {
            let chunk = self.extents.chunk_at(descriptor);
            let slots = self.elf.pointers_in(&self.extents.chunk(chunk));
            let function = slots.iter().find_map(|it| self.code.at(self.elf.local_pointer_at(it.0)?));
            drafts[function.unwrap_or(table.main).0 as usize].edges.push(Edge::to(self.chunk_node(chunk)));
        }
    }

    fn rest(&self) -> Draft {
        let elf = self.elf;
        let mut draft = Draft::default();
        let usage = Use::plain(Origin::Precompiled);
        for fact in &elf.loader_facts {
            draft.content.bytes(self.roots.neutralise(fact));
        }
        for &address in elf.loader_calls.iter().chain((!elf.is_library).then_some(&elf.entry)) {
            self.add_address(&mut draft, address, usage, true);
        }
        for section in elf.sections.iter().filter(|section| section.role == Role::Gathered) {
            draft.content.bytes(section.name).number(section.range.end - section.range.start);
            self.add_range(&mut draft, section.range.clone(), section.range.start);
        }
        // A new export can take the place of another module's, or be found by `dlsym`; a new import can fail to load.
        let mut dynamic: Vec<_> = elf.dynamic.iter().collect();
        dynamic.sort_unstable_by_key(|symbol| symbol.name);
        for symbol in dynamic {
            let is_data = symbol.address.and_then(|it| elf.section_at(it)).is_some_and(|it| it.holds_data());
            let counts = match symbol.address {
                Some(_) => !is_mangled(symbol.name) && !symbol.versioned && !symbol.name.starts_with(b"rust_metadata_"),
                None => elf.is_library && !symbol.weak && !symbol.versioned && !is_mangled(symbol.name),
            };
            if counts {
                draft.content.bytes(symbol.name);
            }
            // Other modules read exported data without calling anything here. A copy of another module's has no content.
            if let Some(address) = symbol.address.filter(|_| is_data && !symbol.name.starts_with(b"rust_metadata_"))
                && self.has_content(&(address..address + symbol.size))
            {
                self.add_address(&mut draft, address, usage, true);
            }
        }
        draft
    }

    fn has_content(&self, range: &Range<Address>) -> bool {
        !self.filled_bytes(range).is_empty() || !self.elf.pointers_in(range).is_empty()
    }

    fn strays(&self, links: &Links) -> Vec<NodeIndex> {
        let (extents, functions) = (self.extents, self.code.functions.len());
        let mut reached = vec![false; links.nodes.len()];
        let mut pending: Vec<_> = (0..functions).chain([links.rest.get()]).collect();
        while let Some(node) = pending.pop() {
            let targets = links.nodes[node].edges.iter().map(|edge| edge.to.get());
            pending.extend(targets.filter(|&to| to >= functions && !std::mem::replace(&mut reached[to], true)));
        }
        let known =
            self.spans.iter().map(|span| span.0).chain(extents.test_table.iter().map(|table| table.range.start));
        let handlers = self.code.functions.iter().flat_map(|function| &function.handlers).flat_map(|it| &it.targets);
        let known = known.chain(handlers.map(|target| Address(target.pointer())));
        for address in known.filter(|&address| self.elf.section_at(address).is_some()) {
            reached[self.chunk_node(extents.chunk_at(address)).get()] = true;
        }
        // Unoptimised C++ gives each file its own copy of a header's constants, used or not. A scalar is no table that a
        // biased pointer could be reading, and neither is one of several alike.
        let mut copies = FxHashMap::<&[u8], u32>::default();
        self.elf.objects.iter().for_each(|object| *copies.entry(object.name).or_default() += 1);
        let is_unused_constant = |start: Address| {
            let object = self.elf.object_at(start).map(|index| &self.elf.objects[index]);
            let is_local =
                self.elf.role_at(start) == Some(Role::Constants) && object.is_some_and(|it| !it.file.is_empty());
            is_local && object.is_some_and(|it| it.size <= 8 || copies[it.name] > 1)
        };
        let is_stray = |&index: &usize| {
            let range = extents.chunk(index);
            !reached[self.chunk_node(index).get()]
                && !is_unused_constant(range.start)
                && self.elf.section_at(range.start).is_some_and(|it| it.holds_data() && it.role != Role::Got)
                && !self.is_jump_table(range.start)
                && self.has_content(&range)
        };
        (0..extents.cuts.len() - 1).filter(is_stray).map(|index| self.chunk_node(index)).collect()
    }
}
