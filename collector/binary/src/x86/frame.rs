//! Digests a function's stack slots by their use instead of by their place.
//!
//! Unoptimised Rust still inlines `unwrap` and its kin, in the order of their symbols' hashes, and each brings its slots
//! along. So any version bump shuffles the frames. Renumbering every offset would hide a write that moved to another
//! field of something passed by address, so a frame is cut only where objects are known to meet.

use super::common::{Common, Inert};
use super::moves::{Direction, Move, RAX, RCX, RSP};
use crate::inlined::{Inlined, Variable};
use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind, Register};
use rustc_hash::FxHashMap;
use std::ops::Range;
use testimpact_schemas::probe::Address;
use testimpact_schemas::{Digest, Hasher};

/// Finding relays takes quadratic time, so a huge function keeps them.
const MOST_STEPS: usize = 1 << 20;

struct SlotUse {
    instruction: Range<Address>,
    /// Where the offset is in the function's bytes.
    field: Range<usize>,
    offset: i64,
    /// 0 if its address is taken, or indexed.
    width: i64,
    /// For a plain move of a general register: which way, and which.
    moves: Option<(Direction, u8)>,
}

/// A use's offset and width in one number, which sorts fast.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Extent(i64);

impl Extent {
    fn of(it: &SlotUse) -> Extent {
        Extent(it.offset << 16 | it.width)
    }

    fn offset(self) -> i64 {
        self.0 >> 16
    }

    fn width(self) -> i64 {
        self.0 & 0xffff
    }
}

/// Two stores and a jump, which is how an exception is passed on.
struct HandOver {
    /// The first store, as an index into the uses.
    stores: usize,
    field: Range<usize>,
    target: Address,
}

pub struct Frame<'a> {
    inlined: &'a Inlined,
    uses: Vec<SlotUse>,
    hand_overs: Vec<HandOver>,
    /// Just past each instruction that never runs on into the next: only a jump or the unwinder comes there.
    dead_ends: Vec<Address>,
    size: i64,
}

/// Whether these move an exception and its selector, one after the other.
fn moves_exception(uses: &[SlotUse], way: Direction) -> bool {
    matches!(uses, [first, second] if first.instruction.end == second.instruction.start
        && [(first.moves, first.width), (second.moves, second.width)] == [(Some((way, RCX)), 8), (Some((way, RAX)), 4)])
}

/// Given uses in the order of their offsets, those of each offset that no lower one overlaps.
fn separate(uses: &[Extent]) -> impl Iterator<Item = &[Extent]> {
    let mut covered = 0;
    uses.chunk_by(|a, b| a.offset() == b.offset()).filter(move |slot| {
        let end = slot.iter().map(|it| it.offset() + it.width()).fold(covered, i64::max);
        slot[0].offset() >= std::mem::replace(&mut covered, end)
    })
}

