//! Gives each function an identity that survives other edits, and a digest.
//!
//! Any naming is safe, provided that two functions which behave differently never share a name within one build:
//! otherwise a call that moves between them would go unseen. Names only decide how few methods an edit changes.
//! So functions that still share a name and differ go by their content instead, as data does.

use crate::functions::Code;
use crate::graph::{Digests, NodeIndex};
use crate::links::{Links, Referrers};
use crate::names::{Name, Scheme, without_copy_numbers};
use crate::origins::Origin;
use crate::outline::FunctionIndex;
use crate::sources::Sources;
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use testimpact_schemas::manifest::{Method, Positions};
use testimpact_schemas::{Digest, Hasher, MethodId};

pub struct Methods {
    /// Sorted by id, so the rest of the module comes first.
    pub methods: Vec<Method>,
    /// For each method after that one, the function that it takes its label from.
    pub models: Vec<FunctionIndex>,
    /// For each function, its index in `methods`. Identical copies share one.
    pub of_function: Vec<u32>,
}

/// The functions' names before any digest is known.
pub struct Naming {
    names: Vec<FirstName>,
    sharers: Sharers,
}

impl Naming {
    pub fn new(code: &Code, links: &Links, sources: &Sources) -> Naming {
        let mut names = first_names(code, sources);
        let shared = sharers(&names, 0..names.len());
        refine(&mut names, &shared, code, links);
        Naming { sharers: sharers(&names, shared.into_values().flatten()), names }
    }

    pub fn methods(&self, links: &Links) -> Methods {
        let names = settle_shared_names(&self.names, &self.sharers, links);
        let levels: Vec<_> = Positions::EACH.par_iter().map(|&it| Digests::of_all(&links.nodes, &names, it)).collect();
        let of_node = |node: usize| [0, 1, 2].map(|level| levels[level].get(node));
        let method = |(index, name): (usize, &Option<Digest>)| {
            let digests = of_node(index);
            Method { id: MethodId(name.unwrap_or(digests[0]).0.max(1)), digests }
        };
        let own: Vec<_> = names.par_iter().enumerate().map(method).collect();
        let mut order: Vec<_> = own.iter().zip(0..).map(|(it, index)| (it.id, FunctionIndex(index))).collect();
        order.par_sort_unstable_by_key(|it| it.0);
        let mut order: Vec<_> = order.par_iter().map(|&(_, function)| (own[function.get()], function)).collect();

        let rest = [0, 1, 2].map(|level| {
            let strays = Digest::unordered(links.strays.iter().map(|stray| levels[level].get(stray.get())));
            Hasher::default().digest(levels[level].get(links.rest.get())).digest(strays).finish()
        });
        let (mut methods, mut models) = (Vec::with_capacity(own.len() + 1), Vec::with_capacity(own.len()));
        methods.push(Method { id: MethodId::REST, digests: rest });
        let mut of_function = vec![0; own.len()];
        for copies in order.chunk_by_mut(|a, b| a.0.id == b.0.id) {
            copies.sort_unstable_by_key(|copy| (copy.0.digests, copy.1));
            let distinct = |level: usize| {
                let alike = copies.chunk_by(move |a, b| a.0.digests[level] == b.0.digests[level]);
                Digest::unordered(alike.map(|alike| alike[0].0.digests[level]))
            };
            copies.iter().for_each(|copy| of_function[copy.1.get()] = methods.len() as u32);
            methods.push(Method { digests: [0, 1, 2].map(distinct), ..copies[0].0 });
            models.push(copies[0].1);
        }
        Methods { methods, models, of_function }
    }

