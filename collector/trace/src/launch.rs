//! Starts a process without allocating or locking. A filtered thread can be paused in any call, and the thread that
//! would answer needs malloc's locks too; `std::process::Command` holds them while it forks.

use crate::task::Task;
use libc::{c_char, c_int, c_void};
use rustix::process::{Pid, WaitOptions};
use std::ffi::{CStr, CString, OsStr};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicI32, Ordering};

const SHELL: &CStr = c"/bin/sh";

/// The descriptors that we were started with, which are the only ones without `FD_CLOEXEC`. Sorted.
static INHERITED: LazyLock<Vec<u32>> = LazyLock::new(|| {
    let entries = Path::new("/proc/self/fd").read_dir().into_iter().flatten();
    let numbers = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse::<u32>().ok());
    // SAFETY: F_GETFD only reads a flag, and fails for a descriptor that has been closed since.
    let is_inherited = |&number: &u32| number > 2 && unsafe { libc::fcntl(number as c_int, libc::F_GETFD) } == 0;
    let mut inherited: Vec<_> = numbers.filter(is_inherited).collect();
    inherited.sort_unstable();
    inherited
});

/// A command in the form that the kernel takes.
pub struct Launch {
    /// The paths to try, as `execvp` would.
    programs: Vec<CString>,
    arguments: Vec<CString>,
    variables: Vec<CString>,
    folder: Option<CString>,
    /// Its input and output, if it is to run apart from our terminal, in a process group of its own.
    streams: Option<[OwnedFd; 2]>,
}

fn terminated(text: impl AsRef<OsStr>) -> io::Result<CString> {
    Ok(CString::new(text.as_ref().as_bytes())?)
}

impl Launch {
    /// Takes the command's program, arguments and folder. Its environment is only the variables that it sets.
    pub fn new(command: &Command) -> io::Result<Launch> {
        let program = command.get_program();
        let variables = || command.get_envs().filter_map(|(name, value)| Some((name, value?)));
        let programs = if program.as_bytes().contains(&b'/') {
            vec![terminated(program)?]
        } else {
            let path = variables().find(|it| it.0 == "PATH").map_or("/bin:/usr/bin".as_ref(), |it| it.1);
            std::env::split_paths(path).map(|folder| terminated(folder.join(program))).collect::<io::Result<_>>()?
        };
        let assignment = |(name, value): (&OsStr, &OsStr)| terminated([name, value].join(OsStr::new("=")));
        Ok(Launch {
            programs,
            arguments: [program].into_iter().chain(command.get_args()).map(terminated).collect::<io::Result<_>>()?,
            variables: variables().map(assignment).collect::<io::Result<_>>()?,
            folder: command.get_current_dir().map(terminated).transpose()?,
            streams: None,
        })
    }

    /// Gives it a process group of its own, no input, and `output` for all that it prints.
    pub fn apart(self, output: OwnedFd) -> io::Result<Launch> {
        Ok(Launch { streams: Some([std::fs::File::open("/dev/null")?.into(), output]), ..self })
    }

    pub(crate) fn prepare(self) -> Prepared {
        let pointers = |first: &[&CStr], rest: &[CString]| {
            let strings = first.iter().copied().chain(rest.iter().map(CString::as_c_str));
            strings.map(CStr::as_ptr).chain([std::ptr::null()]).collect()
        };
        Prepared {
            shell_and_arguments: pointers(&[SHELL], &self.arguments),
            variables: pointers(&[], &self.variables),
            inherited: &INHERITED,
            error: AtomicI32::new(0),
            launch: self,
        }
    }
}

pub(crate) struct Prepared {
    launch: Launch,
    shell_and_arguments: Vec<*const c_char>,
    variables: Vec<*const c_char>,
    inherited: &'static [u32],
    /// Set by the child, in the memory that it shares with us, if it could not become the program.
    error: AtomicI32,
}

// SAFETY: the pointers lead to static text and to `launch`'s strings, which move with them and never change.
unsafe impl Send for Prepared {}

/// For the child, until it has become the program.
#[repr(align(16))]
struct Stack([std::mem::MaybeUninit<u8>; 32 << 10]);