impl<'a> Frame<'a> {
    pub fn new(inlined: &'a Inlined) -> Frame<'a> {
        Frame {
            inlined,
            uses: Vec::with_capacity(128),
            hand_overs: Vec::new(),
            dead_ends: Vec::with_capacity(64),
            size: 0,
        }
    }

    /// The move is at `address`, which is at `offset` in the function's bytes.
    #[inline]
    pub fn plain_move(&mut self, it: &Move, address: Address, offset: usize) {
        if it.base == RSP && it.offset_length > 0 {
            self.uses.push(SlotUse {
                instruction: address..address + it.length as u64,
                field: offset + it.length - it.offset_length..offset + it.length,
                offset: it.offset.into(),
                width: it.width.into(),
                moves: it.register.map(|register| (it.direction, register)),
            });
        }
    }

    /// Notes the moves among the inert instructions in `range` of the function at `start`, and returns where the first
    /// other instruction, or other use of the stack, is.
    pub fn past_inert(&mut self, code: &[u8], mut range: Range<usize>, start: Address) -> usize {
        while let Some(inert) = Inert::at(&code[range.start..]).filter(|it| it.length <= range.len()) {
            if inert.may_use_stack {
                let Some(it) = Move::at(&code[range.start..]) else { break };
                self.plain_move(&it, start + range.start as u64, range.start);
            }
            range.start += inert.length;
        }
        range.start
    }

    /// The instruction at `at` has `bytes` of the function's.
    pub fn common(&mut self, common: Common, at: Address, bytes: Range<usize>) {
        match common {
            Common::Branch(FlowControl::UnconditionalBranch, target) => {
                self.dead_ends.push(at + bytes.len() as u64);
                self.jump(at, bytes, target);
            }
            Common::Return => self.dead_ends.push(at + bytes.len() as u64),
            _ => {}
        }
    }

    fn jump(&mut self, at: Address, bytes: Range<usize>, target: Address) {
        if let Some(stores) = self.uses.len().checked_sub(2)
            && self.uses[stores + 1].instruction.end == at
            && moves_exception(&self.uses[stores..], Direction::Store)
        {
            self.hand_overs.push(HandOver { stores, field: bytes.start + 1..bytes.end, target });
        }
    }

    /// Any other instruction. It is at `offset` in the function's bytes. `field` says where its displacement is.
    pub fn step(&mut self, instruction: &Instruction, offset: usize, field: impl FnOnce() -> Range<usize>) {
        use Mnemonic::{Jmp, Ret, Sub, Ud2};
        let (at, mnemonic) = (Address(instruction.ip()), instruction.mnemonic());
        self.dead_ends.extend(matches!(mnemonic, Jmp | Ret | Ud2).then_some(Address(instruction.next_ip())));
        if instruction.memory_base() == Register::RSP && instruction.memory_displ_size() > 0 {
            let is_exact = instruction.memory_index() == Register::None && mnemonic != Mnemonic::Lea;
            self.uses.push(SlotUse {
                instruction: at..Address(instruction.next_ip()),
                field: field(),
                offset: instruction.memory_displacement64() as i64,
                width: if is_exact { instruction.memory_size().size() as i64 } else { 0 },
                moves: None,
            });
        } else if mnemonic == Sub && instruction.op0_register() == Register::RSP {
            self.size = self.size.wrapping_add(instruction.try_immediate(1).unwrap_or(0) as i64);
        } else if mnemonic == Jmp && instruction.op0_kind() == OpKind::NearBranch64 {
            self.jump(at, offset..offset + instruction.len(), Address(instruction.near_branch_target()));
        }
    }

    fn slots(&self, first: usize) -> [i64; 2] {
        [first, first + 1].map(|index| self.uses[index].offset)
    }

    /// Where a hand-over's block starts, if all that it does is pass on what only other hand-overs have stored.
    fn relay_start(&self, relay: &HandOver) -> Option<Address> {
        let loads =
            relay.stores.checked_sub(2).filter(|&it| moves_exception(&self.uses[it..it + 2], Direction::Load))?;
        let (start, slots) = (self.uses[loads].instruction.start, self.slots(loads));
        let mut feeders = self.hand_overs.iter().filter(|it| it.target == start);
        let is_private =
            || self.uses.iter().filter(|it| slots.contains(&it.offset)).count() == 2 * feeders.clone().count() + 2;
        let is_relay =
            self.uses[loads + 1].instruction.end == self.uses[relay.stores].instruction.start && is_private();
        (is_relay && feeders.all(|it| self.slots(it.stores) == slots)).then_some(start)
    }

    /// Each inlined call adds a relay in front of the caller's clean-up, again in their order. This blanks the relays,
    /// and takes each other hand-over to go straight to where they lead.
    fn skip_relays(&mut self, start: Address, code: &mut [u8], digest: &mut Hasher) {
        self.hand_overs.retain(|it| it.target - start < code.len() as u64);
        if self.hand_overs.len() * self.uses.len() > MOST_STEPS {
            return;
        }
        let relays: Vec<_> = self.hand_overs.iter().map(|it| self.relay_start(it)).collect();
        let next = |&index: &usize| relays.iter().position(|&it| it == Some(self.hand_overs[index].target));
        let ends: Vec<_> =
            (0..relays.len()).map(|it| std::iter::successors(Some(it), next).take(64).last().unwrap_or(it)).collect();
        let ends: Vec<_> =
            ends.iter().map(|&it| (self.slots(self.hand_overs[it].stores), self.hand_overs[it].target)).collect();
        for ((from, relay), (slots, target)) in self.hand_overs.iter().zip(relays).zip(ends).rev() {
            if let Some(relay) = relay {
                code[(relay - start) as usize..from.field.end].fill(0);
                self.uses.drain(from.stores - 2..from.stores + 2);
            } else {
                code[from.field.clone()].fill(0);
                [self.uses[from.stores].offset, self.uses[from.stores + 1].offset] = slots;
                digest.number(target - start);
            }
        }
    }

    /// The objects that hold an exception while the function, or one inlined into it, cleans up. Unoptimised code keeps
    /// nothing in registers across a jump, so a block that starts by taking `rax` and `edx` is a landing pad.
    fn exception_holders(&self, start: Address, code: &[u8]) -> Vec<Variable> {
        const TAKES_EXCEPTION: [u8; 5] = [0x48, 0x89, 0xc1, 0x89, 0xd0]; // mov rcx, rax; mov eax, edx
        let pair = |first: usize, way| {
            self.uses.get(first..first + 2).filter(|it| moves_exception(it, way)).map(|_| self.slots(first))
        };
        let stored = |&pad: &Address| {
            let first =
                self.uses.binary_search_by_key(&(pad + TAKES_EXCEPTION.len() as u64), |it| it.instruction.start);
            pair(first.ok()?, Direction::Store)
        };
        let pads = self.dead_ends.iter().filter(|&&end| code[(end - start) as usize..].starts_with(&TAKES_EXCEPTION));
        let mut holders: Vec<_> = pads.filter_map(stored).collect();
        // Where several pads meet, it is spilled and passed on first.
        let passing = |it: &HandOver| {
            let loads = it.stores.checked_sub(2)?;
            let is_next = self.uses[loads + 1].instruction.end == self.uses[it.stores].instruction.start;
            Some((pair(loads, Direction::Load).filter(|_| is_next)?, self.slots(it.stores)))
        };
        let mut onward: FxHashMap<_, _> = self.hand_overs.iter().filter_map(passing).collect();
        for index in 0.. {
            let Some(slots) = holders.get(index) else { break };
            holders.extend(onward.remove(slots));
        }
        let objects = holders.into_iter().filter(|[pointer, selector]| pointer + 8 == *selector);
        objects.map(|[start, selector]| Variable { start, end: Some(selector + 4) }).collect()
    }

    /// Where objects start: at each variable or holder, and at the first slot in use past its end. Between two of those,
    /// each slot stands alone if no address is taken.
    fn cuts(&self, holders: &[Variable]) -> Vec<i64> {
        let mut uses: Vec<_> = self.uses.iter().map(Extent::of).collect();
        uses.sort_unstable();
        uses.dedup();
        let next_used = |end: i64| {
            uses.get(uses.partition_point(|it| it.offset() < end)).map(|it| it.offset()).filter(|&it| it < self.size)
        };
        let edges =
            self.inlined.variables.iter().chain(holders).flat_map(|it| [Some(it.start), it.end.and_then(next_used)]);
        // The slot at 0 is used without an offset.
        let mut cuts: Vec<_> = edges.flatten().filter(|&cut| cut > 0).collect();
        cuts.sort_unstable();
        cuts.dedup();
        let mut rest = &uses[..];
        for (start, end) in cuts.clone().into_iter().zip(cuts.clone().into_iter().skip(1).chain([self.size])) {
            rest = &rest[rest.iter().take_while(|it| it.offset() < start).count()..];
            let piece = &rest[..rest.iter().take_while(|it| it.offset() < end).count()];
            if piece.iter().all(|it| it.width() > 0) {
                cuts.extend(separate(piece).map(|slot| slot[0].offset()).filter(|&it| it > start));
            }
        }
        cuts
    }

    /// Blanks the offsets in the `code` of the function at `start`, and returns a digest to stand for them.
    pub fn renumber(mut self, start: Address, code: &mut [u8]) -> Digest {
        let mut digest = Hasher::default();
        let mut cuts = self.cuts(&self.exception_holders(start, code));
        // Past the frame lie the caller's arguments.
        cuts.push(self.size);
        cuts.sort_unstable();
        cuts.dedup();
        if cuts.last() != Some(&self.size) {
            return digest.finish();
        }
        self.skip_relays(start, code, &mut digest);
        let (mut numbers, mut count) = (vec![0; cuts.len()], 0);
        for it in &self.uses {
            code[it.field.clone()].fill(0);
            if !(cuts[0]..self.size).contains(&it.offset) {
                digest.number(it.offset as u32 as u64);
                continue;
            }
            let piece = cuts.partition_point(|&cut| cut <= it.offset) - 1;
            if numbers[piece] == 0 {
                count += 1;
                numbers[piece] = count;
            }
            digest.number(numbers[piece] << 32 | (it.offset - cuts[piece]) as u64);
        }
        digest.finish()
    }
}
