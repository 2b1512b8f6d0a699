//! Another process, seen from outside.

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, Signal};
use std::ffi::{OsStr, OsString};
use std::io;
use std::net::SocketAddr;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use testimpact_schemas::probe::PAGE;

/// An address in another process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RemoteAddress(pub u64);

/// A thread, by the kernel's id for it. A process is the task that leads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Task(pub i32);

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

    pub(crate) fn read_path(self, mut address: RemoteAddress) -> io::Result<PathBuf> {
        let mut path = Vec::new();
        let mut buffer = [0; 256];
        while path.len() <= libc::PATH_MAX as usize {
            // The next page may not be mapped.
            let wanted = buffer.len().min((PAGE - address.0 % PAGE) as usize);
            let read = self.read(address, &mut buffer[..wanted])?;
            let end = buffer[..read].iter().position(|&byte| byte == 0);
            path.extend(&buffer[..end.unwrap_or(read)]);
            if end.is_some() {
                return Ok(OsString::from_vec(path).into());
            }
            address.0 += read as u64;
        }
        Err(io::Error::from_raw_os_error(libc::ENAMETOOLONG))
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
        let mut vector = [0; 1024];
        let length = io::Read::read(&mut std::fs::File::open(self.proc("auxv"))?, &mut vector)?;
        let words = vector[..length].as_chunks::<8>().0;
        let entry = words.as_chunks::<2>().0.iter().find(|pair| u64::from_le_bytes(pair[0]) == libc::AT_ENTRY);
        entry.map(|pair| RemoteAddress(u64::from_le_bytes(pair[1]))).ok_or(io::ErrorKind::NotFound.into())
    }

    fn strings(self, file: &str) -> io::Result<Vec<OsString>> {
        let bytes = std::fs::read(self.proc(file))?;
        let strings = bytes.strip_suffix(b"\0").into_iter().flat_map(|it| it.split(|&byte| byte == 0));
        Ok(strings.map(|it| OsStr::from_bytes(it).to_owned()).collect())
    }

    pub fn arguments(self) -> io::Result<Vec<OsString>> {
        self.strings("cmdline")
    }

    /// The variables that its program started with.
    pub fn environment(self) -> io::Result<Vec<(OsString, OsString)>> {
        let split = |entry: &OsString| {
            let (name, value) = entry.as_bytes().split_at(entry.as_bytes().iter().position(|&byte| byte == b'=')?);
            Some((OsStr::from_bytes(name).to_owned(), OsStr::from_bytes(&value[1..]).to_owned()))
        };
        Ok(self.strings("environ")?.iter().filter_map(split).collect())
    }

    /// The local address of one of its internet sockets.
    pub(crate) fn socket_address(self, descriptor: i32) -> Option<SocketAddr> {
        let process = rustix::process::pidfd_open(Pid::from_raw(self.family()?.0.0)?, PidfdFlags::empty()).ok()?;
        let socket = rustix::process::pidfd_getfd(process, descriptor, PidfdGetfdFlags::empty()).ok()?;
        rustix::net::getsockname(socket).ok()?.try_into().ok()
    }
}
