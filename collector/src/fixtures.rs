//! CTest's fixtures: tests that set something up for others, and tests that clean up after them.

use rustc_hash::FxHashMap;
use testimpact_harness::{Properties, Test};

/// For each fixture's name, the positions of the tests that have it in one of their properties.
pub(crate) fn by_name<'a>(
    tests: impl IntoIterator<Item = &'a Test>,
    names: fn(&Properties) -> &Vec<String>,
) -> FxHashMap<&'a str, Vec<usize>> {
    let mut found = FxHashMap::<_, Vec<_>>::default();
    for (index, test) in tests.into_iter().enumerate() {
        names(&test.suite.properties).iter().for_each(|name| found.entry(name.as_str()).or_default().push(index));
    }
    found
}

/// The set-up and clean-up tests that `chosen` need and that are not among them, each with a test that needs it.
pub fn missing_fixtures(tests: &[Test], chosen: &[usize]) -> Vec<(usize, usize)> {
    let helpers = [by_name(tests, |it| &it.sets_up), by_name(tests, |it| &it.cleans_up)];
    let mut included = vec![false; tests.len()];
    chosen.iter().for_each(|&index| included[index] = true);
    let (mut pending, mut added) = (chosen.to_vec(), Vec::new());
    while let Some(user) = pending.pop() {
        let properties = &tests[user].suite.properties;
        // What is set up gets cleaned up, and a clean-up needs something to clean.
        let fixtures = properties.requires.iter().chain(&properties.sets_up).chain(&properties.cleans_up);
        for &helper in
            fixtures.flat_map(|name| helpers.iter().filter_map(|by_name| by_name.get(name.as_str()))).flatten()
        {
            if !std::mem::replace(&mut included[helper], true) {
                added.push((helper, user));
                pending.push(helper);
            }
        }
    }
    added
}
