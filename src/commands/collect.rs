use crate::args::{BuildArgs, LabelArg};
use crate::exit::Exit;
use crate::known::Known;
use crate::outside::{self, External};
use crate::ui;
use crate::workspace::Workspace;
use anyhow::Result;
use clap::{CommandFactory, Parser};
use std::ffi::OsString;
use std::time::Instant;
use testimpact_collector::{Attachment, Finished, Foreground, Ledger, Observer, Roles, Tests};
use testimpact_harness::System;
use testimpact_schemas::impact::Outcome;
use testimpact_schemas::plan::Change;
use testimpact_schemas::{TestId, TestKind};
use testimpact_store::Scope;

pub const EXAMPLES: &str = "\
Examples:
  testimpact collect -- cargo nextest run --workspace
  testimpact collect -- ctest --test-dir build -j8
  testimpact collect --test smoke -- ./smoke.sh";

#[derive(clap::Args)]
#[command(mut_arg("test", |test| test.long("test-target").hide(true)))]
pub struct Args {
    /// Record the whole command as one test of this name
    #[arg(long = "test", value_name = "NAME")]
    name: Option<String>,
    /// The runner and its arguments
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    #[command(flatten)]
    label: LabelArg,
    #[command(flatten)]
    build: BuildArgs,
}

#[derive(Parser)]
struct RunnerOptions {
    #[command(flatten)]
    build: BuildArgs,
}

/// The options among a runner's arguments that say what it builds and tests.
fn build_args_in(command: &[OsString]) -> Option<BuildArgs> {
    let words: Vec<_> = command.iter().map_while(|word| word.to_str()).take_while(|word| *word != "--").collect();
    let (is_ctest, is_nextest) =
        (words.first()?.ends_with("ctest"), words.iter().take(3).any(|word| word.ends_with("nextest")));
    if !is_ctest && !is_nextest && !words[0].ends_with("cargo") {
        return None;
    }
    let (grammar, mut kept) = (RunnerOptions::command(), vec![String::new()]);
    let mut words = words.into_iter();
    while let Some(word) = words.next() {
        let (option, attached) = match word.split_once('=') {
            Some((option, value)) if word.starts_with("--") => (option, Some(value)),
            _ if word.len() > 2 && (word.starts_with("-p") || word.starts_with("-F")) => (&word[..2], Some(&word[2..])),
            _ => (word, None),
        };
        let option = match option {
            "--test-dir" if is_ctest => "--build-dir",
            "--profile" if is_nextest => continue,
            _ if is_ctest => continue,
            "--cargo-profile" => "--profile",
            "--all" => "--workspace",
            _ => option,
        };
        let is_it = |argument: &&clap::Arg| {
            argument.get_long().is_some_and(|it| option == format!("--{it}"))
                || argument.get_short().is_some_and(|it| option == format!("-{it}"))
        };
        if let Some(argument) = grammar.get_arguments().find(is_it) {
            kept.push(option.to_owned());
            kept.extend(
                argument
                    .get_action()
                    .takes_values()
                    .then(|| attached.or_else(|| words.next()))
                    .flatten()
                    .map(str::to_owned),
            );
        }
    }
    RunnerOptions::try_parse_from(kept).ok().map(|options| options.build)
}

