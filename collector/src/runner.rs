//! Runs tests in parallel, each observed in a process and a temporary folder of its own.

use crate::CollectorError;
use crate::cancel::Cancel;
use crate::fixtures;
use crate::observer::Observer;
use crate::paths::Scratch;
use crate::recorder::{Finished, Recorder};
use crate::roles::Roles;
use crate::schedule::{Needs, Next, Resource, Schedule};
use crate::session::{Footprint, Session, SpareMaps};
use crate::worker::{Attempt, End, Limits, Notice, Worker};
use rustc_hash::{FxHashMap, FxHashSet};
use std::ffi::OsStr;
use std::io;
use std::num::NonZeroUsize;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use testimpact_harness::{Framework, Test};
use testimpact_schemas::file::{self, Durability};
use testimpact_schemas::impact::{Evidence, Incomplete, Outcome};
use testimpact_schemas::input::Claim;
use testimpact_schemas::{Digest, Stamp, TestKind};
use testimpact_trace::keeper::Keeper;

const OUTPUT_BYTES: usize = 1 << 20;
/// When patterns in the output decide the verdict.
const JUDGED_OUTPUT_BYTES: usize = 1 << 28;
pub(crate) const MOST_CLAIMS: usize = 64;
const THREADS: &str = "RUST_TEST_THREADS";
static PROCESSORS: LazyLock<Option<NonZeroUsize>> = LazyLock::new(|| std::thread::available_parallelism().ok());

pub struct Job<'a> {
    pub test: &'a Test,
    pub seconds: Option<f32>,
    pub claims: Vec<Claim>,
    pub reads: Vec<Claim>,
    /// The runs whose records of it would survive its failing.
    pub spares: Vec<Stamp>,
}

pub struct RunOptions {
    pub jobs: usize,
    pub fail_fast: bool,
    pub timeout: Option<Duration>,
    pub slow_after: Duration,
    /// Where the files that tests leave in `$TESTIMPACT_OUTPUT_DIR` are kept.
    pub outputs: PathBuf,
    pub roles: Roles,
}

pub enum Progress<'a> {
    Started(&'a Test),
    Slow(&'a Test, Duration),
    Finished(&'a Finished),
    Warning(String),
}

struct Run<'a> {
    jobs: &'a [Job<'a>],
    observer: &'a Observer<'a>,
    options: &'a RunOptions,
    cancel: &'a Cancel,
    progress: &'a (dyn Fn(Progress) + Sync),
    folder: PathBuf,
    /// For each job, those that set up its fixtures or, for a clean-up, also those that used them.
    fixtures: Vec<Vec<usize>>,
    state: Mutex<State<'a>>,
    changed: Condvar,
}

struct State<'a> {
    schedule: Schedule,
    recorder: Recorder<'a>,
    /// The running jobs that have claimed each thing.
    claimants: FxHashMap<Claim, Vec<usize>>,
    /// Jobs that claimed something while another held it.
    contended: FxHashSet<usize>,
    /// What tests that take part in fixtures did, and whether they passed.
    fixture_results: FxHashMap<usize, (Footprint, bool)>,
    refused: bool,
    error: Option<io::Error>,
}

