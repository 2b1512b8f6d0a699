//! Which Rust functions were edited since the last run. This only serves to name edits that no test reaches, which may
//! be in no program at all; selection never looks at sources.

use crate::inputs::Inputs;
use crate::stamp::FileStamp;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use testimpact_harness::cargo::Sources;
use testimpact_harness::cargo::outline::{Outline, SourceFunction};
use testimpact_schemas::{Configuration, Digest, Place, Root};

/// The project's own Rust files that `outputs` were compiled from.
pub fn rust_sources<'a>(inputs: &Inputs, outputs: impl IntoIterator<Item = &'a Path>) -> BTreeSet<Place> {
    let roots = inputs.roots();
    let files = outputs
        .into_iter()
        .filter_map(|output| Sources::of(output, roots.folder(Root::Project)))
        .flat_map(|sources| sources.files);
    files
        .map(|file| roots.place(&file).tidied())
        .filter(|it| it.root == Root::Project && it.path().extension() == Some("rs".as_ref()))
        .collect()
}

/// Copies of source files, kept in the build folder.
pub struct SourceCopies {
    /// Each file that has changed since its copy was made, with where it and its copy are.
    changed: Vec<(Place, PathBuf, PathBuf)>,
}

impl SourceCopies {
    pub fn new(inputs: &Inputs, configuration: &Configuration, sources: BTreeSet<Place>) -> SourceCopies {
        let folder = inputs.modules.cache.join(format!("{}.sources", Digest::of(&configuration.0)));
        let changed_at = |path: &Path| FileStamp::of(path).map(|stamp| stamp.changed_at());
        let files = sources.into_iter().map(|place| {
            (inputs.roots().resolve(&place), folder.join(Digest::of(place.to_string()).to_string()), place)
        });
        SourceCopies {
            changed: files
                .filter(|(file, copy, _)| changed_at(file) >= changed_at(copy))
                .map(|(file, copy, place)| (place, file, copy))
                .collect(),
        }
    }

    pub fn edited_functions(&self) -> Vec<(&Place, SourceFunction)> {
        let edited = self.changed.iter().filter_map(|(place, file, copy)| {
            let (old, new) = (std::fs::read_to_string(copy).ok()?, std::fs::read_to_string(file).ok()?);
            let (old, new) = (old != new).then(|| Outline::of(&old).zip(Outline::of(&new)))??;
            let is_edited = move |function: &SourceFunction| {
                let mut namesakes = old.functions.iter().filter(|it| it.name == function.name).peekable();
                namesakes.peek().is_some() && namesakes.all(|it| it.tokens != function.tokens)
            };
            Some(new.functions.into_iter().filter(is_edited).map(move |function| (place, function)))
        });
        edited.flatten().collect()
    }

    pub fn refresh(&self) {
        for (_, file, copy) in &self.changed {
            // Without a copy, the next command only says less about what changed.
            _ = copy.parent().map(std::fs::create_dir_all);
            _ = std::fs::read(file).and_then(|text| std::fs::write(copy, text));
        }
    }
}
