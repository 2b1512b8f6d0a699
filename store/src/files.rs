//! The store's immutable files. Each is named by its stamp and its content, so two writers never collide.

use crate::{Store, StoreError, Trouble, failed};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::path::{Path, PathBuf};
use testimpact_schemas::build::Build;
use testimpact_schemas::file::{self, Durability, FileError};
use testimpact_schemas::impact::ImpactFile;
use testimpact_schemas::plan::PlanChange;
use testimpact_schemas::{Digest, Stamp};

pub(crate) const DAMAGED: &str = "damaged";
pub(crate) const TAKEN: &str = "pulled";
pub(crate) const OUTPUTS: &str = "outputs";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Kind {
    Plan,
    Impact,
    Build,
}

impl Kind {
    pub const ALL: [Kind; 3] = [Kind::Plan, Kind::Impact, Kind::Build];

    pub fn extension(self) -> &'static str {
        ["plan", "impact", "build"][self as usize]
    }

    pub(crate) fn folder(self) -> &'static str {
        ["plan", "impacts", "builds"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FileName {
    pub stamp: Stamp,
    pub kind: Kind,
    content: Digest,
}

impl FileName {
    pub(crate) fn of(kind: Kind, stamp: Stamp, sealed: &[u8]) -> FileName {
        // A sealed file ends with a checksum of the rest.
        FileName { stamp, kind, content: Digest(sealed.last_chunk().map_or(0, |tail| u64::from_le_bytes(*tail))) }
    }

    pub fn parse(text: &str) -> Option<FileName> {
        let (stem, extension) = text.rsplit_once('.')?;
        let kind = Kind::ALL.into_iter().find(|kind| kind.extension() == extension)?;
        let name = FileName {
            stamp: Stamp::parse(stem)?,
            kind,
            content: Digest(u64::from_str_radix(stem.get(25..)?, 16).ok()?),
        };
        (name.to_string() == text).then_some(name)
    }
}

impl fmt::Display for FileName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}-{}.{}", self.stamp, self.content, self.kind.extension())
    }
}

pub(crate) enum Content {
    Impact(ImpactFile),
    Plan(PlanChange),
    Build(Build),
}

impl Content {
    fn unseal(kind: Kind, bytes: &[u8]) -> Result<Content, FileError> {
        Ok(match kind {
            Kind::Impact => Content::Impact(file::unseal(bytes)?),
            Kind::Plan => Content::Plan(file::unseal(bytes)?),
            Kind::Build => Content::Build(file::unseal(bytes)?),
        })
    }

    fn stamp(&self) -> Stamp {
        match self {
            Content::Impact(impact) => impact.run.stamp,
            Content::Plan(plan) => plan.stamp,
            Content::Build(build) => build.header.stamp,
        }
    }
}

impl Store {
    pub fn path(&self, name: &FileName) -> PathBuf {
        self.folder.join(name.kind.folder()).join(name.to_string())
    }

    /// Oldest first.
    pub fn files(&self) -> Result<Vec<FileName>, StoreError> {
        let mut names = Vec::new();
        // A run writes its failures before its impact file, so reading in the other order never sees that alone.
        for kind in Kind::ALL.into_iter().rev() {
            let folder = self.folder.join(kind.folder());
            let entries = match folder.read_dir() {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => continue,
                entries => entries.map_err(failed("list", &folder))?,
            };
            for entry in entries {
                let name = entry.map_err(failed("list", &folder))?.file_name();
                names.extend(name.to_str().and_then(FileName::parse).filter(|name| name.kind == kind));
            }
        }
        names.sort_unstable();
        Ok(names)
    }

    pub(crate) fn read_any(&self, name: &FileName) -> Result<Content, Trouble> {
        let path = self.path(name);
        match file::read_bytes(&path).and_then(|bytes| Content::unseal(name.kind, &bytes)) {
            Ok(content) if content.stamp() == name.stamp => Ok(content),
            Ok(_) => Err(Trouble::Damaged(*name, "its name belongs to another file".into())),
            Err(FileError::Damaged(cause)) => Err(Trouble::Damaged(*name, cause)),
            Err(source) => Err(StoreError::File { path, source }.into()),
        }
    }

    /// Moves a damaged file out of the way, and says what was done.
    pub(crate) fn set_aside(&self, name: &FileName, cause: &str) -> String {
        let (path, aside) = (self.path(name), self.folder.join(DAMAGED).join(name.to_string()));
        let moved = std::fs::create_dir_all(self.folder.join(DAMAGED)).and_then(|()| std::fs::rename(&path, &aside));
        let fate = if moved.is_ok() { format!("It is now {}", aside.display()) } else { "It is ignored".into() };
        format!("{} is damaged: {cause}. {fate}, and the tests that it vouched for will run again.", path.display())
    }

    /// Takes in a file from elsewhere, under the name that its content gives it. Returns whether it was new.
    pub fn accept(&self, kind: Kind, bytes: &[u8], origin: &Path) -> Result<bool, StoreError> {
        let content =
            Content::unseal(kind, bytes).map_err(|source| StoreError::File { path: origin.to_owned(), source })?;
        let path = self.path(&FileName::of(kind, content.stamp(), bytes));
        if path.exists() {
            return Ok(false);
        }
        self.create()?;
        match content {
            // This also writes its failures to the plan.
            Content::Impact(impact) => self.add_impact(&impact)?,
            _ => file::write_bytes(&path, bytes, Durability::Durable).map_err(failed("write", &path))?,
        }
        Ok(true)
    }
}
