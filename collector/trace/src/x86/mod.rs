//! All that knows x86-64's system calls and instructions.

pub mod bootstrap;
pub mod calls;
