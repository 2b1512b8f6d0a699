//! Finds an address among sorted ones in a step or two. Analysis does little else, and a binary search misses the cache.

use crate::elf::THREAD_LOCALS;
use testimpact_schemas::probe::Address;

/// So that few addresses seldom share a bucket.
const FEWEST_BUCKETS: u64 = 4096;

#[derive(Default)]
pub struct Ranks {
    addresses: Vec<Address>,
    /// The addresses fall into buckets of `1 << shift` bytes, and the last takes all the rest.
    shift: u32,
    /// Where each bucket starts in `addresses`, then their count.
    buckets: Vec<u32>,
}

impl Ranks {
    pub fn new(sorted: impl Iterator<Item = Address>) -> Ranks {
        let addresses: Vec<_> = sorted.collect();
        let first = addresses.first().copied().unwrap_or_default();
        let span = addresses.iter().rfind(|&&it| it < THREAD_LOCALS).map_or(0, |&last| last - first);
        let shift = (span / (addresses.len() as u64).max(FEWEST_BUCKETS) + 1).ilog2();
        let mut below = 0;
        let bucket_start = |bucket: u64| {
            below += addresses[below..].iter().take_while(|&&it| it - first < bucket << shift).count();
            below as u32
        };
        let buckets = (0..=span >> shift).map(bucket_start).chain([addresses.len() as u32]).collect();
        Ranks { addresses, shift, buckets }
    }

    pub fn address(&self, index: usize) -> Address {
        self.addresses[index]
    }

    /// The index of the last address that is not above `address`.
    #[inline]
    pub fn floor(&self, address: Address) -> Option<usize> {
        let offset = address.0.checked_sub(self.addresses.first()?.0)?;
        let bucket = ((offset >> self.shift) as usize).min(self.buckets.len() - 2);
        let start = self.buckets[bucket] as usize;
        // Most buckets hold few, which are counted without a branch.
        if let Some(next) = self.addresses[start..].first_chunk::<3>().filter(|next| next[2] > address) {
            return Some(start + usize::from(next[0] <= address) + usize::from(next[1] <= address) - 1);
        }
        let end = self.buckets[bucket + 1] as usize;
        Some(start + self.addresses[start..end].partition_point(|&it| it <= address) - 1)
    }

    pub fn index_of(&self, address: Address) -> Option<usize> {
        self.floor(address).filter(|&index| self.addresses[index] == address)
    }

    /// As [`Ranks::floor`], with how far above that address this one is.
    pub fn floor_and_offset(&self, address: Address) -> Option<(usize, u64)> {
        self.floor(address).map(|index| (index, address - self.addresses[index]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn it_agrees_with_a_binary_search(numbers: Vec<(u64, u8)>, shift in 0..64u32) {
            let scale = |(number, kind): (u64, u8)| Address(if kind < 16 { number } else { number >> shift });
            let mut addresses: Vec<_> = numbers.into_iter().map(scale).collect();
            addresses.sort();
            let ranks = Ranks::new(addresses.iter().copied());
            for address in addresses.iter().flat_map(|&it| [it - 1, it, it + 1]).chain([Address(0), Address(u64::MAX)]) {
                prop_assert_eq!(ranks.floor(address), addresses.partition_point(|&it| it <= address).checked_sub(1));
            }
        }
    }
}
