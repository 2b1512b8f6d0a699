//! Recording under somebody else's runner: recognises each test process as it starts, and follows its children.

use crate::discover::{Ignored, Tests, discover};
use crate::foreground::Attendant;
use crate::observer::Observer;
use crate::paths::Scratch;
use crate::recorder::{Finished, Recorder};
use crate::roles::{OpenTest, Roles};
use crate::searches::Searches;
use crate::session::{Footprint, Session, SpareMaps};
use crate::stamp::FileStamp;
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use testimpact_harness::{Environment, Invocation, Listed, Split, Suite, Test};
use testimpact_schemas::impact::{Evidence, Outcome};
use testimpact_schemas::{Root, TestId, TestKind};
use testimpact_trace::{Access, Event, Listener, Notification, Task};

/// The kernel gives an id out again only after all the others, which takes far longer than this.
const ID_LIFE: Duration = Duration::from_millis(250);

/// nextest lacks these, or spells them otherwise. A test that did not ask for one is recorded with Cargo's value.
const SPELT_APART: [&str; 3] = ["CARGO_MANIFEST_PATH", "CARGO_PKG_README", "CARGO_PKG_RUST_VERSION"];

/// The tests of one suite, with its cases by name.
struct Candidates {
    tests: Vec<Test>,
    cases: Vec<Listed>,
}

/// A process that runs tests.
struct Running<'a> {
    tests: Vec<Test>,
    session: Session<'a>,
    environment: Environment,
    started: Instant,
    open: Option<OpenTest>,
}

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
    running: FxHashMap<Task, Running<'a>>,
    lineages: FxHashMap<Task, Lineage>,
    /// Everything outside the tests, if somebody wants it.
    outside: Option<Session<'a>>,
    /// Those of the runner itself, which only have to be quick.
    searches: Searches,
    results: FxHashMap<TestId, (Finished, Evidence)>,
    pub recorder: Recorder<'a>,
    /// Tests that shared a process with one that failed.
    pub undecided: Vec<TestId>,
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
        let (suites, running, lineages, results, undecided, adopted, adopted_tests) = Default::default();
        let (outside, recorder) = (
            watches_outside.then(|| Session::new(observer, shared_scratch(), SpareMaps::default())),
            Recorder::new(observer),
        );
        let mut attachment = Attachment {
            observer,
            roles,
            suites,
            adopts_tests,
            running,
            lineages,
            outside,
            searches: Searches::default(),
            results,
            recorder,
            undecided,
            adopted,
            adopted_tests,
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
            let is_same = suite.properties.is_judged_by_code()
                && !suite.properties.has_fixtures()
                && suite.folder.canonicalize().is_ok_and(|it| it == folder);
            let rest: &[OsString] =
                arguments.strip_prefix(&suite.arguments[..]).filter(|_| is_same && suite.kind != TestKind::Doctest)?;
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

    fn conclude(&mut self, root: Task, code: Option<i32>) {
        let Some(Running { tests, mut session, mut environment, started, open }) = self.running.remove(&root) else {
            return;
        };
        for name in SPELT_APART.map(std::ffi::OsStr::new).into_iter().filter(|name| !session.may_have_asked_for(name)) {
            environment.extend(tests[0].suite.environment.get(name).map(|value| (name.to_owned(), value.clone())));
        }
        let methods = session.take_methods();
        let mut footprint = session.footprint(methods, &environment);
        open.into_iter().for_each(|open| _ = self.roles.close(open, self.observer.inputs, &mut footprint));
        let passed = tests[0].judge(code, b"").is_ok();
        if !passed && tests.len() > 1 {
            return self.undecided.extend(tests.into_iter().map(|test| test.id));
        }
        let seconds = started.elapsed().as_secs_f64() / tests.len() as f64;
        for test in tests {
            let finished = Finished::new(
                test.id.clone(),
                test.kind(),
                if passed { Outcome::Passed } else { Outcome::Failed },
                seconds,
            );
            // A test that passes when its runner tries again has still failed on this content.
            if self.results.get(&test.id).is_none_or(|(earlier, _)| earlier.outcome == Outcome::Passed) {
                let evidence = if passed {
                    self.recorder.evidence(&test.id, test.command, footprint.clone(), &environment)
                } else {
                    Evidence::Failure { spares: Vec::new() }
                };
                self.results.insert(test.id, (finished, evidence));
            }
        }
    }

    /// Ends the observation. Returns the tests that were recorded, and the footprint of everything outside them.
    pub fn finish(&mut self, environment: &Environment) -> (Vec<Finished>, Option<Footprint>) {
        // A process that never asked to exit was killed.
        self.running.keys().copied().collect::<Vec<_>>().into_iter().for_each(|root| self.conclude(root, None));
        let mut finished = Vec::new();
        for (test, evidence) in std::mem::take(&mut self.results).into_values() {
            let incomplete = if let Evidence::Incomplete(why) = &evidence { Some(why.clone()) } else { None };
            self.recorder.add(&test, evidence);
            finished.push(Finished { incomplete, ..test });
        }
        let outside = self.outside.take().map(|mut session| {
            let methods = session.take_methods();
            session.footprint(methods, environment)
        });
        (finished, outside)
    }
}

impl Attendant for Attachment<'_> {
    fn call(&mut self, listener: &Listener, call: &Notification) {
        let events = call.events();
        let lineage = if self.running.is_empty() && !matches!(events[..], [Event::Path(Access::Execute, _)]) {
            None
        } else {
            self.lineage(call.task)
        };
        let mut root = lineage.and_then(|it| it.root).filter(|root| self.running.contains_key(root));
        match (lineage, &events[..]) {
            (Some(Lineage { process, .. }), [Event::Path(Access::Execute, path)]) if root.is_none() => {
                if let Some((tests, environment)) = self.recognise(call, path) {
                    let (session, open) = (
                        Session::new(self.observer, shared_scratch(), SpareMaps::default()),
                        self.roles.open_unnamed(),
                    );
                    self.running
                        .insert(process, Running { tests, session, environment, started: Instant::now(), open });
                    self.lineages.remove(&call.task);
                    root = Some(process);
                }
            }
            (Some(Lineage { process, .. }), [Event::Exits(code)]) if root == Some(process) => {
                self.running.entry(process).and_modify(|it| it.session.handle(listener, call, events.clone()));
                self.lineages.remove(&process);
                return self.conclude(process, Some(*code));
            }
            (None, [_, ..]) if call.task.exists() && !self.running.is_empty() => {
                self.running
                    .values_mut()
                    .for_each(|it| it.session.cannot_observe("a daemon, or ran beside one, under another runner"));
            }
            _ => {}
        }
        match root.and_then(|root| self.running.get_mut(&root)).map(|it| &mut it.session).or(self.outside.as_mut()) {
            Some(session) => {
                session.handle(listener, call, events);
                session.new_claims.clear();
            }
            None => {
                if !self.searches.follow(listener, call, &events).is_empty() || events == [Event::Signals] {
                    self.searches.forget_lost();
                }
                listener.resume(call)
            }
        }
    }
}
