//! Roles: servers whose activity counts for the tests that run meanwhile. This is the tests' side.
//!
//! An open test is a folder in the store. Each role that takes part leaves a marker there when it joins, and replaces
//! it with its report when the test closes or the role ends; a marker that stays means that the role was lost.
//! A role's socket only tells it to look at those folders, so no clock is involved.

mod credit;
mod server;

pub use server::Role;

use crate::inputs::Inputs;
use crate::services;
use crate::session::Footprint;
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::time::Duration;
use testimpact_harness::ModuleFile;
use testimpact_schemas::file::{self, Durability, Stored};
use testimpact_schemas::ids::random;
use testimpact_schemas::impact::Incomplete;
use testimpact_schemas::input::Input;
use testimpact_schemas::manifest::Positions;
use testimpact_schemas::{Digest, ModuleKey};
use testimpact_trace::Endpoint;

/// A role analyses its program at the first test, which for a large one takes a while.
const PATIENCE: Duration = Duration::from_secs(60);
/// In an open test's folder, once it is being closed.
const CLOSING: &str = "closing";
const JOINED: &str = "joined";
const REPORT: &str = "report";

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Fate {
    Running,
    Ended,
    Died,
}

#[derive(Serialize, Deserialize)]
struct Report {
    role: String,
    fate: Fate,
    /// Whether it did anything while the test was open.
    active: bool,
    methods: Vec<(ModuleKey, PathBuf, Digest, RoaringBitmap)>,
    positions: Positions,
    inputs: Vec<(Input, Digest)>,
    incomplete: Option<Incomplete>,
    contacted: Vec<Endpoint>,
    listens: Vec<Endpoint>,
}

impl Stored for Report {
    const KIND: &'static [u8; 4] = b"ROLE";
}

impl Report {
    fn new(role: &str, fate: Fate, active: bool, footprint: Footprint, listens: Vec<Endpoint>) -> Report {
        let Footprint { methods, positions, mut inputs, incomplete, contacted, .. } = footprint;
        // Nothing can tell later what environment the role would be started in.
        inputs.retain(|(input, _)| !input.is_variable());
        let methods = methods
            .into_iter()
            .map(|(module, ran)| (module.key.clone(), module.path.clone(), module.manifest_id, ran))
            .collect();
        Report { role: role.to_owned(), fate, active, methods, positions, inputs, incomplete, contacted, listens }
    }

    fn into_footprint(self, inputs: &Inputs) -> Footprint {
        let Report { positions, incomplete, contacted, .. } = self;
        let mut footprint = Footprint { positions, inputs: self.inputs, incomplete, contacted, ..Footprint::default() };
        for (key, path, manifest, ran) in self.methods {
            let known = inputs.modules.get(&key).filter(|module| module.manifest_id == manifest);
            let replaced =
                Incomplete::ChangedWhileRunning(format!("{}, which the role {} runs,", path.display(), self.role));
            match known
                .or_else(|| inputs.modules.open(ModuleFile { key, path, has_hashed_name: false }))
                .filter(|it| it.manifest_id == manifest)
            {
                Some(module) => {
                    module.in_role.store(true, Ordering::Relaxed);
                    footprint.methods.push((module, ran));
                }
                None => footprint.incomplete = Some(replaced),
            }
        }
        footprint
    }
}

pub struct OpenTest(PathBuf);

pub struct Roles {
    sockets: PathBuf,
    open: PathBuf,
    /// Whether a role was there when we started. If not, tests need not announce themselves.
    any: bool,
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

/// Calls `act` with a short path for `path`, since a socket's address has room for only 108 bytes.
pub fn with_short_path<T>(path: &Path, act: impl FnOnce(PathBuf) -> io::Result<T>) -> io::Result<T> {
    let folder = std::fs::File::open(path.parent().unwrap_or(path))?;
    act(Path::new(&format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&folder)))
        .join(path.file_name().unwrap_or_default()))
}

impl Roles {
    pub fn new(state: &Path) -> Roles {
        let sockets = state.join("roles");
        Roles { any: !entries(&sockets).is_empty(), sockets, open: state.join("open") }
    }

