//! What is known of a module's functions before they are decoded: where each lies, its name and its exception table.

use crate::arena::Arena;
use crate::elf::{Elf, Pointee, Role, Symbol};
use crate::memo::Memo;
use crate::names::Names;
use crate::ranks::Ranks;
use crate::unwind::{self, Handlers};
use crate::x86::{padding_length, plt_slot, unpadded_length};
use rayon::prelude::*;
use std::ops::Range;
use testimpact_schemas::probe::Address;

const SLOT: u64 = 8;

/// A function's place in the order of addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FunctionIndex(pub u32);

impl FunctionIndex {
    pub fn get(self) -> usize {
        self.0 as usize
    }
}

pub struct Outline<'a> {
    /// Each function's symbol, and its room: its size with the filler after it.
    pub pieces: Vec<(Symbol<'a>, u64)>,
    pub names: Names,
    pub handlers: Vec<Option<&'a Handlers<'a>>>,
    starts: Ranks,
    /// Where the GOT starts, and the function whose entry each of its slots holds. Rust makes most calls through it.
    slots: (Address, Vec<Option<FunctionIndex>>),
}

impl<'a> Outline<'a> {
    pub fn read(elf: &Elf<'a>, memo: &Memo, arena: &'a Arena) -> Outline<'a> {
        let named = || {
            let pieces = pieces(elf);
            let symbol = |index: usize| Some(pieces[index].0.name).filter(|it| !it.is_empty());
            (Names::read(pieces.len(), |index| symbol(index).unwrap_or(b"(code without a symbol)"), memo), pieces)
        };
        let ((names, pieces), all_handlers) = rayon::join(named, || unwind::handlers(elf, arena));
        let starts = Ranks::new(pieces.iter().map(|piece| piece.0.start));
        let mut outline =
            Outline { handlers: vec![None; pieces.len()], pieces, names, starts, slots: Default::default() };
        for (start, handlers) in all_handlers {
            if let Some(function) = outline.starting_at(start) {
                outline.handlers[function.get()] = Some(handlers);
            }
        }
        if let Some(got) = elf.sections.iter().find(|section| section.role == Role::Got) {
            let held = |number: usize| match elf.pointer_at(got.range.start + number as u64 * SLOT)? {
                Pointee::Local(target) => outline.starting_at(target),
                _ => None,
            };
            outline.slots = (got.range.start, (0..got.bytes.len() / SLOT as usize).into_par_iter().map(held).collect());
        }
        outline
    }

    pub fn start(&self, function: FunctionIndex) -> Address {
        self.starts.address(function.get())
    }

    pub fn starting_at(&self, address: Address) -> Option<FunctionIndex> {
        Some(FunctionIndex(self.starts.index_of(address)? as u32))
    }

    /// The function that holds `address`, or whose filler does, and how far into it that is.
    pub fn locate(&self, address: Address) -> Option<(FunctionIndex, u64)> {
        let (index, offset) = self.starts.floor_and_offset(address)?;
        (offset == 0 || offset < self.pieces[index].1).then_some((FunctionIndex(index as u32), offset))
    }

    /// The function whose entry the loader puts in the GOT at `slot`.
    pub fn in_slot(&self, slot: Address) -> Option<FunctionIndex> {
        let offset = Some(slot - self.slots.0).filter(|offset| offset % SLOT == 0)?;
        *self.slots.1.get((offset / SLOT) as usize)?
    }
}

/// What a PLT entry or GOT slot stands for. Any other address stands for itself.
pub fn through_tables<'a>(elf: &Elf<'a>, address: Address) -> Pointee<'a> {
    let slot = match elf.role_at(address) {
        Some(Role::Plt) => plt_slot(elf.bytes_at(address), address),
        Some(Role::Got) => Some(address),
        _ => None,
    };
    slot.and_then(|slot| elf.pointer_at(slot)).unwrap_or(Pointee::Local(address))
}

/// Divides the code sections among their symbols, and makes nameless functions of what is left.
fn pieces<'a>(elf: &Elf<'a>) -> Vec<(Symbol<'a>, u64)> {
    let mut pieces: Vec<(Symbol, u64)> = Vec::with_capacity(elf.functions.len());
    for section in elf.sections.iter().filter(|section| section.role == Role::Code) {
        let bytes = |range: Range<Address>| elf.bytes_in(&range);
        let first = elf.functions.partition_point(|symbol| symbol.start < section.range.start);
        let symbols = &elf.functions[first..elf.functions.partition_point(|symbol| symbol.start < section.range.end)];
        let nameless = |start| Symbol { name: b"", file: b"", start, size: 0 };
        let leading =
            symbols.first().is_none_or(|it| it.start > section.range.start).then(|| nameless(section.range.start));
        let mut queue = leading.into_iter().chain(symbols.iter().copied()).peekable();
        while let Some(mut symbol) = queue.next() {
            let limit = queue.peek().map_or(section.range.end, |next| next.start);
            if symbol.size == 0 {
                symbol.size = unpadded_length(bytes(symbol.start..limit)) as u64;
            }
            if symbol.end() >= limit {
                // A symbol that reaches past the next one's start keeps its size: it can run on into that code.
                pieces.push((symbol, limit - symbol.start));
                continue;
            }
            let gap = symbol.end() + padding_length(bytes(symbol.end()..limit)) as u64;
            if symbol.size > 0 {
                pieces.push((symbol, gap - symbol.start));
            }
            if gap < limit {
                let size = unpadded_length(bytes(gap..limit)) as u64;
                pieces.push((Symbol { size, ..nameless(gap) }, limit - gap));
            }
        }
    }
    pieces
}
