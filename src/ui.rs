//! Printing. Results go to standard output, and everything about the work itself to standard error.

use anstyle::{AnsiColor, Style as Ink};
use indicatif::{ProgressBar, ProgressStyle};
use std::fmt::{Arguments, Display};
use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use testimpact_schemas::report::{Event, Level};

pub const GOOD: Ink = AnsiColor::Green.on_default().bold();
pub const BAD: Ink = AnsiColor::Red.on_default().bold();
pub const WARY: Ink = AnsiColor::Yellow.on_default().bold();
pub const STRONG: Ink = Ink::new().bold();
pub const FAINT: Ink = Ink::new().dimmed();

/// Prints a line for people. With `--json` it prints nothing.
macro_rules! say {
    ($($argument:tt)*) => { $crate::ui::line(format_args!($($argument)*)) };
}

#[derive(Clone, Copy, Debug, Default, clap::Args)]
#[command(next_help_heading = "Output")]
pub struct Style {
    /// Print JSON alone on standard output
    #[arg(long, global = true)]
    pub json: bool,
    /// Say more: what changed, and why each test is selected
    #[arg(short, long, global = true)]
    pub verbose: bool,
    /// Say only what went wrong
    #[arg(short, long, global = true, conflicts_with = "verbose")]
    pub quiet: bool,
    /// Show no progress bar
    #[arg(long, global = true, env = "TESTIMPACT_NO_PROGRESS", value_parser = clap::builder::FalseyValueParser::new())]
    pub no_progress: bool,
}

static STYLE: OnceLock<Style> = OnceLock::new();
static EVENTS: OnceLock<()> = OnceLock::new();
static WITHHELD: AtomicBool = AtomicBool::new(false);
static FAILURE: OnceLock<String> = OnceLock::new();

pub fn set_style(style: Style) {
    _ = STYLE.set(style);
}

pub fn style() -> Style {
    STYLE.get().copied().unwrap_or_default()
}

/// Makes warnings and errors part of the event stream, if there is one.
pub fn start_events() {
    _ = EVENTS.set(());
}

pub fn has_colour() -> bool {
    anstream::AutoStream::choice(&io::stderr()) != anstream::ColorChoice::Never
}

/// A reader that has gone away is no reason to stop, or to complain.
fn check(result: io::Result<()>) {
    if let Some(error) = result.err().filter(|error| error.kind() != io::ErrorKind::BrokenPipe) {
        _ = FAILURE.set(error.to_string());
    }
}

pub fn output_failure() -> Option<anyhow::Error> {
    FAILURE.get().map(|error| anyhow::anyhow!("cannot write to standard output: {error}"))
}

pub fn line(text: Arguments) {
    if !style().json {
        check(anstream::stdout().write_all(format!("{text}\n").as_bytes()));
    }
}

/// Prints something for another program, exactly as it is.
pub fn raw(bytes: impl AsRef<[u8]>) {
    let mut out = io::stdout().lock();
    check(out.write_all(bytes.as_ref()).and_then(|()| out.flush()));
}

/// Prints one line of JSON, if that was asked for.
pub fn json(value: &impl serde::Serialize) {
    if style().json && !WITHHELD.load(Ordering::Relaxed) {
        raw(serde_json::to_string(value).expect("reports have only text for keys") + "\n");
    }
}

pub fn diagnose(level: Level, message: impl Display) {
    if EVENTS.get().is_some() {
        json(&Event::Diagnostic { level, message: message.to_string() });
    }
    let (ink, label) = match level {
        Level::Note if style().quiet => return,
        Level::Note => (STRONG, "note"),
        Level::Warning => (WARY, "warning"),
        Level::Error => (BAD, "error"),
    };
    // There is nowhere left to report a failure to.
    _ = anstream::stderr().write_all(format!("{ink}{label}:{ink:#} {message}\n").as_bytes());
}

pub fn note(message: impl Display) {
    diagnose(Level::Note, message);
}

pub fn warn(message: impl Display) {
    diagnose(Level::Warning, message);
}

pub fn error(message: impl Display) {
    diagnose(Level::Error, message);
}

/// `1 test`, `2 tests`
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn duration(seconds: f64) -> String {
    match seconds {
        ..10.0 => format!("{seconds:.2}s"),
        ..120.0 => format!("{seconds:.0}s"),
        _ => format!("{}m {:02}s", seconds as u64 / 60, seconds as u64 % 60),
    }
}

/// Prints the first items of a list, indented, or all of them with `-v`.
pub fn list(items: impl ExactSizeIterator<Item = impl Display>, limit: usize) {
    let (total, limit) = (items.len(), if style().verbose { usize::MAX } else { limit });
    items.take(limit).for_each(|item| say!("  {item}"));
    if total > limit {
        say!("  {FAINT}and {} more; -v lists them{FAINT:#}", total - limit);
    }
}

/// Does a step of a command whose own answer is to be the only JSON.
pub fn without_json<T>(step: impl FnOnce() -> T) -> T {
    WITHHELD.store(true, Ordering::Relaxed);
    let result = step();
    WITHHELD.store(false, Ordering::Relaxed);
    result
}

/// It shows only on a terminal.
pub fn progress_bar(length: usize) -> ProgressBar {
    let Style { quiet, json, no_progress, .. } = style();
    let bar = if quiet || json || no_progress { ProgressBar::hidden() } else { ProgressBar::new(length as u64) };
    let template =
        ProgressStyle::with_template("{elapsed:>9} [{bar:25}] {pos}/{len} {wide_msg}").expect("the template is valid");
    bar.set_style(template.progress_chars("=> "));
    if !bar.is_hidden() {
        bar.enable_steady_tick(std::time::Duration::from_millis(250));
    }
    bar
}

pub fn advance(bar: &ProgressBar, done: usize, all: usize) {
    bar.set_length(all as u64);
    bar.set_position(done as u64);
}
