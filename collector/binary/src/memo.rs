//! Spares an analysis the demangling and decoding that one of an earlier build has done. It changes no result: a name is
//! found by its symbol, and a scan is checked against the function's bytes.

use crate::names::Name;
use crate::outline::FunctionIndex;
use crate::x86::scan::{Scan, Scratch, Subject, Template, scan};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::cell::RefCell;
use std::sync::OnceLock;
use testimpact_schemas::Digest;
use thread_local::ThreadLocal;

/// A smaller module is analysed in about the time that its notes would take to write.
const FEWEST_FUNCTIONS: usize = 4000;
/// Notes are written again when they lack one function in this many.
const OUTDATED: usize = 16;

/// What is kept between builds.
#[derive(Default, Serialize, Deserialize)]
pub struct Notes {
    /// By [`Keys::stem`].
    names: FxHashMap<Digest, Name>,
    /// In the order of their first use, which is kind to the cache.
    templates: Vec<Template>,
    /// For each [`Keys::symbol`], an index into `templates`.
    places: FxHashMap<Digest, u32>,
}

/// Notes in the making. Functions with one fingerprint share a template.
#[derive(Default)]
struct Draft {
    notes: Notes,
    by_fingerprint: FxHashMap<Digest, u32>,
    /// Of each name that was asked for.
    stems: Vec<Digest>,
}

impl Draft {
    fn add(&mut self, symbol: Digest, fingerprint: Digest, make: impl FnOnce() -> Template) {
        let Notes { templates, places, .. } = &mut self.notes;
        let place = self.by_fingerprint.entry(fingerprint).or_insert_with(|| {
            templates.push(make());
            templates.len() as u32 - 1
        });
        places.insert(symbol, *place);
    }
}

/// The digests that a function is looked up by.
#[derive(Clone, Copy)]
pub struct Keys {
    /// Of its symbol without the hash that ends it.
    pub stem: Digest,
    pub symbol: Digest,
}

impl Keys {
    pub fn without_hash(symbol: Digest) -> Keys {
        Keys { stem: symbol, symbol }
    }
}

/// Serves one analysis. The default knows nothing, and spends no time on learning.
#[derive(Default)]
pub struct Memo {
    known: Notes,
    learns: bool,
    learnt: ThreadLocal<RefCell<Draft>>,
    /// Each function's keys, and its place among the known templates.
    functions: OnceLock<(Vec<Keys>, Vec<Option<u32>>)>,
}

impl Memo {
    pub fn new(known: Notes) -> Memo {
        Memo { known, learns: true, ..Memo::default() }
    }

    /// Takes the keys of each of the module's functions.
    pub(crate) fn start(&self, keys: Vec<Keys>) -> &[Keys] {
        // In a loop of their own, the cache misses overlap.
        let places = keys.par_iter().map(|keys| self.known.places.get(&keys.symbol).copied()).collect();
        &self.functions.get_or_init(|| (keys, places)).0
    }

    fn learn(&self, add: impl FnOnce(&mut Draft, &[Keys])) {
        if let Some((keys, _)) = self.functions.get().filter(|(keys, _)| self.learns && keys.len() >= FEWEST_FUNCTIONS)
        {
            add(&mut self.learnt.get_or_default().borrow_mut(), keys);
        }
    }

    /// `stem` is as in [`Keys`].
    pub(crate) fn name(&self, stem: Digest, symbol: &[u8]) -> Name {
        self.learn(|draft, _| draft.stems.push(stem));
        self.known.names.get(&stem).cloned().unwrap_or_else(|| {
            let name = Name::new(symbol);
            self.learn(|draft, _| _ = draft.notes.names.insert(stem, name.clone()));
            name
        })
    }

    pub(crate) fn scan<'a>(&self, function: FunctionIndex, subject: &Subject, scratch: &'a mut Scratch) -> Scan<'a> {
        let place = self.functions.get().and_then(|(_, places)| places[function.get()]);
        let fitted = place.and_then(|place| self.known.templates[place as usize].fit(subject, scratch));
        let found = fitted.unwrap_or_else(|| {
            let found = scan(subject, scratch);
            self.learn(|draft, keys| {
                let Some(fingerprint) = subject.fingerprint_of_scan(scratch) else { return };
                draft.add(keys[function.get()].symbol, fingerprint, || {
                    Template::of(fingerprint, subject, &found, scratch)
                });
            });
            found
        });
        found.with_references(scratch.references())
    }

    /// Notes on just the analysed module, unless the known ones are still good.
    pub fn revised(self) -> Option<Notes> {
        let Memo { known: mut all, learnt, functions, .. } = self;
        let (learnt, stems): (Vec<_>, Vec<_>) =
            learnt.into_iter().map(RefCell::into_inner).map(|it| (it.notes, it.stems)).unzip();
        let lacking = learnt.iter().map(|notes| notes.places.len() + notes.names.len()).sum::<usize>();
        let (functions, _) = functions.into_inner().filter(|(keys, _)| lacking * OUTDATED > keys.len())?;
        for Notes { names, templates, places } in learnt {
            all.names.extend(names);
            all.places.extend(places.into_iter().map(|(symbol, place)| (symbol, place + all.templates.len() as u32)));
            all.templates.extend(templates);
        }
        let mut used = Draft::default();
        used.notes.names.extend(stems.iter().flatten().filter_map(|stem| all.names.remove_entry(stem)));
        for Keys { symbol, .. } in functions {
            if let Some(template) = all.places.get(&symbol).map(|&place| &all.templates[place as usize]) {
                used.add(symbol, template.fingerprint, || template.clone());
            }
        }
        Some(used.notes)
    }
}
