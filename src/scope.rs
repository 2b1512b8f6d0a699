//! Which tests a command is about: filters, categories, and a test named by part of its id.

use crate::args::ChoiceArgs;
use crate::exit::{Usage, unknown};
use crate::known::Traits;
use crate::workspace::Workspace;
use anyhow::Result;
use std::collections::BTreeSet;
use testimpact_collector::Ignored;
use testimpact_schemas::TestId;
use testimpact_schemas::impact::TestHistory;
use testimpact_schemas::settings::Settings;

pub const QUICK: &str = "quick";
/// A test is quick if it last took less than this many seconds.
const QUICK_SECONDS: f32 = 1.0;

#[derive(Default)]
pub struct Filters {
    pub wanted: Vec<String>,
    skipped: Vec<String>,
    exact: bool,
}

impl Filters {
    /// Takes the options that choose tests out of those after `--`. The rest go to the test programs.
    pub fn take(args: &ChoiceArgs, workspace: &mut Workspace) -> Result<Filters> {
        let mut filters = Filters { wanted: args.filters.clone(), ..Filters::default() };
        let mut arguments = args.test_arguments.iter();
        while let Some(argument) = arguments.next() {
            let (option, attached) =
                argument.split_once('=').map_or((argument.as_str(), None), |(option, value)| (option, Some(value)));
            let mut value = || {
                attached
                    .or_else(|| arguments.next().map(String::as_str))
                    .ok_or_else(|| Usage(format!("`{option}` needs a value")))
            };
            match option {
                "--exact" => filters.exact = true,
                "--skip" => filters.skipped.push(value()?.to_owned()),
                "--ignored" => workspace.ignored = Ignored::Only,
                "--include-ignored" => workspace.ignored = Ignored::Included,
                // Each test has its own process, whose output is kept.
                "--nocapture" | "--no-capture" | "--show-output" => {}
                "--test-threads" => {
                    let jobs =
                        value()?.parse().map_err(|_| Usage("`--test-threads` needs a number above zero".into()))?;
                    std::sync::Arc::make_mut(&mut workspace.settings).jobs = Some(jobs);
                }
                "--list" => {
                    return Err(Usage("`--list` runs no test; `testimpact select --all` lists them".into()).into());
                }
                _ if !option.starts_with('-') => filters.wanted.push(argument.clone()),
                _ => workspace.options.cargo.test_arguments.push(argument.clone()),
            }
        }
        Ok(filters)
    }

    fn any_matches(&self, patterns: &[String], id: &TestId) -> bool {
        let whole = id.to_string();
        patterns.iter().any(|it| if self.exact { *it == id.name || *it == whole } else { whole.contains(it) })
    }

    pub fn admits(&self, id: &TestId) -> bool {
        (self.wanted.is_empty() || self.any_matches(&self.wanted, id))
            && (self.skipped.is_empty() || !self.any_matches(&self.skipped, id))
    }
}

pub fn in_category(
    name: &str,
    settings: &Settings,
    id: &TestId,
    traits: &Traits,
    history: Option<&TestHistory>,
) -> bool {
    match settings.category.get(name) {
        Some(category) => {
            category.suites.matches(&id.suite)
                || category.tests.matches_test(id)
                || category.folders.matches(traits.folder.as_ref())
                || traits.labels.iter().any(|label| category.labels.matches(label))
        }
        // A test that has never run may be quick, and leaving it out would hide it for good.
        None if name == QUICK => {
            history.and_then(TestHistory::seconds).is_none_or(|seconds| seconds < QUICK_SECONDS) && !id.is_external()
        }
        None => traits.labels.iter().any(|label| label == name),
    }
}

pub fn category_names<'a>(settings: &'a Settings, labels: impl Iterator<Item = &'a String>) -> BTreeSet<&'a str> {
    settings.category.keys().chain(labels).map(String::as_str).chain([QUICK]).collect()
}

pub fn check_categories(wanted: &[String], names: &BTreeSet<&str>) -> Result<(), Usage> {
    wanted
        .iter()
        .find(|name| !names.contains(name.as_str()))
        .map_or(Ok(()), |name| Err(unknown("category", name, names.iter().copied())))
}

/// The one test that `text` names. A whole id or name wins over a part of one.
pub fn find_test<'a>(text: &str, ids: impl IntoIterator<Item = &'a TestId>) -> Result<&'a TestId, Usage> {
    let ids: Vec<_> = ids.into_iter().collect::<BTreeSet<_>>().into_iter().map(|id| (id, id.to_string())).collect();
    type Way<'w> = &'w dyn Fn(&TestId, &str) -> bool;
    let ways: [Way; 4] = [
        &|_, whole| whole == text,
        &|id, _| id.name == text,
        &|id, _| id.name.strip_suffix(text).is_some_and(|before| before.ends_with([':', '.', '/'])),
        &|_, whole| whole.contains(text),
    ];
    let found = ways
        .iter()
        .map(|way| ids.iter().filter(|(id, whole)| way(id, whole)).collect::<Vec<_>>())
        .find(|found| !found.is_empty());
    match found.as_deref() {
        Some([(id, _)]) => Ok(id),
        Some(several) => {
            let listed: Vec<_> = several.iter().take(20).map(|(_, whole)| whole.as_str()).collect();
            let more = if several.len() > listed.len() { "\n  ..." } else { "" };
            Err(Usage(format!("`{text}` matches {} tests; say which:\n  {}{more}", several.len(), listed.join("\n  "))))
        }
        None => Err(unknown("test", text, ids.iter().map(|(_, whole)| whole.as_str()))),
    }
}
