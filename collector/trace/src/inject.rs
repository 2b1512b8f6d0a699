//! Maps probed code into a process, without attaching to it.
//!
//! While a thread waits in a paused system call, we write a bootstrap over code that is about to be replaced, and a
//! jump to it just after the call. The thread makes the mappings and repeats the call, which pauses again; then we undo
//! the jump. The replaced page no longer holding the bootstrap is the proof that every mapping was made.

use crate::listener::{Listener, Notification};
use crate::shared::{SharedCode, SharedMap};
use crate::task::RemoteAddress;
use crate::x86::bootstrap::{self, JUMP_SIZE, SIZE};
use libc::{MAP_FIXED, MAP_FIXED_NOREPLACE, MAP_POPULATE, MAP_PRIVATE, MAP_SHARED, PROT_EXEC, PROT_READ, PROT_WRITE};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use testimpact_schemas::probe::{Address, Pages};

/// How far from its declared addresses a module was loaded.
#[derive(Clone, Copy, Debug)]
pub struct LoadBias(u64);

impl LoadBias {
    pub fn between(declared: Address, loaded: RemoteAddress) -> LoadBias {
        LoadBias(loaded.0.wrapping_sub(declared.0))
    }

    pub(crate) fn at(self, declared: Address) -> RemoteAddress {
        RemoteAddress((declared + self.0).0)
    }

    fn locate(self, pages: Pages) -> Range<u64> {
        let start = self.at(pages.address).0;
        start..start.wrapping_add(pages.length)
    }
}

/// The memory of the process that made `call`, which can be written even where it is code.
pub(crate) fn open_memory(listener: &Listener, call: &Notification) -> io::Result<File> {
    let memory = File::options().read(true).write(true).open(call.task.proc("mem"))?;
    listener.is_waiting(call).then_some(memory).ok_or(io::ErrorKind::NotFound.into())
}

pub struct Mapping<'a> {
    pub code: &'a SharedCode,
    pub map: &'a SharedMap,
    pub bias: LoadBias,
}

/// A thread that is running the bootstrap.
pub struct Diversion {
    memory: File,
    resumes_at: RemoteAddress,
    under_jump: [u8; JUMP_SIZE],
    bootstrap_at: RemoteAddress,
    under_bootstrap: [u8; SIZE],
    replaces_jump: bool,
}

impl Diversion {
    /// Answers `call` by diverting its thread, with one or two `mappings`. After an error the call is still unanswered.
    pub fn start(listener: &Listener, call: &Notification, mappings: &[Mapping]) -> io::Result<Diversion> {
        let memory = open_memory(listener, call)?;
        let last = mappings.last().ok_or(io::ErrorKind::InvalidInput)?;
        let (text, resumes_at) = (last.bias.locate(last.code.layout.text), call.resumes_at);
        // A static program makes the call from the very code that we replace.
        let clashes = (text.start..text.start + 2 * SIZE as u64).contains(&resumes_at.0);
        let bootstrap_at = RemoteAddress(text.start + if clashes { 3 * SIZE as u64 } else { 0 });
        let (under_jump, under_bootstrap, replaces_jump) = ([0; JUMP_SIZE], [0; SIZE], text.contains(&resumes_at.0));
        let mut diversion = Diversion { memory, resumes_at, under_jump, bootstrap_at, under_bootstrap, replaces_jump };
        diversion.memory.read_exact_at(&mut diversion.under_jump, resumes_at.0)?;
        diversion.memory.read_exact_at(&mut diversion.under_bootstrap, bootstrap_at.0)?;
        // Some kernels forbid writing to code. Find that out before lending descriptors, which we cannot take back.
        diversion.memory.write_all_at(&diversion.under_jump, resumes_at.0)?;

        let (mut calls, mut descriptors) = (Vec::new(), Vec::new());
        for Mapping { code, map, bias } in mappings {
            let (code_there, map_there) = (listener.lend(call, code.as_fd())?, listener.lend(call, map.as_fd())?);
            descriptors.extend([code_there, map_there]);
            let mmap = |pages: Pages, protection: i32, flags: i32, descriptor: i32, offset: u64| {
                [bias.locate(pages).start, pages.length, protection as u64, flags as u64, descriptor as u64, offset]
            };
            let layout = code.layout;
            calls.extend([
                mmap(
                    layout.stubs,
                    PROT_READ | PROT_EXEC,
                    MAP_PRIVATE | MAP_FIXED_NOREPLACE,
                    code_there,
                    layout.text.length,
                ),
                mmap(layout.map, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED_NOREPLACE | MAP_POPULATE, map_there, 0),
                // Writable, so that a hot stub can restore its entry.
                mmap(layout.text, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_FIXED, code_there, 0),
            ]);
        }
        diversion
            .memory
            .write_all_at(&bootstrap::bootstrap(call.number, resumes_at, &calls, &descriptors), bootstrap_at.0)?;
        diversion.memory.write_all_at(&bootstrap::jump(bootstrap_at), resumes_at.0)?;
        if let Err(error) = listener.skip(call) {
            diversion.finish();
            return Err(error);
        }
        Ok(diversion)
    }

    /// Whether `call` is the diverted one, made again. A signal handler can make others first.
    pub fn has_returned(&self, call: &Notification) -> bool {
        call.resumes_at == self.resumes_at
    }

    /// Restores what was overwritten, and says whether the probes are in place.
    pub fn finish(self) -> bool {
        let mut found = [0; 64];
        let expected = bootstrap::bootstrap(0, self.resumes_at, &[], &[]);
        let mapped =
            self.memory.read_exact_at(&mut found, self.bootstrap_at.0).is_ok() && !expected.starts_with(&found);
        // These fail only if the process has died.
        if !mapped {
            _ = self.memory.write_all_at(&self.under_bootstrap, self.bootstrap_at.0);
        }
        if !(mapped && self.replaces_jump) {
            _ = self.memory.write_all_at(&self.under_jump, self.resumes_at.0);
        }
        mapped
    }
}
