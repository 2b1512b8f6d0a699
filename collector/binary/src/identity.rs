//! Gives each function an identity that survives other edits, and a digest.
//!
//! Any naming is safe, provided that two functions which behave differently never share a name within one build:
//! otherwise a call that moves between them would go unseen. Names only decide how few methods an edit changes.
//! So functions that still share a name and differ go by their content instead, as data does.

use crate::elf::Elf;
use crate::functions::{Code, Function};
use crate::graph::{NodeIndex, digests};
use crate::links::Links;
use crate::names::{Scheme, without_copy_numbers};
use crate::origins::Origin;
use crate::outline::FunctionIndex;
use crate::sources::Sources;
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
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
    pub fn name(elf: &Elf, code: &Code, links: &mut Links, sources: &Sources) -> Methods {
        let names = first_names(code, links, sources);
        let sharers = sharers(&names);
        name_tokens(&names, &sharers, links);
        let links = &*links;
        let digest = || {
            let names = settle_shared_names(&names, &sharers, links);
            let levels: Vec<_> =
                Positions::EACH.par_iter().map(|&positions| digests(&links.nodes, &names, positions)).collect();
            let id_of = |index: usize| MethodId(names[index].unwrap_or(levels[0][index]).0.max(1));
            let of_node = |node: usize| [0, 1, 2].map(|level| levels[level][node]);
            let mut order: Vec<_> = (0..names.len()).map(|index| (id_of(index), of_node(index), index)).collect();
            order.par_sort_unstable();
            (levels, order)
        };
        // In the order of the functions, which is kind to the cache.
        let label_each = || {
            (0..names.len() as u32)
                .into_par_iter()
                .map(|it| label(elf, code, sources, FunctionIndex(it)))
                .collect::<Vec<_>>()
        };
        let ((levels, order), mut own_labels) = rayon::join(digest, label_each);

        let rest = [0, 1, 2].map(|level| {
            let strays = Digest::unordered(links.strays.iter().map(|stray| levels[level][stray.get()]));
            Hasher::default().digest(levels[level][links.rest.get()]).digest(strays).finish()
        });
        let mut methods = vec![Method { id: MethodId::REST, digests: rest }];
        let rest = Label { name: "(start-up data and data that no method refers to)".into(), ..Label::default() };
        let (mut labels, mut of_function) = (vec![rest], vec![0; names.len()]);
        for copies in order.chunk_by(|a, b| a.0 == b.0) {
            let distinct = |level: usize| {
                copies.chunk_by(move |a, b| a.1[level] == b.1[level]).map(move |alike| alike[0].1[level])
            };
            copies.iter().for_each(|copy| of_function[copy.2] = methods.len() as u32);
            methods
                .push(Method { id: copies[0].0, digests: [0, 1, 2].map(|level| Digest::unordered(distinct(level))) });
            labels.push(std::mem::take(&mut own_labels[copies[0].2]));
        }
        Methods { methods, labels: Labels { files: sources.files.to_vec(), labels }, of_function }
    }
}

fn label(elf: &Elf, code: &Code, sources: &Sources, index: FunctionIndex) -> Label {
    let function = &code[index];
    // The `main` that the compiler makes for tests claims the crate's first line.
    let mut callees = code.callees(elf, function);
    let is_made_up = function.name.text.ends_with("::main") && callees.any(|it| code[it].name.runs_test_table());
    let source = Some(sources.of(index)).filter(|_| !is_made_up).unwrap_or_default();
    let name = function.name.text[..function.name.text.floor_char_boundary(NAME_LIMIT)].to_owned();
    Label { name, file: source.file, line: source.line }
}

#[derive(Clone, Copy, PartialEq)]
enum FirstName {
    /// Any function that shares it should be a copy.
    Whole(Digest),
    /// Other instances of the same generic function may share it.
    Partial(Digest),
    ByContent,
}

impl FirstName {
    fn digest(self) -> Option<Digest> {
        if let FirstName::Whole(name) | FirstName::Partial(name) = self { Some(name) } else { None }
    }
}

