//! A copy of a module's code in which each function's entry jumps to a stub.
//!
//! The stub counts the call in the shared map, runs the instructions that the jump displaced, and jumps back.
//! After 2,048 calls it restores the entry with one store, so hot code runs at full speed.

use super::common::past_inert;
use super::decoder;
use crate::elf::{Elf, ElfError, Segment};
use iced_x86::{FlowControl, Instruction, Register};
use testimpact_schemas::probe::{Address, Pages, ProbeLayout, page_ceil, page_floor};

/// The size of the jump that replaces an entry.
pub const JUMP: u64 = 5;
/// Each site has a 16-bit counter in the map.
pub const COUNTER: usize = 2;
/// Added per call, so that the counter's sign flips after 2,048 calls.
const STEP: u8 = 16;
/// The most that a stub and the code that retires it can take.
const STUB_LIMIT: u64 = 96;
/// The last instruction that a jump overwrites can be 15 bytes long.
const DISPLACED_LIMIT: usize = JUMP as usize - 1 + 15;
const CACHE_LINE: u64 = 64;
/// The space beside a library or below a fixed-address program is taken, so their stubs go this far away.
const FAR: u64 = 0x5000_0000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Trampolines {
    Retiring,
    /// For servers, whose map is read and cleared between tests.
    Lasting,
}

pub struct ProbedCode<'a> {
    pub layout: ProbeLayout,
    /// May be shorter than its pages.
    pub stubs: Vec<u8>,
    /// Likewise, at the end of the file.
    pub(super) original: &'a [u8],
    /// Each entry with its stub, sorted.
    pub(super) jumps: Vec<(Address, Address)>,
}

impl ProbedCode<'_> {
    /// The code with its jumps, from `offset` in the layout's text. A piece at a time stays in the processor's cache.
    pub fn read_text(&self, offset: u64, piece: &mut [u8]) {
        let original = self.original.get(offset as usize..).unwrap_or_default();
        let (copied, rest) = piece.split_at_mut(original.len().min(piece.len()));
        copied.copy_from_slice(&original[..copied.len()]);
        rest.fill(0);
        let start = |entry: Address| (entry - self.layout.text.address).wrapping_sub(offset) as i64;
        let first = self.jumps.partition_point(|&(entry, _)| start(entry) <= -(JUMP as i64));
        let length = piece.len() as i64;
        for &(entry, stub) in self.jumps[first..].iter().take_while(|jump| start(jump.0) < length) {
            let jump = [0xe9].into_iter().chain(((stub - (entry + JUMP)) as u32).to_le_bytes());
            jump.zip(start(entry)..)
                .filter(|(_, at)| (0..length).contains(at))
                .for_each(|(byte, at)| piece[at as usize] = byte);
        }
    }
}

/// Machine code under construction at a known address.
pub(super) struct Assembler {
    start: Address,
    pub bytes: Vec<u8>,
}

impl Assembler {
    pub fn new(start: Address) -> Assembler {
        Assembler { start, bytes: Vec::new() }
    }

    pub fn here(&self) -> Address {
        self.start + self.bytes.len() as u64
    }

    /// An instruction made of `opcode`, the distance from its own end to `target`, and `immediate`.
    pub fn relative(&mut self, opcode: &[u8], target: Address, immediate: &[u8]) {
        let end = self.here() + (opcode.len() + 4 + immediate.len()) as u64;
        self.bytes.extend_from_slice(opcode);
        self.bytes.extend(((target - end) as u32).to_le_bytes());
        self.bytes.extend_from_slice(immediate);
    }

    pub fn jump(&mut self, target: Address) {
        self.relative(&[0xe9], target, &[]);
    }

    /// The instructions that a jump at `entry` overwrites, then a jump to those that follow them.
    /// `None` if they cannot run anywhere else.
    pub fn displaced(&mut self, code: &[u8], entry: Address) -> Option<()> {
        if let Some(start) = inert_start(code) {
            self.bytes.extend_from_slice(start);
            self.jump(entry + start.len() as u64);
            return Some(());
        }
        let mut decoder = decoder(code, entry);
        while decoder.ip() < entry.0 + JUMP {
            let offset = decoder.position();
            let instruction = Some(decoder.decode()).filter(|it| !it.is_invalid())?;
            let raw = &code[offset..decoder.position()];
            let displacement = decoder.get_constant_offsets(&instruction).displacement_offset();
            let target = Address(instruction.near_branch_target());
            match instruction.flow_control() {
                FlowControl::Next if instruction.mnemonic() == iced_x86::Mnemonic::Syscall => return None,
                FlowControl::Next => self.copy(&instruction, raw, displacement),
                FlowControl::ConditionalBranch if instruction.is_jcc_short_or_near() => {
                    self.relative(&[0x0f, 0x80 + instruction.condition_code() as u8 - 1], target, &[]);
                }
                FlowControl::UnconditionalBranch => {
                    self.jump(target);
                    return Some(());
                }
                FlowControl::Return | FlowControl::IndirectBranch | FlowControl::Exception => {
                    self.copy(&instruction, raw, displacement);
                    return Some(());
                }
                FlowControl::Call | FlowControl::IndirectCall if instruction.next_ip() >= entry.0 + JUMP => {
                    return self.call(&instruction);
                }
                _ => return None,
            }
        }
        self.jump(Address(decoder.ip()));
        Some(())
    }

