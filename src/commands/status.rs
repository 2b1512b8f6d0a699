use crate::args::BuildArgs;
use crate::exit::{Exit, unknown};
use crate::known::{Known, Traits};
use crate::scope;
use crate::ui::{self, BAD, FAINT, GOOD, STRONG, WARY};
use crate::workspace::Workspace;
use anyhow::Result;
use std::collections::{BTreeMap, BTreeSet};
use testimpact_schemas::impact::History;
use testimpact_schemas::report::{Counts, SCHEMA, State, Status, Test};
use testimpact_store::{Catalog, Scope};

#[derive(clap::Args)]
pub struct Args {
    /// Only tests of this category
    #[arg(long, value_name = "NAME")]
    category: Vec<String>,
    #[command(flatten)]
    build: BuildArgs,
}

pub struct Pair {
    pub test: Test,
    categories: Vec<String>,
}

/// Adds the pair's state, and the builds that it last ran and passed on.
pub fn with_state(test: Test, history: &History, catalog: &Catalog) -> Test {
    let Some(known) = history.tests.get(&test.test_id()) else { return Test { state: Some(State::Active), ..test } };
    let build = known.results.first().and_then(|result| catalog.build_label(result.run));
    let last_passed =
        known.results.iter().find(|result| result.passed()).and_then(|result| catalog.build_label(result.run));
    Test { state: Some(known.state()), build, last_passed, ..test }
}

/// The test plan: every pair, or those of the chosen configuration and categories. It builds nothing.
pub fn pairs(workspace: &Workspace, args: &BuildArgs, categories: &[String]) -> Result<Vec<Pair>> {
    let contents = workspace.load(Scope::All)?;
    let mut listed: BTreeMap<_, _> =
        Known::all(&workspace.store).into_iter().map(|known| (known.configuration, known.tests)).collect();
    for (configuration, history) in &contents.histories {
        let tests = listed.entry(configuration.clone()).or_default();
        // A test that the last build no longer had is gone. Where there was no build, the records are all that we know.
        let was_built = !tests.is_empty();
        for (id, test) in history.tests.iter().filter(|(id, test)| id.is_external() || !was_built || test.is_active()) {
            tests.entry(id.clone()).or_insert(Traits::bare(
                test.results.first().map_or(testimpact_schemas::TestKind::Test, |result| result.kind),
            ));
        }
    }
    if args.picks_configuration() && !listed.contains_key(&workspace.configuration) {
        return Err(unknown("configuration", &workspace.configuration.0, listed.keys().map(|it| it.0.as_str())).into());
    }
    let names = scope::category_names(
        &workspace.settings,
        listed.values().flat_map(|tests| tests.values()).flat_map(|traits| &traits.labels),
    );
    scope::check_categories(categories, &names)?;
    let (none, mut pairs) = (History::default(), Vec::new());
    for (configuration, tests) in
        listed.iter().filter(|(it, _)| !args.picks_configuration() || **it == workspace.configuration)
    {
        let history = contents.histories.get(configuration).unwrap_or(&none);
        for (id, traits) in tests {
            let is_in = |name: &&&str| scope::in_category(name, &workspace.settings, id, traits, history.tests.get(id));
            let own: Vec<_> = names.iter().filter(is_in).map(ToString::to_string).collect();
            if categories.is_empty() || own.iter().any(|name| categories.contains(name)) {
                pairs.push(Pair {
                    test: with_state(Test::new(id, traits.kind, configuration, Vec::new()), history, &contents.catalog),
                    categories: own,
                });
            }
        }
    }
    Ok(pairs)
}

pub fn run(args: &Args) -> Result<Exit> {
    let workspace = Workspace::open(&args.build)?;
    let pairs = pairs(&workspace, &args.build, &args.category)?;
    let (mut total, mut categories) = (Counts::default(), BTreeMap::<String, Counts>::new());
    let configurations: BTreeSet<_> = pairs.iter().map(|pair| &pair.test.configuration).collect();
    for Pair { test, categories: own } in &pairs {
        let state = test.state.unwrap_or(State::Active);
        total.add(state);
        own.iter().for_each(|name| categories.entry(name.clone()).or_default().add(state));
        let ink = [WARY, GOOD, BAD][state as usize];
        let build = test.build.as_ref().map(|build| format!("on {build}")).unwrap_or("never run".into());
        if !ui::style().quiet && !ui::style().json {
            say!("{ink}{state:6}{ink:#} {} [{}] {FAINT}{build}{FAINT:#}", test.id, test.configuration);
        }
    }
    categories.iter().for_each(|(name, counts)| say!("{FAINT}category {name}: {counts}{FAINT:#}"));
    say!("{STRONG}{total}{STRONG:#} in {}", ui::count(configurations.len(), "configuration"));
    super::manual::mention_open(&workspace);
    if pairs.is_empty() {
        ui::note("no test is known yet; `testimpact run` finds and runs them");
    }
    ui::json(&Status { schema: SCHEMA, categories, tests: pairs.into_iter().map(|pair| pair.test).collect() });
    Ok(Exit::Success)
}
