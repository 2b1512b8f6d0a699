use super::build::{WORKING_TREE, named};
use crate::args::BuildArgs;
use crate::builds;
use crate::exit::{Exit, Usage};
use crate::known::Known;
use crate::live::Live;
use crate::selection::{self, REASONS};
use crate::ui::{self, FAINT, STRONG};
use crate::workspace::{Current, Workspace};
use anyhow::Result;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use testimpact_harness::BuildOptions;
use testimpact_recommender::git::{Git, GitError};
use testimpact_recommender::{Between, Judge, Recommendation, unreached};
use testimpact_schemas::build::{Build, BuildHeader};
use testimpact_schemas::impact::History;
use testimpact_schemas::report::{Comparison, Mode, Reason, ReasonKind, Selection, Test};
use testimpact_schemas::{Configuration, TestId, TestKind};
use testimpact_store::{Catalog, Scope};

pub const EXAMPLES: &str = "\
Examples:
  testimpact compare 41               Build 41 against the build in use
  testimpact compare 41 --in-use 43   Build 41 against build 43
  testimpact compare v1.2.0           A git revision against the build in use";

#[derive(clap::Args, Clone)]
pub struct Args {
    /// A build's name or a git revision [default: the build before the one in use, else HEAD]
    pub previous: Option<String>,
    /// The build in use, or `.` for the working tree [default: the one that `build use` chose, else the working tree]
    #[arg(long, value_name = "NAME")]
    pub in_use: Option<String>,
    #[command(flatten)]
    pub build: BuildArgs,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Side {
    Named(String),
    Revision(String),
    WorkingTree,
}

impl std::fmt::Display for Side {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Side::Named(name) | Side::Revision(name) => f.write_str(name),
            Side::WorkingTree => f.write_str("the working tree"),
        }
    }
}

pub fn run(args: &Args) -> Result<Exit> {
    let comparison = of(&Workspace::open(&args.build)?, args)?;
    ui::json(&comparison);
    describe(&comparison);
    if !comparison.selection.tests.is_empty() && !ui::style().quiet {
        let previous = shlex::try_quote(&comparison.previous).unwrap_or_default();
        let in_use = args
            .in_use
            .as_ref()
            .and_then(|name| shlex::try_quote(name).ok())
            .map(|name| format!(" --in-use {name}"))
            .unwrap_or_default();
        say!("{FAINT}To make them active: testimpact reset --recommended {previous}{in_use}{FAINT:#}");
    }
    Ok(Exit::Success)
}

/// The comparison that the arguments ask for.
pub fn of(workspace: &Workspace, args: &Args) -> Result<Comparison> {
    let catalog = workspace.load(Scope::None)?.catalog;
    let names = catalog.build_names();
    let in_use = args
        .in_use
        .as_deref()
        .or(catalog.in_use())
        .filter(|name| *name != WORKING_TREE)
        .map(|name| named(&catalog, name))
        .transpose()?;
    let previous = match &args.previous {
        Some(name) if names.contains(&name.as_str()) => Side::Named(name.clone()),
        Some(revision) => {
            // A shallow clone may well lack a real revision, and a rewritten branch a real commit. Anything else is a slip.
            let is_commit_id = revision.len() >= 7 && revision.bytes().all(|byte| byte.is_ascii_hexdigit());
            match Git::open(&workspace.project.root).and_then(|git| git.commit(revision)) {
                Ok(_) | Err(GitError::Unknown { shallow: true, .. } | GitError::NoCommit) => {}
                Err(GitError::Unknown { .. }) if is_commit_id || revision.contains(['/', '~', '^']) => {}
                Err(error) => {
                    return Err(Usage(format!(
                        "{}\nNor is it a revision: {error}",
                        named(&catalog, revision).map_or_else(|it| it.0, Into::into)
                    ))
                    .into());
                }
            }
            Side::Revision(revision.clone())
        }
        None => match names.iter().take_while(|name| Some(**name) != in_use).last() {
            Some(name) => Side::Named(name.to_string()),
            None if in_use.is_none() => Side::Revision("HEAD".into()),
            None => {
                return Err(Usage(
                    "the build in use is the first one; name a build or a revision to compare it with".into(),
                )
                .into());
            }
        },
    };
    compare(
        workspace,
        &previous,
        &in_use.map_or(Side::WorkingTree, |name| Side::Named(name.to_owned())),
        args.build.picks_configuration(),
    )
}

