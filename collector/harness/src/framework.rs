//! Test frameworks: how to tell one, list its cases, run one case, and read somebody else's command line for it.

use crate::suite::Split;
use memchr::memmem::find;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Framework {
    Libtest,
    /// libtest's command line, with cases made at run time.
    LibtestMimic,
    GoogleTest,
    Catch2,
    Doctest,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listed {
    pub name: String,
    pub ignored: bool,
}

/// What a test program was asked to do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Invocation {
    /// Run the cases at these positions.
    Runs(Vec<usize>),
    /// List its cases, or something that we do not understand.
    Other,
}

/// Text that only each framework's own command-line parser holds. It survives stripping.
const MARKS: [(Framework, &str); 6] = [
    (Framework::LibtestMimic, "libtest-mimic"),
    (Framework::Libtest, "Forces tests to run in-process when panic=abort"),
    (Framework::GoogleTest, "_ZN7testing8internal23MakeAndRegisterTestInfo"),
    (Framework::GoogleTest, "This program contains tests written using Google Test"),
    (Framework::Catch2, "list all/matching test cases"),
    (Framework::Doctest, "lists all matching tests by name"),
];

impl Framework {
    pub fn detect(program: &[u8]) -> Option<Framework> {
        // A crate that only mentions another framework, or tests it, is still run by libtest.
        let has = |mark: &str| find(program, mark.as_bytes()).is_some();
        let libtest = MARKS[1];
        if has(libtest.1) { Some(libtest.0) } else { MARKS.iter().find(|mark| has(mark.1)).map(|mark| mark.0) }
    }

    pub fn suits(self, split: Split) -> bool {
        split == Split::Any || split == if self.is_rust() { Split::Rust } else { Split::Cpp }
    }

    pub fn is_rust(self) -> bool {
        matches!(self, Framework::Libtest | Framework::LibtestMimic)
    }

    /// Whether the program's bytes alone decide its list of cases.
    pub fn has_fixed_cases(self) -> bool {
        self == Framework::Libtest
    }

    /// Lists the cases. `run` runs the program with some arguments and returns what it printed.
    pub fn list<E: Send>(self, run: impl Fn(&[&str]) -> Result<String, E> + Sync) -> Result<Vec<Listed>, E> {
        let listed = |name: &str, ignored| Listed { name: name.to_owned(), ignored };
        Ok(match self {
            Framework::Libtest | Framework::LibtestMimic => {
                let list_ignored = || run(&["--list", "--format", "terse", "--ignored"]);
                let (all, ignored) = std::thread::scope(|scope| {
                    // A program that makes its cases at run time may not expect a rival.
                    let early = self.has_fixed_cases().then(|| scope.spawn(list_ignored));
                    let all = run(&["--list", "--format", "terse"])?;
                    Ok((all, early.and_then(|it| it.join().ok()).unwrap_or_else(list_ignored)?))
                })?;
                let ignored: std::collections::HashSet<_> = libtest_names(&ignored).collect();
                libtest_names(&all).map(|name| listed(name, ignored.contains(name))).collect()
            }
            Framework::GoogleTest => {
                let mut suite = "";
                let text = run(&["--gtest_list_tests"])?;
                let lines = text.lines().map(|line| line.split("  #").next().unwrap_or_default().trim_end());
                let cases = lines.filter_map(|line| match line.strip_prefix("  ") {
                    Some(case) if suite.ends_with('.') && !case.contains(' ') => Some(format!("{suite}{case}")),
                    Some(_) => None,
                    None => {
                        suite = line;
                        None
                    }
                });
                cases
                    .map(|name| listed(&name, name.split(['.', '/']).any(|part| part.starts_with("DISABLED_"))))
                    .collect()
            }
            Framework::Catch2 => {
                // Version 3 dropped the option that version 2 needs.
                let text = run(&["--list-test-names-only"])?;
                let text = if text.trim().is_empty() { run(&["--list-tests", "--verbosity", "quiet"])? } else { text };
                // A name that starts with `#` is quoted.
                let unquoted = text.lines().map(|line| {
                    line.strip_prefix('"')
                        .filter(|it| it.starts_with('#'))
                        .and_then(|it| it.strip_suffix('"'))
                        .unwrap_or(line)
                });
                unquoted.filter(|name| !name.is_empty()).map(|name| listed(name, false)).collect()
            }
            Framework::Doctest => {
                let text = run(&["--list-test-cases", "--no-colors"])?;
                let is_rule = |line: &&str| line.starts_with("==========");
                text.lines()
                    .skip_while(|it| !is_rule(it))
                    .skip(1)
                    .take_while(|it| !is_rule(it))
                    .map(|name| listed(name, false))
                    .collect()
            }
        })
    }

