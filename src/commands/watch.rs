//! Each round is a `testimpact run` of its own, so that it can be cancelled whole and leaves nothing behind.

use super::run;
use crate::exit::Exit;
use crate::known::Known;
use crate::ui::{self, FAINT, STRONG};
use crate::workspace::Workspace;
use anyhow::{Result, anyhow};
use notify::{EventKind, RecursiveMode, Watcher};
use rustix::process::{Pid, Signal};
use std::collections::BTreeSet;
use std::io::IsTerminal;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use testimpact_collector::keeper::Keeper;
use testimpact_collector::{Cancel, Group, Inputs, Watched};
use testimpact_schemas::report::Event;

/// A burst of changes has ended when there has been none for this long.
const QUIET: Duration = Duration::from_millis(60);
/// A log that is written all the time must not keep a round from starting.
const LONGEST_BURST: Duration = Duration::from_secs(1);
/// Changes to these stop a round at once. Any other file may be a test's own, which is known only afterwards.
const SOURCES: [&str; 9] = ["rs", "c", "cc", "cpp", "cxx", "h", "hh", "hpp", "cmake"];

#[derive(clap::Args)]
#[group(id = "watch")]
pub struct Args {
    /// Do one round and exit
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    run: run::Args,
}

enum Happening {
    /// With no paths if events were lost.
    Files(Vec<PathBuf>),
    RoundEnded,
    Stop,
}

struct Watch {
    workspace: Workspace,
    inputs: Inputs,
    packages: Vec<PathBuf>,
    watched: Watched,
    watcher: notify::RecommendedWatcher,
    sender: Sender<Happening>,
    happenings: Receiver<Happening>,
    round: Option<Pid>,
    /// Ends the round if we are killed.
    keeper: Keeper,
    stopped: bool,
    /// How many rounds in a row were cancelled, and what changed under the last.
    strikes: u32,
    cancelled_by: BTreeSet<PathBuf>,
}

pub fn run(args: &Args) -> Result<Exit> {
    if args.once {
        return run::run(&args.run);
    }
    let workspace = Workspace::open(&args.run.choice.build)?;
    let (sender, happenings) = mpsc::channel();
    let (files, stop, cancel) = (sender.clone(), sender.clone(), Cancel::on_signals()?);
    let watcher = notify::recommended_watcher(move |event: notify::Result<notify::Event>| match event {
        Ok(event) if matches!(event.kind, EventKind::Access(_)) => {}
        event => _ = files.send(Happening::Files(event.map(|event| event.paths).unwrap_or_default())),
    })?;
    std::thread::spawn(move || {
        cancel.wait();
        _ = stop.send(Happening::Stop);
    });
    let (inputs, packages, watched) = (workspace.unbuilt_inputs(), Vec::new(), Watched::default());
    let mut watch = Watch {
        workspace,
        inputs,
        packages,
        watched,
        watcher,
        sender,
        happenings,
        round: None,
        keeper: Keeper::start()?,
        stopped: false,
        strikes: 0,
        cancelled_by: BTreeSet::new(),
    };
    watch.learn();
    watch.rescan()?;
    let mut changed = BTreeSet::new();
    while !watch.stopped {
        changed = watch.round(&changed)?;
        if changed.is_empty() && !watch.stopped && !ui::style().quiet {
            say!("{FAINT}Watching for changes. Ctrl-C ends.{FAINT:#}");
        }
        while changed.is_empty() && !watch.stopped {
            changed = watch.wait()?;
        }
    }
    Ok(Exit::Success)
}

impl Watch {
    /// A store that cannot be read has just been reported by the round.
    fn learn(&mut self) {
        self.workspace.recorded().into_iter().for_each(|recorded| self.watched.learn(&self.inputs, &recorded.history));
        self.packages = Known::of(&self.workspace.store, &self.workspace.configuration)
            .map(|known| known.outside_packages)
            .unwrap_or_default();
    }

    fn rescan(&mut self) -> Result<BTreeSet<PathBuf>> {
        let mut changed = BTreeSet::new();
        // What appears in a new folder before it is watched is found by looking once more.
        loop {
            let before = std::mem::take(&mut self.watched.folders);
            changed.extend(self.watched.rescan(&self.inputs, &self.packages));
            // A folder that was replaced needs watching anew, and watching one twice does no harm.
            for folder in &self.watched.folders {
                if let Err(notify::Error { kind: notify::ErrorKind::MaxFilesWatch, .. }) =
                    self.watcher.watch(folder, RecursiveMode::NonRecursive)
                {
                    return Err(anyhow!(
                        "the kernel allows too few watches for this project; raise fs.inotify.max_user_watches with sysctl"
                    ));
                }
            }
            if self.watched.folders.is_subset(&before) {
                return Ok(changed);
            }
        }
    }

