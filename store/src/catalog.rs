//! The small facts about a store, which need no index to answer.

use crate::FileName;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use testimpact_schemas::build::BuildHeader;
use testimpact_schemas::impact::Run;
use testimpact_schemas::{Configuration, Stamp};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Catalog {
    pub files: BTreeSet<FileName>,
    pub configurations: BTreeSet<Configuration>,
    pub runs: BTreeMap<Stamp, Run>,
    /// Oldest first.
    pub builds: Vec<BuildHeader>,
    /// The latest choice of the build in use.
    pub(crate) choice: Option<(Stamp, Option<String>)>,
    /// The plan files that hold results.
    pub(crate) result_files: BTreeSet<FileName>,
}

impl Catalog {
    /// The name of the build in use, unless that is the working tree.
    pub fn in_use(&self) -> Option<&str> {
        self.choice.as_ref()?.1.as_deref()
    }

    /// The names of builds, oldest first.
    pub fn build_names(&self) -> Vec<&str> {
        let mut seen = BTreeSet::new();
        self.builds.iter().filter_map(|build| build.name.as_deref()).filter(|name| seen.insert(*name)).collect()
    }

    /// The build of that name for `configuration` or, failing that, for any other.
    pub fn named_build(&self, name: &str, configuration: &Configuration) -> Option<&BuildHeader> {
        let named = self.builds.iter().filter(|build| build.name.as_deref() == Some(name));
        named.max_by_key(|build| (build.configuration == *configuration, build.stamp))
    }

    /// The builds of exactly that commit, newest first.
    pub fn commit_builds(&self, commit: &str, configuration: &Configuration) -> impl Iterator<Item = &BuildHeader> {
        self.builds.iter().rev().filter(move |build| {
            build.clean
                && !build.delivered
                && build.commit.as_deref() == Some(commit)
                && build.configuration == *configuration
        })
    }

    /// What to call the build that a run tested: a name given then or since, else its commit.
    pub fn build_label(&self, run: Stamp) -> Option<String> {
        let build = &self.runs.get(&run)?.build;
        let same = self.builds.iter().filter(|it| it.content == build.content && it.name.is_some());
        let named_since =
            same.max_by_key(|it| (it.commit == build.commit, it.stamp < run, it.stamp)).and_then(|it| it.name.clone());
        let by_commit = || build.commit.as_ref().map(|commit| commit.chars().take(9).collect());
        build
            .name
            .clone()
            .or(named_since)
            .or_else(by_commit)
            .or_else(|| Some(format!("build {:.9}", build.content.to_string())))
    }
}
