//! Applies the rule to each test, and orders those that have to run.

use crate::judge::{Judge, Subject, World};
use roaring::RoaringBitmap;
use rustc_hash::FxHashMap;
use testimpact_schemas::impact::{Evidence, History, Record, TestHistory};
use testimpact_schemas::input::{Claim, Input, View};
use testimpact_schemas::report::{Reason, ReasonKind};
use testimpact_schemas::{Digest, Stamp, TestId};

/// A test of the current build.
pub struct Candidate<'a> {
    pub id: &'a TestId,
    pub subject: Subject,
    /// The digest of its command in the earlier world, if it was there.
    pub earlier_command: Option<Digest>,
    /// The most reasons to give.
    pub limit: usize,
    /// Set if it runs whatever its records say.
    pub forced: Option<Reason>,
}

#[derive(Clone, Debug, Default)]
pub struct Chosen {
    /// An index into the candidates.
    pub candidate: usize,
    pub reasons: Vec<Reason>,
    /// The runs whose records of it do not hold, and so would survive its failing now.
    pub stale: Vec<Stamp>,
    pub seconds: Option<f32>,
    /// What it used exclusively when it last ran.
    pub claims: Vec<Claim>,
    /// The claims of other tests that it reads.
    pub reads: Vec<Claim>,
}

#[derive(Debug, Default)]
pub struct Choice {
    /// Likeliest to fail soon first.
    pub chosen: Vec<Chosen>,
    /// The other candidates, each with the run whose record holds.
    pub skipped: Vec<(usize, Stamp)>,
    pub changed: Vec<Reason>,
}

/// Why a test has to run that has no record which holds.
pub(crate) fn explain(judge: &mut Judge, test: &TestHistory, subject: Subject, limit: usize) -> Vec<Reason> {
    let unrecorded = |why: &dyn std::fmt::Display| Some(Reason::new(ReasonKind::Unrecorded, why));
    let first = match test.results.iter().map(|result| &result.evidence).find(|it| **it != Evidence::Earlier) {
        None => Some(Reason::new(ReasonKind::New, "it has not run before")),
        Some(Evidence::Failure { .. }) if test.last_failed() => {
            Some(Reason::new(ReasonKind::Failed, "it failed last time"))
        }
        Some(Evidence::Incomplete(why)) => unrecorded(why),
        Some(_) if test.records().next().is_none() => unrecorded(&"its record was cleaned away"),
        Some(_) => None,
    };
    let differences = test.records().next().map(|(result, record)| judge.reasons(result.run, record, subject, limit));
    first.into_iter().chain(differences.into_iter().flatten()).take(limit).collect()
}

/// Chooses among `candidates`. With `since`, a test is skipped only if one record holds in both worlds.
pub fn choose(candidates: &[Candidate], history: &History, now: &dyn World, since: Option<&dyn World>) -> Choice {
    let none = TestHistory::default();
    let test_of = |index: usize| history.tests.get(candidates[index].id).unwrap_or(&none);
    let (mut judge, mut earlier) = (Judge::new(now, history), since.map(|world| Judge::new(world, history)));
    let mut choice = Choice::default();
    for (index, candidate) in candidates.iter().enumerate() {
        let (test, subject, limit) = (test_of(index), candidate.subject, candidate.limit);
        let mut reasons: Vec<_> = candidate.forced.iter().cloned().collect();
        reasons.extend(test.is_active().then(|| Reason::new(ReasonKind::Active, "it was reset to active")));
        let before = Subject { command: candidate.earlier_command, ..subject };
        match (judge.holding(test, subject), &mut earlier) {
            (None, _) => reasons.extend(explain(&mut judge, test, subject, limit)),
            (Some(run), Some(earlier)) => {
                let mut holding =
                    test.records().filter(|(result, record)| judge.holds(result.run, record, subject)).peekable();
                let newest = holding.peek().map(|(_, record)| *record);
                if !holding.any(|(result, record)| earlier.holds(result.run, record, before)) {
                    reasons.extend(
                        newest
                            .into_iter()
                            .flat_map(|record| earlier.reasons(run, record, before, limit))
                            .map(Reason::reversed),
                    );
                }
            }
            (Some(_), None) => {}
        }
        match judge.holding(test, subject).filter(|_| reasons.is_empty()) {
            Some(run) => choice.skipped.push((index, run)),
            None => choice.chosen.push(Chosen { candidate: index, reasons, ..Chosen::default() }),
        }
    }

    let mut readers = Readers::new(history);
    add_readers(&mut choice, &mut readers, candidates, &test_of);
    for chosen in &mut choice.chosen {
        let (test, subject) = (test_of(chosen.candidate), candidates[chosen.candidate].subject);
        let stale = test.records().filter(|(result, record)| !judge.holds(result.run, record, subject));
        chosen.stale = stale.map(|(result, _)| result.run).collect();
        (chosen.seconds, chosen.claims) = (test.seconds(), claims(test).to_vec());
        chosen.reads =
            test.records().next().map(|(result, record)| readers.read_by(result.run, record)).unwrap_or_default();
    }
    choice
        .chosen
        .sort_by_cached_key(|chosen| urgency(chosen, candidates[chosen.candidate].id, test_of(chosen.candidate)));
    choice.changed = judge.blamed();
    choice.changed.extend(earlier.iter().flat_map(Judge::blamed).map(Reason::reversed));
    let mut seen = std::collections::HashSet::new();
    choice.changed.retain(|reason| seen.insert((reason.kind, reason.name.clone(), reason.path.clone())));
    choice
}