    /// Waits for the round's end, a signal, or a burst of events. Returns the paths that the burst changed.
    fn wait(&mut self) -> Result<BTreeSet<PathBuf>> {
        let mut burst: Option<Instant> = None;
        while burst.is_none_or(|began| began.elapsed() < LONGEST_BURST) {
            match self.happenings.recv_timeout(if burst.is_some() { QUIET } else { Duration::MAX }) {
                Ok(Happening::Files(paths)) => {
                    if paths.is_empty()
                        || paths.iter().any(|path| self.watched.concerns(path, &self.inputs, &self.packages))
                    {
                        burst.get_or_insert_with(Instant::now);
                    }
                    continue;
                }
                Ok(Happening::RoundEnded) => self.round = None,
                Ok(Happening::Stop) | Err(RecvTimeoutError::Disconnected) => self.stopped = true,
                Err(RecvTimeoutError::Timeout) => {}
            }
            break;
        }
        self.rescan()
    }

    fn announce(&self, changed: &BTreeSet<PathBuf>) {
        let shown =
            |path: &PathBuf| path.strip_prefix(&self.workspace.project.root).unwrap_or(path).display().to_string();
        let paths: Vec<_> = changed.iter().map(shown).collect();
        if std::io::stdout().is_terminal() && !ui::style().json && !paths.is_empty() {
            ui::raw("\x1b[H\x1b[2J");
        }
        if let Some(first) = paths.first() {
            let more = if paths.len() > 1 { format!(" and {} more", paths.len() - 1) } else { String::new() };
            say!("{STRONG}Changed:{STRONG:#} {first}{more}");
            ui::json(&Event::FilesChanged { paths });
        }
    }

    /// Runs one round for `changed`. Returns what changed meanwhile, other than by the round's own doing.
    fn round(&mut self, changed: &BTreeSet<PathBuf>) -> Result<BTreeSet<PathBuf>> {
        self.announce(changed);
        let mut arguments: Vec<_> = std::env::args_os().skip(1).collect();
        arguments.iter_mut().find(|argument| *argument == "watch").into_iter().for_each(|verb| *verb = "run".into());
        let mut child = Command::new("/proc/self/exe")
            .arg0("testimpact")
            .args(arguments)
            .stdin(Stdio::null())
            .process_group(0)
            .spawn()?;
        self.round = Some(Pid::from_child(&child));
        let group = Group(child.id() as i32);
        self.keeper.guard(group);
        let ended = self.sender.clone();
        let waiter = std::thread::spawn(move || child.wait().inspect(|_| _ = ended.send(Happening::RoundEnded)));

        let (mut meanwhile, mut cancelled) = (BTreeSet::new(), false);
        while self.round.is_some() {
            let new = self.wait()?;
            let is_source = |path: &PathBuf| {
                path.ends_with("Cargo.toml")
                    || path.extension().is_some_and(|it| SOURCES.iter().any(|source| it == *source))
            };
            // If one path cancels round after round, a test may be what writes it, so a round is let finish.
            let is_stale = new.iter().any(|path| {
                is_source(path)
                    && !self.watched.is_written_by_round(path)
                    && !(self.cancelled_by.contains(path) && self.strikes > 2)
            });
            if let Some(group) = self.round.filter(|_| (is_stale || self.stopped) && !cancelled) {
                cancelled = true;
                // It may have ended just now.
                _ = rustix::process::kill_process_group(group, Signal::INT);
            }
            meanwhile.extend(new);
        }
        self.keeper.release(group);
        self.strikes = if cancelled { self.strikes + 1 } else { 0 };
        self.cancelled_by = if cancelled { meanwhile.clone() } else { BTreeSet::new() };
        let status = waiter.join().map_err(|_| anyhow!("lost the round's process"))??;
        if status.code() == Some(2) && changed.is_empty() {
            return Err(crate::exit::Usage("the first round could not start".into()).into());
        }
        self.learn();
        meanwhile.extend(self.rescan()?);
        meanwhile.retain(|path| cancelled || !self.watched.is_written_by_round(path));
        Ok(meanwhile)
    }
}
