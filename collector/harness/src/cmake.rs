//! CMake builds, and CTest's description of their tests. See "Show as JSON Object Model" in ctest(1).

use crate::project::{BuildOptions, Built, Project, own_environment, run_step};
use crate::properties::{LimitAfterMatch, Properties, cmake_regex};
use crate::suite::{Environment, Split, Suite};
use crate::{HarnessError, scan};
use serde::Deserialize;
use serde_json::Value;
use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;
use testimpact_schemas::TestKind;

const CACHE: &str = "CMakeCache.txt";

struct CacheEntry {
    name: String,
    kind: String,
    value: String,
}

fn read_cache(build: &Path) -> Vec<CacheEntry> {
    let text = std::fs::read(build.join(CACHE)).unwrap_or_default();
    let entry = |line: &str| {
        let (declaration, value) = line.split_once('=').filter(|_| !line.starts_with(['#', '/']))?;
        let (name, kind) = declaration.rsplit_once(':')?;
        Some(CacheEntry { name: name.into(), kind: kind.into(), value: value.into() })
    };
    String::from_utf8_lossy(&text).lines().filter_map(entry).collect()
}

fn cached(cache: &[CacheEntry], name: &str) -> Option<String> {
    cache.iter().find(|entry| entry.name == name && !entry.value.is_empty()).map(|entry| entry.value.clone())
}

/// The source folder that `build` was configured for.
pub(crate) fn source_of(build: &Path) -> Option<PathBuf> {
    Path::new(&cached(&read_cache(build), "CMAKE_HOME_DIRECTORY")?).canonicalize().ok()
}

/// The outermost folder of the project that `folder` is a part of, without leaving its repository.
pub(crate) fn top_folder(folder: &Path) -> PathBuf {
    let mut top = folder;
    for ancestor in folder.ancestors() {
        let lists = std::fs::read(ancestor.join("CMakeLists.txt")).ok();
        let top_is_project =
            std::fs::read_to_string(top.join("CMakeLists.txt")).is_ok_and(|it| it.to_lowercase().contains("project("));
        match lists {
            Some(_) => top = ancestor,
            None if top_is_project => break,
            None => {}
        }
        if ancestor.join(".git").exists() || (ancestor == top && configured_folders(top).next().is_some()) {
            break;
        }
    }
    top.to_owned()
}

/// Build folders of `root` where people and editors put them: `build`, `build/debug`, `out/build/x`, `cmake-build-x`.
fn configured_folders(root: &Path) -> impl Iterator<Item = PathBuf> {
    let children = |folder: PathBuf| folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let parents = ["", "build", "_build", "out", "out/build"].map(|parent| root.join(parent));
    let candidates = [root.to_owned()].into_iter().chain(parents.into_iter().flat_map(children));
    candidates.filter(move |folder| source_of(folder).as_deref() == Some(root))
}

pub(crate) fn build_folder(project: &Project, options: &BuildOptions) -> PathBuf {
    let given = options.build_dir.as_ref().map(|folder| project.folder.join(folder));
    let current =
        || project.folder.ancestors().find(|it| source_of(it).as_ref() == Some(&project.root)).map(Path::to_owned);
    let usual = project.root.join("build");
    let found = || configured_folders(&project.root).min_by_key(|folder| (*folder != usual, folder.clone()));
    let folder = given.or_else(current).or_else(found).unwrap_or(usual.clone());
    folder.canonicalize().unwrap_or(folder)
}

fn configure(root: &Path, build: &Path, arguments: &[String], options: &BuildOptions) -> Result<(), HarnessError> {
    let mut command = Command::new("cmake");
    command.arg("-S").arg(root).arg("-B").arg(build).args(arguments);
    run_step(command, options, |_| true)
}

