//! Gives each function an identity that survives other edits, and a digest.
//!
//! Any naming is safe, provided that two functions which behave differently never share a name within one build:
//! otherwise a call that moves between them would go unseen. Names only decide how few methods an edit changes.
//! So functions that still share a name and differ go by their content instead, as data does.

use crate::debug::Sources;
use crate::functions::{Code, Function};
use crate::graph::digests;
use crate::links::Links;
use crate::names::Scheme;
use rustc_hash::FxHashMap;
use testimpact_schemas::manifest::{Label, Labels, Method};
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
    pub fn name(code: &Code, links: &Links, sources: &Sources) -> Methods {
        let names = settle_shared_names(&first_names(code, sources), links);
        let (loose, strict) =
            rayon::join(|| digests(&links.nodes, &names, false), || digests(&links.nodes, &names, true));

        let id_of = |index: usize| MethodId(names[index].unwrap_or(loose[index]).0.max(1));
        let mut order: Vec<_> =
            (0..names.len()).map(|index| (id_of(index), loose[index], strict[index], index)).collect();
        order.sort_unstable();

        let rest = |digests: &[Digest]| {
            let strays = Digest::unordered(links.strays.iter().map(|stray| digests[stray.get()]));
            Hasher::default().digest(digests[links.rest.get()]).digest(strays).finish()
        };
        let mut methods = vec![Method { id: MethodId::REST, digest: rest(&loose), strict: rest(&strict) }];
        let mut labels =
            vec![Label { name: "(start-up data and data that no method refers to)".into(), ..Label::default() }];
        let mut of_function = vec![0; names.len()];
        for copies in order.chunk_by(|a, b| a.0 == b.0) {
            let distinct = |mut digests: Vec<Digest>| {
                digests.dedup();
                Digest::unordered(digests)
            };
            let (digest, strict) =
                (distinct(copies.iter().map(|it| it.1).collect()), distinct(copies.iter().map(|it| it.2).collect()));
            copies.iter().for_each(|copy| of_function[copy.3] = methods.len() as u32);
            methods.push(Method { id: copies[0].0, digest, strict });
            let function = &code.functions[copies[0].3];
            let source = sources.functions.get(&function.symbol.start).copied().unwrap_or_default();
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
        // GCC names a file's initialiser after the first thing in the file.
        name.bytes(if function.name.text.starts_with("_GLOBAL__sub_I_") { "initialiser" } else { &function.name.text });
        match function.name.scheme {
            Scheme::Legacy => name.digest(arguments(function).unwrap_or_default()),
            Scheme::V0 => &mut name,
            Scheme::Cpp | Scheme::Plain => name.bytes(function.symbol.file),
        };
        name.finish()
    };
    let mut names: Vec<_> = code.functions.iter().map(plain).collect();
    // Without generic arguments, a legacy symbol's hash is the next best thing: edits of a body leave it alone.
    let counts = count(&names);
    for (name, function) in names.iter_mut().zip(&code.functions) {
        let lacks_arguments = function.name.scheme == Scheme::Legacy && arguments(function).is_none();
        if lacks_arguments && counts[name] > 1 && !function.name.is_standard() {
            let symbol = function.symbol.name;
            *name = Digest::of(&symbol[..memchr::memmem::find(symbol, b".llvm.").unwrap_or(symbol.len())]);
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
    let contents = digests(&links.nodes, &unique, true);
    let mut agreed = FxHashMap::<Digest, Option<Digest>>::default();
    for (name, &content) in names.iter().zip(&contents).filter(|(name, _)| counts[name] > 1) {
        agreed.entry(*name).and_modify(|seen| *seen = seen.filter(|&seen| seen == content)).or_insert(Some(content));
    }
    names.iter().map(|name| Some(*name).filter(|name| agreed.get(name) != Some(&None))).collect()
}
