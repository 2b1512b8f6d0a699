//! Splits a function into a digest of its code without addresses, and a list of what those addresses were.

use super::course::Course;
use super::decoder;
use super::frame::Frame;
use super::moves::{self, Direction, Move};
use super::probe::JUMP;
use crate::arena::Arena;
use crate::elf::{Elf, THREAD_LOCALS};
use crate::inlined::Inlined;
use iced_x86::{ConstantOffsets, FlowControl, Instruction, Mnemonic, OpKind, Register};
use std::ops::Range;
use testimpact_schemas::probe::Address;
use testimpact_schemas::{Digest, Hasher};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    Branch,
    /// Reads or writes exactly this many bytes.
    Access(u16),
    /// Takes the address, so anything from there on may be read.
    Pointer,
    /// As `Pointer`, but it may be only a number that looks like an address.
    Guess,
}

#[derive(Clone, Copy, Debug)]
pub struct Reference {
    pub target: Address,
    /// The instruction.
    pub at: Address,
    pub usage: Usage,
    /// A constant set just afterwards, which for a slice is its length. It is left out of the code's digest.
    pub length: Option<u64>,
    /// The function, or its table slot, that is called next with no branch between.
    pub callee: Option<Address>,
    /// The code goes on to index or advance the address. This is the index's scale, or 1.
    pub stride: Option<u8>,
    /// The last constant that the code compared with before indexing.
    pub bound: Option<u32>,
    /// The code reads 32-bit offsets from there and adds them to the address.
    pub offsets: bool,
    /// The code goes on to compare what is there, as `assert_eq!` does with a number.
    pub is_compared: bool,
    /// Every call of the function comes to this instruction. See `course`.
    pub is_certain: bool,
}

impl Reference {
    pub fn is_sure_call(&self) -> bool {
        self.is_certain && self.callee == Some(self.target)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Style {
    #[default]
    Unknown,
    Unoptimised,
    Optimised,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Scan<'a> {
    pub code: Digest,
    /// A better digest, if the function turns out to be unoptimised. See `frame`.
    pub unshuffled: Option<Digest>,
    pub references: &'a [Reference],
    pub style: Style,
    /// It has a tail call or an aligned loop. Unoptimised code can show the other signs.
    pub is_plainly_optimised: bool,
    /// One of its own branches lands within the bytes that a probe's jump would take.
    pub branches_under_jump: bool,
    pub jumps_indirectly: bool,
    pub loops: bool,
}

impl Scan<'_> {
    pub fn with_references<'a>(&self, references: &'a [Reference]) -> Scan<'a> {
        let Scan {
            code, unshuffled, style, is_plainly_optimised, branches_under_jump, jumps_indirectly, loops, ..
        } = *self;
        Scan { code, unshuffled, references, style, is_plainly_optimised, branches_under_jump, jumps_indirectly, loops }
    }
}

/// Buffers that one scan after another uses.
#[derive(Default)]
pub struct Scratch {
    code: Vec<u8>,
    references: Vec<Reference>,
}

/// What each general register holds: an index into the references found so far.
#[derive(Default)]
struct Held([Option<u32>; 16]);

impl Held {
    fn slot(register: Register) -> Option<usize> {
        moves::number(register).map(usize::from)
    }

    fn get(&self, register: Register) -> Option<usize> {
        self.0[Held::slot(register)?].map(|index| index as usize)
    }

    fn set(&mut self, register: Register, reference: Option<usize>) {
        if let Some(slot) = Held::slot(register) {
            self.0[slot] = reference.map(|index| index as u32);
        }
    }
}

struct Scanner<'a> {
    elf: &'a Elf<'a>,
    function: Range<Address>,
    scan: Scan<'static>,
    code: &'a mut Vec<u8>,
    references: &'a mut Vec<Reference>,
    held: Held,
    course: Course,
    /// The first reference since the last branch or call.
    block_start: usize,
    /// A reference that may yet get a length, and for how many more instructions.
    wants_length: Option<(usize, u8)>,
    last_bound: Option<u32>,
    uses_thread_locals: bool,
    has_frame_pointer: bool,
}

