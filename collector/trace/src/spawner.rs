//! A thread that starts processes. A filter belongs to the thread that installs it and cannot be removed, so this
//! thread does nothing else, and another one answers for it.

use crate::filter::{self, Watch};
use crate::listener::Listener;
use crate::task::Task;
use rustix::event::{EventfdFlags, eventfd};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::{Command, ExitStatus};
use std::sync::{Arc, mpsc};

pub enum Report {
    Started(Task),
    /// The process ended, or could not be started.
    Ended(io::Result<ExitStatus>),
}

/// Runs one command at a time. It is readable, for `poll`, while it has a [`Report`].
pub struct Spawner {
    commands: mpsc::Sender<Command>,
    reports: mpsc::Receiver<(Report, Option<Command>)>,
    bell: Arc<OwnedFd>,
    /// The thread itself, whose own calls are not the test's.
    pub task: Task,
}

impl Spawner {
    /// A spawner whose processes wait for the listener at each call that `watch` covers.
    pub fn filtered(watch: Watch) -> io::Result<(Spawner, Listener)> {
        let serves_one_test = matches!(watch, Watch::Inputs);
        let started = Spawner::start(move || filter::install(watch).map(Listener::new));
        started.inspect(|(_, listener)| {
            if serves_one_test {
                listener.share_processor()
            }
        })
    }

    pub fn unfiltered() -> io::Result<Spawner> {
        Ok(Spawner::start(|| Ok(()))?.0)
    }

    fn start<T: Send + 'static>(prepare: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<(Spawner, T)> {
        let bell = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK | EventfdFlags::SEMAPHORE)?);
        let (commands, queue) = mpsc::channel::<Command>();
        let (reporter, reports) = mpsc::sync_channel(2);
        let (ready, prepared) = mpsc::sync_channel(1);
        let ring = Arc::clone(&bell);
        std::thread::Builder::new().name("spawner".into()).spawn(move || {
            let task = Task(rustix::thread::gettid().as_raw_nonzero().get());
            let report = |report, command| {
                _ = reporter.send((report, command));
                _ = rustix::io::write(&*ring, &1u64.to_ne_bytes());
            };
            _ = ready.send(prepare().map(|prepared| (task, prepared)));
            for mut command in queue {
                // The command goes back to be dropped. Freeing it here could make malloc open a file while it holds
                // a lock that the listener's thread needs.
                match command.spawn() {
                    Ok(mut child) => {
                        report(Report::Started(Task(child.id() as i32)), Some(command));
                        report(Report::Ended(child.wait()), None);
                    }
                    Err(error) => report(Report::Ended(Err(error)), Some(command)),
                }
            }
        })?;
        let (task, prepared) = prepared.recv().map_err(io::Error::other)??;
        Ok((Spawner { commands, reports, bell, task }, prepared))
    }

    /// Returns at once. The caller must serve the listener until the command has ended.
    pub fn spawn(&self, command: Command) -> io::Result<()> {
        self.commands.send(command).map_err(|_| io::Error::other("the spawning thread has ended"))
    }

    pub fn report(&self) -> Option<Report> {
        rustix::io::read(&*self.bell, &mut [0; 8]).ok()?;
        self.reports.try_recv().ok().map(|(report, _command)| report)
    }
}

impl AsFd for Spawner {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}
