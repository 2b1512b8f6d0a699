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
use std::sync::Mutex;
use std::time::Duration;
use testimpact_trace::keeper::Keeper;
use testimpact_trace::{Launch, Listener, Notification, Report, Spawner, Task, Watch};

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
    /// Held from seeing that a call waits to taking it, since taking none would block.
    receiving: Mutex<()>,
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
        Ok(Foreground { spawner, listener, receiving: Mutex::new(()), refusal })
    }

    pub(crate) fn run(self, command: Command, attendant: &dyn Attendant) -> Result<ExitStatus, CollectorError> {
        let path = command.get_program().into();
        self.attend(command, attendant).map_err(|source| CollectorError::Path { action: "run", path, source })
    }

    fn attend(self, mut command: Command, attendant: &dyn Attendant) -> io::Result<ExitStatus> {
        let (keeper, finished) = (Keeper::start()?, Cancel::new()?);
        let launch = Launch::new(command.envs(std::env::vars_os()))?;
        let status = std::thread::scope(|scope| {
            let parallel = self.listener.as_ref().filter(|_| attendant.is_parallel());
            let threads =
                parallel.map_or(1, |_| std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS));
            let help = || surviving(|| self.help(&finished, attendant)).inspect_err(|_| finished.set());
            let helpers: Vec<_> = (1..threads).map(|_| scope.spawn(help)).collect();
            let status = surviving(|| self.see_through(launch, &keeper, &finished, attendant));
            finished.set();
            helpers.into_iter().flat_map(|helper| helper.join()).collect::<io::Result<()>>().and(status)
        })?;
        // Whatever outlives the command still has its calls answered.
        self.listener.into_iter().for_each(|listener| keeper.adopt_listener(listener));
        Ok(status)
    }

    fn help(&self, finished: &Cancel, attendant: &dyn Attendant) -> io::Result<()> {
        while !finished.is_set() {
            wait_for([self.listener.as_ref().map(AsFd::as_fd), Some(finished.as_fd())], None)?;
            self.answer(attendant);
        }
        Ok(())
    }

    /// Answers a call, unless another thread has taken it.
    fn answer(&self, attendant: &dyn Attendant) {
        let Some(listener) = &self.listener else { return };
        let turn = self.receiving.lock();
        let waits =
            wait_for([Some(listener.as_fd())], Some(Duration::ZERO)).is_ok_and(|[it]| it.contains(PollFlags::IN));
        let Some(call) = waits.then(|| listener.receive()).flatten() else { return };
        drop(turn);
        if call.task == self.spawner.task { listener.resume(&call) } else { attendant.call(listener, &call) }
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
            let sources = [
                self.listener.as_ref().map(AsFd::as_fd),
                Some(self.spawner.as_fd()),
                process.map(|_| signals.get_read().as_fd()),
                other,
                Some(broken.as_fd()),
            ];
            let [calls, reported, signalled, woken, _] = wait_for(sources, limit)?;
            if broken.is_set() {
                return Err(io::ErrorKind::Interrupted.into());
            }
            if calls.contains(PollFlags::IN) {
                self.answer(attendant);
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
