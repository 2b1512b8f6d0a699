//! Memory whose pages are faulted in while a compiler works, for the analysis that follows it.
//!
//! Page faults are an eighth of an analysis, and an incremental build leaves a processor idle.

use memmap2::{Advice, MmapMut, MmapRaw, UncheckedAdvice};
use std::alloc::{GlobalAlloc, Layout, System};
use std::ops::Range;
use std::sync::{Mutex, OnceLock};
use testimpact_schemas::probe::{HUGE_PAGE, PAGE};

/// Smaller allocations are left to the system.
const BLOCK: usize = 32 << 10;
const LIMIT: usize = 256 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Block {
    Cold,
    Warm,
    Lent,
}

struct Blocks {
    states: [Block; LIMIT / BLOCK],
    /// While there is none, no block is warm.
    keepers: usize,
}

impl Blocks {
    fn runs(&self, state: Block) -> impl Iterator<Item = Range<usize>> {
        let mut end = 0;
        self.states.chunk_by(Block::eq).filter_map(move |run| {
            end += run.len();
            (run[0] == state).then(|| end - run.len()..end)
        })
    }
}

/// The system's allocator, but for large allocations that warm blocks can hold. Nothing here allocates.
pub struct Reserve {
    memory: OnceLock<Option<MmapRaw>>,
    blocks: Mutex<Blocks>,
}

impl Reserve {
    pub const fn empty() -> Reserve {
        let blocks = Blocks { states: [Block::Cold; LIMIT / BLOCK], keepers: 0 };
        Reserve { memory: OnceLock::new(), blocks: Mutex::new(blocks) }
    }

    /// Until the result is dropped, warm blocks stay so.
    pub fn keep(&self) -> Kept<'_> {
        crate::locked(&self.blocks).keepers += 1;
        Kept(self)
    }

    /// Faults pages in until it has `bytes`, or nobody keeps it.
    pub fn warm(&self, bytes: u64) {
        let Some(memory) = self.memory.get_or_init(|| MmapMut::map_anon(LIMIT).ok().map(MmapRaw::from)) else { return };
        _ = memory.advise(Advice::HugePage);
        let held = || LIMIT - crate::locked(&self.blocks).runs(Block::Cold).map(|run| run.len() * BLOCK).sum::<usize>();
        while (held() as u64) < bytes
            && let Some(start) = self.lend(Block::Cold, HUGE_PAGE)
        {
            // SAFETY: these blocks have just been lent to us.
            unsafe {
                (0..HUGE_PAGE).step_by(PAGE as usize).for_each(|offset| start.add(offset).write_volatile(0));
                self.take_back(start, HUGE_PAGE);
            }
        }
        // The kernel would go on to fill the holes that freed blocks leave.
        _ = memory.advise(Advice::NoHugePage);
    }

    fn lend(&self, state: Block, size: usize) -> Option<*mut u8> {
        let (memory, count) = (self.memory.get()?.as_ref()?, size.div_ceil(BLOCK));
        let mut blocks = Some(crate::locked(&self.blocks)).filter(|blocks| blocks.keepers > 0)?;
        let first = blocks.runs(state).find(|run| run.len() >= count)?.start;
        blocks.states[first..first + count].fill(Block::Lent);
        Some(memory.as_mut_ptr().wrapping_add(first * BLOCK))
    }

    fn lend_for(&self, layout: Layout) -> Option<*mut u8> {
        (layout.size() >= BLOCK && layout.align() <= PAGE as usize).then(|| self.lend(Block::Warm, layout.size()))?
    }

    fn block_at(&self, start: *mut u8) -> Option<usize> {
        let offset = start.addr().checked_sub(self.memory.get()?.as_ref()?.as_ptr().addr())?;
        (offset < LIMIT).then_some(offset / BLOCK)
    }

    /// # Safety
    /// `start` and `size` are those of a loan, which is not used again.
    unsafe fn take_back(&self, start: *mut u8, size: usize) {
        let Some(first) = self.block_at(start) else { return };
        let mut blocks = crate::locked(&self.blocks);
        blocks.states[first..first + size.div_ceil(BLOCK)].fill(Block::Warm);
        self.cool_unless_kept(&mut blocks);
    }

    fn cool_unless_kept(&self, blocks: &mut Blocks) {
        let Some(Some(memory)) = self.memory.get().filter(|_| blocks.keepers == 0) else { return };
        for run in blocks.runs(Block::Warm) {
            // SAFETY: nobody has these blocks, and the lock keeps it so.
            _ = unsafe {
                memory.unchecked_advise_range(UncheckedAdvice::DontNeed, run.start * BLOCK, run.len() * BLOCK)
            };
        }
        blocks.states.iter_mut().filter(|state| **state == Block::Warm).for_each(|state| *state = Block::Cold);
    }
}