pub fn run(args: &Args) -> Result<Exit> {
    let given = build_args_in(&args.command)
        .filter(|_| args.build.cargo == Default::default() && args.build.build_dir.is_none() && !args.build.last);
    let build = given.map_or(args.build.clone(), |found| BuildArgs {
        config: [found.config, args.build.config.clone()].concat(),
        ..found
    });
    let mut workspace = Workspace::open_anywhere(&build)?;
    workspace.options.as_it_is = args.command[0].to_string_lossy().ends_with("ctest");
    let roles = Roles::new(&workspace.store.folder);
    let for_manual = !roles.named_tests().is_empty();

    // A project that does not build gives no records, and the runner is about to say why in its own words.
    let current = (args.name.is_none() && !for_manual).then(|| workspace.build_silently().ok()).flatten();
    let (inputs, tests) =
        current.map_or_else(|| (workspace.unbuilt_inputs(), Tests::default()), |it| (it.inputs, it.tests));
    let is_undescribed = workspace.project.system == System::Custom && workspace.settings.test.is_empty();
    let adopts_tests = is_undescribed && args.name.is_none() && !for_manual;
    let observer = Observer::new(&inputs).adopting(Box::new(|path| workspace.project.module_at(path, inputs.roots())));
    let mut attachment = Attachment::new(&observer, &roles, &tests, adopts_tests, args.name.is_some() || for_manual);

    let foreground = Foreground::new()?;
    let refusal = foreground
        .refusal
        .clone()
        .inspect(|why| ui::warn(format_args!("{why}. The command runs, but is not recorded.")));
    let (open, started) = (args.name.as_ref().and_then(|_| roles.open_unnamed()), Instant::now());
    let (status, Ledger { mut recorder, mut finished, undecided }, whole) =
        attachment.run(foreground, outside::command(&args.command))?;
    let Attachment { adopted, adopted_tests, .. } = attachment;

    let whole = whole.map(|whole| outside::unless_refused(whole, refusal));
    let credited = whole
        .as_ref()
        .filter(|_| for_manual)
        .map_or(Ok(()), |whole| roles.credit_named(&args.command[0].to_string_lossy(), whole));
    credited.unwrap_or_else(|error| ui::warn(format_args!("the open manual test could not be credited: {error}")));
    if let Some((name, mut whole)) = args.name.as_ref().zip(whole) {
        open.into_iter().for_each(|open| _ = roles.close(open, &inputs, &mut whole));
        let outcome = if status.success() { Outcome::Passed } else { Outcome::Failed };
        let test = Finished::new(
            TestId::new(TestId::COLLECTED, name),
            TestKind::Command,
            outcome,
            started.elapsed().as_secs_f64(),
        );
        finished.push(External { test, footprint: whole }.record(&mut recorder));
    }
    let stored = || -> Result<()> {
        let catalog = workspace.load(Scope::None)?.catalog;
        if !tests.tests.is_empty() || !adopted.is_empty() {
            Known::remember(&workspace, &[&tests.tests[..], &adopted_tests].concat(), Vec::new(), adopted);
        }
        if !recorder.is_empty() {
            workspace.store.add_impact(&recorder.finish(outside::run(&workspace, &catalog, &inputs, &args.label)))?;
        }
        if !undecided.is_empty() {
            workspace.store.add_change(Change::Reset(
                undecided.iter().map(|id| (workspace.configuration.clone(), id.clone())).collect(),
            ))?;
        }
        Ok(())
    };
    match stored() {
        Err(error) => ui::warn(format_args!("this run was not recorded: {error}")),
        Ok(()) => summarise(&finished, undecided.len(), for_manual),
    }
    Ok(Exit::of(status))
}

/// The output is the command's own, so this speaks only when asked to or when something is amiss.
fn summarise(finished: &[Finished], undecided: usize, for_manual: bool) {
    let recorded = finished.iter().filter(|test| test.outcome == Outcome::Passed && test.incomplete.is_none()).count();
    if finished.is_empty() && undecided == 0 && !for_manual {
        ui::note(
            "no test process was recognised, so nothing was recorded; `--test NAME` makes the whole command one test",
        );
    } else if ui::style().verbose {
        ui::note(format_args!("recorded {} of {}", recorded, ui::count(finished.len() + undecided, "test")));
    }
    let shown = finished.iter().filter(|test| ui::style().verbose || test.id.is_external());
    shown
        .filter_map(|test| Some((&test.id, test.incomplete.as_ref()?)))
        .for_each(|(id, why)| ui::warn(format_args!("{id} has no record: {why}")));
}
