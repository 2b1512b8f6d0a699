//! The empty folders that a worker lends to its tests. Most tests leave them alone, and then they serve the next.

use std::fs::{self, Permissions};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

pub struct LentFolder {
    pub path: PathBuf,
    permissions: Permissions,
}

#[derive(Default)]
pub struct Unused(Vec<LentFolder>);

impl Unused {
    /// An empty folder in `parent`, with a short name that no other has had.
    pub fn lend(&mut self, parent: &Path) -> io::Result<LentFolder> {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        self.0.pop().map(Ok).unwrap_or_else(|| {
            let path = parent.join(format!("{:x}", MADE.fetch_add(1, Ordering::Relaxed)));
            fs::create_dir_all(&path)?;
            Ok(LentFolder { permissions: path.metadata()?.permissions(), path })
        })
    }

    /// Keeps `folder` if it is as it was lent. Otherwise it is the caller's to clear away.
    pub fn take_back(&mut self, folder: LentFolder) -> Option<PathBuf> {
        let is_same = folder.path.symlink_metadata().is_ok_and(|it| it.permissions() == folder.permissions);
        if is_same && folder.path.read_dir().is_ok_and(|mut entries| entries.next().is_none()) {
            self.0.push(folder);
            return None;
        }
        Some(folder.path)
    }
}
