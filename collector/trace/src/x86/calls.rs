//! The system calls that we pause, and what each means. The filter is built from the same table.

use crate::event::{Access, Endpoint, Event};
use crate::listener::Notification;
use crate::task::{Group, RemoteAddress};
use Access::{Create, CreateFolder, CreateSymlink, Execute, Look, Modify, Move, Remove, Replace};
use libc::*;
use std::ffi::OsStr;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use testimpact_schemas::input::View::{self, Content, Link, Metadata};

pub const ARCHITECTURE: u32 = 0xc000_003e;
/// Calls from here on are newer than this table, or belong to the x32 interface.
pub const FIRST_UNKNOWN: u32 = 470;
pub const EXIT: i64 = SYS_exit_group;
/// The calls that a quiet loader marks.
pub const SEARCHES: [i64; 2] = [SYS_openat, SYS_newfstatat];
const LOADER_FAILED: u32 = 127;
const ARCH_SET_FS: u32 = 0x1002;

/// Which uses of a call are paused. Only the low half of an argument is tested, except by `NotNull`.
pub enum When {
    Always,
    /// Each argument has a value under a mask.
    Masked(&'static [(u32, u32, u32)]),
    OneOf {
        argument: u32,
        values: &'static [u32],
    },
    NotNull {
        argument: u32,
    },
    /// Not the `fstat` of an open descriptor.
    NamesPath {
        flags: u32,
    },
}

type Decode = fn(&Call) -> io::Result<Vec<Event>>;

/// Only the loader passes the obsolete `MAP_DENYWRITE`.
const LOADER: u32 = (MAP_DENYWRITE | MAP_FIXED) as u32;

#[rustfmt::skip]
pub const CALLS: &[(i64, When, Decode)] = &[
    (SYS_openat, When::Always, |c| c.at(0, opening(c.flags(2)))),
    (SYS_newfstatat, When::NamesPath { flags: 3 }, |c| c.at(0, Look(c.view(3)))),
    (SYS_statx, When::NamesPath { flags: 2 }, |c| c.at(0, Look(c.view(2)))),
    (SYS_mmap, When::Masked(&[(3, LOADER, LOADER), (2, PROT_WRITE as u32, PROT_WRITE as u32)]), |c| Ok(c.library_data())),
    (SYS_arch_prctl, When::OneOf { argument: 0, values: &[ARCH_SET_FS] }, |_| Ok(vec![Event::ProgramStarts])),
    (SYS_open, When::Always, |c| c.path(0, opening(c.flags(1)))),
    (SYS_openat2, When::Always, |c| c.at(0, opening(c.word_at(c.0.arguments[2])? as i32))),
    (SYS_creat, When::Always, |c| c.path(0, Replace)),
    (SYS_execve, When::Always, |c| c.path(0, Execute)),
    (SYS_execveat, When::Always, |c| c.at(0, Execute)),
    (SYS_stat, When::Always, |c| c.path(0, Look(Metadata))),
    (SYS_lstat, When::Always, |c| c.path(0, Look(Link))),
    (SYS_access, When::Always, |c| c.path(0, Look(Metadata))),
    (SYS_faccessat, When::Always, |c| c.at(0, Look(Metadata))),
    (SYS_faccessat2, When::Always, |c| c.at(0, Look(c.view(3)))),
    (SYS_readlink, When::Always, |c| c.path(0, Look(Link))),
    (SYS_readlinkat, When::Always, |c| c.at(0, Look(Link))),
    (SYS_chdir, When::Always, |c| c.path(0, Look(Metadata))),
    (SYS_statfs, When::Always, |c| c.path(0, Look(Metadata))),
    (SYS_getxattr, When::Always, |c| c.path(0, Look(Metadata))),
    (SYS_lgetxattr, When::Always, |c| c.path(0, Look(Link))),
    (SYS_listxattr, When::Always, |c| c.path(0, Look(Metadata))),
    (SYS_llistxattr, When::Always, |c| c.path(0, Look(Link))),
    (SYS_inotify_add_watch, When::Always, |c| c.path(1, Look(Metadata))),
    (SYS_name_to_handle_at, When::Always, |c| c.at(0, Look(Link))),
    (SYS_mkdir, When::Always, |c| c.path(0, CreateFolder)),
    (SYS_mkdirat, When::Always, |c| c.at(0, CreateFolder)),
    (SYS_mknod, When::Always, |c| c.path(0, Create)),
    (SYS_mknodat, When::Always, |c| c.at(0, Create)),
    (SYS_symlink, When::Always, |c| c.path(1, CreateSymlink)),
    (SYS_symlinkat, When::Always, |c| c.at(1, CreateSymlink)),
    (SYS_link, When::Always, |c| Ok([c.path(0, Modify(Content))?, c.path(1, Create)?].concat())),
    (SYS_linkat, When::Always, |c| Ok([c.at(0, Modify(Content))?, c.at(2, Create)?].concat())),
    (SYS_rename, When::Always, |c| Ok([c.path(0, Move)?, c.path(1, Replace)?].concat())),
    (SYS_renameat, When::Always, |c| Ok([c.at(0, Move)?, c.at(2, Replace)?].concat())),
    (SYS_renameat2, When::Always, |c| Ok([c.at(0, Move)?, c.at(2, renaming_onto(c.flags(4)))?].concat())),
    (SYS_unlink, When::Always, |c| c.path(0, Remove)),
    (SYS_unlinkat, When::Always, |c| c.at(0, Remove)),
    (SYS_rmdir, When::Always, |c| c.path(0, Remove)),
    (SYS_truncate, When::Always, |c| c.path(0, Modify(Content))),
    (SYS_chmod, When::Always, |c| c.path(0, Modify(Metadata))),
    (SYS_fchmodat, When::Always, |c| c.at(0, Modify(Metadata))),
    (SYS_fchmodat2, When::Always, |c| c.at(0, Modify(Metadata))),
    (SYS_chown, When::Always, |c| c.path(0, Modify(Metadata))),
    (SYS_lchown, When::Always, |c| c.path(0, Modify(Link))),
    (SYS_fchownat, When::Always, |c| c.at(0, Modify(Metadata))),
    (SYS_utime, When::Always, |c| c.path(0, Modify(Metadata))),
    (SYS_utimes, When::Always, |c| c.path(0, Modify(Metadata))),
    (SYS_futimesat, When::Always, |c| c.at(0, Modify(Metadata))),
    (SYS_utimensat, When::NotNull { argument: 1 }, |c| c.at(0, Modify(Metadata))),
    (SYS_setxattr, When::Always, |c| c.path(0, Modify(Metadata))),
    (SYS_lsetxattr, When::Always, |c| c.path(0, Modify(Link))),
    (SYS_removexattr, When::Always, |c| c.path(0, Modify(Metadata))),
    (SYS_lremovexattr, When::Always, |c| c.path(0, Modify(Link))),
    // setxattrat, getxattrat, listxattrat, removexattrat, file_getattr and file_setattr
    (463, When::Always, |c| c.at(0, Modify(Metadata))),
    (464, When::Always, |c| c.at(0, Look(Metadata))),
    (465, When::Always, |c| c.at(0, Look(Metadata))),
    (466, When::Always, |c| c.at(0, Modify(Metadata))),
    (468, When::Always, |c| c.at(0, Look(Metadata))),
    (469, When::Always, |c| c.at(0, Modify(Metadata))),

    (SYS_bind, When::Always, |c| c.endpoint(c.0.arguments[1], c.0.arguments[2], Event::Binds)),
    (SYS_listen, When::Always, |c| Ok(c.own_socket())),
    (SYS_getsockname, When::Always, |c| Ok(c.own_socket())),
    (SYS_connect, When::Always, |c| c.endpoint(c.0.arguments[1], c.0.arguments[2], Event::Connects)),
    (SYS_sendto, When::NotNull { argument: 4 }, |c| c.endpoint(c.0.arguments[4], c.0.arguments[5], Event::Connects)),
    (SYS_sendmsg, When::Always, |c| c.recipients(1)),
    (SYS_sendmmsg, When::Always, |c| c.recipients(c.0.arguments[2].min(1024))),
    (SYS_shmget, When::NotNull { argument: 0 }, |c| Ok(c.system_v())),
    (SYS_msgget, When::NotNull { argument: 0 }, |c| Ok(c.system_v())),
    (SYS_semget, When::NotNull { argument: 0 }, |c| Ok(c.system_v())),
    (SYS_mq_open, When::Always, |c| c.message_queue()),

    (SYS_setsid, When::Always, |c| Ok(vec![Event::NewGroup(Group(c.0.task.0))])),
    (SYS_setpgid, When::Always, |c| Ok(c.new_group())),
    (SYS_exit_group, When::OneOf { argument: 0, values: &[LOADER_FAILED] }, |c| Ok(vec![Event::Exits(c.flags(0) & 0xff)])),

    (SYS_fork, When::Always, sensitive),
    (SYS_clone, When::Masked(&[(0, CLONE_VM as u32, 0)]), sensitive),
    (SYS_alarm, When::Always, sensitive),
    (SYS_setitimer, When::Always, sensitive),
    (SYS_timer_create, When::Always, sensitive),
    (SYS_kill, When::Always, signals),
    (SYS_tgkill, When::Always, signals),
    (SYS_setrlimit, When::Always, sensitive),
    (SYS_prlimit64, When::NotNull { argument: 2 }, sensitive),
    (SYS_mprotect, When::Masked(&[(2, PROT_EXEC as u32, PROT_EXEC as u32)]), sensitive),
    (SYS_prctl, When::OneOf { argument: 0, values: &[PR_GET_SECCOMP as u32, PR_SET_SECCOMP as u32, PR_GET_NO_NEW_PRIVS as u32] }, sensitive),
    (SYS_seccomp, When::Always, |c| c.own_filter()),
    (SYS_ptrace, When::OneOf { argument: 0, values: &[PTRACE_TRACEME, PTRACE_ATTACH, PTRACE_SEIZE] }, |_| Ok(vec![Event::AttachesTracer])),

    (SYS_io_uring_setup, When::Always, |_| unobservable("io_uring")),
    (SYS_open_by_handle_at, When::Always, |_| unobservable("file handles")),
    (SYS_chroot, When::Always, mounts),
    (SYS_pivot_root, When::Always, mounts),
    (SYS_mount, When::Always, mounts),
    (SYS_umount2, When::Always, mounts),
    (SYS_move_mount, When::Always, mounts),
    (SYS_open_tree, When::Always, mounts),
    (467, When::Always, mounts),
    (SYS_setns, When::Always, mounts),
];

pub fn decode(call: &Notification) -> Vec<Event> {
    if call.architecture != ARCHITECTURE {
        return vec![Event::Unobservable("a 32-bit program")];
    }
    let Some((_, _, decode)) = CALLS.iter().find(|it| it.0 == call.number) else {
        return vec![Event::Unobservable("a system call newer than this testimpact")];
    };
    decode(&Call(call)).unwrap_or_else(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => vec![Event::Unobservable("a process whose memory we may not read")],
        _ => Vec::new(),
    })
}

