//! CTest's description of a build's tests. See "Show as JSON Object Model" in ctest(1).

use crate::HarnessError;
use crate::project::{ModuleFile, Project, own_environment};
use crate::properties::{LimitAfterMatch, Properties, cmake_regex};
use crate::suite::{Environment, Split, Suite};
use serde::Deserialize;
use serde_json::Value;
use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;
use testimpact_schemas::TestKind;

fn strings(list: &Value) -> Vec<String> {
    list.as_array().into_iter().flatten().filter_map(|it| Some(it.as_str()?.to_owned())).collect()
}

/// Zero stands for no limit.
fn time_limit(seconds: f64) -> Option<Duration> {
    Duration::try_from_secs_f64(seconds).ok().filter(|limit| !limit.is_zero())
}

/// `DART_TESTING_TIMEOUT`, as `include(CTest)` hands it to CTest.
fn project_timeout(build: &Path) -> Option<Duration> {
    let text = std::fs::read_to_string(build.join("DartConfiguration.tcl")).ok()?;
    time_limit(text.lines().find_map(|line| line.strip_prefix("TimeOut:"))?.trim().parse().ok()?)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Listing {
    tests: Vec<Entry>,
    #[serde(default)]
    backtrace_graph: Value,
}

impl Listing {
    pub fn ask(folder: &Path, variant: Option<&str>) -> Result<Listing, HarnessError> {
        let mut command = Command::new("ctest");
        command.arg("--show-only=json-v1").args(variant.iter().flat_map(|it| ["-C", it])).current_dir(folder);
        let output = command.output().map_err(HarnessError::missing(&command))?;
        serde_json::from_slice(&output.stdout).map_err(|error| {
            HarnessError::Unreadable(format!(
                "CTest could not list the tests ({error}):\n{}",
                String::from_utf8_lossy(&output.stderr)
            ))
        })
    }

    /// Each test's program, if CTest has found that.
    pub fn programs(&self) -> impl Iterator<Item = Option<&str>> {
        self.tests.iter().map(|test| test.command.first().map(String::as_str))
    }

    pub fn suites(&self, project: &Project, folder: &Path, modules: &[ModuleFile]) -> Result<Vec<Suite>, HarnessError> {
        let keys: HashMap<_, _> = modules.iter().map(|module| (&module.path, &module.key)).collect();
        let (mut environment, mut uses) = (own_environment(), HashMap::<String, u32>::new());
        Arc::make_mut(&mut environment).insert("CTEST_INTERACTIVE_DEBUG_MODE".into(), "1".into());
        let default_timeout = project_timeout(folder);
        let mut suites = Vec::new();
        for test in &self.tests {
            let Some(mut suite) = test.suite(folder, &environment)? else { continue };
            suite.properties.default_timeout = default_timeout.filter(|_| test.value("TIMEOUT").is_null());
            suite.module = suite.program.canonicalize().ok().and_then(|real| keys.get(&real).map(|&key| key.clone()));
            suite.source_folder = self.source_folder(test).map_or(project.root.clone(), |it| project.root.join(it));
            if suite.module.is_some() {
                suite.name = suite.program.file_name().unwrap_or_default().display().to_string();
                suite.kind = TestKind::Test;
            }
            // Two folders may each have a test of one name, and two tests may run one program.
            let mut count = |what: String| *uses.entry(what).and_modify(|count| *count += 1).or_insert(1);
            if let copy @ 2.. = count(format!("{} {}", suite.name, suite.whole_name)) {
                suite.name = format!("{}#{copy}", suite.name);
            }
            if suite.module.is_some() && suite.arguments.is_empty() && suite.properties.allows_splitting() {
                suite.split = Split::Cpp;
                if count(suite.name.clone()) > 1 {
                    suite.name = format!("{}#{}", suite.name, suite.whole_name);
                }
            }
            suites.push(suite);
        }
        Ok(suites)
    }

    /// The folder of the outermost CMakeLists.txt that added a test.
    fn source_folder(&self, test: &Entry) -> Option<&Path> {
        let node = |index: u64| self.backtrace_graph["nodes"].get(index as usize);
        let chain = std::iter::successors(node(test.backtrace?), |it| node(it["parent"].as_u64()?)).take(100);
        Path::new(self.backtrace_graph["files"].get(chain.last()?["file"].as_u64()? as usize)?.as_str()?).parent()
    }
}

#[derive(Deserialize)]
struct Entry {
    name: String,
    /// Missing if the program was not built.
    #[serde(default)]
    command: Vec<String>,
    #[serde(default)]
    properties: Vec<Property>,
    backtrace: Option<u64>,
}

#[derive(Deserialize)]
struct Property {
    name: String,
    value: Value,
}

impl Entry {
    fn value(&self, name: &str) -> &Value {
        self.properties.iter().find(|property| property.name == name).map_or(&Value::Null, |property| &property.value)
    }

    fn list(&self, name: &str) -> Vec<String> {
        strings(self.value(name))
    }

    /// `None` for a disabled test.
    fn suite(&self, build: &Path, environment: &Arc<Environment>) -> Result<Option<Suite>, HarnessError> {
        if self.value("DISABLED") == true {
            return Ok(None);
        }
        let patterns = |name: &str| {
            let value = self.value(name);
            let compiled: Result<_, _> =
                strings(value.get("regex").unwrap_or(value)).iter().map(|pattern| cmake_regex(pattern)).collect();
            compiled.map_err(|error| {
                HarnessError::Unreadable(format!("the {name} of test {} is not valid: {error}", self.name))
            })
        };
        let folder = self.value("WORKING_DIRECTORY").as_str().map_or(build.to_owned(), |it| build.join(it));
        let program =
            self.command.first().map_or_else(|| build.join(format!("{} (not built)", self.name)), PathBuf::from);
        let mut suite = Suite::command(&self.name, program, folder, self.environment(environment));
        suite.name = "ctest".into();
        suite.arguments = self.command.iter().skip(1).map(OsString::from).collect();
        suite.properties = Properties {
            will_fail: self.value("WILL_FAIL") == true,
            pass_patterns: patterns("PASS_REGULAR_EXPRESSION")?,
            fail_patterns: patterns("FAIL_REGULAR_EXPRESSION")?,
            skip_patterns: patterns("SKIP_REGULAR_EXPRESSION")?,
            skip_code: self.value("SKIP_RETURN_CODE").as_i64().map(|code| code as i32),
            timeout: self.value("TIMEOUT").as_f64().and_then(time_limit),
            default_timeout: None,
            after_match: match self.value("TIMEOUT_AFTER_MATCH")["timeout"].as_f64().and_then(time_limit) {
                Some(limit) => Some(LimitAfterMatch { patterns: patterns("TIMEOUT_AFTER_MATCH")?, limit }),
                None => None,
            },
            required_files: self.list("REQUIRED_FILES").iter().map(|file| suite.folder.join(file)).collect(),
            run_serial: self.value("RUN_SERIAL") == true,
            locks: self.list("RESOURCE_LOCK"),
            labels: self.list("LABELS"),
            after: self.list("DEPENDS"),
            sets_up: self.list("FIXTURES_SETUP"),
            requires: self.list("FIXTURES_REQUIRED"),
            cleans_up: self.list("FIXTURES_CLEANUP"),
        };
        Ok(Some(suite))
    }

    fn environment(&self, inherited: &Arc<Environment>) -> Arc<Environment> {
        let mut environment = Arc::clone(inherited);
        for setting in self.list("ENVIRONMENT") {
            match setting.split_once('=') {
                Some((name, value)) => _ = Arc::make_mut(&mut environment).insert(name.into(), value.into()),
                None => _ = Arc::make_mut(&mut environment).remove(&OsString::from(setting)),
            }
        }
        let unmodified = Arc::clone(&environment);
        for change in self.list("ENVIRONMENT_MODIFICATION") {
            let Some((name, (operation, value))) =
                change.split_once('=').and_then(|(name, rest)| Some((name, rest.split_once(':')?)))
            else {
                continue;
            };
            let (name, value) = (OsString::from(name), OsString::from(value));
            let old = Arc::make_mut(&mut environment).remove(&name).unwrap_or_default();
            let separator = match operation.split('_').next() {
                Some("path") if !old.is_empty() => ":",
                Some("cmake") if !old.is_empty() => ";",
                _ => "",
            };
            let new = match operation {
                "unset" => None,
                "reset" => unmodified.get(&name).cloned(),
                _ if operation.ends_with("_append") => Some([old, value].join(separator.as_ref())),
                _ if operation.ends_with("_prepend") => Some([value, old].join(separator.as_ref())),
                _ => Some(value),
            };
            Arc::make_mut(&mut environment).extend(new.map(|new| (name, new)));
        }
        environment
    }
}
