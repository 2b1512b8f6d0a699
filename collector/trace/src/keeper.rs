//! A small process that outlives us when it has to. If we are killed, it ends the tests that were running. If a test
//! leaves a daemon behind, it answers that daemon's paused calls, which would otherwise fail, until the daemon exits.

use crate::listener::Listener;
use crate::task::{Group, Task};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage};
use rustix::process::Signal;
use std::collections::HashSet;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};

/// The argument that makes our own program call [`serve`].
pub const ARGUMENT: &str = "__keep";

const GUARD: i32 = 0;
const RELEASE: i32 = 1;
const LISTENER: i32 = 2;
const PIPE: i32 = 3;

pub struct Keeper {
    socket: OwnedFd,
    process: Option<Child>,
    has_daemons: AtomicBool,
}

impl Keeper {
    pub fn start() -> io::Result<Keeper> {
        Keeper::spawn(None)
    }

    /// Makes the folder `scratch`, which the keeper removes when it ends. The keeper comes first, so that no kill can
    /// leave the folder behind.
    pub fn with_scratch(scratch: &Path) -> io::Result<Keeper> {
        if scratch.symlink_metadata().is_ok() {
            return Err(io::ErrorKind::AlreadyExists.into());
        }
        let mut keeper = Keeper::spawn(Some(scratch))?;
        // Whatever is there is not ours to remove.
        std::fs::create_dir(scratch).inspect_err(|_| _ = keeper.process.as_mut().map(Child::kill))?;
        Ok(keeper)
    }

    fn spawn(scratch: Option<&Path>) -> io::Result<Keeper> {
        let (socket, theirs) =
            net::socketpair(net::AddressFamily::UNIX, net::SocketType::SEQPACKET, net::SocketFlags::CLOEXEC, None)?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("testimpact").arg(ARGUMENT).args(scratch).current_dir("/").process_group(0);
        let process = command.stdin(theirs).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        Ok(Keeper { socket, process: Some(process), has_daemons: AtomicBool::new(false) })
    }

    fn send(&self, kind: i32, number: i32, descriptors: &[BorrowedFd]) {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            self.has_daemons.store(true, Ordering::Relaxed);
            control.push(SendAncillaryMessage::ScmRights(descriptors));
        }
        let message = [kind.to_ne_bytes(), number.to_ne_bytes()];
        // If somebody killed the keeper, the tests can still run.
        _ = net::sendmsg(&self.socket, &[IoSlice::new(message.as_flattened())], &mut control, net::SendFlags::NOSIGNAL);
    }

    /// Has `group` killed if we end before releasing it.
    pub fn guard(&self, group: Group) {
        self.send(GUARD, -group.0, &[]);
    }

    pub fn release(&self, group: Group) {
        self.send(RELEASE, -group.0, &[]);
    }

    /// As [`Keeper::guard`], for a process and its descendants.
    pub fn guard_process(&self, process: Task) {
        self.send(GUARD, process.0, &[]);
    }

    pub fn release_process(&self, process: Task) {
        self.send(RELEASE, process.0, &[]);
    }

    pub fn adopt_listener(&self, listener: Listener) {
        self.send(LISTENER, 0, &[listener.as_fd()]);
    }

    /// Keeps reading a pipe that a daemon still writes to.
    pub fn adopt_pipe(&self, pipe: BorrowedFd) {
        self.send(PIPE, 0, &[pipe]);
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        _ = net::shutdown(&self.socket, net::Shutdown::Both);
        let Some(mut process) = self.process.take() else { return };
        if *self.has_daemons.get_mut() {
            std::thread::spawn(move || process.wait());
        } else {
            _ = process.wait();
        }
    }
}

enum Source {
    Parent(OwnedFd),
    Listener(Listener),
    Pipe(OwnedFd),
}

impl AsFd for Source {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Source::Parent(descriptor) | Source::Pipe(descriptor) => descriptor.as_fd(),
            Source::Listener(listener) => listener.as_fd(),
        }
    }
}

/// As `kill` takes them: a group's id is negative.
type Guarded = HashSet<i32>;

fn kill(id: i32) {
    if id < 0 {
        return Group(-id).signal(Signal::KILL);
    }
    let processes = Task(id).with_descendants().into_iter().filter(|(_, leads)| *leads);
    processes.for_each(|(process, _)| process.signal(Signal::KILL));
}

/// The keeper's own main function.
pub fn serve(scratch_folder: Option<&Path>) -> io::Result<()> {
    let mut sources = vec![Source::Parent(io::stdin().as_fd().try_clone_to_owned()?)];
    let mut guarded = Guarded::new();
    let mut scratch = vec![0; 1 << 16];
    while !sources.is_empty() {
        let mut polled: Vec<_> = sources.iter().map(|source| PollFd::new(source, PollFlags::IN)).collect();
        rustix::io::retry_on_intr(|| poll(&mut polled, None))?;
        let mut ready = polled.iter().map(PollFd::revents).collect::<Vec<_>>().into_iter();
        let mut adopted = Vec::new();
        sources.retain(|source| match (source, ready.next().unwrap_or(PollFlags::empty())) {
            (_, flags) if flags.is_empty() => true,
            (Source::Listener(listener), flags) => {
                let call = flags.contains(PollFlags::IN).then(|| listener.receive());
                call.inspect(|call| call.iter().for_each(|call| listener.resume(call))).is_some()
            }
            (Source::Pipe(pipe), _) => rustix::io::read(pipe, &mut scratch[..]) != Ok(0),
            (Source::Parent(socket), _) => {
                let alive = obey(socket, &mut guarded, &mut adopted);
                if !alive {
                    guarded.drain().for_each(kill);
                }
                alive
            }
        });
        sources.extend(adopted);
    }
    scratch_folder.map_or(Ok(()), remove_tree)
}

/// Removes a folder, even if a test made parts of it read-only or killed tests are still writing their last.
fn remove_tree(top: &Path) -> io::Result<()> {
    use std::os::unix::fs::PermissionsExt;
    std::fs::remove_dir_all(top).or_else(|_| {
        std::thread::sleep(std::time::Duration::from_millis(20));
        let mut folders = vec![top.to_owned()];
        while let Some(folder) = folders.pop() {
            std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o700))?;
            folders.extend(
                folder
                    .read_dir()?
                    .flatten()
                    .filter(|it| it.file_type().is_ok_and(|kind| kind.is_dir()))
                    .map(|it| it.path()),
            );
        }
        std::fs::remove_dir_all(top)
    })
}

/// Handles one message, and says whether more can come.
fn obey(socket: &OwnedFd, guarded: &mut Guarded, adopted: &mut Vec<Source>) -> bool {
    let mut message = [[0; 4]; 2];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received =
        net::recvmsg(socket, &mut [IoSliceMut::new(message.as_flattened_mut())], &mut control, net::RecvFlags::empty());
    if !received.is_ok_and(|it| it.bytes > 0) {
        return false;
    }
    let descriptor = control
        .drain()
        .find_map(|it| if let RecvAncillaryMessage::ScmRights(mut all) = it { all.next() } else { None });
    match message.map(i32::from_ne_bytes) {
        [GUARD, id] => _ = guarded.insert(id),
        [RELEASE, id] => _ = guarded.remove(&id),
        [LISTENER, _] => adopted.extend(descriptor.map(|it| Source::Listener(Listener::new(it)))),
        _ => adopted.extend(descriptor.map(Source::Pipe)),
    }
    true
}
