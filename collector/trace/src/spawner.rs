//! A thread that starts processes. A filter belongs to the thread that installs it and cannot be removed, so this
//! thread does nothing else, and another one answers for it. It neither allocates nor frees: see [`crate::launch`].

use crate::filter::{self, Watch};
use crate::launch::{self, Launch, Prepared};
use crate::listener::Listener;
use crate::task::Task;
use rustix::event::{EventfdFlags, eventfd};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::ExitStatus;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, mpsc};

pub enum Report {
    Started(Task),
    /// The process ended, or could not be started.
    Ended(io::Result<ExitStatus>),
}

#[derive(Default)]
struct Letters {
    order: Option<Prepared>,
    /// An order that was carried out, for its sender to free.
    spent: Option<Prepared>,
    started: Option<Task>,
    ended: Option<io::Result<ExitStatus>>,
    dismissed: bool,
}

struct Mailbox {
    letters: Mutex<Letters>,
    ordered: Condvar,
    /// Counts the reports.
    bell: OwnedFd,
}

impl Mailbox {
    fn open(&self) -> MutexGuard<'_, Letters> {
        self.letters.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn next_order(&self) -> Option<Prepared> {
        let letters = self.ordered.wait_while(self.open(), |it| it.order.is_none() && !it.dismissed);
        letters.unwrap_or_else(PoisonError::into_inner).order.take()
    }

    fn report(&self, write: impl FnOnce(&mut Letters)) {
        write(&mut self.open());
        _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    fn serve(&self) {
        while let Some(mut order) = self.next_order() {
            let started = order.start().inspect(|&task| self.report(|it| it.started = Some(task)));
            let status = started.and_then(launch::wait);
            self.report(|it| (it.ended, it.spent) = (Some(status), Some(order)));
        }
    }
}

/// Runs one command at a time. It is readable, for `poll`, while it has a [`Report`].
pub struct Spawner {
    mailbox: Arc<Mailbox>,
    /// The thread itself, whose own calls are not the test's.
    pub task: Task,
}

impl Spawner {
    /// A spawner whose processes wait for the listener at each call that `watch` covers.
    pub fn filtered(watch: Watch) -> io::Result<(Spawner, Listener)> {
        let program = filter::program(watch);
        Spawner::start(move || filter::install(&program).map(Listener::new))
    }

    pub fn unfiltered() -> io::Result<Spawner> {
        Ok(Spawner::start(|| Ok(()))?.0)
    }

    fn start<T: Send + 'static>(prepare: impl Fn() -> io::Result<T> + Send + 'static) -> io::Result<(Spawner, T)> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK | EventfdFlags::SEMAPHORE)?;
        let mailbox = Arc::new(Mailbox { letters: Mutex::default(), ordered: Condvar::new(), bell });
        let (theirs, (ready, prepared)) = (Arc::clone(&mailbox), mpsc::sync_channel(1));
        std::thread::Builder::new().name("spawner".into()).spawn(move || {
            launch::block_signals();
            let task = Task::current();
            let prepared = prepare();
            let is_ready = prepared.is_ok();
            if ready.send(prepared.map(|prepared| (task, prepared))).is_ok() && is_ready {
                theirs.serve();
            }
        })?;
        let (task, prepared) = prepared.recv().map_err(io::Error::other)??;
        Ok((Spawner { mailbox, task }, prepared))
    }

    /// Returns at once. The caller must serve the listener until the command has ended.
    pub fn spawn(&self, launch: Launch) {
        self.mailbox.open().order = Some(launch.prepare());
        self.mailbox.ordered.notify_one();
    }

    pub fn report(&self) -> Option<Report> {
        rustix::io::read(&self.mailbox.bell, &mut [0; 8]).ok()?;
        let mut letters = self.mailbox.open();
        letters.spent = None;
        letters.started.take().map(Report::Started).or_else(|| letters.ended.take().map(Report::Ended))
    }
}

impl Drop for Spawner {
    fn drop(&mut self) {
        self.mailbox.open().dismissed = true;
        self.mailbox.ordered.notify_one();
    }
}

impl AsFd for Spawner {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.mailbox.bell.as_fd()
    }
}
