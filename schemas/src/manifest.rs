//! The methods of one build of one module.

use crate::file::{Packed, decode_borrowed};
use crate::{Digest, Hasher, MethodId, Place, Root};
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// Which source positions a test could have seen. Code is full of them, for panics, and a comment shifts them all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Positions {
    /// Only those that the code uses as plain data.
    #[default]
    Plain,
    /// It read a `Location`: also those passed to functions that may return.
    Passed,
    /// It panicked or took a backtrace.
    All,
}

impl Positions {
    pub const EACH: [Positions; 3] = [Positions::Plain, Positions::Passed, Positions::All];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredMethod", into = "StoredMethod")]
pub struct Method {
    pub id: MethodId,
    /// What the method does, with the positions of each of [`Positions::EACH`].
    pub digests: [Digest; 3],
}

/// The id and the first digest, then how each further digest differs from the one before, which is mostly not at all.
#[derive(Serialize, Deserialize)]
struct StoredMethod([u64; 4]);

impl From<Method> for StoredMethod {
    fn from(Method { id, digests: [plain, passed, all] }: Method) -> StoredMethod {
        StoredMethod([id.0, plain.0, plain.0 ^ passed.0, passed.0 ^ all.0])
    }
}

impl From<StoredMethod> for Method {
    fn from(StoredMethod([id, plain, passed, all]): StoredMethod) -> Method {
        Method { id: MethodId(id), digests: [plain, plain ^ passed, plain ^ passed ^ all].map(Digest) }
    }
}

impl Method {
    pub fn digest(&self, positions: Positions) -> Digest {
        self.digests[positions as usize]
    }
}

/// What people call a method, and where its source is.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Label {
    pub name: String,
    /// An index into [`Labels::files`].
    pub file: Option<u32>,
    pub line: u32,
}

/// One label for each method of a table, in the same order.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Labels {
    pub files: Vec<Place>,
    pub labels: Vec<Label>,
}

/// A method as it is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Described<'a> {
    pub file: Option<&'a Place>,
    pub line: u32,
    pub name: &'a str,
}

/// [`Labels`] for looking up. The names stay where they were unpacked, as few of them are ever wanted.
#[derive(Default)]
pub struct LabelIndex {
    encoded: Vec<u8>,
    files: Vec<Place>,
    labels: Vec<(Range<usize>, Option<u32>, u32)>,
}

impl LabelIndex {
    fn new(encoded: Vec<u8>) -> Option<LabelIndex> {
        type BorrowedLabel<'a> = (&'a [u8], Option<u32>, u32);
        let (files, labels): (Vec<Place>, Vec<BorrowedLabel>) = decode_borrowed(&encoded)?;
        let locate = |(name, file, line): BorrowedLabel| {
            let start = name.as_ptr().addr() - encoded.as_ptr().addr();
            (start..start + name.len(), file, line)
        };
        let labels = labels.into_iter().map(locate).collect();
        Some(LabelIndex { encoded, files, labels })
    }

    /// `None` if the name was not kept.
    pub fn describe(&self, index: usize) -> Option<Described<'_>> {
        let (name, file, line) = self.labels.get(index).filter(|label| !label.0.is_empty())?.clone();
        let file = file.and_then(|file| self.files.get(file as usize));
        Some(Described { file, line, name: str::from_utf8(&self.encoded[name]).ok()? })
    }
}

/// Methods and their labels, each decoded on first use.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MethodTable {
    methods: Packed<Vec<Method>>,
    labels: Packed<Labels>,
}

impl MethodTable {
    pub fn new(methods: &Vec<Method>, labels: &Labels) -> MethodTable {
        MethodTable { methods: Packed::plain(methods), labels: Packed::compressed(labels) }
    }

    /// `None` if the table is unreadable, which callers must take to mean "changed".
    pub fn methods(&self) -> Option<&[Method]> {
        self.methods.get().map(Vec::as_slice)
    }

    /// The methods, for one pass that should not keep them in memory.
    pub fn methods_once(&self) -> Option<Vec<Method>> {
        self.methods.unpack()
    }

    pub(crate) fn drop_foreign_names(&mut self) {
        let Labels { files, mut labels } = self.labels_once();
        let is_foreign = |label: &&mut Label| {
            label.file.and_then(|file| files.get(file as usize)).is_some_and(|file| file.root != Root::Project)
        };
        labels.iter_mut().filter(is_foreign).for_each(|label| *label = Label::default());
        self.labels = Packed::compressed(&Labels { files, labels });
    }

    pub fn label_index(&self) -> LabelIndex {
        self.labels.encoded().and_then(|encoded| LabelIndex::new(encoded.into_owned())).unwrap_or_default()
    }

    /// The labels, for one pass that should not keep them in memory.
    pub fn labels_once(&self) -> Labels {
        self.labels.unpack().unwrap_or_default()
    }
}

/// A whole module. Its methods are sorted by id.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    /// Equal for two manifests exactly when all their methods are.
    pub id: Digest,
    pub table: MethodTable,
}

impl Manifest {
    pub fn new(methods: &Vec<Method>, labels: &Labels) -> Manifest {
        debug_assert!(methods.is_sorted_by(|a, b| a.id < b.id));
        let mut id = Hasher::default();
        for method in methods {
            method.digests.iter().fold(id.number(method.id.0), |id, digest| id.digest(*digest));
        }
        Manifest { id: id.finish(), table: MethodTable::new(methods, labels) }
    }
}

/// The index of `id` in methods that are sorted by id.
pub fn position(methods: &[Method], id: MethodId) -> Option<usize> {
    // Ids are hashes, so their value says nearly where they are.
    let share = |amount: u64| ((u128::from(amount) * methods.len() as u128) >> 64) as usize;
    let first = share(id.0);
    let found = methods.get(first)?.id.0;
    let guess = if found < id.0 { first + share(id.0 - found) } else { first.saturating_sub(share(found - id.0)) };
    let search = |range: Range<usize>| {
        Some(range.start + methods.get(range)?.binary_search_by_key(&id, |method| method.id).ok()?)
    };
    search(guess.saturating_sub(16)..methods.len().min(guess + 16)).or_else(|| search(0..methods.len()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn ids_are_found_however_they_are_spread(ids in prop::collection::btree_set(any::<u64>(), 0..200), shift in 0..64u32, other: u64) {
            let mut ids: Vec<_> = ids.into_iter().map(|id| id >> shift).collect();
            ids.dedup();
            let methods: Vec<_> = ids.iter().map(|&id| Method { id: MethodId(id), digests: [Digest(0); 3] }).collect();
            for id in ids.iter().chain([&other, &0, &u64::MAX]) {
                prop_assert_eq!(position(&methods, MethodId(*id)), ids.iter().position(|it| it == id));
            }
        }
    }
}
