//! Where objects start and end. Most of Rust's constants, and C's literals, have no symbol to say so.
//!
//! The attractive answer, "up to the next address that something refers to", is wrong when that address points into
//! the object. So each such address is a cut with a strength, and an object runs on past the cuts that are too weak to
//! end it. When in doubt we take more: that costs a needless test, where taking less could skip a failing one.

use crate::elf::{Elf, Pointee, Role, THREAD_LOCALS};
use crate::functions::{Code, Function, FunctionIndex, Origin};
use crate::names::Name;
use crate::ranks::Ranks;
use crate::type_ids::{self, TYPE_ID};
use crate::x86::scan::{Reference, Usage};
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::Range;
use testimpact_schemas::probe::Address;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cut {
    /// May be inside an object, and so ends none.
    Soft,
    /// The start of an object, unless the compiler folded a field's offset into a constant's address.
    Plain,
    /// The start of an object by its shape or use, or the end of a text. Only a known length runs past it.
    Firm,
    /// The edge of a section, a symbol, or something whose size is known.
    Hard,
}

/// Up to this size, an object is digested as one piece, however it is cut. Beyond, that would take quadratic time.
const NEAR: u64 = 4096;
/// The size of `core::panic::Location`.
pub const LOCATION: u64 = 24;
/// How far optimised code is taken to point before a table that it indexes, as in `table[c - 'a']`. Also how far a
/// constant is taken to go on past the first of its fields that something points to.
const BIAS: u64 = 1024;

/// The same for a pointer that is plainly not at its table, as in `table[year - 1900]`.
pub const FAR_BIAS: u64 = 1 << 24;

/// How a pointer is used, as far as we can tell.
#[derive(Clone, Copy)]
pub struct Use {
    pub origin: Origin,
    pub length: Option<u64>,
    pub stride: Option<u8>,
    pub bound: Option<u32>,
    /// It goes to a function that takes `fmt::Arguments`.
    pub formats: bool,
    /// It only serves to show a value when an assertion fails.
    pub is_for_message: bool,
}

impl Use {
    /// A pointer of which nothing more is known.
    pub fn plain(origin: Origin) -> Use {
        Use { origin, length: None, stride: None, bound: None, formats: false, is_for_message: false }
    }

    pub fn by(function: &Function, reference: &Reference, callee: Option<&Name>) -> Use {
        let formats = callee.is_some_and(Name::formats);
        Use {
            origin: function.origin,
            length: reference.length,
            stride: reference.stride,
            bound: reference.bound,
            formats,
            is_for_message: reference.is_compared || callee.is_some_and(Name::only_panics),
        }
    }

    /// A pointer in data. If it is half of a slice, the length comes next.
    pub fn stored(elf: &Elf, slot: Address) -> Use {
        let is_number = elf.role_at(slot) != Some(Role::Got) && elf.pointer_at(slot + 8).is_none();
        let length = elf.word(slot + 8).filter(|&length| is_number && length > 0);
        Use { length, ..Use::plain(Origin::Literal) }
    }
}

/// libtest's table of tests, which `main` hands to the harness.
pub struct TestTable {
    pub main: FunctionIndex,
    pub range: Range<Address>,
    pub descriptors: Vec<Address>,
}

pub struct Extents<'a> {
    elf: &'a Elf<'a>,
    /// Sorted. Chunk `n` runs from cut `n` to cut `n + 1`.
    pub cuts: Vec<(Address, Cut)>,
    ranks: Ranks,
    /// Jump tables and other tables of 32-bit offsets from their own start, with where each entry points.
    pub offset_tables: FxHashMap<Address, Vec<Address>>,
    pub test_table: Option<TestTable>,
    /// Sorted.
    pub type_ids: Vec<Address>,
}

