//! Suites and tests, as commands.

use crate::framework::Framework;
use crate::properties::Properties;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use testimpact_schemas::{Digest, Hasher, ModuleKey, Roots, TestId, TestKind};

pub type Environment = BTreeMap<OsString, OsString>;

/// Which frameworks may split a suite into its cases.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    Never,
    Rust,
    Cpp,
    Any,
}

#[derive(Clone, Debug)]
pub struct Suite {
    pub name: String,
    /// The name of its one test, if it is not split.
    pub whole_name: String,
    pub kind: TestKind,
    pub split: Split,
    /// The user's own wrapper, with its arguments.
    pub runner: Vec<OsString>,
    pub program: PathBuf,
    /// Set if the program is a module of the project.
    pub module: Option<ModuleKey>,
    pub arguments: Vec<OsString>,
    pub folder: PathBuf,
    pub environment: Arc<Environment>,
    /// Where its sources are, for categories.
    pub source_folder: PathBuf,
    pub properties: Properties,
    /// Anything else from the build system that can change its result.
    pub context: Digest,
}

impl Suite {
    /// A suite of one command, with nothing special about it.
    pub fn command(name: &str, program: PathBuf, folder: PathBuf, environment: Arc<Environment>) -> Suite {
        Suite {
            name: name.to_owned(),
            whole_name: name.to_owned(),
            kind: TestKind::Command,
            split: Split::Never,
            runner: Vec::new(),
            program,
            module: None,
            arguments: Vec::new(),
            source_folder: folder.clone(),
            folder,
            environment,
            properties: Properties::default(),
            context: Digest::default(),
        }
    }

    pub fn launch(&self, extra: &[String]) -> Command {
        let mut command = Command::new(self.runner.first().map_or(self.program.as_os_str(), OsString::as_os_str));
        if let Some((_, arguments)) = self.runner.split_first() {
            command.args(arguments).arg(&self.program);
        }
        command.args(&self.arguments).args(extra).current_dir(&self.folder).env_clear().envs(&*self.environment);
        command
    }

    /// A digest of how it is started and judged, which is the same in any checkout.
    pub fn digest(&self, roots: &Roots) -> Digest {
        let roots = roots.embedded();
        let mut digest = Hasher::default();
        let program = self.module.as_ref().map_or(self.program.as_os_str(), |key| key.0.as_ref());
        let words = self.runner.iter().map(OsString::as_os_str).chain([program]);
        for word in words.chain(self.arguments.iter().map(OsString::as_os_str)).chain([self.folder.as_os_str()]) {
            digest.bytes(roots.neutralise(word.as_bytes()));
        }
        digest.bytes(roots.neutralise(self.properties.verdict_rules().as_bytes())).digest(self.context).finish()
    }
}

#[derive(Clone, Debug)]
pub struct Test {
    pub id: TestId,
    pub suite: Arc<Suite>,
    /// Set if the test is one case of its suite.
    pub framework: Option<Framework>,
    /// The framework that its program uses, whether or not the suite is split.
    pub program_framework: Option<Framework>,
    /// Covers its suite's command and those of its fixtures.
    pub command: Digest,
}

impl Test {
    pub fn kind(&self) -> TestKind {
        if self.framework.is_some() { TestKind::Test } else { self.suite.kind }
    }

    pub fn launch(&self) -> Command {
        self.suite.launch(&self.framework.map_or(Vec::new(), |framework| framework.run_arguments(&self.id.name)))
    }

    /// Whether a run that exited with `code`, or by a signal, passed. An error says why not, if the output does not.
    pub fn judge(&self, code: Option<i32>, output: &[u8]) -> Result<(), Option<String>> {
        self.suite.properties.judge(code, output)?;
        match self.framework {
            Some(framework) if framework.ran_nothing(output) => {
                Err(Some("its program has no test of that name".into()))
            }
            _ => Ok(()),
        }
    }
}
