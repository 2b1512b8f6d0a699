//! Stopping a run: a flag that `poll` can wait for.

use std::io::{self, PipeReader, PipeWriter, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// Stays readable once it is set.
pub struct Cancel {
    flag: Arc<AtomicBool>,
    reader: PipeReader,
    writer: PipeWriter,
}

impl Cancel {
    pub fn new() -> io::Result<Cancel> {
        let (reader, writer) = io::pipe()?;
        Ok(Cancel { flag: Arc::default(), reader, writer })
    }

    /// One that Ctrl-C, a hang-up or `kill` sets, instead of their ending the process.
    pub fn on_signals() -> io::Result<Cancel> {
        use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
        let cancel = Cancel::new()?;
        for signal in [SIGINT, SIGTERM, SIGHUP] {
            signal_hook::flag::register(signal, cancel.flag.clone())?;
            signal_hook::low_level::pipe::register(signal, cancel.writer.try_clone()?)?;
        }
        Ok(cancel)
    }

    pub fn set(&self) {
        if !self.flag.swap(true, Ordering::SeqCst) {
            // The pipe can only be full if it is readable already.
            _ = (&self.writer).write(&[0]);
        }
    }

    pub fn wait(&self) {
        while !self.is_set() && crate::foreground::wait_for([Some(self.as_fd())], None).is_ok() {}
    }

    pub fn is_set(&self) -> bool {
        self.flag.load(Ordering::SeqCst)
    }
}

impl AsFd for Cancel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader.as_fd()
    }
}
