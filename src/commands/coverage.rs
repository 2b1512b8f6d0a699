use crate::args::{BuildArgs, ChoiceArgs};
use crate::covered::{Covered, areas};
use crate::exit::{Exit, Usage};
use crate::selection::{self, Prepared};
use crate::ui::{self, FAINT, STRONG, WARY};
use crate::workspace::{Current, Recorded, Workspace};
use anyhow::Result;
use std::collections::{BTreeSet, HashSet};
use std::fmt::Write;
use testimpact_collector::OwnFunction;
use testimpact_harness::cargo::outline::Outline;
use testimpact_recommender::Between;
use testimpact_recommender::git::Git;
use testimpact_schemas::report::{Area, Coverage, FunctionCoverage, SCHEMA};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    Lcov,
}

#[derive(clap::Args)]
pub struct Args {
    /// How to print it
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
    /// Also list the functions changed since the merge base with REV that no test reaches
    #[arg(long, value_name = "REV")]
    since: Option<String>,
    /// Exit with 1 if less than this share of the functions is covered
    #[arg(long, value_name = "PERCENT", value_parser = percentage)]
    fail_under: Option<f64>,
    /// Count only the tests of this category
    #[arg(long, value_name = "NAME")]
    category: Vec<String>,
    #[command(flatten)]
    build: BuildArgs,
}

fn percentage(text: &str) -> Result<f64, &'static str> {
    text.trim_end_matches('%')
        .parse()
        .ok()
        .filter(|number| (0.0..=100.0).contains(number))
        .ok_or("expected a percentage from 0 to 100")
}

pub fn run(args: &Args) -> Result<Exit> {
    if args.format == Format::Lcov && ui::style().json {
        return Err(Usage("--format lcov cannot go with --json".into()).into());
    }
    let choice = ChoiceArgs { category: args.category.clone(), ..ChoiceArgs::default() };
    let prepared = Prepared::new(Workspace::open(&args.build)?, &choice)?;
    let Prepared { workspace, current, recorded, .. } = &prepared;
    let covered = Covered::new(current, recorded, &prepared.in_scope(&choice)?);
    if covered.stale > 0 {
        ui::warn(format_args!(
            "{} without a record that holds, and not counted; `testimpact run` mends that",
            ui::count(covered.stale, "test")
        ));
    }
    let has_lines = covered.functions.iter().any(|function| !function.methods.is_empty());
    if !has_lines && !covered.functions.is_empty() {
        ui::warn("no method could be tied to a source line; coverage needs a build with debug information");
    }
    let functions = covered.list();
    let changed = args
        .since
        .as_ref()
        .map(|revision| changed_since(workspace, current, recorded, revision, &covered.functions))
        .transpose()?;
    let unreached = |index: &usize| functions[*index].tests == 0;
    let coverage = Coverage {
        schema: SCHEMA,
        overall: Area::new(".", functions.iter().filter(|function| function.tests > 0).count(), functions.len()),
        stale_tests: covered.stale,
        folders: areas(&functions, |path| path.match_indices('/').map(|(slash, _)| &path[..slash])),
        files: areas(&functions, std::iter::once),
        changed_unreached: changed
            .map(|changed| changed.into_iter().filter(unreached).map(|index| functions[index].clone()).collect()),
        functions,
    };
    match args.format {
        Format::Lcov => ui::raw(lcov(workspace, &coverage.functions)?),
        Format::Json if !ui::style().json => ui::raw(serde_json::to_string(&coverage)? + "\n"),
        Format::Json | Format::Text => {
            ui::json(&coverage);
            describe(&coverage);
        }
    }
    let too_low = args.fail_under.filter(|least| coverage.overall.percent < *least);
    too_low.inspect(|least| {
        ui::error(format_args!("coverage is {:.1}%, which is under {least}%", coverage.overall.percent))
    });
    Ok(if too_low.is_some() { Exit::Failure } else { Exit::Success })
}

