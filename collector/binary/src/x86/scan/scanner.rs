//! Is shown a function's instructions in order, and follows the addresses that they name through the registers.

use super::template::Source;
use super::{Reference, Scan, Scratch, Style, Usage};
use crate::elf::{Elf, THREAD_LOCALS};
use crate::x86::common::Common;
use crate::x86::course::Course;
use crate::x86::moves::{self, Direction, Move};
use crate::x86::probe::JUMP;
use iced_x86::{ConstantOffsets, FlowControl, Instruction, Mnemonic, OpKind, Register};
use std::ops::Range;
use testimpact_schemas::probe::Address;

/// What each general register holds: an index into the references found so far.
#[derive(Default)]
struct Held {
    references: [u32; 16],
    /// A bit for each register that holds one.
    in_use: u16,
}

impl Held {
    /// Those that a call keeps: `rbx`, `rsp`, `rbp` and `r12` to `r15`.
    const KEPT: u16 = 0xf038;

    fn at(&self, number: u8) -> Option<usize> {
        (self.in_use >> number & 1 != 0).then(|| self.references[usize::from(number)] as usize)
    }

    fn put(&mut self, number: u8, reference: Option<usize>) {
        self.in_use = self.in_use & !(1 << number) | u16::from(reference.is_some()) << number;
        self.references[usize::from(number)] = reference.unwrap_or(0) as u32;
    }

    fn get(&self, register: Register) -> Option<usize> {
        if self.in_use == 0 { None } else { self.at(moves::number(register)?) }
    }

    fn set(&mut self, register: Register, reference: Option<usize>) {
        moves::number(register).into_iter().for_each(|number| self.put(number, reference));
    }
}

pub struct Scanner<'a> {
    pub elf: &'a Elf<'a>,
    pub function: Range<Address>,
    pub scan: Scan<'static>,
    pub code: &'a mut Vec<u8>,
    pub references: &'a mut Vec<Reference>,
    sources: &'a mut Vec<Source>,
    is_pinned: &'a mut bool,
    pub uses_thread_locals: bool,
    held: Held,
    course: Course,
    /// The first reference since the last branch or call.
    block_start: usize,
    /// A reference that may yet get a length, and for how many more instructions.
    wants_length: Option<(usize, u8)>,
    last_bound: Option<u32>,
    has_frame_pointer: bool,
}