/// Scans a whole function. `inlined` is given if its frame may have been shuffled.
pub fn scan<'a>(elf: &Elf, function: Range<Address>, inlined: Option<&Inlined>, scratch: &'a mut Scratch) -> Scan<'a> {
    let mut attempt =
        |uses_thread_locals| scan_with(Scanner::new(elf, function.clone(), uses_thread_locals, scratch), inlined);
    // A thread-local's offset can be set before the instruction that shows it to be one.
    attempt(false).or_else(|| attempt(true)).unwrap_or_default().with_references(&scratch.references)
}

/// `None` if the function uses thread-locals, and the scanner does not expect that.
fn scan_with(mut scanner: Scanner, inlined: Option<&Inlined>) -> Option<Scan<'static>> {
    let (elf, function, mut frame) = (scanner.elf, scanner.function.clone(), inlined.map(Frame::new));
    let bytes = elf.bytes_in(&function);
    scanner.code.extend_from_slice(bytes);
    let mut decoder = decoder(bytes, function.start);
    let mut instruction = Instruction::default();
    // A move at the function's very end is recognised by looking past it.
    let (ahead, mut offset) = (elf.bytes_at(function.start), 0);
    while offset < bytes.len() {
        let address = function.start + offset as u64;
        if let Some(it) =
            Move::at(&ahead[offset..]).filter(|it| offset + it.length <= bytes.len() && scanner.is_plain(it))
        {
            scanner.plain_move(&it);
            frame.iter_mut().for_each(|frame| frame.plain_move(&it, address, offset));
            offset += it.length;
            continue;
        }
        decoder.set_ip(address.0);
        _ = decoder.set_position(offset);
        decoder.decode_out(&mut instruction);
        if !scanner.uses_thread_locals && reaches_thread_local(elf, &instruction) {
            return None;
        }
        let fields = || decoder.get_constant_offsets(&instruction);
        scanner.step(&instruction, offset, fields);
        if let Some(frame) = &mut frame {
            frame.step(&instruction, offset, || displacement_field(offset, fields()));
        }
        offset = decoder.position();
    }
    let code = Digest::of(&scanner.code);
    let unshuffled = frame.filter(|_| !scanner.scan.is_plainly_optimised).map(|frame| {
        let slots = frame.renumber(function.start, scanner.code);
        Hasher::default().bytes(&scanner.code).digest(slots).finish()
    });
    Some(Scan { code, unshuffled, ..scanner.scan })
}

/// Whether it goes through the thread pointer, other than for the stack's canary.
fn reaches_thread_local(elf: &Elf, instruction: &Instruction) -> bool {
    instruction.segment_prefix() == Register::FS
        && instruction.memory_displacement64() != 0x28
        && elf.thread_local_size > 0
        && !elf.is_library
}

/// Scans the instructions that `keep` accepts, as if the others and their stack slots were not there.
pub fn scan_part<'a>(
    elf: &Elf,
    function: Range<Address>,
    arena: &'a Arena,
    keep: impl Fn(Address) -> bool,
) -> Scan<'a> {
    let (bytes, mut scratch) = (elf.bytes_in(&function), Scratch::default());
    let (mut kept, mut uses_thread_locals) = (Vec::new(), false);
    for instruction in decoder(bytes, function.start) {
        kept.extend(Some(instruction.ip()).filter(|&ip| keep(Address(ip))));
        uses_thread_locals |= reaches_thread_local(elf, &instruction);
    }
    let mut scanner = Scanner::new(elf, function.clone(), uses_thread_locals, &mut scratch);
    let mut stack_slots = Vec::new();
    for &ip in &kept {
        let raw = &bytes[(Address(ip) - function.start) as usize..];
        let mut decoder = decoder(raw, Address(ip));
        let instruction = decoder.decode();
        let inner_target = Some(Address(instruction.near_branch_target())).filter(|it| function.contains(it));
        let on_stack = matches!(instruction.memory_base(), Register::RBP | Register::RSP);
        let saves_register = matches!(instruction.mnemonic(), Mnemonic::Push | Mnemonic::Pop)
            && matches!(
                instruction.op0_register(),
                Register::RBX | Register::R12 | Register::R13 | Register::R14 | Register::R15
            );
        let offset = scanner.code.len();
        if saves_register || instruction.op0_register() == Register::RSP || instruction.mnemonic() == Mnemonic::Nop {
            continue;
        } else if let Some(target) = inner_target {
            scanner.code.extend((instruction.mnemonic() as u16).to_le_bytes());
            scanner.code.extend(kept.partition_point(|&ip| ip < target.0).to_le_bytes());
        } else if on_stack {
            let slot = (instruction.memory_base(), instruction.memory_displacement64());
            let number = stack_slots.iter().position(|it| *it == slot).unwrap_or_else(|| {
                stack_slots.push(slot);
                stack_slots.len() - 1
            });
            let operands = (0..instruction.op_count())
                .map(|operand| instruction.try_immediate(operand).unwrap_or(instruction.op_register(operand) as u64));
            let index = [instruction.memory_index() as u64, u64::from(instruction.memory_index_scale())];
            let words = [instruction.code() as u64, number as u64].into_iter().chain(index).chain(operands);
            scanner.code.extend(words.flat_map(u64::to_le_bytes));
        } else {
            scanner.code.extend(&raw[..instruction.len().min(raw.len())]);
            scanner.step(&instruction, offset, || decoder.get_constant_offsets(&instruction));
        }
    }
    Scan { code: Digest::of(&scanner.code), ..scanner.scan }.with_references(arena.keep(scanner.references))
}