    fn copy(&mut self, instruction: &Instruction, raw: &[u8], displacement: usize) {
        if instruction.is_ip_rel_memory_operand() {
            self.relative(&raw[..displacement], Address(instruction.ip_rel_memory_address()), &raw[displacement + 4..]);
        } else {
            self.bytes.extend_from_slice(raw);
        }
    }

    /// Calls with the original return address, since no unwinder knows the stubs.
    fn call(&mut self, call: &Instruction) -> Option<()> {
        self.bytes.extend([0x50, 0x50]); // push rax; push rax
        self.relative(&[0x48, 0x8d, 0x05], Address(call.next_ip()), &[]); // lea rax, [return address]
        self.bytes.extend([0x48, 0x89, 0x44, 0x24, 0x08, 0x58]); // mov [rsp + 8], rax; pop rax
        let register = call.op0_register();
        if call.is_call_near() {
            self.jump(Address(call.near_branch_target()));
        } else if call.is_call_near_indirect() && call.is_ip_rel_memory_operand() {
            self.relative(&[0xff, 0x25], Address(call.ip_rel_memory_address()), &[]); // jmp [slot]
        } else if register.is_gpr64() && register != Register::RSP {
            let number = register.number() as u8;
            self.bytes.extend([0x40 | (number >> 3), 0xff, 0xe0 | (number & 7)]); // jmp register
        } else {
            return None;
        }
        Some(())
    }
}

/// The instructions that a jump would overwrite, if they can be copied as they are, as most can.
fn inert_start(code: &[u8]) -> Option<&[u8]> {
    code.get(..past_inert(code, 0..JUMP as usize)).filter(|start| start.len() >= JUMP as usize)
}

/// Whether the instructions at the start of a function can move to a stub.
pub fn can_displace(code: &[u8], entry: Address) -> bool {
    inert_start(code).is_some() || Assembler::new(entry).displaced(code, entry).is_some()
}

/// The one segment that gets probes, if stubs can reach all of the module.
pub fn probed_segment(elf: &Elf) -> Option<Segment> {
    let image = elf.image();
    let within_reach = image.end - image.start < FAR / 2;
    elf.segments.iter().filter(|it| it.executable && within_reach).max_by_key(|it| it.file_size).copied()
}

/// The pages of code that hold the sorted `sites`, and free addresses for stubs and a map of the given sizes. Each
/// site jumps to the start of the stubs until it is told otherwise.
pub(super) fn lay_out<'a>(elf: &Elf<'a>, sites: &[Address], stubs: u64, map: u64) -> Option<ProbedCode<'a>> {
    let segment = probed_segment(elf)?;
    let (start, end) = (page_floor(sites.first()?.0), page_ceil(sites.last()?.0.checked_add(8)?));
    let end = end.min(page_ceil(segment.address.0 + segment.file_size));
    let offset = segment.offset.checked_add(start)?.checked_sub(segment.address.0)?;
    let original = elf.bytes.get(offset as usize..)?;
    let length = end.checked_sub(start).filter(|_| sites[sites.len() - 1].0 + JUMP <= end)?;
    let original = &original[..original.len().min(length as usize)];
    let (stubs, map) = (page_ceil(stubs), page_ceil(map));
    let base = Address(page_floor(elf.image().start.0));
    let stubs_address = match (elf.fixed_address, elf.interpreter.is_some() && elf.is_pie) {
        (true, _) => base + FAR,
        (false, true) => base - stubs - map,
        (false, false) => base - FAR,
    };
    let layout = ProbeLayout {
        text: Pages { address: Address(start), length },
        stubs: Pages { address: stubs_address, length: stubs },
        map: Pages { address: stubs_address + stubs, length: map },
    };
    Some(ProbedCode {
        layout,
        stubs: Vec::new(),
        original,
        jumps: sites.iter().map(|&it| (it, stubs_address)).collect(),
    })
}

/// Probes `sites`. Site `n` counts in the map's `n`th counter.
pub fn probe<'a>(program: &'a [u8], sites: &[Address], trampolines: Trampolines) -> Result<ProbedCode<'a>, ElfError> {
    probe_sites(&Elf::outline(program)?, sites, trampolines).ok_or(ElfError::Layout)
}

/// What a stub is made from.
#[derive(Clone, Default)]
struct Site {
    /// In the order of addresses.
    place: usize,
    /// The word that retiring restores, with its bytes.
    window: Option<(Address, [u8; 8])>,
    start: [u8; DISPLACED_LIMIT],
}

