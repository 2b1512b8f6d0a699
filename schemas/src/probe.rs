//! Probed code, as the analyser hands it to the tracer.

use serde::{Deserialize, Serialize};
use std::ops::{Add, Sub};

pub const PAGE: u64 = 4096;
pub const HUGE_PAGE: usize = 2 << 20;

pub fn page_floor(number: u64) -> u64 {
    number & !(PAGE - 1)
}

pub fn page_ceil(number: u64) -> u64 {
    page_floor(number.saturating_add(PAGE - 1))
}

/// An address as a module declares it, before it is loaded anywhere.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Address(pub u64);

impl Add<u64> for Address {
    type Output = Address;
    fn add(self, offset: u64) -> Address {
        Address(self.0.wrapping_add(offset))
    }
}

impl Sub<u64> for Address {
    type Output = Address;
    fn sub(self, offset: u64) -> Address {
        Address(self.0.wrapping_sub(offset))
    }
}

impl Sub for Address {
    type Output = u64;
    fn sub(self, other: Address) -> u64 {
        self.0.wrapping_sub(other.0)
    }
}

/// Whole pages at an address that moves with the module.
#[derive(Clone, Copy, Debug)]
pub struct Pages {
    pub address: Address,
    pub length: u64,
}

/// Where the parts of a probed module go. Its bytes are the `text` pages followed by the `stubs` pages.
#[derive(Clone, Copy, Debug)]
pub struct ProbeLayout {
    /// Replaces the module's own code.
    pub text: Pages,
    pub stubs: Pages,
    /// Shared memory, where the stubs note what ran.
    pub map: Pages,
}

/// In the sixth argument, which `openat` and `newfstatat` do not use, it makes the filter let the call pass unseen.
pub const QUIET_MARK: u64 = 0x7473_7469_6d70_6374;
/// The bytes of paths that a quiet loader's log holds, after the 64-bit count of those in use.
pub const SEARCH_LOG: usize = 32 << 10;

/// Makes the loader keep a log of the paths that it finds missing, in place of pausing for each.
#[derive(Clone, Debug)]
pub struct SearchPatch {
    pub code: std::ops::Range<Address>,
    /// The log's address goes in the first eight bytes of `stubs`, which go just after `code`.
    pub stubs: Vec<u8>,
    pub calls: Vec<PatchedCall>,
}

#[derive(Clone, Debug)]
pub struct PatchedCall {
    pub opens: bool,
    pub at: Address,
    pub original: [u8; 5],
    pub jump: [u8; 5],
    /// Just past its system call instruction.
    pub resumes_at: Address,
}
