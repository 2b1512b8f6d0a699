//! The conversation with `serve`. The server holds the answers of calls that found nothing to run, each with the proof
//! that it still stands. Every other call is worked out by its caller, so the answers are the same without it.

use crate::workspace::{Current, Recorded, Workspace};
use serde::{Deserialize, Serialize};
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;
use testimpact_collector::{Stillness, with_short_path};
use testimpact_schemas::file::{self, Stored};
use testimpact_schemas::{Digest, Hasher};

/// A server that is stuck costs a caller no more than this.
pub const PATIENCE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct NothingToRun {
    pub total: usize,
    pub seconds_saved: f64,
}

#[derive(Serialize, Deserialize)]
pub enum Message {
    Ask(Digest),
    Keep(Digest, NothingToRun, Stillness),
    Answer(Option<NothingToRun>),
}

impl Stored for Message {
    const KIND: &'static [u8; 4] = b"WARM";
}

pub fn socket(workspace: &Workspace) -> PathBuf {
    workspace.store.folder.join("serve/socket")
}

pub fn is_own_user(stream: &UnixStream) -> bool {
    rustix::net::sockopt::socket_peercred(stream).is_ok_and(|peer| peer.uid == rustix::process::geteuid())
}

pub fn send(mut stream: &UnixStream, message: &Message) -> io::Result<()> {
    stream.set_write_timeout(Some(PATIENCE))?;
    stream.write_all(&file::seal(message))?;
    stream.shutdown(std::net::Shutdown::Write)
}

pub fn receive(stream: &UnixStream) -> Option<Message> {
    let mut bytes = Vec::new();
    stream.set_read_timeout(Some(PATIENCE)).ok()?;
    stream.take(file::SIZE_LIMIT as u64).read_to_end(&mut bytes).ok()?;
    file::unseal(&bytes).ok()
}

/// A digest of everything about this call: our own program, the arguments, the folder and the environment.
fn question() -> Digest {
    let mut variables: Vec<_> = std::env::vars_os().filter(|(name, _)| name != "_" && name != "OLDPWD").collect();
    variables.sort();
    let program = std::fs::metadata("/proc/self/exe").and_then(|program| Ok((program.len(), program.modified()?))).ok();
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    Hasher::default().bytes(format!("{:?}", (program, arguments, std::env::current_dir().ok(), variables))).finish()
}

pub struct Server<'a>(&'a Workspace);

impl<'a> Server<'a> {
    pub fn of(workspace: &'a Workspace) -> Option<Server<'a>> {
        socket(workspace).exists().then_some(Server(workspace))
    }

    fn tell(&self, message: &Message) -> Option<Message> {
        let stream = with_short_path(&socket(self.0), UnixStream::connect).ok().filter(is_own_user)?;
        send(&stream, message).ok()?;
        receive(&stream)
    }

    pub fn ask(&self) -> Option<NothingToRun> {
        if let Message::Answer(answer) = self.tell(&Message::Ask(question()))? { answer } else { None }
    }

    pub fn keep(&self, answer: NothingToRun, current: &Current, recorded: &Recorded) -> Option<()> {
        let tables = recorded.history.tables.values().map(|tables| tables.inputs.get()).collect::<Option<Vec<_>>>()?;
        let inputs = tables.into_iter().flatten().map(|entry| &entry.0);
        let state = ["impacts", "plan", "open"].map(|folder| self.0.store.folder.join(folder));
        let settings = self.0.project.root.join(testimpact_schemas::settings::FILE_NAME);
        let stillness = Stillness::take(
            &current.inputs,
            current.consulted.as_ref()?,
            inputs,
            &[&state[..], &[settings]].concat(),
            current.started,
        )?;
        self.tell(&Message::Keep(question(), answer, stillness)).map(drop)
    }
}
