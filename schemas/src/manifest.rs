//! The methods of one build of one module.

use crate::file::Packed;
use crate::labels::{Labels, PackedLabels};
use crate::{Digest, Hasher, MethodId};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::sync::{Arc, OnceLock};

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

/// Methods and their labels, each decoded on first use.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MethodTable {
    methods: Packed<Vec<Method>>,
    labels: PackedLabels,
}

impl MethodTable {
    pub fn new(methods: &Vec<Method>, labels: &Labels) -> MethodTable {
        MethodTable { methods: Packed::plain(methods), labels: PackedLabels::Stored(labels.pack()) }
    }

    /// `None` if the table is unreadable, which callers must take to mean "changed".
    pub fn methods(&self) -> Option<&[Method]> {
        self.methods.get().map(Vec::as_slice)
    }

    /// A copy of the methods, for one pass. It leaves those read from a file packed.
    pub fn methods_once(&self) -> Option<Vec<Method>> {
        self.methods.share().map(Arc::unwrap_or_clone)
    }

    pub(crate) fn drop_foreign_names(&mut self) {
        let mut labels = Arc::unwrap_or_clone(self.labels());
        labels.drop_foreign_names();
        self.labels = PackedLabels::Stored(labels.pack());
    }

    /// Those read from a file are unpacked at each call.
    pub fn labels(&self) -> Arc<Labels> {
        self.labels.unpack().unwrap_or_default()
    }
}

/// A whole module. Its methods are sorted by id.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    /// Equal for two manifests exactly when all their methods are.
    pub id: Digest,
    pub table: MethodTable,
    /// Where the methods of each [`bucket`] start, then their count.
    #[serde(skip)]
    buckets: OnceLock<Vec<u32>>,
}

/// Ids are hashes, so this spreads them evenly over `count` buckets, in their order.
fn bucket(id: MethodId, count: usize) -> usize {
    ((u128::from(id.0) * count as u128) >> 64) as usize
}

impl Manifest {
    pub fn new(methods: Vec<Method>, labels: Labels) -> Manifest {
        debug_assert!(methods.is_sorted_by(|a, b| a.id < b.id));
        let mut id = Hasher::default();
        for method in &methods {
            method.digests.iter().fold(id.number(method.id.0), |id, digest| id.digest(*digest));
        }
        let labels = PackedLabels::Shared(Packed::deferred_compressed(labels));
        let table = MethodTable { methods: Packed::deferred(methods), labels };
        Manifest { id: id.finish(), table, buckets: OnceLock::new() }
    }

    /// The method that has `id`, and its index. A search among them all would miss the cache at each step.
    pub fn find(&self, id: MethodId) -> Option<(usize, &Method)> {
        let methods = self.table.methods()?;
        let count = methods.len() / 2 + 1;
        let buckets = self.buckets.get_or_init(|| {
            let mut starts = vec![0; count + 1];
            methods.iter().for_each(|method| starts[bucket(method.id, count) + 1] += 1);
            (1..=count).for_each(|index| starts[index] += starts[index - 1]);
            starts
        });
        let [start, end] = [0, 1].map(|next| buckets[bucket(id, count) + next] as usize);
        let index = start + methods[start..end].binary_search_by_key(&id, |method| method.id).ok()?;
        Some((index, &methods[index]))
    }
}

/// For `#[serde(with)]` in a cache, whose layout is free: it spares spelling out each name for every method that has it.
pub mod cached {
    use super::*;

    pub fn serialize<S: Serializer>(Manifest { id, table, .. }: &Manifest, serializer: S) -> Result<S::Ok, S::Error> {
        (id, &table.methods, table.labels.shared()).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Manifest, D::Error> {
        let (id, methods, labels) = Deserialize::deserialize(deserializer)?;
        let table = MethodTable { methods, labels: PackedLabels::Shared(labels) };
        Ok(Manifest { id, table, buckets: OnceLock::new() })
    }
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
            let manifest = Manifest::new(methods, Labels::default());
            for id in ids.iter().chain([&other, &0, &u64::MAX]) {
                prop_assert_eq!(manifest.find(MethodId(*id)).map(|it| it.0), ids.iter().position(|it| it == id));
            }
        }
    }
}
