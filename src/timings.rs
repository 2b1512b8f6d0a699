//! The file of timings that shards share: a JSON object from test ids to seconds.

use crate::exit::Usage;
use anyhow::{Result, anyhow};
use std::collections::BTreeMap;
use std::path::Path;

pub fn read(path: &Path) -> Result<BTreeMap<String, f64>, Usage> {
    let read =
        || -> Result<_> { Ok(serde_json::from_str(std::fs::read_to_string(path)?.trim_start_matches('\u{feff}'))?) };
    read().map_err(|error| {
        Usage(format!(
            "cannot read the timings in {}: {error}\n`select --write-timings FILE` makes such a file.",
            path.display()
        ))
    })
}

pub fn write(path: &Path, timings: &BTreeMap<String, f64>) -> Result<()> {
    std::fs::write(path, serde_json::to_string_pretty(timings)? + "\n")
        .map_err(|error| anyhow!("cannot write {}: {error}", path.display()))
}
