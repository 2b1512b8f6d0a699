//! The choice of tests that `run`, `select`, `why` and `audit` share.

use crate::args::ChoiceArgs;
use crate::builds;
use crate::commands::share::pull_quietly;
use crate::exit::unknown;
use crate::known::Traits;
use crate::live::Live;
use crate::scope::{self, Filters};
use crate::timings;
use crate::ui::{self, FAINT, STRONG, WARY};
use crate::workspace::{Current, Recorded, Workspace};
use anyhow::Result;
use std::collections::{HashMap, HashSet};
use testimpact_collector::missing_fixtures;
use testimpact_harness::Test;
use testimpact_recommender::git::Git;
use testimpact_recommender::{Between, Candidate, Choice, Chosen, World, choose, shard};
use testimpact_schemas::build::Build;
use testimpact_schemas::report::{self, Mode, Reason, ReasonKind, SCHEMA, Selection};
use testimpact_schemas::{TestId, TestKind};

/// How many reasons each test gets, except from `why`.
pub const REASONS: usize = 20;

/// A test under consideration.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub id: &'a TestId,
    pub kind: TestKind,
    /// `None` for a test that somebody else has to run.
    pub test: Option<&'a Test>,
}

pub struct Selected<'a> {
    pub entries: Vec<Entry<'a>>,
    /// Its candidates are `entries`.
    pub choice: Choice,
    /// Why the choice could not be narrowed.
    pub everything: Option<String>,
}

/// Every test of the build, then those that are run by hand or under `collect --test`.
pub fn entries<'a>(current: &'a Current, recorded: &'a Recorded) -> Vec<Entry<'a>> {
    let built = current.tests.tests.iter().map(|test| Entry { id: &test.id, kind: test.kind(), test: Some(test) });
    let external = recorded.history.tests.iter().filter(|(id, _)| id.is_external());
    built
        .chain(external.filter_map(|(id, test)| Some(Entry { id, kind: test.results.first()?.kind, test: None })))
        .collect()
}

/// A built project with its records, ready to choose from.
pub struct Prepared {
    pub workspace: Workspace,
    pub current: Current,
    pub recorded: Recorded,
    filters: Filters,
}

impl Prepared {
    pub fn new(mut workspace: Workspace, args: &ChoiceArgs) -> Result<Prepared> {
        let filters = Filters::take(args, &mut workspace)?;
        let (current, recorded) =
            workspace.prepare_after(|| pull_quietly(&workspace, &args.remote, args.since.is_some()))?;
        Ok(Prepared { workspace, current, recorded, filters })
    }

