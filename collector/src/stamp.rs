//! A file's identity and version, without reading it.

use serde::{Deserialize, Serialize};
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Includes the time of the last change of status, which, unlike the modification time, no program can set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FileStamp {
    pub identity: (u64, u64),
    pub size: u64,
    modified: (i64, i64),
    changed: (i64, i64),
}

impl FileStamp {
    pub fn new(metadata: &Metadata) -> FileStamp {
        FileStamp {
            identity: (metadata.dev(), metadata.ino()),
            size: metadata.len(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }

    pub fn of(path: &Path) -> Option<FileStamp> {
        path.metadata().ok().as_ref().map(FileStamp::new)
    }

    pub fn changed_at(&self) -> SystemTime {
        UNIX_EPOCH + Duration::new(self.changed.0.max(0) as u64, self.changed.1 as u32)
    }

    /// Whether any write after `moment` is sure to give another stamp. File times advance in ticks: of up to 10 ms, or
    /// 2 s where the file system keeps no fractions.
    pub fn was_settled_at(&self, moment: SystemTime) -> bool {
        let tick = Duration::from_millis(if self.changed.1 == 0 { 2100 } else { 12 });
        self.changed_at() + tick < moment
    }
}
