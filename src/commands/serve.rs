use crate::args::BuildArgs;
use crate::exit::Exit;
use crate::ui;
use crate::warm::{self, Message, NothingToRun};
use crate::workspace::Workspace;
use anyhow::{Result, anyhow};
use rustix::event::{PollFd, PollFlags, poll};
use std::collections::VecDeque;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use testimpact_collector::{Cancel, Stillness, with_short_path};
use testimpact_schemas::Digest;
use testimpact_schemas::settings::Seconds;

const MOST_ANSWERS: usize = 32;

#[derive(clap::Args)]
pub struct Args {
    /// Exit after this long without a call
    #[arg(long, value_name = "SECONDS", default_value = "1800", env = "TESTIMPACT_IDLE")]
    idle: Seconds,
}

/// `None` if another server has the socket. The lock lasts as long as the file.
fn listen(path: &Path) -> io::Result<Option<(UnixListener, std::fs::File)>> {
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder)?;
    std::fs::set_permissions(folder, PermissionsExt::from_mode(0o700))?;
    let lock = std::fs::File::open(folder)?;
    if lock.try_lock().is_err() {
        return Ok(None);
    }
    // A server that was killed leaves its socket behind.
    _ = std::fs::remove_file(path);
    let listener = with_short_path(path, UnixListener::bind)?;
    std::fs::set_permissions(path, PermissionsExt::from_mode(0o600))?;
    Ok(Some((listener, lock)))
}

pub fn run(args: &Args) -> Result<Exit> {
    let workspace = Workspace::open(&BuildArgs::default())?;
    workspace.store.create()?;
    let (path, cancel) = (warm::socket(&workspace), Cancel::on_signals()?);
    let Some((listener, _lock)) =
        listen(&path).map_err(|error| anyhow!("cannot listen at {}: {error}", path.display()))?
    else {
        ui::note("this project has a server already");
        return Ok(Exit::Success);
    };
    ui::note(format_args!(
        "serving {} until it has been idle for {}",
        workspace.project.root.display(),
        ui::duration(args.idle.0.as_secs_f64())
    ));
    let mut answers = VecDeque::new();
    loop {
        let mut sources = [PollFd::new(&listener, PollFlags::IN), PollFd::new(&cancel, PollFlags::IN)];
        let ready = rustix::io::retry_on_intr(|| poll(&mut sources, args.idle.0.try_into().ok().as_ref()))?;
        if ready == 0 || cancel.is_set() {
            // Somebody may have removed the whole store.
            _ = std::fs::remove_file(path);
            return Ok(Exit::Success);
        }
        if let Some((stream, _)) = listener.accept().ok().filter(|(stream, _)| warm::is_own_user(stream)) {
            answer(&stream, &mut answers);
        }
    }
}

fn answer(stream: &UnixStream, answers: &mut VecDeque<(Digest, NothingToRun, Stillness)>) {
    let answer = match warm::receive(stream) {
        Some(Message::Ask(question)) => {
            answers.iter().find(|known| known.0 == question && known.2.holds()).map(|known| known.1)
        }
        Some(Message::Keep(question, answer, stillness)) => {
            answers.retain(|known| known.0 != question);
            answers.push_front((question, answer, stillness));
            answers.truncate(MOST_ANSWERS);
            None
        }
        _ => None,
    };
    // A caller that has given up works it out itself.
    _ = warm::send(stream, &Message::Answer(answer));
}
