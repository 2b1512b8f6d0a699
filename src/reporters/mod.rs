//! Ways to tell of a run. The runner emits events, and each reporter renders them.

pub mod filters;
pub mod html;
pub mod human;
pub mod junit;
pub mod markdown;
