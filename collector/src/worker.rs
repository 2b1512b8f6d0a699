//! Runs one command at a time to its end: answers its paused calls, gathers its output, and enforces its time limit.

use crate::cancel::Cancel;
use crate::foreground::wait_for;
use crate::lent::Unused;
use crate::observer::explain_refusal;
use crate::output::Captured;
use crate::session::Session;
use rustix::event::PollFlags;
use rustix::process::Signal;
use std::io::{self, PipeReader};
use std::os::fd::AsFd;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};
use testimpact_harness::LimitAfterMatch;
use testimpact_schemas::input::Claim;
use testimpact_trace::keeper::Keeper;
use testimpact_trace::{Group, Launch, Listener, Report, Spawner, Watch};

/// How long a test that is being stopped gets to clean up.
const GRACE: Duration = Duration::from_millis(700);
/// How long the children of a finished test get to follow it, before they count as daemons.
const LINGER: Duration = Duration::from_millis(20);

pub struct Limits {
    pub timeout: Option<Duration>,
    pub after_match: Option<LimitAfterMatch>,
    pub slow_after: Duration,
    pub output_bytes: usize,
}

#[derive(Debug)]
pub enum End {
    Exited(ExitStatus),
    NotStarted(io::Error),
    TimedOut,
    Cancelled,
}

pub struct Attempt {
    pub end: End,
    pub output: Vec<u8>,
    pub duration: Duration,
    pub left_daemon: bool,
}

pub enum Notice {
    Slow(Duration),
    Claimed(Claim),
}

pub struct Worker<'a> {
    keeper: &'a Keeper,
    cancel: &'a Cancel,
    /// One filter serves all of a worker's tests, until one leaves a daemon behind.
    filtered: Option<(Spawner, Listener)>,
    unfiltered: Option<Spawner>,
    buffer: Vec<u8>,
    pub folders: Unused,
}