/// Runs `jobs`, most urgent first. The recorder holds those that finished, even if the run was cancelled or broke.
pub fn run<'a>(
    jobs: &'a [Job<'a>],
    observer: &'a Observer<'a>,
    options: &'a RunOptions,
    cancel: &'a Cancel,
    progress: &'a (dyn Fn(Progress) + Sync),
) -> (Recorder<'a>, Result<(), CollectorError>) {
    let ready = || {
        // Short, because a socket's path has to fit in 108 bytes.
        let temporary = std::env::temp_dir().canonicalize().unwrap_or("/tmp".into());
        let mut name = tempfile::Builder::new();
        let made = name.prefix("ti").rand_bytes(5).disable_cleanup(true).make_in(&temporary, Keeper::with_scratch);
        let made =
            made.map_err(|source| CollectorError::Path { action: "make a folder in", path: temporary, source })?;
        let (keeper, folder) = made.into_parts();
        Ok((keeper, folder.to_path_buf()))
    };
    let (keeper, folder) = match ready() {
        Ok(ready) => ready,
        Err(error) => return (Recorder::new(observer), Err(error)),
    };
    observer.inputs.add_scratch(&folder);
    let workers = options.jobs.min(jobs.len());
    let (needs, fixtures) = needs(jobs, observer);
    let (claimants, contended, fixture_results) = Default::default();
    let schedule = Schedule::new(needs, workers);
    let state = State {
        schedule,
        recorder: Recorder::new(observer),
        claimants,
        contended,
        fixture_results,
        refused: false,
        error: None,
    };
    let run = Run {
        jobs,
        observer,
        options,
        cancel,
        progress,
        folder,
        fixtures,
        state: Mutex::new(state),
        changed: Condvar::new(),
    };
    std::thread::scope(|scope| (0..workers).for_each(|_| _ = scope.spawn(|| run.work(&keeper))));
    let state = run.state.into_inner().unwrap_or_else(PoisonError::into_inner);
    (state.recorder, state.error.map_or(Ok(()), |error| Err(CollectorError::system("run a test")(error))))
}

fn needs(jobs: &[Job], observer: &Observer) -> (Vec<Needs>, Vec<Vec<usize>>) {
    let tests = || jobs.iter().map(|job| job.test);
    let (set_ups, users) =
        (fixtures::by_name(tests(), |it| &it.sets_up), fixtures::by_name(tests(), |it| &it.requires));
    let mut by_name = FxHashMap::<&str, Vec<usize>>::default();
    let mut writers = FxHashMap::<&Claim, Vec<usize>>::default();
    let has_order = tests().any(|test| !test.suite.properties.after.is_empty());
    for (index, job) in jobs.iter().enumerate() {
        has_order.then(|| by_name.entry(&job.test.suite.whole_name).or_default().push(index));
        job.claims.iter().for_each(|claim| writers.entry(claim).or_default().push(index));
    }
    let named = |table: &FxHashMap<&str, Vec<usize>>, names: &[String]| {
        names.iter().filter_map(|it| table.get(it.as_str())).flatten().copied().collect::<Vec<_>>()
    };
    let each = jobs.iter().enumerate().map(|(index, job)| {
        let properties = &job.test.suite.properties;
        let mut fixtures = [
            named(&set_ups, &properties.requires),
            named(&set_ups, &properties.cleans_up),
            named(&users, &properties.cleans_up),
        ]
        .concat();
        fixtures.retain(|&other| other != index);
        let reads = || job.reads.iter().filter(|claim| !job.claims.contains(claim));
        let writers = reads().filter_map(|claim| writers.get(claim)).flatten().copied();
        let groups = observer
            .inputs
            .settings
            .serial
            .iter()
            .enumerate()
            .filter(|(_, group)| group.tests.matches_test(&job.test.id));
        let exclusive =
            job.claims.iter().cloned().map(Resource::Claim).chain(properties.locks.iter().cloned().map(Resource::Lock));
        let guess = if job.test.kind() == TestKind::Test { 0.01 } else { 1.0 };
        let needs = Needs {
            exclusive: exclusive.chain(groups.map(|(group, _)| Resource::SerialGroup(group))).collect(),
            shared: reads().cloned().map(Resource::Claim).collect(),
            alone: properties.run_serial,
            after: fixtures
                .iter()
                .copied()
                .chain(named(&by_name, &properties.after))
                .chain(writers)
                .filter(|&other| other != index)
                .collect(),
            microseconds: (job.seconds.unwrap_or(guess).min(1e6) * 1e6) as u64,
        };
        (needs, fixtures)
    });
    each.unzip()
}

/// One go at a job.
struct Tried {
    attempt: Attempt,
    footprint: Footprint,
    claims: Vec<Claim>,
    outputs: Vec<(String, Digest)>,
}

impl<'a> Run<'a> {
    fn state(&self) -> MutexGuard<'_, State<'a>> {
        crate::locked(&self.state)
    }

    fn work(&self, keeper: &Keeper) {
        let (mut worker, mut spare) = (Worker::new(keeper, self.cancel), SpareMaps::default());
        while let Some(job) = self.next() {
            if let Err(error) = crate::surviving(|| self.run_job(job, &mut worker, &mut spare)) {
                self.cancel.set();
                let mut state = self.state();
                state.error.get_or_insert(error);
                state.schedule.finish(job);
            }
            self.changed.notify_all();
        }
    }

