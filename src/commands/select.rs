use crate::args::ChoiceArgs;
use crate::exit::{Exit, Usage};
use crate::reporters::filters::{self, Format};
use crate::selection::{self, Prepared, REASONS};
use crate::timings;
use crate::ui::{self, FAINT, STRONG};
use crate::unreached::Rebuilt;
use crate::workspace::Workspace;
use anyhow::Result;
use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use testimpact_recommender::shard;
use testimpact_schemas::TestKind;
use testimpact_schemas::report::{Selection, Test};

/// The seconds that a test which has never run is taken to need.
const UNTIMED: f32 = 0.1;

pub const EXAMPLES: &str = r#"Examples:
  testimpact select -v
  cargo nextest run --no-tests=pass -E "$(testimpact select --format nextest)"
  ctest --test-dir build -R "$(testimpact select --format ctest)""#;

#[derive(clap::Args)]
pub struct Args {
    /// Print the choice for another runner
    #[arg(long, value_enum)]
    format: Option<Format>,
    /// Write the chosen tests' recorded durations, for the shards' --timings
    #[arg(long, value_name = "FILE")]
    write_timings: Option<PathBuf>,
    #[command(flatten)]
    choice: ChoiceArgs,
}

pub fn run(args: &Args) -> Result<Exit> {
    if args.format.is_some() && (ui::style().json || ui::style().verbose) {
        return Err(Usage("--format prints for another runner, so it cannot go with --json or -v".into()).into());
    }
    let prepared = Prepared::new(Workspace::open(&args.choice.build)?, &args.choice)?;
    let Prepared { workspace, current, recorded, .. } = &prepared;
    let selected = prepared.select(prepared.in_scope(&args.choice)?, &args.choice, &|_| REASONS);
    let timed = selected.chosen().filter(|(entry, _)| entry.test.is_some());
    let timings: BTreeMap<_, _> =
        timed.map(|(entry, chosen)| (entry.id.to_string(), f64::from(chosen.seconds.unwrap_or(UNTIMED)))).collect();
    args.write_timings.as_ref().map(|path| timings::write(path, &timings)).transpose()?;
    if let Some(format) = args.format {
        let chosen: HashSet<_> = selected.chosen().map(|(entry, _)| entry.id).collect();
        let tests: Vec<_> = current.tests.tests.iter().map(|test| (test, chosen.contains(&test.id))).collect();
        if format == Format::Nextest && tests.iter().any(|(test, chosen)| *chosen && test.kind() == TestKind::Doctest) {
            ui::note("doctests are impacted too, which nextest does not run; `testimpact run --doc` does");
        }
        ui::raw(filters::render(format, &tests));
        return Ok(Exit::Success);
    }
    let unreached = Rebuilt::new(workspace, current).unreached(&recorded.history, &selected.choice.changed);
    let shards = shard::worth_starting(&timings.into_values().collect::<Vec<_>>());
    let mut selection = Selection { shards: Some(shards), ..selected.report(workspace) };
    selection.add_unreached(&unreached);
    ui::json(&selection);
    if ui::style().verbose {
        selection::describe_changes(&selection);
    }
    selection.tests.iter().filter(|_| !ui::style().json).for_each(|test| describe(test, &test.id));
    if !ui::style().quiet {
        selection::describe_unreached(&selection.unreached);
        let advice = if shards > 1 { format!("; {shards} shards are worth starting") } else { String::new() };
        say!("{STRONG}{}{STRONG:#}{advice}", selection::headline(&selection));
    }
    Ok(Exit::Success)
}

/// Prints `title` with the test's first reason or, with `-v`, all that it has.
pub fn describe(test: &Test, title: &str) {
    match &test.reasons[..] {
        [first, rest @ ..] if !ui::style().verbose && !ui::style().quiet => {
            say!("{title}  {FAINT}{first}{}{FAINT:#}", if rest.is_empty() { "" } else { ", and more" });
        }
        reasons => {
            say!("{title}");
            reasons.iter().filter(|_| ui::style().verbose).for_each(|reason| say!("    {FAINT}{reason}{FAINT:#}"));
        }
    }
}
