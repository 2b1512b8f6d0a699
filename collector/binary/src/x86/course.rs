//! Tells which instructions every call of a function comes to, unless it unwinds or never returns.

use iced_x86::{FlowControl, Instruction};

/// Is shown a function's branches in order. A wrong answer costs speed or precision, and never safety.
#[derive(Default)]
pub struct Course {
    /// Every path meets again here.
    meets_at: u64,
    /// What lies before that is jumped over on all paths, as a landing pad is.
    is_skipping: bool,
}

impl Course {
    pub fn is_certain(&self, instruction: &Instruction) -> bool {
        instruction.ip() >= self.meets_at
    }

    pub fn branch(&mut self, instruction: &Instruction, flow: FlowControl) {
        let is_certain = self.is_certain(instruction);
        if self.is_skipping && !is_certain {
            return;
        }
        let target = match flow {
            FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => instruction.near_branch_target(),
            FlowControl::Return | FlowControl::IndirectBranch => u64::MAX,
            _ => return,
        };
        let leaves = target <= instruction.ip() && flow == FlowControl::UnconditionalBranch;
        self.meets_at = self.meets_at.max(if leaves { u64::MAX } else { target });
        self.is_skipping = is_certain && flow == FlowControl::UnconditionalBranch;
    }
}
