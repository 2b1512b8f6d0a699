//! Splits a function into a digest of its code without addresses, and a list of what those addresses were.

mod part;
mod scanner;
mod template;

pub use part::Parts;
pub use template::{Subject, Template};

use super::common::{self, Common};
use super::frame::Frame;
use super::moves::Move;
use super::probe::can_displace;
use crate::elf::Elf;
use crate::inlined::Inlined;
use iced_x86::{Instruction, Register};
use scanner::{Scanner, displacement_field};
use serde::{Deserialize, Serialize};
use testimpact_schemas::probe::Address;
use testimpact_schemas::{Digest, Hasher};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Usage {
    Branch,
    /// Reads or writes exactly this many bytes.
    Access(u16),
    /// Takes the address, so anything from there on may be read.
    Pointer,
    /// As `Pointer`, but it may be only a number that looks like an address.
    Guess,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reference {
    pub target: Address,
    /// The instruction.
    pub at: Address,
    pub usage: Usage,
    /// A constant set just afterwards, which for a slice is its length. It is left out of the code's digest.
    pub length: Option<u64>,
    /// The function, or its table slot, that is called next with no branch between.
    pub callee: Option<Address>,
    /// The code goes on to index or advance the address. This is the index's scale, or 1.
    pub stride: Option<u8>,
    /// The last constant that the code compared with before indexing.
    pub bound: Option<u32>,
    /// The code reads 32-bit offsets from there and adds them to the address.
    pub offsets: bool,
    /// The code goes on to compare what is there, as `assert_eq!` does with a number.
    pub is_compared: bool,
    /// Every call of the function comes to this instruction. See `course`.
    pub is_certain: bool,
}

impl Reference {
    pub fn is_sure_call(&self) -> bool {
        self.is_certain && self.callee == Some(self.target)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Style {
    #[default]
    Unknown,
    Unoptimised,
    Optimised,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Scan<'a> {
    pub code: Digest,
    /// A better digest, if the function turns out to be unoptimised. See `frame`.
    pub unshuffled: Option<Digest>,
    #[serde(skip)]
    pub references: &'a [Reference],
    pub style: Style,
    /// It has a tail call or an aligned loop. Unoptimised code can show the other signs.
    pub is_plainly_optimised: bool,
    /// One of its own branches lands within the bytes that a probe's jump would take.
    pub branches_under_jump: bool,
    /// The instructions at its start can move to a stub.
    pub can_displace: bool,
    pub jumps_indirectly: bool,
    pub loops: bool,
}

impl Scan<'_> {
    pub fn with_references<'a>(&self, references: &'a [Reference]) -> Scan<'a> {
        Scan {
            references,
            code: self.code,
            unshuffled: self.unshuffled,
            style: self.style,
            is_plainly_optimised: self.is_plainly_optimised,
            branches_under_jump: self.branches_under_jump,
            can_displace: self.can_displace,
            jumps_indirectly: self.jumps_indirectly,
            loops: self.loops,
        }
    }
}

/// Buffers that one scan after another uses.
#[derive(Default)]
pub struct Scratch {
    code: Vec<u8>,
    references: Vec<Reference>,
    /// One for each reference.
    sources: Vec<template::Source>,
    /// The scan depends on more of its addresses than that they are outside the function.
    is_pinned: bool,
}

impl Scratch {
    /// Those of the last scan.
    pub fn references(&self) -> &[Reference] {
        &self.references
    }
}

/// Scans a whole function. Its references are left in `scratch`.
pub fn scan(Subject { elf, function, inlined }: &Subject, scratch: &mut Scratch) -> Scan<'static> {
    let mut attempt = |uses_thread_locals| {
        scan_with::<true>(Scanner::new(elf, function.clone(), uses_thread_locals, scratch), *inlined)
    };
    // A thread-local's offset can be set before the instruction that shows it to be one.
    attempt(false).or_else(|| attempt(true)).unwrap_or_default()
}

