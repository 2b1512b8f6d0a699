use super::{compare, status};
use crate::args::BuildArgs;
use crate::exit::{Exit, Usage};
use crate::scope::find_test;
use crate::ui;
use crate::workspace::Workspace;
use anyhow::Result;
use testimpact_schemas::plan::Change;
use testimpact_schemas::report::{SCHEMA, State, Test, TestList};

#[derive(clap::Args)]
pub struct Args {
    /// Tests, each in every configuration unless one is given; with none, all tests of the given configuration
    #[arg(value_name = "TEST")]
    names: Vec<String>,
    /// The tests that `compare PREVIOUS` recommends
    #[arg(long, value_name = "PREVIOUS", conflicts_with = "names")]
    recommended: Option<Option<String>>,
    /// The build in use, for --recommended
    #[arg(long, value_name = "NAME", requires = "recommended")]
    in_use: Option<String>,
    /// Every test
    #[arg(long, conflicts_with_all = ["names", "recommended"])]
    all: bool,
    /// Only tests of this category
    #[arg(long, value_name = "NAME", conflicts_with = "recommended")]
    category: Vec<String>,
    #[command(flatten)]
    build: BuildArgs,
}

pub fn run(args: &Args) -> Result<Exit> {
    let workspace = Workspace::open(&args.build)?;
    let mut tests: Vec<Test> = match &args.recommended {
        Some(previous) => {
            let args =
                compare::Args { previous: previous.clone(), in_use: args.in_use.clone(), build: args.build.clone() };
            compare::of(&workspace, &args)?.selection.tests
        }
        None if args.names.is_empty() && !args.all && args.category.is_empty() && !args.build.picks_configuration() => {
            return Err(Usage(
                "say what to reset: tests, --recommended, --config NAME, --category NAME or --all".into(),
            )
            .into());
        }
        None => status::pairs(&workspace, &args.build, &args.category)?.into_iter().map(|pair| pair.test).collect(),
    };
    if !args.names.is_empty() {
        let ids: Vec<_> = tests.iter().map(Test::test_id).collect();
        let named = args.names.iter().map(|name| find_test(name, &ids)).collect::<Result<Vec<_>, _>>()?;
        tests.retain(|test| named.contains(&&test.test_id()));
    }
    if !tests.is_empty() {
        workspace.store.add_change(Change::Reset(
            tests.iter().map(|test| (test.configuration.clone(), test.test_id())).collect(),
        ))?;
    }
    tests.iter_mut().for_each(|test| test.state = Some(State::Active));
    if !ui::style().quiet {
        say!("Reset {} to active.", ui::count(tests.len(), "test"));
        ui::list(tests.iter().map(|test| format!("{} [{}]", test.id, test.configuration)), 20);
    }
    ui::json(&TestList { schema: SCHEMA, tests });
    Ok(Exit::Success)
}
