//! A function's scan without its addresses, which serves for any function that differs from it only in those.

use super::{Reference, Scan, Scratch, Usage, has_own_thread_locals};
use crate::elf::Elf;
use crate::inlined::Inlined;
use crate::x86::moves::Move;
use serde::{Deserialize, Serialize};
use std::ops::Range;
use testimpact_schemas::probe::Address;
use testimpact_schemas::{Digest, Hasher};

/// Where a reference's addresses come from.
#[derive(Clone, Copy)]
pub(super) struct Source {
    /// The offset of the four bytes that give the distance to the target.
    pub field: usize,
    /// The reference whose target is its callee.
    pub callee: Option<usize>,
}

/// A [`Reference`] with offsets into its function for addresses.
#[derive(Clone, Serialize, Deserialize)]
struct Mark {
    at: u32,
    field: u32,
    /// What the field's distance counts from.
    base: u32,
    callee: Option<u32>,
    usage: Usage,
    length: Option<u64>,
    stride: Option<u8>,
    bound: Option<u32>,
    offsets: bool,
    is_certain: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Template {
    pub fingerprint: Digest,
    scan: Scan<'static>,
    marks: Box<[Mark]>,
}

/// All that a scan follows from.
pub struct Subject<'a> {
    pub elf: &'a Elf<'a>,
    pub function: Range<Address>,
    /// Given if its frame may have been shuffled.
    pub inlined: Option<&'a Inlined>,
}

impl Subject<'_> {
    /// A digest of all but the function's place and its `fields`. `None` if it is too short to have them.
    fn fingerprint(&self, fields: impl Iterator<Item = usize>, code: &mut Vec<u8>) -> Option<Digest> {
        code.clear();
        code.extend_from_slice(self.elf.bytes_in(&self.function));
        for field in fields {
            *code.get_mut(field..)?.first_chunk_mut()? = [0; 4];
        }
        let facts = [self.elf.fixed_address, has_own_thread_locals(self.elf), self.inlined.is_some()];
        let size = self.function.end - self.function.start;
        let mut digest = Hasher::default();
        digest.number((self.elf.bytes_at(self.function.start).len() - code.len()).min(Move::LOOKS_AT) as u64);
        digest.bytes(code).number(facts.iter().fold(size, |number, &fact| number << 1 | u64::from(fact)));
        for variable in self.inlined.iter().flat_map(|inlined| &inlined.variables) {
            digest.number(variable.start as u64).number(variable.end.unwrap_or(variable.start) as u64);
        }
        Some(digest.finish())
    }

    /// The fingerprint of the scan that `scratch` holds. `None` if that depends on its addresses' values.
    pub fn fingerprint_of_scan(&self, scratch: &mut Scratch) -> Option<Digest> {
        let is_movable = !scratch.is_pinned && u32::try_from(self.function.end - self.function.start).is_ok();
        is_movable.then(|| self.fingerprint(scratch.sources.iter().map(|it| it.field), &mut scratch.code))?
    }
}

fn distance(code: &[u8], field: u32) -> u64 {
    code[field as usize..].first_chunk().map_or(0, |&bytes| i32::from_le_bytes(bytes) as u64)
}

impl Template {
    /// `scratch` holds the rest of `scan`.
    pub fn of(fingerprint: Digest, subject: &Subject, scan: &Scan, scratch: &Scratch) -> Template {
        let (start, code) = (subject.function.start, subject.elf.bytes_in(&subject.function));
        let mark = |(reference, source): (&Reference, &Source)| {
            let Reference { target, at, usage, length, stride, bound, offsets, is_certain, .. } = *reference;
            let (field, callee) = (source.field as u32, source.callee.map(|it| it as u32));
            let (at, base) = ((at - start) as u32, (target - distance(code, field) - start) as u32);
            Mark { at, field, base, callee, usage, length, stride, bound, offsets, is_certain }
        };
        let marks = scratch.references.iter().zip(&scratch.sources).map(mark).collect();
        Template { fingerprint, scan: scan.with_references(&[]), marks }
    }

