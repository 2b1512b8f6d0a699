//! The role's side: observes a server, and reports to each open test.

use super::credit::Past;
use super::{CLOSING, Fate, JOINED, REPORT, Report, Roles, entries, with_short_path};
use crate::foreground::{Attendant, Foreground};
use crate::observer::Observer;
use crate::paths::Scratch;
use crate::session::{Footprint, Session, SpareMaps};
use crate::{CollectorError, locked};
use rustc_hash::{FxHashMap, FxHashSet};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use testimpact_harness::Environment;
use testimpact_schemas::file::{self, Durability};
use testimpact_schemas::ids::random;
use testimpact_trace::{Endpoint, Event, Listener, Notification, Rest, Task};

/// How long a server gets to finish a request and return to where it usually waits.
const SETTLING: Duration = Duration::from_millis(120);

pub struct Role<'a> {
    name: String,
    instance: String,
    roles: &'a Roles,
    socket: Arc<UnixListener>,
    session: Session<'a>,
    process: Option<Task>,
    past: Past,
    /// The open tests, each with its own spells and whether anything happened in them.
    tests: FxHashMap<PathBuf, (Footprint, bool)>,
    /// Those that rang, and since when we have kept them waiting.
    callers: Option<(Vec<UnixStream>, Instant)>,
    threads: FxHashSet<Task>,
    resting_places: FxHashSet<Rest>,
    made_calls: bool,
    started_something: bool,
}

impl<'a> Role<'a> {
    pub fn start(name: &str, roles: &'a Roles, observer: &'a Observer<'a>) -> io::Result<Role<'a>> {
        let instance = format!("{:x}", random());
        std::fs::create_dir_all(&roles.sockets)?;
        let socket = with_short_path(&roles.sockets.join(&instance), UnixListener::bind)?;
        socket.set_nonblocking(true)?;
        let session = Session::new(observer, Scratch::default(), SpareMaps::default());
        let (past, tests, threads, resting_places) = Default::default();
        let (process, callers, made_calls, started_something) = (None, None, false, true);
        let mut role = Role {
            name: name.to_owned(),
            instance,
            roles,
            socket: Arc::new(socket),
            session,
            process,
            past,
            tests,
            callers,
            threads,
            resting_places,
            made_calls,
            started_something,
        };
        role.meet_tests(Fate::Running);
        Ok(role)
    }

    pub fn run(&mut self, foreground: Foreground, server: Command) -> Result<ExitStatus, CollectorError> {
        foreground.run(server, &Attended { socket: &self.socket.clone(), role: Mutex::new(self) })
    }

    /// Where each thread waits, or `None` for one that is running.
    fn rests(&self) -> Vec<(Task, Option<Rest>)> {
        self.process
            .iter()
            .flat_map(|process| process.with_descendants())
            .map(|(thread, leads)| (thread, thread.rest(leads)))
            .collect()
    }

    fn is_usual(&self, rests: &[(Task, Option<Rest>)]) -> bool {
        rests.iter().all(|(thread, rest)| {
            self.threads.contains(thread) && rest.is_some_and(|rest| self.resting_places.contains(&rest))
        })
    }

    fn end_spell(&mut self, rests: Vec<(Task, Option<Rest>)>) {
        let methods = self.session.take_methods();
        let ran_something = methods.iter().any(|(module, ran)| module.ran_more_than_start_up(ran));
        let spell = self.session.footprint(methods, &Environment::new());
        let wrote = self.session.forget_paths();
        let active = ran_something || std::mem::take(&mut self.made_calls);
        if active {
            // A thread that stays is in a loop that it entered during this spell.
            self.past.add(&spell, std::mem::take(&mut self.started_something) || wrote || !self.is_usual(&rests));
        }
        self.threads = rests.iter().map(|rest| rest.0).collect();
        self.resting_places.extend(rests.into_iter().filter_map(|rest| rest.1));
        for (own, was_active) in self.tests.values_mut().filter(|_| active) {
            own.absorb(&spell);
            *was_active = true;
        }
    }

    /// Joins the tests that have opened, and reports to those that are closing or, at our end, to all.
    fn meet_tests(&mut self, fate: Fate) {
        self.tests.retain(|folder, _| folder.exists());
        for folder in entries(&self.roles.open) {
            let owner = folder
                .file_name()
                .and_then(|name| name.to_str()?.strip_prefix("run-")?.split('-').next()?.parse().ok());
            let [marker, report] =
                [JOINED, REPORT].map(|extension| folder.join(&self.instance).with_extension(extension));
            // Where a write below fails, the marker or its absence makes the test's record void or wider.
            if owner.is_some_and(|owner| !Task(owner).exists()) {
                _ = std::fs::remove_dir_all(folder);
            } else if fate == Fate::Running && !folder.join(CLOSING).exists() {
                if !self.tests.contains_key(&folder) && std::fs::write(marker, &self.name).is_ok() {
                    self.tests.insert(folder, Default::default());
                }
            } else if let Some((own, active)) = self.tests.remove(&folder) {
                let content = Report::new(&self.name, fate, active, self.past.credit(&own), self.listens());
                _ = file::write(&report, &content, Durability::Cache).and_then(|()| std::fs::remove_file(marker));
            }
        }
    }

    pub fn listens(&self) -> Vec<Endpoint> {
        self.session.endpoints.own.iter().cloned().collect()
    }

    /// Reports to the tests that are still open, and returns all that the server ever did.
    pub fn finish(&mut self, succeeded: bool) -> Footprint {
        self.end_spell(Vec::new());
        self.meet_tests(if succeeded { Fate::Ended } else { Fate::Died });
        let mut everything = std::mem::take(&mut self.past.everything);
        everything.inputs.retain(|(input, _)| !input.is_variable());
        everything
            .methods
            .iter()
            .for_each(|(module, _)| module.in_role.store(true, std::sync::atomic::Ordering::Relaxed));
        everything
    }

    /// The ports that it listens on.
    pub fn ports(&self) -> Vec<u16> {
        self.listens()
            .iter()
            .filter_map(|it| if let Endpoint::Network(address) = it { Some(address.port()) } else { None })
            .collect()
    }
}

impl Drop for Role<'_> {
    fn drop(&mut self) {
        // A socket that stays is removed by the next test that finds it dead.
        _ = std::fs::remove_file(self.roles.sockets.join(&self.instance));
    }
}