fn probe_sites<'a>(elf: &Elf<'a>, sites: &[Address], trampolines: Trampolines) -> Option<ProbedCode<'a>> {
    const RETIRE_SIZE: u64 = 33;
    let count = sites.len() as u64;
    let mut sorted: Vec<_> = sites.iter().copied().zip(0..).collect();
    sorted.sort_unstable();
    let (sorted, numbers): (Vec<_>, Vec<usize>) = sorted.into_iter().unzip();
    let mut code = lay_out(elf, &sorted, count * STUB_LIMIT, count * COUNTER as u64)?;
    let (layout, original) = (code.layout, code.original);
    let word_at = |at: Address| Some((at, *original.get((at - layout.text.address) as usize..)?.first_chunk()?));
    // The code is read in the order of its addresses, which is kind to the cache.
    let mut read = vec![Site::default(); sites.len()];
    for (place, (number, &entry)) in numbers.into_iter().zip(&sorted).enumerate() {
        let window = restorable_word(&sorted, place).filter(|_| trampolines == Trampolines::Retiring);
        let (own, mut start) = (elf.bytes_in(&(entry..entry + DISPLACED_LIMIT as u64)), [0; DISPLACED_LIMIT]);
        start[..own.len()].copy_from_slice(own);
        read[number] = Site { place, window: window.and_then(word_at), start };
    }
    // The code that retires stubs is rarely run, so it keeps to pages of its own.
    let mut retiring = Assembler::new(layout.stubs.address);
    let mut stubs = Assembler::new(layout.stubs.address + count * RETIRE_SIZE);
    for (index, (&entry, Site { place, window, start })) in sites.iter().zip(read).enumerate() {
        code.jumps[place].1 = stubs.here();
        let counter = layout.map.address + (index * COUNTER) as u64;
        if let Some((window, original)) = window {
            stubs.relative(&[0x66, 0x83, 0x05], counter, &[STEP]); // add word [counter], STEP
            stubs.relative(&[0x0f, 0x88], retiring.here(), &[]); // js retire
            retiring.bytes.extend([0x50, 0x48, 0xb8]); // push rax; movabs rax, original
            retiring.bytes.extend(original);
            retiring.relative(&[0x48, 0x89, 0x05], window, &[]); // mov [window], rax
            retiring.bytes.push(0x58); // pop rax
            // Other processes share the counter, and must not wrap it round to zero.
            retiring.relative(&[0x66, 0xc7, 0x05], counter, &[0x00, 0x80]); // mov word [counter], 0x8000
            retiring.jump(stubs.here());
        } else {
            // Threads that all wrote at each call would fight over the counter's cache line.
            stubs.relative(&[0x80, 0x3d], counter, &[0x00]); // cmp byte [counter], 0
            stubs.bytes.extend([0x75, 0x07]); // jne past the next
            stubs.relative(&[0xc6, 0x05], counter, &[0x01]); // mov byte [counter], 1
        }
        stubs.displaced(&start, entry)?;
    }
    let mut bytes = retiring.bytes;
    bytes.resize((count * RETIRE_SIZE) as usize, 0xcc);
    bytes.extend(stubs.bytes);
    (bytes.len() as u64 <= layout.stubs.length).then_some(ProbedCode { stubs: bytes, ..code })
}

/// Eight bytes that cover a site's jump, touch no other, and lie in one cache line, where a store is atomic.
fn restorable_word(sites: &[Address], index: usize) -> Option<Address> {
    let entry = sites[index];
    let (before, after) = (index.checked_sub(1).map(|it| sites[it]), sites.get(index + 1));
    (0..=8 - JUMP).map(|back| entry - back).find(|&start| {
        start.0 % CACHE_LINE <= CACHE_LINE - 8
            && before.is_none_or(|before| before + JUMP <= start)
            && after.is_none_or(|&after| start + 8 <= after)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_the_same_in_pieces_of_any_size() {
        let pages = |address, length| Pages { address: Address(address), length };
        let layout = ProbeLayout { text: pages(0x1000, 24), stubs: pages(0, 0), map: pages(0, 0) };
        let jumps = [(0x1000, 0x1105), (0x1005, 0x1009), (0x100d, 0x1012)].map(|it| (Address(it.0), Address(it.1)));
        let code = ProbedCode { layout, stubs: Vec::new(), original: &[7; 21], jumps: jumps.into() };
        let expected = [0xe9, 0, 1, 0, 0, 0xe9, 0xff, 0xff, 0xff, 0xff, 7, 7, 7, 0xe9, 0, 0, 0, 0, 7, 7, 7, 0, 0, 0];
        for size in 1..=expected.len() {
            let mut text = [1; 24];
            text.chunks_mut(size).zip((0..).step_by(size)).for_each(|(piece, offset)| code.read_text(offset, piece));
            assert_eq!(text, expected, "in pieces of {size}");
        }
    }
}
