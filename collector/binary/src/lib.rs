//! From a program's bytes to its methods, their digests and probed code.
//!
//! [`analyse`] runs these phases, each reading only what earlier ones made:
//! `elf` (sections, symbols, pointers), `outline` (functions' places and names), `sources` (DWARF), `functions` (decoded
//! code), `extents` (where data starts and ends), `links` (a graph of code and data), `identity` (names and digests, by
//! `graph`) and `plan` (what to probe).

mod archive;
mod arena;
mod callsite;
mod debug;
mod elf;
mod entries;
mod extents;
mod foreign;
mod functions;
mod graph;
mod identity;
mod inlined;
mod labels;
mod links;
mod lists;
mod meanings;
mod memo;
mod names;
mod objects;
mod origins;
mod outline;
mod parameters;
mod plan;
mod ranks;
mod registration;
mod sources;
mod state;
mod type_ids;
mod unwind;
mod x86;

pub use archive::{archive_digest, defined_functions, loaded_digest};
pub use debug::debug_file;
pub use elf::ElfError;
pub use foreign::Linkage;
pub use memmap2::Mmap;
pub use memo::{Memo, Notes};
pub use plan::{Behaviour, ProbePlan};
pub use state::StateUse;
pub use x86::getenv::{VariableLog, hook_getenv};
pub use x86::loader::patch_search;
pub use x86::probe::{ProbedCode, Trampolines};

use serde::{Deserialize, Serialize};
use testimpact_schemas::file::Packed;
use testimpact_schemas::manifest::{self, Manifest, Method};
use testimpact_schemas::{Digest, MethodId, Roots};

/// Everything learnt from one build of one module.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Analysis {
    #[serde(with = "manifest::cached")]
    pub manifest: Manifest,
    pub plan: Packed<ProbePlan>,
    /// The mangled symbols that it exports, which another module could export too.
    pub exports: Vec<Digest>,
}

impl Analysis {
    /// For a module that counts as one method.
    pub fn opaque(digest: Digest, why: &str) -> Analysis {
        let method = Method { id: MethodId::REST, digests: [digest; 3] };
        Analysis {
            manifest: Manifest::new(vec![method], labels::single(&format!("(the whole program: {why})"))),
            plan: Packed::plain(&ProbePlan::without_probes()),
            exports: Vec::new(),
        }
    }
}

/// What the phases have made of a module that has symbols.
struct Phases<'a> {
    elf: &'a elf::Elf<'a>,
    dwarf: &'a debug::DebugInfo<'a>,
    sources: &'a sources::Sources<'a>,
    code: &'a functions::Code<'a>,
    extents: &'a extents::Extents<'a>,
    links: &'a links::Links<'a>,
    referrers: &'a links::Referrers,
    sites: plan::Sites,
    methods: identity::Methods,
}

/// The module, and what `last` makes of the phases unless it has to count as one method.
fn with_phases<'a, T>(
    program: &'a [u8],
    debug: Option<&'a [u8]>,
    roots: &Roots,
    memo: &Memo,
    last: impl FnOnce(Phases) -> T,
) -> Result<(elf::Elf<'a>, Option<T>), ElfError> {
    let (arena, dwarf) = (&arena::Arena::default(), &debug::DebugInfo::load(debug.unwrap_or(program)));
    let read_symbols = || {
        let elf = elf::Elf::parse(program, debug)?;
        let outline =
            (!elf.functions.is_empty() && !elf.relocates_text).then(|| outline::Outline::read(&elf, memo, arena));
        Ok::<_, ElfError>((elf, outline))
    };
    let (symbols, units) = rayon::join(read_symbols, || sources::Units::read(dwarf, roots));
    let (elf, outline) = symbols?;
    let made = outline.map(|outline| {
        let (elf, sources) = (&elf, &sources::Sources::new(&units, &outline));
        let mut code = functions::Code::read(elf, &outline, sources, memo, arena);
        registration::split(elf, dwarf, &mut code, arena);
        let extents = &extents::Extents::find(elf, &code);
        let links = &mut links::Links::build(elf, &code, extents, roots, memo, arena);
        let (naming, referrers) = &rayon::join(
            || identity::Naming::new(&code, links, sources),
            || links::Referrers::new(links, code.functions.len()),
        );
        naming.name_tokens(links, referrers);
        let (sites, methods) =
            rayon::join(|| plan::Sites::make(elf, &code, links, sources, referrers), || naming.methods(links));
        last(Phases { elf, dwarf, sources, code: &code, extents, links, referrers, sites, methods })
    });
    Ok((elf, made))
}

/// Finds the methods of `program`. `debug` is its separate debug file, if it has one.
pub fn analyse(program: &[u8], debug: Option<&[u8]>, roots: &Roots, memo: &Memo) -> Result<Analysis, ElfError> {
    let roots = &roots.embedded();
    let (elf, analysis) = with_phases(program, debug, roots, memo, |phases| {
        let Phases { elf, sources, code, links, referrers, sites, methods, .. } = phases;
        let plan = || ProbePlan::make(elf, code, links, referrers, sites, &methods.of_function);
        let (plan, labels) = rayon::join(plan, || labels::of(&methods.models, elf, code, sources));
        Analysis { plan: Packed::deferred(plan), manifest: Manifest::new(methods.methods, labels), exports: Vec::new() }
    })?;
    let why = if elf.relocates_text { "the loader rewrites its code" } else { "it has no symbols" };
    Ok(Analysis {
        exports: elf.mangled_exports(),
        ..analysis.unwrap_or_else(|| Analysis::opaque(elf.loaded_digest(roots), why))
    })
}

/// Finds how the methods of a server use its state. `None` if it counts as one method.
pub fn analyse_state(program: &[u8], debug: Option<&[u8]>, roots: &Roots) -> Option<StateUse> {
    with_phases(program, debug, &roots.embedded(), &Memo::default(), StateUse::find).ok()?.1
}

/// The start of a program, up to the end of what the loader maps. Most of the rest is debug information.
pub fn loaded_part(program: &[u8]) -> &[u8] {
    let end =
        elf::Elf::outline(program).ok().and_then(|elf| elf.segments.iter().map(|it| it.offset + it.file_size).max());
    end.and_then(|end| program.get(..end as usize)).unwrap_or(program)
}

/// Maps a program or library to read it.
pub fn map_file(file: &std::fs::File) -> std::io::Result<Mmap> {
    // SAFETY: the map is only read. Linkers replace their output instead of rewriting it, so the bytes stay put; callers
    // compare the file's stamp afterwards and discard what they made of a file that changed all the same.
    unsafe { memmap2::Mmap::map(file) }
}

/// The program that rustc makes of `source`.
#[cfg(test)]
fn compiled(source: &str, flags: &[&str]) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("main.rs"), source).unwrap();
    let built = std::process::Command::new("rustc").arg("main.rs").args(flags).current_dir(&folder).status();
    assert!(built.unwrap().success());
    std::fs::read(folder.path().join("main")).unwrap()
}
