//! Impact files: the results of one run, and a record for each test that passed under full observation.

use crate::file::{Packed, Stored};
use crate::input::{Claim, Input, Salt};
use crate::manifest::{MethodTable, Positions};
use crate::report::State;
use crate::{Configuration, Digest, ModuleKey, Place, Stamp, TestId, TestKind};
use roaring::RoaringBitmap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ImpactFile {
    pub run: Run,
    pub tables: Tables,
    pub results: Packed<Vec<(TestId, TestResult)>>,
}

impl ImpactFile {
    /// Whether it holds what a role did, instead of tests' results.
    pub fn is_of_role(&self) -> bool {
        self.results.get().is_some_and(|results| results.iter().any(|(id, _)| id.suite == TestId::ROLE))
    }
}

impl Stored for ImpactFile {
    const KIND: &'static [u8; 4] = b"IMPA";
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub stamp: Stamp,
    pub configuration: Configuration,
    pub build: BuildRef,
    pub skipped: u32,
    /// What the skipped tests took when they last ran.
    pub seconds_saved: f32,
    /// Given with `--run`, the same on each machine that takes part.
    pub label: Option<String>,
    /// For a role's part, the ports that it listened on.
    pub ports: Vec<u16>,
    /// The parts from other machines that have been joined to it.
    pub joined: Vec<Stamp>,
}

/// The build that a run tested.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BuildRef {
    /// A digest of all its modules.
    pub content: Digest,
    pub name: Option<String>,
    pub commit: Option<String>,
}

/// What the bitmaps of a run's records index.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tables {
    pub salt: Salt,
    pub modules: Vec<ModuleTable>,
    pub inputs: Packed<Vec<(Input, Digest)>>,
}

/// The methods of one module that some test of the run reached. Methods that the same tests reached are adjacent,
/// so a record's bitmap is a few runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModuleTable {
    pub key: ModuleKey,
    /// Where its file was, for a module that the build does not report.
    pub place: Place,
    /// Whether it ran in a role, and so need not be part of the tests' build.
    pub in_role: bool,
    pub manifest: Digest,
    pub table: MethodTable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Passed,
    Failed,
    TimedOut,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TestResult {
    pub run: Stamp,
    pub kind: TestKind,
    pub outcome: Outcome,
    pub seconds: f32,
    pub evidence: Evidence,
    pub claims: Vec<Claim>,
    /// The files that the test left in its output folder, by name, each with the digest it is stored under.
    pub outputs: Vec<(String, Digest)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Evidence {
    Record(Record),
    /// The test passed, but nothing can vouch for it next time.
    Incomplete(Incomplete),
    /// The test failed. That voids its older records, except those of these runs, which did not hold at the time.
    Failure {
        spares: Vec<Stamp>,
    },
    /// The test passed, and its record has been cleaned away.
    Forgotten,
    /// The test had failed on other content, and was then skipped because an older record held.
    Earlier,
}

impl TestResult {
    pub fn record(&self) -> Option<&Record> {
        match &self.evidence {
            Evidence::Record(record) => Some(record),
            _ => None,
        }
    }

    pub fn passed(&self) -> bool {
        self.outcome == Outcome::Passed
    }
}

/// The methods and inputs of one passing run of one test.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// The test's own command: arguments, folder, runner and properties.
    pub command: Digest,
    /// The most that any of its processes could have seen.
    pub positions: Positions,
    /// Indexes into [`Tables::modules`], each with the methods reached in that table.
    pub methods: Vec<(u32, RoaringBitmap)>,
    /// Indexes into [`Tables::inputs`].
    pub inputs: RoaringBitmap,
}

/// Why a passing test has no record.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Incomplete {
    /// The kernel would not let us watch.
    Refused(String),
    /// It used this facility, behind which we cannot see.
    Unobservable(String),
    ChangedWhileRunning(String),
    PassesOnlyUnobserved,
    RoleLost(String),
    NothingObserved,
}

impl fmt::Display for Incomplete {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Incomplete::Refused(cause) => write!(f, "it could not be observed: {cause}"),
            Incomplete::Unobservable(what) => write!(f, "it uses {what}, which cannot be observed"),
            Incomplete::ChangedWhileRunning(what) => write!(f, "{what} changed while it ran"),
            Incomplete::PassesOnlyUnobserved => f.write_str("it failed under observation and passed without"),
            Incomplete::NothingObserved => {
                f.write_str("nothing was observed, as no role or collected program did anything meanwhile")
            }
            Incomplete::RoleLost(role) => write!(f, "the role {role} died while it ran"),
        }
    }
}

/// What is known of one test in one configuration.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TestHistory {
    /// Newest first.
    pub results: Vec<TestResult>,
    /// When it was last reset to active.
    pub reset: Option<Stamp>,
}

impl TestHistory {
    /// Whether it was reset and has not run since.
    pub fn is_active(&self) -> bool {
        let last_run = self.results.iter().find(|result| result.evidence != Evidence::Earlier);
        // Nothing but a person runs a manual test again, so one without a record has to stay on their list.
        let lacks_record = |it: &TestResult| it.kind == TestKind::Manual && it.passed() && it.record().is_none();
        self.reset > last_run.map(|result| result.run) || last_run.is_some_and(lacks_record)
    }

    /// The records that no later failure has voided, newest first.
    pub fn records(&self) -> impl Iterator<Item = (&TestResult, &Record)> {
        self.results.iter().enumerate().filter_map(|(index, result)| {
            let voids = |later: &TestResult| matches!(&later.evidence, Evidence::Failure { spares } if !spares.contains(&result.run));
            Some((result, result.record().filter(|_| !self.results[..index].iter().any(voids))?))
        })
    }

    pub fn state(&self) -> State {
        match self.results.first() {
            Some(result) if !self.is_active() && result.passed() => State::Passed,
            Some(_) if !self.is_active() => State::Failed,
            _ => State::Active,
        }
    }

    pub fn last_failed(&self) -> bool {
        self.results.first().is_some_and(|result| !result.passed())
    }

    pub fn seconds(&self) -> Option<f32> {
        self.results.first().map(|result| result.seconds)
    }
}

/// All that the store knows of one configuration.
#[derive(Debug, Default)]
pub struct History {
    pub tests: BTreeMap<TestId, TestHistory>,
    pub runs: BTreeMap<Stamp, Run>,
    /// For each run that one of the records above belongs to.
    pub tables: BTreeMap<Stamp, Tables>,
}
