//! What `--json` prints. Fields are only ever added; `schemas/json/` holds the generated JSON Schemas.

use crate::impact::Outcome;
use crate::input::{Input, View};
use crate::labels::Described;
use crate::{Configuration, Digest, ModuleKey, TestId, TestKind};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

pub const SCHEMA: u32 = 1;
const WALKS_ENVIRONMENT: &str =
    "it lists its environment, or runs a program that we cannot see into; `[ignore] variables` leaves names out";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ReasonKind {
    Method,
    File,
    Env,
    New,
    Failed,
    Active,
    Requested,
    Unrecorded,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    Changed,
    Added,
    Removed,
}

/// Why a test is selected, or something that changed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Reason {
    pub kind: ReasonKind,
    /// The method, path or variable; for the other kinds, a sentence.
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub change: Option<ChangeKind>,
    /// What the user can do about it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
}

impl Reason {
    pub fn new(kind: ReasonKind, name: impl ToString) -> Reason {
        Reason { kind, name: name.to_string(), path: None, line: None, change: None, hint: None }
    }

    pub fn method(method: Described, change: Option<ChangeKind>) -> Reason {
        let (path, line) = (method.file.map(ToString::to_string), Some(method.line).filter(|&line| line > 0));
        Reason { path, line, change, ..Reason::new(ReasonKind::Method, method.name) }
    }

    pub fn input(input: &Input) -> Reason {
        let changed = |kind| Reason { change: Some(ChangeKind::Changed), ..Reason::new(kind, input) };
        match input {
            Input::RemoteRole => {
                Reason::new(ReasonKind::Unrecorded, "what its role on another machine did has not been imported")
            }
            Input::Variable(_) => changed(ReasonKind::Env),
            Input::VariableNames => Reason { hint: Some(WALKS_ENVIRONMENT.into()), ..changed(ReasonKind::Env) },
            Input::Service(address) => Reason {
                hint: Some(format!(
                    "say what the service depends on in testimpact.toml:\n[[service]]\naddress = {}\npaths = [\"its/sources\"]",
                    toml::Value::from(address.as_str())
                )),
                ..Reason::new(
                    ReasonKind::Unrecorded,
                    format!("it talks to {address}, which is not recorded, and what that can depend on changed"),
                )
            },
            _ => Reason { path: input.place().map(ToString::to_string), ..changed(ReasonKind::File) },
        }
    }

    /// What it is about, with where that is.
    pub fn subject(&self) -> String {
        match (self.kind, &self.path, self.line) {
            (ReasonKind::Env, ..) => format!("variable {}", self.name),
            (_, Some(path), Some(line)) => format!("{} ({path}:{line})", self.name),
            _ => self.name.clone(),
        }
    }

    /// The same difference, seen from the other build.
    pub fn reversed(self) -> Reason {
        let swaps = self.kind == ReasonKind::Method && self.change == Some(ChangeKind::Removed);
        Reason { change: if swaps { Some(ChangeKind::Added) } else { self.change }, ..self }
    }

    /// Whether it names a source file of the project itself.
    pub fn is_in_project(&self) -> bool {
        self.path.as_ref().is_some_and(|path| !path.starts_with(['/', '<', '~']))
    }
}

impl std::fmt::Display for Reason {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.subject())?;
        f.write_str(match self.change {
            Some(ChangeKind::Changed) => " changed",
            Some(ChangeKind::Added) => " was added",
            Some(ChangeKind::Removed) => " was removed",
            None => "",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Active,
    Passed,
    Failed,
}

impl std::fmt::Display for State {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(match self {
            State::Active => "active",
            State::Passed => "passed",
            State::Failed => "failed",
        })
    }
}

/// A test in one configuration.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Test {
    pub id: String,
    pub name: String,
    pub suite: String,
    pub kind: TestKind,
    pub configuration: Configuration,
    /// At most twenty; `why` lists them all.
    pub reasons: Vec<Reason>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state: Option<State>,
    /// The build of its last result.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub build: Option<String>,
    /// The build that it last passed on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_passed: Option<String>,
}

impl Test {
    pub fn new(id: &TestId, kind: TestKind, configuration: &Configuration, reasons: Vec<Reason>) -> Test {
        Test {
            id: id.to_string(),
            name: id.name.clone(),
            suite: id.suite.clone(),
            kind,
            configuration: configuration.clone(),
            reasons,
            state: None,
            build: None,
            last_passed: None,
        }
    }

    pub fn test_id(&self) -> TestId {
        TestId::new(&self.suite, &self.name)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// The choice was narrowed.
    Direct,
    /// It could not be narrowed; `reason` says why.
    All,
    None,
}

/// `select --json`
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Selection {
    pub schema: u32,
    pub mode: Mode,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    pub total: usize,
    pub changed: Vec<Reason>,
    /// Changed methods of the project that no test reaches.
    pub unreached: Vec<Reason>,
    pub tests: Vec<Test>,
    /// How many shards are worth starting.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shards: Option<usize>,
}

impl Selection {
    /// Adds changes that no test reaches.
    pub fn add_unreached(&mut self, changes: &[Reason]) {
        self.changed.extend_from_slice(changes);
        self.unreached.extend_from_slice(changes);
    }