/// Configures a build folder for `copy` with the settings of `project`'s, and returns it.
pub(crate) fn prepare_copy(project: &Project, copy: &Project, options: &BuildOptions) -> Result<PathBuf, HarnessError> {
    let original = build_folder(project, options);
    let build = copy.root.join(original.strip_prefix(&project.root).unwrap_or(Path::new("build")));
    let cache = read_cache(&original);
    let moved = |value: &str| {
        let value = value.replace(&*original.to_string_lossy(), &build.to_string_lossy());
        value.replace(&*project.root.to_string_lossy(), &copy.root.to_string_lossy())
    };
    let chosen = cache.iter().filter(|entry| !["INTERNAL", "STATIC"].contains(&&*entry.kind));
    let mut arguments: Vec<_> =
        chosen.map(|entry| format!("-D{}:{}={}", entry.name, entry.kind, moved(&entry.value))).collect();
    arguments.extend(cached(&cache, "CMAKE_GENERATOR").map(|generator| format!("-G{generator}")));
    configure(&copy.root, &build, &arguments, options)?;
    Ok(build)
}

pub(crate) fn build(project: &Project, options: &BuildOptions) -> Result<Built, HarnessError> {
    let folder = build_folder(project, options);
    if !folder.join(CACHE).exists() && !options.as_it_is {
        configure(&project.root, &folder, &["-DCMAKE_BUILD_TYPE=Debug".into()], options)?;
    }
    let folder = folder.canonicalize().unwrap_or(folder);
    let cache = read_cache(&folder);
    let variants = cached(&cache, "CMAKE_CONFIGURATION_TYPES").unwrap_or_default();
    let variant = variants.split(';').find(|it| Some(*it) == options.name.as_deref()).or(variants.split(';').next());
    let variant = variant.filter(|it| !it.is_empty());

    let mut command = Command::new("cmake");
    command.arg("--build").arg(&folder).args(variant.iter().flat_map(|it| ["--config", it]));
    if std::env::var_os("CMAKE_BUILD_PARALLEL_LEVEL").is_none() {
        command.arg("--parallel").arg(std::thread::available_parallelism().map_or(1, usize::from).to_string());
    }
    if !options.as_it_is {
        run_step(command, options, |line| line.contains("Building ") || line.contains("Linking "))?;
    }

    let mut command = Command::new("ctest");
    command.arg("--show-only=json-v1").args(variant.iter().flat_map(|it| ["-C", it])).current_dir(&folder);
    let output = command.output().map_err(HarnessError::missing(&command))?;
    let listing: Listing = serde_json::from_slice(&output.stdout).map_err(|error| {
        HarnessError::Unreadable(format!(
            "CTest could not list the tests ({error}):\n{}",
            String::from_utf8_lossy(&output.stderr)
        ))
    })?;

    let mut paths = Vec::new();
    scan::modules_below(&folder, usize::MAX, &mut paths);
    // Some projects put their programs among their sources.
    let programs = listing.tests.iter().filter_map(|test| Path::new(test.command.first()?).parent());
    let mut outside: Vec<_> = programs.filter(|it| it.starts_with(&project.root) && !it.starts_with(&folder)).collect();
    outside.sort_unstable();
    outside.dedup();
    outside.into_iter().for_each(|parent| scan::modules_below(parent, 1, &mut paths));
    let modules = scan::named(paths, &[&folder, &project.root]);

    let keys: HashMap<_, _> = modules.iter().map(|module| (&module.path, &module.key)).collect();
    let (mut environment, mut uses) = (own_environment(), HashMap::<String, u32>::new());
    Arc::make_mut(&mut environment).insert("CTEST_INTERACTIVE_DEBUG_MODE".into(), "1".into());
    let default_timeout = project_timeout(&folder);
    let mut suites = Vec::new();
    for test in &listing.tests {
        let Some(mut suite) = test.suite(&folder, &environment)? else { continue };
        suite.properties.default_timeout = default_timeout.filter(|_| test.value("TIMEOUT").is_null());
        suite.module = suite.program.canonicalize().ok().and_then(|real| keys.get(&real).map(|&key| key.clone()));
        suite.source_folder = listing.source_folder(test).map_or(project.root.clone(), |it| project.root.join(it));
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
    Ok(Built { roots: project.roots(Some(&folder), None), modules, libraries: Vec::new(), suites, consulted: None })
}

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
struct Listing {
    tests: Vec<Entry>,
    #[serde(default)]
    backtrace_graph: Value,
}

impl Listing {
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
