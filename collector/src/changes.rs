//! For `watch`: the content of the project's files and of the recorded inputs, to tell real changes from noise.

use crate::inputs::Inputs;
use crate::runner::MOST_CLAIMS;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use testimpact_schemas::impact::History;
use testimpact_schemas::input::{Claim, Input, View};
use testimpact_schemas::{Digest, Root};

#[derive(Default)]
pub struct Watched {
    recorded: BTreeSet<(PathBuf, View)>,
    /// Files that tests write, and folders that they write too many in to list.
    written: BTreeSet<PathBuf>,
    digests: BTreeMap<(PathBuf, View), Digest>,
    /// The folders in which any of it can change.
    pub folders: BTreeSet<PathBuf>,
}

fn is_editors_own(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name == "4913"
        || name.starts_with(".#")
        || ["~", "#", ".swp", ".swo", ".swx", "___jb_tmp___", "___jb_old___"].iter().any(|end| name.ends_with(end))
}

impl Watched {
    /// Takes the inputs and the written files from the records of the latest run.
    pub fn learn(&mut self, inputs: &Inputs, history: &History) {
        let roots = inputs.roots();
        let is_users = |path: &Path| {
            ![roots.folder(Root::Build), roots.folder(Root::CargoHome)]
                .iter()
                .any(|it| *it != Path::new("/") && path.starts_with(it))
        };
        let all = history
            .tables
            .values()
            .filter_map(|tables| tables.inputs.get())
            .flatten()
            .filter(|(input, _)| !inputs.is_ignored(input));
        let paths =
            all.filter_map(|(input, _)| if let Input::Path(place, view) = input { Some((place, *view)) } else { None });
        let paths = paths
            .filter(|(place, _)| ![Root::Toolchain, Root::Build].contains(&place.root))
            .map(|(place, view)| (roots.resolve(place), view));
        self.recorded = paths.filter(|(path, _)| is_users(path)).collect();
        for claims in history.tests.values().filter_map(|test| test.results.first()).map(|result| &result.claims) {
            for path in claims
                .iter()
                .filter_map(|claim| if let Claim::Write(place) = claim { Some(roots.resolve(place)) } else { None })
            {
                self.written.extend(path.parent().filter(|_| claims.len() >= MOST_CLAIMS).map(Path::to_owned));
                self.written.insert(path);
            }
        }
    }

    /// Whether a change of `path` during a round is likely the round's own doing.
    pub fn is_written_by_round(&self, path: &Path) -> bool {
        path.ends_with("Cargo.lock")
            || path.ancestors().take(2).any(|it| self.written.contains(it))
            || (path.is_dir() && self.written.iter().any(|written| written.starts_with(path)))
    }

    /// Looks again, and returns the paths that differ from the last look.
    pub fn rescan(&mut self, inputs: &Inputs, packages: &[PathBuf]) -> BTreeSet<PathBuf> {
        let tops = [inputs.roots().folder(Root::Project)].into_iter().chain(packages.iter().map(PathBuf::as_path));
        let (folders, files): (Vec<_>, Vec<_>) =
            tops.flat_map(|top| inputs.walk_with_folders(top, true)).partition(|entry| entry.1);
        let own: BTreeSet<_> =
            files.into_iter().filter(|file| !is_editors_own(&file.0)).map(|file| (file.0, View::Content)).collect();
        let digests: BTreeMap<_, _> =
            own.union(&self.recorded).map(|look| (look.clone(), inputs.observe(&look.0, look.1).digest)).collect();
        let nearest_folder =
            |path: &Path| path.ancestors().skip(1).find(|ancestor| ancestor.is_dir()).map(Path::to_owned);
        let around = self.recorded.iter().flat_map(|(path, view)| {
            [nearest_folder(path), (*view == View::Content && path.is_dir()).then(|| path.clone())]
        });
        self.folders = folders.into_iter().map(|folder| folder.0).chain(around.flatten()).collect();

        // An input that has only just been recorded has not changed.
        let changed = digests
            .iter()
            .filter(|(look, digest)| self.digests.get(*look).map_or(own.contains(*look), |old| old != *digest));
        let gone = self
            .digests
            .keys()
            .filter(|look| !digests.contains_key(*look) && !look.0.exists() && self.digests[*look] != Inputs::MISSING);
        let paths = changed.map(|(look, _)| look).chain(gone).map(|look| look.0.clone()).collect();
        self.digests = digests;
        paths
    }

    /// Whether an event at `path` can mean anything. Recorded inputs lie in busy folders such as `/tmp`.
    pub fn concerns(&self, path: &Path, inputs: &Inputs, packages: &[PathBuf]) -> bool {
        let leads_to_input = self
            .recorded
            .range((path.to_owned(), View::Content)..)
            .next()
            .is_some_and(|(input, _)| input.starts_with(path));
        let is_listed = path.parent().is_some_and(|folder| self.recorded.contains(&(folder.to_owned(), View::Content)));
        leads_to_input
            || is_listed
            || inputs.roots().place(path).root == Root::Project
            || packages.iter().any(|package| path.starts_with(package))
    }
}
