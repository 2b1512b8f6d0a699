//! Recognises the commonest instructions, several times faster than a full decoder. Any other gives `None`.

use iced_x86::FlowControl;
use std::ops::Range;
use testimpact_schemas::probe::Address;

/// One that changes the flow of control, or names an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Common {
    /// A jump or a call.
    Branch(FlowControl, Address),
    CallThrough(Address),
    CallRegister(u8),
    Return,
    /// Sets a register to an address, or to the word there.
    Take {
        register: u8,
        target: Address,
        loads: bool,
    },
}

impl Common {
    /// With its length.
    #[inline]
    pub fn at(code: &[u8], address: Address) -> Option<(Common, usize)> {
        use FlowControl::{Call, ConditionalBranch, UnconditionalBranch};
        let near = |distance: u8| address + 2 + distance as i8 as u64;
        let far = |length: u64, distance| address + length + i32::from_le_bytes(distance) as u64;
        Some(match *code {
            [0xeb, distance, ..] => (Common::Branch(UnconditionalBranch, near(distance)), 2),
            [0x70..=0x7f, distance, ..] => (Common::Branch(ConditionalBranch, near(distance)), 2),
            [0xe9, a, b, c, d, ..] => (Common::Branch(UnconditionalBranch, far(5, [a, b, c, d])), 5),
            [0x0f, 0x80..=0x8f, a, b, c, d, ..] => (Common::Branch(ConditionalBranch, far(6, [a, b, c, d])), 6),
            [0xe8, a, b, c, d, ..] => (Common::Branch(Call, far(5, [a, b, c, d])), 5),
            [0xff, 0x15, a, b, c, d, ..] => (Common::CallThrough(far(6, [a, b, c, d])), 6),
            [0xff, operand @ 0xd0..=0xd7, ..] => (Common::CallRegister(operand & 7), 2),
            [0xc3, ..] => (Common::Return, 1),
            [prefix @ (0x48 | 0x4c), opcode @ (0x8b | 0x8d), operands, a, b, c, d, ..] if is_relative(operands) => {
                let register = operands >> 3 | (prefix & 4) << 1;
                (Common::Take { register, target: far(7, [a, b, c, d]), loads: opcode == 0x8b }, 7)
            }
            _ => return None,
        })
    }
}

/// Whether a ModRM byte names memory relative to the instruction.
const fn is_relative(operands: u8) -> bool {
    operands & 0xc7 == 5
}

/// One that runs on into the next, names nothing relative to itself, and says nothing of a function: it is no `nop`,
/// `push r14` or comparison with a constant.
#[derive(Clone, Copy, Debug)]
pub struct Inert {
    pub length: usize,
    /// It may name the stack pointer as its memory's base, or as what it changes.
    pub may_use_stack: bool,
}

#[derive(Clone, Copy)]
#[repr(align(4))]
struct Shape {
    /// A bit for each value of ModRM's middle field with which it is inert.
    variants: u8,
    /// All ones if it has a ModRM byte.
    has_operands: u8,
    /// The opcode's and the immediate's bytes, without and with `REX.W`.
    lengths: [u8; 2],
}

const ESCAPE: u8 = 0x0f;

/// `opcode` is 0x100 higher after the escape byte.
const fn shape(opcode: usize) -> Shape {
    const ALL: u8 = 0xff;
    const BUT_COMPARE: u8 = 0x7f;
    let (variants, has_operands, immediate, wide_immediate) = match opcode {
        0x00..=0x3b if opcode & 7 < 4 => (ALL, true, 0, 0),
        0x00..=0x34 if opcode & 7 == 4 => (ALL, false, 1, 1),
        0x00..=0x35 if opcode & 7 == 5 => (ALL, false, 4, 4),
        0x50..=0x55 | 0x57..=0x5f => (ALL, false, 0, 0),
        0x63 | 0x84 | 0x85 | 0x88..=0x8b | 0x8d => (ALL, true, 0, 0),
        0x80 | 0x83 => (BUT_COMPARE, true, 1, 1),
        0x81 => (BUT_COMPARE, true, 4, 4),
        0xa8 | 0xb0..=0xb7 => (ALL, false, 1, 1),
        0xb8..=0xbf => (ALL, false, 4, 8),
        0xc1 => (ALL, true, 1, 1),
        0xc6 | 0xf6 => (1, true, 1, 1),
        0xc7 | 0xf7 => (1, true, 4, 4),
        0x110 | 0x111 | 0x128 | 0x129 | 0x140..=0x14f | 0x157 | 0x190..=0x19f | 0x1af | 0x1b6 | 0x1b7 => {
            (ALL, true, 0, 0)
        }
        _ => (0, false, 0, 0),
    };
    let length = 1 + (opcode >> 8) as u8;
    Shape {
        variants,
        has_operands: if has_operands { ALL } else { 0 },
        lengths: [length + immediate, length + wide_immediate],
    }
}

/// The bytes of a ModRM with its SIB and offset, unless that SIB has no base.
const fn operands_length(operands: usize) -> u8 {
    let (mode, has_index) = (operands >> 6, operands & 7 == 4);
    1 + (has_index && mode < 3) as u8 + [0, 1, 4, 0][mode]
}