impl Prepared {
    /// Returns once the program has started. The calling thread must have all signals blocked.
    pub fn start(&mut self) -> io::Result<Task> {
        extern "C" fn child(prepared: *mut c_void) -> c_int {
            // SAFETY: `start` passes itself, and is suspended until we exec or exit. We are that child.
            let prepared = unsafe { &mut *prepared.cast::<Prepared>() };
            // SAFETY: as above.
            let error = unsafe { prepared.become_program() };
            prepared.error.store(error, Ordering::Relaxed);
            127
        }
        let mut stack = Stack([std::mem::MaybeUninit::uninit(); _]);
        let (top, flags) = (stack.0.as_mut_ptr_range().end.cast(), libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD);
        // SAFETY: with CLONE_VFORK this thread waits while the child uses `stack` and `self`. No handler of ours can
        // run in the child, as signals are blocked until it has removed them.
        let task = match unsafe { libc::clone(child, top, flags, std::ptr::from_mut(self).cast()) } {
            -1 => return Err(io::Error::last_os_error()),
            id => Task(id),
        };
        self.launch.streams = None;
        match self.error.load(Ordering::Relaxed) {
            0 => Ok(task),
            error => wait(task).and(Err(io::Error::from_raw_os_error(error))),
        }
    }

    /// Returns only to give the number of an error.
    ///
    /// # Safety
    /// The caller must be a child that shares a suspended thread's memory, but has descriptors and handlers of its own.
    unsafe fn become_program(&mut self) -> c_int {
        let errno = || io::Error::last_os_error().raw_os_error().unwrap_or(libc::EINVAL);
        // SAFETY: these calls change only the child's own state. Every pointer is to a string or a list that ends as C
        // requires, or to a local of the right type.
        unsafe {
            for (source, target) in
                self.launch.streams.iter().flat_map(|[input, output]| [(input, 0), (output, 1), (output, 2)])
            {
                libc::dup2(source.as_raw_fd(), target);
            }
            // This precedes any call that can be paused. A child that held a listener would wait for ever if we were killed.
            let mut first = 3;
            for &kept in self.inherited.iter().chain(&[u32::MAX]) {
                libc::syscall(libc::SYS_close_range, first, kept - 1, 0);
                first = kept.saturating_add(1);
            }
            // Rust ignores SIGPIPE. Whatever else is ignored, our own caller meant it.
            let mut action: libc::sigaction = std::mem::zeroed();
            for signal in 1..32 {
                libc::sigaction(signal, std::ptr::null(), &mut action);
                if signal == libc::SIGPIPE || ![libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction) {
                    libc::signal(signal, libc::SIG_DFL);
                }
            }
            libc::sigprocmask(libc::SIG_SETMASK, &std::mem::zeroed(), std::ptr::null_mut());
            if (self.launch.streams.is_some() && libc::setpgid(0, 0) != 0)
                || self.launch.folder.as_ref().is_some_and(|folder| libc::chdir(folder.as_ptr()) != 0)
            {
                return errno();
            }
            let mut error = libc::ENOENT;
            for program in &self.launch.programs {
                libc::execve(program.as_ptr(), self.shell_and_arguments[1..].as_ptr(), self.variables.as_ptr());
                match errno() {
                    libc::ENOENT | libc::ENOTDIR => {}
                    libc::EACCES => error = libc::EACCES,
                    // A script without a first line.
                    libc::ENOEXEC => {
                        self.shell_and_arguments[1] = program.as_ptr();
                        libc::execve(SHELL.as_ptr(), self.shell_and_arguments.as_ptr(), self.variables.as_ptr());
                        return errno();
                    }
                    other => return other,
                }
            }
            error
        }
    }
}

pub(crate) fn block_signals() {
    let mut all = std::mem::MaybeUninit::uninit();
    // SAFETY: the set is filled before it is read, and the mask is the calling thread's own.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), std::ptr::null_mut());
    }
}

pub(crate) fn wait(child: Task) -> io::Result<ExitStatus> {
    let ended = rustix::io::retry_on_intr(|| rustix::process::waitpid(Pid::from_raw(child.0), WaitOptions::empty()))?;
    Ok(ExitStatus::from_raw(ended.ok_or(io::ErrorKind::NotFound)?.1.as_raw()))
}
