//! Saved results and outputs, in a folder that can be committed, and what differs from them.

mod difference;

use crate::exit::{Usage, unknown};
use crate::workspace::Workspace;
use anyhow::{Result, anyhow, bail};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use testimpact_schemas::impact::TestResult;
use testimpact_schemas::report::{BaselineComparison, Regression, RegressionKind, SCHEMA};
use testimpact_schemas::{Digest, TestId};

const FOLDER: &str = "testimpact-baselines";
const INDEX: &str = "baseline.json";
const TOLERANCE: f64 = 1e-6;

#[derive(Default, Serialize, Deserialize)]
pub struct Index {
    pub schema: u32,
    /// Each test that passed, by id, with the names of its outputs.
    pub tests: BTreeMap<String, Vec<String>>,
}

pub struct Baseline<'a> {
    workspace: &'a Workspace,
    pub name: String,
    pub folder: PathBuf,
}

/// A readable name that is safe for any file system, and different for each `text`.
pub fn file_stem(text: &str) -> String {
    let plain: String =
        text.chars().map(|c| if c.is_ascii_alphanumeric() || c == '_' { c } else { '-' }).take(160).collect();
    format!("{plain}-{:.8}", Digest::of(text).to_string())
}

fn top(workspace: &Workspace) -> PathBuf {
    let configured = std::env::var_os("TESTIMPACT_BASELINE_FOLDER").map(PathBuf::from).or(workspace
        .settings
        .baseline
        .folder
        .clone());
    workspace.project.root.join(configured.unwrap_or(FOLDER.into()))
}

pub fn names(workspace: &Workspace) -> Vec<String> {
    let entries =
        top(workspace).read_dir().into_iter().flatten().flatten().filter(|entry| entry.path().join(INDEX).is_file());
    let mut names: Vec<_> = entries
        .map(|entry| entry.file_name().to_string_lossy().into_owned())
        .filter(|name| !name.starts_with('.'))
        .collect();
    names.sort();
    names
}

/// A setting that a variable can override.
pub fn setting<T: std::str::FromStr>(variable: &str, configured: Option<T>) -> Result<Option<T>, Usage> {
    let Some(text) = std::env::var(variable).ok().filter(|text| !text.is_empty()) else { return Ok(configured) };
    let as_boolean = || match text.to_lowercase().as_str() {
        "1" | "yes" | "on" | "true" => "true".parse().ok(),
        "0" | "no" | "off" | "false" => "false".parse().ok(),
        _ => None,
    };
    text.parse().ok().or_else(as_boolean).map(Some).ok_or_else(|| Usage(format!("{variable} cannot be `{text}`")))
}

