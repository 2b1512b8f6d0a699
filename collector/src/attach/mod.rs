//! Recording under somebody else's runner: recognises each test process as it starts, and follows its children.

mod ledger;
mod switchboard;

pub use ledger::Ledger;

use crate::discover::{Ignored, Tests, discover};
use crate::observer::Observer;
use crate::paths::Scratch;
use crate::roles::Roles;
use crate::session::{Session, SpareMaps};
use crate::stamp::FileStamp;
use ledger::TestProcess;
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use testimpact_harness::{Environment, Invocation, Listed, Split, Suite, Test};
use testimpact_schemas::{Root, TestKind};
use testimpact_trace::{Access, Event, Notification, Task};

/// The kernel gives an id out again only after all the others, which takes far longer than this.
const ID_LIFE: Duration = Duration::from_millis(250);

/// The tests of one suite, with its cases by name.
struct Candidates {
    tests: Vec<Test>,
    cases: Vec<Listed>,
}

/// Emptied when the process ends.
type Shared<'a> = Arc<Mutex<Option<TestProcess<'a>>>>;

#[derive(Clone, Copy)]
struct Lineage {
    process: Task,
    /// The test process that it descends from.
    root: Option<Task>,
    checked: Instant,
}

pub struct Attachment<'a> {
    observer: &'a Observer<'a>,
    roles: &'a Roles,
    /// By the identity of their program's file.
    suites: FxHashMap<(u64, u64), Vec<Candidates>>,
    /// Whether any program of the project that the runner starts is a test, as there is no build system to ask.
    adopts_tests: bool,
    running: FxHashMap<Task, (Shared<'a>, Instant)>,
    lineages: FxHashMap<Task, Lineage>,
    watches_outside: bool,
    /// The adopted programs, each with the folder that it ran in, relative to the project.
    pub adopted: BTreeSet<(PathBuf, PathBuf)>,
    pub adopted_tests: Vec<Test>,
}

fn find_program(program: &Path) -> Option<FileStamp> {
    if program.components().count() > 1 {
        return FileStamp::of(program);
    }
    std::env::split_paths(&std::env::var_os("PATH")?).find_map(|folder| FileStamp::of(&folder.join(program)))
}

fn shared_scratch() -> Scratch {
    Scratch { private: Vec::new(), shared: std::env::temp_dir().canonicalize().ok() }
}

