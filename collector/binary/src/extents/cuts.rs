//! Finds the cuts, from what refers to the data and from its shape.

use super::{Cut, Extents, LOCATION, TestTable, Use, is_printable};
use crate::elf::{Elf, Pointee, Role};
use crate::functions::{Code, Function};
use crate::names::Name;
use crate::origins::Origin;
use crate::outline::FunctionIndex;
use crate::ranks::Ranks;
use crate::type_ids::{self, TYPE_ID};
use crate::x86::scan::{Reference, Scan, Usage};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use std::ops::Range;
use testimpact_schemas::probe::Address;

#[derive(Default)]
struct Found {
    cuts: Vec<(Address, Cut)>,
    /// Those whose length we were told.
    texts: Vec<Range<Address>>,
}

struct OffsetTable {
    start: Address,
    entries: Vec<Address>,
    cuts: Vec<(Address, Cut)>,
}

fn cut_out(range: Range<Address>) -> [(Address, Cut); 2] {
    [(range.start, Cut::Hard), (range.end, Cut::Hard)]
}

impl<'a> Extents<'a> {
    pub fn find(elf: &'a Elf<'a>, code: &Code) -> Extents<'a> {
        let mut extents = Extents {
            elf,
            cuts: Vec::new(),
            ranks: Ranks::default(),
            location_files: Vec::new(),
            offset_tables: FxHashMap::default(),
            test_table: None,
            type_ids: type_ids::find(elf, code),
            twin_tables: Vec::new(),
        };
        let location_file = |&(slot, pointee): &(Address, Pointee)| match pointee {
            Pointee::Local(name) | Pointee::Guessed(name) if elf.role_at(name) != Some(Role::Code) => {
                extents.read_location_file(slot)
            }
            _ => None,
        };
        extents.location_files = elf.pointers.par_iter().map(location_file).collect();
        let edges =
            elf.sections.iter().map(|it| it.range.clone()).chain(elf.objects.iter().map(|it| it.start..it.end()));
        let by_code = code.functions.par_iter().fold(Found::default, |mut found, function| {
            let registration = function.registration.iter().flat_map(|scan| scan.references);
            for reference in function.scan.references.iter().chain(registration) {
                extents.follow_reference(&mut found, code, function, reference);
            }
            found
        });
        let by_data = elf.pointers.par_iter().fold(Found::default, |mut found, &(slot, pointee)| {
            if let Pointee::Local(target) | Pointee::Guessed(target) = pointee
                && extents.is_unnamed_data(target)
            {
                let length = Use::stored(elf, slot).length;
                extents.cut_at(&mut found, target, length, matches!(pointee, Pointee::Local(_)), false);
                found.texts.extend(length.and_then(|length| extents.unnamed_text(target, length)));
            }
            found
        });
        let (cuts, texts): (Vec<_>, Vec<_>) = by_code.chain(by_data).map(|it| (it.cuts, it.texts)).unzip();
        let texts = texts.concat();
        extents.cuts = cuts.concat();
        extents.cuts.extend(edges.flat_map(cut_out));
        extents.cuts.extend(extents.type_ids.iter().flat_map(|&it| cut_out(it..it + TYPE_ID)));
        extents.settle();
        extents.find_offset_tables(code);
        extents.cut_between_constants(code, &texts);
        extents.find_test_table(code);
        extents.settle();
        extents.twin_tables = extents.twin_tables(code);
        extents
    }

    fn settle(&mut self) {
        self.cuts.par_sort_unstable_by_key(|&(address, cut)| (address, std::cmp::Reverse(cut)));
        self.cuts.dedup_by_key(|cut| cut.0);
        self.ranks = Ranks::new(self.cuts.iter().map(|cut| cut.0));
    }

    fn follow_reference(&self, found: &mut Found, code: &Code, function: &Function, reference: &Reference) {
        if matches!(reference.usage, Usage::Pointer | Usage::Guess) && self.is_unnamed_data(reference.target) {
            let certain = reference.usage == Usage::Pointer && function.origin != Origin::Folded;
            let passed = !function.name.is_rust() && reference.stride.is_none();
            self.cut_at(found, reference.target, reference.length, certain, passed);
            found.texts.extend(self.rust_text(code, function, reference));
            found.cuts.extend((reference.is_compared && certain).then_some((reference.target, Cut::Firm)));
        }
    }

    pub(super) fn is_unnamed_data(&self, address: Address) -> bool {
        self.elf.section_at(address).is_some_and(|it| it.holds_data()) && self.elf.object_at(address).is_none()
    }

    /// `target` is unnamed data. `passed` says that C code takes the address without indexing it, as it does a string's.
    fn cut_at(&self, found: &mut Found, target: Address, length: Option<u64>, certain: bool, passed: bool) {
        let starts_c_string = || {
            let text = self.elf.bytes_at(target);
            let length = text.iter().take(4096).take_while(|&&byte| is_printable(byte)).count();
            length >= 2 - usize::from(passed)
                && text.get(length) == Some(&0)
                && self.elf.bytes_at(target - 1).first() == Some(&0)
        };
        if certain && self.location_file(target).is_some() {
            // An array of the user's own could hold such things too, so only what a literal pointer names is cut out.
            found.cuts.extend(cut_out(target..target + LOCATION));
        } else if length.is_some_and(|length| self.text(target, length).is_some())
            || starts_c_string()
            || self.is_vtable(&(target..target + 32))
        {
            found.cuts.push((target, Cut::Firm));
        } else if certain || self.location_file(target).is_some() {
            found.cuts.push((target, Cut::Plain));
        } else {
            found.cuts.push((target, Cut::Soft));
        }
    }

    fn unnamed_text(&self, address: Address, length: u64) -> Option<Range<Address>> {
        let text = self.text(address, length).filter(|_| self.is_unnamed_data(address))?;
        str::from_utf8(&text[..text.len().min(4096)]).is_ok().then(|| address..address + length)
    }

    /// The string or formatting template that `reference` points to.
    fn rust_text(&self, code: &Code, function: &Function, reference: &Reference) -> Option<Range<Address>> {
        let target = Some(reference.target).filter(|_| function.name.is_rust())?;
        let callee = || code.callee_name(self.elf, reference);
        let Some(length) = reference.length else {
            callee().filter(|it| function.origin == Origin::Literal && it.takes_template())?;
            let length = memchr::memchr(0, self.elf.bytes_at(target)).filter(|_| self.is_unnamed_data(target))?;
            return Some(target..target + length as u64 + 1);
        };
        // `fmt::Arguments` holds a bare string's length doubled, plus one.
        let halved =
            (length % 2 == 1 && callee().is_some_and(Name::formats)).then(|| self.unnamed_text(target, length / 2));
        halved
            .flatten()
            .filter(|text| !self.elf.bytes_at(text.end).first().is_some_and(u8::is_ascii_alphanumeric))
            .or_else(|| self.unnamed_text(target, length))
    }

    /// An entry that lands in the function itself shows a jump table. Tables of strings need the instructions to say so.
    fn find_offset_tables(&mut self, code: &Code) {
        let tables = code.par_indexes().flat_map_iter(|index| {
            let Scan { references, jumps_indirectly, .. } = code[index].scan;
            let is_candidate = move |it: &&Reference| it.usage == Usage::Pointer && (jumps_indirectly || it.offsets);
            references.iter().filter(is_candidate).map(move |reference| (index, reference))
        });
        let tables = tables.filter_map(|(function, reference)| self.offset_table(code, function, reference));
        for OffsetTable { start, entries, cuts } in tables.collect::<Vec<_>>() {
            self.offset_tables.insert(start, entries);
            self.cuts.extend(cuts);
        }
    }

    fn offset_table(&self, code: &Code, index: FunctionIndex, reference: &Reference) -> Option<OffsetTable> {
        let start =
            Some(reference.target).filter(|&it| it.0 % 4 == 0 && self.elf.role_at(it) == Some(Role::Constants))?;
        let (function, end) = (&code[index], self.chunk(self.chunk_at(start)).end);
        let words = self.elf.bytes_in(&(start..end)).as_chunks().0.iter();
        let mut targets = words.map(|word| start + i64::from(i32::from_le_bytes(*word)) as u64);
        let is_own = |target: &Address| {
            // A case that cannot happen points at the function's end.
            *target == function.symbol.end()
                || code.at(*target).is_some_and(|it| {
                    it == index || code.name(it).cold_parent().is_some() || function.name.cold_parent().is_some()
                })
        };
        let entries: Vec<_> = targets.clone().take_while(is_own).collect();
        if !entries.is_empty() {
            let edges = cut_out(start..start + entries.len() as u64 * 4);
            return Some(OffsetTable {
                start,
                entries,
                cuts: if self.is_unnamed_data(start) { edges.into() } else { Vec::new() },
            });
        }
        let elsewhere = |target: &Address| !(start..end).contains(target) && self.elf.section_at(*target).is_some();
        let entries: Vec<_> = targets.clone().take_while(|it| reference.offsets && elsewhere(it)).collect();
        let cuts = entries.iter().filter(|&&it| self.is_unnamed_data(it)).map(|&it| (it, Cut::Soft)).collect();
        let is_whole = entries.len() >= 2 && targets.nth(entries.len()).is_none_or(|next| next == start);
        is_whole.then_some(OffsetTable { start, entries, cuts })
    }

    fn find_test_table(&mut self, code: &Code) {
        let elf = self.elf;
        let handed_over = |reference: &&Reference| {
            reference.usage != Usage::Branch && code.callee_name(elf, reference).is_some_and(Name::runs_test_table)
        };
        self.test_table = code.named(|name| name.text.ends_with("::main")).find_map(|(main, function)| {
            let reference = function.scan.references.iter().find(handed_over)?;
            let slots = (0..reference.length?).map(|index| reference.target + index.wrapping_mul(8));
            let descriptors = slots.map(|slot| elf.local_pointer_at(slot)).collect::<Option<Vec<_>>>()?;
            Some(TestTable {
                main,
                range: reference.target..reference.target + descriptors.len() as u64 * 8,
                descriptors,
            })
        });
        if let Some(table) = &self.test_table {
            let edges = table.descriptors.iter().chain([&table.range.start, &table.range.end]);
            let unnamed: Vec<_> = edges.filter(|&&it| self.is_unnamed_data(it)).map(|&it| (it, Cut::Hard)).collect();
            self.cuts.extend(unnamed);
        }
    }
}