    /// The entries that the filters, categories and shard admit.
    pub fn in_scope(&self, args: &ChoiceArgs) -> Result<Vec<Entry<'_>>> {
        let Prepared { workspace, current, recorded, filters } = self;
        let labels = current.tests.tests.iter().flat_map(|test| &test.suite.properties.labels);
        scope::check_categories(&args.category, &scope::category_names(&workspace.settings, labels))?;
        let mut admitted = entries(current, recorded);
        admitted.retain(|entry| filters.admits(entry.id));
        if let Some(filter) = filters.wanted.first().filter(|_| admitted.is_empty()) {
            if current.tests.left_out.iter().any(|test| filters.admits(&test.id)) {
                anyhow::bail!(crate::exit::Usage(format!(
                    "only ignored tests match `{filter}`; add `-- --ignored` to run them"
                )));
            }
            let ids: Vec<_> = entries(current, recorded).iter().map(|entry| entry.id.to_string()).collect();
            return Err(unknown("test", filter, ids.iter().map(String::as_str)).into());
        }
        admitted.retain(|entry| {
            let traits = || entry.test.map_or(Traits::bare(entry.kind), |test| Traits::of(test, workspace));
            let is_in = |name: &String| {
                scope::in_category(name, &workspace.settings, entry.id, &traits(), recorded.history.tests.get(entry.id))
            };
            args.category.is_empty() || args.category.iter().any(is_in)
        });
        if let Some(shard) = args.shard {
            let timings = args.timings.as_deref().map(timings::read).transpose()?.unwrap_or_default();
            let tests: Vec<_> = current
                .tests
                .tests
                .iter()
                .filter(|test| filters.admits(&test.id))
                .map(|test| (&test.id, test.kind()))
                .collect();
            let owners: HashMap<_, _> =
                tests.iter().map(|test| test.0).zip(shard::owners(&tests, &timings, shard.count)).collect();
            admitted.retain(|entry| owners.get(entry.id).copied().unwrap_or(0) == shard.index);
        }
        Ok(admitted)
    }

    /// `limit` says how many reasons each test gets.
    pub fn select<'a>(
        &'a self,
        mut entries: Vec<Entry<'a>>,
        args: &ChoiceArgs,
        limit: &dyn Fn(&TestId) -> usize,
    ) -> Selected<'a> {
        let Prepared { workspace, current, recorded, filters } = self;
        let named = !filters.wanted.is_empty();
        let has_lost_outputs = |id: &TestId| {
            let outputs = recorded
                .history
                .tests
                .get(id)
                .and_then(|test| test.records().next())
                .map(|(result, _)| &result.outputs);
            outputs.into_iter().flatten().any(|(_, digest)| !workspace.store.output_path(*digest).exists())
        };
        let since = args
            .since
            .as_ref()
            .filter(|_| !args.all)
            .map(|revision| since_builds(workspace, current, recorded, revision));
        let mut everything = match &since {
            Some(Err(error)) => Some(format!("--since cannot narrow the choice: {error}")),
            _ => args.all.then(|| "--all was given".to_owned()),
        };
        let since = since.and_then(Result::ok);
        let between = since.as_ref().map(|(base, now)| Between::new(base, now, &workspace.settings));
        let base = between.as_ref().map(Between::previous);

        let live = Live::new(&current.inputs, &current.tests.tests);
        let candidate = |entry: &Entry<'a>| {
            let forced = match &everything {
                Some(why) => Some(why.as_str()),
                None if named && !args.impacted => Some("it was named"),
                None if args.needs_outputs && has_lost_outputs(entry.id) => {
                    Some("its outputs are needed, and no longer kept")
                }
                None => workspace
                    .settings
                    .always_run
                    .matches_test(entry.id)
                    .then_some("`always-run` in testimpact.toml names it"),
            };
            let earlier_command = since.as_ref().and_then(|(base, _)| Some(base.tests.get(entry.id)?.1));
            Candidate {
                id: entry.id,
                subject: live.subject(entry.test),
                earlier_command,
                limit: limit(entry.id),
                forced: forced.map(|why| Reason::new(ReasonKind::Requested, why)),
            }
        };
        let candidates: Vec<_> = entries.iter().map(candidate).collect();
        let mut choice = choose(&candidates, &recorded.history, &live, base.as_ref().map(|base| base as &dyn World));
        add_fixtures(&current.tests.tests, &mut entries, &mut choice);

        if since.is_some() && ui::style().verbose {
            let relevant =
                choice.changed.iter().filter(|reason| reason.is_in_project()).filter_map(|reason| reason.path.as_ref());
            relevant.collect::<std::collections::BTreeSet<_>>().iter().for_each(|path| say!("  relevant  {path}"));
        }
        let has_record =
            |entry: &Entry| recorded.history.tests.get(entry.id).is_some_and(|test| test.records().next().is_some());
        if !entries.is_empty() && !entries.iter().any(has_record) {
            everything.get_or_insert_with(|| "no test has a record yet".into());
        }
        Selected { entries, choice, everything }
    }
}

/// The builds of the merge base with `revision` and of the working tree.
pub fn since_builds(
    workspace: &Workspace,
    current: &Current,
    recorded: &Recorded,
    revision: &str,
) -> Result<(Build, Build)> {
    let git = Git::open(&workspace.project.root)?;
    let base = git.merge_base(revision)?;
    let builds = (
        builds::of_commit(workspace, &recorded.catalog, &git, &base)?,
        builds::of_working_tree(workspace, current, None),
    );
    if ui::style().verbose {
        say!("{STRONG}Since {base:.9}{STRONG:#}, the merge base with {revision}:");
        match git.changed_files(&base) {
            Err(error) => say!("  {FAINT}the changed files cannot be listed: {error}{FAINT:#}"),
            Ok(files) => {
                for (heading, paths) in
                    [("committed", files.committed), ("modified", files.modified), ("untracked", files.untracked)]
                {
                    paths.iter().for_each(|path| say!("  {heading:9} {}", path.display()));
                }
            }
        }
    }
    Ok(builds)
}

