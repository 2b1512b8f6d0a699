//! Runs the user's own command under observation, with its own terminal, output and exit status.

use crate::cancel::Cancel;
use crate::observer::explain_refusal;
use crate::{CollectorError, surviving};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::Signal;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::time::Duration;
use testimpact_trace::keeper::Keeper;
use testimpact_trace::{Interruptible, Launch, Listener, Notification, Report, Spawner, Task, Watch};

/// Each call wakes all the threads that wait for one.
const MOST_THREADS: usize = 4;

pub trait Attendant: Sync {
    /// Has to answer the call.
    fn call(&self, listener: &Listener, call: &Notification);
    /// Whether it gains from answering several calls at once.
    fn is_parallel(&self) -> bool {
        false
    }
    fn started(&self, _process: Task) {}
    /// Something else to wait for, and for how long at most.
    fn waits_for(&self) -> (Option<BorrowedFd<'_>>, Option<Duration>) {
        (None, None)
    }
    /// That is readable, or the time is up.
    fn wake(&self) {}
}

pub struct Foreground {
    spawner: Spawner,
    listener: Option<Listener>,
    /// Why the command will run unobserved.
    pub refusal: Option<String>,
}

impl Foreground {
    pub fn new() -> Result<Foreground, CollectorError> {
        let (spawner, listener, refusal) = match Spawner::filtered(Watch::InputsAndExits) {
            Ok((spawner, listener)) => (spawner, Some(listener), None),
            Err(error) => (
                Spawner::unfiltered().map_err(CollectorError::system("start a thread"))?,
                None,
                Some(explain_refusal(&error)),
            ),
        };
        Ok(Foreground { spawner, listener, refusal })
    }

    pub(crate) fn run(self, command: Command, attendant: &dyn Attendant) -> Result<ExitStatus, CollectorError> {
        let path = command.get_program().into();
        self.attend(command, attendant).map_err(|source| CollectorError::Path { action: "run", path, source })
    }

    fn attend(self, mut command: Command, attendant: &dyn Attendant) -> io::Result<ExitStatus> {
        let (keeper, broken, ended) = (Keeper::start()?, Cancel::new()?, AtomicBool::new(false));
        let launch = Launch::new(command.envs(std::env::vars_os()))?;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = if attendant.is_parallel() { cores.min(MOST_THREADS) } else { 1 };
        let (started, waiting) = mpsc::channel();
        let answer = |listener| {
            _ = started.send(Interruptible::this_thread());
            let answer = || {
                self.answer_until(&ended, listener, attendant);
                Ok(())
            };
            surviving(answer).inspect_err(|_| broken.set())
        };
        let status = std::thread::scope(|scope| {
            let listeners = self.listener.iter().flat_map(|listener| std::iter::repeat_n(listener, threads));
            let helpers: Vec<_> = listeners.map(|listener| scope.spawn(|| answer(listener))).collect();
            let waiting: Vec<_> = waiting.iter().take(helpers.len()).collect();
            let status = surviving(|| self.see_through(launch, &keeper, &broken, attendant));
            ended.store(true, Ordering::Relaxed);
            while !helpers.iter().all(|helper| helper.is_finished()) {
                waiting.iter().for_each(|thread| thread.interrupt());
                std::thread::sleep(Duration::from_micros(100));
            }
            helpers.into_iter().flat_map(|helper| helper.join()).collect::<io::Result<()>>().and(status)
        })?;
        // Whatever outlives the command still has its calls answered.
        self.listener.into_iter().for_each(|listener| keeper.adopt_listener(listener));
        Ok(status)
    }

    fn answer_until(&self, ended: &AtomicBool, listener: &Listener, attendant: &dyn Attendant) {
        while !ended.load(Ordering::Relaxed) {
            match listener.receive() {
                Some(call) if call.task == self.spawner.task => listener.resume(&call),
                Some(call) => attendant.call(listener, &call),
                None => {}
            }
        }
    }

    fn see_through(
        &self,
        launch: Launch,
        keeper: &Keeper,
        broken: &Cancel,
        attendant: &dyn Attendant,
    ) -> io::Result<ExitStatus> {
        let (reader, writer) = UnixStream::pair()?;
        let mut signals = SignalDelivery::with_pipe(reader, writer, SignalOnly, [SIGINT, SIGQUIT, SIGTERM, SIGHUP])?;
        self.spawner.spawn(launch);
        let mut process = None;
        loop {
            let (other, limit) = attendant.waits_for();
            let sources =
                [Some(self.spawner.as_fd()), process.map(|_| signals.get_read().as_fd()), other, Some(broken.as_fd())];
            let [reported, signalled, woken, _] = wait_for(sources, limit)?;
            if broken.is_set() {
                return Err(io::ErrorKind::Interrupted.into());
            }
            match (!reported.is_empty()).then(|| self.spawner.report()).flatten() {
                Some(Report::Started(task)) => {
                    keeper.guard_process(task);
                    attendant.started(*process.insert(task));
                }
                Some(Report::Ended(status)) => {
                    process.into_iter().for_each(|task| keeper.release_process(task));
                    return status;
                }
                None => {}
            }
            if let Some(task) = process.filter(|_| !signalled.is_empty()) {
                // The terminal sends its keys' signals to the command as well.
                let has_terminal = std::fs::File::open("/dev/tty")
                    .is_ok_and(|tty| rustix::termios::tcgetpgrp(tty) == Ok(rustix::process::getpgrp()));
                let ours_alone =
                    signals.pending().filter(|signal| !has_terminal || ![SIGINT, SIGQUIT].contains(signal));
                ours_alone.filter_map(Signal::from_named_raw).for_each(|signal| task.signal(signal));
            }
            if !woken.is_empty() || limit.is_some() {
                attendant.wake();
            }
        }
    }
}

/// Waits until one of the sources that are present is readable or closed, a signal comes, or `limit` has passed.
pub(crate) fn wait_for<const N: usize>(
    sources: [Option<BorrowedFd>; N],
    limit: Option<Duration>,
) -> io::Result<[PollFlags; N]> {
    let mut polled: Vec<_> = sources.iter().flatten().map(|source| PollFd::new(source, PollFlags::IN)).collect();
    match poll(&mut polled, limit.and_then(|limit| limit.try_into().ok()).as_ref()) {
        Ok(_) | Err(rustix::io::Errno::INTR) => {}
        Err(error) => return Err(error.into()),
    }
    let mut results = polled.iter().map(PollFd::revents);
    Ok(sources.map(|source| source.and_then(|_| results.next()).unwrap_or(PollFlags::empty())))
}
