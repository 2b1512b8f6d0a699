//! What was last seen of each configuration: how it is built, and its tests. Commands that do not build go by this.

use crate::workspace::Workspace;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use testimpact_harness::{BuildOptions, Built, Test};
use testimpact_schemas::file::{self, Durability, Stored};
use testimpact_schemas::{Configuration, Digest, TestId, TestKind};
use testimpact_store::Store;

const FOLDER: &str = "configurations";
const LATEST: &str = "latest";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Traits {
    pub kind: TestKind,
    /// Where its sources are, relative to the project.
    pub folder: String,
    pub labels: Vec<String>,
}

impl Traits {
    pub fn of(test: &Test, workspace: &Workspace) -> Traits {
        let folder =
            test.suite.source_folder.strip_prefix(&workspace.project.root).unwrap_or(&test.suite.source_folder);
        Traits { kind: test.kind(), folder: folder.display().to_string(), labels: test.suite.properties.labels.clone() }
    }

    pub fn bare(kind: TestKind) -> Traits {
        Traits { kind, folder: String::new(), labels: Vec::new() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Known {
    pub configuration: Configuration,
    pub options: BuildOptions,
    /// Where the user was, relative to the project.
    pub folder: PathBuf,
    pub tests: BTreeMap<TestId, Traits>,
    /// In a project with no build system: the test programs that `collect` saw, each with the folder that it ran in.
    pub collected: BTreeSet<(PathBuf, PathBuf)>,
}

impl Stored for Known {
    const KIND: &'static [u8; 4] = b"KNOW";
}

fn file_name(configuration: &Configuration) -> String {
    Digest::of(&configuration.0).to_string()
}

impl Known {
    pub fn of(store: &Store, configuration: &Configuration) -> Option<Known> {
        file::read(&store.folder.join(FOLDER).join(file_name(configuration))).ok()
    }

    pub fn latest(store: &Store) -> Option<Known> {
        Known::of(store, &Configuration(std::fs::read_to_string(store.folder.join(FOLDER).join(LATEST)).ok()?))
    }

    pub fn all(store: &Store) -> Vec<Known> {
        let mut all: Vec<Known> = store
            .folder
            .join(FOLDER)
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|it| file::read(&it.path()).ok())
            .collect();
        all.sort_by(|a, b| a.configuration.cmp(&b.configuration));
        all
    }

    /// Notes the present configuration as the latest, with `tests` and any newly `collected` programs.
    pub fn remember(workspace: &Workspace, tests: &[Test], collected: BTreeSet<(PathBuf, PathBuf)>) {
        let Workspace { store, configuration, project, .. } = workspace;
        let mut options = workspace.options.clone();
        // These can hold a token.
        options.cargo.arguments.retain(|argument| !argument.starts_with("--config"));
        options.cargo.test_arguments.clear();
        let folder = project.folder.strip_prefix(&project.root).unwrap_or("".as_ref()).to_owned();
        let tests = tests.iter().map(|test| (test.id.clone(), Traits::of(test, workspace))).collect();
        let mut known = Known { configuration: configuration.clone(), options, folder, tests, collected };
        let old = Known::of(store, configuration);
        if let Some(old) = &old {
            known.collected.extend(old.collected.iter().cloned());
            // A build of some packages says nothing of the others.
            if !workspace.options.cargo.arguments.contains(&"--workspace".into())
                || known.options.cargo.arguments.len() > 1
            {
                let built: BTreeSet<_> = known.tests.keys().map(|id| id.suite.clone()).collect();
                let is_narrow = !known.options.cargo.arguments.is_empty()
                    || known.options != old.options
                    || known.folder != old.folder;
                known.tests.extend(
                    old.tests
                        .iter()
                        .filter(|(id, _)| is_narrow && !built.contains(&id.suite))
                        .map(|(id, it)| (id.clone(), it.clone())),
                );
            }
        }
        // These are conveniences, which a read-only store does without.
        let folder = store.folder.join(FOLDER);
        if old.as_ref() != Some(&known) && store.create().is_ok() {
            _ = file::write(&folder.join(file_name(configuration)), &known, Durability::Cache);
        }
        if std::fs::read_to_string(folder.join(LATEST)).ok().as_ref() != Some(&configuration.0) {
            _ = file::write_bytes(&folder.join(LATEST), configuration.0.as_bytes(), Durability::Cache);
        }
    }

    pub fn add_collected_suites(workspace: &Workspace, built: &mut Built) {
        for (program, folder) in
            Known::of(&workspace.store, &workspace.configuration).into_iter().flat_map(|known| known.collected)
        {
            workspace.project.add_program(&program, &folder, built);
        }
    }
}