impl<'a> Scanner<'a> {
    pub fn new(
        elf: &'a Elf<'a>,
        function: Range<Address>,
        uses_thread_locals: bool,
        scratch: &'a mut Scratch,
    ) -> Scanner<'a> {
        let Scratch { code, references, sources, is_pinned } = scratch;
        code.clear();
        references.clear();
        sources.clear();
        // Only in these can a plain number be an address.
        *is_pinned = uses_thread_locals || elf.fixed_address;
        Scanner {
            elf,
            function,
            scan: Scan::default(),
            code,
            references,
            sources,
            is_pinned,
            held: Held::default(),
            course: Course::default(),
            block_start: 0,
            wants_length: None,
            last_bound: None,
            uses_thread_locals,
            has_frame_pointer: false,
        }
    }

    /// Whether an instruction that is [`crate::x86::common::Inert`] would tell it nothing.
    pub fn is_idle(&self) -> bool {
        self.held.in_use == 0 && self.wants_length.is_none() && !self.uses_thread_locals && !self.elf.fixed_address
    }

    /// Whether its offset cannot be an address.
    pub fn is_plain(&self, it: &Move) -> bool {
        let may_be_thread_local = self.uses_thread_locals && !self.is_on_stack(it.base);
        it.offset_length < 4
            || !(may_be_thread_local
                || (self.elf.fixed_address && self.elf.image().contains(&Address(it.offset as u64))))
    }

    fn is_on_stack(&self, base: u8) -> bool {
        base == moves::RSP || (base == moves::RBP && self.has_frame_pointer)
    }

    pub fn plain_move(&mut self, it: &Move) {
        self.age_pointer();
        if let Some(register) = it.register.filter(|_| it.direction != Direction::Store) {
            self.held.put(register, None);
        }
    }

    /// Counts an instruction since the last pointer, and returns that if it could still get a length.
    fn age_pointer(&mut self) -> Option<usize> {
        let (index, left) = self.wants_length.take()?;
        self.wants_length = (left > 1).then_some((index, left - 1));
        Some(index)
    }

    /// Handles the instruction at `at`, which has `bytes` of `self.code`. False if it takes [`Scanner::step`] after all.
    pub fn common(&mut self, common: Common, at: Address, bytes: Range<usize>) -> bool {
        let field = bytes.end.saturating_sub(4)..bytes.end;
        match common {
            Common::Branch(flow, target) if self.function.contains(&target) && flow != FlowControl::Call => {
                self.inner_branch(at..at + bytes.len() as u64, target, flow == FlowControl::UnconditionalBranch);
                self.end_block(at, flow, target);
            }
            Common::Branch(FlowControl::Call, target) if !self.function.contains(&target) => {
                let operand = self.refer(at, target, Usage::Branch, field);
                self.call(Some(operand));
                self.end_block(at, FlowControl::Call, target);
            }
            Common::Branch(..) => return false,
            Common::CallThrough(slot) => {
                let operand = self.refer(at, slot, Usage::Access(8), field);
                self.call(Some(operand));
                self.end_block(at, FlowControl::IndirectCall, Address(0));
            }
            Common::CallRegister(register) => {
                self.call(self.held.at(register));
                self.end_block(at, FlowControl::IndirectCall, Address(0));
            }
            Common::Return => self.end_block(at, FlowControl::Return, Address(0)),
            Common::Take { register, target, loads } => {
                let taken = self.refer(at, target, if loads { Usage::Access(8) } else { Usage::Pointer }, field);
                self.take(Some(register), taken);
            }
        }
        true
    }

    /// Handles one instruction, whose bytes are at `offset` in `self.code`.
    pub fn step(&mut self, instruction: &Instruction, offset: usize, fields: impl Fn() -> ConstantOffsets) {
        if instruction.is_invalid() {
            return;
        }
        let first_new = self.references.len();
        self.follow_registers(instruction);
        if instruction.op0_kind() == OpKind::NearBranch64 {
            self.direct_branch(instruction, offset, &fields);
        } else {
            self.memory_operand(instruction, offset, &fields);
            self.immediate(instruction, offset, &fields);
        }
        let new = (self.references.len() > first_new).then(|| self.references.len() - 1);
        match instruction.mnemonic() {
            Mnemonic::Call => self.call(new.or(self.held.get(instruction.op0_register()))),
            Mnemonic::Jmp if new.is_some() => self.note_callee(new),
            Mnemonic::Cmp | Mnemonic::Test => {}
            Mnemonic::Push if instruction.op0_register() == Register::R14 => self.scan.style = Style::Optimised,
            Mnemonic::Push => {}
            Mnemonic::Nop if instruction.len() > 1 => self.looks_optimised(),
            Mnemonic::Mov if instruction.op1_kind() == OpKind::Register && new.is_none() => {
                self.has_frame_pointer |=
                    (instruction.op0_register(), instruction.op1_register()) == (Register::RBP, Register::RSP);
                self.held.set(instruction.op0_register(), self.held.get(instruction.op1_register()));
            }
            Mnemonic::Mov | Mnemonic::Lea if let Some(new) = new => {
                self.take(moves::number(instruction.op0_register()), new)
            }
            _ => self.held.set(instruction.op0_register(), None),
        }
        if instruction.flow_control() != FlowControl::Next {
            self.end_block(
                Address(instruction.ip()),
                instruction.flow_control(),
                Address(instruction.near_branch_target()),
            );
        }
    }

    fn take(&mut self, register: Option<u8>, reference: usize) {
        register.into_iter().for_each(|register| self.held.put(register, Some(reference)));
        self.wants_length = Some((reference, 3));
    }

    fn end_block(&mut self, at: Address, flow: FlowControl, target: Address) {
        self.scan.jumps_indirectly |= flow == FlowControl::IndirectBranch;
        self.course.branch(at, flow, target);
        self.block_start = self.references.len();
        self.wants_length = None;
    }

    fn looks_optimised(&mut self) {
        (self.scan.style, self.scan.is_plainly_optimised) = (Style::Optimised, true);
    }

    fn refer_by(&mut self, instruction: &Instruction, target: Address, usage: Usage, field: Range<usize>) -> usize {
        if instruction.mnemonic() == Mnemonic::Cmp
            && let Some(last) = self.references[self.block_start..].last_mut()
        {
            *self.is_pinned = true;
            last.is_compared = last.target == target && last.stride.is_none() && matches!(usage, Usage::Access(_));
        }
        self.refer(Address(instruction.ip()), target, usage, field)
    }

    /// Returns the new reference's index.
    #[inline]
    fn refer(&mut self, at: Address, target: Address, usage: Usage, field: Range<usize>) -> usize {
        self.sources.push(Source { field: field.start, callee: None });
        self.code[field].fill(0);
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
            is_certain: self.course.is_certain(at),
        };
        self.references.push(reference);
        self.references.len() - 1
    }

    fn direct_branch(&mut self, instruction: &Instruction, offset: usize, fields: impl Fn() -> ConstantOffsets) {
        let target = Address(instruction.near_branch_target());
        let is_jump = instruction.mnemonic() == Mnemonic::Jmp;
        if self.function.contains(&target) {
            return self.inner_branch(Address(instruction.ip())..Address(instruction.next_ip()), target, is_jump);
        }
        if is_jump {
            self.looks_optimised();
        }
        // The course depends on which way a jump leaves.
        *self.is_pinned |= instruction.mnemonic() != Mnemonic::Call;
        self.refer_by(instruction, target, Usage::Branch, immediate_field(offset, fields()));
    }

    fn inner_branch(&mut self, instruction: Range<Address>, target: Address, is_jump: bool) {
        self.scan.loops |= target <= instruction.start;
        // An optimiser seldom leaves a jump to the next instruction, and then mostly shows itself in other ways too.
        if self.scan.style == Style::Unknown && is_jump && target == instruction.end {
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
        let new = self.refer_by(instruction, target, usage, displacement_field(offset, fields()));
        if indexed && (target < THREAD_LOCALS || instruction.memory_index() != Register::None) {
            self.note_stride(new, instruction);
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
            let new = self.refer_by(instruction, target, Usage::Guess, immediate_field(offset, fields()));
            if matches!(instruction.mnemonic(), Mnemonic::Add | Mnemonic::Sub | Mnemonic::Cmp) && address.is_some() {
                self.note_stride(new, instruction);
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

    /// `operand` is the reference that says where control goes.
    fn note_callee(&mut self, operand: Option<usize>) {
        let callee = operand.map(|index| self.references[index].target);
        for reference in &mut self.references[self.block_start..] {
            reference.callee = callee;
        }
        self.sources[self.block_start..].iter_mut().for_each(|source| source.callee = operand);
    }

    fn call(&mut self, operand: Option<usize>) {
        self.note_callee(operand);
        self.held.in_use &= Held::KEPT;
    }
}

pub fn displacement_field(offset: usize, fields: ConstantOffsets) -> Range<usize> {
    let start = offset + fields.displacement_offset();
    start..start + fields.displacement_size()
}

fn immediate_field(offset: usize, fields: ConstantOffsets) -> Range<usize> {
    let start = offset + fields.immediate_offset();
    start..start + fields.immediate_size()
}
