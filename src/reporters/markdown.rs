//! A run's summary in Markdown, for a CI job's page.

use crate::{selection, ui};
use anyhow::{Result, anyhow};
use std::io::Write;
use std::path::Path;
use testimpact_collector::Finished;
use testimpact_schemas::impact::Outcome;
use testimpact_schemas::report::{Reason, Selection};

/// GitHub shows no summary that is over 1 MiB.
const ROWS: usize = 50;

/// Keeps text from being read as Markdown or HTML.
fn plain(text: &str) -> String {
    text.chars()
        .take(300)
        .map(|c| {
            if c.is_alphanumeric() || c == ' ' {
                c.to_string()
            } else {
                format!("&#{};", u32::from(if c.is_control() { ' ' } else { c }))
            }
        })
        .collect()
}

fn section(title: &str, rows: Vec<String>, open: bool) -> String {
    let more = (rows.len() > ROWS).then(|| format!("- and {} more\n", rows.len() - ROWS));
    let list: String = rows.iter().take(ROWS).map(|row| format!("- {}\n", plain(row))).chain(more).collect();
    let tag = if open { "<details open>" } else { "<details>" };
    if rows.is_empty() {
        String::new()
    } else {
        format!("\n{tag}<summary>{title} ({})</summary>\n\n{list}\n</details>\n", rows.len())
    }
}

/// Adds to the file, as a job's steps share one.
pub fn append(path: &Path, selection: &Selection, finished: &[Finished], seconds_saved: f64) -> Result<()> {
    let failed = finished.iter().filter(|test| test.outcome != Outcome::Passed);
    let failed: Vec<_> =
        failed.map(|test| format!("{}: {}", test.id, test.cause.as_deref().unwrap_or_default())).collect();
    let (passed, skipped) = (finished.len() - failed.len(), selection.total.saturating_sub(selection.tests.len()));
    let text = [
        format!("### testimpact: {}\n\n", plain(&selection::headline(selection))),
        "| Passed | Failed | Skipped | Test time saved |\n|--:|--:|--:|--:|\n".to_owned(),
        format!("| {passed} | {} | {skipped} | {} |\n", failed.len(), ui::duration(seconds_saved)),
        section("Failed", failed, true),
        section("Changed code that no test reaches", selection.unreached.iter().map(Reason::subject).collect(), true),
        section("Changed", selection.changed.iter().map(ToString::to_string).collect(), false),
        section(
            "Selected",
            selection.tests.iter().map(|test| format!("{}: {}", test.id, test.reasons[0])).collect(),
            false,
        ),
    ];
    let written = std::fs::File::options()
        .create(true)
        .append(true)
        .open(path)
        .and_then(|mut file| file.write_all(text.concat().as_bytes()));
    written.map_err(|error| anyhow!("cannot write {}: {error}", path.display()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn markup_stays_text() {
        assert_eq!(super::plain("<b>|*x*\n"), "&#60;b&#62;&#124;&#42;x&#42;&#32;");
    }
}
