//! Runs the user's own command under observation, with its own terminal, output and exit status.

use crate::CollectorError;
use crate::observer::explain_refusal;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::Signal;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, ExitStatus};
use testimpact_trace::keeper::Keeper;
use testimpact_trace::{Launch, Listener, Notification, Report, Spawner, Task, Watch};

pub trait Attendant {
    /// Has to answer the call.
    fn call(&mut self, listener: &Listener, call: &Notification);
    fn started(&mut self, _process: Task) {}
    /// Something else to wait for, and for how long at most.
    fn waits_for(&self) -> (Option<BorrowedFd<'_>>, Option<std::time::Duration>) {
        (None, None)
    }
    /// That is readable, or the time is up.
    fn wake(&mut self) {}
}

pub struct Foreground {
    spawner: Spawner,
    listener: Option<Listener>,
    /// Why the command will run unobserved.
    pub refusal: Option<String>,
}

impl Foreground {
    pub fn new() -> Result<Foreground, CollectorError> {
        Ok(match Spawner::filtered(Watch::InputsAndExits) {
            Ok((spawner, listener)) => Foreground { spawner, listener: Some(listener), refusal: None },
            Err(error) => {
                let spawner = Spawner::unfiltered().map_err(CollectorError::system("start a thread"))?;
                Foreground { spawner, listener: None, refusal: Some(explain_refusal(&error)) }
            }
        })
    }

    pub fn run(self, command: Command, attendant: &mut dyn Attendant) -> Result<ExitStatus, CollectorError> {
        let path = command.get_program().into();
        self.attend(command, attendant).map_err(|source| CollectorError::Path { action: "run", path, source })
    }

    fn attend(self, mut command: Command, attendant: &mut dyn Attendant) -> io::Result<ExitStatus> {
        let Foreground { spawner, listener, .. } = self;
        let (reader, writer) = UnixStream::pair()?;
        let mut signals = SignalDelivery::with_pipe(reader, writer, SignalOnly, [SIGINT, SIGQUIT, SIGTERM, SIGHUP])?;
        let keeper = Keeper::start(None)?;
        command.envs(std::env::vars_os());
        spawner.spawn(Launch::new(&command)?);
        let mut process = None;
        loop {
            let (other, limit) = attendant.waits_for();
            let sources = [
                listener.as_ref().map(AsFd::as_fd),
                Some(spawner.as_fd()),
                process.map(|_| signals.get_read().as_fd()),
                other,
            ];
            let [calls, reported, signalled, woken] = wait_for(sources, limit)?;
            if let Some((listener, call)) =
                listener.as_ref().filter(|_| calls.contains(PollFlags::IN)).and_then(|it| Some((it, it.receive()?)))
            {
                if call.task == spawner.task { listener.resume(&call) } else { attendant.call(listener, &call) }
            }
            match (!reported.is_empty()).then(|| spawner.report()).flatten() {
                Some(Report::Started(task)) => {
                    keeper.guard_process(task);
                    attendant.started(*process.insert(task));
                }
                Some(Report::Ended(status)) => {
                    process.into_iter().for_each(|task| keeper.release_process(task));
                    // Whatever outlives the command still has its calls answered.
                    listener.into_iter().for_each(|listener| keeper.adopt_listener(listener));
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
    limit: Option<std::time::Duration>,
) -> io::Result<[PollFlags; N]> {
    let mut polled: Vec<_> = sources.iter().flatten().map(|source| PollFd::new(source, PollFlags::IN)).collect();
    match poll(&mut polled, limit.and_then(|limit| limit.try_into().ok()).as_ref()) {
        Ok(_) | Err(rustix::io::Errno::INTR) => {}
        Err(error) => return Err(error.into()),
    }
    let mut results = polled.iter().map(PollFd::revents);
    Ok(sources.map(|source| source.and_then(|_| results.next()).unwrap_or(PollFlags::empty())))
}
