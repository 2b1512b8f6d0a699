//! The receiving end of a filter. See seccomp_unotify(2).

use crate::event::Event;
use crate::task::{RemoteAddress, Task};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

const SYNC_WAKE_UP: libc::c_ulong = 1;

pub struct Listener(OwnedFd);

/// A system call that waits for an answer.
#[derive(Clone, Copy, Debug)]
pub struct Notification {
    id: u64,
    pub task: Task,
    pub(crate) architecture: u32,
    pub(crate) number: i64,
    pub(crate) arguments: [u64; 6],
    /// Just past the system call instruction.
    pub(crate) resumes_at: RemoteAddress,
}

impl Notification {
    /// What the call is about to do. A call with a bad argument does nothing.
    pub fn events(&self) -> Vec<Event> {
        crate::x86::calls::decode(self)
    }

    fn exec_strings(&self, argument: usize) -> Option<Vec<OsString>> {
        let argument = argument + usize::from(self.number == libc::SYS_execveat);
        self.task.read_strings(RemoteAddress(self.arguments[argument])).ok()
    }

    /// For an exec, the new program's arguments.
    pub fn exec_arguments(&self) -> Option<Vec<OsString>> {
        self.exec_strings(1)
    }

    /// For an exec, the new program's variables.
    pub fn exec_environment(&self) -> Option<Vec<(OsString, OsString)>> {
        let split = |entry: &OsString| {
            let (name, value) = entry.as_bytes().split_at(entry.as_bytes().iter().position(|&byte| byte == b'=')?);
            Some((OsStr::from_bytes(name).to_owned(), OsStr::from_bytes(&value[1..]).to_owned()))
        };
        Some(self.exec_strings(2)?.iter().filter_map(split).collect())
    }
}

/// One of our own threads, whose wait in [`Listener::receive`] another can end.
#[derive(Clone, Copy)]
pub struct Interruptible(Task);

impl Interruptible {
    pub fn this_thread() -> Interruptible {
        extern "C" fn ignore(_: libc::c_int) {}
        // SAFETY: zeros are a valid `sigaction`, with an empty set and no SA_RESTART, and the handler does nothing.
        // Nothing else in this process uses the signal.
        unsafe {
            let mut action = libc::sigaction { sa_sigaction: ignore as *const () as usize, ..std::mem::zeroed() };
            libc::sigaddset(&mut action.sa_mask, libc::SIGURG);
            libc::sigaction(libc::SIGURG, &action, std::ptr::null_mut());
            libc::pthread_sigmask(libc::SIG_UNBLOCK, &action.sa_mask, std::ptr::null_mut());
        }
        Interruptible(Task::current())
    }

    /// It has no effect on a wait that begins later.
    pub fn interrupt(self) {
        // SAFETY: the call takes only numbers, and reaches only a thread of this process.
        unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), self.0.0, libc::SIGURG) };
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Listener {
    pub(crate) fn new(descriptor: OwnedFd) -> Listener {
        Listener(descriptor)
    }

    /// Hands the processor straight over and back, which suits one test. It would crowd many onto one processor.
    /// Kernels before 6.6 refuse, and are only slower.
    pub fn share_processor(&self) {
        // SAFETY: this request takes its flags by value.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP) };
    }

    /// # Safety
    /// `T` must be the structure that `request` reads or writes.
    unsafe fn control<T>(&self, request: libc::Ioctl, argument: &mut T) -> io::Result<i32> {
        loop {
            // SAFETY: the caller vouches for the type, and the reference keeps it valid and writable.
            let result = unsafe { libc::ioctl(self.0.as_raw_fd(), request, std::ptr::from_mut(argument)) };
            let error = io::Error::last_os_error();
            if result >= 0 || error.kind() != io::ErrorKind::Interrupted {
                return if result >= 0 { Ok(result) } else { Err(error) };
            }
        }
    }

    /// Waits for the next call. `None` if its task has died since, or after [`Interruptible::interrupt`].
    pub fn receive(&self) -> Option<Notification> {
        let data = libc::seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
        let mut raw = libc::seccomp_notif { id: 0, pid: 0, flags: 0, data };
        // SAFETY: RECV fills a `seccomp_notif`.
        if unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut raw) } < 0 {
            return None;
        }
        Some(Notification {
            id: raw.id,
            task: Task(raw.pid as i32),
            architecture: raw.data.arch,
            number: raw.data.nr.into(),
            arguments: raw.data.args,
            resumes_at: RemoteAddress(raw.data.instruction_pointer),
        })
    }

    fn answer(&self, call: &Notification, flags: u32) -> io::Result<()> {
        let mut response = libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags };
        // SAFETY: SEND reads a `seccomp_notif_resp`.
        unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response) }.map(drop)
    }

    /// Lets the call go ahead as it was made.
    pub fn resume(&self, call: &Notification) {
        // The only failure is that the task has died.
        _ = self.answer(call, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32);
    }

    /// Returns from the call without making it.
    pub(crate) fn skip(&self, call: &Notification) -> io::Result<()> {
        self.answer(call, 0)
    }

    /// Whether the call still waits, so that its task's id has not passed to another.
    pub(crate) fn is_waiting(&self, call: &Notification) -> bool {
        // SAFETY: ID_VALID reads a `u64`.
        unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut { call.id }) }.is_ok()
    }

    /// Gives the task a copy of `descriptor`, and returns its number there.
    pub(crate) fn lend(&self, call: &Notification, descriptor: BorrowedFd) -> io::Result<i32> {
        let (srcfd, newfd_flags) = (descriptor.as_raw_fd() as u32, libc::O_CLOEXEC as u32);
        let mut request = libc::seccomp_notif_addfd { id: call.id, flags: 0, srcfd, newfd: 0, newfd_flags };
        // SAFETY: ADDFD reads a `seccomp_notif_addfd`.
        unsafe { self.control(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut request) }
    }
}