/// `None` if the function uses thread-locals, and the scanner does not expect that. The shortcuts change no result.
fn scan_with<const SHORTCUTS: bool>(mut scanner: Scanner, inlined: Option<&Inlined>) -> Option<Scan<'static>> {
    let (elf, function, mut frame) = (scanner.elf, scanner.function.clone(), inlined.map(Frame::new));
    // An instruction at the function's very end is recognised by looking past it.
    let (bytes, ahead, mut offset) = (elf.bytes_in(&function), elf.bytes_at(function.start), 0);
    scanner.code.extend_from_slice(bytes);
    let (mut decoder, mut instruction) = (None, Instruction::default());
    loop {
        offset = match &mut frame {
            _ if !(SHORTCUTS && scanner.is_idle()) => offset,
            Some(frame) => frame.past_inert(ahead, offset..bytes.len(), function.start),
            None => common::past_inert(ahead, offset..bytes.len()),
        };
        let (address, Some(rest @ [_, ..])) = (function.start + offset as u64, bytes.get(offset..)) else { break };
        if let Some((common, length)) = Common::at(rest, address).filter(|_| SHORTCUTS)
            && scanner.common(common, address, offset..offset + length)
        {
            frame.iter_mut().for_each(|frame| frame.common(common, address, offset..offset + length));
            offset += length;
        } else if let Some(it) = Move::at(&ahead[offset..]).filter(|it| it.length <= rest.len() && scanner.is_plain(it))
        {
            scanner.plain_move(&it);
            frame.iter_mut().for_each(|frame| frame.plain_move(&it, address, offset));
            offset += it.length;
        } else {
            let decoder = decoder.get_or_insert_with(|| super::decoder(bytes, function.start));
            decoder.set_ip(address.0);
            _ = decoder.set_position(offset);
            decoder.decode_out(&mut instruction);
            if !scanner.uses_thread_locals && reaches_thread_local(elf, &instruction) {
                return None;
            }
            let fields = || decoder.get_constant_offsets(&instruction);
            scanner.step(&instruction, offset, fields);
            if let Some(frame) = &mut frame {
                frame.step(&instruction, offset, || displacement_field(offset, fields()));
            }
            offset = decoder.position();
        }
    }
    let code = Digest::of(&scanner.code);
    let unshuffled = frame.filter(|_| !scanner.scan.is_plainly_optimised).map(|frame| {
        let slots = frame.renumber(function.start, scanner.code);
        Hasher::default().bytes(&scanner.code).digest(slots).finish()
    });
    Some(Scan { code, unshuffled, can_displace: can_displace(bytes, function.start), ..scanner.scan })
}

/// Whether it goes through the thread pointer, other than for the stack's canary.
fn reaches_thread_local(elf: &Elf, instruction: &Instruction) -> bool {
    instruction.segment_prefix() == Register::FS
        && instruction.memory_displacement64() != 0x28
        && has_own_thread_locals(elf)
}

/// Whether code can reach thread-local data at fixed offsets from the thread pointer.
fn has_own_thread_locals(elf: &Elf) -> bool {
    elf.thread_local_size > 0 && !elf.is_library
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A program holds both the toolchain's optimised code and ours. Starting a little way into each function
    /// adds instructions that no compiler would write.
    #[test]
    fn the_shortcuts_change_no_result() {
        let source = "fn main() { for it in std::env::args() { println!(\"{}\", it.parse::<u8>().unwrap().pow(2)); } }";
        let program = crate::compiled(source, &[]);
        let (elf, inlined, mut references) = (Elf::parse(&program, None).unwrap(), Inlined::default(), 0);
        for (symbol, skipped) in
            elf.functions.iter().flat_map(|it| (0..it.size.min(3)).map(move |skipped| (it, skipped)))
        {
            for inlined in [None, Some(&inlined)] {
                let [mut quick, mut slow] = [(); 2].map(|()| Scratch::default());
                let scanner =
                    |scratch| Scanner::new(&elf, symbol.start + skipped..symbol.end() - skipped / 2, false, scratch);
                let scans =
                    [scan_with::<true>(scanner(&mut quick), inlined), scan_with::<false>(scanner(&mut slow), inlined)];
                assert_eq!(scans[0], scans[1], "{}", symbol.name.escape_ascii());
                assert!(scans[0].is_none() || quick.references == slow.references, "{}", symbol.name.escape_ascii());
                references += quick.references.len();
            }
        }
        assert!(references > 10_000);
    }
}
