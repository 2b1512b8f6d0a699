//! Everything but methods that a test can depend on.

use crate::{ModuleKey, Place};
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::fmt;

/// How a test looked at a path. A missing path has a digest of its own under each view.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum View {
    /// A file's bytes and mode, or the names in a folder.
    Content,
    /// Type, mode and, for a file, size.
    Metadata,
    /// As `Metadata`, but a link counts by its target's name.
    Link,
    /// Only what kind of thing is there.
    Existence,
    /// Run or loaded. A module of the project counts by its key, since its methods are recorded; anything else by content.
    Program,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Input {
    Path(Place, View),
    /// A module that was read, or ran without probes: every byte of its file counts.
    WholeModule(ModuleKey),
    /// Which module supplies each symbol that several of them export.
    Suppliers,
    Variable(OsString),
    /// Which variables are set, for a test that can have walked its environment.
    VariableNames,
    /// Something that answered, or could have answered, at this address.
    Service(String),
    /// The files that match a pattern in testimpact.toml.
    Declared(String),
    /// Stands for what a role on another machine did, until that is imported. It never holds.
    RemoteRole,
    /// Whether the project's and the build folder's own paths are plain and short.
    PathShape,
}

impl Input {
    pub fn place(&self) -> Option<&Place> {
        match self {
            Input::Path(place, _) => Some(place),
            _ => None,
        }
    }

    pub fn is_variable(&self) -> bool {
        matches!(self, Input::Variable(_) | Input::VariableNames)
    }
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Input::Path(place, _) => place.fmt(f),
            Input::WholeModule(key) => key.fmt(f),
            Input::Suppliers => f.write_str("the symbols that several modules export"),
            Input::Variable(name) => name.display().fmt(f),
            Input::VariableNames => f.write_str("names"),
            Input::Service(address) | Input::Declared(address) => f.write_str(address),
            Input::RemoteRole => f.write_str("a role on another machine"),
            Input::PathShape => f.write_str("the spelling of the project's own path"),
        }
    }
}

/// Something that two tests cannot safely use at once.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Claim {
    Write(Place),
    Address(String),
}

/// The key under which the values of variables are digested.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Salt(pub [u64; 2]);

impl Salt {
    pub fn fresh() -> Salt {
        Salt([crate::ids::random(), crate::ids::random()])
    }
}
