//! Splits a build's suites into tests.

use crate::CollectorError;
use crate::fixtures;
use crate::inputs::Inputs;
use rayon::prelude::*;
use std::io::Read;
use std::process::{Command, Stdio};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use testimpact_harness::{Framework, Listed, Suite, Test};
use testimpact_schemas::{Digest, Hasher, TestId};

const LISTING_BYTES: u64 = 256 << 20;
const LISTING_TIME: Duration = Duration::from_secs(300);

/// Which of the tests marked as ignored count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ignored {
    #[default]
    Left,
    Included,
    Only,
}

#[derive(Default)]
pub struct Tests {
    pub tests: Vec<Test>,
    /// Those that `Ignored` leaves out.
    pub left_out: Vec<Test>,
}

pub fn discover(suites: Vec<Suite>, inputs: &Inputs, ignored: Ignored) -> Result<Tests, CollectorError> {
    let suites: Vec<_> = suites.into_iter().map(Arc::new).collect();
    let listings: Result<Vec<_>, _> = suites.par_iter().map(|suite| list(suite, inputs)).collect();
    let mut found = Tests::default();
    for (suite, listing) in suites.iter().zip(listings?) {
        let command = suite.digest(inputs.roots());
        let program_framework = suite.module.as_ref().and_then(|key| inputs.modules.get(key)?.framework);
        let test = |name: String, framework| {
            let id = TestId::new(&suite.name, name);
            let declared = inputs.settings.inputs.iter().filter(|extra| extra.tests.matches_test(&id));
            let declared = declared.map(|extra| Digest::of(format!("{:?}", (&extra.paths.patterns, &extra.variables))));
            let command =
                declared.fold(command, |command, extra| Hasher::default().digest(command).digest(extra).finish());
            Test { id, suite: suite.clone(), framework, program_framework, command }
        };
        let Some((framework, cases)) = listing else {
            found.tests.push(test(suite.whole_name.clone(), None));
            continue;
        };
        for case in cases {
            let counts = ignored == Ignored::Included || case.ignored == (ignored == Ignored::Only);
            if counts { &mut found.tests } else { &mut found.left_out }.push(test(case.name, Some(framework)));
        }
    }
    add_fixture_commands(&mut found.tests);
    Ok(found)
}

/// A test's record covers what its fixtures did, so it has to cover how they are started too.
fn add_fixture_commands(tests: &mut [Test]) {
    let set_ups = fixtures::by_name(tests.iter(), |properties| &properties.sets_up);
    let with_fixtures = |test: &Test| {
        let mut pending: Vec<_> = test.suite.properties.requires.iter().collect();
        let mut found = std::collections::BTreeSet::new();
        while let Some(name) = pending.pop() {
            let new = set_ups.get(name.as_str()).into_iter().flatten().filter(|&&index| found.insert(index));
            pending.extend(new.flat_map(|&index| &tests[index].suite.properties.requires));
        }
        found.into_iter().fold(test.command, |command, index| {
            Hasher::default().digest(command).digest(tests[index].command).finish()
        })
    };
    let commands: Vec<_> = tests.iter().map(with_fixtures).collect();
    tests.iter_mut().zip(commands).for_each(|(test, command)| test.command = command);
}

/// `None` if the suite runs as one test.
fn list(suite: &Suite, inputs: &Inputs) -> Result<Option<(Framework, Vec<Listed>)>, CollectorError> {
    let Some(module) = suite.module.as_ref().and_then(|key| inputs.modules.get(key)) else { return Ok(None) };
    let Some(framework) =
        module.framework.filter(|it| it.suits(suite.split) && !inputs.settings.one_process.matches(&suite.name))
    else {
        return Ok(None);
    };
    let ask = || {
        framework.list(|arguments| {
            printed(suite.launch(&arguments.iter().map(ToString::to_string).collect::<Vec<_>>()), framework)
        })
    };
    let cases = match if framework.has_fixed_cases() && suite.arguments.is_empty() { module.cases(ask) } else { ask() }
    {
        Ok(cases) => cases,
        // Running it shows what is wrong, as a failed test, and the other suites still run.
        Err(Unlisted::Failed) => return Ok(None),
        Err(Unlisted::Excessive(cause)) => return Err(CollectorError::Listing { suite: suite.name.clone(), cause }),
    };
    // The C++ frameworks match names without regard to case or to blanks at their end, or allow two cases of one name.
    let distinct: std::collections::HashSet<_> = cases
        .iter()
        .map(|it| if framework == Framework::Catch2 { it.name.trim_end().to_lowercase() } else { it.name.clone() })
        .collect();
    let separable = distinct.len() == cases.len() && cases.iter().all(|case| framework.can_single_out(&case.name));
    Ok((separable && (framework.is_rust() || !cases.is_empty())).then_some((framework, cases)))
}

enum Unlisted {
    Failed,
    Excessive(String),
}

fn printed(mut command: Command, framework: Framework) -> Result<String, Unlisted> {
    let mut child = command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .map_err(|_| Unlisted::Failed)?;
    let (sender, receiver) = mpsc::channel();
    let stdout = child.stdout.take().ok_or(Unlisted::Failed)?;
    std::thread::spawn(move || {
        let mut bytes = Vec::new();
        _ = sender.send(stdout.take(LISTING_BYTES + 1).read_to_end(&mut bytes).map(|_| bytes));
    });
    let bytes = receiver
        .recv_timeout(LISTING_TIME)
        .ok()
        .and_then(Result::ok)
        .filter(|bytes| bytes.len() as u64 <= LISTING_BYTES);
    if bytes.is_none() {
        _ = child.kill();
    }
    // Catch2 exits with the number of cases that it listed.
    let succeeded = child
        .wait()
        .is_ok_and(|status| status.success() || (framework == Framework::Catch2 && status.code().is_some()));
    let bytes = bytes.ok_or_else(|| {
        Unlisted::Excessive(format!("it printed over {LISTING_BYTES} bytes, or took over {} s", LISTING_TIME.as_secs()))
    })?;
    String::from_utf8(bytes).ok().filter(|_| succeeded).ok_or(Unlisted::Failed)
}
