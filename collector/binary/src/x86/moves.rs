//! Recognises the plain moves that make up most of unoptimised code, several times faster than a full decoder.

use iced_x86::Register;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Load,
    Store,
    TakeAddress,
}

/// A move between a register and memory at a fixed offset from another register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move {
    pub length: usize,
    pub direction: Direction,
    /// The number of the general register, unless it is a vector register.
    pub register: Option<u8>,
    pub width: u8,
    pub base: u8,
    pub offset: i32,
    /// The offset's bytes, which end the instruction.
    pub offset_length: usize,
}

pub const RAX: u8 = 0;
pub const RCX: u8 = 1;
pub const RSP: u8 = 4;
pub const RBP: u8 = 5;

/// The number of the general register that `register` is part of.
pub fn number(register: Register) -> Option<u8> {
    register.is_gpr().then(|| register.full_register().number() as u8)
}

type Kind = Option<(Direction, [u8; 2])>;

/// For each opcode without and with the escape byte: which way it moves, and how much without and with `REX.W`.
static KINDS: [[Kind; 256]; 2] = {
    use Direction::{Load, Store, TakeAddress};
    let (mut plain, mut vector) = ([None; 256], [None; 256]);
    [plain[0x88], plain[0x8a]] = [Some((Store, [1, 1])), Some((Load, [1, 1]))];
    [plain[0x89], plain[0x8b]] = [Some((Store, [4, 8])), Some((Load, [4, 8]))];
    plain[0x8d] = Some((TakeAddress, [0, 0]));
    [vector[0x10], vector[0x28]] = [Some((Load, [16, 16])); 2];
    [vector[0x11], vector[0x29]] = [Some((Store, [16, 16])); 2];
    [plain, vector]
};

impl Move {
    /// With fewer bytes left in the section, none is recognised.
    pub const LOOKS_AT: usize = 10;

    /// `None` for anything else, and for some rare forms of these.
    #[inline(always)]
    pub fn at(code: &[u8]) -> Option<Move> {
        let mut word = u64::from_le_bytes(*code.first_chunk::<{ Move::LOOKS_AT }>()?.first_chunk()?);
        let has_prefix = word as u8 & 0xf0 == 0x40;
        let prefix = if has_prefix { word as u8 } else { 0 };
        word >>= 8 * u32::from(has_prefix);
        let is_vector = word as u8 == 0x0f;
        word >>= 8 * u32::from(is_vector);
        let [opcode, operands, scaled, ..] = word.to_le_bytes();
        let (direction, widths) = KINDS[usize::from(is_vector)][usize::from(opcode)]?;
        let width = widths[usize::from(prefix >> 3 & 1)];
        let (mode, register, base) = (operands >> 6, operands >> 3 & 7, operands & 7);
        let is_indexed = (base == RSP) & ((scaled != 0x24) | (prefix & 2 != 0));
        let is_high_byte = (width == 1) & !has_prefix & (register >= 4);
        if (mode == 3) | ((mode == 0) & (base == RBP)) | is_indexed | is_high_byte {
            return None;
        }
        let start = 2 + usize::from(has_prefix) + usize::from(is_vector) + usize::from(base == RSP);
        let raw = i32::from_le_bytes(*code[start..].first_chunk()?);
        let (offset, offset_length) = [(0, 0), (i32::from(raw as i8), 1), (raw, 4)][usize::from(mode)];
        let register = (!is_vector).then_some(register | (prefix & 4) << 1);
        let base = base | (prefix & 1) << 3;
        Some(Move { length: start + offset_length, direction, register, width, base, offset, offset_length })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use iced_x86::{Mnemonic, OpKind};

    #[test]
    fn it_agrees_with_the_decoder_on_every_form() {
        let prefixes = (0x40..0x50).map(|it| vec![it]).chain([vec![], vec![0x66], vec![0xf3], vec![0x64]]);
        let opcodes = (0x87..0x8f).map(|it| vec![it]).chain([0x10, 0x11, 0x12, 0x28, 0x29].map(|it| vec![0x0f, it]));
        let mut count = 0;
        for head in prefixes.flat_map(|prefix| opcodes.clone().map(move |opcode| [&prefix[..], &opcode].concat())) {
            for (operands, scaled) in (0..=255).flat_map(|it| [0x24, 0x25, 0x64, 0x04, 0x81].map(|scaled| (it, scaled)))
            {
                let code = [&head[..], &[operands, scaled, 0x91, 0x02, 0x03, 0x84, 0, 0, 0, 0]].concat();
                let Some(found) = Move::at(&code) else { continue };
                let mut decoder = super::super::decoder(&code, Default::default());
                let it = decoder.decode();
                let stores = it.op0_kind() == OpKind::Memory;
                let expected = Move {
                    length: it.len(),
                    direction: match it.mnemonic() {
                        Mnemonic::Lea => Direction::TakeAddress,
                        Mnemonic::Mov | Mnemonic::Movups | Mnemonic::Movaps if stores => Direction::Store,
                        Mnemonic::Mov | Mnemonic::Movups | Mnemonic::Movaps => Direction::Load,
                        other => panic!("{other:?}"),
                    },
                    register: number(it.op_register(stores.into())),
                    width: it.memory_size().size() as u8,
                    base: number(it.memory_base()).unwrap(),
                    offset: it.memory_displacement64() as i32,
                    offset_length: decoder.get_constant_offsets(&it).displacement_size(),
                };
                assert_eq!((found, Register::None), (expected, it.memory_index()), "{code:x?}");
                count += 1;
            }
        }
        assert!(count > 50_000);
    }
}
