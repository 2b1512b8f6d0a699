//! A list of numbers for each number up to some count, all in one allocation.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Lists {
    members: Vec<u32>,
    /// Where each list starts, then the count of all members.
    starts: Vec<u32>,
}

impl Lists {
    /// Each pair is a list and one of its members.
    pub fn new(count: usize, pairs: impl Iterator<Item = (u32, u32)> + Clone) -> Lists {
        let mut starts = vec![0; count + 1];
        pairs.clone().for_each(|(list, _)| starts[list as usize] += 1);
        (1..starts.len()).for_each(|list| starts[list] += starts[list - 1]);
        let mut members = vec![0; starts[count] as usize];
        pairs.for_each(|(list, member)| {
            starts[list as usize] -= 1;
            members[starts[list as usize] as usize] = member;
        });
        Lists { members, starts }
    }

    pub fn of(&self, list: u32) -> &[u32] {
        &self.members[self.starts[list as usize] as usize..self.starts[list as usize + 1] as usize]
    }
}
