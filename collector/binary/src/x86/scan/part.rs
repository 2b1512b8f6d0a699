//! Scans some of a function's instructions.

use super::scanner::Scanner;
use super::{Scan, Scratch, reaches_thread_local};
use crate::arena::Arena;
use crate::elf::Elf;
use crate::x86::decoder;
use iced_x86::{Mnemonic, Register};
use rustc_hash::FxHashMap;
use std::ops::Range;
use testimpact_schemas::Digest;
use testimpact_schemas::probe::Address;

/// A function of which parts are scanned. One can have a part for each of thousands of tests.
pub struct Parts<'a> {
    elf: &'a Elf<'a>,
    function: Range<Address>,
    pub instructions: Vec<Address>,
    uses_thread_locals: bool,
}

impl<'a> Parts<'a> {
    pub fn of(elf: &'a Elf<'a>, function: Range<Address>) -> Parts<'a> {
        let (mut instructions, mut uses_thread_locals) = (Vec::new(), false);
        for instruction in decoder(elf.bytes_in(&function), function.start) {
            instructions.push(Address(instruction.ip()));
            uses_thread_locals |= reaches_thread_local(elf, &instruction);
        }
        Parts { elf, function, instructions, uses_thread_locals }
    }

    pub fn scan_without<'k>(&self, is_left_out: impl Fn(Address) -> bool, arena: &'k Arena) -> Scan<'k> {
        self.scan(&Vec::from_iter(self.instructions.iter().copied().filter(|&it| !is_left_out(it))), arena)
    }

    /// Scans the sorted instructions that are `kept`, as if the others and their stack slots were not there.
    pub fn scan<'k>(&self, kept: &[Address], arena: &'k Arena) -> Scan<'k> {
        let Parts { elf, function, uses_thread_locals, .. } = self;
        let (bytes, mut scratch, mut stack_slots) = (elf.bytes_in(function), Scratch::default(), FxHashMap::default());
        let mut scanner = Scanner::new(elf, function.clone(), *uses_thread_locals, &mut scratch);
        for &ip in kept {
            let raw = &bytes[(ip - function.start) as usize..];
            let mut decoder = decoder(raw, ip);
            let instruction = decoder.decode();
            let inner_target = Some(Address(instruction.near_branch_target())).filter(|it| function.contains(it));
            let on_stack = matches!(instruction.memory_base(), Register::RBP | Register::RSP);
            let saves_register = matches!(instruction.mnemonic(), Mnemonic::Push | Mnemonic::Pop)
                && matches!(
                    instruction.op0_register(),
                    Register::RBX | Register::R12 | Register::R13 | Register::R14 | Register::R15
                );
            let offset = scanner.code.len();
            if saves_register || instruction.op0_register() == Register::RSP || instruction.mnemonic() == Mnemonic::Nop
            {
                continue;
            } else if let Some(target) = inner_target {
                scanner.code.extend((instruction.mnemonic() as u16).to_le_bytes());
                scanner.code.extend(kept.partition_point(|&ip| ip < target).to_le_bytes());
            } else if on_stack {
                let slot = (instruction.memory_base(), instruction.memory_displacement64());
                let count = stack_slots.len();
                let number = *stack_slots.entry(slot).or_insert(count);
                let operands = (0..instruction.op_count()).map(|operand| {
                    instruction.try_immediate(operand).unwrap_or(instruction.op_register(operand) as u64)
                });
                let index = [instruction.memory_index() as u64, u64::from(instruction.memory_index_scale())];
                let words = [instruction.code() as u64, number as u64].into_iter().chain(index).chain(operands);
                scanner.code.extend(words.flat_map(u64::to_le_bytes));
            } else {
                scanner.code.extend(&raw[..instruction.len().min(raw.len())]);
                scanner.step(&instruction, offset, || decoder.get_constant_offsets(&instruction));
            }
        }
        Scan { code: Digest::of(&scanner.code), ..scanner.scan }.with_references(arena.keep(scanner.references))
    }
}
