//! Splits tests among shards.
//!
//! Shards start at different times and may have pulled different records. If the split followed each one's own records,
//! two could each leave a test to the other. So it follows only what they all have: the build's list of tests, and a
//! file of timings if they are all given one.

use std::collections::BTreeMap;
use std::str::FromStr;
use testimpact_schemas::{TestId, TestKind};

/// A shard with less than this many seconds of tests costs more to start than it saves.
const WORTH_STARTING: f64 = 30.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    /// From 0.
    pub index: usize,
    pub count: usize,
}

impl FromStr for Shard {
    type Err = &'static str;
    fn from_str(text: &str) -> Result<Shard, Self::Err> {
        let numbers =
            text.split_once('/').and_then(|(k, n)| Some((k.trim().parse::<usize>().ok()?, n.trim().parse().ok()?)));
        let valid = numbers.filter(|&(k, n)| (1..=n).contains(&k) && n <= 10_000);
        valid
            .map(|(k, count)| Shard { index: k - 1, count })
            .ok_or("expected K/N with K from 1 to N and N at most 10000, such as 2/4")
    }
}

/// The shard of each test. Those in `timings`, by id, go longest first to the least loaded shard. The others are dealt
/// out in turn, kind by kind and suite by suite, as neighbours tend to take alike.
pub fn owners(tests: &[(&TestId, TestKind)], timings: &BTreeMap<String, f64>, count: usize) -> Vec<usize> {
    let seconds: Vec<_> = tests.iter().map(|(id, _)| timings.get(&id.to_string()).copied()).collect();
    let mut order: Vec<_> = (0..tests.len()).collect();
    let place = |index: usize| (tests[index].1 as u8, tests[index].0);
    order.sort_by(|&a, &b| {
        seconds[b].unwrap_or(-1.0).total_cmp(&seconds[a].unwrap_or(-1.0)).then(place(a).cmp(&place(b)))
    });
    let (mut loads, mut owners) = (vec![0.0f64; count], vec![0; tests.len()]);
    for (turn, index) in order.into_iter().enumerate() {
        let lightest = || (0..count).min_by(|&a, &b| loads[a].total_cmp(&loads[b]));
        owners[index] = seconds[index].and_then(|_| lightest()).unwrap_or(turn % count);
        loads[owners[index]] += seconds[index].map_or(0.0, |seconds| seconds.max(1e-3));
    }
    owners
}

/// How many shards would shorten a run of tests that take these times.
pub fn worth_starting(seconds: &[f64]) -> usize {
    let longest = seconds.iter().copied().fold(WORTH_STARTING, f64::max);
    ((seconds.iter().sum::<f64>() / longest) as usize).max(1).min(seconds.len())
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn shards_agree_in_any_order_and_differ_by_at_most_one_test(seconds in prop::collection::vec(0.01..9.0f64, 1..60), count in 1..6usize) {
            let ids: Vec<_> = (0..seconds.len()).map(|index| TestId::new("suite", index.to_string())).collect();
            let mut tests: Vec<_> = ids.iter().map(|id| (id, TestKind::Test)).collect();
            let timings = ids.iter().map(ToString::to_string).zip(seconds.iter().copied()).collect();
            let forwards = owners(&tests, &timings, count);
            tests.reverse();
            prop_assert!(owners(&tests, &timings, count).iter().rev().eq(&forwards));

            let load = |shard| seconds.iter().zip(&forwards).filter(|(_, owner)| **owner == shard).map(|it| it.0).sum::<f64>();
            let longest = seconds.iter().copied().fold(0.0, f64::max);
            prop_assert!((0..count).all(|a| (0..count).all(|b| load(a) - load(b) <= longest + 1e-9)));
        }
    }
}
