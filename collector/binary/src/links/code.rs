//! A function's node: its code's digest, and an edge for each address in it.

use super::{Draft, Linker};
use crate::elf::{Pointee, Role};
use crate::extents::{FAR_BIAS, Use};
use crate::functions::{Call, Function};
use crate::graph::{Edge, NodeIndex};
use crate::meanings::Meaning;
use crate::origins::Origin;
use crate::outline::FunctionIndex;
use crate::type_ids::TYPE_ID;
use crate::x86::scan::{Reference, Scan, Usage};
use testimpact_schemas::Digest;
use testimpact_schemas::manifest::Positions;
use testimpact_schemas::probe::Address;

impl Linker<'_> {
    pub(super) fn function(&self, draft: &mut Draft, index: FunctionIndex) {
        let function = &self.code[index];
        draft.owner = Some(index);
        self.add_scan(draft, function, &function.scan, function.calls);
        function.registration.iter().for_each(|scan| self.add_scan(draft, function, scan, &[]));
        if function.name.means(Meaning::PrintsTypeIds) {
            let values = self.type_ids.iter().map(|&it| Digest::of(&self.elf.bytes_at(it)[..TYPE_ID as usize]));
            draft.content.digest(Digest::unordered(values));
        }
        if let Some(handlers) = &function.handlers {
            draft.content.digest(handlers.digest);
            for target in handlers.targets {
                let pointee = match *target {
                    gimli::Pointer::Direct(address) => Some(Pointee::Local(Address(address))),
                    gimli::Pointer::Indirect(slot) => self.elf.pointer_at(Address(slot)),
                };
                let usage = Use::plain(Origin::Literal);
                self.add_pointee(draft, pointee.unwrap_or(Pointee::Import(b"", 0)), usage);
            }
            handlers.first_landing_pad.into_iter().for_each(|offset| draft.enter(index, offset, false));
        }
    }

    fn add_scan(&self, draft: &mut Draft, function: &Function, scan: &Scan, calls: &[Option<Call>]) {
        draft.content.digest(scan.code);
        let mut references = scan.references.iter();
        for call in calls {
            match call {
                Some(call) => {
                    draft.content.number(0);
                    let edge = Edge { is_sure_call: call.is_sure, ..Edge::to(NodeIndex(call.callee.0)) };
                    draft.edges.extend((Some(call.callee) != draft.owner).then_some(edge));
                }
                None => references.next().into_iter().for_each(|it| self.add_use(draft, function, it)),
            }
        }
        references.for_each(|reference| self.add_use(draft, function, reference));
    }

    fn add_use(&self, draft: &mut Draft, function: &Function, reference: &Reference) {
        let table = self.extents.test_table.as_ref();
        if table.is_some_and(|table| Some(table.main) == draft.owner && table.range.start == reference.target) {
            return;
        }
        if self.is_toolchains_constant(function, reference) {
            // The linker puts other things around it, which must not disturb a function that every test runs.
            let mut unseen = Draft::default();
            self.add_reference(&mut unseen, function, reference);
            draft.take_edges(unseen, None);
            draft.content.number(reference.length.unwrap_or(0));
        } else {
            if let Some(length) = reference.length {
                draft.content.number(self.neutral_length(reference.target, length));
            }
            let first = draft.edges.len();
            self.add_reference(draft, function, reference);
            draft.edges[first..].iter_mut().for_each(|edge| edge.is_sure_call = reference.is_sure_call());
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
            self.code.callee_name(self.elf, reference)
        } else {
            None
        };
        let (target, mut usage) = (reference.target, Use::by(function, reference, callee));
        usage.ends_at_cut |=
            reference.usage == Usage::Pointer && self.extents.twin_tables.binary_search(&reference.at).is_ok();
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
            draft
                .edges
                .push(Edge { positions: Some(positions), ..Edge::to(self.chunk_node(self.extents.chunk_at(target))) });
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
        let callee = self.code.callee_name(self.elf, reference)?;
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
            for callee in self.code.callees(self.elf, function) {
                if !self.code.name(callee).is_standard() && !found.contains(&callee) {
                    found.push(callee);
                }
            }
        }
        false
    }
}
