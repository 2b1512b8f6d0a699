//! A run as people watch it: a progress bar, a line for what matters, and the failures together at the end.

use crate::ui::{self, BAD, FAINT, GOOD, STRONG, WARY};
use indicatif::ProgressBar;
use testimpact_collector::{Finished, Progress};
use testimpact_schemas::impact::Outcome;

/// Up to this many tests, each pass gets a line.
const FEW: usize = 30;

pub struct Human {
    bar: ProgressBar,
    lists_passes: bool,
}

impl Human {
    pub fn new(tests: usize) -> Human {
        let style = ui::style();
        Human { bar: ui::progress_bar(tests), lists_passes: style.verbose || (tests <= FEW && !style.quiet) }
    }

    pub fn show(&self, progress: &Progress) {
        match progress {
            Progress::Started(test) if !self.bar.is_hidden() => self.bar.set_message(test.id.to_string()),
            Progress::Started(_) => {}
            Progress::Slow(_, _) if ui::style().quiet => {}
            Progress::Slow(test, elapsed) if ui::style().json => {
                ui::note(format_args!("{} is slow: over {elapsed:?}", test.id))
            }
            Progress::Slow(test, elapsed) => {
                self.bar.suspend(|| say!("{WARY}     SLOW{WARY:#} [>{:>7.3}s] {}", elapsed.as_secs_f64(), test.id))
            }
            Progress::Warning(message) => self.bar.suspend(|| ui::warn(message)),
            Progress::Finished(test) => {
                self.bar.inc(1);
                if test.outcome != Outcome::Passed || self.lists_passes {
                    self.bar.suspend(|| say!("{}", status_line(test)));
                }
            }
        }
    }

    /// Shows what each failed test printed.
    pub fn finish(self, finished: &[Finished]) {
        self.bar.finish_and_clear();
        let failed = || finished.iter().filter(|test| test.outcome != Outcome::Passed);
        for test in failed() {
            say!("\n{BAD}--- {}{BAD:#} {FAINT}({}){FAINT:#}", test.id, test.cause.as_deref().unwrap_or_default());
            say!("{}", String::from_utf8_lossy(&test.output).trim_matches('\n'));
        }
        if failed().count() > 0 {
            say!("\n{STRONG}Failed:{STRONG:#}");
            failed().for_each(|test| say!("  {}", test.id));
        }
        let unrecorded: Vec<_> =
            finished.iter().filter_map(|test| Some(format!("{}: {}", test.id, test.incomplete.as_ref()?))).collect();
        if !unrecorded.is_empty() && !ui::style().quiet {
            say!("{WARY}Passed without a record, and will run again:{WARY:#}");
            ui::list(unrecorded.iter(), 3);
        }
    }
}

fn status_line(test: &Finished) -> String {
    let (ink, word) = match test.outcome {
        Outcome::Passed => (GOOD, "PASS"),
        Outcome::Failed => (BAD, "FAIL"),
        Outcome::TimedOut => (BAD, "TIMEOUT"),
    };
    format!("{ink}{word:>9}{ink:#} [{:>8.3}s] {}", test.seconds, test.id)
}