    /// Has every role look at the open tests, and waits until it has. Returns how many answered.
    fn ring(&self) -> usize {
        let ring = |socket: &PathBuf| {
            let mut stream = with_short_path(socket, UnixStream::connect).inspect_err(|error| {
                if error.kind() == io::ErrorKind::ConnectionRefused {
                    _ = std::fs::remove_file(socket);
                }
            })?;
            stream.set_read_timeout(Some(PATIENCE))?;
            stream.read_exact(&mut [0])
        };
        entries(&self.sockets).iter().filter(|socket| ring(socket).is_ok()).count()
    }

    /// Opens a test that has a name, which lasts beyond this process. Returns how many roles are running.
    pub fn open_named(&self, name: &str, details: &[u8]) -> io::Result<usize> {
        let folder = self.named(name).0;
        std::fs::create_dir_all(&self.open)?;
        std::fs::create_dir(&folder)?;
        std::fs::File::create(folder.join("details"))?.write_all(details)?;
        Ok(self.ring())
    }

    pub fn named(&self, name: &str) -> OpenTest {
        OpenTest(self.open.join(format!("manual-{}", Digest::of(name))))
    }

    /// The details of each open test that has a name.
    pub fn named_tests(&self) -> Vec<Vec<u8>> {
        entries(&self.open).iter().filter_map(|folder| std::fs::read(folder.join("details")).ok()).collect()
    }

    /// `None` if there is no role to tell. Then the test counts as talking to a service that is not recorded.
    pub fn open_unnamed(&self) -> Option<OpenTest> {
        let folder = self.any.then(|| self.open.join(format!("run-{}-{:x}", std::process::id(), random())))?;
        std::fs::create_dir_all(&folder).ok()?;
        self.ring();
        Some(OpenTest(folder))
    }

    /// Credits each open test that has a name with what a program did, which has now ended.
    pub fn credit_named(&self, program: &str, footprint: &Footprint) -> io::Result<()> {
        let report = Report::new(program, Fate::Ended, true, footprint.clone(), Vec::new());
        let named = entries(&self.open).into_iter().filter(|folder| folder.join("details").exists());
        named.into_iter().try_for_each(|folder| {
            file::write(&folder.join(format!("{:x}.{REPORT}", random())), &report, Durability::Cache)
        })
    }

    /// Adds to `footprint` what the roles did for the test. Returns whether any of them did something meanwhile.
    pub fn close(&self, test: OpenTest, inputs: &Inputs, footprint: &mut Footprint) -> bool {
        let mut lost = std::fs::write(test.0.join(CLOSING), "").is_err().then(|| "of this test".to_owned());
        self.ring();
        let mut reports = Vec::new();
        for path in entries(&test.0) {
            match path.extension().and_then(|extension| extension.to_str()) {
                Some(JOINED) => lost = Some(std::fs::read_to_string(path).unwrap_or_default()),
                Some(REPORT) => file::read::<Report>(&path)
                    .map_or_else(|_| lost = Some("of this test".into()), |report| reports.push(report)),
                _ => {}
            }
        }
        // If it cannot go now, a role removes it once we have ended.
        _ = std::fs::remove_dir_all(&test.0);
        let was_restarted = |role: &str| reports.iter().any(|other| other.role == role && other.fate != Fate::Died);
        lost = lost
            .or(reports.iter().find(|it| it.fate == Fate::Died && !was_restarted(&it.role)).map(|it| it.role.clone()));
        footprint.incomplete = lost.map(Incomplete::RoleLost).or(footprint.incomplete.take());

        let active = reports.iter().any(|report| report.active);
        let mut answered = Vec::new();
        // A role can talk to another.
        let is_involved = |report: &Report, contacted: &[Endpoint]| {
            report.active || contacted.iter().any(|it| report.listens.iter().any(|bound| services::reaches(it, bound)))
        };
        while let Some(index) = reports.iter().position(|report| is_involved(report, &footprint.contacted)) {
            let mut report = reports.swap_remove(index);
            answered.append(&mut report.listens);
            footprint.absorb(&report.into_footprint(inputs));
        }
        footprint.contacted.retain(|wanted| !answered.iter().any(|bound| services::reaches(wanted, bound)));
        active
    }
}
