//! Sharing a store through a folder or S3. Objects are immutable and named by content, so writers need no lock.
//!
//! Each push ends by writing a head: the list of all that its store held, which pruning has already cut to what is
//! useful. A pull reads the newest heads and those of the commits before its own, so it never lists the files.

mod connect;

pub use connect::Address;

use crate::{Catalog, FileName, Kind, Scope, Store, StoreError};
use futures::{StreamExt, TryStreamExt, stream};
use object_store::ObjectStore;
use object_store::path::Path as Key;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::time::Duration;
use testimpact_schemas::file::{self, Durability, FORMAT, Stored};
use testimpact_schemas::{Configuration, Digest, Stamp};

const AT_ONCE: usize = 12;
/// Enough for all the shards of a few pipelines.
const NEWEST_HEADS: usize = 24;
const HEADS_PER_COMMIT: usize = 64;
/// Of the commits that have heads, how many of the nearest count.
const NEAREST_COMMITS: usize = 2;
/// Of the files and heads already taken, how many are remembered so as not to fetch again what was pruned here.
const REMEMBERED: usize = 20_000;
const NANOSECONDS_PER_DAY: u64 = 86_400_000_000_000;

#[derive(Debug, thiserror::Error)]
pub enum RemoteError {
    #[error("the remote's address cannot be used: {0}")]
    Address(&'static str),
    #[error("the remote failed: {0}")]
    Failed(String),
    #[error(transparent)]
    Store(#[from] StoreError),
}

impl From<object_store::Error> for RemoteError {
    fn from(error: object_store::Error) -> RemoteError {
        let root = std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source())
            .last()
            .map(ToString::to_string);
        let text = error.to_string();
        let cause = root.filter(|root| !text.contains(root)).map(|root| format!(": {root}")).unwrap_or_default();
        RemoteError::Failed(connect::without_secrets(text + &cause))
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Head {
    /// Each with the configuration that it is about, if only one, and for a build without a name, its commit.
    files: Vec<(FileName, Option<Configuration>, Option<String>)>,
    outputs: BTreeSet<Digest>,
}

impl Stored for Head {
    const KIND: &'static [u8; 4] = b"HEAD";
}

#[derive(Default, Serialize, Deserialize)]
struct Taken(Vec<Digest>);

impl Stored for Taken {
    const KIND: &'static [u8; 4] = b"TAKN";
}

/// What a checkout can use.
pub struct Wanted<'a> {
    /// Its commit, then those before it.
    pub commits: &'a [String],
    pub configuration: Option<&'a Configuration>,
    pub builds: bool,
}

#[derive(Debug, Default)]
pub struct Transfer {
    pub files: usize,
    pub bytes: u64,
    /// Objects that were damaged, and so left out.
    pub damaged: Vec<String>,
}

pub struct Remote {
    client: Box<dyn ObjectStore>,
    runtime: Option<tokio::runtime::Runtime>,
}

/// Called with the number of files done, and of all.
pub type Progress<'a> = &'a dyn Fn(usize, usize);

fn key(parts: std::fmt::Arguments) -> Key {
    Key::from(format!("v{FORMAT}/{parts}"))
}

impl Remote {
    /// `creates` makes a folder that is not there yet.
    pub fn open(address: &Address, creates: bool) -> Result<Remote, RemoteError> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .map_err(|error| RemoteError::Failed(error.to_string()))?;
        Ok(Remote { client: connect::connect(address, creates)?, runtime: Some(runtime) })
    }

    fn within<T>(&self, limit: Duration, work: impl Future<Output = Result<T, RemoteError>>) -> Result<T, RemoteError> {
        let late = || {
            RemoteError::Failed(format!("it was not done after {limit:?}; TESTIMPACT_REMOTE_TIMEOUT sets that limit"))
        };
        self.runtime
            .as_ref()
            .ok_or_else(late)?
            .block_on(async { tokio::time::timeout(limit, work).await.map_err(|_| late())? })
    }

    /// `None` for an object that is not there, as after it has expired.
    async fn get(&self, key: &Key) -> Result<Option<Vec<u8>>, RemoteError> {
        match self.client.get(key).await {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Ok(found) if found.meta.size > file::SIZE_LIMIT as u64 => Ok(Some(Vec::new())),
            found => Ok(Some(found?.bytes().await?.into())),
        }
    }

    /// Uploads a file unless the remote has it whole. Returns its size if it did.
    async fn put(&self, key: Key, path: std::path::PathBuf) -> Result<Option<u64>, RemoteError> {
        // Another command may have pruned it since.
        let Ok(size) = path.metadata().map(|metadata| metadata.len()) else { return Ok(None) };
        match self.client.head(&key).await {
            Ok(there) if there.size == size => return Ok(None),
            Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
            Err(error) => return Err(error.into()),
        }
        let Ok(bytes) = std::fs::read(path) else { return Ok(None) };
        self.client.put(&key, bytes.into()).await?;
        Ok(Some(size))
    }

    pub fn push(
        &self,
        store: &Store,
        commit: Option<&str>,
        limit: Duration,
        progress: Progress,
    ) -> Result<Transfer, RemoteError> {
        let contents = store.load(Scope::All)?;
        let results =
            contents.histories.values().flat_map(|history| history.tests.values()).flat_map(|test| &test.results);
        let outputs = results.flat_map(|result| &result.outputs).map(|output| output.1).collect();
        let head = Head {
            files: contents.catalog.files.iter().map(|name| describe(name, &contents.catalog)).collect(),
            outputs,
        };
        let files = head.files.iter().map(|(name, ..)| (key(format_args!("files/{name}")), store.path(name)));
        let files: Vec<_> = files
            .chain(head.outputs.iter().map(|it| (key(format_args!("outputs/{it}")), store.output_path(*it))))
            .collect();
        let mut transfer = Transfer { damaged: contents.warnings, ..Transfer::default() };
        self.within(limit, async {
            let total = files.len();
            let mut uploads =
                stream::iter(files).map(|(key, path)| self.put(key, path)).buffer_unordered(AT_ONCE).enumerate();
            while let Some((done, size)) = uploads.next().await {
                size?
                    .into_iter()
                    .for_each(|size| (transfer.files, transfer.bytes) = (transfer.files + 1, transfer.bytes + size));
                progress(done + 1, total);
            }
            // Listings come in ascending order, so times count down.
            let (bytes, now) = (file::seal(&head), Stamp::after(None).nanoseconds);
            let name = format!("{:016x}-{}.head", !now, Digest::of(&bytes));
            let newest = key(format_args!("heads/{:06}/{name}", 999_999 - now / NANOSECONDS_PER_DAY));
            for key in commit.map(|commit| key(format_args!("commits/{commit}/{name}"))).into_iter().chain([newest]) {
                self.client.put(&key, bytes.clone().into()).await?;
            }
            Ok(transfer)
        })
    }

    async fn newest_in(&self, folder: Key, most: usize) -> Result<Vec<Key>, RemoteError> {
        let mut keys: Vec<_> = self.client.list(Some(&folder)).map_ok(|object| object.location).try_collect().await?;
        keys.retain(|key| key.extension() == Some("head"));
        keys.sort();
        keys.truncate(most);
        Ok(keys)
    }

    async fn heads(&self, commits: &[String]) -> Result<Vec<Key>, RemoteError> {
        let mut days = self.client.list_with_delimiter(Some(&key(format_args!("heads")))).await?.common_prefixes;
        days.sort();
        let mut heads = Vec::new();
        for day in days {
            heads.extend(self.newest_in(day, NEWEST_HEADS - heads.len()).await?);
            if heads.len() == NEWEST_HEADS {
                break;
            }
        }
        let listings =
            stream::iter(commits).map(|commit| self.newest_in(key(format_args!("commits/{commit}")), HEADS_PER_COMMIT));
        let nearest =
            listings.buffered(AT_ONCE).try_filter(|heads| std::future::ready(!heads.is_empty())).take(NEAREST_COMMITS);
        heads.extend(nearest.try_concat().await?);
        heads.sort_by(|a, b| a.filename().cmp(&b.filename()));
        heads.dedup_by(|a, b| a.filename() == b.filename());
        Ok(heads)
    }

    /// What was fetched before an error stays, and is whole.
    pub fn pull(
        &self,
        store: &Store,
        wanted: &Wanted,
        limit: Duration,
        progress: Progress,
    ) -> Result<Transfer, RemoteError> {
        let record = store.folder.join(crate::files::TAKEN);
        let mut taken: Taken = file::read(&record).unwrap_or_default();
        let had: BTreeSet<_> =
            taken.0.iter().copied().chain(store.files()?.iter().map(|name| Digest::of(name.to_string()))).collect();
        let mut transfer = Transfer::default();
        let outcome = self.within(limit, async {
            let (mut files, mut outputs) = (BTreeSet::new(), BTreeSet::new());
            let mut heads = stream::iter(self.heads(wanted.commits).await?)
                .map(|key| async move { (self.get(&key).await, key) })
                .buffer_unordered(AT_ONCE);
            while let Some((bytes, key)) = heads.next().await {
                match bytes?.map(|bytes| file::unseal::<Head>(&bytes)) {
                    Some(Ok(head)) => {
                        files.extend(head.files.into_iter().filter(|file| wanted.wants(file)).map(|file| file.0));
                        outputs.extend(head.outputs.into_iter().filter(|&digest| !store.output_path(digest).exists()));
                    }
                    Some(Err(error)) => transfer.damaged.push(format!("cannot read {key}: {error}")),
                    None => {}
                }
            }
            // Newest first, so that a cut transfer cannot bring a pass without the failure that followed it.
            let files: Vec<_> =
                files.into_iter().rev().filter(|name| !had.contains(&Digest::of(name.to_string()))).collect();
            let mut downloads = stream::iter(&files)
                .map(|name| async move { (name, self.get(&key(format_args!("files/{name}"))).await) })
                .buffered(AT_ONCE)
                .enumerate();
            while let Some((done, (name, bytes))) = downloads.next().await {
                progress(done + 1, files.len());
                let Some(bytes) = bytes? else { continue };
                match store.accept(name.kind, &bytes, name.to_string().as_ref()) {
                    Err(error @ StoreError::File { .. }) => transfer.damaged.push(error.to_string()),
                    accepted => {
                        (transfer.files, transfer.bytes) =
                            (transfer.files + usize::from(accepted?), transfer.bytes + bytes.len() as u64);
                        taken.0.push(Digest::of(name.to_string()));
                    }
                }
            }
            let mut downloads = stream::iter(outputs)
                .map(|digest| async move { self.get(&key(format_args!("outputs/{digest}"))).await })
                .buffer_unordered(AT_ONCE);
            while let Some(bytes) = downloads.next().await {
                bytes?.map(|bytes| store.accept_output(&bytes)).transpose()?;
            }
            Ok(())
        });
        if transfer.files > 0 {
            taken.0.drain(..taken.0.len().saturating_sub(REMEMBERED));
            // Without it, a pruned file is only fetched again.
            _ = file::write(&record, &taken, Durability::Cache);
        }
        outcome.map(|()| transfer)
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        // A folder on a stalled mount must not hold us up.
        self.runtime.take().into_iter().for_each(tokio::runtime::Runtime::shutdown_background);
    }
}

impl Wanted<'_> {
    fn wants(&self, (name, configuration, commit): &(FileName, Option<Configuration>, Option<String>)) -> bool {
        self.configuration.zip(configuration.as_ref()).is_none_or(|(own, other)| own == other)
            && (name.kind != Kind::Build
                || (self.builds && commit.as_ref().is_none_or(|commit| self.commits.contains(commit))))
    }
}

fn describe(name: &FileName, catalog: &Catalog) -> (FileName, Option<Configuration>, Option<String>) {
    match catalog.builds.iter().find(|build| build.stamp == name.stamp && build.name.is_none()) {
        Some(build) => (*name, Some(build.configuration.clone()), build.commit.clone()),
        None => (*name, catalog.runs.get(&name.stamp).map(|run| run.configuration.clone()), None),
    }
}
