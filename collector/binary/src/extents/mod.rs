//! Where objects start and end. Most of Rust's constants, and C's literals, have no symbol to say so.
//!
//! The attractive answer, "up to the next address that something refers to", is wrong when that address points into
//! the object. So each such address is a cut with a strength, and an object runs on past the cuts that are too weak to
//! end it. When in doubt we take more: that costs a needless test, where taking less could skip a failing one.

mod constants;
mod cuts;
mod twins;

use crate::elf::{Elf, Role, THREAD_LOCALS};
use crate::functions::Function;
use crate::names::Name;
use crate::origins::Origin;
use crate::outline::FunctionIndex;
use crate::ranks::Ranks;
use crate::x86::scan::Reference;
use rustc_hash::FxHashMap;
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
    /// Nothing past the next cut can matter: its size is known, or it only shows a value when an assertion fails.
    pub ends_at_cut: bool,
}

impl Use {
    /// A pointer of which nothing more is known.
    pub fn plain(origin: Origin) -> Use {
        Use { origin, length: None, stride: None, bound: None, formats: false, ends_at_cut: false }
    }

    pub fn by(function: &Function, reference: &Reference, callee: Option<&Name>) -> Use {
        let formats = callee.is_some_and(Name::formats);
        Use {
            origin: function.origin,
            length: reference.length,
            stride: reference.stride,
            bound: reference.bound,
            formats,
            ends_at_cut: reference.is_compared
                || callee.is_some_and(Name::only_panics)
                || (function.origin == Origin::Literal
                    && callee.is_some_and(|it| function.name.passes_own_flag_to(it))),
        }
    }

    /// A pointer in data. If it is half of a slice, the length comes next.
    pub fn stored(elf: &Elf, slot: Address) -> Use {
        let is_number = elf.role_at(slot) != Some(Role::Got) && elf.pointer_index(slot + 8).is_none();
        let length = is_number.then(|| elf.word(slot + 8)).flatten().filter(|&length| length > 0);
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
    /// For each of the module's pointers.
    location_files: Vec<Option<Address>>,
    /// Jump tables and other tables of 32-bit offsets from their own start, with where each entry points.
    pub offset_tables: FxHashMap<Address, Vec<Address>>,
    pub test_table: Option<TestTable>,
    /// Sorted.
    pub type_ids: Vec<Address>,
    /// The instructions that take a table which ends at the next cut. Sorted.
    pub twin_tables: Vec<Address>,
}

impl<'a> Extents<'a> {
    /// The `length` bytes at `address`, if they read as text.
    pub fn text(&self, address: Address, length: u64) -> Option<&'a [u8]> {
        let bytes = self.elf.bytes_at(address).get(..length as usize).filter(|bytes| !bytes.is_empty())?;
        // Without an early exit, each block compiles to vector instructions.
        let is_text = |block: &[u8]| block.iter().fold(true, |all, &byte| all & is_printable(byte));
        bytes[..bytes.len().min(4096)].chunks(64).all(is_text).then_some(bytes)
    }

    /// If `slot` starts a slice that names a Rust source file, the address just past that name.
    pub fn source_file_at(&self, slot: Address) -> Option<Address> {
        let (name, length) = (self.elf.local_pointer_at(slot)?, self.elf.word(slot + 8)?);
        let is_named_so = self.elf.bytes_at(name).get(..length as usize)?.ends_with(b".rs");
        (is_named_so && self.text(name, length).is_some()).then(|| name + length)
    }

    /// If `address` has the shape of a `Location`, the address just past its file's name.
    pub fn location_file(&self, address: Address) -> Option<Address> {
        self.location_files[self.elf.pointer_index(address)?]
    }

    fn read_location_file(&self, address: Address) -> Option<Address> {
        let end = self.source_file_at(address)?;
        let position = self.elf.word(address + 16).filter(|_| self.elf.pointer_at(address + 16).is_none())?;
        (position as u32 > 0 && position >> 32 > 0).then_some(end)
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

    /// Where `length` bytes from `target` end, unless another object is sure to start before that.
    pub fn firm_end(&self, target: Address, length: u64) -> Address {
        self.next_cut(self.chunk_at(target), Cut::Firm, Address(target.0.saturating_add(length)))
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
        let own = self.elf.bytes_in(&(target..chunk.end));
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
                let bytes = self.elf.bytes_at(target);
                within(memchr::memchr(0, bytes).map_or(bytes.len(), |nul| nul + 1) as u64, Cut::Firm)
                    .max(if letters() < 5 { past_fields() } else { target })
            }
            _ if usage.ends_at_cut => chunk.end,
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
