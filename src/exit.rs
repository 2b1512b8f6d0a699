//! Exit codes, and how errors are shown.

use crate::ui;
use std::process::ExitCode;
use testimpact_harness::HarnessError;
use testimpact_schemas::settings::SettingsError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Success,
    /// A test failed, `audit` found a miss, or a comparison found a regression.
    Failure,
    Interrupted,
    /// The status of a command that we ran on the user's behalf.
    Passed(u8),
}

impl Exit {
    /// As a shell would report it.
    pub fn of(status: std::process::ExitStatus) -> Exit {
        let signal = std::os::unix::process::ExitStatusExt::signal(&status);
        Exit::Passed(status.code().or(signal.map(|signal| 128 + signal)).unwrap_or(4) as u8)
    }
}

/// A mistake in the command line, which exits with 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

/// Says that there is no such thing, and what the user may have meant.
pub fn unknown<'a>(what: &str, word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Usage {
    let candidates: Vec<_> = candidates.into_iter().collect();
    let near = testimpact_schemas::ids::near_matches(word, candidates.iter().copied());
    let (heading, listed) = if near.is_empty() {
        ("There are", &candidates[..candidates.len().min(10)])
    } else {
        ("Did you mean", &near[..])
    };
    let help = if listed.is_empty() {
        "There is none yet.".to_owned()
    } else {
        format!("{heading}:\n  {}", listed.join("\n  "))
    };
    Usage(format!("no {what} matches `{word}`. {help}"))
}

pub fn conclude(result: anyhow::Result<Exit>) -> ExitCode {
    let result = result.and_then(|exit| ui::output_failure().map_or(Ok(exit), Err));
    ExitCode::from(match result {
        Ok(Exit::Success) => 0,
        Ok(Exit::Failure) => 1,
        Ok(Exit::Interrupted) => 4,
        Ok(Exit::Passed(code)) => code,
        Err(error) => {
            ui::error(&error);
            match error.downcast_ref() {
                Some(HarnessError::BuildFailed(_)) => 3,
                Some(HarnessError::Usage(_) | HarnessError::NoProject(_)) => 2,
                _ if error.is::<Usage>() || error.is::<SettingsError>() => 2,
                _ => 4,
            }
        }
    })
}
