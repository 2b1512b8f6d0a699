//! The `TypeId`s of unoptimised Rust. Each is a hash that changes with its crate's version, and is mostly only compared.

use crate::elf::{Elf, Role};
use crate::functions::Code;
use crate::meanings::Meaning;
use crate::x86::scan::Usage;
use testimpact_schemas::probe::Address;

pub const TYPE_ID: u64 = 16;

/// Where they are, sorted.
pub fn find(elf: &Elf, code: &Code) -> Vec<Address> {
    let loaded = code.named(|name| name.means(Meaning::HandlesTypeIds)).flat_map(|it| it.1.scan.references);
    let is_hash = |half: Address| elf.word(half).is_some_and(|word| word.wrapping_add(1 << 40) >> 41 != 0);
    let mut found: Vec<_> = loaded
        .filter(|reference| matches!(reference.usage, Usage::Access(8 | 16)))
        .map(|reference| reference.target)
        .filter(|&it| it.0 % TYPE_ID == 0 && elf.role_at(it) == Some(Role::Constants) && elf.object_at(it).is_none())
        .filter(|&it| is_hash(it) && is_hash(it + 8))
        .collect();
    found.sort_unstable();
    found.dedup();
    found
}

/// Whether all that can matter of them is which are equal, unless a test prints one.
pub fn are_only_compared(elf: &Elf, code: &Code) -> bool {
    let meets_other_rust = elf.is_library || elf.imports_rust_or_loads_libraries();
    code.is_unoptimised && !meets_other_rust && !code.has(Meaning::OrdersTypeIds)
}