impl<'a> Scanner<'a> {
    fn new(
        elf: &'a Elf<'a>,
        function: Range<Address>,
        uses_thread_locals: bool,
        scratch: &'a mut Scratch,
    ) -> Scanner<'a> {
        let Scratch { code, references } = scratch;
        code.clear();
        references.clear();
        Scanner {
            elf,
            function,
            scan: Scan::default(),
            code,
            references,
            held: Held::default(),
            course: Course::default(),
            block_start: 0,
            wants_length: None,
            last_bound: None,
            uses_thread_locals,
            has_frame_pointer: false,
        }
    }

    /// Whether its offset cannot be an address.
    fn is_plain(&self, it: &Move) -> bool {
        let may_be_thread_local = self.uses_thread_locals && !self.is_on_stack(it.base);
        it.offset_length < 4
            || !(may_be_thread_local
                || (self.elf.fixed_address && self.elf.image().contains(&Address(it.offset as u64))))
    }

    fn is_on_stack(&self, base: u8) -> bool {
        base == moves::RSP || (base == moves::RBP && self.has_frame_pointer)
    }

    fn plain_move(&mut self, it: &Move) {
        self.age_pointer();
        if let Some(register) = it.register.filter(|_| it.direction != Direction::Store) {
            self.held.0[usize::from(register)] = None;
        }
    }

    /// Counts an instruction since the last pointer, and returns that if it could still get a length.
    fn age_pointer(&mut self) -> Option<usize> {
        let (index, left) = self.wants_length.take()?;
        self.wants_length = (left > 1).then_some((index, left - 1));
        Some(index)
    }

    /// Handles one instruction, whose bytes are at `offset` in `self.code`.
    fn step(&mut self, instruction: &Instruction, offset: usize, fields: impl Fn() -> ConstantOffsets) {
        if instruction.is_invalid() {
            return;
        }
        let first_new = self.references.len();
        self.follow_registers(instruction);
        let flow = instruction.flow_control();
        if instruction.op0_kind() == OpKind::NearBranch64 {
            self.direct_branch(instruction, offset, &fields);
        } else {
            self.memory_operand(instruction, offset, &fields);
            self.immediate(instruction, offset, &fields);
        }
        let new = (self.references.len() > first_new).then(|| self.references.len() - 1);
        match instruction.mnemonic() {
            Mnemonic::Call => self.call(instruction, new),
            Mnemonic::Jmp if new.is_some() => self.note_callee(instruction, new),
            Mnemonic::Cmp | Mnemonic::Test => {}
            Mnemonic::Push if instruction.op0_register() == Register::R14 => self.scan.style = Style::Optimised,
            Mnemonic::Push => {}
            Mnemonic::Nop if instruction.len() > 1 => self.looks_optimised(),
            Mnemonic::Mov if instruction.op1_kind() == OpKind::Register && new.is_none() => {
                self.has_frame_pointer |=
                    (instruction.op0_register(), instruction.op1_register()) == (Register::RBP, Register::RSP);
                self.held.set(instruction.op0_register(), self.held.get(instruction.op1_register()));
            }
            Mnemonic::Mov | Mnemonic::Lea if new.is_some() => {
                self.held.set(instruction.op0_register(), new);
                self.wants_length = new.map(|index| (index, 3));
            }
            _ => self.held.set(instruction.op0_register(), None),
        }
        if flow != FlowControl::Next {
            self.scan.jumps_indirectly |= flow == FlowControl::IndirectBranch;
            self.course.branch(instruction, flow);
            self.block_start = self.references.len();
            self.wants_length = None;
        }
    }

    fn looks_optimised(&mut self) {
        (self.scan.style, self.scan.is_plainly_optimised) = (Style::Optimised, true);
    }

    fn refer(&mut self, instruction: &Instruction, target: Address, usage: Usage, field: Range<usize>) {
        self.code[field].fill(0);
        if instruction.mnemonic() == Mnemonic::Cmp
            && let Some(last) = self.references[self.block_start..].last_mut()
        {
            last.is_compared = last.target == target && last.stride.is_none() && matches!(usage, Usage::Access(_));
        }
        let at = Address(instruction.ip());
        let reference = Reference {
            target,
            at,
            usage,
            length: None,
            callee: None,
            stride: None,
            bound: None,
            offsets: false,
            is_compared: false,
            is_certain: self.course.is_certain(instruction),
        };
        self.references.push(reference);
    }

    fn direct_branch(&mut self, instruction: &Instruction, offset: usize, fields: impl Fn() -> ConstantOffsets) {
        let target = Address(instruction.near_branch_target());
        let is_jump = instruction.mnemonic() == Mnemonic::Jmp;
        if !self.function.contains(&target) {
            if is_jump {
                self.looks_optimised();
            }
            return self.refer(instruction, target, Usage::Branch, immediate_field(offset, fields()));
        }
        self.scan.loops |= target.0 <= instruction.ip();
        // An optimiser seldom leaves a jump to the next instruction, and then mostly shows itself in other ways too.
        if is_jump && target.0 == instruction.next_ip() && self.scan.style == Style::Unknown {
            self.scan.style = Style::Unoptimised;
        }
        self.scan.branches_under_jump |= (1..JUMP).contains(&(target - self.function.start));
    }

    fn memory_operand(&mut self, instruction: &Instruction, offset: usize, fields: impl Fn() -> ConstantOffsets) {
        if instruction.memory_displ_size() < 4 || instruction.mnemonic() == Mnemonic::Nop {
            return;
        }
        let (base, displacement) = (instruction.memory_base(), instruction.memory_displacement64());
        let indexed = instruction.memory_index() != Register::None || ![Register::None, Register::RIP].contains(&base);
        let on_stack = moves::number(base).is_some_and(|base| self.is_on_stack(base));
        let size = instruction.memory_size().size() as u16;
        // `bt` and its kin can reach any bit past their operand.
        let tests_bit = matches!(instruction.mnemonic(), Mnemonic::Bt | Mnemonic::Bts | Mnemonic::Btr | Mnemonic::Btc);
        let exact = !indexed && size > 0 && !tests_bit;
        let below_image = self.elf.image().start - Address(displacement);
        let is_biased = base == Register::None
            && instruction.memory_index_scale() > 1
            && displacement > 0xffff
            && below_image < 1 << 22;
        let (target, inexact) = if base == Register::RIP {
            (Address(displacement), Usage::Pointer)
        } else if let Some(target) = self.thread_local(displacement).filter(|_| !on_stack) {
            (target, Usage::Guess)
        } else if self.elf.fixed_address && (self.elf.image().contains(&Address(displacement)) || is_biased) {
            (Address(displacement), Usage::Guess)
        } else {
            return;
        };
        let usage = if exact { Usage::Access(size) } else { inexact };
        self.refer(instruction, target, usage, displacement_field(offset, fields()));
        if indexed && (target < THREAD_LOCALS || instruction.memory_index() != Register::None) {
            self.note_stride(self.references.len() - 1, instruction);
        }
    }

    fn immediate(&mut self, instruction: &Instruction, offset: usize, fields: impl Fn() -> ConstantOffsets) {
        let wants_length = self.age_pointer();
        let last = instruction.op_count().saturating_sub(1);
        let wide =
            matches!(instruction.op_kind(last), OpKind::Immediate32 | OpKind::Immediate32to64 | OpKind::Immediate64);
        let Ok(value) = instruction.try_immediate(last) else { return };
        if instruction.mnemonic() == Mnemonic::Cmp {
            self.last_bound = u32::try_from(value).ok();
        }
        if !wide {
            return;
        }
        let address = Some(Address(value)).filter(|it| self.elf.fixed_address && self.elf.image().contains(it));
        if let Some(target) = address.or(self.thread_local(value)) {
            self.refer(instruction, target, Usage::Guess, immediate_field(offset, fields()));
            if matches!(instruction.mnemonic(), Mnemonic::Add | Mnemonic::Sub | Mnemonic::Cmp) && address.is_some() {
                self.note_stride(self.references.len() - 1, instruction);
            }
        } else if let Some(index) = self.pointer_before(instruction.op0_register()).or(wants_length)
            && instruction.mnemonic() == Mnemonic::Mov
        {
            self.code[immediate_field(offset, fields())].fill(0);
            self.references[index].length = Some(value);
            self.wants_length = None;
        }
    }

    /// The pointer in the argument before the one that `register` passes, unless it has its length already.
    fn pointer_before(&self, register: Register) -> Option<usize> {
        use Register::{R8, R9, RCX, RDI, RDX, RSI};
        let pair =
            [RDI, RSI, RDX, RCX, R8, R9].array_windows().find(|[_, second]| *second == register.full_register())?;
        self.held.get(pair[0]).filter(|&index| index >= self.block_start && self.references[index].length.is_none())
    }

    /// A program's thread-locals lie just below the thread pointer.
    fn thread_local(&self, offset: u64) -> Option<Address> {
        let below = offset.wrapping_neg();
        let inside = self.uses_thread_locals && (1..=self.elf.thread_local_size).contains(&below);
        inside.then(|| THREAD_LOCALS + self.elf.thread_local_size - below)
    }

    /// Notes arithmetic on registers that hold an address.
    fn follow_registers(&mut self, instruction: &Instruction) {
        if instruction.memory_index() != Register::None {
            for register in [instruction.memory_base(), instruction.memory_index()] {
                if let Some(index) = self.held.get(register) {
                    self.note_stride(index, instruction);
                    let reads_offset =
                        instruction.memory_index_scale() == 4 && instruction.mnemonic() == Mnemonic::Movsxd;
                    self.references[index].offsets |= reads_offset;
                }
            }
        } else if matches!(instruction.mnemonic(), Mnemonic::Add | Mnemonic::Sub | Mnemonic::Inc | Mnemonic::Dec) {
            for register in [instruction.op0_register(), instruction.op1_register()] {
                if let Some(index) = self.held.get(register) {
                    self.note_stride(index, instruction);
                }
            }
        }
    }

    fn note_stride(&mut self, index: usize, instruction: &Instruction) {
        let reference = &mut self.references[index];
        reference.stride = reference.stride.max(Some(instruction.memory_index_scale() as u8));
        reference.bound = reference.bound.max(self.last_bound);
    }

    fn note_callee(&mut self, instruction: &Instruction, operand: Option<usize>) {
        let callee = operand.or(self.held.get(instruction.op0_register())).map(|index| self.references[index].target);
        for reference in &mut self.references[self.block_start..] {
            reference.callee = callee;
        }
    }

    fn call(&mut self, instruction: &Instruction, operand: Option<usize>) {
        self.note_callee(instruction, operand);
        for register in [Register::RAX, Register::RCX, Register::RDX, Register::RSI, Register::RDI] {
            self.held.set(register, None);
        }
        self.held.0[8..12].fill(None);
    }
}

fn displacement_field(offset: usize, fields: ConstantOffsets) -> Range<usize> {
    let start = offset + fields.displacement_offset();
    start..start + fields.displacement_size()
}

fn immediate_field(offset: usize, fields: ConstantOffsets) -> Range<usize> {
    let start = offset + fields.immediate_offset();
    start..start + fields.immediate_size()
}