/// The positions of the functions that differ from the merge base. One that is in no program is judged by its source.
fn changed_since(
    workspace: &Workspace,
    current: &Current,
    recorded: &Recorded,
    revision: &str,
    functions: &[OwnFunction],
) -> Result<BTreeSet<usize>> {
    let (base, now) = selection::since_builds(workspace, current, recorded, revision)?;
    let (between, git) = (Between::new(&base, &now, &workspace.settings), Git::open(&workspace.project.root)?);
    let changed: HashSet<_> = between.methods.iter().map(|change| change.id).collect();
    let mut found: BTreeSet<_> =
        (0..functions.len()).filter(|&index| functions[index].methods.iter().any(|id| changed.contains(id))).collect();
    for &file in between.files.keys().filter(|file| file.path().extension() == Some("rs".as_ref())) {
        let old = base.header.commit.as_ref().and_then(|commit| git.text_at(commit, file.path()));
        let new = std::fs::read_to_string(current.inputs.roots().resolve(file)).ok();
        let [old, new] = [old, new].map(|text| Outline::of(&text.unwrap_or_default()).unwrap_or_default().functions);
        for edited in new.iter().filter(|new| !old.iter().any(|old| old.name == new.name && old.tokens == new.tokens)) {
            found.extend(
                functions.iter().position(|it| it.file == *file && it.lines == edited.lines && it.name == edited.name),
            );
        }
    }
    Ok(found)
}

fn describe(coverage: &Coverage) {
    let row = |area: &Area| format!("{:5.1}% {:>11}", area.percent, format!("{}/{}", area.covered, area.total));
    let mut rows: Vec<_> = coverage
        .folders
        .iter()
        .map(|area| (area, true))
        .chain(coverage.files.iter().map(|area| (area, false)))
        .collect();
    rows.sort_by_key(|(area, _)| std::path::Path::new(&area.path));
    for (area, is_folder) in rows.into_iter().filter(|_| !ui::style().quiet) {
        if is_folder {
            say!("{STRONG}{}  {}/{STRONG:#}", row(area), area.path)
        } else {
            say!("{}  {}", row(area), area.path)
        }
    }
    let place = |it: &FunctionCoverage| format!("{} {FAINT}({}:{}){FAINT:#}", it.name, it.path, it.line);
    let (heading, unreached): (_, Vec<_>) = match &coverage.changed_unreached {
        Some(changed) => ("Changed, and reached by no test", changed.iter().map(place).collect()),
        None => ("Reached by no test", coverage.functions.iter().filter(|it| it.tests == 0).map(place).collect()),
    };
    if !ui::style().quiet {
        say!("{WARY}{heading}:{WARY:#}{}", if unreached.is_empty() { " none" } else { "" });
        ui::list(unreached.iter(), 25);
    }
    say!(
        "{STRONG}{:.1}% of functions covered{STRONG:#} ({} of {})",
        coverage.overall.percent,
        coverage.overall.covered,
        coverage.overall.total
    );
}

/// See geninfo(1). We know functions only, so each one's first line stands for it.
fn lcov(workspace: &Workspace, functions: &[FunctionCoverage]) -> Result<String> {
    let mut text = String::new();
    for file in functions.chunk_by(|a, b| a.path == b.path) {
        writeln!(
            text,
            "TN:\nSF:{}",
            workspace.project.root.join(&file[0].path).display().to_string().replace('\n', " ")
        )?;
        let mut seen = HashSet::new();
        let mut lines = std::collections::BTreeMap::<u32, u64>::new();
        for function in file {
            // A comma ends a name, and a name has to be unique in its file.
            let (name, line) = (function.name.replace([',', '\n'], ";"), function.line.max(1));
            let name = if seen.insert(name.clone()) { name } else { format!("{name}@{line}") };
            writeln!(text, "FN:{line},{name}\nFNDA:{},{name}", function.tests)?;
            *lines.entry(line).or_default() += function.tests;
        }
        writeln!(text, "FNF:{}\nFNH:{}", file.len(), file.iter().filter(|function| function.tests > 0).count())?;
        lines.iter().try_for_each(|(line, tests)| writeln!(text, "DA:{line},{tests}"))?;
        writeln!(text, "LF:{}\nLH:{}\nend_of_record", lines.len(), lines.values().filter(|&&tests| tests > 0).count())?;
    }
    Ok(text)
}
