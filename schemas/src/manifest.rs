//! The methods of one build of one module.

use crate::file::Packed;
use crate::{Digest, Hasher, MethodId, Place};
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
pub struct Method {
    pub id: MethodId,
    /// What the method does, with the positions of each of [`Positions::EACH`].
    pub digests: [Digest; 3],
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
    pub fn describe(&self, index: usize) -> Option<Described<'_>> {
        let label = self.labels.get(index)?;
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
