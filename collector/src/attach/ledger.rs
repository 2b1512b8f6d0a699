//! The results of tests that somebody else's runner started, each taken from its process once that has ended.

use crate::observer::Observer;
use crate::recorder::{Finished, Recorder};
use crate::roles::{OpenTest, Roles};
use crate::session::Session;
use rustc_hash::FxHashMap;
use std::time::Duration;
use testimpact_harness::{Environment, Test};
use testimpact_schemas::TestId;
use testimpact_schemas::impact::{Evidence, Outcome};

/// nextest lacks these, or spells them otherwise. A test that did not ask for one is recorded with Cargo's value.
const SPELT_APART: [&str; 3] = ["CARGO_MANIFEST_PATH", "CARGO_PKG_README", "CARGO_PKG_RUST_VERSION"];

/// A process that runs tests.
pub struct TestProcess<'a> {
    pub tests: Vec<Test>,
    pub session: Session<'a>,
    pub environment: Environment,
    pub open: Option<OpenTest>,
}

pub struct Ended<'a> {
    pub process: TestProcess<'a>,
    /// `None` if it was killed.
    pub code: Option<i32>,
    pub duration: Duration,
}

pub struct Ledger<'a> {
    pub recorder: Recorder<'a>,
    pub finished: Vec<Finished>,
    /// Tests that shared a process with one that failed.
    pub undecided: Vec<TestId>,
}

impl<'a> Ledger<'a> {
    pub fn of(processes: impl IntoIterator<Item = Ended<'a>>, observer: &'a Observer<'a>, roles: &Roles) -> Ledger<'a> {
        let (mut recorder, mut undecided) = (Recorder::new(observer), Vec::new());
        let mut results = FxHashMap::<TestId, (Finished, Evidence)>::default();
        for Ended { process: TestProcess { tests, mut session, mut environment, open }, code, duration } in processes {
            for name in
                SPELT_APART.map(std::ffi::OsStr::new).into_iter().filter(|name| !session.may_have_asked_for(name))
            {
                environment.extend(tests[0].suite.environment.get(name).map(|value| (name.to_owned(), value.clone())));
            }
            let methods = session.take_methods();
            let mut footprint = session.footprint(methods, &environment);
            open.into_iter().for_each(|open| _ = roles.close(open, observer.inputs, &mut footprint));
            let outcome = if tests[0].judge(code, b"").is_ok() { Outcome::Passed } else { Outcome::Failed };
            if outcome == Outcome::Failed && tests.len() > 1 {
                undecided.extend(tests.into_iter().map(|test| test.id));
                continue;
            }
            let seconds = duration.as_secs_f64() / tests.len() as f64;
            for (test, footprint) in tests.iter().zip(std::iter::repeat_n(footprint, tests.len())) {
                // A test that passes when its runner tries again has still failed on this content.
                if results.get(&test.id).is_none_or(|(earlier, _)| earlier.outcome == Outcome::Passed) {
                    let evidence = match outcome {
                        Outcome::Passed => recorder.evidence(&test.id, test.command, footprint, &environment),
                        _ => Evidence::Failure { spares: Vec::new() },
                    };
                    results.insert(
                        test.id.clone(),
                        (Finished::new(test.id.clone(), test.kind(), outcome, seconds), evidence),
                    );
                }
            }
        }
        let finished = results.into_values().map(|(test, evidence)| {
            let incomplete = if let Evidence::Incomplete(why) = &evidence { Some(why.clone()) } else { None };
            recorder.add(&test, evidence);
            Finished { incomplete, ..test }
        });
        Ledger { finished: finished.collect(), recorder, undecided }
    }
}
