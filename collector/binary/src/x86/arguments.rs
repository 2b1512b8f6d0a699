//! Which of its arguments a function reads.

use super::decoder;
use crate::elf::Elf;
use iced_x86::{FlowControl, InstructionInfoFactory, Mnemonic, OpAccess, Register};
use std::ops::Range;
use testimpact_schemas::probe::Address;

/// Whether a function can read its third argument: on some path `rdx` is used, or passed on by a jump, before it is set.
pub fn uses_third_argument(elf: &Elf, function: &Range<Address>) -> bool {
    let bytes = elf.bytes_in(function);
    let mut factory = InstructionInfoFactory::new();
    let (mut pending, mut seen) = (vec![function.start], std::collections::HashSet::new());
    while let Some(address) = pending.pop() {
        if !function.contains(&address) || !seen.insert(address) {
            continue;
        }
        let instruction = decoder(&bytes[(address - function.start) as usize..], address).decode();
        let uses = factory
            .info(&instruction)
            .used_registers()
            .iter()
            .filter(|it| it.register().full_register() == Register::RDX);
        let accesses: Vec<_> = uses.map(|it| it.access()).collect();
        if accesses.iter().any(|access| *access != OpAccess::Write) && instruction.mnemonic() != Mnemonic::Push {
            return true;
        }
        let (next, target) = (Address(instruction.next_ip()), Address(instruction.near_branch_target()));
        match instruction.flow_control() {
            _ if !accesses.is_empty() && instruction.mnemonic() != Mnemonic::Push => {}
            FlowControl::Next => pending.push(next),
            FlowControl::ConditionalBranch => pending.extend([next, target]),
            FlowControl::UnconditionalBranch if function.contains(&target) => pending.push(target),
            FlowControl::UnconditionalBranch | FlowControl::IndirectBranch => return true,
            _ => {}
        }
    }
    false
}
