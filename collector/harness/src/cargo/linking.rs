//! Tells of a linked program a few tens of milliseconds before Cargo does, which waits for rustc to end.
//!
//! rustc keeps a folder named `rustc…` beside a program while it links that. Until the folder has gone, a wrapper of the
//! linker may still rewrite the program, under whoever has mapped it.

use crate::project::Stage;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use std::collections::HashSet;
use std::ffi::OsStr;
use std::io::{self, PipeReader};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

pub(super) struct Linking<'a> {
    folder: &'a Path,
    events: OwnedFd,
}

impl<'a> Linking<'a> {
    pub fn watch(folder: &'a Path) -> io::Result<Linking<'a>> {
        let events = inotify::init(CreateFlags::CLOEXEC)?;
        let kinds = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVED_TO | WatchFlags::CLOSE_WRITE;
        inotify::add_watch(&events, folder, kinds)?;
        Ok(Linking { folder, events })
    }

    /// Until `end` is closed, tells of each program: when its list of sources is written, which comes early in its
    /// compilation, and when it is new and no linker is at work.
    pub fn follow(self, end: &PipeReader, tell: impl Fn(Stage, PathBuf)) -> io::Result<()> {
        let (mut buffer, mut linkers, mut written) = ([MaybeUninit::uninit(); 1 << 14], HashSet::new(), Vec::new());
        let mut events = inotify::Reader::new(&self.events, &mut buffer);
        loop {
            if events.is_buffer_empty() {
                let mut waits = [PollFd::new(end, PollFlags::IN), PollFd::new(&self.events, PollFlags::IN)];
                poll(&mut waits, None)?;
                if !waits[0].revents().is_empty() {
                    break;
                }
            }
            let event = events.next()?;
            // An event without a name says that others were lost.
            let Some(name) = event.file_name().map(|name| name.to_bytes()) else { break };
            let (is, path) = (|kind| event.events().contains(kind), |name| self.folder.join(OsStr::from_bytes(name)));
            if is(ReadFlags::CLOSE_WRITE) {
                name.strip_suffix(b".d").into_iter().for_each(|program| tell(Stage::Compiling, path(program)));
                continue;
            }
            match (is(ReadFlags::ISDIR), is(ReadFlags::DELETE)) {
                (true, false) if name.starts_with(b"rustc") => _ = linkers.insert(name.to_vec()),
                (true, true) if linkers.remove(name) && linkers.is_empty() => {
                    written.drain(..).for_each(|program| tell(Stage::Linked, program))
                }
                (false, false) if !name.contains(&b'.') => written.push(path(name)),
                _ => {}
            }
        }
        // The kernel takes milliseconds to close it.
        std::thread::Builder::new().spawn(move || drop(self.events)).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs;

    #[test]
    fn a_program_is_told_of_only_when_every_linker_has_returned() {
        let scratch = tempfile::tempdir().unwrap();
        let (at, (end, ender)) = (|name: &str| scratch.path().join(name), io::pipe().unwrap());
        let (linking, (tell, told)) = (Linking::watch(scratch.path()).unwrap(), std::sync::mpsc::channel());
        for name in ["rustcA", "rustcB"] {
            fs::create_dir(at(name)).unwrap();
        }
        for name in ["first", "first.d", "second.tmp"] {
            fs::write(at(name), "").unwrap();
        }
        fs::remove_dir(at("rustcA")).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| linking.follow(&end, |stage, path| tell.send((stage, path)).unwrap()).unwrap());
            let compiling = told.recv_timeout(std::time::Duration::from_secs(20)).ok();
            let early = told.recv_timeout(std::time::Duration::from_millis(100)).ok();
            fs::rename(at("second.tmp"), at("second")).unwrap();
            fs::remove_dir(at("rustcB")).unwrap();
            let late = [(); 2].map(|()| told.recv_timeout(std::time::Duration::from_secs(20)).ok());
            drop(ender);
            assert_eq!((compiling, early), (Some((Stage::Compiling, at("first"))), None));
            assert_eq!(late, ["first", "second"].map(|name| Some((Stage::Linked, at(name)))));
        });
    }
}
