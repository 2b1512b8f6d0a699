//! The node of a piece of data: its bytes without addresses, and an edge for each pointer in it.

use super::{Draft, Linker};
use crate::callsite::Callsite;
use crate::elf::{Pointee, Role};
use crate::extents::{Cut, Use};
use crate::graph::Edge;
use rayon::prelude::*;
use std::ops::Range;
use testimpact_schemas::manifest::Positions;
use testimpact_schemas::probe::Address;

impl Linker<'_> {
    /// The file has a word at `slot`.
    fn overwrite(&mut self, slot: Address, word: u64) {
        let Some(index) = self.elf.section_index(slot) else { return };
        let offset = (slot - self.elf.sections[index].range.start) as usize;
        self.blanked[index].to_mut()[offset..offset + 8].copy_from_slice(&word.to_le_bytes());
    }

    pub(super) fn blank_addresses(&mut self) {
        let (elf, extents) = (self.elf, self.extents);
        let words = elf.pointers.par_iter().flat_map_iter(|&(slot, pointee)| {
            let length = match pointee {
                Pointee::Local(target) | Pointee::Guessed(target) => {
                    Use::stored(elf, slot).length.map(|it| self.neutral_length(target, it))
                }
                _ => None,
            };
            [(slot, 0)].into_iter().chain(length.map(|length| (slot + 8, length)))
        });
        let changed: Vec<_> = words.filter(|&(slot, word)| elf.word(slot).is_some_and(|old| old != word)).collect();
        changed.into_iter().for_each(|(slot, word)| self.overwrite(slot, word));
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

    pub(super) fn chunk(&self, draft: &mut Draft, index: usize) {
        let range = self.extents.chunk(index);
        if self.is_jump_table(range.start)
            || self.elf.section_at(range.start).is_none_or(|it| !it.holds_data() || it.role == Role::Got)
        {
            return;
        }
        let near_end = self.extents.near_end(index);
        self.data(draft, range.start..near_end.unwrap_or(range.end));
        if near_end.is_none() && self.extents.cuts[index + 1].1 == Cut::Soft {
            draft.content.number(range.end - range.start);
            draft.edges.push(Edge::to(self.chunk_node(index + 1)));
        }
    }

    pub(super) fn is_jump_table(&self, address: Address) -> bool {
        let entries = self.extents.offset_tables.get(&address).filter(|_| self.elf.object_at(address).is_none());
        entries.is_some_and(|entries| self.elf.role_at(entries[0]) == Some(Role::Code))
    }

    /// The bytes in `range` without trailing zeros, which may be filler.
    pub(super) fn filled_bytes(&self, range: &Range<Address>) -> &[u8] {
        let Some(index) = self.elf.section_index(range.start) else { return &[] };
        let bytes = self.blanked[index]
            .get((range.start - self.elf.sections[index].range.start) as usize..)
            .unwrap_or_default();
        let bytes = &bytes[..bytes.len().min((range.end - range.start) as usize)];
        &bytes[..bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)]
    }

    pub(super) fn data(&self, draft: &mut Draft, range: Range<Address>) {
        let callsite = self.callsite_position(&range);
        match &callsite {
            Some(callsite) => draft.position = Some(callsite.split(self.filled_bytes(&range), &mut draft.content)),
            None => _ = draft.content.bytes(self.roots.neutralise(self.filled_bytes(&range))),
        }
        // Two variables with the same first value are still two variables.
        if let Some(index) = self.elf.object_at(range.start) {
            let object = &self.elf.objects[index];
            self.add_object_name(draft, index);
            draft.content.number(range.start - object.start);
        } else if let Some(section) = self.elf.section_at(range.start).filter(|it| it.role == Role::Variables) {
            let before = self.elf.objects.partition_point(|object| object.start <= range.start).checked_sub(1);
            match before.filter(|&index| self.elf.objects[index].start >= section.range.start) {
                Some(index) => {
                    self.add_object_name(draft, index);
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
                draft.take_edges(name, Some(Positions::Passed));
            } else {
                self.add_pointee(draft, pointee, Use::stored(self.elf, slot));
            }
        }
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
}
