//! Probed code, as the analyser hands it to the tracer.

use serde::{Deserialize, Serialize};
use std::ops::{Add, Sub};

pub const PAGE: u64 = 4096;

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
