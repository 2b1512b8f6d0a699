//! Tests of the whole program, with real compilers, processes, repositories and servers.

mod attach;
mod baselines;
mod builds;
mod cmake;
mod coverage;
mod digests;
mod docs;
mod faults;
mod generated;
mod hostile;
mod inputs;
mod loop_tools;
mod output;
mod roles;
mod running;
mod sharing;
mod support;
