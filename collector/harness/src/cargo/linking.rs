//! Tells of a linked program a few tens of milliseconds before Cargo does, which waits for rustc to end.
//!
//! rustc keeps a folder named `rustc…` beside a program while it links that. Until the folder has gone, a wrapper of the
//! linker may still rewrite the program, under whoever has mapped it.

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
        inotify::add_watch(&events, folder, WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVED_TO)?;
        Ok(Linking { folder, events })
    }

    /// Tells `linked` of each new file without an extension once no linker is at work, until `end` is closed.
    pub fn follow(self, end: &PipeReader, linked: impl Fn(PathBuf)) -> io::Result<()> {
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
            match (event.events().contains(ReadFlags::ISDIR), event.events().contains(ReadFlags::DELETE)) {
                (true, false) if name.starts_with(b"rustc") => _ = linkers.insert(name.to_vec()),
                (true, true) if linkers.remove(name) && linkers.is_empty() => written.drain(..).for_each(&linked),
                (false, false) if !name.contains(&b'.') => written.push(self.folder.join(OsStr::from_bytes(name))),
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
            scope.spawn(|| linking.follow(&end, |path| tell.send(path).unwrap()).unwrap());
            let early = told.recv_timeout(std::time::Duration::from_millis(100)).ok();
            fs::rename(at("second.tmp"), at("second")).unwrap();
            fs::remove_dir(at("rustcB")).unwrap();
            let late = [(); 2].map(|()| told.recv_timeout(std::time::Duration::from_secs(20)).ok());
            drop(ender);
            assert_eq!((early, late), (None, [Some(at("first")), Some(at("second"))]));
        });
    }
}
