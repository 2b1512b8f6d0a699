//! Scans some of a function's instructions.

use super::scanner::Scanner;
use super::{Scan, Scratch, reaches_thread_local};
use crate::arena::Arena;
use crate::elf::Elf;
use crate::x86::decoder;
use iced_x86::{Mnemonic, Register};
use std::ops::Range;
use testimpact_schemas::Digest;
use testimpact_schemas::probe::Address;

/// Scans the instructions that `keep` accepts, as if the others and their stack slots were not there.
pub fn scan_part<'a>(
    elf: &Elf,
    function: Range<Address>,
    arena: &'a Arena,
    keep: impl Fn(Address) -> bool,
) -> Scan<'a> {
    let (bytes, mut scratch) = (elf.bytes_in(&function), Scratch::default());
    let (mut kept, mut uses_thread_locals) = (Vec::new(), false);
    for instruction in decoder(bytes, function.start) {
        kept.extend(Some(instruction.ip()).filter(|&ip| keep(Address(ip))));
        uses_thread_locals |= reaches_thread_local(elf, &instruction);
    }
    let mut scanner = Scanner::new(elf, function.clone(), uses_thread_locals, &mut scratch);
    let mut stack_slots = Vec::new();
    for &ip in &kept {
        let raw = &bytes[(Address(ip) - function.start) as usize..];
        let mut decoder = decoder(raw, Address(ip));
        let instruction = decoder.decode();
        let inner_target = Some(Address(instruction.near_branch_target())).filter(|it| function.contains(it));
        let on_stack = matches!(instruction.memory_base(), Register::RBP | Register::RSP);
        let saves_register = matches!(instruction.mnemonic(), Mnemonic::Push | Mnemonic::Pop)
            && matches!(
                instruction.op0_register(),
                Register::RBX | Register::R12 | Register::R13 | Register::R14 | Register::R15
            );
        let offset = scanner.code.len();
        if saves_register || instruction.op0_register() == Register::RSP || instruction.mnemonic() == Mnemonic::Nop {
            continue;
        } else if let Some(target) = inner_target {
            scanner.code.extend((instruction.mnemonic() as u16).to_le_bytes());
            scanner.code.extend(kept.partition_point(|&ip| ip < target.0).to_le_bytes());
        } else if on_stack {
            let slot = (instruction.memory_base(), instruction.memory_displacement64());
            let number = stack_slots.iter().position(|it| *it == slot).unwrap_or_else(|| {
                stack_slots.push(slot);
                stack_slots.len() - 1
            });
            let operands = (0..instruction.op_count())
                .map(|operand| instruction.try_immediate(operand).unwrap_or(instruction.op_register(operand) as u64));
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
