//! Digests of compiled libraries that leave out what differs between two builds of the same source.

use crate::elf::Elf;
use object::read::archive::ArchiveFile;
use object::{Object, ObjectSection, SectionFlags};
use testimpact_schemas::{Digest, Hasher, Roots};

/// The code and data of an archive's objects, without debug information or the names that rustc makes up per run.
pub fn archive_digest(bytes: &[u8], roots: &Roots) -> Option<Digest> {
    let mut sections = Vec::new();
    for member in ArchiveFile::parse(bytes).ok()?.members() {
        let content = member.ok()?.data(bytes).ok()?.to_vec();
        let Ok(object) = object::File::parse(&content[..]) else {
            sections.push(Digest::of(&content));
            continue;
        };
        for section in object.sections() {
            let loaded = matches!(section.flags(), SectionFlags::Elf { sh_flags } if sh_flags & u64::from(object::elf::SHF_ALLOC) != 0);
            if loaded {
                sections.push(Hasher::default().bytes(roots.neutralise(section.data().ok()?)).finish());
            }
        }
    }
    Some(Digest::unordered(sections))
}

/// All that the loader maps of a program or shared library.
pub fn loaded_digest(bytes: &[u8], roots: &Roots) -> Option<Digest> {
    Some(Elf::outline(bytes).ok()?.loaded_digest(roots))
}
