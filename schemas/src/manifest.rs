//! The methods of one build of one module.

use crate::file::Packed;
use crate::{Digest, Hasher, MethodId, Place, Root};
use serde::{Deserialize, Serialize};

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

impl Labels {
    /// `None` if the name was not kept.
    pub fn describe(&self, index: usize) -> Option<Described<'_>> {
        let label = self.labels.get(index).filter(|label| !label.name.is_empty())?;
        let file = label.file.and_then(|file| self.files.get(file as usize));
        Some(Described { file, line: label.line, name: &label.name })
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
    methods.binary_search_by_key(&id, |method| method.id).ok()
}