    pub fn of_none(total: usize) -> Selection {
        let (changed, unreached, tests) = Default::default();
        Selection { schema: SCHEMA, mode: Mode::None, reason: None, total, changed, unreached, tests, shards: None }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct WorkItem {
    pub id: String,
    pub commits: Vec<String>,
    /// The subject of its newest commit.
    pub title: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub link: Option<String>,
}

/// `compare --json`
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Comparison {
    #[serde(flatten)]
    pub selection: Selection,
    pub previous: String,
    pub in_use: String,
    pub work_items: Vec<WorkItem>,
}

/// `who --json` and `reset --json`
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct TestList {
    pub schema: u32,
    pub tests: Vec<Test>,
}

/// `why --json`
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Explanation {
    pub schema: u32,
    pub selected: bool,
    #[serde(flatten)]
    pub test: Test,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Counts {
    pub active: usize,
    pub passed: usize,
    pub failed: usize,
}

impl Counts {
    pub fn add(&mut self, state: State) {
        *[&mut self.active, &mut self.passed, &mut self.failed][state as usize] += 1;
    }
}

impl std::fmt::Display for Counts {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} active, {} passed, {} failed", self.active, self.passed, self.failed)
    }
}

/// `status --json`
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Status {
    pub schema: u32,
    pub categories: BTreeMap<String, Counts>,
    pub tests: Vec<Test>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct BuildSummary {
    pub name: String,
    pub commit: Option<String>,
    /// Whether the project's files were exactly those of the commit.
    pub clean: bool,
    pub delivered: bool,
    pub in_use: bool,
    pub configurations: Vec<Configuration>,
}

/// `build list --json`, `build add --json` and `build use --json`
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct BuildList {
    pub schema: u32,
    pub builds: Vec<BuildSummary>,
}

/// `build show --json`. The first build has no comparison.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct BuildDetails {
    pub build: BuildSummary,
    #[serde(flatten)]
    pub comparison: Option<Comparison>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ExportedMethod {
    pub module: ModuleKey,
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<u32>,
    pub digest: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ExportedInput {
    /// `content`, `metadata`, `link`, `existence`, `program`, `module`, `variable`, `service`, `declared` or `other`
    pub kind: String,
    pub name: String,
    /// All zeros for a missing path.
    pub digest: String,
}

impl ExportedInput {
    pub fn new(input: &Input, digest: Digest) -> ExportedInput {
        let kind = match input {
            Input::Path(_, View::Content) => "content",
            Input::Path(_, View::Metadata) => "metadata",
            Input::Path(_, View::Link) => "link",
            Input::Path(_, View::Existence) => "existence",
            Input::Path(_, View::Program) => "program",
            Input::WholeModule(_) => "module",
            Input::Variable(_) => "variable",
            Input::Service(_) => "service",
            Input::Declared(_) => "declared",
            Input::Suppliers | Input::VariableNames | Input::PathShape | Input::RemoteRole => "other",
        };
        ExportedInput { kind: kind.into(), name: input.to_string(), digest: digest.to_string() }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ExportedTest {
    #[serde(flatten)]
    pub test: Test,
    pub methods: Vec<ExportedMethod>,
    pub inputs: Vec<ExportedInput>,
}

/// `export --format json`
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Export {
    pub schema: u32,
    pub tests: Vec<ExportedTest>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Check {
    pub name: String,
    pub ok: bool,
    pub level: Level,
    pub message: String,
}

/// `doctor --json`
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Diagnosis {
    pub schema: u32,
    pub checks: Vec<Check>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Note,
    Warning,
    Error,
}

/// One line of `run --json` or `watch --json`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    FilesChanged {
        paths: Vec<String>,
    },
    Selection(Selection),
    RunStarted {
        tests: usize,
    },
    TestFinished {
        #[serde(flatten)]
        test: Test,
        outcome: Outcome,
        seconds: f64,
        /// What a failed test printed.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        output: Option<String>,
    },
    Diagnostic {
        level: Level,
        message: String,
    },
    RunFinished {
        passed: usize,
        failed: usize,
        skipped: usize,
        /// Selected tests that Ctrl-C, `--fail-fast` or a new edit kept from finishing.
        unfinished: usize,
        seconds: f64,
        seconds_saved: f64,
    },
    BaselineCompared(BaselineComparison),
    AuditFinished {
        /// The ids of tests that would have been skipped, and failed.
        misses: Vec<String>,
        /// Those that failed although nothing had changed, or that passed when run again.
        flaky: Vec<String>,
        seconds_saved: f64,
    },
}

/// A folder or file, with how many of its functions some test reaches.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Area {
    pub path: String,
    pub covered: usize,
    pub total: usize,
    pub percent: f64,
}

impl Area {
    pub fn new(path: &str, covered: usize, total: usize) -> Area {
        Area { path: path.to_owned(), covered, total, percent: 100.0 * covered as f64 / total.max(1) as f64 }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct FunctionCoverage {
    pub name: String,
    pub path: String,
    pub line: u32,
    /// How many tests reach it.
    pub tests: u64,
}

/// `coverage --json`
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Coverage {
    pub schema: u32,
    #[serde(flatten)]
    pub overall: Area,
    /// Tests that count for nothing, as they have no record that holds.
    pub stale_tests: usize,
    pub folders: Vec<Area>,
    pub files: Vec<Area>,
    pub functions: Vec<FunctionCoverage>,
    /// With `--since`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changed_unreached: Option<Vec<FunctionCoverage>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RegressionKind {
    Fails,
    Gone,
    MissingOutput,
    Differs,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Regression {
    pub test: String,
    pub kind: RegressionKind,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output: Option<String>,
    pub message: String,
}

/// `baseline compare --json`
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct BaselineComparison {
    pub schema: u32,
    pub baseline: String,
    /// How many tests match.
    pub matches: usize,
    pub regressions: Vec<Regression>,
    /// Tests and outputs that the baseline does not have.
    pub new: Vec<String>,
}
