//! Which of the project's functions each test reaches, for `coverage` and `report`.

use crate::live::Live;
use crate::selection::Entry;
use crate::workspace::{Current, Recorded};
use roaring::RoaringBitmap;
use std::collections::BTreeMap;
use testimpact_collector::{OwnFunction, own_functions};
use testimpact_recommender::{Judge, tests_by_group};
use testimpact_schemas::report::{Area, FunctionCoverage};

pub struct Covered {
    pub functions: Vec<OwnFunction>,
    /// For each function, the tests that reach it, as positions in the entries.
    pub tests: Vec<RoaringBitmap>,
    /// How many of the tests have no record that holds, and so count for nothing.
    pub stale: usize,
}

impl Covered {
    pub fn new(current: &Current, recorded: &Recorded, entries: &[Entry]) -> Covered {
        let (functions, history) = (own_functions(&current.inputs, &current.libraries), &recorded.history);
        let live = Live::new(&current.inputs, &current.tests.tests);
        let mut judge = Judge::new(&live, history);
        let holding = entries.iter().map(|entry| {
            let mut records = history.tests.get(entry.id)?.records();
            records
                .find(|(result, record)| judge.holds(result.run, record, live.subject(entry.test)))
                .map(|(result, record)| (result.run, record))
        });
        let holding: Vec<_> = holding.collect();
        let tests = tests_by_group(
            &functions.iter().map(|function| &function.methods[..]).collect::<Vec<_>>(),
            &holding,
            history,
        );
        Covered { functions, tests, stale: holding.iter().filter(|record| record.is_none()).count() }
    }

    pub fn list(&self) -> Vec<FunctionCoverage> {
        let each = self.functions.iter().zip(&self.tests);
        each.map(|(it, tests)| FunctionCoverage {
            name: it.name.clone(),
            path: it.file.to_string(),
            line: *it.lines.start(),
            tests: tests.len(),
        })
        .collect()
    }
}

/// Totals of the functions, under each of the paths that `areas` gives for a function's file.
pub fn areas<'a, I: Iterator<Item = &'a str>>(
    functions: &'a [FunctionCoverage],
    areas: impl Fn(&'a str) -> I,
) -> Vec<Area> {
    let mut totals = BTreeMap::<&str, (usize, usize)>::new();
    for function in functions {
        for total in areas(&function.path).map(|path| (path, usize::from(function.tests > 0))) {
            let entry = totals.entry(total.0).or_default();
            *entry = (entry.0 + total.1, entry.1 + 1);
        }
    }
    totals.into_iter().map(|(path, (covered, total))| Area::new(path, covered, total)).collect()
}
