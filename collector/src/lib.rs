//! The run loop: finds a build's tests, runs them under observation, and turns what it saw into impact files.

mod attach;
mod cancel;
mod changes;
mod digests;
mod discover;
mod edits;
mod fixtures;
mod foreground;
mod functions;
mod inputs;
mod lent;
mod module;
mod modules;
mod notes;
mod observer;
mod output;
mod paths;
mod recorder;
mod reserve;
mod roles;
mod runner;
mod schedule;
mod searches;
mod self_test;
mod services;
mod session;
mod snapshot;
mod stamp;
mod stillness;
mod variables;
mod worker;

pub use attach::{Attachment, Ledger};
pub use cancel::Cancel;
pub use changes::Watched;
pub use discover::{Ignored, Tests, discover};
pub use edits::{SourceCopies, rust_sources};
pub use fixtures::missing_fixtures;
pub use foreground::Foreground;
pub use functions::{OwnFunction, own_functions};
pub use inputs::Inputs;
pub use module::Module;
pub use modules::{Modules, Opened};
pub use observer::Observer;
pub use recorder::{Finished, Recorder};
pub use reserve::Reserve;
pub use roles::{Role, Roles, with_short_path};
pub use runner::{Job, Progress, RunOptions, run};
pub use self_test::self_test;
pub use session::Footprint;
pub use snapshot::{SnapshotSource, snapshot};
pub use stillness::Stillness;
pub use testimpact_trace::{Group, keeper};

use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum CollectorError {
    #[error(
        "cannot list the tests of {suite}: {cause}\nTo run it as one test, add it to `one-process` in testimpact.toml."
    )]
    Listing { suite: String, cause: String },
    #[error("cannot {action} {}: {source}", path.display())]
    Path { action: &'static str, path: PathBuf, source: std::io::Error },
    #[error("cannot {action}: {source}")]
    System { action: &'static str, source: std::io::Error },
}

impl CollectorError {
    fn system(action: &'static str) -> impl FnOnce(std::io::Error) -> CollectorError {
        move |source| CollectorError::System { action, source }
    }
}

/// A thread that panicked with the lock is reported by [`surviving`].
fn locked<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Turns a panic, which has been printed, into an error. Paused tests and other threads would wait for its thread for ever.
fn surviving<T>(work: impl FnOnce() -> std::io::Result<T>) -> std::io::Result<T> {
    let work = std::panic::AssertUnwindSafe(work);
    std::panic::catch_unwind(work).unwrap_or_else(|_| Err(std::io::Error::other("a fault in testimpact itself")))
}
