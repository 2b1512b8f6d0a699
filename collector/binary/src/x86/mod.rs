//! All that knows the instruction set.

pub mod arguments;
mod common;
mod course;
mod frame;
pub mod getenv;
pub mod loader;
mod moves;
pub mod probe;
pub mod scan;

use iced_x86::{Decoder, DecoderOptions, Mnemonic};
use testimpact_schemas::probe::Address;

fn decoder(bytes: &[u8], address: Address) -> Decoder<'_> {
    Decoder::with_ip(64, bytes, address.0, DecoderOptions::NONE)
}

/// How many bytes at the start are filler between functions.
pub fn padding_length(bytes: &[u8]) -> usize {
    let mut length = 0;
    loop {
        length += bytes[length..].iter().take_while(|&&byte| byte == 0xcc || byte == 0).count();
        if length == bytes.len() {
            return length;
        }
        let instruction = decoder(&bytes[length..], Address(0)).decode();
        if instruction.mnemonic() != Mnemonic::Nop {
            return length;
        }
        length += instruction.len();
    }
}

/// The length of the code without the filler that ends it.
pub fn unpadded_length(bytes: &[u8]) -> usize {
    let real =
        decoder(bytes, Address(0)).into_iter().filter(|it| !matches!(it.mnemonic(), Mnemonic::Nop | Mnemonic::Int3));
    // Zero filler decodes as `add [rax], al`.
    let real = real.filter(|it| bytes[it.ip() as usize..].iter().take(2).any(|&byte| byte != 0));
    real.last().map_or(0, |it| (it.next_ip() as usize).min(bytes.len()))
}

/// The table slot that the PLT entry at `address` jumps through.
pub fn plt_slot(bytes: &[u8], address: Address) -> Option<Address> {
    let jump = decoder(bytes, address).into_iter().take(3).find(|it| it.mnemonic() == Mnemonic::Jmp)?;
    jump.is_ip_rel_memory_operand().then(|| Address(jump.ip_rel_memory_address()))
}
