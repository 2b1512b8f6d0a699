//! The store: immutable files that are the truth, and a sled index over them that can always be rebuilt.

mod catalog;
mod files;
mod index;
mod join;
mod prune;
pub mod remote;

pub use catalog::Catalog;
pub use files::{FileName, Kind};

use files::Content;
use index::Index;
use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use testimpact_schemas::build::{Build, BuildHeader};
use testimpact_schemas::file::{self, Durability, FileError, Stored};
use testimpact_schemas::impact::{Evidence, History, ImpactFile, TestResult};
use testimpact_schemas::plan::{Change, PlanChange};
use testimpact_schemas::{Configuration, Digest, Stamp, TestId};

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("cannot {action} {}: {source}", path.display())]
    Io { action: &'static str, path: PathBuf, source: io::Error },
    #[error("cannot read {}: {source}", path.display())]
    File { path: PathBuf, source: FileError },
}

fn failed(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> StoreError + use<> {
    let path = path.to_owned();
    move |source| StoreError::Io { action, path, source }
}

#[derive(Clone, Debug)]
pub struct Store {
    pub folder: PathBuf,
}

/// What the store held at one moment.
#[derive(Debug, Default)]
pub struct Contents {
    pub catalog: Catalog,
    pub histories: BTreeMap<Configuration, History>,
    /// Damage that was found and dealt with.
    pub warnings: Vec<String>,
}

/// Which histories to load.
#[derive(Clone, Copy)]
pub enum Scope<'a> {
    None,
    One(&'a Configuration),
    All,
}

impl Store {
    pub fn new(folder: PathBuf) -> Store {
        Store { folder }
    }

    /// Makes the folder, which hides itself from git.
    pub fn create(&self) -> Result<(), StoreError> {
        let ignore = self.folder.join(".gitignore");
        if ignore.exists() {
            Ok(())
        } else {
            file::write_bytes(&ignore, b"*\n", Durability::Durable).map_err(failed("write", &ignore))
        }
    }

    /// Waits for other commands to leave the index alone. `None` if the store cannot be written to.
    fn lock(&self) -> Option<File> {
        let file = File::options().create(true).write(true).truncate(false).open(self.folder.join("lock")).ok()?;
        file.lock().ok().map(|()| file)
    }

    /// A stamp that sorts after everything stored.
    pub fn next_stamp(&self) -> Stamp {
        Stamp::after(self.files().unwrap_or_default().into_iter().map(|name| name.stamp).max())
    }

    pub fn load(&self, scope: Scope) -> Result<Contents, StoreError> {
        if !self.folder.exists() {
            return Ok(Contents::default());
        }
        let lock = self.lock();
        self.load_locked(scope, lock.is_some())
    }

    fn load_locked(&self, scope: Scope, mut writable: bool) -> Result<Contents, StoreError> {
        let mut damaged = Vec::new();
        let mut warnings = Vec::new();
        loop {
            match self.try_load(scope, writable, &damaged) {
                Ok(contents) => return Ok(Contents { warnings, ..contents }),
                Err(Trouble::Index) => writable = false,
                Err(Trouble::Store(error)) => return Err(error),
                Err(Trouble::Damaged(name, cause)) => {
                    warnings.push(self.set_aside(&name, &cause));
                    damaged.push(name);
                }
            }
        }
    }

    fn try_load(&self, scope: Scope, writable: bool, damaged: &[FileName]) -> Result<Contents, Trouble> {
        let mut present = self.files()?;
        present.retain(|name| !damaged.contains(name));
        let mut index = Index::open(writable.then_some(self.folder.as_path()), &present);
        let new: Vec<_> = present.iter().filter(|name| !index.catalog.files.contains(name)).collect();
        let mut touched = std::collections::BTreeSet::new();
        for name in &new {
            touched.extend(index.apply(name, &self.read_any(name)?)?);
        }
        let wanted: Vec<_> = match scope {
            Scope::None => Vec::new(),
            Scope::One(configuration) => vec![configuration.clone()],
            Scope::All => index.catalog.configurations.iter().cloned().collect(),
        };
        let mut histories = BTreeMap::new();
        for configuration in touched.iter().filter(|_| writable).chain(&wanted) {
            if !histories.contains_key(configuration) {
                let mut history = index.history(configuration)?;
                if writable && touched.contains(configuration) {
                    prune::prune_results(self, &mut index, configuration, &mut history)?;
                }
                histories.insert(configuration.clone(), history);
            }
        }
        if writable && !new.is_empty() {
            prune::prune_others(self, &mut index);
        }
        let catalog = index.close();
        histories.retain(|configuration, _| wanted.contains(configuration));
        for history in histories.values_mut() {
            let results = history.tests.values().flat_map(|test| &test.results);
            let runs: std::collections::BTreeSet<_> =
                results.filter(|it| it.record().is_some()).map(|it| it.run).collect();
            for name in catalog.files.iter().filter(|name| name.kind == Kind::Impact && runs.contains(&name.stamp)) {
                if let Content::Impact(impact) = self.read_any(name)? {
                    history.tables.insert(name.stamp, impact.tables);
                }
            }
        }
        Ok(Contents { catalog, histories, warnings: Vec::new() })
    }

    fn add<T: Stored>(&self, kind: Kind, stamp: Stamp, value: &T) -> Result<FileName, StoreError> {
        self.create()?;
        let bytes = file::seal(value);
        let name = FileName::of(kind, stamp, &bytes);
        let path = self.path(&name);
        file::write_bytes(&path, &bytes, Durability::Durable).map_err(failed("write", &path))?;
        Ok(name)
    }

    pub fn add_impact(&self, impact: &ImpactFile) -> Result<(), StoreError> {
        let results = impact.results.unpack().unwrap_or_default();
        let failures: Vec<_> = results.into_iter().filter(|(_, result)| !result.passed()).collect();
        if !failures.is_empty() {
            self.add(
                Kind::Plan,
                impact.run.stamp,
                &PlanChange { stamp: impact.run.stamp, change: Change::Results(impact.run.clone(), failures) },
            )?;
        }
        self.add(Kind::Impact, impact.run.stamp, impact).map(drop)
    }

    /// Keeps a role's part of a run, which means nothing here, for another machine to import.
    pub fn add_part(&self, part: &ImpactFile) -> Result<PathBuf, StoreError> {
        let bytes = file::seal(part);
        let path = self.folder.join("parts").join(FileName::of(Kind::Impact, part.run.stamp, &bytes).to_string());
        file::write_bytes(&path, &bytes, Durability::Durable).map_err(failed("write", &path))?;
        Ok(path)
    }

    pub fn add_change(&self, change: Change) -> Result<(), StoreError> {
        let stamp = self.next_stamp();
        self.add(Kind::Plan, stamp, &PlanChange { stamp, change }).map(drop)
    }

    pub fn add_build(&self, build: &Build) -> Result<(), StoreError> {
        self.add(Kind::Build, build.header.stamp, build).map(drop)
    }

    pub fn build(&self, catalog: &Catalog, header: &BuildHeader) -> Result<Build, StoreError> {
        let name = catalog.files.iter().find(|name| name.kind == Kind::Build && name.stamp == header.stamp);
        let path = name.map_or(self.folder.clone(), |name| self.path(name));
        file::read(&path).map_err(|source| StoreError::File { path, source })
    }

    /// Writes the given results of one run to the plan, without their records, so that their states outlast the run.
    fn keep_states(
        &self,
        history: &History,
        run: Stamp,
        results: Vec<(TestId, TestResult)>,
    ) -> Result<Option<(FileName, Content)>, StoreError> {
        let forget = |(id, result): (TestId, TestResult)| match result.evidence {
            Evidence::Record(_) => (id, TestResult { evidence: Evidence::Forgotten, outputs: Vec::new(), ..result }),
            _ => (id, result),
        };
        let Some(run) = history.runs.get(&run).filter(|_| !results.is_empty()) else { return Ok(None) };
        let change = PlanChange {
            stamp: run.stamp,
            change: Change::Results(run.clone(), results.into_iter().map(forget).collect()),
        };
        Ok(Some((self.add(Kind::Plan, run.stamp, &change)?, Content::Plan(change))))
    }

    /// Forgets every record. The plan and named builds stay. Returns how many impact files went.
    pub fn clean(&self) -> Result<usize, StoreError> {
        if !self.folder.exists() {
            return Ok(0);
        }
        let _lock = self.lock();
        let contents = self.load_locked(Scope::All, false)?;
        for history in contents.histories.values() {
            for (run, results) in prune::states_by_run(history) {
                self.keep_states(history, run, results)?;
            }
        }
        // With this gone, a pull fetches the records again.
        _ = std::fs::remove_file(self.folder.join(files::TAKEN));
        let unnamed =
            |name: &FileName| contents.catalog.builds.iter().any(|it| it.stamp == name.stamp && it.name.is_none());
        let doomed = contents
            .catalog
            .files
            .iter()
            .filter(|name| name.kind == Kind::Impact || (name.kind == Kind::Build && unnamed(name)));
        for path in doomed.map(|name| self.path(name)) {
            std::fs::remove_file(&path).map_err(failed("remove", &path))?;
        }
        for folder in [index::FOLDER, files::DAMAGED, files::OUTPUTS]
            .map(|name| self.folder.join(name))
            .iter()
            .filter(|it| it.exists())
        {
            std::fs::remove_dir_all(folder).map_err(failed("remove", folder))?;
        }
        Ok(contents.catalog.files.iter().filter(|name| name.kind == Kind::Impact).count())
    }

    /// Where tests' outputs are kept, each under its digest.
    pub fn outputs(&self) -> PathBuf {
        self.folder.join(files::OUTPUTS)
    }

    pub fn accept_output(&self, bytes: &[u8]) -> Result<(), StoreError> {
        let path = self.output_path(Digest::of(bytes));
        self.create()?;
        file::write_bytes(&path, bytes, Durability::Durable).map_err(failed("write", &path))
    }

    /// Removes the tests' outputs, and says how many there were.
    pub fn clean_outputs(&self) -> Result<usize, StoreError> {
        let Ok(count) = self.outputs().read_dir().map(Iterator::count) else { return Ok(0) };
        std::fs::remove_dir_all(self.outputs()).map_err(failed("remove", &self.outputs()))?;
        Ok(count)
    }

    pub fn output_path(&self, digest: Digest) -> PathBuf {
        self.outputs().join(digest.to_string())
    }
}

/// Why one attempt to load the store stopped.
enum Trouble {
    /// sled failed, as on a full disk. The next attempt does without it.
    Index,
    Damaged(FileName, String),
    Store(StoreError),
}

impl From<StoreError> for Trouble {
    fn from(error: StoreError) -> Trouble {
        Trouble::Store(error)
    }
}

impl From<sled::Error> for Trouble {
    fn from(_: sled::Error) -> Trouble {
        Trouble::Index
    }
}
