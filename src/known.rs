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
    /// For each suite, a digest of the options that last built it.
    scopes: BTreeMap<String, Digest>,
    pub outside_packages: Vec<PathBuf>,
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
    pub fn remember(
        workspace: &Workspace,
        tests: &[Test],
        outside_packages: Vec<PathBuf>,
        collected: BTreeSet<(PathBuf, PathBuf)>,
    ) {
        let Workspace { store, configuration, project, .. } = workspace;
        let mut options = workspace.options.clone();
        // These can hold a token.
        options.cargo.arguments.retain(|argument| !argument.starts_with("--config"));
        options.cargo.test_arguments.clear();
        let folder = project.folder.strip_prefix(&project.root).unwrap_or("".as_ref()).to_owned();
        let tests: BTreeMap<_, _> = tests.iter().map(|test| (test.id.clone(), Traits::of(test, workspace))).collect();
        let scope = workspace.options.scope(project);
        let scopes = tests.keys().map(|id| (id.suite.clone(), scope)).collect();
        let mut known =
            Known { configuration: configuration.clone(), options, folder, tests, scopes, outside_packages, collected };
        let old = Known::of(store, configuration);
        if let Some(old) = &old {
            known.collected.extend(old.collected.iter().cloned());
            // A suite is gone only if the options that last built it no longer do.
            let unseen: BTreeMap<_, _> =
                old.scopes.iter().filter(|(suite, by)| **by != scope && !known.scopes.contains_key(*suite)).collect();
            known.tests.extend(
                old.tests
                    .iter()
                    .filter(|(id, _)| unseen.contains_key(&id.suite))
                    .map(|(id, it)| (id.clone(), it.clone())),
            );
            known.scopes.extend(unseen.into_iter().map(|(suite, by)| (suite.clone(), *by)));
        }
        // These are conveniences, which a read-only store does without.
        if old.as_ref() != Some(&known) && store.create().is_ok() {
            _ = file::write(&store.folder.join(FOLDER).join(file_name(configuration)), &known, Durability::Cache);
        }
        Known::mark_latest(workspace);
    }

    pub fn mark_latest(workspace: &Workspace) {
        let (path, name) = (workspace.store.folder.join(FOLDER).join(LATEST), &workspace.configuration.0);
        if std::fs::read_to_string(&path).ok().as_ref() != Some(name) {
            _ = file::write_bytes(&path, name.as_bytes(), Durability::Cache);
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
