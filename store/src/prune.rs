//! Keeps the store bounded. Named builds, manual results and each pair's state are never dropped.

use crate::files::OUTPUTS;
use crate::index::Index;
use crate::{FileName, Kind, Store, Trouble};
use std::collections::{BTreeMap, BTreeSet};
use testimpact_schemas::file::{is_old, remove_abandoned};
use testimpact_schemas::impact::{Evidence, History, TestHistory, TestResult};
use testimpact_schemas::{Configuration, Stamp, TestId, TestKind};

/// Each test keeps this many of its newest records,
const NEWEST: usize = 3;
/// and its first and last on each of this many commits, so that going back to a branch runs nothing.
const COMMITS: usize = 6;
/// Beyond these, a configuration's oldest impact files go even if some test still leans on them.
const MOST_FILES: usize = 400;
const MOST_BYTES: u64 = 512 << 20;
const UNNAMED_BUILDS: usize = 6;

/// The results that decide a test's state: its last, its last real run, and its last pass.
fn states(test: &TestHistory) -> BTreeSet<Stamp> {
    let real = test.results.iter().find(|result| result.evidence != Evidence::Earlier);
    let passed = test.results.iter().find(|result| result.passed());
    [test.results.first(), real, passed].into_iter().flatten().map(|result| result.run).collect()
}

pub(crate) fn states_by_run(history: &History) -> BTreeMap<Stamp, Vec<(TestId, TestResult)>> {
    let mut by_run = BTreeMap::<_, Vec<_>>::new();
    for (id, test) in &history.tests {
        let states = states(test);
        for result in test.results.iter().filter(|result| states.contains(&result.run)) {
            by_run.entry(result.run).or_default().push((id.clone(), result.clone()));
        }
    }
    by_run
}

/// The runs whose result for this test is worth keeping.
fn worth_keeping(test: &TestHistory, history: &History) -> BTreeSet<Stamp> {
    let mut kept = states(test);
    let mut commits: Vec<(_, [Stamp; 2])> = Vec::new();
    let mut names = BTreeSet::new();
    for (index, (result, _)) in test.records().enumerate() {
        let build = history.runs.get(&result.run).map(|run| &run.build);
        if index < NEWEST || build.and_then(|it| it.name.as_ref()).is_some_and(|name| names.insert(name)) {
            kept.insert(result.run);
        }
        let commit = build.and_then(|build| build.commit.as_ref());
        match commits.iter_mut().find(|known| known.0 == commit) {
            Some(known) => known.1[1] = result.run,
            None => commits.push((commit, [result.run; 2])),
        }
    }
    kept.extend(commits.iter().take(COMMITS).flat_map(|commit| commit.1));
    kept.extend(test.results.iter().filter(|result| result.kind == TestKind::Manual).map(|result| result.run));
    kept
}

