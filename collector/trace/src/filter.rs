//! The seccomp filter, built from the table of system calls.

use crate::x86::calls::{ARCHITECTURE, CALLS, EXIT, FIRST_UNKNOWN, SEARCHES, When};
use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter,
};
use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use testimpact_schemas::probe::QUIET_MARK;

/// Whether all exits are reported, for processes that are not our children.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Watch {
    Inputs,
    InputsAndExits,
}

/// Offsets in `seccomp_data`.
const NUMBER: u32 = 0;
const ARCH: u32 = 4;
const ARGUMENTS: u32 = 16;

fn statement(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

fn load(offset: u32) -> sock_filter {
    statement(BPF_LD | BPF_W | BPF_ABS, offset)
}

/// Skips `jt` instructions if the test holds, and `jf` otherwise.
fn jump(test: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { jt, jf, ..statement(BPF_JMP | test | BPF_K, k) }
}

pub fn program(watch: Watch) -> Vec<sock_filter> {
    let notify = statement(BPF_RET | BPF_K, libc::SECCOMP_RET_USER_NOTIF);
    let allow = statement(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW);
    let argument = |index: u32| load(ARGUMENTS + 8 * index);
    let mut program = vec![load(ARCH), jump(BPF_JEQ, ARCHITECTURE, 1, 0), notify];
    program.extend([load(NUMBER), jump(BPF_JGE, FIRST_UNKNOWN, 0, 1), notify]);
    for (number, when, _) in CALLS {
        // Each block ends with `notify, allow`.
        let mut test = match *when {
            _ if *number == EXIT && watch == Watch::InputsAndExits => vec![],
            When::Always => vec![],
            When::Masked(tests) => {
                let test = |(later, &(index, mask, value)): (usize, &(u32, u32, u32))| {
                    [
                        argument(index),
                        statement(BPF_ALU | BPF_AND | BPF_K, mask),
                        jump(BPF_JEQ, value, 0, 3 * later as u8 + 1),
                    ]
                };
                (0..tests.len()).rev().zip(tests).flat_map(test).collect()
            }
            When::OneOf { argument: index, values } => {
                let last = values.len() - 1;
                let tests = values
                    .iter()
                    .enumerate()
                    .map(|(at, &it)| jump(BPF_JEQ, it, (last - at) as u8, u8::from(at == last)));
                [argument(index)].into_iter().chain(tests).collect()
            }
            When::NotNull { argument: index } => {
                vec![argument(index), jump(BPF_JEQ, 0, 0, 2), load(ARGUMENTS + 8 * index + 4), jump(BPF_JEQ, 0, 1, 0)]
            }
            When::NamesPath { flags } => vec![
                argument(0),
                jump(BPF_JEQ, libc::AT_FDCWD as u32, 2, 0),
                argument(flags),
                jump(BPF_JSET, libc::AT_EMPTY_PATH as u32, 1, 0),
            ],
        };
        if SEARCHES.contains(number) {
            let (low, high, to_allow) = (QUIET_MARK as u32, (QUIET_MARK >> 32) as u32, test.len() as u8 + 1);
            let marked =
                [argument(5), jump(BPF_JEQ, low, 0, 2), load(ARGUMENTS + 8 * 5 + 4), jump(BPF_JEQ, high, to_allow, 0)];
            test.splice(..0, marked);
        }
        program.push(jump(BPF_JEQ, *number as u32, 0, test.len() as u8 + 2));
        program.extend(test);
        program.extend([notify, allow]);
    }
    program.push(allow);
    program
}

/// Filters the calling thread and all that it starts, for good. Returns the listener's descriptor.
pub fn install(program: &[sock_filter]) -> io::Result<OwnedFd> {
    let header = libc::sock_fprog { len: program.len() as u16, filter: program.as_ptr().cast_mut() };
    let attempt = |flags: libc::c_ulong| {
        // SAFETY: `header` points to `program`, which outlives the call, and the kernel copies it.
        let result = unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &header) };
        // SAFETY: with NEW_LISTENER, a result that is not negative is a new descriptor that nothing else owns.
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(unsafe { OwnedFd::from_raw_fd(result as i32) }) }
    };
    // Without SPEC_ALLOW, older kernels turn on a slow Spectre mitigation for filtered threads.
    let basic = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    let best = || match attempt(basic | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV) {
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => attempt(basic),
        other => other,
    };
    match best() {
        // Only a privileged thread may keep setuid programs working under a filter.
        Err(error) if error.raw_os_error() == Some(libc::EACCES) => {
            rustix::thread::set_no_new_privs(true)?;
            best()
        }
        other => other,
    }
}