fn sensitive(_: &Call) -> io::Result<Vec<Event>> {
    Ok(vec![Event::Sensitive])
}

fn signals(_: &Call) -> io::Result<Vec<Event>> {
    Ok(vec![Event::Signals])
}

fn unobservable(what: &'static str) -> io::Result<Vec<Event>> {
    Ok(vec![Event::Unobservable(what)])
}

fn mounts(_: &Call) -> io::Result<Vec<Event>> {
    unobservable("mounts or namespaces of its own")
}

fn opening(flags: i32) -> Access {
    let has = |flag: i32| flags & flag == flag;
    match flags & O_ACCMODE {
        _ if has(O_PATH) || has(O_TMPFILE) => Look(if has(O_NOFOLLOW) { Link } else { Metadata }),
        _ if has(O_CREAT | O_EXCL) => Create,
        _ if has(O_CREAT | O_TRUNC) => Replace,
        O_RDONLY if !has(O_CREAT) && !has(O_TRUNC) => Look(Content),
        O_WRONLY if has(O_CREAT) => Access::Append,
        _ => Modify(Content),
    }
}

fn renaming_onto(flags: i32) -> Access {
    match flags as u32 {
        RENAME_NOREPLACE => Create,
        RENAME_EXCHANGE => Move,
        _ => Replace,
    }
}

