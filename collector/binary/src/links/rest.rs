//! What counts for every test of a module: all that the loader uses, and data that nothing refers to.

use super::{Draft, Linker};
use crate::elf::{Role, is_mangled};
use crate::extents::Use;
use crate::graph::{Node, NodeIndex};
use crate::origins::Origin;
use rustc_hash::FxHashMap;
use std::ops::Range;
use testimpact_schemas::probe::Address;

impl Linker<'_> {
    pub(super) fn rest(&self, draft: &mut Draft) {
        let elf = self.elf;
        let usage = Use::plain(Origin::Precompiled);
        for fact in &elf.loader_facts {
            draft.content.bytes(self.roots.neutralise(fact));
        }
        for &address in elf.loader_calls.iter().chain((!elf.is_library).then_some(&elf.entry)) {
            self.add_address(draft, address, usage, true);
        }
        for section in elf.sections.iter().filter(|section| section.role == Role::Gathered) {
            draft.content.bytes(section.name).number(section.range.end - section.range.start);
            self.add_range(draft, section.range.clone(), section.range.start);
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
                self.add_address(draft, address, usage, true);
            }
        }
    }

    fn has_content(&self, range: &Range<Address>) -> bool {
        !self.filled_bytes(range).is_empty() || !self.elf.pointers_in(range).is_empty()
    }

    pub(super) fn strays(&self, nodes: &[Node], rest: NodeIndex) -> Vec<NodeIndex> {
        let (extents, functions) = (self.extents, self.code.functions.len());
        let mut reached = vec![false; nodes.len()];
        let mut pending: Vec<_> = (0..functions).chain([rest.get()]).collect();
        while let Some(node) = pending.pop() {
            let targets = nodes[node].edges.iter().map(|edge| edge.to.get());
            pending.extend(targets.filter(|&to| to >= functions && !std::mem::replace(&mut reached[to], true)));
        }
        let known =
            self.spans.iter().map(|span| span.0).chain(extents.test_table.iter().map(|table| table.range.start));
        let handlers = self.code.functions.iter().flat_map(|function| function.handlers).flat_map(|it| it.targets);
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
