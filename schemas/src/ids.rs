//! Names and digests. Each has its own type, so that swapping two fails to compile.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::hash::BuildHasher;
use std::time::{SystemTime, UNIX_EPOCH};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// A 64-bit digest of some content.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Digest(pub u64);

impl Digest {
    pub fn of(bytes: impl AsRef<[u8]>) -> Digest {
        Hasher::default().bytes(bytes).finish()
    }

    /// Combines digests whose order means nothing.
    pub fn unordered(digests: impl IntoIterator<Item = Digest>) -> Digest {
        Digest(digests.into_iter().fold(0, |sum, digest| sum.wrapping_add(digest.0)))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// Digests a sequence of values. Each step seeds the next, so order and boundaries count.
#[derive(Clone, Copy, Default)]
pub struct Hasher(u64);

impl Hasher {
    pub fn bytes(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        let bytes = bytes.as_ref();
        // XXH3 folds its seed into short input by XOR, where the two could cancel.
        self.number(xxh3_64_with_seed(bytes, 0))
    }

    #[inline]
    pub fn number(&mut self, number: u64) -> &mut Self {
        let pair = (u128::from(self.0) << 64) | u128::from(number);
        self.0 = xxh3_64_with_seed(&pair.to_le_bytes(), 0);
        self
    }

    #[inline]
    pub fn digest(&mut self, digest: Digest) -> &mut Self {
        self.number(digest.0)
    }

    #[inline]
    pub fn finish(&self) -> Digest {
        Digest(self.0)
    }
}

/// A method's identity within its module. It survives edits of the method's body.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct MethodId(pub u64);

impl MethodId {
    /// The code and data that no function accounts for. Whatever loads the module depends on it.
    pub const REST: MethodId = MethodId(0);
}

macro_rules! name_type {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
        #[serde(transparent)]
        pub struct $name(pub String);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

name_type! {
    /// A program or shared library of the project, named so that it survives rebuilds.
    ModuleKey
}

impl ModuleKey {
    /// `till` for `bin/till`, and `plugin` for both `lib/plugin` and `dist/libplugin.so.1`.
    pub fn file_stem(&self) -> &str {
        let name = self.0.rsplit('/').next().filter(|_| !self.0.contains("::")).unwrap_or(&self.0);
        name.split_once(".so").map_or(name, |(library, _)| library.strip_prefix("lib").unwrap_or(library))
    }
}

name_type! {
    /// The way a test is built and run. Each configuration keeps its own records.
    Configuration
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TestId {
    pub suite: String,
    pub name: String,
}

impl TestId {
    /// The suite of tests that a person performs.
    pub const MANUAL: &str = "manual";
    /// The suite of whole commands that `collect --test` recorded.
    pub const COLLECTED: &str = "collected";

    /// The suite under which a role writes all that it did, for another machine.
    pub const ROLE: &str = "(role)";

    /// Whether somebody else has to run it.
    pub fn is_external(&self) -> bool {
        self.suite == TestId::MANUAL || self.suite == TestId::COLLECTED
    }

    pub fn new(suite: impl Into<String>, name: impl Into<String>) -> TestId {
        TestId { suite: suite.into(), name: name.into() }
    }
}

impl fmt::Display for TestId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", self.suite, self.name)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TestKind {
    Test,
    Doctest,
    Command,
    Manual,
}

/// Names a run, a build or a plan change, and orders them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Stamp {
    pub nanoseconds: u64,
    pub nonce: u32,
}

impl Stamp {
    /// A new stamp that sorts after `latest`, even if the clock has been set back.
    pub fn after(latest: Option<Stamp>) -> Stamp {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as u64);
        let nanoseconds = now.max(latest.map_or(0, |stamp| stamp.nanoseconds.saturating_add(1)));
        Stamp { nanoseconds, nonce: random() as u32 }
    }

    /// Reads the stamp that starts a stored file's name.
    pub fn parse(name: &str) -> Option<Stamp> {
        let nanoseconds = u64::from_str_radix(name.get(..16)?, 16).ok()?;
        Some(Stamp { nanoseconds, nonce: u32::from_str_radix(name.get(16..24)?, 16).ok()? })
    }
}

impl fmt::Display for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:016x}{:08x}", self.nanoseconds, self.nonce)
    }
}

/// A number that differs between calls and between processes.
pub fn random() -> u64 {
    std::hash::RandomState::new().hash_one(0)
}

/// The candidates that look most like a mistyped `word`, best first.
pub fn near_matches<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
    let likeness = |candidate: &str| {
        let last_word = candidate.rsplit([' ', ':']).next().unwrap_or(candidate);
        strsim::jaro_winkler(word, candidate).max(strsim::jaro_winkler(word, last_word))
    };
    let mut scored: Vec<_> = candidates.into_iter().map(|it| (likeness(it), it)).filter(|it| it.0 > 0.7).collect();
    scored.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(b.1)));
    scored.dedup();
    scored.into_iter().take(5).map(|it| it.1).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn boundaries_between_values_count() {
        assert_ne!(
            Hasher::default().bytes("ab").bytes("c").finish(),
            Hasher::default().bytes("a").bytes("bc").finish()
        );
    }

    #[test]
    fn a_stamp_follows_one_from_the_future() {
        let future = Stamp { nanoseconds: u64::MAX - 9, nonce: u32::MAX };
        assert!(Stamp::after(Some(future)) > future);
        assert_eq!(Stamp::parse(&format!("{future}-abc.impact")), Some(future));
    }
}
