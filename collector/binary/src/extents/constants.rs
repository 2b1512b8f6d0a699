//! Cuts that the neighbours of a constant show: past the end of a text, and within the linker's pools.

use super::{Cut, Extents};
use crate::elf::{Elf, Pointee, Role};
use crate::functions::Code;
use crate::origins::Origin;
use crate::type_ids::TYPE_ID;
use crate::x86::scan::{Reference, Usage};
use rayon::prelude::*;
use rustc_hash::FxHashSet;
use std::ops::Range;
use testimpact_schemas::probe::Address;

/// How code uses an address among the constants.
struct ConstantUse {
    target: Address,
    usage: Usage,
    origin: Origin,
}

impl ConstantUse {
    fn loaded(&self) -> Option<Range<Address>> {
        if let Usage::Access(size) = self.usage { Some(self.target..self.target + size.into()) } else { None }
    }
}

fn uses_of_constants(elf: &Elf, code: &Code) -> Vec<ConstantUse> {
    let is_constant = |it: &&Reference| it.usage != Usage::Branch && elf.role_at(it.target) == Some(Role::Constants);
    let uses = code.functions.par_iter().flat_map_iter(|function| {
        let references = function.scan.references.iter().filter(is_constant);
        references.map(|it| ConstantUse { target: it.target, usage: it.usage, origin: function.origin })
    });
    uses.collect()
}

impl Extents<'_> {
    pub(super) fn cut_between_constants(&mut self, code: &Code, texts: &[Range<Address>]) {
        let constants = uses_of_constants(self.elf, code);
        let (pools, ends) = rayon::join(|| self.pools(&constants, texts), || self.ends_of_texts(&constants, texts));
        self.cuts.extend(pools.into_iter().chain(ends));
    }

    /// Constants that are only ever loaded make no cuts, and so would count as part of what lies before them. But what
    /// is used just past the end of a text is something else.
    fn ends_of_texts(&self, constants: &[ConstantUse], texts: &[Range<Address>]) -> Vec<(Address, Cut)> {
        let weak = self.cuts.iter().filter(|cut| cut.1 < Cut::Firm).map(|cut| cut.0);
        let mut used: Vec<_> =
            constants.iter().filter_map(ConstantUse::loaded).map(|it| it.start).chain(weak).collect();
        let mut cuts = Vec::new();
        used.sort_unstable();
        // Few numbers read as five letters, so these are strings whose length we did not see.
        for &[(start, cut), (end, _)] in self.cuts.array_windows() {
            let mut bytes =
                self.elf.bytes_at(start).iter().take((end - start).min(64) as usize).filter(|&&byte| byte != 0);
            let starts_with_text = || self.text(start, 5).is_some() && end - start >= 5;
            if cut == Cut::Plain && starts_with_text() && bytes.all(|byte| matches!(byte, b' '..=b'~' | b'\n')) {
                cuts.push((start, Cut::Firm));
            }
        }
        for text in texts {
            cuts.push((text.start, Cut::Firm));
            let Some(&next) = used.get(used.partition_point(|&it| it < text.end)) else { continue };
            let filler = self.elf.bytes_at(text.end).get(..(next - text.end) as usize).filter(|it| it.len() < 64);
            if filler.is_some_and(|filler| filler.iter().all(|&byte| byte == 0)) && self.is_unnamed_data(next) {
                cuts.push((next, Cut::Firm));
            }
        }
        cuts
    }

    /// Linkers merge constants of 4, 8, 16 and 32 bytes into pools. Between two that are known to have that size, with
    /// every slot in use, each slot is an object of its own. Past the outermost, other data may follow.
    fn pools(&self, constants: &[ConstantUse], texts: &[Range<Address>]) -> Vec<(Address, Cut)> {
        let is_constant =
            |slot: Address| self.elf.role_at(slot) == Some(Role::Constants) && self.elf.object_at(slot).is_none();
        let stored = self
            .elf
            .pointers
            .iter()
            .filter_map(|it| if let Pointee::Local(target) = it.1 { Some(target) } else { None });
        let used = constants.iter().map(|it| it.target).chain(stored);
        let used: FxHashSet<_> = used.filter(|it| it.0 % 4 == 0 && is_constant(*it)).collect();
        let seeds = constants.iter().filter_map(|it| match it.usage {
            Usage::Access(size @ (4 | 8 | 16)) if it.origin == Origin::Precompiled => {
                Some((u64::from(size), it.target))
            }
            _ => None,
        });
        let texts = texts.iter().map(|it| (it.end - it.start, it.start)).filter(|it| matches!(it.0, 4 | 8 | 16 | 32));
        let seeds = seeds.chain(texts).chain(self.type_ids.iter().map(|&it| (TYPE_ID, it)));
        let mut seeds: Vec<_> = seeds.filter(|&(size, slot)| slot.0 % size == 0 && is_constant(slot)).collect();
        seeds.sort_unstable();
        seeds.dedup();
        let loads = constants.iter().filter_map(ConstantUse::loaded).filter(|it| is_constant(it.start));
        let loaded: FxHashSet<_> = loads.flat_map(|it| [(it.start, true), (it.end, false)]).collect();
        let (mut cuts, mut last) = (Vec::new(), (0, Address(0)));
        for (size, seed) in seeds {
            let is_slot = |slot: &Address| used.contains(slot) && self.elf.pointer_at(*slot).is_none();
            let earlier = (0..).map(|count| seed - count * size).take_while(|it| (size, *it) >= last && is_slot(it));
            let earlier: Vec<_> = earlier.collect();
            let is_between = earlier.last().is_some_and(|&it| (size, it) == last);
            // Before the first, the pool may have ended. A larger constant there would be loaded piece by piece.
            let is_piece = |slot: Address| loaded.contains(&(slot, true)) && loaded.contains(&(slot, false));
            let slots = earlier.iter().filter(|&&slot| is_between || (earlier.len() > 1 && !is_piece(slot)));
            cuts.extend(slots.map(|&slot| (slot, if is_between { Cut::Hard } else { Cut::Firm })));
            last = (size, seed);
        }
        cuts
    }
}
