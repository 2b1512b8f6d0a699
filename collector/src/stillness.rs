//! A proof that nothing has changed on disk, which is far quicker to check than asking Cargo.

use crate::inputs::Inputs;
use crate::stamp::FileStamp;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use testimpact_harness::cargo::Consulted;
use testimpact_schemas::input::{Input, View};

#[derive(PartialEq, Eq, Serialize, Deserialize)]
enum Sighting {
    Missing,
    /// A folder whose entries do not matter, by its mode.
    Folder(u32),
    /// What the path leads to, and the path itself, which may be a link.
    Stamps(Option<FileStamp>, FileStamp),
}

fn sight(path: &Path, entries_matter: bool) -> Sighting {
    match path.symlink_metadata() {
        Err(_) => Sighting::Missing,
        Ok(found) if found.is_dir() && !entries_matter => Sighting::Folder(found.mode()),
        Ok(found) => {
            Sighting::Stamps(found.is_symlink().then(|| FileStamp::of(path)).flatten(), FileStamp::new(&found))
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Stillness(Vec<(PathBuf, bool, Sighting)>);

impl Stillness {
    /// Notes all that the build consulted, the `recorded` inputs and the `other` folders. `None` if any of it has changed
    /// since the build began at `since`, or cannot be put as paths.
    pub fn take<'a>(
        inputs: &Inputs,
        consulted: &Consulted,
        recorded: impl Iterator<Item = &'a Input>,
        other: &[PathBuf],
        since: SystemTime,
    ) -> Option<Stillness> {
        let (files, trees) = consulted.paths(inputs.roots())?;
        let trees =
            trees.iter().flat_map(|(top, obey_git)| inputs.walk_with_folders(top, *obey_git)).map(|entry| entry.0);
        let mut paths: BTreeSet<_> =
            files.into_iter().chain(trees).chain(other.iter().cloned()).map(|path| (path, true)).collect();
        paths.extend(inputs.modules.all().iter().map(|module| (module.path.clone(), true)));
        for input in recorded {
            match input {
                Input::Path(place, view) => _ = paths.insert((inputs.roots().resolve(place), *view == View::Content)),
                Input::Declared(_) | Input::Service(_) => return None,
                _ => {}
            }
        }
        let sightings: Vec<_> = paths
            .into_iter()
            .map(|(path, deep)| (sight(&path, deep), path, deep))
            .map(|(seen, path, deep)| (path, deep, seen))
            .collect();
        let is_settled = |seen: &Sighting| !matches!(seen, Sighting::Stamps(target, own) if !target.iter().chain([own]).all(|it| it.was_settled_at(since)));
        sightings.iter().all(|it| is_settled(&it.2)).then_some(Stillness(sightings))
    }

    pub fn holds(&self) -> bool {
        self.0.iter().all(|(path, deep, seen)| sight(path, *deep) == *seen)
    }
}
