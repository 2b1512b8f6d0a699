//! Each instance of a generic function can have a table of functions of its own, as `anyhow`'s errors do. Two that lie
//! side by side show how large such a table is.

use super::Extents;
use crate::elf::Role;
use crate::functions::Code;
use crate::origins::Origin;
use crate::x86::scan::{Reference, Usage};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use testimpact_schemas::probe::Address;

impl Extents<'_> {
    pub(super) fn twin_tables(&self, code: &Code) -> Vec<Address> {
        let is_function =
            |slot| self.elf.local_pointer_at(slot).is_some_and(|it| self.elf.role_at(it) == Some(Role::Code));
        let is_table = |it: &&Reference| {
            it.usage == Usage::Pointer
                && it.length.is_none()
                && is_function(it.target)
                && self.is_unnamed_data(it.target)
        };
        let literal = code.functions.par_iter().filter(|it| it.origin == Origin::Literal);
        let taken = literal
            .flat_map_iter(|function| function.scan.references.iter().filter(is_table).map(move |it| (function, it)));
        let mut twins = FxHashMap::<_, Vec<_>>::default();
        for (function, reference) in taken.collect::<Vec<_>>() {
            let table = self.chunk(self.chunk_at(reference.target));
            let size = table.end - table.start;
            if size >= 16 && (0..size).step_by(8).all(|offset| is_function(table.start + offset)) {
                let twin = (table.start, function.symbol.start, reference.at);
                twins.entry((&function.name.text, size)).or_default().push(twin);
            }
        }
        let mut found = Vec::new();
        for ((_, size), mut tables) in twins {
            tables.sort_unstable();
            if tables.array_windows().any(|[(a, of_a, _), (b, of_b, _)]| *a + size == *b && of_a != of_b) {
                found.extend(tables.iter().map(|&(_, _, instruction)| instruction));
            }
        }
        found.sort_unstable();
        found
    }
}