    /// Whether [`Framework::run_arguments`] picks out exactly this case.
    pub fn can_single_out(self, name: &str) -> bool {
        match self {
            Framework::Libtest | Framework::LibtestMimic => !name.starts_with('-'),
            Framework::GoogleTest => !name.contains([':', '*', '?', '-']),
            Framework::Catch2 => {
                !name.starts_with(['*', '-', ' ']) && !name.trim_end().ends_with('*') && !name.starts_with("exclude:")
            }
            Framework::Doctest => !name.contains(['*', '?']),
        }
    }

    pub fn run_arguments(self, name: &str) -> Vec<String> {
        let escaped = |special: &str| {
            name.chars().flat_map(|c| special.contains(c).then_some('\\').into_iter().chain([c])).collect::<String>()
        };
        match self {
            Framework::Libtest | Framework::LibtestMimic => {
                ["--exact", name, "--nocapture", "--include-ignored"].map(String::from).into()
            }
            Framework::GoogleTest => vec![format!("--gtest_filter={name}"), "--gtest_also_run_disabled_tests".into()],
            Framework::Catch2 => vec![escaped("\\,[]~\"")],
            Framework::Doctest => vec![format!("--test-case={}", escaped("\\,")), "--case-sensitive".into()],
        }
    }

    /// Most frameworks exit with 0 when a name matches nothing.
    pub(crate) fn ran_nothing(self, output: &[u8]) -> bool {
        let start = &output[..output.len().min(512)];
        match self {
            Framework::Libtest | Framework::LibtestMimic => start.starts_with(b"\nrunning 0 tests"),
            Framework::GoogleTest => find(start, b"] Running 0 tests from").is_some(),
            Framework::Catch2 => find(start, b"No test cases matched").is_some(),
            Framework::Doctest => find(output, b"[doctest] test cases: 0 | 0 passed").is_some(),
        }
    }

    /// Which of `cases` a run with `arguments` covers. Anything unfamiliar gives [`Invocation::Other`], and so no record.
    pub fn recognise(self, arguments: &[OsString], cases: &[Listed]) -> Invocation {
        let Some(arguments) = arguments.iter().map(|it| it.to_str()).collect::<Option<Vec<_>>>() else {
            return Invocation::Other;
        };
        let chosen = match self {
            Framework::Libtest | Framework::LibtestMimic => libtest_choice(&arguments, cases),
            Framework::GoogleTest => google_choice(&arguments, cases),
            Framework::Catch2 | Framework::Doctest if arguments.is_empty() => Some((0..cases.len()).collect()),
            Framework::Catch2 | Framework::Doctest => cases
                .iter()
                .position(|case| arguments[..] == self.run_arguments(&case.name)[..1])
                .map(|index| vec![index]),
        };
        chosen.map_or(Invocation::Other, Invocation::Runs)
    }
}

fn libtest_names(listing: &str) -> impl Iterator<Item = &str> {
    listing
        .lines()
        .filter_map(|line| [": test", ": benchmark", ": bench"].iter().find_map(|kind| line.strip_suffix(kind)))
}

