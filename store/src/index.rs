//! The sled index: each test's results, with their roaring bitmaps, under keys that sort by configuration and test.
//!
//! sled can panic or lose data silently when its files are damaged, so it never sees damaged files. A seal outside it
//! holds a digest of those files as we left them; on any mismatch the index is thrown away and rebuilt.

use crate::files::Content;
use crate::{Catalog, FileName, Kind, Trouble};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use testimpact_schemas::file::{self, Durability, Stored};
use testimpact_schemas::impact::{History, Run, TestHistory, TestResult};
use testimpact_schemas::plan::Change;
use testimpact_schemas::{Configuration, Digest, Hasher, Stamp, TestId};

pub(crate) const FOLDER: &str = "index";
/// With larger values, sled 0.34 grows without bound.
const PIECE: usize = 3 * 1024;
const SEGMENT: usize = 128 * 1024;

#[derive(Default, Serialize, Deserialize)]
struct Seal {
    sled_files: Digest,
    /// The size of all keys and values, to tell when sled's files are mostly waste.
    live_bytes: u64,
    catalog: Catalog,
}

impl Stored for Seal {
    const KIND: &'static [u8; 4] = b"SEAL";
}

#[derive(Serialize, Deserialize)]
enum Row {
    Result(TestId, TestResult),
    Reset(TestId, Stamp),
}

/// The configuration, the test, the stamp, the kind of file that the row came from, and the number of the piece.
type Key = [u8; 8 + 8 + 12 + 1 + 3];

enum Rows {
    Unopened(PathBuf),
    Sled(PathBuf, sled::Db),
    /// For a store that cannot be written to.
    Memory(BTreeMap<Key, Vec<u8>>),
}

pub(crate) struct Index {
    pub catalog: Catalog,
    live_bytes: u64,
    sealed: Option<(Digest, Catalog)>,
    rows: Rows,
}

/// A digest of sled's files, and their size.
fn fingerprint(folder: &Path) -> (Digest, u64) {
    let entries =
        [folder.join("sled"), folder.join("sled/blobs")].into_iter().flat_map(|it| it.read_dir()).flatten().flatten();
    let mut size = 0;
    let digests = entries.filter_map(|entry| {
        let bytes = std::fs::read(entry.path()).ok()?;
        size += bytes.len() as u64;
        Some(Hasher::default().bytes(entry.file_name().as_encoded_bytes()).bytes(bytes).finish())
    });
    (Digest::unordered(digests), size)
}

fn key(configuration: &Configuration, test: &TestId, stamp: Stamp, source: Kind) -> Key {
    let test = Hasher::default().bytes(&test.suite).bytes(&test.name).finish();
    let parts = [
        &prefix(configuration)[..],
        &test.0.to_be_bytes(),
        &stamp.nanoseconds.to_be_bytes(),
        &stamp.nonce.to_be_bytes(),
    ];
    let mut key = Key::default();
    key[..28].copy_from_slice(&parts.concat());
    key[28] = source as u8;
    key
}

fn prefix(configuration: &Configuration) -> [u8; 8] {
    Digest::of(&configuration.0).0.to_be_bytes()
}

impl Index {
    /// The index in `store`, or an empty one if that is unsound or knows a file that is no longer `present`.
    pub fn open(store: Option<&Path>, present: &[FileName]) -> Index {
        let empty = |rows| Index { catalog: Catalog::default(), live_bytes: 0, sealed: None, rows };
        let Some(folder) = store.map(|store| store.join(FOLDER)) else { return empty(Rows::Memory(BTreeMap::new())) };
        let seal = file::read::<Seal>(&folder.join("seal")).ok().filter(|seal| {
            let (digest, size) = fingerprint(&folder);
            let compact = size <= 3 * seal.live_bytes + 8 * SEGMENT as u64;
            digest == seal.sled_files
                && compact
                && seal.catalog.files.iter().all(|name| present.binary_search(name).is_ok())
        });
        match seal {
            Some(Seal { sled_files, live_bytes, catalog }) => {
                Index { sealed: Some((sled_files, catalog.clone())), catalog, live_bytes, rows: Rows::Unopened(folder) }
            }
            None if !folder.exists() || std::fs::remove_dir_all(&folder).is_ok() => empty(Rows::Unopened(folder)),
            None => empty(Rows::Memory(BTreeMap::new())),
        }
    }

    fn rows(&mut self) -> sled::Result<&mut Rows> {
        if let Rows::Unopened(folder) = &self.rows {
            let config = sled::Config::new().path(folder.join("sled")).flush_every_ms(None).segment_size(SEGMENT);
            self.rows = Rows::Sled(folder.clone(), config.cache_capacity(32 << 20).open()?);
        }
        Ok(&mut self.rows)
    }

    fn insert(&mut self, rows: impl Iterator<Item = (Key, Row)>) -> sled::Result<()> {
        // In key order, each of sled's pages is written once.
        let mut rows: Vec<_> = rows.collect();
        rows.sort_unstable_by_key(|row| row.0);
        for (mut key, row) in rows {
            for (number, piece) in file::encode(&row).chunks(PIECE).enumerate() {
                key[29..].copy_from_slice(&(number as u32).to_be_bytes()[1..]);
                self.live_bytes += (key.len() + piece.len()) as u64;
                match self.rows()? {
                    Rows::Sled(_, db) => _ = db.insert(key, piece)?,
                    Rows::Memory(map) => _ = map.insert(key, piece.to_vec()),
                    Rows::Unopened(_) => unreachable!("`rows` opens it"),
                }
            }
        }
        Ok(())
    }

