//! Identities for named data. Two variables with the same first value are still two variables.

use crate::elf::{Elf, Role};
use crate::memo::Memo;
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use testimpact_schemas::{Digest, Hasher};

pub struct ObjectNames {
    /// One for each of the module's objects.
    pub names: Vec<Digest>,
    /// The variables that share their name with another, in order.
    pub namesakes: Vec<usize>,
}

impl ObjectNames {
    pub fn find(elf: &Elf, memo: &Memo) -> ObjectNames {
        let demangled: Vec<_> =
            elf.objects.par_iter().map(|object| memo.name(Digest::of(object.name), object.name)).collect();
        let mut names: Vec<_> = demangled.iter().map(|name| Digest::of(&name.text)).collect();
        let variables = (0..names.len()).filter(|&it| elf.role_at(elf.objects[it].start) == Some(Role::Variables));
        let shared = |names: &[Digest]| {
            let mut counts = FxHashMap::<Digest, u32>::default();
            variables.clone().for_each(|object| *counts.entry(names[object]).or_default() += 1);
            variables.clone().filter(|&object| counts[&names[object]] > 1).collect::<Vec<_>>()
        };
        for object in shared(&names).into_iter().filter(|&object| !demangled[object].is_rust()) {
            names[object] = Hasher::default().digest(names[object]).bytes(elf.objects[object].file).finish();
        }
        ObjectNames { namesakes: shared(&names), names }
    }
}
