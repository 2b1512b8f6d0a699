//! One page that needs no network. The data goes in as JSON, and the script only ever sets it as text.

use crate::covered::Covered;
use crate::selection::Entry;
use roaring::RoaringBitmap;
use serde_json::json;
use std::collections::HashMap;
use testimpact_schemas::Configuration;
use testimpact_schemas::report::{Comparison, Reason, ReasonKind, Test};
use testimpact_store::Catalog;

/// The page gives each test this many of its reasons.
const REASONS: usize = 3;

pub struct Page<'a> {
    pub project: String,
    pub configuration: &'a Configuration,
    /// Or why there is none.
    pub comparison: Result<Comparison, String>,
    pub plan: Vec<Test>,
    pub covered: Covered,
    pub entries: &'a [Entry<'a>],
    pub catalog: &'a Catalog,
}

/// Each run of neighbouring numbers as its first and its last.
fn ranges(numbers: &RoaringBitmap) -> Vec<u32> {
    let mut iterator = numbers.iter();
    std::iter::from_fn(|| iterator.next_range()).flat_map(|range| [*range.start(), *range.end()]).collect()
}

fn row(test: &Test) -> serde_json::Value {
    let reasons: Vec<_> = test.reasons.iter().take(REASONS).map(ToString::to_string).collect();
    json!([test.id, test.configuration, test.state, test.last_passed, reasons.join("; ")])
}

impl Page<'_> {
    pub fn render(&self) -> String {
        // Many functions are reached by the very same tests.
        let mut groups = HashMap::new();
        let functions = self.covered.list().into_iter().zip(&self.covered.tests).map(|(function, tests)| {
            let next = groups.len();
            json!([
                function.name,
                function.path,
                function.line,
                function.tests,
                groups.entry(ranges(tests)).or_insert(next)
            ])
        });
        let functions: Vec<_> = functions.collect();
        let mut groups: Vec<_> = groups.into_iter().collect();
        groups.sort_by_key(|group| group.1);
        let comparison = self.comparison.as_ref().map_or_else(
            |why| json!({ "missing": why }),
            |Comparison { selection, previous, in_use, work_items }| {
                let (own, others): (Vec<_>, Vec<_>) = selection.changed.iter().partition(|it| it.kind != ReasonKind::Method || it.is_in_project());
                let change = |it: &Reason| json!([it.change, it.subject(), selection.unreached.contains(it)]);
                json!({
                    "previous": previous, "inUse": in_use, "note": selection.reason, "total": selection.total, "items": work_items,
                    "changes": own.into_iter().map(change).collect::<Vec<_>>(), "otherChanges": others.len(),
                    "tests": selection.tests.iter().map(row).collect::<Vec<_>>(),
                })
            },
        );
        let runs = self.catalog.runs.values().rev().take(30).map(|run| {
            json!([
                run.stamp.nanoseconds / 1_000_000,
                run.configuration,
                self.catalog.build_label(run.stamp),
                run.skipped,
                run.seconds_saved
            ])
        });
        let data = json!({
            "project": self.project, "configuration": self.configuration, "comparison": comparison,
            "plan": self.plan.iter().map(row).collect::<Vec<_>>(), "runs": runs.collect::<Vec<_>>(),
            "tests": self.entries.iter().map(|entry| entry.id.to_string()).collect::<Vec<_>>(), "stale": self.covered.stale,
            "functions": functions, "groups": groups.into_iter().map(|group| group.0).collect::<Vec<_>>(),
        });
        // With no `<` in it, no text can end the script element or open a comment. It goes in last, so none is replaced.
        let frame = include_str!("page.html").replacen("/*STYLE*/", include_str!("page.css"), 1).replacen(
            "/*SCRIPT*/",
            include_str!("page.js"),
            1,
        );
        frame.replacen("/*DATA*/", &data.to_string().replace('<', "\\u003c"), 1)
    }
}
