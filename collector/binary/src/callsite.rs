//! The `tracing` crate keeps each event's line in a static, which every function that may log it refers to.

use crate::elf::{Elf, Symbol};
use memchr::memmem::find;
use std::ops::Range;
use testimpact_schemas::probe::Address;
use testimpact_schemas::{Digest, Hasher};

/// Where in such a static its position is.
pub struct Callsite {
    line: usize,
    /// For an event, the slice of a name such as `event src/lib.rs:12`.
    pub name: Option<usize>,
}

impl Callsite {
    /// `None` unless `range` is all of a callsite's `Metadata`.
    pub fn find(elf: &Elf, object: &Symbol, range: &Range<Address>) -> Option<Callsite> {
        find(object.name, b"CALLSITE4META").filter(|_| *range == (object.start..object.end()))?;
        let offsets = || (0..object.size as usize).step_by(8).map(|offset| (offset, object.start + offset as u64));
        // Only `Some(line)` has two halves in use.
        let is_line =
            |slot| elf.pointer_at(slot).is_none() && elf.word(slot).is_some_and(|it| it as u32 == 1 && it > 1);
        let mut lines = offsets().filter(|&(_, slot)| is_line(slot));
        let (line, _) = lines.next().filter(|_| lines.next().is_none())?;
        let is_name = |slot| elf.local_pointer_at(slot).is_some_and(|it| elf.bytes_at(it).starts_with(b"event "));
        Some(Callsite { line, name: offsets().find(|&(_, slot)| is_name(slot)).map(|(offset, _)| offset) })
    }

    /// Digests the static's `bytes`: the position into the result, and the rest into `plain`.
    pub fn split(&self, bytes: &[u8], plain: &mut Hasher) -> Digest {
        let mut position = Hasher::default();
        for (offset, word) in (0..).step_by(8).zip(bytes.chunks(8)) {
            let is_position = offset == self.line || self.name.is_some_and(|name| offset == name + 8);
            if is_position { &mut position } else { &mut *plain }.bytes(word);
        }
        position.finish()
    }
}