/// Drops the results and files of one configuration that nothing needs, from the disk, the index and `history`.
pub(crate) fn prune_results(
    store: &Store,
    index: &mut Index,
    configuration: &Configuration,
    history: &mut History,
) -> Result<(), Trouble> {
    let mut needed: BTreeSet<_> = history.tests.values().flat_map(|test| worth_keeping(test, history)).collect();
    let own = |name: &&FileName| history.runs.contains_key(&name.stamp);
    let impacts: Vec<_> =
        index.catalog.files.iter().filter(|name| name.kind == Kind::Impact).filter(own).copied().collect();

    let results = history.tests.values().flat_map(|test| &test.results);
    let manual: BTreeSet<_> =
        results.filter(|result| result.kind == TestKind::Manual).map(|result| result.run).collect();
    let (mut bytes, mut excess) = (0, BTreeSet::new());
    for (count, name) in impacts.iter().rev().filter(|name| needed.contains(&name.stamp)).enumerate() {
        bytes += store.path(name).metadata().map_or(0, |metadata| metadata.len());
        if count >= NEWEST && (count >= MOST_FILES || bytes > MOST_BYTES) && !manual.contains(&name.stamp) {
            excess.insert(name.stamp);
        }
    }
    if !excess.is_empty() {
        for (run, results) in states_by_run(history).into_iter().filter(|(run, _)| excess.contains(run)) {
            if let Some((name, content)) = store.keep_states(history, run, results)? {
                index.apply(&name, &content)?;
            }
        }
    }

    // A failure stays while any older record that it voids does, or that record would come back.
    let stays = |run: &Stamp| needed.contains(run) && !excess.contains(run);
    let voiding = history.tests.values().flat_map(|test| {
        let oldest = test
            .results
            .iter()
            .rfind(|result| result.record().is_some() && stays(&result.run))
            .map(|result| result.run);
        test.results
            .iter()
            .filter(move |result| !result.passed() && oldest.is_some_and(|oldest| oldest < result.run))
            .map(|result| result.run)
    });
    let voiding: Vec<_> = voiding.collect();
    let mut doomed: Vec<_> = impacts.into_iter().filter(|name| !stays(&name.stamp)).collect();
    needed.extend(voiding);
    doomed.extend(index.catalog.result_files.iter().filter(own).filter(|name| !needed.contains(&name.stamp)));
    // Oldest first, so that being killed halfway leaves no record without the failure that voided it.
    doomed.sort_unstable_by_key(|name| (name.stamp, name.kind == Kind::Plan));
    let removed: Vec<_> =
        doomed.into_iter().take_while(|name| std::fs::remove_file(store.path(name)).is_ok()).collect();
    if removed.is_empty() {
        return Ok(());
    }
    for (id, test) in &history.tests {
        for name in test.results.iter().flat_map(|result| removed.iter().filter(|name| name.stamp == result.run)) {
            index.remove(configuration, id, name.stamp, name.kind)?;
        }
    }
    let catalog = &mut index.catalog;
    for name in &removed {
        catalog.files.remove(name);
        catalog.result_files.remove(name);
    }
    let left: BTreeSet<_> = catalog.files.iter().map(|name| name.stamp).collect();
    catalog.runs.retain(|stamp, _| left.contains(stamp));
    *history = index.history(configuration)?;
    prune_outputs(store, index)
}

/// Removes test outputs that no result names. A young one may belong to a run that has not ended.
fn prune_outputs(store: &Store, index: &mut Index) -> Result<(), Trouble> {
    let old: Vec<_> = store.folder.join(OUTPUTS).read_dir().into_iter().flatten().flatten().filter(is_old).collect();
    let mut named = BTreeSet::new();
    for configuration in index.catalog.configurations.clone().iter().filter(|_| !old.is_empty()) {
        let results = index.history(configuration)?.tests.into_values().flat_map(|test| test.results);
        named.extend(results.flat_map(|result| result.outputs).map(|(_, digest)| store.output_path(digest)));
    }
    // What cannot be removed now is tried again later.
    old.iter().filter(|entry| !named.contains(&entry.path())).for_each(|entry| _ = std::fs::remove_file(entry.path()));
    Ok(())
}

/// Drops old unnamed builds, and what killed commands left half written.
pub(crate) fn prune_others(store: &Store, index: &mut Index) {
    let catalog = &mut index.catalog;
    let unnamed = catalog.builds.iter().rev().filter(|build| build.name.is_none());
    let doomed: BTreeSet<_> = unnamed.skip(UNNAMED_BUILDS).map(|build| build.stamp).collect();
    catalog.files.retain(|name| {
        name.kind != Kind::Build || !doomed.contains(&name.stamp) || std::fs::remove_file(store.path(name)).is_err()
    });
    catalog
        .builds
        .retain(|build| catalog.files.iter().any(|name| name.kind == Kind::Build && name.stamp == build.stamp));

    Kind::ALL.into_iter().for_each(|kind| remove_abandoned(&store.folder.join(kind.folder())));
}
