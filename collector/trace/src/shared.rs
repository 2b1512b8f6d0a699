//! Memory that we share with observed processes. It is in no folder, and outlives their being killed.

use memmap2::{MmapMut, MmapRaw};
use rustix::fs::{MemfdFlags, SealFlags};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};
use testimpact_schemas::probe::ProbeLayout;

fn memory_file(name: &str, length: u64) -> io::Result<File> {
    let file = File::from(rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    file.set_len(length)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
    Ok(file)
}

/// Backs the first `length` bytes of an empty file with huge pages, to the nearest whole one. A process maps and unmaps
/// them in batches, as it does a program's own file.
fn use_huge_pages(file: &File, length: u64) -> io::Result<()> {
    const HUGE_PAGE: usize = 2 << 20;
    let length = (length as usize + HUGE_PAGE / 2) / HUGE_PAGE * HUGE_PAGE;
    if length == 0 {
        return Ok(());
    }
    // The kernel only gathers pages where there is one already, and only at an aligned address.
    (HUGE_PAGE - 1..length).step_by(HUGE_PAGE).try_for_each(|last| file.write_all_at(&[0], last as u64))?;
    let room = MmapMut::map_anon(length + HUGE_PAGE)?;
    let start = room.as_ptr().cast_mut().map_addr(|it| it.next_multiple_of(HUGE_PAGE)).cast();
    // SAFETY: the new mapping lies within `room`, which nothing reads, and goes with it. The advice changes no content.
    unsafe {
        if libc::mmap(start, length, libc::PROT_READ, libc::MAP_SHARED | libc::MAP_FIXED, file.as_raw_fd(), 0) != start
            || libc::madvise(start, length, libc::MADV_COLLAPSE) != 0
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
    pub fn new(layout: ProbeLayout, read_text: impl Fn(u64, &mut [u8]), stubs: &[u8]) -> io::Result<SharedCode> {
        const PIECE: u64 = 128 << 10;
        let file = memory_file("testimpact-code", layout.text.length + layout.stubs.length)?;
        // Kernels before 6.1 refuse, and are only slower.
        _ = use_huge_pages(&file, layout.text.length + stubs.len() as u64);
        let mut buffer = vec![0; layout.text.length.min(PIECE) as usize];
        for offset in (0..layout.text.length).step_by(PIECE as usize) {
            let piece = &mut buffer[..(layout.text.length - offset).min(PIECE) as usize];
            read_text(offset, piece);
            file.write_all_at(piece, offset)?;
        }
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