macro_rules! table {
    ($entry:ident, $count:literal) => {{
        let (mut table, mut index) = ([$entry(0); $count], 0);
        while index < $count {
            table[index] = $entry(index);
            index += 1;
        }
        table
    }};
}

static SHAPES: [Shape; 512] = table!(shape, 512);
static OPERANDS_LENGTHS: [u8; 256] = table!(operands_length, 256);

impl Inert {
    /// It hardly branches, as lengths follow no pattern that a processor could predict.
    #[inline(always)]
    pub fn at(code: &[u8]) -> Option<Inert> {
        let word = u64::from_le_bytes(*code.first_chunk()?);
        let (has_prefix, is_wide) = (word as u8 & 0xf0 == 0x40, word as u8 & 0xf8 == 0x48);
        let mut word = std::hint::select_unpredictable(has_prefix, word >> 8, word);
        let mut shape = &SHAPES[usize::from(word as u8)];
        if word as u8 == ESCAPE {
            std::hint::cold_path();
            word >>= 8;
            shape = &SHAPES[0x100 + usize::from(word as u8)];
        }
        let [opcode, operands, scaled, ..] = word.to_le_bytes();
        let rest = OPERANDS_LENGTHS[usize::from(operands)] & shape.has_operands;
        let length = usize::from(u8::from(has_prefix) + shape.lengths[usize::from(is_wide)] + rest);
        let operands = operands & shape.has_operands;
        let has_no_base = (operands & 0xc7 == 4) & (scaled & 7 == 5);
        let is_invalid = (opcode == 0x8d) & (operands >= 0xc0);
        let is_inert =
            (shape.variants >> (operands >> 3 & 7) & 1 != 0) & !(is_relative(operands) | has_no_base | is_invalid);
        is_inert.then_some(Inert { length, may_use_stack: operands & 7 == 4 })
    }
}

/// Where the first instruction that is not inert starts. That can be past `range` if all in it are.
#[inline]
pub fn past_inert(code: &[u8], mut range: Range<usize>) -> usize {
    while !range.is_empty()
        && let Some(inert) = Inert::at(&code[range.start..])
    {
        range.start += inert.length;
    }
    range.start
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::x86::{decoder, moves};
    use iced_x86::{Instruction, Mnemonic, Register};

    fn every_form() -> impl Iterator<Item = (Vec<u8>, Instruction)> {
        let prefixes = [&[][..], &[0x41], &[0x44], &[0x48], &[0x4c], &[0x4f], &[0x66]];
        let heads = prefixes.into_iter().flat_map(|prefix| [prefix.to_vec(), [prefix, &[0x0f]].concat()]);
        let codes = heads.flat_map(|head| {
            let tails = (0..=u16::MAX).flat_map(|pair| [0x24, 0xe5].map(|scaled| (pair.to_be_bytes(), scaled)));
            tails.map(move |(pair, scaled)| [&head[..], &pair, &[scaled, 0x91, 2, 3, 0x84, 5, 6, 7, 8, 9]].concat())
        });
        codes.map(|code| (code.clone(), decoder(&code, Address(1 << 40)).decode()))
    }

    #[test]
    fn it_agrees_with_the_decoder_on_every_form() {
        let mut counts = [0; 2];
        for (code, it) in every_form() {
            if let Some(inert) = Inert::at(&code) {
                let compares_constant = it.mnemonic() == Mnemonic::Cmp && it.try_immediate(1).is_ok();
                let saves_r14 = it.mnemonic() == Mnemonic::Push && it.op0_register() == Register::R14;
                let uses_stack = it.memory_base() == Register::RSP
                    || (it.mnemonic() == Mnemonic::Sub
                        && it.op0_register() == Register::RSP
                        && it.try_immediate(1).is_ok());
                assert_eq!((inert.length, FlowControl::Next), (it.len(), it.flow_control()), "{code:x?}");
                assert!(!(compares_constant || saves_r14 || it.is_ip_rel_memory_operand()), "{code:x?}");
                assert!(it.mnemonic() != Mnemonic::Nop && (inert.may_use_stack || !uses_stack), "{code:x?}");
                counts[0] += 1;
            }
            if let Some(found) = Common::at(&code, Address(it.ip())) {
                let (target, register) = (Address(it.ip_rel_memory_address()), moves::number(it.op0_register()));
                let expected = match (it.flow_control(), register) {
                    (FlowControl::Next, Some(register))
                        if it.is_ip_rel_memory_operand() && it.op0_register().is_gpr64() =>
                    {
                        Common::Take { register, target, loads: it.mnemonic() == Mnemonic::Mov }
                    }
                    (FlowControl::IndirectCall, Some(register)) => Common::CallRegister(register),
                    (FlowControl::IndirectCall, None) => Common::CallThrough(target),
                    (FlowControl::Return, _) => Common::Return,
                    (flow, _) => Common::Branch(flow, Address(it.near_branch_target())),
                };
                assert_eq!(found, (expected, it.len()), "{code:x?}");
                counts[1] += 1;
            }
        }
        assert!(counts[0] > 100_000 && counts[1] > 10_000, "{counts:?}");
    }
}