fn first_names(code: &Code, links: &Links, sources: &Sources) -> Vec<FirstName> {
    let plain = |(index, function): (usize, &Function)| {
        let (mut name, text) = (Hasher::default(), &function.name.text);
        name.number(function.name.scheme as u64);
        match (function.name.scheme, sources.of(FunctionIndex(index as u32)).arguments) {
            // GCC names a file's initialiser after the first thing in the file.
            _ if text.starts_with("_GLOBAL__sub_I_") => name.bytes(function.symbol.file),
            (Scheme::Legacy, Some(arguments)) => name.bytes(text).digest(arguments),
            // Nobody edits these, and more instances of them come and go with every edit.
            (Scheme::Legacy, None)
                if function.origin == Origin::Literal
                    && function.name.is_standard()
                    && !text.contains("drop_in_place<") =>
            {
                return (FirstName::ByContent, Digest::of(text));
            }
            (Scheme::Legacy, None) => return (FirstName::Partial(name.bytes(text).finish()), Digest::of(text)),
            // A destructor has variants that only their symbols tell apart.
            (Scheme::Cpp, _) => name.bytes(without_copy_numbers(&String::from_utf8_lossy(function.symbol.name))),
            (Scheme::V0 | Scheme::Plain, _) => name.bytes(text),
        };
        (FirstName::Whole(name.finish()), Digest::of(text))
    };
    let (names, texts): (Vec<_>, Vec<_>) = code.functions.par_iter().enumerate().map(plain).unzip();
    // Without generic arguments, its own code and whom it calls are the next best thing.
    let outline = |index: usize| {
        let callees = links.nodes[index].edges.iter().filter_map(|edge| texts.get(edge.to.get()));
        callees.fold(Hasher::default().digest(code.functions[index].scan.code), |all, &it| all.digest(it)).finish()
    };
    let sharers = sharers(&names);
    let mut refined = names.clone();
    for (&name, indexes) in sharers.iter().filter(|it| !code.functions[it.1[0]].name.is_standard()) {
        let with = |more: Digest| Hasher::default().digest(name).digest(more).finish();
        let differ = || indexes.iter().any(|&index| outline(index) != outline(indexes[0]));
        match (code.functions[indexes[0]].name.scheme, names[indexes[0]]) {
            (Scheme::Cpp | Scheme::Plain, _) => indexes
                .iter()
                .for_each(|&it| refined[it] = FirstName::Whole(with(Digest::of(code.functions[it].symbol.file)))),
            (_, FirstName::Partial(_)) if differ() => {
                indexes.iter().for_each(|&it| refined[it] = FirstName::Partial(with(outline(it))))
            }
            _ => {}
        }
    }
    refined
}

/// The functions of each name that more than one has.
type Sharers = FxHashMap<Digest, Vec<usize>>;

fn sharers(names: &[FirstName]) -> Sharers {
    let mut firsts = FxHashMap::with_capacity_and_hasher(names.len(), Default::default());
    let mut sharers = Sharers::default();
    for (index, name) in names.iter().enumerate().filter_map(|(index, name)| Some((index, name.digest()?))) {
        let first = *firsts.entry(name).or_insert(index);
        if first != index {
            sharers.entry(name).or_insert_with(|| vec![first]).push(index);
        }
    }
    sharers
}

/// Names each of [`Links::tokens`] after the first function that leads to it, which outlasts a version bump.
fn name_tokens(names: &[FirstName], sharers: &Sharers, links: &mut Links) {
    if links.tokens.is_empty() {
        return;
    }
    let root = |(index, name): (usize, &FirstName)| match *name {
        FirstName::Partial(name) if sharers.contains_key(&name) => None,
        name => Some((name.digest()?, index)),
    };
    let mut roots: Vec<_> = names.iter().enumerate().filter_map(root).collect();
    roots.sort_unstable();
    let (mut seen, tokens) = (vec![false; links.nodes.len()], FxHashSet::from_iter(links.tokens.iter().copied()));
    roots.iter().for_each(|&(_, function)| seen[function] = true);
    let mut pending = Vec::new();
    for copies in roots.chunk_by(|a, b| a.0 == b.0) {
        let mut label = *Hasher::default().digest(copies[0].0);
        pending.extend(copies.iter().map(|&(_, function)| NodeIndex(function as u32)));
        while let Some(node) = pending.pop() {
            let found = &mut links.nodes[node.get()];
            if tokens.contains(&node) {
                found.content = label.number(1).finish();
            }
            pending
                .extend(found.edges.iter().map(|it| it.to).filter(|to| !std::mem::replace(&mut seen[to.get()], true)));
        }
    }
}

/// Takes the name from functions that share it with a different one. Copies that are all alike keep theirs.
fn settle_shared_names(names: &[FirstName], sharers: &Sharers, links: &Links) -> Vec<Option<Digest>> {
    let mut settled: Vec<_> = names.iter().map(|name| name.digest()).collect();
    sharers.values().flatten().for_each(|&index| settled[index] = None);
    let contents = digests(&links.nodes, &settled, Positions::All);
    for (&name, indexes) in sharers.iter().filter(|(_, all)| all.iter().all(|&it| contents[it] == contents[all[0]])) {
        indexes.iter().for_each(|&index| settled[index] = Some(name));
    }
    settled
}
