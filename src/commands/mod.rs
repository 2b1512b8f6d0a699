//! One module per command.

mod audit;
mod baseline;
mod build;
mod clean;
mod collect;
mod compare;
mod coverage;
mod doctor;
mod export;
pub mod manual;
mod report;
mod reset;
mod role;
mod run;
mod select;
mod serve;
pub mod share;
mod status;
mod watch;
mod who;
mod why;

use crate::exit::Exit;
use clap::{CommandFactory, Subcommand};

#[derive(Subcommand)]
pub enum Command {
    /// Build, then run and record the tests that are impacted
    #[command(after_help = run::EXAMPLES)]
    Run(run::Args),
    /// Say which tests `run` would run, without running them
    #[command(after_help = select::EXAMPLES)]
    Select(select::Args),
    /// Say why a test would run or be skipped
    Why(why::Args),
    /// List the tests that reach a method, a file or a line
    Who(who::Args),
    /// Select, then run everything, and fail if a test that would have been skipped fails
    Audit(run::Args),
    /// Record under another runner, whose output and exit status stay its own
    #[command(after_help = collect::EXAMPLES)]
    Collect(collect::Args),
    /// Start a server whose activity counts for the tests that run meanwhile
    #[command(after_help = role::EXAMPLES)]
    Role(role::Args),
    /// Mark off a test that a person performs
    #[command(subcommand)]
    Manual(manual::Command),
    /// Snapshot, list and choose builds
    #[command(subcommand)]
    Build(build::Command),
    /// Recommend tests for what changed between a previous build and the build in use
    #[command(after_help = compare::EXAMPLES)]
    Compare(compare::Args),
    /// Make tests active, so that the next `run` runs them
    Reset(reset::Args),
    /// Show each test's state in each configuration
    Status(status::Args),
    /// Write what each passing test reached, as JSON or XML
    Export(export::Args),
    /// Run again whenever a source or a recorded input changes
    Watch(watch::Args),
    /// Stay in memory, so that a later `run` with nothing to do answers at once
    Serve(serve::Args),
    /// Show which of the project's functions the tests reach, by folder and file
    Coverage(coverage::Args),
    /// Write a page with the comparison, the test plan and coverage
    Report(report::Args),
    /// Save results and outputs, and hold later runs against them
    #[command(subcommand)]
    Baseline(baseline::Command),
    /// Send records, builds and plan changes to the remote
    Push(share::Args),
    /// Fetch from the remote what is useful for this checkout
    Pull(share::Args),
    /// Take records from a folder, and join what roles recorded on other machines
    Import(share::ImportArgs),
    /// Forget all records; the test plan and named builds stay
    Clean,
    /// Say what this machine and project allow, and how to mend it
    Doctor(doctor::Args),
    /// Print a script that completes our commands in a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

pub fn dispatch(command: Command) -> anyhow::Result<Exit> {
    match command {
        Command::Run(args) => run::run(&args),
        Command::Select(args) => select::run(&args),
        Command::Why(args) => why::run(&args),
        Command::Who(args) => who::run(&args),
        Command::Audit(args) => audit::run(&args),
        Command::Collect(args) => collect::run(&args),
        Command::Role(args) => role::run(&args),
        Command::Manual(command) => manual::run(&command),
        Command::Build(command) => build::run(&command),
        Command::Compare(args) => compare::run(&args),
        Command::Reset(args) => reset::run(&args),
        Command::Status(args) => status::run(&args),
        Command::Export(args) => export::run(&args),
        Command::Watch(args) => watch::run(&args),
        Command::Serve(args) => serve::run(&args),
        Command::Coverage(args) => coverage::run(&args),
        Command::Report(args) => report::run(&args),
        Command::Baseline(command) => baseline::run(&command),
        Command::Push(args) => share::transfer(&args, true),
        Command::Pull(args) => share::transfer(&args, false),
        Command::Import(args) => share::import(&args),
        Command::Clean => clean::run(),
        Command::Doctor(args) => doctor::run(&args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut crate::args::Cli::command(), "testimpact", &mut script);
            crate::ui::raw(script);
            Ok(Exit::Success)
        }
    }
}
