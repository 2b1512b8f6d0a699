//! Another process, seen from outside.

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, Signal};
use std::ffi::OsString;
use std::io;
use std::net::SocketAddr;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use testimpact_schemas::probe::PAGE;

/// An address in another process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RemoteAddress(pub u64);

/// A thread, by the kernel's id for it. A process is the task that leads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Task(pub i32);

/// The kernel's `MAX_ARG_STRLEN`.
const ARGUMENT_LIMIT: usize = 128 * 1024;

/// A place in the code, at some depth of calls, where a thread waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rest {
    instruction: u64,
    stack: u64,
}

/// A process group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Group(pub i32);

impl Group {
    fn pid(self) -> Option<Pid> {
        // Group 1 would mean every process.
        Pid::from_raw(self.0.max(0)).filter(|pid| !pid.is_init() && *pid != rustix::process::getpgrp())
    }

    pub fn is_alive(self) -> bool {
        self.pid().is_some_and(|pid| rustix::process::test_kill_process_group(pid) != Err(rustix::io::Errno::SRCH))
    }

    pub fn signal(self, signal: Signal) {
        // It may have ended already.
        _ = self.pid().map(|pid| rustix::process::kill_process_group(pid, signal));
    }
}

impl Task {
    pub(crate) fn current() -> Task {
        Task(rustix::thread::gettid().as_raw_nonzero().get())
    }

    /// A path below its folder in `/proc`.
    pub fn proc(self, name: impl std::fmt::Display) -> PathBuf {
        format!("/proc/{}/{name}", self.0).into()
    }

    pub fn exists(self) -> bool {
        self.proc("stat").exists()
    }

    /// Fills as much of `buffer` as is mapped.
    pub(crate) fn read(self, address: RemoteAddress, buffer: &mut [u8]) -> io::Result<usize> {
        let local = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        let remote = libc::iovec { iov_base: address.0 as *mut _, iov_len: buffer.len() };
        // SAFETY: `local` describes `buffer`, which we may write. `remote` is only an address in the other process.
        let read = unsafe { libc::process_vm_readv(self.0, &local, 1, &remote, 1, 0) };
        usize::try_from(read).map_err(|_| io::Error::last_os_error())
    }

    pub(crate) fn read_path(self, address: RemoteAddress) -> io::Result<PathBuf> {
        Window::<256>::new(self).string(address, libc::PATH_MAX as usize).map(PathBuf::from)
    }