pub struct Kept<'a>(&'a Reserve);

impl Drop for Kept<'_> {
    fn drop(&mut self) {
        let mut blocks = crate::locked(&self.0.blocks);
        blocks.keepers -= 1;
        self.0.cool_unless_kept(&mut blocks);
    }
}

// SAFETY: a block is lent to one caller at a time, is aligned to a page, and stays mapped as long as `self` lives. All
// other memory is the system's, which gets it back with the same layout.
unsafe impl GlobalAlloc for Reserve {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: our caller keeps the same contract.
        self.lend_for(layout).unwrap_or_else(|| unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: a loan is at least that large, and our caller keeps the system's contract.
        unsafe {
            let lent = self.lend_for(layout).inspect(|start| start.write_bytes(0, layout.size()));
            lent.unwrap_or_else(|| System.alloc_zeroed(layout))
        }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the address tells who made it, with this layout.
        unsafe {
            match self.block_at(start) {
                Some(_) => self.take_back(start, layout.size()),
                None => System.dealloc(start, layout),
            }
        }
    }

    unsafe fn realloc(&self, start: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: our caller promises that the new layout is valid, and that `start` is ours with the old one.
        unsafe {
            let wanted = Layout::from_size_align_unchecked(size, layout.align());
            let new = match self.lend_for(wanted) {
                Some(lent) => lent,
                None if self.block_at(start).is_some() => System.alloc(wanted),
                None => return System.realloc(start, layout, size),
            };
            if !new.is_null() {
                new.copy_from_nonoverlapping(start, size.min(layout.size()));
                self.dealloc(start, layout);
            }
            new
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_allocation_keeps_its_bytes_as_blocks_warm_and_cool() {
        let (reserve, mut random) = (Reserve::empty(), fastrand::Rng::with_seed(1));
        let (mut kept, mut live, mut loans) = (None, Vec::<(*mut u8, Layout, u8)>::new(), 0);
        let layout = |size| Layout::from_size_align(size, 8).unwrap();
        // SAFETY: each pointer is used within its size, and freed once with its layout.
        unsafe {
            let holds = |start: *mut u8, size, byte| std::slice::from_raw_parts(start, size) == vec![byte; size];
            for _ in 0..3000 {
                let size = (BLOCK * random.usize(1..6) + random.usize(..3) - 1) >> (random.u8(..2) * random.u8(..8));
                let old = (!live.is_empty()).then(|| random.usize(..live.len()));
                let start = match (random.u8(..50), old) {
                    (0, _) => {
                        kept = kept.xor(Some(reserve.keep()));
                        reserve.warm(2 * HUGE_PAGE as u64);
                        continue;
                    }
                    (1..35, Some(old)) => {
                        let (start, old, byte) = live.swap_remove(old);
                        if random.u8(..3) > 0 {
                            assert!(holds(start, old.size(), byte));
                            reserve.dealloc(start, old);
                            continue;
                        }
                        Some(reserve.realloc(start, old, size)).filter(|&it| holds(it, size.min(old.size()), byte))
                    }
                    (35..42, _) => Some(reserve.alloc_zeroed(layout(size))).filter(|&it| holds(it, size, 0)),
                    _ => Some(reserve.alloc(layout(size))),
                };
                let (start, byte) = (start.unwrap(), random.u8(1..));
                start.write_bytes(byte, size);
                loans += usize::from(reserve.block_at(start).is_some());
                live.push((start, layout(size), byte));
            }
            drop(kept);
            live.into_iter().for_each(|(start, layout, _)| reserve.dealloc(start, layout));
        }
        assert!(loans > 200, "{loans}");
        assert!(crate::locked(&reserve.blocks).states.iter().all(|&state| state == Block::Cold));
    }
}
