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

/// The names of the functions that an object file gives other files, without inline ones and templates.
pub fn defined_functions(bytes: &[u8]) -> Vec<String> {
    use object::ObjectSymbol;
    let Ok(file) = object::File::parse(bytes) else { return Vec::new() };
    let given = file
        .symbols()
        .filter(|it| it.kind() == object::SymbolKind::Text && it.is_definition() && it.is_global() && !it.is_weak());
    given.filter_map(|symbol| Some(crate::names::Name::new(symbol.name_bytes().ok()?).text)).collect()
}