fn claims(test: &TestHistory) -> &[Claim] {
    test.results.iter().find(|result| result.evidence != Evidence::Earlier).map_or(&[], |result| &result.claims)
}

/// Finds the inputs that are files which some test writes.
struct Readers<'a> {
    history: &'a History,
    written: rustc_hash::FxHashSet<&'a testimpact_schemas::Place>,
    by_run: FxHashMap<Stamp, RoaringBitmap>,
}

impl<'a> Readers<'a> {
    fn new(history: &'a History) -> Readers<'a> {
        let claims = history.tests.values().flat_map(claims);
        let written =
            claims.filter_map(|claim| if let Claim::Write(place) = claim { Some(place) } else { None }).collect();
        Readers { history, written, by_run: FxHashMap::default() }
    }

    fn read_by(&mut self, run: Stamp, record: &Record) -> Vec<Claim> {
        let tables = self.history.tables.get(&run).filter(|_| !self.written.is_empty());
        let Some(inputs) = tables.and_then(|tables| tables.inputs.get()) else { return Vec::new() };
        let is_written = |input: &Input| matches!(input, Input::Path(place, view) if *view != View::Existence && self.written.contains(place));
        let written = self
            .by_run
            .entry(run)
            .or_insert_with(|| (0..inputs.len() as u32).filter(|&it| is_written(&inputs[it as usize].0)).collect());
        (&*written & &record.inputs)
            .into_iter()
            .filter_map(|index| Some(Claim::Write(inputs[index as usize].0.place()?.clone())))
            .collect()
    }
}

/// A test that runs may write something new, so whatever reads its files runs too.
fn add_readers<'a>(
    choice: &mut Choice,
    readers: &mut Readers,
    candidates: &[Candidate],
    test_of: &dyn Fn(usize) -> &'a TestHistory,
) {
    let mut writers = FxHashMap::default();
    let mut next = 0;
    while next < choice.chosen.len() {
        for chosen in &choice.chosen[std::mem::replace(&mut next, choice.chosen.len())..] {
            writers.extend(claims(test_of(chosen.candidate)).iter().map(|claim| (claim, chosen.candidate)));
        }
        choice.skipped.retain(|&(index, run)| {
            let record = test_of(index).records().find(|(result, _)| result.run == run).filter(|_| !writers.is_empty());
            let reads = record.map(|(_, record)| readers.read_by(run, record)).unwrap_or_default();
            let Some((Claim::Write(place), &writer)) =
                reads.iter().find_map(|claim| Some((claim, writers.get(claim)?)))
            else {
                return true;
            };
            let reason = Reason {
                hint: Some(format!("{} writes it, and is selected", candidates[writer].id)),
                ..Reason::new(ReasonKind::File, place)
            };
            choice.chosen.push(Chosen { candidate: index, reasons: vec![reason], ..Chosen::default() });
            false
        });
    }
}

/// Sorts last failures first, then tests close to the change, cheapest first.
fn urgency(chosen: &Chosen, id: &TestId, test: &TestHistory) -> (bool, u8, u64) {
    let words = |text: &str| {
        text.split(|c: char| !c.is_alphanumeric())
            .filter(|word| word.len() > 2)
            .map(str::to_lowercase)
            .collect::<Vec<_>>()
    };
    let own = words(&id.to_string());
    let methods = chosen.reasons.iter().filter(|reason| reason.kind == ReasonKind::Method).take(3);
    let shared =
        methods.map(|reason| words(&reason.name).iter().filter(|word| own.contains(word)).count()).max().unwrap_or(0);
    let distance = match chosen.reasons.first().map(|reason| reason.kind) {
        Some(ReasonKind::New) => 0,
        Some(ReasonKind::Method) => 4 - shared.min(4) as u8,
        _ => 4,
    };
    (!test.last_failed(), distance, (chosen.seconds.unwrap_or(0.0) * 1e6) as u64)
}