    /// What scanning `subject` would give, if it has this fingerprint. Its references are left in `scratch`.
    pub fn fit(&self, subject: &Subject, scratch: &mut Scratch) -> Option<Scan<'static>> {
        let fields = self.marks.iter().map(|mark| mark.field as usize);
        subject.fingerprint(fields, &mut scratch.code).filter(|&found| found == self.fingerprint)?;
        let (start, code) = (subject.function.start, subject.elf.bytes_in(&subject.function));
        let target = |mark: &Mark| start + mark.base.into() + distance(code, mark.field);
        scratch.references.clear();
        scratch.references.extend(self.marks.iter().map(|mark| {
            let Mark { usage, length, stride, bound, offsets, is_certain, .. } = *mark;
            let callee = mark.callee.map(|callee| target(&self.marks[callee as usize]));
            let (target, at) = (target(mark), start + mark.at.into());
            Reference { target, at, usage, length, callee, stride, bound, offsets, is_compared: false, is_certain }
        }));
        let calls_itself = |it: &Reference| it.usage == Usage::Branch && subject.function.contains(&it.target);
        (!scratch.references.iter().any(calls_itself)).then_some(self.scan)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inlined::Variable;
    use crate::x86::scan::scan;

    /// Has each kind of function whose scan depends on its addresses' values.
    const SOURCE: &str = r#"
        thread_local!(static CALLS: std::cell::Cell<u32> = const { std::cell::Cell::new(0) });
        static ONE: u32 = 1;
        #[unsafe(naked)]
        extern "C" fn compares() { std::arch::naked_asm!("lea rax, [rip + {0}]; cmp [rip + {0}], edi; ret", sym ONE) }
        #[unsafe(naked)]
        extern "C" fn leaves() { std::arch::naked_asm!("jz {0}; call {0}; ret", sym compares) }
        fn main() { CALLS.set(std::hint::black_box(CALLS.get() + 1)); leaves() }"#;

    fn subjects<'a>(elf: &'a Elf, inlined: Option<&'a Inlined>) -> impl Iterator<Item = Subject<'a>> {
        elf.functions.iter().map(move |it| Subject { elf, function: it.start..it.end(), inlined })
    }

    /// Points each address somewhere near, where it often meets its function or another address, and harms some code.
    fn relinked(elf: &Elf, random: &mut fastrand::Rng) -> Vec<u8> {
        let (mut program, mut scratch) = (elf.bytes.to_vec(), Scratch::default());
        for subject in subjects(elf, None).filter(|it| !it.function.is_empty()) {
            let (original, start) = (elf.bytes_in(&subject.function), subject.function.start);
            let code = &mut program[original.as_ptr().addr() - elf.bytes.as_ptr().addr()..][..original.len()];
            scan(&subject, &mut scratch);
            for (reference, source) in scratch.references.iter().zip(&scratch.sources) {
                let near = [start - 8, start - 16, subject.function.end + 8, subject.function.end + 16];
                let target = if random.u8(..16) == 0 { start } else { near[random.usize(..4)] };
                let moved = distance(code, source.field as u32).wrapping_add(target - reference.target) as u32;
                code[source.field..].first_chunk_mut().into_iter().for_each(|field| *field = moved.to_le_bytes());
            }
            code[random.usize(..original.len())] ^= u8::from(random.u8(..8) == 0);
        }
        program
    }

    #[test]
    fn a_template_that_fits_gives_what_a_scan_does() {
        let (mut random, mut counts) = (fastrand::Rng::with_seed(1), [0; 2]);
        let frames = [Inlined::default(), Inlined { variables: vec![Variable { start: 8, end: Some(16) }] }];
        let frames = [None, Some(&frames[0]), Some(&frames[1])];
        for flags in [&[][..], &["-O"], &["-Crelocation-model=static"]] {
            let program = crate::compiled(SOURCE, &[&["--edition=2024"], flags].concat());
            let old = Elf::parse(&program, None).unwrap();
            for (old_frame, new_frame) in [(0, 0), (1, 1), (2, 2), (0, 1), (1, 2)] {
                let program = relinked(&old, &mut random);
                let new = Elf::parse(&program, None).unwrap();
                for (old, new) in subjects(&old, frames[old_frame]).zip(subjects(&new, frames[new_frame])) {
                    let [mut reused, mut fresh] = [(); 2].map(|()| Scratch::default());
                    let found = scan(&old, &mut reused);
                    let Some(fingerprint) = old.fingerprint_of_scan(&mut reused) else { continue };
                    let fitted = Template::of(fingerprint, &old, &found, &reused).fit(&new, &mut reused);
                    if let Some(fitted) = fitted {
                        assert_eq!((fitted, reused.references()), (scan(&new, &mut fresh), fresh.references()));
                    }
                    counts[usize::from(fitted.is_some())] += 1;
                }
            }
        }
        assert!(counts.iter().all(|&count| count > 1000), "{counts:?}");
    }
}
