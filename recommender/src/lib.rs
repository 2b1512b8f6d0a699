//! Decides which tests to run, and why. Everything here is pure except [`git`].
//!
//! The rule: a test is skipped only if it has a passing record, and every method and input in that record has the same
//! digest now.

mod choose;
mod compare;
mod diff;
pub mod git;
mod judge;
mod reach;
pub mod shard;

pub use choose::{Candidate, Choice, Chosen, choose};
pub use compare::{Between, Recommendation};
pub use diff::{MethodChange, changed_methods};
pub use judge::{EnvironmentId, Judge, Subject, World};
pub use reach::{Target, methods_where, reached_ids, tests_by_group, unreached, who_reaches};
