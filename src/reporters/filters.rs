//! A choice of tests as one argument for another runner.
//!
//! An argument cannot pass 128 KiB, and CTest compiles far less. A choice that is too long to spell out is first put as
//! prefixes that match the same tests, and then as shorter ones, which only ever match more.

use std::collections::{BTreeMap, BTreeSet};
use testimpact_harness::{Framework, Test};
use testimpact_schemas::TestKind;

const ARGUMENT_BYTES: usize = 120_000;
/// CMake's compiled expression holds 32,767 bytes, with some overhead for each alternative.
const CTEST_BYTES: usize = 30_000;
const CTEST_OVERHEAD: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// A filterset, for `cargo nextest run -E`
    Nextest,
    /// A regular expression, for `ctest -R`
    Ctest,
    /// A pattern, for `--gtest_filter=`
    Gtest,
    /// One id a line
    Ids,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Pattern<'a> {
    text: &'a str,
    /// It matches only this very name, not all that start with it.
    whole: bool,
}

/// Names, each with whether it is chosen.
type Names<'a> = BTreeMap<&'a str, bool>;

/// Patterns for the chosen names. With a `depth`, each is cut to what sets it apart from the others, or to that depth.
fn patterns<'a>(names: &Names<'a>, depth: Option<usize>) -> BTreeSet<Pattern<'a>> {
    let others: Vec<_> = names.iter().filter(|(_, chosen)| !**chosen).map(|(name, _)| *name).collect();
    let pattern = |name: &'a str| {
        let Some(depth) = depth else { return Pattern { text: name, whole: true } };
        let next = others.partition_point(|other| *other < name);
        let shared = |other: &&str| name.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count() + 1;
        let needed = others[next.saturating_sub(1)..].iter().take(2).map(shared).max().unwrap_or(0).min(depth);
        Pattern { text: &name[..name.ceil_char_boundary(needed.min(name.len()))], whole: needed > name.len() }
    };
    names.iter().filter(|(_, chosen)| **chosen).map(|(name, _)| pattern(name)).collect()
}

/// The most exact rendering that `fits`.
fn shortest_needed(render: impl Fn(Option<usize>) -> String, fits: impl Fn(&str) -> bool) -> String {
    let depths = [None, Some(usize::MAX)].into_iter().chain((0..=128).rev().map(Some));
    depths.map(render).find(|text| fits(text)).unwrap_or_default()
}

fn escaped(text: &str, special: &str) -> String {
    text.chars().flat_map(|c| special.contains(c).then_some('\\').into_iter().chain([c])).collect()
}

fn gather<'a>(tests: impl Iterator<Item = (&'a str, bool)>) -> Names<'a> {
    let mut names = Names::new();
    tests.for_each(|(name, chosen)| *names.entry(name).or_default() |= chosen);
    names
}

/// `tests` holds every test of the build, each with whether it is chosen.
pub fn render(format: Format, tests: &[(&Test, bool)]) -> String {
    match format {
        Format::Ids => tests.iter().filter(|it| it.1).map(|it| format!("{}\n", it.0.id)).collect(),
        Format::Ctest => {
            ctest(&gather(tests.iter().map(|(test, chosen)| (test.suite.whole_name.as_str(), *chosen)))) + "\n"
        }
        Format::Gtest => {
            gtest(&gather(tests.iter().filter_map(|(test, chosen)| Some((google_name(test)?, *chosen))))) + "\n"
        }
        Format::Nextest => {
            let mut suites = BTreeMap::<&str, Names>::new();
            for (test, chosen) in tests.iter().filter(|it| it.0.kind() == TestKind::Test) {
                suites.entry(&test.id.suite).or_default().insert(&test.id.name, *chosen);
            }
            nextest(&suites) + "\n"
        }
    }
}

/// The GoogleTest pattern that a test stands for, if it may be one of GoogleTest's at all.
fn google_name(test: &Test) -> Option<&str> {
    let filter = test.suite.arguments.iter().find_map(|argument| argument.to_str()?.strip_prefix("--gtest_filter="));
    match (test.framework, filter) {
        (Some(Framework::GoogleTest), _) => Some(&test.id.name),
        (None, Some(filter)) => filter.split('-').next().map(|wanted| if wanted.is_empty() { "*" } else { wanted }),
        (None, None) if test.program_framework == Some(Framework::GoogleTest) => Some("*"),
        _ => None,
    }
}