impl<'a> Extents<'a> {
    pub fn find(elf: &'a Elf<'a>, code: &Code) -> Extents<'a> {
        let mut extents = Extents {
            elf,
            cuts: Vec::new(),
            ranks: Ranks::default(),
            offset_tables: FxHashMap::default(),
            test_table: None,
            type_ids: type_ids::find(elf, code),
        };
        // Texts whose length we were told.
        let mut texts = Vec::new();
        for section in &elf.sections {
            extents.cut_out(section.range.clone());
        }
        for object in &elf.objects {
            extents.cut_out(object.start..object.end());
        }
        for (_, function) in code.iter() {
            let registration = function.registration.iter().flat_map(|scan| &scan.references);
            for reference in function.scan.references.iter().chain(registration) {
                let certain = reference.usage == Usage::Pointer && function.origin != Origin::Folded;
                if matches!(reference.usage, Usage::Pointer | Usage::Guess) {
                    extents.cut_at(
                        reference.target,
                        reference.length,
                        certain,
                        !function.name.is_rust() && reference.stride.is_none(),
                    );
                    texts.extend(extents.rust_text(code, function, reference));
                    let is_operand = reference.is_compared && certain && extents.is_unnamed_data(reference.target);
                    extents.cuts.extend(is_operand.then_some((reference.target, Cut::Firm)));
                }
            }
        }
        for &(slot, pointee) in &elf.pointers {
            if let Pointee::Local(target) | Pointee::Guessed(target) = pointee {
                let length = Use::stored(elf, slot).length;
                extents.cut_at(target, length, matches!(pointee, Pointee::Local(_)), false);
                texts.extend(length.and_then(|length| extents.unnamed_text(target, length)));
            }
        }
        extents.cuts.extend(extents.type_ids.iter().flat_map(|&it| [(it, Cut::Hard), (it + TYPE_ID, Cut::Hard)]));
        extents.settle();
        extents.find_offset_tables(code);
        extents.find_pools(code, &texts);
        extents.end_texts(code, &texts);
        extents.find_test_table(code);
        extents.settle();
        extents
    }

    fn settle(&mut self) {
        self.cuts.sort_unstable_by_key(|&(address, cut)| (address, std::cmp::Reverse(cut)));
        self.cuts.dedup_by_key(|cut| cut.0);
        self.ranks = Ranks::new(self.cuts.iter().map(|cut| cut.0));
    }

    fn cut_out(&mut self, range: Range<Address>) {
        self.cuts.extend([(range.start, Cut::Hard), (range.end, Cut::Hard)]);
    }

    fn is_unnamed_data(&self, address: Address) -> bool {
        self.elf.section_at(address).is_some_and(|it| it.holds_data()) && self.elf.object_at(address).is_none()
    }

    /// `passed` says that C code takes the address without indexing it, as it does a string's.
    fn cut_at(&mut self, target: Address, length: Option<u64>, certain: bool, passed: bool) {
        if !self.is_unnamed_data(target) {
            return;
        }
        let starts_c_string = || {
            let text = self.elf.bytes_at(target);
            let length = text.iter().take(4096).take_while(|&&byte| is_printable(byte)).count();
            length >= 2 - usize::from(passed)
                && text.get(length) == Some(&0)
                && self.elf.bytes_at(target - 1).first() == Some(&0)
        };
        if certain && self.location_file(target).is_some() {
            // An array of the user's own could hold such things too, so only what a literal pointer names is cut out.
            self.cut_out(target..target + LOCATION);
        } else if length.is_some_and(|length| self.text(target, length).is_some())
            || starts_c_string()
            || self.is_vtable(&(target..target + 32))
        {
            self.cuts.push((target, Cut::Firm));
        } else if certain || self.location_file(target).is_some() {
            self.cuts.push((target, Cut::Plain));
        } else {
            self.cuts.push((target, Cut::Soft));
        }
    }

    /// The `length` bytes at `address`, if they read as text.
    pub fn text(&self, address: Address, length: u64) -> Option<&'a [u8]> {
        let bytes = self.elf.bytes_at(address).get(..length as usize).filter(|bytes| !bytes.is_empty())?;
        // Without an early exit, each block compiles to vector instructions.
        let is_text = |block: &[u8]| block.iter().fold(true, |all, &byte| all & is_printable(byte));
        bytes[..bytes.len().min(4096)].chunks(64).all(is_text).then_some(bytes)
    }

    fn unnamed_text(&self, address: Address, length: u64) -> Option<Range<Address>> {
        let text = self.text(address, length).filter(|_| self.is_unnamed_data(address))?;
        str::from_utf8(&text[..text.len().min(4096)]).is_ok().then(|| address..address + length)
    }

    /// The string or formatting template that `reference` points to.
    fn rust_text(&self, code: &Code, function: &Function, reference: &Reference) -> Option<Range<Address>> {
        let target = Some(reference.target).filter(|_| function.name.is_rust())?;
        let callee = || Some(&code[code.callee(self.elf, reference.callee?)?].name);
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

    /// Constants that are only ever loaded make no cuts, and so would count as part of what lies before them. But what
    /// is used just past the end of a text is something else.
    fn end_texts(&mut self, code: &Code, texts: &[Range<Address>]) {
        let references = code.functions.iter().flat_map(|function| &function.scan.references);
        let loaded = references.filter(|it| matches!(it.usage, Usage::Access(_))).map(|it| it.target);
        let weak = self.cuts.iter().filter(|cut| cut.1 < Cut::Firm).map(|cut| cut.0);
        let mut used: Vec<_> = loaded.filter(|&it| self.elf.role_at(it) == Some(Role::Constants)).chain(weak).collect();
        used.sort_unstable();
        // Few numbers read as five letters, so these are strings whose length we did not see.
        for &[(start, cut), (end, _)] in self.cuts.clone().array_windows() {
            let mut bytes =
                self.elf.bytes_at(start).iter().take((end - start).min(64) as usize).filter(|&&byte| byte != 0);
            let starts_with_text = || self.text(start, 5).is_some() && end - start >= 5;
            if cut == Cut::Plain && starts_with_text() && bytes.all(|byte| matches!(byte, b' '..=b'~' | b'\n')) {
                self.cuts.push((start, Cut::Firm));
            }
        }
        for text in texts {
            self.cuts.push((text.start, Cut::Firm));
            let Some(&next) = used.get(used.partition_point(|&it| it < text.end)) else { continue };
            let filler = self.elf.bytes_at(text.end).get(..(next - text.end) as usize).filter(|it| it.len() < 64);
            if filler.is_some_and(|filler| filler.iter().all(|&byte| byte == 0)) && self.is_unnamed_data(next) {
                self.cuts.push((next, Cut::Firm));
            }
        }
    }

    /// If `slot` starts a slice that names a Rust source file, the address just past that name.
    pub fn source_file_at(&self, slot: Address) -> Option<Address> {
        let (name, length) = (self.elf.local_pointer_at(slot)?, self.elf.word(slot + 8)?);
        let is_named_so = self.elf.bytes_at(name).get(..length as usize)?.ends_with(b".rs");
        (is_named_so && self.text(name, length).is_some()).then(|| name + length)
    }

    /// If `address` has the shape of a `Location`, the address just past its file's name.
    pub fn location_file(&self, address: Address) -> Option<Address> {
        let end = self.source_file_at(address)?;
        let position = self.elf.word(address + 16).filter(|_| self.elf.pointer_at(address + 16).is_none())?;
        (position as u32 > 0 && position >> 32 > 0).then_some(end)
    }

    /// An entry that lands in the function itself shows a jump table. Tables of strings need the instructions to say so.
    fn find_offset_tables(&mut self, code: &Code) {
        let mut cuts = Vec::new();
        for (index, function) in code.iter() {
            for reference in function.scan.references.iter().filter(|it| it.usage == Usage::Pointer) {
                let table = reference.target;
                let candidate = (function.scan.jumps_indirectly || reference.offsets) && table.0 % 4 == 0;
                if !candidate || self.elf.role_at(table) != Some(Role::Constants) {
                    continue;
                }
                let end = self.chunk(self.chunk_at(table)).end;
                let bytes = self.elf.bytes_at(table);
                let words = bytes[..bytes.len().min((end - table) as usize)].as_chunks().0.iter();
                let targets = words.map(|word| table + i64::from(i32::from_le_bytes(*word)) as u64);
                let is_own = |target: &Address| {
                    // A case that cannot happen points at the function's end.
                    *target == function.symbol.end()
                        || code.at(*target).is_some_and(|it| {
                            it == index
                                || code[it].name.cold_parent().is_some()
                                || function.name.cold_parent().is_some()
                        })
                };
                let mut entries: Vec<_> = targets.clone().take_while(is_own).collect();
                if entries.is_empty() && reference.offsets {
                    let elsewhere =
                        |target: &Address| !(table..end).contains(target) && self.elf.section_at(*target).is_some();
                    entries = targets.clone().take_while(elsewhere).collect();
                    if entries.len() < 2 || targets.skip(entries.len()).take(1).any(|next| next != table) {
                        continue;
                    }
                    cuts.extend(entries.iter().filter(|&&it| self.is_unnamed_data(it)).map(|&it| (it, Cut::Soft)));
                } else if !entries.is_empty() && self.is_unnamed_data(table) {
                    cuts.extend([(table, Cut::Hard), (table + entries.len() as u64 * 4, Cut::Hard)]);
                }
                if !entries.is_empty() {
                    self.offset_tables.insert(table, entries);
                }
            }
        }
        self.cuts.extend(cuts);
    }

    /// Linkers merge constants of 4, 8, 16 and 32 bytes into pools. Between two that are known to have that size, with
    /// every slot in use, each slot is an object of its own. Past the outermost, other data may follow.
    fn find_pools(&mut self, code: &Code, texts: &[Range<Address>]) {
        let references =
            || code.iter().flat_map(|(_, it)| it.scan.references.iter().map(|reference| (it.origin, reference)));
        let mut used: FxHashSet<Address> =
            references().filter(|it| it.1.usage != Usage::Branch).map(|it| it.1.target).collect();
        used.extend(
            self.elf
                .pointers
                .iter()
                .filter_map(|it| if let Pointee::Local(target) = it.1 { Some(target) } else { None }),
        );
        let seeds = references().filter_map(|(origin, reference)| match reference.usage {
            Usage::Access(size @ (4 | 8 | 16)) if origin == Origin::Precompiled => {
                Some((u64::from(size), reference.target))
            }
            _ => None,
        });
        let texts = texts.iter().map(|it| (it.end - it.start, it.start)).filter(|it| matches!(it.0, 4 | 8 | 16 | 32));
        let seeds = seeds.chain(texts).chain(self.type_ids.iter().map(|&it| (TYPE_ID, it)));
        let is_constant =
            |slot: Address| self.elf.role_at(slot) == Some(Role::Constants) && self.elf.object_at(slot).is_none();
        let mut seeds: Vec<_> = seeds.filter(|&(size, slot)| slot.0 % size == 0 && is_constant(slot)).collect();
        seeds.sort_unstable();
        seeds.dedup();
        let loads = references()
            .filter_map(|(_, it)| if let Usage::Access(size) = it.usage { Some((it.target, size)) } else { None });
        let loaded: FxHashSet<_> = loads
            .filter(|it| is_constant(it.0))
            .flat_map(|(at, size)| [(at, true), (at + size.into(), false)])
            .collect();
        let mut last = (0, Address(0));
        for (size, seed) in seeds {
            let is_slot =
                |slot: &Address| used.contains(slot) && is_constant(*slot) && self.elf.pointer_at(*slot).is_none();
            let earlier = (0..).map(|count| seed - count * size).take_while(|it| (size, *it) >= last && is_slot(it));
            let earlier: Vec<_> = earlier.collect();
            let is_between = earlier.last().is_some_and(|&it| (size, it) == last);
            // Before the first, the pool may have ended. A larger constant there would be loaded piece by piece.
            let is_piece = |slot: Address| loaded.contains(&(slot, true)) && loaded.contains(&(slot, false));
            let slots = earlier.iter().filter(|&&slot| is_between || (earlier.len() > 1 && !is_piece(slot)));
            self.cuts.extend(slots.map(|&slot| (slot, if is_between { Cut::Hard } else { Cut::Firm })));
            last = (size, seed);
        }
    }

    fn find_test_table(&mut self, code: &Code) {
        let elf = self.elf;
        let handed_over = |reference: &&Reference| {
            let callee = reference.callee.and_then(|callee| code.callee(elf, callee));
            reference.usage != Usage::Branch && callee.is_some_and(|callee| code[callee].name.runs_test_table())
        };
        self.test_table = code.iter().filter(|it| it.1.name.text.ends_with("::main")).find_map(|(main, function)| {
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

    /// The chunk that holds `address`, which lies in a section.
    pub fn chunk_at(&self, address: Address) -> usize {
        self.ranks.floor(address).expect("each section starts with a cut")
    }

    pub fn chunk(&self, index: usize) -> Range<Address> {
        self.cuts[index].0..self.cuts[index + 1].0
    }

    /// Where the object that starts chunk `index` ends, if that is near: at the next cut which is not soft.
    pub fn near_end(&self, index: usize) -> Option<Address> {
        let limit = self.cuts[index].0 + NEAR;
        Some(self.next_cut(index, Cut::Plain, limit)).filter(|&end| end < limit)
    }

    /// The first cut after chunk `index` that is at least as strong as `strength`, or `limit` if that comes first.
    fn next_cut(&self, index: usize, strength: Cut, limit: Address) -> Address {
        let cut = self.cuts[index + 1..].iter().find(|cut| cut.1 >= strength || cut.0 >= limit);
        cut.map_or(limit, |cut| cut.0.min(limit))
    }

    /// Whether code indexes from an address where no table starts: outside the data, or deep in something else.
    /// GCC folds any constant into a table's address.
    pub fn is_far_off(&self, reference: &Reference) -> bool {
        let target = reference.target;
        let is_off = || match (self.elf.role_at(target), self.elf.object_at(target)) {
            (_, Some(object)) => target - self.elf.objects[object].start >= 256,
            (Some(Role::Constants | Role::Variables), None) => {
                reference.stride > Some(1) && self.elf.local_pointer_at(target).is_none()
            }
            _ => reference.stride > Some(1),
        };
        reference.stride.is_some() && target < THREAD_LOCALS && is_off()
    }

    /// Whether a chunk is all of a Rust vtable: a destructor or none, a size, an alignment, and methods.
    fn is_vtable(&self, chunk: &Range<Address>) -> bool {
        let is_code = |slot| self.elf.local_pointer_at(slot).is_some_and(|it| self.elf.role_at(it) == Some(Role::Code));
        let number = |slot| self.elf.word(slot).filter(|_| self.elf.pointer_at(slot).is_none());
        let (start, layout) = (chunk.start, number(chunk.start + 8).zip(number(chunk.start + 16)));
        chunk.end - start >= 32
            && layout.is_some_and(|(size, alignment)| alignment.is_power_of_two() && size % alignment == 0)
            && (is_code(start) || number(start) == Some(0))
            && (start.0 + 24..chunk.end.0).step_by(8).map(Address).all(is_code)
    }

    /// The least that a pointer to `target`, which lies in a data section, can be used to read.
    /// Whatever follows behind soft cuts belongs to it too.
    pub fn reach(&self, target: Address, usage: Use) -> Range<Address> {
        let index = self.chunk_at(target);
        let chunk = self.chunk(index);
        let section = self.elf.section_at(target).map_or(chunk.clone(), |section| section.range.clone());
        let object = self.elf.object_at(target).map(|index| &self.elf.objects[index]);
        // A C++ object points a little way into its class's vtable, which is no table of the user's.
        if object.is_some_and(|it| it.name.starts_with(b"_ZT")) && usage.stride.is_none_or(|stride| stride == 1) {
            return chunk;
        }
        if usage.origin == Origin::Folded && usage.stride.is_some() && target < THREAD_LOCALS {
            return (chunk.start - 1).clamp(section.start, chunk.start)..(target + BIAS).clamp(chunk.end, section.end);
        }
        if let Some(object) = object {
            // C passes `table - 1` around to count from one.
            let before_next = usage.origin != Origin::Precompiled && target > object.start && chunk.end - target <= 16;
            return chunk.start..if before_next { (chunk.end + 16).min(section.end) } else { chunk.end };
        }
        let within = |bytes: u64, strength| self.next_cut(index, strength, Address(target.0.saturating_add(bytes)));
        let bytes = self.elf.bytes_at(target);
        let own = &bytes[..bytes.len().min((chunk.end - target) as usize)];
        let filled = own.iter().rposition(|&byte| byte != 0).map_or(0, |last| last as u64 + 1);
        let past_fields = || within(chunk.end - target + BIAS, Cut::Firm);
        let letters = || own.iter().filter(|byte| matches!(byte, b' '..=b'~')).count() as u64;
        let end = match (usage.length, usage.bound.map(u64::from)) {
            // `fmt::Arguments` holds a bare string's length doubled, plus one.
            (Some(tagged), _) if usage.formats && tagged == filled * 2 + 1 => chunk.end,
            (Some(length), _) if self.text(target, length).is_some() => target + length,
            // A byte string. No table of wider elements is nearly all letters.
            (Some(length @ 16..), _) if length == filled && letters() * 8 >= length * 7 => chunk.end,
            _ if usage.origin == Origin::Precompiled || self.is_vtable(&chunk) => chunk.end,
            (Some(count), _) | (None, Some(count)) if count > 0 => {
                // A slice or an indexed array. Its elements' size is a guess unless the index was scaled.

                let stride = usage.stride.filter(|&stride| stride > 1 && usage.length.is_none());
                let element = stride.map_or(filled.div_ceil(count).next_power_of_two().max(8), u64::from);
                within(count, Cut::Hard).max(within(count.saturating_mul(element), Cut::Firm)).max(past_fields())
            }
            // A field's name, for a derived `Debug`.
            _ if usage.formats && own.len() >= 3 && letters() == own.len() as u64 => chunk.end,
            // A linker can fold one C string into the end of another.
            _ if own.iter().filter(|&&byte| is_printable(byte)).count() * 2 >= own.len() => {
                within(memchr::memchr(0, bytes).map_or(bytes.len(), |nul| nul + 1) as u64, Cut::Firm)
                    .max(if letters() < 5 { past_fields() } else { target })
            }
            _ if usage.is_for_message => chunk.end,
            _ => past_fields(),
        };
        // Filler before a named object is what `table - 1` points at.
        let is_filler = own.len() < 32 && own.iter().all(|&byte| byte == 0) && self.elf.object_at(chunk.end).is_some();
        chunk.start..end.max(chunk.end + u64::from(is_filler && usage.origin == Origin::Folded)).min(section.end)
    }
}

fn is_printable(byte: u8) -> bool {
    (byte >= 0x20 && byte != 0x7f && byte < 0xf5) || matches!(byte, b'\t' | b'\n' | b'\r' | 0x1b)
}
