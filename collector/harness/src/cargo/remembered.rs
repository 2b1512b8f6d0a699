//! What our stand-in reported last time. Starting it once per suite takes as long as Cargo's own check, so its reports are
//! used again while everything that they follow from is the same. Only the variables that Cargo adds are kept.

use super::shim::Report;
use crate::project::{BuildOptions, ModuleFile, Project};
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use testimpact_schemas::file::{self, Durability, Stored};
use testimpact_schemas::{Digest, Hasher};

#[derive(Serialize, Deserialize)]
pub(super) struct Remembered {
    /// Of the call: its options, folder and environment.
    call: Digest,
    /// Of what Cargo built, and the manifests and settings that it read.
    pub build: Digest,
    pub modules: Vec<ModuleFile>,
    /// Each report with only the variables that differ from ours, and the names of those that it lacks.
    reports: Vec<(Report, Vec<OsString>)>,
}

impl Stored for Remembered {
    const KIND: &'static [u8; 4] = b"DSCR";
}

pub(super) struct Memory {
    path: PathBuf,
    call: Digest,
}

impl Memory {
    pub fn new(project: &Project, options: &BuildOptions, build_folder: &Path) -> Memory {
        let choice = Digest::of(format!("{:?} {:?}", options.cargo, project.folder));
        let variables = std::env::vars_os().filter(|(name, _)| name != "_" && name != "OLDPWD");
        let variables = variables.map(|(name, value)| {
            Hasher::default().bytes(name.as_encoded_bytes()).bytes(value.as_encoded_bytes()).finish()
        });
        Memory {
            path: build_folder.join(crate::CACHE_FOLDER).join(format!("{choice}.suites")),
            call: Digest::unordered(variables),
        }
    }

    pub fn recall(&self) -> Option<Remembered> {
        file::read::<Remembered>(&self.path).ok().filter(|remembered| remembered.call == self.call)
    }

    pub fn keep(&self, build: Digest, modules: Vec<ModuleFile>, reports: &[Report]) {
        let own: std::collections::BTreeMap<_, _> = std::env::vars_os().collect();
        let difference = |report: &Report| {
            let environment =
                report.environment.iter().filter(|(name, value)| own.get(name) != Some(value)).cloned().collect();
            let lacking = own
                .keys()
                .filter(|name| !report.environment.iter().any(|variable| variable.0 == **name))
                .cloned()
                .collect();
            (Report { environment, ..report.clone() }, lacking)
        };
        // Without it, the next command asks again.
        _ = file::write(
            &self.path,
            &Remembered { call: self.call, build, modules, reports: reports.iter().map(difference).collect() },
            Durability::Cache,
        );
    }
}

impl Remembered {
    pub fn reports(&self) -> Vec<Report> {
        let own: Vec<_> = std::env::vars_os().collect();
        let whole = |(report, lacking): &(Report, Vec<OsString>)| {
            let inherited = own.iter().filter(|(name, _)| {
                !lacking.contains(name) && !report.environment.iter().any(|added| added.0 == *name)
            });
            Report { environment: inherited.chain(&report.environment).cloned().collect(), ..report.clone() }
        };
        self.reports.iter().map(whole).collect()
    }
}
