//! Getting a [`Build`]: of the working tree, of delivered files, or of a commit.

use crate::args::LabelArg;
use crate::ui;
use crate::workspace::{Current, Workspace};
use anyhow::{Result, anyhow};
use std::path::PathBuf;
use std::time::SystemTime;
use testimpact_collector::{SnapshotSource, snapshot};
use testimpact_harness::{BuildOptions, scan};
use testimpact_recommender::git::Git;
use testimpact_schemas::build::{Build, BuildHeader};
use testimpact_schemas::impact::{BuildRef, Run};
use testimpact_schemas::{Digest, Root};
use testimpact_store::Catalog;

fn header(workspace: &Workspace, name: Option<&str>, commit: Option<String>, clean: bool) -> BuildHeader {
    let (stamp, configuration) = (workspace.store.next_stamp(), workspace.configuration.clone());
    BuildHeader {
        stamp,
        content: Digest::default(),
        name: name.map(str::to_owned),
        configuration,
        scope: workspace.options.scope(&workspace.project),
        commit,
        clean,
        delivered: false,
    }
}

pub fn head(workspace: &Workspace) -> Option<String> {
    Git::open(&workspace.project.root).and_then(|git| git.head()).ok()
}

/// A run that begins its life now, tied to the build whose modules have `content`.
pub fn new_run(workspace: &Workspace, catalog: &Catalog, content: Digest, label: &LabelArg) -> Run {
    let is_in_use =
        |name: &&str| catalog.named_build(name, &workspace.configuration).is_some_and(|build| build.content == content);
    Run {
        stamp: workspace.store.next_stamp(),
        configuration: workspace.configuration.clone(),
        build: BuildRef {
            content,
            name: catalog.in_use().filter(is_in_use).map(str::to_owned),
            commit: head(workspace),
        },
        skipped: 0,
        seconds_saved: 0.0,
        label: label.run.clone(),
        ports: Vec::new(),
        joined: Vec::new(),
    }
}

fn of_project(current: &Current, tracked: Vec<PathBuf>, header: BuildHeader) -> Build {
    let root = current.inputs.roots().folder(Root::Project);
    let extra_files =
        tracked.into_iter().map(|path| root.join(path)).chain(current.libraries.iter().cloned()).collect();
    snapshot(
        &current.inputs,
        SnapshotSource::Project { tests: &current.tests.tests, extra_files, built_at: current.started },
        header,
    )
}

pub fn of_working_tree(workspace: &Workspace, current: &Current, name: Option<&str>) -> Build {
    let git = Git::open(&workspace.project.root).ok();
    let (commit, clean) = git.as_ref().map_or((None, false), |git| (git.head().ok(), git.clean_head().is_some()));
    of_project(current, git.map(|git| git.tracked()).unwrap_or_default(), header(workspace, name, commit, clean))
}

/// Stores the build of a clean commit, unless it is stored already, so that `--since` need not make it again.
pub fn keep_if_clean(workspace: &Workspace, current: &Current, catalog: &Catalog) -> Result<()> {
    let Ok(git) = Git::open(&workspace.project.root) else { return Ok(()) };
    let (content, scope) = (current.inputs.modules.content(), workspace.options.scope(&workspace.project));
    let is_stored = |commit: &String| {
        catalog
            .commit_builds(commit, &workspace.configuration)
            .any(|build| build.content == content && build.scope == scope)
    };
    let Some(commit) = git.head().ok().filter(|commit| !is_stored(commit)) else { return Ok(()) };
    // Asking git is slow in a large tree, so each pair of commit and build is looked at once.
    let (note, pair) = (current.inputs.modules.cache.join("last-dirty"), format!("{commit} {content} {scope}"));
    if std::fs::read_to_string(&note).is_ok_and(|noted| noted == pair) {
        return Ok(());
    }
    if git.clean_head().as_ref() != Some(&commit) {
        std::fs::write(note, pair)?;
    } else {
        let build = of_project(current, git.tracked(), header(workspace, None, Some(commit), true));
        if build.header.clean {
            workspace.store.add_build(&build.without_foreign_names())?;
        }
    }
    Ok(())
}

pub fn of_delivered(workspace: &Workspace, name: &str, paths: &[PathBuf]) -> Build {
    let mut files = Vec::new();
    paths.iter().for_each(|path| scan::modules_below(path, usize::MAX, &mut files));
    let bases: Vec<_> =
        paths.iter().map(|path| if path.is_dir() { path } else { path.parent().unwrap_or(path) }).collect();
    let inputs = workspace
        .inputs(&scan::named(files, &bases), &workspace.project.usual_roots(&workspace.options, &workspace.settings));
    snapshot(
        &inputs,
        SnapshotSource::Delivered(paths),
        BuildHeader { delivered: true, ..header(workspace, Some(name), head(workspace), false) },
    )
}

/// The stored build of a commit, or else a new one, made in a scratch folder and stored.
pub fn of_commit(workspace: &Workspace, catalog: &Catalog, git: &Git, commit: &str) -> Result<Build> {
    let scope = workspace.options.scope(&workspace.project);
    if let Some(build) = catalog.commit_builds(commit, &workspace.configuration).find(|build| build.scope == scope) {
        return Ok(workspace.store.build(catalog, build)?);
    }
    ui::note(format_args!("building commit {commit:.9} in a scratch folder, once"));
    let scratch = tempfile::Builder::new()
        .prefix("testimpact-")
        .tempdir()
        .map_err(|error| anyhow!("cannot make a scratch folder: {error}"))?;
    let top = scratch.path().canonicalize()?.join("tree");
    let exported = git.export(commit, &top)?;
    let root: PathBuf = top.join(&git.prefix).components().collect();
    let options = BuildOptions { quiet: true, ..workspace.options.clone() };
    let (project, options) = workspace.project.copy_at(&root, &options)?;
    let built = project.build(&options, &workspace.settings, &|_, _, _| {}).map_err(|error| {
        anyhow!("commit {commit:.9} does not build here; choose another revision, or mend this: {error}")
    })?;
    let copy = Workspace { project, options, ..workspace.clone() };
    let current = copy.analyse(built, SystemTime::now(), &Default::default())?;
    // A program that does not build is only missing from the comparison, which counts it as changed.
    _ = copy.add_programs(&current);
    let tracked = exported.iter().filter_map(|path| Some(path.strip_prefix(&git.prefix).ok()?.to_owned())).collect();
    let mut build = of_project(&current, tracked, header(workspace, None, Some(commit.to_owned()), true));
    build.header.clean = true;
    if let Err(error) = workspace.store.add_build(&build) {
        ui::warn(error);
    }
    Ok(build)
}