    /// Names each of [`Links::tokens`] after the first function that leads to it, which outlasts a version bump.
    pub fn name_tokens(&self, links: &mut Links, referrers: &Referrers) {
        let root_name = |node: NodeIndex| match *self.names.get(node.get())? {
            FirstName::Partial(name) if self.sharers.contains_key(&name) => None,
            name => name.digest(),
        };
        let tokens = FxHashSet::from_iter(links.tokens.iter().copied());
        let (mut on_the_way, mut pending, mut roots) = (tokens.clone(), links.tokens.clone(), FxHashSet::default());
        while let Some(node) = pending.pop() {
            for from in referrers.direct(node) {
                match root_name(from) {
                    Some(name) => _ = roots.insert((name, from)),
                    None => pending.extend(on_the_way.insert(from).then_some(from)),
                }
            }
        }
        let mut roots = Vec::from_iter(roots);
        roots.sort_unstable();
        for copies in roots.chunk_by(|a, b| a.0 == b.0) {
            let mut label = *Hasher::default().digest(copies[0].0);
            pending.extend(copies.iter().map(|&(_, function)| function));
            while let Some(node) = pending.pop() {
                let found = &mut links.nodes[node.get()];
                if tokens.contains(&node) {
                    found.content = label.number(1).finish();
                }
                pending.extend(found.edges.iter().map(|it| it.to).filter(|to| on_the_way.remove(to)));
            }
        }
    }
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

/// What the functions that share a [`Name`] have in common, worked out once.
#[derive(Clone, Copy)]
struct Stem {
    scheme: Hasher,
    /// `scheme`, and then the name's text.
    text: Hasher,
    is_initialiser: bool,
    is_library_code: bool,
}

impl Stem {
    fn of(name: &Name) -> Stem {
        let mut hasher = Hasher::default();
        Stem {
            scheme: *hasher.number(name.scheme as u64),
            text: *hasher.bytes(&name.text),
            is_initialiser: name.text.starts_with("_GLOBAL__sub_I_"),
            is_library_code: name.is_standard() && !name.text.contains("drop_in_place<"),
        }
    }
}

fn first_names(code: &Code, sources: &Sources) -> Vec<FirstName> {
    let stems: Vec<_> = code.outline.names.distinct.par_iter().map(Stem::of).collect();
    let first = |index: FunctionIndex| {
        let function = &code[index];
        let Stem { mut scheme, mut text, is_initialiser, is_library_code } = stems[code.outline.names.number(index)];
        let name = match (function.name.scheme, sources.of(index).arguments) {
            // GCC names a file's initialiser after the first thing in the file.
            _ if is_initialiser => scheme.bytes(function.symbol.file),
            (Scheme::Legacy, Some(arguments)) => text.digest(arguments),
            // Nobody edits these, and more instances of them come and go with every edit.
            (Scheme::Legacy, None) if function.origin == Origin::Literal && is_library_code => {
                return FirstName::ByContent;
            }
            (Scheme::Legacy, None) => return FirstName::Partial(text.finish()),
            // A destructor has variants that only their symbols tell apart.
            (Scheme::Cpp, _) => scheme.bytes(without_copy_numbers(&String::from_utf8_lossy(function.symbol.name))),
            (Scheme::V0 | Scheme::Plain, _) => &mut text,
        };
        FirstName::Whole(name.finish())
    };
    code.par_indexes().map(first).collect()
}

/// Tells apart the functions that share a name by what else they have that outlasts an edit.
fn refine(names: &mut [FirstName], sharers: &Sharers, code: &Code, links: &Links) {
    // Without generic arguments, its own code and whom it calls are the next best thing.
    let outline = |index: usize| {
        let callees = links.nodes[index].edges.iter().filter(|edge| edge.to.get() < code.functions.len());
        let texts = callees.map(|edge| Digest::of(&code.name(FunctionIndex(edge.to.0)).text));
        texts.fold(Hasher::default().digest(code.functions[index].scan.code), |all, it| all.digest(it)).finish()
    };
    for (&name, indexes) in sharers.iter().filter(|it| !code.functions[it.1[0]].name.is_standard()) {
        let with = |more: Digest| Hasher::default().digest(name).digest(more).finish();
        match (code.functions[indexes[0]].name.scheme, names[indexes[0]]) {
            (Scheme::Cpp | Scheme::Plain, _) => indexes
                .iter()
                .for_each(|&it| names[it] = FirstName::Whole(with(Digest::of(code.functions[it].symbol.file)))),
            (_, FirstName::Partial(_)) => {
                let outlines: Vec<_> = indexes.iter().map(|&index| outline(index)).collect();
                if outlines.iter().any(|&it| it != outlines[0]) {
                    indexes
                        .iter()
                        .zip(outlines)
                        .for_each(|(&it, outline)| names[it] = FirstName::Partial(with(outline)));
                }
            }
            _ => {}
        }
    }
}

/// The functions of each name that more than one has.
type Sharers = FxHashMap<Digest, Vec<usize>>;

fn sharers(names: &[FirstName], among: impl Iterator<Item = usize>) -> Sharers {
    let mut firsts = FxHashMap::with_capacity_and_hasher(among.size_hint().0, Default::default());
    let mut sharers = Sharers::default();
    for (index, name) in among.filter_map(|index| Some((index, names[index].digest()?))) {
        let first = *firsts.entry(name).or_insert(index);
        if first != index {
            sharers.entry(name).or_insert_with(|| vec![first]).push(index);
        }
    }
    sharers
}

/// Takes the name from functions that share it with a different one. Copies that are all alike keep theirs.
fn settle_shared_names(names: &[FirstName], sharers: &Sharers, links: &Links) -> Vec<Option<Digest>> {
    let mut settled: Vec<_> = names.iter().map(|name| name.digest()).collect();
    sharers.values().flatten().for_each(|&index| settled[index] = None);
    let contents = Digests::new(&links.nodes, &settled, Positions::All, sharers.values().flatten().copied());
    let are_alike = |all: &[usize]| all.iter().all(|&it| contents.get(it) == contents.get(all[0]));
    for (&name, indexes) in sharers.iter().filter(|(_, all)| are_alike(all)).collect::<Vec<_>>() {
        indexes.iter().for_each(|&index| settled[index] = Some(name));
    }
    settled
}