/// Fetches each side's build for a configuration, once however many configurations share it.
struct Builds<'a> {
    catalog: &'a Catalog,
    taken: BTreeMap<String, (Rc<Build>, Option<Rc<Current>>)>,
}

/// What a configuration is called without `--config`, which is the same for those that are built alike.
fn unnamed(workspace: &Workspace) -> Configuration {
    workspace.project.configuration(&BuildOptions { name: None, ..workspace.options.clone() })
}

impl<'a> Builds<'a> {
    fn header(&self, workspace: &Workspace, name: &str) -> Option<&'a BuildHeader> {
        let own = self
            .catalog
            .named_build(name, &workspace.configuration)
            .filter(|it| it.configuration == workspace.configuration);
        own.or_else(|| self.catalog.named_build(name, &unnamed(workspace)))
    }

    fn get(
        &mut self,
        workspace: &Workspace,
        side: &Side,
        history: &History,
    ) -> Result<(Rc<Build>, Option<Rc<Current>>)> {
        let stored = if let Side::Named(name) = side { self.header(workspace, name) } else { None };
        let key = stored.map_or_else(|| format!("{side:?} {}", unnamed(workspace)), |header| header.stamp.to_string());
        if let Some(taken) = self.taken.get(&key) {
            return Ok(taken.clone());
        }
        let taken = match (stored, side) {
            (Some(header), _) => (workspace.store.build(self.catalog, header)?, None),
            (None, Side::Revision(revision)) => {
                let git = Git::open(&workspace.project.root)?;
                (builds::of_commit(workspace, self.catalog, &git, &git.commit(revision)?)?, None)
            }
            (None, _) => {
                let current = workspace.build()?;
                workspace.add_unreported_modules(&current, history)?;
                workspace.add_programs(&current)?;
                (builds::of_working_tree(workspace, &current, None), Some(Rc::new(current)))
            }
        };
        Ok(self.taken.entry(key).or_insert((Rc::new(taken.0), taken.1)).clone())
    }
}

/// Compares two builds in every configuration that has run or, if `only_one`, in the workspace's own.
pub fn compare(workspace: &Workspace, previous: &Side, in_use: &Side, only_one: bool) -> Result<Comparison> {
    let mut contents = workspace.load(if only_one { Scope::One(&workspace.configuration) } else { Scope::All })?;
    if contents.histories.is_empty() {
        contents.histories.insert(workspace.configuration.clone(), History::default());
    }
    let mut builds = Builds { catalog: &contents.catalog, taken: BTreeMap::new() };
    let mut selection = Selection::of_none(0);
    let (mut commits, mut compared) = (None, BTreeSet::new());
    for (configuration, history) in &contents.histories {
        let known = Known::of(&workspace.store, configuration).filter(|_| *configuration != workspace.configuration);
        let own = known.map_or_else(
            || Workspace { configuration: configuration.clone(), ..workspace.clone() },
            |known| workspace.like(&known),
        );
        if matches!(previous, Side::Revision(_)) && unnamed(&own) != unnamed(workspace) {
            ui::note(format_args!(
                "configuration {configuration} is left out, as it needs another build of {previous}; its options bring it in"
            ));
            continue;
        }
        let stored_for = |side: &Side| match side {
            Side::Named(name) => builds.header(&own, name).map(|it| &it.configuration),
            _ => None,
        };
        let fits = |it: &Configuration| *it == own.configuration || *it == unnamed(&own);
        if let (Some(old), Some(new)) = (stored_for(previous), stored_for(in_use))
            && old != new
            && !(fits(old) && fits(new))
        {
            ui::warn(format_args!(
                "for configuration {configuration}, {previous} was stored as {old} and {in_use} as {new}, so their code differs throughout; `build add` both with the same options"
            ));
        }
        let (new, current) = builds.get(&own, in_use, history)?;
        let mut recommended = match builds.get(&own, previous, history) {
            Ok((old, _)) => {
                let between = Between::new(&old, &new, &workspace.settings);
                if compared.insert((old.header.stamp, new.header.stamp)) {
                    selection.changed.extend(between.changed());
                    selection.unreached.extend(unreached(&between.methods, contents.histories.values()));
                }
                commits = commits.or(old.header.commit.clone().zip(new.header.commit.clone()));
                between.recommend(history, REASONS)
            }
            Err(error) if matches!(previous, Side::Revision(_)) => {
                let why = selection.reason.insert(format!("the builds cannot be compared: {error}"));
                let every = |(id, kind): (&TestId, TestKind)| Recommendation {
                    id: id.clone(),
                    kind,
                    reasons: vec![Reason::new(ReasonKind::Unrecorded, &why)],
                };
                new.tests_with(history).into_iter().map(every).collect()
            }
            Err(error) => return Err(error),
        };
        if let Some(current) = current {
            add_stale(&mut recommended, &current, history);
        }
        selection.total += new.tests_with(history).len();
        let report = |it: Recommendation| {
            super::status::with_state(Test::new(&it.id, it.kind, configuration, it.reasons), history, &contents.catalog)
        };
        selection.tests.extend(recommended.into_iter().map(report));
    }
    for list in [&mut selection.changed, &mut selection.unreached] {
        let mut seen = BTreeSet::new();
        list.retain(|reason| seen.insert(reason.clone()));
    }
    selection.mode = if selection.tests.is_empty() {
        Mode::None
    } else if selection.reason.is_some() {
        Mode::All
    } else {
        Mode::Direct
    };
    let items = commits
        .map(|(from, to)| Git::open(&workspace.project.root)?.work_items(&from, &to, &workspace.settings.work_items));
    let work_items = items.transpose().unwrap_or_else(|error| {
        ui::warn(format_args!("the work items cannot be listed: {error}"));
        None
    });
    Ok(Comparison {
        selection,
        previous: previous.to_string(),
        in_use: in_use.to_string(),
        work_items: work_items.unwrap_or_default(),
    })
}

