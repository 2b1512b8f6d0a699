//! Our own program, standing in for Cargo's runner and for rustdoc. It reports how it was started and exits, so that
//! Cargo itself tells us each suite's command, folder and environment.

use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use testimpact_schemas::file;

/// Set for Cargo, to the real rustdoc.
pub(super) const REAL_RUSTDOC: &str = "TESTIMPACT_REAL_RUSTDOC";
/// The first argument when we are the runner.
pub(super) const RUNNER: &str = "__describe";
/// Starts a line of Cargo's output that gives the length of the report after it.
pub(super) const HEADER: &str = "testimpact-report ";

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Report {
    pub arguments: Vec<OsString>,
    pub folder: PathBuf,
    pub environment: Vec<(OsString, OsString)>,
}

/// Acts as the stand-in if that is how we were started, which is always by a path under `/proc`.
pub fn run_if_started() -> Option<io::Result<()>> {
    let mut arguments = std::env::args_os();
    let rustdoc = arguments
        .next()
        .filter(|name| name.as_encoded_bytes().starts_with(b"/proc/"))
        .and(std::env::var_os(REAL_RUSTDOC))?;
    let arguments: Vec<_> = arguments.collect();
    if arguments.first().is_none_or(|first| first != RUNNER) && !arguments.iter().any(|it| it == "--test-run-directory")
    {
        // A build script is using rustdoc.
        return Some(Err(std::process::Command::new(rustdoc).args(arguments).exec()));
    }
    Some(std::env::current_dir().and_then(|folder| {
        let report = file::encode(&Report { arguments, folder, environment: std::env::vars_os().collect() });
        let mut out = io::stdout().lock();
        out.write_all(&[format!("{HEADER}{}\n", report.len()).as_bytes(), &report].concat())?;
        out.flush()
    }))
}
