//! From a program's bytes to its methods, their digests and probed code.
//!
//! [`analyse`] runs these phases, each reading only what earlier ones made:
//! `elf` (sections, symbols, pointers), `functions` (decoded code), `extents` (where data starts and ends),
//! `links` (a graph of code and data), `identity` (names and digests, by `graph`) and `plan` (what to probe).

mod archive;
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
mod links;
mod meanings;
mod names;
mod objects;
mod parameters;
mod plan;
mod ranks;
mod registration;
mod state;
mod type_ids;
mod unwind;
mod x86;

pub use archive::{archive_digest, defined_functions, loaded_digest};
pub use debug::debug_file;
pub use elf::ElfError;
pub use foreign::Linkage;
pub use plan::{Behaviour, ProbePlan};
pub use state::StateUse;
pub use x86::getenv::{VariableLog, hook_getenv};
pub use x86::loader::patch_search;
pub use x86::probe::{ProbedCode, Trampolines};

use serde::{Deserialize, Serialize};
use testimpact_schemas::file::Packed;
use testimpact_schemas::manifest::{Label, Labels, Manifest, Method};
use testimpact_schemas::{Digest, MethodId, Roots};

/// Everything learnt from one build of one module.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Analysis {
    pub manifest: Manifest,
    pub plan: Packed<ProbePlan>,
    /// The mangled symbols that it exports, which another module could export too.
    pub exports: Vec<Digest>,
}

impl Analysis {
    /// For a module that counts as one method.
    pub fn opaque(digest: Digest, why: &str) -> Analysis {
        let labels = Labels {
            files: Vec::new(),
            labels: vec![Label { name: format!("(the whole program: {why})"), ..Label::default() }],
        };
        Analysis {
            manifest: Manifest::new(&vec![Method { id: MethodId::REST, digests: [digest; 3] }], &labels),
            plan: Packed::plain(&ProbePlan::without_probes()),
            exports: Vec::new(),
        }
    }
}

/// What the phases have made of a module that has symbols.
struct Phases<'a> {
    elf: &'a elf::Elf<'a>,
    dwarf: &'a debug::DebugInfo<'a>,
    sources: &'a debug::Sources,
    code: &'a functions::Code<'a>,
    extents: &'a extents::Extents<'a>,
    links: &'a links::Links,
    methods: &'a identity::Methods,
}

/// `None` if the module has to count as one method.
fn with_phases<T>(elf: &elf::Elf, debug: Option<&[u8]>, roots: &Roots, last: impl FnOnce(&Phases) -> T) -> Option<T> {
    if elf.functions.is_empty() || elf.relocates_text {
        return None;
    }
    let dwarf = &debug::DebugInfo::load(debug.unwrap_or(elf.bytes));
    let (outline, sources) = rayon::join(|| functions::Outline::read(elf), || dwarf.sources(roots));
    let mut code = functions::Code::read(elf, outline, &sources);
    registration::split(elf, dwarf, &mut code);
    let extents = &extents::Extents::find(elf, &code);
    let links = &mut links::Links::build(elf, &code, extents, roots);
    let methods = &identity::Methods::name(elf, &code, links, &sources);
    Some(last(&Phases { elf, dwarf, sources: &sources, code: &code, extents, links, methods }))
}

/// Finds the methods of `program`. `debug` is its separate debug file, if it has one.
pub fn analyse(program: &[u8], debug: Option<&[u8]>, roots: &Roots) -> Result<Analysis, ElfError> {
    let (elf, roots) = (elf::Elf::parse(program, debug)?, &roots.embedded());
    let analysis = with_phases(&elf, debug, roots, |Phases { elf, code, links, methods, .. }| {
        let plan = || Packed::plain(&ProbePlan::make(elf, code, links, methods));
        let (plan, manifest) = rayon::join(plan, || Manifest::new(&methods.methods, &methods.labels));
        Analysis { plan, manifest, exports: Vec::new() }
    });
    let why = if elf.relocates_text { "the loader rewrites its code" } else { "it has no symbols" };
    Ok(Analysis {
        exports: elf.mangled_exports(),
        ..analysis.unwrap_or_else(|| Analysis::opaque(elf.loaded_digest(roots), why))
    })
}

/// Finds how the methods of a server use its state. `None` if it counts as one method.
pub fn analyse_state(program: &[u8], debug: Option<&[u8]>, roots: &Roots) -> Option<StateUse> {
    with_phases(&elf::Elf::parse(program, debug).ok()?, debug, &roots.embedded(), StateUse::find)
}

/// The start of a program, up to the end of what the loader maps. Most of the rest is debug information.
pub fn loaded_part(program: &[u8]) -> &[u8] {
    let end =
        elf::Elf::outline(program).ok().and_then(|elf| elf.segments.iter().map(|it| it.offset + it.file_size).max());
    end.and_then(|end| program.get(..end as usize)).unwrap_or(program)
}

/// Maps a program or library to read it.
pub fn map_file(file: &std::fs::File) -> std::io::Result<memmap2::Mmap> {
    // SAFETY: the map is only read. Linkers replace their output instead of rewriting it, so the bytes stay put; callers
    // compare the file's stamp afterwards and discard what they made of a file that changed all the same.
    unsafe { memmap2::Mmap::map(file) }
}
