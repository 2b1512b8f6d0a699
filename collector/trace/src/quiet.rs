//! Applies a [`SearchPatch`] to a process whose loader is looking for its libraries, and takes it out again.
//!
//! Until its libraries are loaded, a process has one thread, no signal handlers and a shallow stack. So the log can lie
//! in the stack's unused depths.

use crate::inject::{LoadBias, open_memory};
use crate::listener::{Listener, Notification};
use crate::task::{RemoteAddress, Task};
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use testimpact_schemas::probe::{Address, SEARCH_LOG, SearchPatch, page_floor};

/// How far below the top of the stack the log lies.
const LOG_DEPTH: u64 = 1 << 20;

pub struct QuietSearch {
    task: Task,
    memory: File,
    log: RemoteAddress,
    under_jumps: Vec<(RemoteAddress, [u8; 5])>,
}

impl QuietSearch {
    /// `earlier` is a call that only a starting loader makes, and `call` is the next, which still waits. `None` if that is
    /// no search by the loader that `patch` was made for.
    pub fn start(
        listener: &Listener,
        earlier: &Notification,
        call: &Notification,
        patch: &SearchPatch,
    ) -> Option<QuietSearch> {
        let task = call.task;
        let [base, top] = task.auxiliary([libc::AT_BASE, libc::AT_RANDOM]).ok()?;
        let locate = |address| LoadBias::between(Address(0), base).at(address);
        let open = patch.calls.iter().find(|it| it.opens && locate(it.resumes_at) == call.resumes_at)?;
        // The loader composes each path on its stack, which shows how deep that is.
        let is_shallow = top.0.wrapping_sub(call.arguments[1]) < LOG_DEPTH / 4;
        let is_loaders = (locate(patch.code.start)..locate(patch.code.end)).contains(&earlier.resumes_at);
        // The arguments and variables above take up to a quarter of the limit.
        if !is_shallow || !is_loaders || task.stack_limit()? < 2 * LOG_DEPTH {
            return None;
        }
        let (memory, log) = (open_memory(listener, call).ok()?, RemoteAddress(page_floor(top.0 - LOG_DEPTH)));
        let calls = || patch.calls.iter().filter(|it| !it.opens).chain([open]);
        for call in calls() {
            let mut found = [0; 5];
            task.read(locate(call.at), &mut found).ok().filter(|_| found == call.original)?;
        }
        let stubs = [&log.0.to_le_bytes(), &patch.stubs[8..]].concat();
        memory.write_all_at(&stubs, locate(patch.code.end).0).ok()?;
        let patched = calls().filter(|it| memory.write_all_at(&it.jump, locate(it.at).0).is_ok());
        let under_jumps = patched.map(|it| (locate(it.at), it.original)).collect();
        Some(QuietSearch { task, memory, log, under_jumps })
    }

    /// Whether the process has ended, and its log with it.
    pub fn is_lost(&self) -> bool {
        self.under_jumps.first().is_some_and(|(at, _)| self.memory.read_exact_at(&mut [0], at.0).is_err())
    }

    /// Restores the loader of a process that is paused.
    pub fn restore(&self) -> io::Result<()> {
        self.under_jumps.iter().try_for_each(|(at, original)| self.memory.write_all_at(original, at.0))
    }

    /// The paths that it found missing, but for those below another. They may be relative.
    pub fn missing(&self) -> io::Result<Vec<PathBuf>> {
        let mut used = [0; 8];
        match self.task.read(self.log, &mut used) {
            // The stack grows to there only with the first entry.
            Err(error) if error.raw_os_error() == Some(libc::EFAULT) => return Ok(Vec::new()),
            other => other?,
        };
        let mut text = vec![0; usize::from_le_bytes(used).min(SEARCH_LOG)];
        self.memory.read_exact_at(&mut text, self.log.0 + 8)?;
        Ok(topmost(&text).map(|path| OsStr::from_bytes(path).into()).collect())
    }
}

fn topmost(log: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut paths: Vec<_> = log.split(|&byte| byte == 0).filter(|path| !path.is_empty()).collect();
    paths.sort_unstable();
    paths.dedup_by(|path, above| {
        path.strip_prefix(*above).is_some_and(|rest| rest.first().is_none_or(|&it| it == b'/'))
    });
    paths.into_iter()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_missing_folder_stands_for_what_is_below_it_and_for_nothing_else() {
        let kept: Vec<_> = super::topmost(b"/a/tls/libc.so\0/a/tls\0/a/tlsx\0/a/libc.so\0/a/libc.so\0").collect();
        assert_eq!(kept, [&b"/a/libc.so"[..], b"/a/tls", b"/a/tlsx"]);
    }
}