fn gtest(names: &Names) -> String {
    let render = |depth| {
        patterns(names, depth)
            .iter()
            .map(|it| format!("{}{}", it.text, if it.whole { "" } else { "*" }))
            .collect::<Vec<_>>()
            .join(":")
    };
    Some(shortest_needed(render, |text| text.len() <= ARGUMENT_BYTES))
        .filter(|text| !text.is_empty())
        .unwrap_or("-*".into())
}

fn ctest(names: &Names) -> String {
    let one = |it: &Pattern| format!("^{}{}", escaped(it.text, "\\^$.[]|()?*+"), if it.whole { "$" } else { "" });
    let render = |depth| patterns(names, depth).iter().map(one).collect::<Vec<_>>().join("|");
    let fits = |text: &str| {
        text.len() + CTEST_OVERHEAD * (text.matches('|').count() + text.matches('\\').count()) <= CTEST_BYTES
    };
    Some(shortest_needed(render, fits)).filter(|text| !text.is_empty()).unwrap_or("^$".into())
}

fn nextest(suites: &BTreeMap<&str, Names>) -> String {
    let quoted = |text: &str| regex::escape(text).replace('/', "\\/");
    let suite = |name: &str, names: &Names, depth| {
        let alternatives: Vec<_> =
            patterns(names, depth).iter().map(|it| quoted(it.text) + if it.whole { "$" } else { "" }).collect();
        let program = format!("binary_id(/^{}$/)", quoted(name.trim_end_matches('\'')));
        if names.values().all(|chosen| *chosen) {
            program
        } else {
            format!("({program} & test(/^(?:{})/))", alternatives.join("|"))
        }
    };
    let wanted = || suites.iter().filter(|(_, names)| names.values().any(|chosen| *chosen));
    let render = |depth| wanted().map(|(name, names)| suite(name, names, depth)).collect::<Vec<_>>().join(" | ");
    match shortest_needed(render, |text| text.len() <= ARGUMENT_BYTES) {
        _ if wanted().next().is_none() => "none()".into(),
        text if text.is_empty() => "all()".into(),
        text => text,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_empty_choice_matches_nothing() {
        let names = Names::from([("A.b", false)]);
        assert_eq!(
            [gtest(&names), ctest(&names), nextest(&BTreeMap::from([("s", names.clone())]))],
            ["-*", "^$", "none()"]
        );
    }

    #[test]
    fn ten_thousand_tests_fit_and_none_is_lost() {
        let all: Vec<_> = (0..20_000u64)
            .map(|n| format!("Suite{}.Case_{:x}_has_a_long_name", n % 7, n.wrapping_mul(0x9e37_79b9_7f4a_7c15)))
            .collect();
        let names: Names = all.iter().enumerate().map(|(index, name)| (name.as_str(), index % 2 == 0)).collect();
        let (for_ctest, for_gtest) = (ctest(&names), gtest(&names));
        assert!(for_ctest.len() <= CTEST_BYTES && for_gtest.len() <= ARGUMENT_BYTES);
        let expression = regex::Regex::new(&for_ctest).unwrap();
        let prefixes: BTreeSet<_> = for_gtest.split(':').map(|it| it.trim_end_matches('*')).collect();
        for name in all.iter().step_by(2) {
            assert!(expression.is_match(name) && (0..=name.len()).any(|end| prefixes.contains(&name[..end])), "{name}");
        }
    }

    #[test]
    fn prefixes_keep_a_name_apart_from_a_longer_one() {
        let names = Names::from([("add", true), ("add_more", false), ("sub", true)]);
        let expected = [Pattern { text: "add", whole: true }, Pattern { text: "s", whole: false }];
        assert_eq!(patterns(&names, Some(usize::MAX)), BTreeSet::from(expected));
    }
}
