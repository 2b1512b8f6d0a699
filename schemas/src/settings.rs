//! `testimpact.toml`. Every key is optional; docs/settings.md describes them.

use crate::TestId;
use crate::ids::near_matches;
use globset::{Glob, GlobBuilder, GlobSet};
use serde::{Deserialize, Deserializer};
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub const FILE_NAME: &str = "testimpact.toml";
const SIZE_LIMIT: u64 = 1 << 20;

macro_rules! table {
    ($(#[$attribute:meta])* pub struct $name:ident $fields:tt) => {
        #[derive(Clone, Debug, Deserialize)]
        $(#[$attribute])*
        #[serde(deny_unknown_fields, rename_all = "kebab-case")]
        pub struct $name $fields
    };
}

table! {
    #[derive(Default)]
    #[serde(default)]
    pub struct Settings {
        pub jobs: Option<std::num::NonZeroUsize>,
        pub timeout: Option<Seconds>,
        pub slow_after: Option<Seconds>,
        pub always_run: Names,
        pub one_process: Names,
        pub not_collected: Names,
        pub remote: Option<String>,
        pub instance_credentials: bool,
        pub ignore: Ignore,
        pub inputs: Vec<ExtraInputs>,
        pub service: Vec<Service>,
        pub serial: Vec<Serial>,
        pub category: BTreeMap<String, Category>,
        pub work_items: Vec<WorkItems>,
        pub build: Option<CustomBuild>,
        pub test: Vec<CustomTest>,
        pub baseline: Baseline,
    }
}

table! {
    #[derive(Default)]
    #[serde(default)]
    pub struct Ignore {
        pub paths: Paths,
        pub variables: Names,
    }
}

table! {
    pub struct ExtraInputs {
        pub tests: Names,
        #[serde(default)]
        pub paths: Paths,
        #[serde(default)]
        pub variables: Vec<String>,
    }
}

table! {
    pub struct Service {
        pub address: OneName,
        pub paths: Paths,
    }
}

table! {
    pub struct Serial {
        pub tests: Names,
    }
}

table! {
    #[derive(Default)]
    #[serde(default)]
    pub struct Category {
        pub suites: Names,
        pub folders: Paths,
        pub tests: Names,
        pub labels: Names,
    }
}

table! {
    pub struct WorkItems {
        #[serde(deserialize_with = "regex")]
        pub pattern: regex::Regex,
        pub link: Option<String>,
    }
}

table! {
    pub struct CustomBuild {
        pub command: Option<String>,
        pub folder: Option<PathBuf>,
    }
}

table! {
    pub struct CustomTest {
        pub name: Option<String>,
        pub program: Option<PathBuf>,
        #[serde(default)]
        pub arguments: Vec<String>,
        pub command: Option<String>,
        pub folder: Option<PathBuf>,
    }
}

table! {
    #[derive(Default)]
    #[serde(default)]
    pub struct Baseline {
        pub folder: Option<PathBuf>,
        pub tolerance: Option<f64>,
        pub compare_after_run: Option<bool>,
        pub fail_on_regression: Option<bool>,
    }
}

fn regex<'de, D: Deserializer<'de>>(deserializer: D) -> Result<regex::Regex, D::Error> {
    regex::Regex::new(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}

/// A positive time, written as a number of seconds.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "f64")]
pub struct Seconds(pub Duration);

impl TryFrom<f64> for Seconds {
    type Error = &'static str;
    fn try_from(seconds: f64) -> Result<Seconds, Self::Error> {
        let sensible = seconds > 0.0 && seconds < 1e9;
        sensible.then(|| Seconds(Duration::from_secs_f64(seconds))).ok_or("expected a number of seconds above 0")
    }
}

impl std::str::FromStr for Seconds {
    type Err = &'static str;
    fn from_str(text: &str) -> Result<Seconds, Self::Err> {
        Seconds::try_from(text.parse().unwrap_or(f64::NAN))
    }
}

/// Patterns for names, in which `*` matches anything.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct Names(GlobSet);

impl TryFrom<Vec<String>> for Names {
    type Error = globset::Error;
    fn try_from(patterns: Vec<String>) -> Result<Names, globset::Error> {
        let globs: Result<Vec<_>, _> = patterns.iter().map(|pattern| Glob::new(pattern)).collect();
        Ok(Names(GlobSet::new(globs?)?))
    }
}

impl Names {
    pub fn matches(&self, name: impl AsRef<Path>) -> bool {
        !self.0.is_empty() && self.0.is_match(name)
    }

    /// Whether a pattern matches the test's id, its name or its suite.
    pub fn matches_test(&self, test: &TestId) -> bool {
        !self.0.is_empty() && (self.matches(&test.name) || self.matches(&test.suite) || self.matches(test.to_string()))
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct OneName(pub Names);

impl TryFrom<String> for OneName {
    type Error = globset::Error;
    fn try_from(pattern: String) -> Result<OneName, globset::Error> {
        // An IPv6 address has brackets, which are not a character class here.
        Ok(OneName(Names::try_from(vec![pattern.replacen('[', "\\[", 1).replacen(']', "\\]", 1)])?))
    }
}

/// Patterns for paths, relative to the project unless absolute. A pattern that matches a folder matches all below it.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(try_from = "Vec<String>")]
pub struct Paths {
    pub patterns: Vec<String>,
    set: GlobSet,
}

impl TryFrom<Vec<String>> for Paths {
    type Error = globset::Error;
    fn try_from(patterns: Vec<String>) -> Result<Paths, globset::Error> {
        let tidy = |pattern: &String| pattern.trim_start_matches("./").trim_end_matches('/').to_owned();
        let patterns: Vec<_> = patterns.iter().map(tidy).collect();
        let glob = |pattern: &String| GlobBuilder::new(pattern).literal_separator(true).build();
        let globs: Result<Vec<_>, _> = patterns.iter().map(glob).collect();
        Ok(Paths { set: GlobSet::new(globs?)?, patterns })
    }
}

impl Paths {
    pub fn matches(&self, path: &Path) -> bool {
        !self.set.is_empty() && path.ancestors().any(|ancestor| self.set.is_match(ancestor))
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{}: {message}", path.display())]
pub struct SettingsError {
    pub path: PathBuf,
    pub message: String,
}

impl Settings {
    /// Reads the settings of the project at `root`. A missing file means the defaults.
    pub fn load(root: &Path) -> Result<Settings, SettingsError> {
        let path = root.join(FILE_NAME);
        let mut text = String::new();
        let read = std::fs::File::open(&path).and_then(|file| file.take(SIZE_LIMIT + 1).read_to_string(&mut text));
        let parsed = match read {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(Settings::default()),
            Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {
                Err("it is not UTF-8, as TOML has to be; save it as UTF-8".to_owned())
            }
            Err(error) => Err(error.to_string()),
            Ok(size) if size as u64 > SIZE_LIMIT => Err(format!("it is larger than the limit of {SIZE_LIMIT} bytes")),
            Ok(_) => Settings::parse(&text),
        };
        parsed.map_err(|message| SettingsError { path, message })
    }

    pub fn service_at(&self, address: &str) -> Option<&Service> {
        self.service.iter().find(|service| service.address.0.matches(address))
    }

    pub fn parse(text: &str) -> Result<Settings, String> {
        let settings: Settings = toml::from_str(text).map_err(|error| explain(&error, text))?;
        let mut names = std::collections::BTreeSet::new();
        for test in &settings.test {
            if test.program.is_some() == test.command.is_some() {
                return Err("each [[test]] needs either `program` or `command`".into());
            }
            if (test.command.is_some() || !test.arguments.is_empty()) && test.name.is_none() {
                return Err("a [[test]] with a `command` or `arguments` needs a `name`".into());
            }
            let name = test.name.as_deref().map(OsStr::new).or(test.program.as_ref().and_then(|path| path.file_name()));
            if !names.insert(name) {
                return Err(format!(
                    "two [[test]] tables are named `{}`; give each its own `name`",
                    name.unwrap_or_default().display()
                ));
            }
        }
        if settings.baseline.tolerance.is_some_and(|tolerance| tolerance.is_nan() || tolerance < 0.0) {
            return Err("`baseline.tolerance` must be 0 or more".into());
        }
        Ok(settings)
    }
}

fn explain(error: &toml::de::Error, text: &str) -> String {
    let start = error.span().map_or(0, |span| span.start);
    let line = text.bytes().take(start).filter(|&byte| byte == b'\n').count() + 1;
    let message = error.message().trim_end();
    // serde words it as: unknown field `typo`, expected one of `a`, `b`
    let mut quoted = message.split('`').skip(1).step_by(2);
    match quoted.next().filter(|_| message.starts_with("unknown field")) {
        None => format!("line {line}: {message}"),
        Some(key) => {
            let known: Vec<_> = quoted.collect();
            match near_matches(key, known.iter().copied()).first() {
                Some(near) => format!("line {line}: unknown key `{key}`; did you mean `{near}`?"),
                None => format!("line {line}: unknown key `{key}`; the keys here are {}", known.join(", ")),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_key_gets_its_line_and_a_suggestion() {
        let error = Settings::parse("jobs = 2\n\n[ignore]\nvariable = []\n").unwrap_err();
        assert_eq!(error, "line 4: unknown key `variable`; did you mean `variables`?");
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        let settings = Settings::parse("\u{feff}always-run = ['caf\u{e9}*']\r\njobs = 3\r\n").unwrap();
        assert!(settings.always_run.matches_test(&TestId::new("menu", "caf\u{e9}_opens")));
        assert_eq!(settings.jobs.unwrap().get(), 3);
    }

    #[test]
    fn a_folder_pattern_covers_what_is_below() {
        let paths = Paths::try_from(vec!["./logs/".to_owned(), "*.tmp".to_owned()]).unwrap();
        assert!(paths.matches(Path::new("logs/a/b")) && paths.matches(Path::new("x.tmp")));
        assert!(!paths.matches(Path::new("logsx")) && !paths.matches(Path::new("a/x.tmp")));
    }
}
