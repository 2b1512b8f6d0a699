//! Digests of files' contents, remembered by stamp so that an unchanged file is read once.

use crate::stamp::FileStamp;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::RwLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;
use testimpact_schemas::Digest;
use testimpact_schemas::file::{self, Durability, Stored};

/// Past this, the oldest files' entries are dropped.
const MOST_ENTRIES: usize = 200_000;

#[derive(Default, Serialize, Deserialize)]
struct Saved {
    maker: Digest,
    entries: Vec<(FileStamp, Digest)>,
}

impl Stored for Saved {
    const KIND: &'static [u8; 4] = b"DIGS";
}

pub struct FileDigests {
    path: PathBuf,
    maker: Digest,
    /// By the file's identity, so that a new version takes the old one's place.
    known: RwLock<FxHashMap<(u64, u64), (FileStamp, Digest)>>,
    unsaved: AtomicBool,
}

pub fn shorten(hash: blake3::Hash) -> Digest {
    Digest(u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index])))
}

/// A one-way digest, since a small file can be a secret.
pub fn hash_file(path: &Path) -> io::Result<Digest> {
    Ok(shorten(blake3::Hasher::new().update_reader(std::fs::File::open(path)?)?.finalize()))
}

impl FileDigests {
    /// `maker` tells apart the programs and checkouts whose digests differ.
    pub fn load(path: PathBuf, maker: Digest) -> FileDigests {
        let saved = file::read::<Saved>(&path).ok().filter(|saved| saved.maker == maker).unwrap_or_default();
        let known = saved.entries.into_iter().map(|entry| (entry.0.identity, entry)).collect();
        FileDigests { path, maker, known: RwLock::new(known), unsaved: AtomicBool::new(false) }
    }

    /// The digest of the file that has `stamp` now, from memory or else from `compute`.
    pub fn get(&self, stamp: FileStamp, compute: impl FnOnce() -> io::Result<Digest>) -> io::Result<Digest> {
        let known = self.known.read().ok().and_then(|known| known.get(&stamp.identity).copied());
        if let Some((_, digest)) = known.filter(|known| known.0 == stamp) {
            return Ok(digest);
        }
        let settled = stamp.was_settled_at(SystemTime::now());
        let digest = compute()?;
        if let Some(mut known) = self.known.write().ok().filter(|_| settled) {
            known.insert(stamp.identity, (stamp, digest));
            self.unsaved.store(true, Ordering::Relaxed);
        }
        Ok(digest)
    }
}

impl Drop for FileDigests {
    fn drop(&mut self) {
        let Some(known) = self.known.get_mut().ok().filter(|_| self.unsaved.load(Ordering::Relaxed)) else { return };
        let mut entries: Vec<_> = known.values().copied().collect();
        if entries.len() > MOST_ENTRIES {
            entries.sort_unstable_by_key(|entry| std::cmp::Reverse(entry.0.changed_at()));
            entries.truncate(MOST_ENTRIES);
        }
        // Without the cache, the next command only reads more.
        _ = file::write(&self.path, &Saved { maker: self.maker, entries }, Durability::Cache);
    }
}