/// A role, as the threads that attend to its server share it.
struct Attended<'r, 'a> {
    role: Mutex<&'r mut Role<'a>>,
    socket: &'r UnixListener,
}

impl Attendant for Attended<'_, '_> {
    fn call(&self, listener: &Listener, call: &Notification) {
        let (events, mut role) = (call.events(), locked(&self.role));
        role.made_calls = true;
        role.started_something |= events
            .iter()
            .any(|event| matches!(event, Event::ProgramStarts | Event::LibraryData { .. } | Event::Binds(_)));
        role.session.handle(listener, call, events);
        role.session.new_claims.clear();
        role.session.groups.clear();
    }

    fn started(&self, process: Task) {
        locked(&self.role).process = Some(process);
    }

    fn waits_for(&self) -> (Option<BorrowedFd<'_>>, Option<Duration>) {
        (Some(self.socket.as_fd()), locked(&self.role).callers.as_ref().map(|_| Duration::from_millis(2)))
    }

    fn wake(&self) {
        let mut role = locked(&self.role);
        while let Ok((caller, _)) = self.socket.accept() {
            role.callers.get_or_insert_with(|| (Vec::new(), Instant::now())).0.push(caller);
        }
        let Some((_, since)) = &role.callers else { return };
        let rests = role.rests();
        if role.is_usual(&rests) || since.elapsed() >= SETTLING {
            role.end_spell(rests);
            role.meet_tests(Fate::Running);
            // A caller that has given up needs no answer.
            role.callers.take().into_iter().flat_map(|callers| callers.0).for_each(|mut caller| _ = caller.write(&[0]));
        }
    }
}
