//! Keeps what makes a module's next analysis faster, beside its cached one.

use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};
use testimpact_binary::{Memo, Notes};
use testimpact_schemas::Digest;
use testimpact_schemas::file::{self, Durability, Packed, Stored};

#[derive(Serialize, Deserialize)]
struct Saved {
    maker: Digest,
    notes: Packed<Notes>,
}

impl Stored for Saved {
    const KIND: &'static [u8; 4] = b"NOTE";
}

fn path(cache: &Path) -> PathBuf {
    cache.with_extension("notes")
}

/// Has the notes that `maker` left beside the summary at `cache`, if any.
pub(crate) fn read(cache: &Path, maker: Digest) -> Memo {
    // Most modules are built only once, as all are in CI.
    if !cache.exists() {
        return Memo::default();
    }
    let saved = file::read::<Saved>(&path(cache)).ok().filter(|saved| saved.maker == maker);
    Memo::new(saved.and_then(|saved| saved.notes.unpack()).unwrap_or_default())
}

pub(crate) fn write(cache: &Path, maker: Digest, memo: Memo) {
    if let Some(notes) = memo.revised() {
        // Without them, the next analysis is only slower.
        _ = file::write(&path(cache), &Saved { maker, notes: Packed::compressed(&notes) }, Durability::Cache);
    }
}