impl<'a> Selected<'a> {
    pub fn chosen(&self) -> impl Iterator<Item = (Entry<'a>, &Chosen)> {
        self.choice.chosen.iter().map(|chosen| (self.entries[chosen.candidate], chosen))
    }

    /// What the skipped tests took when they last ran, one after another.
    pub fn seconds_saved(&self, recorded: &Recorded) -> f64 {
        let skipped =
            self.choice.skipped.iter().map(|(index, _)| self.entries[*index]).filter(|entry| entry.test.is_some());
        skipped
            .filter_map(|entry| recorded.history.tests.get(entry.id)?.seconds())
            .fold(0.0, |sum, seconds| sum + f64::from(seconds))
    }

    pub fn report(&self, workspace: &Workspace) -> Selection {
        let tests: Vec<_> = self
            .chosen()
            .map(|(entry, chosen)| {
                report::Test::new(entry.id, entry.kind, &workspace.configuration, chosen.reasons.clone())
            })
            .collect();
        let mode = match &self.everything {
            _ if tests.is_empty() => Mode::None,
            Some(_) => Mode::All,
            None => Mode::Direct,
        };
        Selection {
            schema: SCHEMA,
            mode,
            reason: self.everything.clone(),
            total: self.entries.len(),
            changed: self.choice.changed.clone(),
            unreached: Vec::new(),
            tests,
            shards: None,
        }
    }
}

/// Adds the CTest fixtures that the chosen tests need, as CTest does, even from outside the filters.
pub fn add_fixtures<'a>(tests: &'a [Test], entries: &mut Vec<Entry<'a>>, choice: &mut Choice) {
    if !tests.iter().any(|test| test.suite.properties.has_fixtures()) {
        return;
    }
    let chosen: HashSet<_> = choice.chosen.iter().map(|chosen| entries[chosen.candidate].id).collect();
    let places: HashMap<_, _> = entries.iter().enumerate().map(|(index, entry)| (entry.id, index)).collect();
    for (helper, user) in
        missing_fixtures(tests, &(0..tests.len()).filter(|&it| chosen.contains(&tests[it].id)).collect::<Vec<_>>())
    {
        let test = &tests[helper];
        let candidate = places.get(&test.id).copied().unwrap_or_else(|| {
            entries.push(Entry { id: &test.id, kind: test.kind(), test: Some(test) });
            entries.len() - 1
        });
        choice.skipped.retain(|(index, _)| *index != candidate);
        let reason = Reason::new(ReasonKind::Requested, format!("it is a fixture of {}", tests[user].id));
        choice.chosen.push(Chosen { candidate, reasons: vec![reason], ..Chosen::default() });
    }
}

/// Says what changed, for `-v`.
pub fn describe_changes(selection: &Selection) {
    let (own, others): (Vec<_>, Vec<_>) =
        selection.changed.iter().partition(|it| it.kind != ReasonKind::Method || it.is_in_project());
    if !selection.changed.is_empty() {
        say!("{STRONG}Changed:{STRONG:#}");
    }
    let shown = if own.is_empty() { &others[..others.len().min(20)] } else { &own[..] };
    shown.iter().for_each(|reason| say!("  {reason}"));
    if shown.len() < selection.changed.len() {
        say!(
            "  {FAINT}and {} outside the project's sources{FAINT:#}",
            ui::count(selection.changed.len() - shown.len(), "method")
        );
    }
}

pub fn describe_unreached(unreached: &[Reason]) {
    if !unreached.is_empty() {
        say!("{WARY}No test reaches this changed code:{WARY:#}");
        ui::list(unreached.iter().map(Reason::subject), 10);
    }
}

/// `3 of 44 tests are impacted`
pub fn headline(selection: &Selection) -> String {
    let (chosen, total) = (selection.tests.len(), ui::count(selection.total, "test"));
    match &selection.reason {
        _ if selection.total == 0 => "Nothing to run: there are no tests".into(),
        _ if chosen == 0 => format!("Nothing to run: 0 of {total} impacted"),
        Some(why) => format!("{chosen} of {total} selected: {why}"),
        None => format!("{chosen} of {total} impacted"),
    }
}
