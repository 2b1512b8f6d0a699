//! Snapshots of a build, which stay comparable after its files are gone.

use crate::file::Stored;
use crate::impact::History;
use crate::manifest::Manifest;
use crate::{Configuration, Digest, Hasher, ModuleKey, Place, Stamp, TestId, TestKind};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BuildHeader {
    pub stamp: Stamp,
    /// A digest of all its modules.
    pub content: Digest,
    /// A build without a name is kept only as the stored build of its commit.
    pub name: Option<String>,
    pub configuration: Configuration,
    /// A digest of the options that chose which packages and targets were built.
    pub scope: Digest,
    pub commit: Option<String>,
    /// Whether the project's files were exactly those of `commit`.
    pub clean: bool,
    /// Whether it was made from given programs and folders, and so holds only part of the project.
    pub delivered: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Build {
    pub header: BuildHeader,
    pub modules: BTreeMap<ModuleKey, BuiltModule>,
    /// The folders that delivered files were taken from.
    pub origins: Vec<Place>,
    /// The project's files that git does not ignore, and the libraries that its build made.
    pub files: BTreeMap<Place, Digest>,
    /// Its tests, each with the digest of its command.
    pub tests: BTreeMap<TestId, (TestKind, Digest)>,
}

impl Stored for Build {
    const KIND: &'static [u8; 4] = b"BUIL";
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BuiltModule {
    /// A digest of every byte of its file.
    pub file: Digest,
    pub manifest: Manifest,
}

impl Build {
    /// Most of a build is the names of other people's methods. A test's record has those that it needs.
    pub fn without_foreign_names(mut self) -> Build {
        self.modules.values_mut().for_each(|module| module.manifest.table.drop_foreign_names());
        self
    }

    /// Its tests, and those in `history` that no build lists. Delivered files list none.
    pub fn tests_with<'a>(&'a self, history: &'a History) -> BTreeMap<&'a TestId, TestKind> {
        let unlisted = history.tests.iter().filter(|(id, _)| id.is_external() || self.header.delivered);
        let unlisted = unlisted.filter_map(|(id, test)| Some((id, test.results.first()?.kind)));
        self.tests.iter().map(|(id, (kind, _))| (id, *kind)).chain(unlisted).collect()
    }

    /// Its module of that key or, as a delivered copy has another key, the only one whose file has that name.
    pub fn module(&self, key: &ModuleKey) -> Option<&BuiltModule> {
        self.modules.get(key).or_else(|| {
            let mut alike = self.modules.iter().filter(|(other, _)| other.file_stem() == key.file_stem());
            alike.next().filter(|_| alike.next().is_none()).map(|(_, module)| module)
        })
    }
}

/// One digest for a set of modules, given each one's manifest id.
pub fn content_of<'a>(modules: impl IntoIterator<Item = (&'a ModuleKey, Digest)>) -> Digest {
    Digest::unordered(modules.into_iter().map(|(key, id)| Hasher::default().bytes(&key.0).digest(id).finish()))
}