impl<'a> Worker<'a> {
    pub fn new(keeper: &'a Keeper, cancel: &'a Cancel) -> Worker<'a> {
        Worker {
            keeper,
            cancel,
            filtered: None,
            unfiltered: None,
            buffer: vec![0; 1 << 16],
            folders: Unused::default(),
        }
    }

    /// Gets ready to observe, or says why the kernel will not let us.
    pub fn prepare(&mut self) -> Result<(), String> {
        if self.filtered.is_none() {
            let filtered = Spawner::filtered(Watch::Inputs).map_err(|error| explain_refusal(&error))?;
            self.filtered.insert(filtered).1.share_processor();
        }
        Ok(())
    }

    /// Runs `command` in a process group of its own, observed if there is a `session` and [`Worker::prepare`] succeeded.
    pub fn run(
        &mut self,
        command: &Command,
        mut session: Option<&mut Session>,
        limits: &Limits,
        notice: &mut dyn FnMut(Notice),
    ) -> io::Result<Attempt> {
        let (spawner, listener) = match (&self.filtered, &mut self.unfiltered) {
            (Some((spawner, listener)), _) if session.is_some() => (spawner, Some(listener)),
            (_, Some(spawner)) => (&*spawner, None),
            (_, empty) => (&*empty.insert(Spawner::unfiltered()?), None),
        };
        let (reader, writer) = io::pipe()?;
        rustix::fs::fcntl_setfl(&reader, rustix::fs::OFlags::NONBLOCK)?;
        let started = Instant::now();
        match Launch::new(command) {
            Ok(launch) => spawner.spawn(launch.apart(writer.into())?),
            Err(error) => {
                let end = End::NotStarted(error);
                return Ok(Attempt { end, output: Vec::new(), duration: Duration::ZERO, left_daemon: false });
            }
        }

        let mut pipe = Some(reader);
        let mut output = Captured::new(limits.output_bytes);
        let mut groups = Vec::new();
        let (mut timeout, mut awaited) = (limits.timeout, limits.after_match.as_ref());
        let mut next_notice = limits.slow_after;
        let mut stopping: Option<(End, Instant)> = None;
        let mut ended: Option<(End, Duration)> = None;
        let left_daemon = loop {
            let elapsed = started.elapsed();
            if stopping.is_none() && !groups.is_empty() {
                let timed_out = ended.is_none() && timeout.is_some_and(|limit| elapsed >= limit);
                if timed_out || (ended.is_none() && self.cancel.is_set()) {
                    groups.iter().for_each(|group: &Group| group.signal(Signal::TERM));
                    stopping = Some((if timed_out { End::TimedOut } else { End::Cancelled }, Instant::now() + GRACE));
                }
            }
            if stopping.as_ref().is_some_and(|(_, deadline)| ended.is_some() || Instant::now() >= *deadline) {
                groups.iter().for_each(|group| group.signal(Signal::KILL));
            }
            let wait = match &ended {
                Some(_) if !groups.iter().any(|group| group.is_alive()) => break false,
                Some((_, at)) if elapsed >= *at + LINGER => break true,
                Some(_) => Duration::from_millis(1),
                None if stopping.is_some() => Duration::from_millis(20),
                None => {
                    if elapsed >= next_notice {
                        notice(Notice::Slow(next_notice));
                        next_notice += limits.slow_after;
                    }
                    timeout.map_or(next_notice, |limit| limit.min(next_notice)).saturating_sub(elapsed)
                }
            };
            let can_cancel = stopping.is_none() && ended.is_none() && !groups.is_empty();
            let sources = [
                listener.map(AsFd::as_fd),
                pipe.as_ref().map(AsFd::as_fd),
                Some(spawner.as_fd()),
                can_cancel.then(|| self.cancel.as_fd()),
            ];
            let [calls, printed, reported, _] = wait_for(sources, Some(wait))?;
            if let Some((listener, session)) =
                listener.zip(session.as_deref_mut()).filter(|_| calls.contains(PollFlags::IN))
                && let Some(call) = listener.receive()
            {
                let events = if call.task == spawner.task { Vec::new() } else { call.events() };
                // Once the call has gone ahead, a rival could fail and end before we had told of the claim.
                session.handle_then(listener, &call, events, |session| {
                    session.new_claims.drain(..).for_each(|claim| notice(Notice::Claimed(claim)))
                });
                groups.extend(session.groups.drain(..).inspect(|&group| self.keeper.guard(group)));
            }
            if !printed.is_empty() {
                let searched = output.head().len();
                read_some(&mut pipe, &mut self.buffer, &mut output);
                if let Some(matched) = awaited.take_if(|it| it.starts(output.head(), searched)) {
                    timeout = Some(started.elapsed() + matched.limit);
                }
            }
            match (!reported.is_empty()).then(|| spawner.report()).flatten() {
                Some(Report::Started(task)) if !groups.contains(&Group(task.0)) => {
                    self.keeper.guard(Group(task.0));
                    groups.push(Group(task.0));
                }
                Some(Report::Ended(status)) => {
                    ended = Some((status.map_or_else(End::NotStarted, End::Exited), started.elapsed()))
                }
                _ => {}
            }
        };
        // A daemon can write for ever, so only a pipe's worth is read.
        for _ in 0..17 {
            if !read_some(&mut pipe, &mut self.buffer, &mut output) {
                break;
            }
        }
        groups.into_iter().for_each(|group| self.keeper.release(group));
        if left_daemon {
            pipe.iter().for_each(|pipe| self.keeper.adopt_pipe(pipe.as_fd()));
            if let Some((_, listener)) = self.filtered.take_if(|_| session.is_some()) {
                self.keeper.adopt_listener(listener);
            }
        }
        let (end, duration) = ended.expect("the loop ends only after the command has");
        Ok(Attempt {
            end: stopping.map_or(end, |stopping| stopping.0),
            output: output.into_bytes(),
            duration,
            left_daemon,
        })
    }
}

/// Says whether there may be more to read at once. At the end of the output, `pipe` is dropped.
fn read_some(pipe: &mut Option<PipeReader>, buffer: &mut [u8], output: &mut Captured) -> bool {
    match pipe.as_ref().map(|pipe| rustix::io::read(pipe, &mut *buffer)) {
        Some(Ok(0)) => *pipe = None,
        Some(Ok(length)) => {
            output.push(&buffer[..length]);
            return true;
        }
        _ => {}
    }
    false
}
