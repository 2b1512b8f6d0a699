//! The command line: a module per command and per reporter.

#[macro_use]
mod ui;

mod args;
mod baseline;
mod builds;
mod commands;
mod covered;
mod execution;
mod exit;
mod known;
mod live;
mod outside;
mod reporters;
mod scope;
mod selection;
mod timings;
mod unreached;
mod warm;
mod workspace;

use clap::Parser;
use exit::Exit;
use std::process::ExitCode;
use testimpact_collector::{Reserve, keeper};

#[global_allocator]
static RESERVE: Reserve = Reserve::empty();

fn main() -> ExitCode {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    let result = if let Some(result) = testimpact_harness::cargo::shim::run_if_started() {
        result.map(|()| Exit::Success).map_err(Into::into)
    } else if arguments.get(1).is_some_and(|first| first == keeper::ARGUMENT) {
        keeper::serve(arguments.get(2).map(AsRef::as_ref)).map(|()| Exit::Success).map_err(Into::into)
    } else {
        // Cargo passes a subcommand its own name.
        if arguments.get(1).is_some_and(|first| first == "testimpact") {
            arguments.remove(1);
        }
        let cli = args::Cli::parse_from(arguments);
        ui::set_style(cli.style);
        commands::dispatch(cli.command)
    };
    exit::conclude(result)
}