/// A build holds only the project's own files. With the working tree in use, we can see the other inputs too.
fn add_stale(recommended: &mut Vec<Recommendation>, current: &Current, history: &History) {
    let live = Live::new(&current.inputs, &current.tests.tests);
    let (mut judge, listed) =
        (Judge::new(&live, history), recommended.iter().map(|it| it.id.clone()).collect::<BTreeSet<_>>());
    for test in current.tests.tests.iter().filter(|test| !listed.contains(&test.id)) {
        let stale = history.tests.get(&test.id).filter(|it| judge.holding(it, live.subject(Some(test))).is_none());
        if let Some((result, record)) = stale.and_then(|it| it.records().next()) {
            let reasons = judge.reasons(result.run, record, live.subject(Some(test)), REASONS);
            recommended.push(Recommendation { id: test.id.clone(), kind: test.kind(), reasons });
        }
    }
}

pub fn describe(comparison: &Comparison) {
    let Comparison { selection, previous, in_use, work_items } = comparison;
    if ui::style().json {
        return;
    }
    let (own, others): (Vec<_>, Vec<_>) =
        selection.changed.iter().partition(|it| it.kind != ReasonKind::Method || it.is_in_project());
    say!(
        "{STRONG}Changes from {previous} to {in_use}:{STRONG:#}{}",
        if selection.changed.is_empty() { " none" } else { "" }
    );
    let has_sources = own.iter().any(|reason| reason.kind == ReasonKind::Method);
    ui::list(
        own.iter().chain(others.iter().filter(|_| !has_sources || ui::style().verbose)).collect::<Vec<_>>().into_iter(),
        40,
    );
    if has_sources && !others.is_empty() && !ui::style().verbose {
        say!("  {FAINT}and {} outside the project's sources{FAINT:#}", ui::count(others.len(), "method"));
    }
    selection::describe_unreached(&selection.unreached);
    if !work_items.is_empty() {
        say!("{STRONG}Work items:{STRONG:#}");
        work_items.iter().for_each(|item| {
            say!("  {:10} {} {FAINT}{}{FAINT:#}", item.id, item.title, item.link.as_deref().unwrap_or_default())
        });
    }
    let why = selection.reason.as_ref().map(|why| format!(", as {why}")).unwrap_or_default();
    say!("{STRONG}Recommended: {} of {}{STRONG:#}{why}", selection.tests.len(), ui::count(selection.total, "test"));
    for test in &selection.tests {
        let passed = test.last_passed.as_ref().map_or("never passed".into(), |build| format!("last passed on {build}"));
        super::select::describe(
            test,
            &format!(
                "  {:6} {} [{}] ({passed})",
                test.state.map(|it| it.to_string()).unwrap_or_default(),
                test.id,
                test.configuration
            ),
        );
    }
}