impl<'a> Attachment<'a> {
    pub fn new(
        observer: &'a Observer<'a>,
        roles: &'a Roles,
        tests: &Tests,
        adopts_tests: bool,
        watches_outside: bool,
    ) -> Attachment<'a> {
        let mut attachment = Attachment {
            observer,
            roles,
            suites: FxHashMap::default(),
            adopts_tests,
            running: FxHashMap::default(),
            lineages: FxHashMap::default(),
            watches_outside,
            adopted: BTreeSet::new(),
            adopted_tests: Vec::new(),
        };
        attachment.learn(tests);
        attachment
    }

    fn learn(&mut self, tests: &Tests) {
        let mut by_suite = FxHashMap::<*const Suite, Candidates>::default();
        for (test, ignored) in
            tests.tests.iter().map(|it| (it, false)).chain(tests.left_out.iter().map(|it| (it, true)))
        {
            let candidates =
                by_suite.entry(Arc::as_ptr(&test.suite)).or_insert(Candidates { tests: Vec::new(), cases: Vec::new() });
            candidates.tests.push(test.clone());
            candidates.cases.push(Listed { name: test.id.name.clone(), ignored });
        }
        for candidates in by_suite.into_values() {
            if let Some(stamp) = find_program(&candidates.tests[0].suite.program) {
                self.suites.entry(stamp.identity).or_default().push(candidates);
            }
        }
    }

    fn lineage(&mut self, task: Task) -> Option<Lineage> {
        let known = self.lineages.get(&task).copied();
        if let Some(known) = known.filter(|known| known.checked.elapsed() < ID_LIFE) {
            return Some(known);
        }
        let (process, parent) = task.family()?;
        let root = if self.running.contains_key(&process) {
            Some(process)
        } else if parent.0 == std::process::id() as i32 {
            None
        } else {
            // An orphan stays with the test that it was last seen under.
            self.lineage(parent).or(known).or(self.lineages.get(&process).copied())?.root
        };
        if self.lineages.len() > 1 << 14 {
            self.lineages.retain(|task, lineage| lineage.root.is_some() && task.exists());
        }
        Some(*self.lineages.entry(task).insert_entry(Lineage { process, root, checked: Instant::now() }).get())
    }

    fn adopt_suite(&mut self, path: &Path, stamp: FileStamp, folder: &Path) {
        let inputs = self.observer.inputs;
        let project = inputs.roots().folder(Root::Project);
        let Some(module) = self.observer.module(path, stamp) else { return };
        let Some((program, inside)) = module.path.strip_prefix(project).ok().zip(folder.strip_prefix(project).ok())
        else {
            return;
        };
        let suite = Suite::command(
            &program.display().to_string(),
            module.path.clone(),
            folder.to_owned(),
            Arc::new(std::env::vars_os().collect()),
        );
        if let Ok(tests) = discover(
            vec![Suite { split: Split::Any, module: Some(module.key.clone()), ..suite }],
            inputs,
            Ignored::Left,
        ) {
            self.adopted.insert((program.to_owned(), inside.to_owned()));
            self.learn(&tests);
            self.adopted_tests.extend(tests.tests);
        }
    }

    /// The tests that `call`, an exec of `path`, is about to run, with their environment.
    fn recognise(&mut self, call: &Notification, path: &Path) -> Option<(Vec<Test>, Environment)> {
        let stamp =
            FileStamp::of(path).filter(|stamp| self.adopts_tests || self.suites.contains_key(&stamp.identity))?;
        let (arguments, folder) = (call.exec_arguments()?, call.task.proc("cwd").read_link().ok()?);
        let arguments = arguments.get(1..)?;
        if !self.suites.contains_key(&stamp.identity) && arguments.is_empty() {
            self.adopt_suite(path, stamp, &folder);
        }
        let covered = |candidates: &Candidates| {
            let Test { suite, framework, .. } = &candidates.tests[0];
            // The verdict has to follow from the exit code, as the output is not ours to read.
            let is_same = || {
                suite.kind != TestKind::Doctest
                    && suite.properties.is_judged_by_code()
                    && !suite.properties.has_fixtures()
                    && suite.folder.canonicalize().is_ok_and(|it| it == folder)
            };
            let rest: &[OsString] = arguments.strip_prefix(&suite.arguments[..]).filter(|_| is_same())?;
            let Some(framework) = framework else { return rest.is_empty().then(|| candidates.tests.clone()) };
            let Invocation::Runs(chosen) = framework.recognise(rest, &candidates.cases) else { return None };
            Some(chosen.into_iter().map(|index| candidates.tests[index].clone()).collect())
        };
        let mut matching = self.suites.get(&stamp.identity)?.iter().filter_map(covered);
        let tests: Vec<Test> = matching.next().filter(|_| matching.next().is_none())?;
        let environment: Environment = call.exec_environment()?.into_iter().collect();
        let narrowed = ["GTEST_FILTER", "GTEST_TOTAL_SHARDS", "GTEST_FAIL_FAST"]
            .iter()
            .any(|name| environment.contains_key(std::ffi::OsStr::new(name)));
        (!tests.is_empty() && !narrowed).then_some((tests, environment))
    }

    /// Finds out whose call this is, which may be the start or the end of a test's process.
    fn route(&mut self, call: &Notification, events: &[Event]) -> Route<'a> {
        let starts_program = matches!(events, [Event::Path(Access::Execute, _)]);
        if self.running.is_empty() && !starts_program {
            return Route::Outside;
        }
        let Some(Lineage { process, root, .. }) = self.lineage(call.task) else {
            let is_stray = !events.is_empty() && call.task.exists();
            return Route::Stray(self.running.values().filter(|_| is_stray).map(|it| it.0.clone()).collect());
        };
        match (root.and_then(|root| self.running.get(&root).cloned()), events) {
            (Some((test, started)), &[Event::Exits(code)]) if root == Some(process) => {
                self.running.remove(&process);
                self.lineages.remove(&process);
                Route::Ends(test, started, code)
            }
            (Some((test, _)), _) => Route::Test(test),
            (None, [Event::Path(Access::Execute, path)]) => {
                let Some((tests, environment)) = self.recognise(call, path) else { return Route::Outside };
                let session = Session::new(self.observer, shared_scratch(), SpareMaps::default());
                let test = TestProcess { tests, session, environment, open: self.roles.open_unnamed() };
                let test = Arc::new(Mutex::new(Some(test)));
                self.running.insert(process, (test.clone(), Instant::now()));
                self.lineages.remove(&call.task);
                Route::Test(test)
            }
            (None, _) => Route::Outside,
        }
    }
}

enum Route<'a> {
    Test(Shared<'a>),
    Ends(Shared<'a>, Instant, i32),
    Outside,
    /// An orphan, which may belong to any of these.
    Stray(Vec<Shared<'a>>),
}
