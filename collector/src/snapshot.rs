//! Takes a [`Build`] of the modules and files as they are.

use crate::inputs::Inputs;
use crate::stamp::FileStamp;
use rayon::prelude::*;
use std::path::PathBuf;
use std::time::SystemTime;
use testimpact_harness::Test;
use testimpact_schemas::build::{Build, BuildHeader, BuiltModule};
use testimpact_schemas::{Place, Root};

pub enum SnapshotSource<'a> {
    Project {
        tests: &'a [Test],
        /// Files that count although git's patterns ignore them: tracked ones, and the build's libraries.
        extra_files: Vec<PathBuf>,
        /// When the build began. A file that changed later may not be what was built.
        built_at: SystemTime,
    },
    /// Folders and files. Those outside the project count as if they were laid over it.
    Delivered(&'a [PathBuf]),
}

/// Fills in `header`'s content, and withdraws its claim to be clean if the files changed after the build began.
pub fn snapshot(inputs: &Inputs, source: SnapshotSource, mut header: BuildHeader) -> Build {
    header.content = inputs.modules.content();
    let modules = inputs.modules.all();
    let built = modules.par_iter().filter_map(|it| {
        Some((it.key.clone(), BuiltModule { file: inputs.whole(it), manifest: it.manifest()?.clone() }))
    });
    let mut build = Build {
        header,
        modules: built.collect(),
        origins: Vec::new(),
        files: Default::default(),
        tests: Default::default(),
    };
    build.header.clean &= build.modules.len() == modules.len();
    let is_module = |path: &PathBuf| FileStamp::of(path).is_some_and(|stamp| inputs.modules.find(stamp).is_some());
    match source {
        SnapshotSource::Project { tests, extra_files, built_at } => {
            build.tests = tests.iter().map(|test| (test.id.clone(), (test.kind(), test.command))).collect();
            let mut paths = inputs.walk(inputs.roots().folder(Root::Project), true);
            paths.extend(extra_files.into_iter().filter(|path| path.symlink_metadata().is_ok_and(|it| !it.is_dir())));
            paths.sort_unstable();
            paths.dedup();
            paths.retain(|path| !is_module(path));
            let is_source = |path: &&PathBuf| inputs.roots().place(path).root == Root::Project;
            build.header.clean &= paths
                .iter()
                .filter(is_source)
                .filter_map(|path| FileStamp::of(path))
                .all(|stamp| stamp.changed_at() <= built_at);
            build.files = inputs.digest_files(paths);
        }
        SnapshotSource::Delivered(tops) => {
            for top in tops {
                let base = if top.is_dir() { top } else { top.parent().unwrap_or(top) };
                build.origins.push(inputs.roots().place(base));
                let paths = inputs.walk(top, false).into_iter().filter(|path| !is_module(path));
                for (place, digest) in inputs.digest_files(paths.collect()) {
                    let inside = inputs
                        .roots()
                        .resolve(&place)
                        .strip_prefix(base)
                        .map(|inside| Place::new(Root::Project, inside));
                    build.files.insert(inside.unwrap_or(place), digest);
                }
            }
        }
    }
    build
}
