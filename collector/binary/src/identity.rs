//! Gives each function an identity that survives other edits, and a digest.
//!
//! Any naming is safe, provided that two functions which behave differently never share a name within one build:
//! otherwise a call that moves between them would go unseen. Names only decide how few methods an edit changes.
//! So functions that still share a name and differ go by their content instead, as data does.

use crate::debug::Sources;
use crate::elf::Elf;
use crate::functions::{Code, Function};
use crate::graph::digests;
use crate::links::Links;
use crate::names::{Scheme, without_copy_numbers};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use testimpact_schemas::manifest::{Label, Labels, Method, Positions};
use testimpact_schemas::{Digest, Hasher, MethodId};

/// Longer names are generic instances that nobody reads to the end.
const NAME_LIMIT: usize = 400;

pub struct Methods {
    /// Sorted by id, so the rest of the module comes first.
    pub methods: Vec<Method>,
    pub labels: Labels,
    /// For each function, its index in `methods`. Identical copies share one.
    pub of_function: Vec<u32>,
}

impl Methods {
    pub fn name(elf: &Elf, code: &Code, links: &Links, sources: &Sources) -> Methods {
        let names = settle_shared_names(&first_names(code, sources), links);
        let levels: Vec<_> =
            Positions::EACH.par_iter().map(|&positions| digests(&links.nodes, &names, positions)).collect();
        let of_node = |node: usize| [0, 1, 2].map(|level| levels[level][node]);

        let id_of = |index: usize| MethodId(names[index].unwrap_or(levels[0][index]).0.max(1));
        let mut order: Vec<_> = (0..names.len()).map(|index| (id_of(index), of_node(index), index)).collect();
        order.sort_unstable();

        let rest = [0, 1, 2].map(|level| {
            let strays = Digest::unordered(links.strays.iter().map(|stray| levels[level][stray.get()]));
            Hasher::default().digest(levels[level][links.rest.get()]).digest(strays).finish()
        });
        let mut methods = vec![Method { id: MethodId::REST, digests: rest }];
        let mut labels =
            vec![Label { name: "(start-up data and data that no method refers to)".into(), ..Label::default() }];
        let mut of_function = vec![0; names.len()];
        for copies in order.chunk_by(|a, b| a.0 == b.0) {
            let distinct = |level: usize| {
                copies.chunk_by(move |a, b| a.1[level] == b.1[level]).map(move |alike| alike[0].1[level])
            };
            copies.iter().for_each(|copy| of_function[copy.2] = methods.len() as u32);
            methods
                .push(Method { id: copies[0].0, digests: [0, 1, 2].map(|level| Digest::unordered(distinct(level))) });
            let function = &code.functions[copies[0].2];
            // The `main` that the compiler makes for tests claims the crate's first line.
            let mut callees = function.scan.references.iter().filter_map(|it| code.callee(elf, it.target));
            let is_made_up =
                function.name.text.ends_with("::main") && callees.any(|it| code[it].name.runs_test_table());
            let source =
                sources.functions.get(&function.symbol.start).copied().filter(|_| !is_made_up).unwrap_or_default();
            let name = function.name.text[..function.name.text.floor_char_boundary(NAME_LIMIT)].to_owned();
            labels.push(Label { name, file: source.file, line: source.line });
        }
        Methods { methods, labels: Labels { files: sources.files.clone(), labels }, of_function }
    }
}

fn first_names(code: &Code, sources: &Sources) -> Vec<Digest> {
    let arguments =
        |function: &Function| sources.functions.get(&function.symbol.start).and_then(|source| source.arguments);
    let plain = |function: &Function| {
        let mut name = Hasher::default();
        name.number(function.name.scheme as u64);
        match function.name.scheme {
            // GCC names a file's initialiser after the first thing in the file.
            _ if function.name.text.starts_with("_GLOBAL__sub_I_") => name.bytes(function.symbol.file),
            Scheme::Legacy => name.bytes(&function.name.text).digest(arguments(function).unwrap_or_default()),
            // A destructor has variants that only their symbols tell apart.
            Scheme::Cpp => name.bytes(without_copy_numbers(&String::from_utf8_lossy(function.symbol.name))),
            Scheme::V0 | Scheme::Plain => name.bytes(&function.name.text),
        };
        name.finish()
    };
    let mut names: Vec<_> = code.functions.iter().map(plain).collect();
    let counts = count(&names);
    for (name, function) in
        names.iter_mut().zip(&code.functions).filter(|(name, it)| counts[name] > 1 && !it.name.is_standard())
    {
        let symbol = function.symbol.name;
        match function.name.scheme {
            // Without generic arguments, the symbol's hash is the next best thing: edits of a body leave it alone.
            Scheme::Legacy if arguments(function).is_none() => {
                *name = Digest::of(&symbol[..memchr::memmem::find(symbol, b".llvm.").unwrap_or(symbol.len())]);
            }
            Scheme::Cpp | Scheme::Plain => *name = Hasher::default().digest(*name).bytes(function.symbol.file).finish(),
            Scheme::Legacy | Scheme::V0 => {}
        }
    }
    names
}

fn count(names: &[Digest]) -> FxHashMap<Digest, u32> {
    let mut counts = FxHashMap::default();
    names.iter().for_each(|name| *counts.entry(*name).or_default() += 1);
    counts
}

/// Takes the name from functions that share it with a different one. Copies that are all alike keep theirs.
fn settle_shared_names(names: &[Digest], links: &Links) -> Vec<Option<Digest>> {
    let counts = count(names);
    let unique: Vec<_> = names.iter().map(|name| Some(*name).filter(|name| counts[name] == 1)).collect();
    let contents = digests(&links.nodes, &unique, Positions::All);
    let mut agreed = FxHashMap::<Digest, Option<Digest>>::default();
    for (name, &content) in names.iter().zip(&contents).filter(|(name, _)| counts[name] > 1) {
        agreed.entry(*name).and_modify(|seen| *seen = seen.filter(|&seen| seen == content)).or_insert(Some(content));
    }
    names.iter().map(|name| Some(*name).filter(|name| agreed.get(name) != Some(&None))).collect()
}
