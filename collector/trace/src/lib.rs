//! Starts a process tree and observes it, on Linux. All of testimpact's unsafe system calls are here.
//!
//! A [`Spawner`] starts processes under a seccomp filter that pauses each interesting system call and tells a
//! [`Listener`]. Nothing is traced, so debuggers and LeakSanitizer keep working.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("testimpact runs only on x86-64 Linux");

mod event;
mod filter;
mod inject;
pub mod keeper;
mod launch;
mod listener;
mod quiet;
mod shared;
mod spawner;
mod task;
mod x86;

pub use event::{Access, Endpoint, Event};
pub use filter::Watch;
pub use inject::{Diversion, LoadBias, Mapping};
pub use launch::Launch;
pub use listener::{Interruptible, Listener, Notification};
pub use quiet::QuietSearch;
pub use shared::{SharedCode, SharedMap};
pub use spawner::{Report, Spawner};
pub use task::{Group, RemoteAddress, Rest, Task};
