//! Build systems and test frameworks. A build system builds and describes suites; a framework splits a suite into
//! tests. Neither runs a test: they only describe commands.

pub mod cargo;
mod cmake;
mod custom;
mod framework;
mod project;
mod properties;
pub mod scan;
mod suite;

pub use framework::{Framework, Invocation, Listed};
pub use project::{BuildOptions, Built, ModuleFile, Project, Stage, System};
pub use properties::{LimitAfterMatch, Properties};
pub use suite::{Environment, Split, Suite, Test};

use std::path::PathBuf;

/// Where we keep, in the build folder, what can be worked out again from the build.
pub const CACHE_FOLDER: &str = ".testimpact-cache";

#[derive(Debug, thiserror::Error)]
pub enum HarnessError {
    #[error(
        "{} is not in a Cargo or CMake project\n\
         Run testimpact inside one, or describe your build and tests in a testimpact.toml.",
        .0.display()
    )]
    NoProject(PathBuf),
    #[error("{0}")]
    Usage(String),
    /// The build system has already shown its messages, unless they are here.
    #[error("the build failed{}", if .0.is_empty() { String::new() } else { format!(":\n{}", .0) })]
    BuildFailed(String),
    #[error("cannot run `{program}`: {source}\nInstall it, or put it on PATH.")]
    Missing { program: String, source: std::io::Error },
    #[error("{0}")]
    Unreadable(String),
}

impl HarnessError {
    fn missing(command: &std::process::Command) -> impl FnOnce(std::io::Error) -> HarnessError + use<> {
        let program = command.get_program().display().to_string();
        |source| HarnessError::Missing { program, source }
    }
}