    /// The process that it belongs to, and that process's parent.
    pub fn family(self) -> Option<(Task, Task)> {
        let status = std::fs::read(self.proc("status")).ok()?;
        let field = |name: &[u8]| {
            let value = status.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(name))?;
            str::from_utf8(value).ok()?.trim().parse().ok().map(Task)
        };
        Some((field(b"Tgid:")?, field(b"PPid:")?))
    }

    /// Where the kernel will enter its program, once the loader is done.
    pub fn entry(self) -> io::Result<RemoteAddress> {
        Ok(self.auxiliary([libc::AT_ENTRY])?[0])
    }

    /// Addresses that the kernel gave its program, or 0 for those that it did not.
    pub(crate) fn auxiliary<const N: usize>(self, keys: [u64; N]) -> io::Result<[RemoteAddress; N]> {
        let mut vector = [0; 1024];
        let length = io::Read::read(&mut std::fs::File::open(self.proc("auxv"))?, &mut vector)?;
        let pairs = vector[..length].as_chunks::<8>().0.as_chunks::<2>().0;
        let value = |key| pairs.iter().find(|pair| u64::from_le_bytes(pair[0]) == key).map(|pair| pair[1]);
        let values = keys.map(|key| RemoteAddress(value(key).map_or(0, u64::from_le_bytes)));
        (length > 0).then_some(values).ok_or(io::ErrorKind::NotFound.into())
    }

    pub(crate) fn stack_limit(self) -> Option<u64> {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: with no new limit, the call only fills `limit`.
        (unsafe { libc::prlimit(self.0, libc::RLIMIT_STACK, std::ptr::null(), &mut limit) } == 0)
            .then_some(limit.rlim_cur)
    }

    /// The strings of an array that ends with a null pointer, such as `argv`.
    pub(crate) fn read_strings(self, array: RemoteAddress) -> io::Result<Vec<OsString>> {
        let (mut pointers, mut texts) = (Window::<4096>::new(self), Window::<4096>::new(self));
        let mut strings = Vec::new();
        loop {
            let pointer = pointers.at(RemoteAddress(array.0.wrapping_add(8 * strings.len() as u64)), 8)?;
            match u64::from_le_bytes(*pointer.first_chunk().ok_or(io::ErrorKind::UnexpectedEof)?) {
                0 => return Ok(strings),
                address => strings.push(texts.string(RemoteAddress(address), ARGUMENT_LIMIT)?),
            }
        }
    }

    pub fn signal(self, signal: Signal) {
        // It may have ended already.
        _ = Pid::from_raw(self.0.max(0)).map(|pid| rustix::process::kill_process(pid, signal));
    }

    /// The threads of this process and of its descendants, each with whether it leads its process.
    pub fn with_descendants(self) -> Vec<(Task, bool)> {
        let numbered = |folder: PathBuf| {
            folder
                .read_dir()
                .into_iter()
                .flatten()
                .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok().map(Task))
        };
        let parents: Vec<_> = numbered("/proc".into()).filter_map(Task::family).collect();
        let mut processes = vec![self];
        for index in 0.. {
            let Some(&parent) = processes.get(index) else { break };
            processes.extend(parents.iter().filter(|family| family.1 == parent).map(|family| family.0));
        }
        processes
            .into_iter()
            .flat_map(|process| numbered(process.proc("task")).map(move |thread| (thread, thread == process)))
            .collect()
    }

    /// Where the thread waits, unless it is running.
    pub fn rest(self, leads: bool) -> Option<Rest> {
        let line = std::fs::read_to_string(self.proc("syscall")).ok()?;
        let mut fields =
            line.split_whitespace().rev().map(|field| u64::from_str_radix(field.strip_prefix("0x")?, 16).ok());
        let (instruction, stack) = (fields.next()??, fields.next()??);
        // Threads' stacks all start alike within a page, so that the workers of a pool compare equal.
        Some(Rest { instruction, stack: if leads { stack } else { stack % PAGE } })
    }

    /// The local address of one of its internet sockets.
    pub(crate) fn socket_address(self, descriptor: i32) -> Option<SocketAddr> {
        let process = rustix::process::pidfd_open(Pid::from_raw(self.family()?.0.0)?, PidfdFlags::empty()).ok()?;
        let socket = rustix::process::pidfd_getfd(process, descriptor, PidfdGetfdFlags::empty()).ok()?;
        rustix::net::getsockname(socket).ok()?.try_into().ok()
    }
}

/// The stretch of a task's memory that was read last, as strings tend to lie side by side.
struct Window<const SIZE: usize> {
    task: Task,
    start: RemoteAddress,
    length: usize,
    bytes: [u8; SIZE],
}

impl<const SIZE: usize> Window<SIZE> {
    fn new(task: Task) -> Self {
        Window { task, start: RemoteAddress(0), length: 0, bytes: [0; SIZE] }
    }

    /// The bytes from `address` on: `least` of them, and more if they are at hand.
    fn at(&mut self, address: RemoteAddress, least: usize) -> io::Result<&[u8]> {
        if (address.0.wrapping_sub(self.start.0) as usize).saturating_add(least) > self.length {
            // The next page may not be mapped.
            let wanted = SIZE.min((PAGE - address.0 % PAGE) as usize).max(least);
            (self.start, self.length) = (address, self.task.read(address, &mut self.bytes[..wanted])?);
        }
        Ok(&self.bytes[(address.0 - self.start.0) as usize..self.length])
    }

    fn string(&mut self, address: RemoteAddress, limit: usize) -> io::Result<OsString> {
        let mut text = Vec::new();
        while text.len() <= limit {
            let bytes = self.at(RemoteAddress(address.0.wrapping_add(text.len() as u64)), 1)?;
            let end = bytes.iter().position(|&byte| byte == 0);
            text.extend(&bytes[..end.unwrap_or(bytes.len())]);
            if end.is_some() {
                return Ok(OsString::from_vec(text));
            }
        }
        Err(io::Error::from_raw_os_error(libc::ENAMETOOLONG))
    }
}
