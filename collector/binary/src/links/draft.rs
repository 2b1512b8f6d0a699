//! A node while it is made.

use crate::arena::Arena;
use crate::graph::{Edge, Node, NodeIndex};
use crate::outline::FunctionIndex;
use crate::x86::probe::JUMP;
use rustc_hash::FxHashSet;
use std::sync::Mutex;
use testimpact_schemas::manifest::Positions;
use testimpact_schemas::{Digest, Hasher};

/// What few nodes show, in no order.
#[derive(Default)]
pub struct Notes {
    /// Functions that something other than their own branches enters within the bytes that a probe's jump would take.
    pub entered_under_jump: FxHashSet<FunctionIndex>,
    /// Functions that control can arrive in without their entry having run.
    pub entered_midway: FxHashSet<FunctionIndex>,
    /// The nodes that refer to `environ`.
    pub environ_readers: Vec<NodeIndex>,
    /// The nodes that refer to a way of redirecting the program's own output.
    pub redirectors: Vec<NodeIndex>,
}

/// A node being made.
#[derive(Default)]
pub struct Draft {
    pub content: Hasher,
    pub position: Option<Digest>,
    pub edges: Vec<Edge>,
    entered_under_jump: Vec<FunctionIndex>,
    entered_midway: Vec<FunctionIndex>,
    pub reads_environ: bool,
    pub redirects: bool,
    /// The function that this is.
    pub owner: Option<FunctionIndex>,
}

impl Draft {
    /// Takes only the edges of `other`, to count from `positions` on.
    pub fn take_edges(&mut self, other: Draft, positions: Option<Positions>) {
        self.edges.extend(other.edges.into_iter().map(|edge| Edge { positions, ..edge }));
    }

    pub fn enter(&mut self, function: FunctionIndex, offset: u64, bypasses_entry: bool) {
        self.entered_under_jump.extend((offset < JUMP).then_some(function));
        self.entered_midway.extend(bypasses_entry.then_some(function));
    }

    /// Leaves the draft empty, for the next node.
    pub fn finish<'a>(&mut self, index: NodeIndex, arena: &'a Arena, notes: &Mutex<Notes>) -> Node<'a> {
        let node = Node { content: self.content.finish(), position: self.position, edges: arena.keep(&self.edges) };
        if self.reads_environ
            || self.redirects
            || !self.entered_under_jump.is_empty()
            || !self.entered_midway.is_empty()
        {
            let mut notes = notes.lock().expect("nothing panics while it is held");
            notes.entered_under_jump.extend(&self.entered_under_jump);
            notes.entered_midway.extend(&self.entered_midway);
            notes.environ_readers.extend(self.reads_environ.then_some(index));
            notes.redirectors.extend(self.redirects.then_some(index));
        }
        self.edges.clear();
        *self = Draft { edges: std::mem::take(&mut self.edges), ..Draft::default() };
        node
    }
}