impl<'a> Baseline<'a> {
    /// Without a name, the configuration's own.
    pub fn new(workspace: &'a Workspace, name: Option<&str>) -> Result<Baseline<'a>, Usage> {
        let name = name.map_or_else(|| workspace.configuration.0.replace(['/', '.'], "-"), str::to_owned);
        if name.is_empty() || name.starts_with('.') || name.contains(['/', '\0']) {
            return Err(Usage(format!("{name:?} cannot be a baseline's name")));
        }
        Ok(Baseline { workspace, folder: top(workspace).join(&name), name })
    }

    pub fn index(&self) -> Result<Index> {
        let path = self.folder.join(INDEX);
        if !path.exists() {
            let missing = unknown("baseline", &self.name, names(self.workspace).iter().map(String::as_str));
            bail!(Usage(format!(
                "{missing}\nTo make it: testimpact baseline save {}",
                shlex::try_quote(&self.name).unwrap_or_default()
            )));
        }
        let read = || -> Result<Index> {
            Ok(serde_json::from_str(std::fs::read_to_string(&path)?.trim_start_matches('\u{feff}'))?)
        };
        let index = read().map_err(|error| anyhow!("cannot read {}: {error}", path.display()))?;
        anyhow::ensure!(index.schema == SCHEMA, "{} has schema {}; upgrade testimpact", path.display(), index.schema);
        Ok(index)
    }

    /// An output's name may have come from a remote, and must not lead out of `folder`.
    fn output_path(folder: &Path, test: &str, name: &str) -> Result<PathBuf> {
        anyhow::ensure!(
            Path::new(name).components().all(|part| matches!(part, Component::Normal(_))),
            "{test} has an output named {name:?}"
        );
        Ok(folder.join(file_stem(test)).join(name))
    }

    fn stored(&self, id: &TestId, name: &str, digest: Digest) -> Result<Vec<u8>> {
        let bytes =
            std::fs::read(self.workspace.store.output_path(digest)).ok().filter(|bytes| Digest::of(bytes) == digest);
        bytes.ok_or_else(|| {
            anyhow!("the store has lost the output {name} of {id}; `testimpact run --all` makes it again")
        })
    }

    /// Replaces the baseline, keeping what it says of the tests that `keeps` accepts. The old one stays until the new is whole.
    pub fn save(&self, results: &[(&TestId, &TestResult)], keeps: impl Fn(&str) -> bool) -> Result<Index> {
        let failed =
            |error: std::io::Error| anyhow!("cannot write the baseline in {}: {error}", top(self.workspace).display());
        if self.folder.read_dir().is_ok_and(|mut entries| entries.next().is_some()) && !self.folder.join(INDEX).exists()
        {
            bail!(Usage(format!(
                "{} holds something that is not a baseline; choose another name",
                self.folder.display()
            )));
        }
        std::fs::create_dir_all(top(self.workspace)).map_err(failed)?;
        let staging = tempfile::Builder::new().prefix(".new-").tempdir_in(top(self.workspace)).map_err(failed)?;
        let new = staging.path().join("baseline");
        let write = |path: PathBuf, bytes: &[u8]| {
            std::fs::create_dir_all(path.parent().unwrap_or(&new))
                .and_then(|()| std::fs::write(&path, bytes))
                .map_err(failed)
        };
        let mut index = Index { schema: SCHEMA, tests: self.index().map(|old| old.tests).unwrap_or_default() };
        index.tests.retain(|id, _| keeps(id));
        for (id, name) in index.tests.iter().flat_map(|(id, names)| names.iter().map(move |name| (id, name))) {
            write(
                Baseline::output_path(&new, id, name)?,
                &std::fs::read(Baseline::output_path(&self.folder, id, name)?).map_err(failed)?,
            )?;
        }
        for (id, result) in results {
            for (name, digest) in &result.outputs {
                write(Baseline::output_path(&new, &id.to_string(), name)?, &self.stored(id, name, *digest)?)?;
            }
            index.tests.insert(id.to_string(), result.outputs.iter().map(|output| output.0.clone()).collect());
        }
        write(new.join(INDEX), (serde_json::to_string_pretty(&index)? + "\n").as_bytes())?;
        let flags =
            if self.folder.exists() { rustix::fs::RenameFlags::EXCHANGE } else { rustix::fs::RenameFlags::empty() };
        rustix::fs::renameat_with(rustix::fs::CWD, &new, rustix::fs::CWD, &self.folder, flags)
            .map_err(|error| failed(error.into()))?;
        Ok(index)
    }

    /// `is_gone` says of a saved test without a result whether it should have had one.
    pub fn compare(
        &self,
        results: &[(&TestId, &TestResult)],
        is_gone: impl Fn(&str) -> bool,
    ) -> Result<BaselineComparison> {
        let tolerance =
            setting("TESTIMPACT_BASELINE_TOLERANCE", self.workspace.settings.baseline.tolerance)?.unwrap_or(TOLERANCE);
        let mut saved = self.index()?.tests;
        let mut comparison = BaselineComparison {
            schema: SCHEMA,
            baseline: self.name.clone(),
            matches: 0,
            regressions: Vec::new(),
            new: Vec::new(),
        };
        let regression = |test: &str, kind, output: Option<&String>, message: String| Regression {
            test: test.to_owned(),
            kind,
            output: output.cloned(),
            message,
        };
        for (id, result) in results {
            let (test, before) = (id.to_string(), comparison.regressions.len());
            let Some(names) = saved.remove(&test) else {
                comparison.new.push(test);
                continue;
            };
            comparison.regressions.extend(
                (!result.passed()).then(|| regression(&test, RegressionKind::Fails, None, "it now fails".into())),
            );
            for name in names.iter().filter(|_| result.passed()) {
                let Some((_, digest)) = result.outputs.iter().find(|output| output.0 == *name) else {
                    comparison.regressions.push(regression(
                        &test,
                        RegressionKind::MissingOutput,
                        Some(name),
                        format!("it no longer writes {name}"),
                    ));
                    continue;
                };
                let path = Baseline::output_path(&self.folder, &test, name)?;
                let old = std::fs::read(&path).map_err(|error| anyhow!("cannot read {}: {error}", path.display()))?;
                let difference = difference::first(name, &old, &self.stored(id, name, *digest)?, tolerance);
                comparison.regressions.extend(difference.map(|place| {
                    regression(&test, RegressionKind::Differs, Some(name), format!("{name} differs: {place}"))
                }));
            }
            comparison.new.extend(
                result
                    .outputs
                    .iter()
                    .filter(|output| !names.contains(&output.0))
                    .map(|output| format!("{test}: {}", output.0)),
            );
            comparison.matches += usize::from(comparison.regressions.len() == before);
        }
        comparison.regressions.extend(
            saved
                .keys()
                .filter(|test| is_gone(test))
                .map(|test| regression(test, RegressionKind::Gone, None, "it is gone".into())),
        );
        Ok(comparison)
    }
}