    fn add_results(
        &mut self,
        run: &Run,
        results: Vec<(TestId, TestResult)>,
        source: Kind,
    ) -> sled::Result<Vec<Configuration>> {
        self.catalog.runs.insert(run.stamp, run.clone());
        let own = results.into_iter().filter(|(_, result)| result.run == run.stamp);
        self.insert(
            own.map(|(test, result)| (key(&run.configuration, &test, run.stamp, source), Row::Result(test, result))),
        )?;
        Ok(vec![run.configuration.clone()])
    }

    /// Takes in a new file, and returns the configurations that it says something about.
    pub fn apply(&mut self, name: &FileName, content: &Content) -> Result<Vec<Configuration>, Trouble> {
        let touched = match content {
            Content::Impact(impact) => {
                let results = impact
                    .results
                    .unpack()
                    .ok_or_else(|| Trouble::Damaged(*name, "its results are unreadable".into()))?;
                self.add_results(&impact.run, results, Kind::Impact)?
            }
            Content::Build(build) => {
                self.catalog.builds.push(build.header.clone());
                self.catalog.builds.sort_by_key(|header| header.stamp);
                Vec::new()
            }
            Content::Plan(plan) => match &plan.change {
                Change::Results(run, results) => {
                    self.catalog.result_files.insert(*name);
                    self.add_results(run, results.clone(), Kind::Plan)?
                }
                Change::Reset(pairs) => {
                    let row = |(configuration, test): &(_, TestId)| {
                        (key(configuration, test, plan.stamp, Kind::Plan), Row::Reset(test.clone(), plan.stamp))
                    };
                    self.insert(pairs.iter().map(row))?;
                    pairs.iter().map(|pair| pair.0.clone()).collect()
                }
                Change::UseBuild(build) => {
                    self.catalog.choice = self.catalog.choice.take().max(Some((plan.stamp, build.clone())));
                    Vec::new()
                }
            },
        };
        self.catalog.files.insert(*name);
        self.catalog.configurations.extend(touched.iter().cloned());
        Ok(touched)
    }

    /// Forgets one result that came from a file of the given kind.
    pub fn remove(
        &mut self,
        configuration: &Configuration,
        test: &TestId,
        run: Stamp,
        source: Kind,
    ) -> sled::Result<()> {
        let first = key(configuration, test, run, source);
        let Rows::Sled(_, db) = self.rows()? else { return Ok(()) };
        let mut freed = 0;
        for key in db.scan_prefix(&first[..29]).keys() {
            freed += first.len() + db.remove(key?)?.map_or(0, |value| value.len());
        }
        self.live_bytes = self.live_bytes.saturating_sub(freed as u64);
        Ok(())
    }

    pub fn history(&mut self, configuration: &Configuration) -> Result<History, Trouble> {
        let mut history = History::default();
        if !self.catalog.configurations.contains(configuration) {
            return Ok(history);
        }
        let mut row = Vec::new();
        let mut take = |key: &[u8], piece: &[u8]| {
            if key[29..] == [0; 3] && !row.is_empty() {
                add_row(&mut history, &std::mem::take(&mut row));
            }
            row.extend_from_slice(piece);
        };
        let prefix = prefix(configuration);
        match self.rows()? {
            Rows::Sled(_, db) => {
                db.scan_prefix(prefix).try_for_each(|entry| entry.map(|(key, piece)| take(&key, &piece)))?
            }
            Rows::Memory(map) => {
                map.iter().filter(|(key, _)| key.starts_with(&prefix)).for_each(|(key, piece)| take(key, piece))
            }
            Rows::Unopened(_) => unreachable!("`rows` opens it"),
        }
        add_row(&mut history, &row);
        for test in history.tests.values_mut() {
            // Where the plan repeats an impact file's result, the latter sorts later and is kept.
            test.results.reverse();
            test.results.dedup_by_key(|result| result.run);
        }
        let runs = self.catalog.runs.values().filter(|run| run.configuration == *configuration);
        history.runs = runs.map(|run| (run.stamp, run.clone())).collect();
        Ok(history)
    }

    /// Closes sled and seals it. If that fails, the next command rebuilds the index.
    pub fn close(self) -> Catalog {
        let Index { catalog, live_bytes, sealed, rows } = self;
        let folder = match rows {
            Rows::Sled(folder, db) => db.flush().is_ok().then_some(folder),
            Rows::Unopened(folder) => Some(folder).filter(|_| sealed.as_ref().is_none_or(|sealed| sealed.1 != catalog)),
            Rows::Memory(_) => None,
        };
        let Some(folder) = folder else { return catalog };
        let seal = Seal { sled_files: fingerprint(&folder).0, live_bytes, catalog };
        if sealed.is_none_or(|sealed| sealed.0 != seal.sled_files || sealed.1 != seal.catalog) {
            _ = file::write(&folder.join("seal"), &seal, Durability::Cache);
        }
        seal.catalog
    }
}

fn add_row(history: &mut History, bytes: &[u8]) {
    match file::decode(bytes) {
        Ok(Row::Result(test, result)) => {
            // Most tests have one result, and a list would start with room for four.
            let new = || TestHistory { results: Vec::with_capacity(1), reset: None };
            history.tests.entry(test).or_insert_with(new).results.push(result)
        }
        Ok(Row::Reset(test, stamp)) => history.tests.entry(test).or_default().reset = Some(stamp),
        Err(_) => {}
    }
}