fn libtest_choice(arguments: &[&str], cases: &[Listed]) -> Option<Vec<usize>> {
    let (mut filters, mut skips) = (Vec::new(), Vec::new());
    let (mut exact, mut ordinary, mut ignored) = (false, true, false);
    let mut arguments = arguments.iter().copied();
    while let Some(argument) = arguments.next() {
        let (option, attached) =
            argument.split_once('=').map_or((argument, None), |(option, value)| (option, Some(value)));
        match option {
            "--exact" => exact = true,
            "--ignored" => (ordinary, ignored) = (false, true),
            "--include-ignored" => ignored = true,
            "--skip" => skips.push(attached.or_else(|| arguments.next())?),
            "--test-threads" | "--color" | "--format" | "--logfile" => _ = attached.or_else(|| arguments.next())?,
            "--nocapture" | "--no-capture" | "--show-output" | "--quiet" | "-q" | "--test" => {}
            _ if option.starts_with('-') => return None,
            _ => filters.push(argument),
        }
    }
    let matches =
        |name: &str, patterns: &[&str]| patterns.iter().any(|it| if exact { name == *it } else { name.contains(it) });
    let is_wanted = |name: &str| (filters.is_empty() || matches(name, &filters)) && !matches(name, &skips);
    Some(positions(cases, |case| if case.ignored { ignored } else { ordinary } && is_wanted(&case.name)))
}

fn positions(cases: &[Listed], is_chosen: impl Fn(&Listed) -> bool) -> Vec<usize> {
    (0..cases.len()).filter(|&index| is_chosen(&cases[index])).collect()
}

fn google_choice(arguments: &[&str], cases: &[Listed]) -> Option<Vec<usize>> {
    let (mut filter, mut disabled) = ("*", false);
    for argument in arguments {
        match argument.split_once('=').unwrap_or((argument, "")) {
            ("--gtest_filter", value) => filter = value,
            ("--gtest_also_run_disabled_tests", "") => disabled = true,
            ("--gtest_color" | "--gtest_output" | "--gtest_brief" | "--gtest_print_time", _) => {}
            _ => return None,
        }
    }
    let (wanted, unwanted) = filter.split_once('-').unwrap_or((filter, ""));
    let compile = |patterns: &str| {
        let translated = regex::escape(patterns).replace("\\*", ".*").replace("\\?", ".").replace(':', "|");
        regex::Regex::new(&format!("^(?:{translated})$")).ok()
    };
    let (wanted, unwanted) = (compile(if wanted.is_empty() { "*" } else { wanted })?, compile(unwanted)?);
    Some(positions(cases, |case| {
        (disabled || !case.ignored) && wanted.is_match(&case.name) && !unwanted.is_match(&case.name)
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(framework: Framework, arguments: &[&str], names: &[&str]) -> Invocation {
        let cases: Vec<_> =
            names.iter().map(|name| Listed { name: name.to_string(), ignored: name.contains("parked") }).collect();
        framework.recognise(&arguments.iter().map(OsString::from).collect::<Vec<_>>(), &cases)
    }

    #[test]
    fn other_runners_command_lines_are_understood() {
        let names = ["add", "add_more", "add_parked"];
        assert_eq!(chosen(Framework::Libtest, &["--exact", "add", "--nocapture"], &names), Invocation::Runs(vec![0]));
        assert_eq!(
            chosen(Framework::Libtest, &["add", "--skip=more", "--test-threads", "1"], &names),
            Invocation::Runs(vec![0])
        );
        assert_eq!(chosen(Framework::Libtest, &["--ignored"], &names), Invocation::Runs(vec![2]));
        assert_eq!(chosen(Framework::Libtest, &["--list"], &names), Invocation::Other);
        assert_eq!(
            chosen(Framework::GoogleTest, &["--gtest_filter=A.*:B.y-*.z"], &["A.x", "A.z", "B.x", "B.y"]),
            Invocation::Runs(vec![0, 3])
        );
    }

    #[test]
    fn a_catch2_listing_loses_its_quotes_and_empty_lines() {
        let listed = Framework::Catch2.list(|_| Ok::<_, ()>("one\n\n\"#two\"\n\"#three\n".into())).unwrap();
        assert_eq!(listed.iter().map(|case| &*case.name).collect::<Vec<_>>(), ["one", "#two", "\"#three"]);
    }

    #[test]
    fn a_google_listing_loses_its_comments() {
        let text =
            "Running main() from x.cc\nMath/0.  # TypeParam = int\n  Adds/1  # GetParam() = 2\n  DISABLED_Slow\n";
        let listed = Framework::GoogleTest.list(|_| Ok::<_, ()>(text.into())).unwrap();
        let names: Vec<_> = listed.iter().map(|case| (&*case.name, case.ignored)).collect();
        assert_eq!(names, [("Math/0.Adds/1", false), ("Math/0.DISABLED_Slow", true)]);
    }
}