    fn next(&self) -> Option<usize> {
        let mut state = self.state();
        while !self.cancel.is_set() {
            match state.schedule.next() {
                Next::Start(job) => return Some(job),
                Next::Wait => state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner),
                Next::Finished => break,
            }
        }
        None
    }

    fn limits(&self, test: &Test) -> Limits {
        let properties = &test.suite.properties;
        let output_bytes = if properties.reads_output() { JUDGED_OUTPUT_BYTES } else { OUTPUT_BYTES };
        Limits {
            timeout: properties.timeout.or(self.options.timeout).or(properties.default_timeout),
            after_match: properties.after_match.clone(),
            slow_after: self.options.slow_after,
            output_bytes,
        }
    }

    fn run_job(&self, index: usize, worker: &mut Worker, spare: &mut SpareMaps) -> io::Result<()> {
        let test = self.jobs[index].test;
        let mut finished = Finished::new(test.id.clone(), test.kind(), Outcome::Failed, 0.0);
        if let Some(cause) = self.obstacle(index) {
            self.conclude(index, Finished { cause: Some(cause), ..finished }, Footprint::default());
            return Ok(());
        }
        // Otherwise this would count towards the first test's time, and its limit.
        test.suite.module.iter().for_each(|module| self.observer.prepare_for(module));
        (self.progress)(Progress::Started(test));
        let Tried { mut attempt, mut footprint, claims, outputs } = self.observed(index, worker, spare)?;
        (finished.claims, finished.outputs) = (claims, outputs);
        let mut verdict = judge(test, &attempt);
        if verdict.is_err() && matches!(attempt.end, End::Exited(_)) {
            let mut state = self.state();
            if (state.contended.contains(&index) || footprint.disturbed.is_some())
                && !state.schedule.is_alone(index)
                && self.options.jobs > 1
            {
                state.schedule.retry_alone(index);
                drop(state);
                (self.progress)(Progress::Warning(format!(
                    "{} failed while another test used the same path or port, so it runs again alone",
                    test.id
                )));
                return Ok(());
            }
            drop(state);
            let crashed = matches!(attempt.end, End::Exited(status) if status.signal().is_some());
            let was_interrupted = ["Interrupted", "EINTR"]
                .iter()
                .any(|sign| memchr::memmem::find(&attempt.output, sign.as_bytes()).is_some());
            // A test that regenerates a stale file and fails would pass the second time, whoever watched.
            let is_repeatable =
                !footprint.changed_own_input || matches!(footprint.incomplete, Some(Incomplete::Unobservable(_)));
            if is_repeatable && (footprint.sensitive || crashed || was_interrupted) {
                attempt = self.unobserved(index, worker)?;
                verdict = judge(test, &attempt);
                if verdict.is_ok() {
                    (self.progress)(Progress::Warning(format!(
                        "{} failed under observation, then passed without it and without a private TMPDIR. It counts as passed; it may be flaky",
                        test.id
                    )));
                    footprint.incomplete = footprint
                        .incomplete
                        .filter(|it| matches!(it, Incomplete::Unobservable(_)))
                        .or(Some(Incomplete::PassesOnlyUnobserved));
                }
            }
        }
        finished.seconds = attempt.duration.as_secs_f64();
        match (attempt.end, verdict) {
            (End::Cancelled, _) => {
                self.state().schedule.finish(index);
                return Ok(());
            }
            (_, Ok(())) => (finished.outcome, finished.incomplete) = (Outcome::Passed, footprint.incomplete.clone()),
            (end, Err(cause)) => {
                finished.outcome = if matches!(end, End::TimedOut) { Outcome::TimedOut } else { Outcome::Failed };
                (finished.cause, finished.output) = (Some(cause), attempt.output);
            }
        }
        self.conclude(index, finished, footprint);
        Ok(())
    }

    /// Why CTest would not run the job.
    fn obstacle(&self, index: usize) -> Option<String> {
        let properties = &self.jobs[index].test.suite.properties;
        let is_set_up = |&&other: &&usize| {
            self.jobs[other].test.suite.properties.sets_up.iter().any(|name| properties.requires.contains(name))
        };
        let has_failed = |&&other: &&usize| self.state().fixture_results.get(&other).is_some_and(|(_, passed)| !passed);
        let failed = self.fixtures[index].iter().filter(is_set_up).find(has_failed);
        let missing = properties.required_files.iter().find(|file| !file.exists());
        let failed = failed.map(|&other| format!("not run, as its fixture {} failed", self.jobs[other].test.id));
        failed.or(missing.map(|file| format!("not run, as its required file {} is missing", file.display())))
    }

    /// Runs the job with a folder for its outputs and, if `private`, a temporary folder of its own and libtest's
    /// count of threads.
    fn attempt(
        &self,
        index: usize,
        worker: &mut Worker,
        session: Option<&mut Session>,
        private: bool,
        claims: &mut Vec<Claim>,
    ) -> io::Result<(Attempt, Vec<(String, Digest)>)> {
        let test = self.jobs[index].test;
        let (temporary, outputs) = (worker.folders.lend(&self.folder)?, worker.folders.lend(&self.folder)?);
        let mut command = test.launch();
        command.env("TESTIMPACT_OUTPUT_DIR", &outputs.path);
        // A fixture and its tests meet in the usual folder, and a test's own choice of folder stands.
        let properties = &test.suite.properties;
        let has_own = test.suite.environment.get(OsStr::new("TMPDIR")) != std::env::var_os("TMPDIR").as_ref();
        if private && !has_own && !properties.has_fixtures() && properties.after.is_empty() {
            command.env("TMPDIR", &temporary.path);
        }
        // Otherwise libtest reads eight files to find the same number.
        if private
            && test.framework == Some(Framework::Libtest)
            && !test.suite.environment.contains_key(OsStr::new(THREADS))
        {
            command.envs(PROCESSORS.map(|count| (THREADS, count.to_string())));
        }
        let attempt = worker.run(&command, session, &self.limits(test), &mut |notice| match notice {
            Notice::Slow(elapsed) => (self.progress)(Progress::Slow(test, elapsed)),
            Notice::Claimed(claim) => {
                let mut state = self.state();
                let holders = state.claimants.entry(claim.clone()).or_default();
                if !holders.contains(&index) {
                    holders.push(index);
                    claims.push(claim);
                    let rivals = if holders.len() > 1 { holders.clone() } else { Vec::new() };
                    state.contended.extend(rivals);
                }
            }
        })?;
        if attempt.left_daemon {
            return Ok((attempt, self.keep_outputs(&outputs.path)?));
        }
        // Whatever cannot go now goes with the run's whole folder.
        _ = worker.folders.take_back(temporary).map(std::fs::remove_dir_all);
        let kept = worker.folders.take_back(outputs).map(|used| self.keep_outputs(&used)).transpose()?;
        Ok((attempt, kept.unwrap_or_default()))
    }

    fn keep_outputs(&self, folder: &Path) -> io::Result<Vec<(String, Digest)>> {
        let mut kept = Vec::new();
        for path in self.observer.inputs.walk(folder, false).into_iter().filter(|path| path.is_file()) {
            let bytes = std::fs::read(&path)?;
            let digest = Digest::of(&bytes);
            file::write_bytes(&self.options.outputs.join(digest.to_string()), &bytes, Durability::Durable)?;
            kept.push((path.strip_prefix(folder).unwrap_or(&path).display().to_string(), digest));
        }
        _ = std::fs::remove_dir_all(folder);
        kept.sort();
        Ok(kept)
    }

    fn unobserved(&self, index: usize, worker: &mut Worker) -> io::Result<Attempt> {
        Ok(self.attempt(index, worker, None, false, &mut Vec::new())?.0)
    }

    fn observed(&self, index: usize, worker: &mut Worker, spare: &mut SpareMaps) -> io::Result<Tried> {
        let (test, inputs, mut claims) = (self.jobs[index].test, self.observer.inputs, Vec::new());
        if let Err(why) = worker.prepare() {
            if !std::mem::replace(&mut self.state().refused, true) {
                (self.progress)(Progress::Warning(format!("{why}. The tests run, but are not recorded.")));
            }
            let (attempt, outputs) = self.attempt(index, worker, None, true, &mut claims)?;
            return Ok(Tried {
                attempt,
                footprint: Footprint { incomplete: Some(Incomplete::Refused(why)), ..Footprint::default() },
                claims,
                outputs,
            });
        }
        let mut inherited = Footprint::default();
        let mut scratch = Scratch { private: vec![self.folder.to_owned()], shared: None };
        for other in &self.fixtures[index] {
            if let Some((footprint, _)) = self.state().fixture_results.get(other) {
                scratch.private.extend(footprint.written.iter().cloned());
                inherited.absorb(footprint);
            }
        }
        let written_by_fixtures = scratch.private[1..].to_vec();
        let mut session = Session::new(self.observer, scratch, std::mem::take(spare));
        session.is_doctest = test.kind() == TestKind::Doctest;
        let open = self.options.roles.open_unnamed();
        let (attempt, outputs) = self.attempt(index, worker, Some(&mut session), true, &mut claims)?;
        for file in &test.suite.properties.required_files {
            session.expect_file(file);
        }
        match test.suite.module.as_ref().map(|key| inputs.modules.get(key)) {
            Some(Some(module)) => session.expect_module(&module),
            Some(None) => session.cannot_observe("a program that changed while it was analysed"),
            None => {}
        }
        let methods = session.take_methods();
        let mut footprint = session.footprint(methods, &test.suite.environment);
        open.into_iter().for_each(|open| _ = self.options.roles.close(open, inputs, &mut footprint));
        if !attempt.left_daemon {
            *spare = session.into_spare();
        }
        // A clean-up runs whenever its fixture does, and need not run for what changed in that fixture's tests.
        if !test.suite.properties.requires.is_empty() {
            footprint.absorb(&inherited);
            footprint.written.extend(written_by_fixtures);
        }

        let mut state = self.state();
        for claim in &claims {
            if state.claimants.get_mut(claim).is_some_and(|holders| {
                holders.retain(|&holder| holder != index);
                holders.is_empty()
            }) {
                state.claimants.remove(claim);
            }
        }
        drop(state);
        // Most of a great many are names made up for this run. Those that it left behind matter most.
        if claims.len() > MOST_CLAIMS {
            claims.sort_by_cached_key(
                |claim| matches!(claim, Claim::Write(place) if !inputs.roots().resolve(place).exists()),
            );
            claims.truncate(MOST_CLAIMS);
        }
        claims.extend(footprint.disturbed.iter().map(|path| Claim::Write(inputs.roots().place(path))));
        Ok(Tried { attempt, footprint, claims, outputs })
    }

    fn conclude(&self, index: usize, finished: Finished, footprint: Footprint) {
        let Job { test, spares, .. } = &self.jobs[index];
        let passed = finished.outcome == Outcome::Passed;
        let mut state = self.state();
        if test.suite.properties.has_fixtures() {
            state.fixture_results.insert(index, (footprint.clone(), passed));
        }
        let evidence = match passed {
            true => state.recorder.evidence(&test.id, test.command, footprint, &test.suite.environment),
            false => Evidence::Failure { spares: spares.clone() },
        };
        state.recorder.add(&finished, evidence);
        state.schedule.finish(index);
        if !passed && self.options.fail_fast {
            self.cancel.set();
        }
        drop(state);
        (self.progress)(Progress::Finished(&finished));
    }
}

/// An error says how the test failed.
fn judge(test: &Test, attempt: &Attempt) -> Result<(), String> {
    match &attempt.end {
        End::Exited(status) => {
            test.judge(status.code(), &attempt.output).map_err(|cause| cause.unwrap_or_else(|| status.to_string()))
        }
        End::NotStarted(_) if !test.suite.folder.is_dir() => {
            Err(format!("its working folder {} is missing", test.suite.folder.display()))
        }
        End::NotStarted(error) => Err(format!("cannot start {}: {error}", test.launch().get_program().display())),
        End::TimedOut => Err("it reached its time limit".into()),
        End::Cancelled => Err("it was cancelled".into()),
    }
}
