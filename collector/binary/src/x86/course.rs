//! Tells which instructions every call of a function comes to, unless it unwinds or never returns.

use iced_x86::FlowControl;
use testimpact_schemas::probe::Address;

const NEVER: Address = Address(u64::MAX);

/// Is shown a function's branches in order. A wrong answer costs speed or precision, and never safety.
#[derive(Default)]
pub struct Course {
    /// Every path meets again here.
    meets_at: Address,
    /// What lies before that is jumped over on all paths, as a landing pad is.
    is_skipping: bool,
}

impl Course {
    pub fn is_certain(&self, instruction: Address) -> bool {
        instruction >= self.meets_at
    }

    #[inline]
    pub fn branch(&mut self, at: Address, flow: FlowControl, target: Address) {
        let is_certain = self.is_certain(at);
        if self.is_skipping && !is_certain {
            return;
        }
        let target = match flow {
            FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => target,
            FlowControl::Return | FlowControl::IndirectBranch => NEVER,
            _ => return,
        };
        let leaves = target <= at && flow == FlowControl::UnconditionalBranch;
        self.meets_at = self.meets_at.max(if leaves { NEVER } else { target });
        self.is_skipping = is_certain && flow == FlowControl::UnconditionalBranch;
    }
}