pub struct Call<'a>(&'a Notification);

impl Call<'_> {
    fn flags(&self, argument: usize) -> i32 {
        self.0.arguments[argument] as i32
    }

    fn view(&self, flags: usize) -> View {
        if self.flags(flags) & AT_SYMLINK_NOFOLLOW != 0 { Link } else { Metadata }
    }

    fn word_at(&self, address: u64) -> io::Result<u64> {
        let mut word = [0; 8];
        self.0.task.read(RemoteAddress(address), &mut word)?;
        Ok(u64::from_le_bytes(word))
    }

    fn absolute(&self, folder: i32, path: PathBuf) -> io::Result<PathBuf> {
        let whole = match folder {
            _ if path.is_absolute() => path,
            AT_FDCWD => std::fs::read_link(self.0.task.proc("cwd"))?.join(path),
            _ => std::fs::read_link(self.0.task.proc(format_args!("fd/{folder}")))?.join(path),
        };
        let text = whole.as_os_str().as_bytes();
        let is_tidy = text.split(|&byte| byte == b'/').skip(1).all(|part| !matches!(part, b"" | b"."));
        Ok(if is_tidy { whole } else { whole.components().collect() })
    }

    fn named(&self, folder: i32, argument: usize, access: Access) -> io::Result<Vec<Event>> {
        let path = self.0.task.read_path(RemoteAddress(self.0.arguments[argument]))?;
        // A descriptor of a pipe or socket has a name that is no path.
        let path = Some(self.absolute(folder, path)?).filter(|path| path.is_absolute());
        Ok(path.map(|path| Event::Path(access, path)).into_iter().collect())
    }

    fn path(&self, argument: usize, access: Access) -> io::Result<Vec<Event>> {
        self.named(AT_FDCWD, argument, access)
    }

    /// A folder's descriptor in argument `folder`, and a path in the next.
    fn at(&self, folder: usize, access: Access) -> io::Result<Vec<Event>> {
        self.named(self.flags(folder), folder + 1, access)
    }

    fn library_data(&self) -> Vec<Event> {
        let [address, _, _, _, _, offset] = self.0.arguments;
        vec![Event::LibraryData { descriptor: self.flags(4), offset, address: RemoteAddress(address) }]
    }

    fn endpoint(&self, address: u64, length: u64, event: fn(Endpoint) -> Event) -> io::Result<Vec<Event>> {
        let mut raw = [0; 128];
        let length = (length as u32 as usize).min(raw.len());
        self.0.task.read(RemoteAddress(address), &mut raw[..length])?;
        let port = u16::from_be_bytes([raw[2], raw[3]]);
        let name = raw.get(2..length).unwrap_or_default();
        let endpoint = match i32::from(u16::from_le_bytes([raw[0], raw[1]])) {
            AF_INET => Endpoint::Network(SocketAddr::from((Ipv4Addr::new(raw[4], raw[5], raw[6], raw[7]), port))),
            AF_INET6 => {
                let ip = Ipv6Addr::from(std::array::from_fn::<u8, 16, _>(|index| raw[8 + index]));
                Endpoint::Network(SocketAddr::new(ip.to_canonical(), port))
            }
            AF_UNIX if name.first().is_some_and(|&first| first != 0) => {
                let path = name.split(|&byte| byte == 0).next().unwrap_or_default();
                Endpoint::Path(self.absolute(AT_FDCWD, OsStr::from_bytes(path).into())?)
            }
            AF_UNIX if !name.is_empty() => Endpoint::Named(format!("@{}", name[1..].escape_ascii())),
            // Netlink reaches the kernel, which counts as the machine.
            AF_UNSPEC | AF_UNIX | AF_NETLINK => return Ok(Vec::new()),
            family => Endpoint::Named(format!("socket family {family}")),
        };
        Ok(vec![event(endpoint)])
    }

    fn recipients(&self, messages: u64) -> io::Result<Vec<Event>> {
        let mut events = Vec::new();
        for header in (0..messages).map(|index| self.0.arguments[1].wrapping_add(index * size_of::<mmsghdr>() as u64)) {
            if let name @ 1.. = self.word_at(header)? {
                events.extend(self.endpoint(name, self.word_at(header.wrapping_add(8))?, Event::Connects)?);
            }
        }
        Ok(events)
    }

    fn own_socket(&self) -> Vec<Event> {
        self.0
            .task
            .socket_address(self.flags(0))
            .map(|address| Event::Listens(Endpoint::Network(address)))
            .into_iter()
            .collect()
    }

    fn system_v(&self) -> Vec<Event> {
        vec![Event::Connects(Endpoint::Named(format!("System V key {:#x}", self.flags(0))))]
    }

    fn message_queue(&self) -> io::Result<Vec<Event>> {
        let name = self.0.task.read_path(RemoteAddress(self.0.arguments[0]))?;
        Ok(vec![Event::Connects(Endpoint::Named(format!("message queue {}", name.display())))])
    }

    fn new_group(&self) -> Vec<Event> {
        let (process, group) = (if self.flags(0) == 0 { self.0.task.0 } else { self.flags(0) }, self.flags(1));
        // Joining a group that exists makes no new one.
        if group == 0 || group == process { vec![Event::NewGroup(Group(process))] } else { Vec::new() }
    }

    fn own_filter(&self) -> io::Result<Vec<Event>> {
        let listens = self.flags(0) as u32 == SECCOMP_SET_MODE_FILTER
            && self.0.arguments[1] & SECCOMP_FILTER_FLAG_NEW_LISTENER != 0;
        if listens { unobservable("a seccomp listener of its own") } else { sensitive(self) }
    }
}
