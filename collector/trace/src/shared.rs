//! Memory that we share with observed processes. It is in no folder, and outlives their being killed.

use memmap2::{MmapMut, MmapRaw};
use rustix::fs::{MemfdFlags, SealFlags};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};
use testimpact_schemas::probe::{HUGE_PAGE, ProbeLayout};

fn memory_file(name: &str, length: u64) -> io::Result<File> {
    let file = File::from(rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    file.set_len(length)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
    Ok(file)
}

/// Backs an empty file with a huge page at `offset`. A process maps and unmaps it in batches, as it does a program's own
/// file.
fn use_huge_page(file: &File, offset: u64) -> io::Result<()> {
    // The kernel only gathers pages where there is one already, and only at an aligned address.
    file.write_all_at(&[0], offset + HUGE_PAGE as u64 - 1)?;
    let room = MmapMut::map_anon(2 * HUGE_PAGE)?;
    let start = room.as_ptr().cast_mut().map_addr(|it| it.next_multiple_of(HUGE_PAGE)).cast();
    let flags = libc::MAP_SHARED | libc::MAP_FIXED;
    // SAFETY: the new mapping lies within `room`, which nothing reads, and goes with it. The advice changes no content.
    unsafe {
        if libc::mmap(start, HUGE_PAGE, libc::PROT_READ, flags, file.as_raw_fd(), offset as i64) != start
            || libc::madvise(start, HUGE_PAGE, libc::MADV_COLLAPSE) != 0
        {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}

/// A module's probed code and stubs.
pub struct SharedCode {
    file: File,
    pub layout: ProbeLayout,
}

impl SharedCode {
    /// `read_text` fills a piece of the text, given its offset.
    pub fn new(layout: ProbeLayout, read_text: impl Fn(u64, &mut [u8]) + Sync, stubs: &[u8]) -> io::Result<SharedCode> {
        const PIECE: usize = 128 << 10;
        let file = memory_file("testimpact-code", layout.text.length + layout.stubs.length)?;
        let (text, used) = (layout.text.length as usize, layout.text.length as usize + stubs.len());
        let fill = |start: usize| {
            if used - start >= HUGE_PAGE / 2 {
                // Kernels before 6.1 refuse, and are only slower.
                _ = use_huge_page(&file, start as u64);
            }
            let (end, mut buffer) = (text.min(start + HUGE_PAGE), vec![0; text.min(PIECE)]);
            (start..end).step_by(PIECE).try_for_each(|offset| {
                let piece = &mut buffer[..PIECE.min(end - offset)];
                read_text(offset as u64, piece);
                file.write_all_at(piece, offset as u64)
            })
        };
        // A test is waiting, so this does not queue for a pool of threads that may be busy.
        let fill_every_other = |first: usize| (first..used).step_by(2 * HUGE_PAGE).try_for_each(fill);
        std::thread::scope(|scope| {
            let fill_odd = || fill_every_other(HUGE_PAGE);
            let helper = (used > HUGE_PAGE).then(|| std::thread::Builder::new().spawn_scoped(scope, fill_odd).ok());
            fill_every_other(0)?;
            helper
                .flatten()
                .map_or_else(fill_odd, |odd| odd.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })?;
        file.write_all_at(stubs, layout.text.length)?;
        Ok(SharedCode { file, layout })
    }
}

impl AsFd for SharedCode {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// What a module's stubs write to.
pub struct SharedMap {
    file: File,
    memory: MmapRaw,
}

impl SharedMap {
    pub fn new(code: &SharedCode) -> io::Result<SharedMap> {
        let file = memory_file("testimpact-map", code.layout.map.length)?;
        Ok(SharedMap { memory: MmapRaw::map_raw(&file)?, file })
    }

    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned, lives as long as `self`, and is sealed against shrinking. Other
        // processes write to it at any time, which is why it is only ever seen as atomics.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().cast(), self.memory.len() / 8) }
    }

    pub fn read(&self) -> Vec<u8> {
        self.words().iter().map(|word| word.load(Ordering::Relaxed).to_le_bytes()).collect::<Vec<_>>().into_flattened()
    }

    pub fn clear(&self) {
        self.words().iter().for_each(|word| word.store(0, Ordering::Relaxed));
    }

    /// Reads and clears it. A write that comes meanwhile is either returned or kept.
    pub fn take(&self) -> Vec<u8> {
        let take =
            |word: &AtomicU64| if word.load(Ordering::Relaxed) == 0 { 0 } else { word.swap(0, Ordering::Relaxed) };
        self.words().iter().map(|word| take(word).to_le_bytes()).collect::<Vec<_>>().into_flattened()
    }
}

impl AsFd for SharedMap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use testimpact_schemas::probe::{Address, PAGE, Pages};

    #[test]
    fn every_byte_of_code_arrives_whatever_its_size() {
        let (pages, byte) = (|length| Pages { address: Address(0), length }, |offset: u64| (offset % 251) as u8 + 1);
        let huge = HUGE_PAGE as u64;
        for length in [PAGE, huge - PAGE, huge, huge + PAGE, 3 * huge + huge / 2] {
            let layout = ProbeLayout { text: pages(length), stubs: pages(2 * PAGE), map: pages(PAGE) };
            let read_text = |offset, piece: &mut [u8]| piece.iter_mut().zip(offset..).for_each(|it| *it.0 = byte(it.1));
            let stubs = Vec::from_iter((length..length + PAGE + 1).map(byte));
            let mut written = vec![0; length as usize + stubs.len()];
            SharedCode::new(layout, read_text, &stubs).unwrap().file.read_exact_at(&mut written, 0).unwrap();
            assert!(written.iter().zip(0..).all(|(&found, offset)| found == byte(offset)), "of {length}");
        }
    }
}
