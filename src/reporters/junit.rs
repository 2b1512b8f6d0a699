//! JUnit XML, for CI systems.

use anyhow::{Result, anyhow};
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};
use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;
use testimpact_collector::Finished;
use testimpact_schemas::TestId;
use testimpact_schemas::impact::Outcome;

/// Replaces the characters that XML 1.0 cannot hold, even escaped.
pub fn xml_text(text: &str) -> String {
    let text = anstream::adapter::strip_str(text).to_string();
    text.replace(|c: char| (c < ' ' && !"\t\n\r".contains(c)) || c == '\u{fffe}' || c == '\u{ffff}', "\u{fffd}")
}

/// `skipped` holds the tests that did not run, each with the reason.
pub fn write(path: &Path, finished: &[Finished], skipped: &[(&TestId, String)]) -> Result<()> {
    let mut suites = BTreeMap::<&str, Vec<TestCase>>::new();
    let case =
        |id: &TestId, status| TestCase::new(xml_text(&id.name), status).set_classname(xml_text(&id.suite)).clone();
    for test in finished {
        let mut status = if test.outcome == Outcome::Passed {
            TestCaseStatus::success()
        } else {
            TestCaseStatus::non_success(NonSuccessKind::Failure)
        };
        status
            .set_message(xml_text(test.cause.as_deref().unwrap_or_default()))
            .set_description(xml_text(&String::from_utf8_lossy(&test.output)));
        suites
            .entry(&test.id.suite)
            .or_default()
            .push(case(&test.id, status).set_time(Duration::from_secs_f64(test.seconds)).clone());
    }
    for (id, reason) in skipped {
        suites
            .entry(&id.suite)
            .or_default()
            .push(case(id, TestCaseStatus::skipped().set_message(xml_text(reason)).clone()));
    }
    let mut report = Report::new("testimpact");
    for (name, cases) in suites {
        let mut suite = TestSuite::new(xml_text(name));
        suite.add_test_cases(cases);
        suite.extra.insert("skipped".into(), suite.disabled.to_string().into());
        report.add_test_suite(suite);
    }
    let xml = report.to_string()?;
    path.parent()
        .map_or(Ok(()), std::fs::create_dir_all)
        .and_then(|()| std::fs::write(path, xml))
        .map_err(|error| anyhow!("cannot write {}: {error}", path.display()))
}
