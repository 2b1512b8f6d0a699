//! A test's output, of which only the two ends are kept if it is endless.

use std::collections::VecDeque;

pub struct Captured {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    half: usize,
    dropped: u64,
}

impl Captured {
    pub fn new(limit: usize) -> Captured {
        Captured { head: Vec::new(), tail: VecDeque::new(), half: limit / 2, dropped: 0 }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        let (head, tail) = bytes.split_at(bytes.len().min(self.half - self.head.len()));
        self.head.extend_from_slice(head);
        self.tail.extend(tail);
        let excess = self.tail.len().saturating_sub(self.half);
        self.tail.drain(..excess);
        self.dropped += excess as u64;
    }

    pub fn head(&self) -> &[u8] {
        &self.head
    }

    pub fn into_bytes(mut self) -> Vec<u8> {
        if self.dropped > 0 {
            self.head.extend(format!("\n[... {} bytes left out ...]\n", self.dropped).bytes());
        }
        self.head.extend(self.tail);
        self.head
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ends_of_a_long_output_are_kept() {
        let mut captured = Captured::new(8);
        ["abc", "defghi", "jkl"].iter().for_each(|piece| captured.push(piece.as_bytes()));
        assert_eq!(captured.into_bytes(), b"abcd\n[... 4 bytes left out ...]\nijkl");
    }
}
