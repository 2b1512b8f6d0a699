//! Digests of the nodes of a graph that may have cycles. Each covers the node's own content and all that it reaches,
//! stopping at nodes that have a name.

use testimpact_schemas::manifest::Positions;
use testimpact_schemas::{Digest, Hasher};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeIndex(pub u32);

impl NodeIndex {
    pub fn get(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Edge {
    pub to: NodeIndex,
    /// The least that a test has to see for the edge to count in a digest. `None` if it never does.
    pub positions: Option<Positions>,
    /// It is a call that each run of its function makes.
    pub is_sure_call: bool,
}

impl Edge {
    pub fn to(to: NodeIndex) -> Edge {
        Edge { to, positions: Some(Positions::Plain), is_sure_call: false }
    }

    fn counts_at(&self, positions: Positions) -> bool {
        self.positions.is_some_and(|least| least <= positions)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Node<'a> {
    pub content: Digest,
    /// The part of its content that is a source position, for a test that reads one.
    pub position: Option<Digest>,
    /// In an order that matters.
    pub edges: &'a [Edge],
}

const UNSEEN: u32 = u32::MAX - 1;
const DONE: u32 = u32::MAX;

/// Two nodes get the same digest only if nothing that they reach tells them apart.
///
/// They come from Tarjan's search for strongly connected components, with a stack of its own since chains of data can be
/// long. The search passes over named nodes: no digest depends on theirs.
pub struct Digests<'a> {
    nodes: &'a [Node<'a>],
    names: &'a [Option<Digest>],
    positions: Positions,
    /// What stands for each node wherever it is referred to: its name, or else its digest.
    stand_ins: Vec<Digest>,
    /// For an open node, the lowest place in `open` that it is known to reach.
    low: Vec<u32>,
    open: Vec<usize>,
}

impl<'a> Digests<'a> {
    /// Covers all that `roots`, which have no names, reach. `names` may be shorter than `nodes`.
    pub fn new(
        nodes: &'a [Node],
        names: &'a [Option<Digest>],
        positions: Positions,
        roots: impl Iterator<Item = usize>,
    ) -> Digests<'a> {
        let each = || names.iter().copied().chain(std::iter::repeat_n(None, nodes.len() - names.len()));
        let mut digests = Digests {
            nodes,
            names,
            positions,
            stand_ins: each().map(Option::unwrap_or_default).collect(),
            low: each().map(|name| if name.is_some() { DONE } else { UNSEEN }).collect(),
            open: Vec::new(),
        };
        let mut path = Vec::new();
        for root in roots {
            if digests.low[root] == UNSEEN {
                digests.search(root, &mut path);
            }
        }
        digests
    }

    /// Covers every node.
    pub fn of_all(nodes: &'a [Node], names: &'a [Option<Digest>], positions: Positions) -> Digests<'a> {
        // Data comes last, and once that is done most functions need no search.
        Digests::new(nodes, names, positions, (0..nodes.len()).rev())
    }

    pub fn get(&self, node: usize) -> Digest {
        if self.names.get(node).is_some_and(Option::is_some) { self.digest_of(node) } else { self.stand_ins[node] }
    }

    fn search(&mut self, root: usize, path: &mut Vec<(usize, u32, &'a [Edge])>) {
        let mut entering = Some(root);
        loop {
            if let Some(node) = entering.take() {
                self.low[node] = self.open.len() as u32;
                path.push((node, self.low[node], self.nodes[node].edges));
                self.open.push(node);
            }
            let Some((node, place, edges)) = path.last_mut() else { return };
            while let Some((edge, rest)) = edges.split_first() {
                let low = if edge.counts_at(self.positions) { self.low[edge.to.get()] } else { DONE };
                if low == UNSEEN {
                    entering = Some(edge.to.get());
                    break;
                }
                (self.low[*node], *edges) = (self.low[*node].min(low), rest);
            }
            if entering.is_none() {
                if self.low[*node] == *place {
                    self.close(*place as usize);
                }
                path.pop();
            }
        }
    }

    fn digest_of(&self, node: usize) -> Digest {
        let mut digest = Hasher::default();
        digest.digest(self.nodes[node].content);
        if let Some(position) = self.nodes[node].position.filter(|_| self.positions >= Positions::Passed) {
            digest.digest(position);
        }
        for edge in self.nodes[node].edges.iter().filter(|edge| edge.counts_at(self.positions)) {
            digest.digest(self.stand_ins[edge.to.get()]);
        }
        digest.finish()
    }

    /// Digests the component that starts at `place`. Within a cycle, members are refined by their neighbours until no
    /// more of them come apart; then each also takes in the whole.
    fn close(&mut self, place: usize) {
        if let [only] = self.open[place..] {
            self.stand_ins[only] = self.digest_of(only);
        } else {
            let members = &self.open[place..];
            let mut distinct = Vec::new();
            loop {
                let mut refined: Vec<_> = members.iter().map(|&member| self.digest_of(member)).collect();
                for (&member, &digest) in members.iter().zip(&refined) {
                    self.stand_ins[member] = digest;
                }
                refined.sort_unstable();
                refined.dedup();
                if std::mem::replace(&mut distinct, refined).len() >= distinct.len() {
                    break;
                }
            }
            let whole = Digest::unordered(distinct);
            for &member in members {
                self.stand_ins[member] = Hasher::default().digest(self.stand_ins[member]).digest(whole).finish();
            }
        }
        for member in self.open.drain(place..) {
            self.low[member] = DONE;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn graph(shape: &[(u64, Vec<prop::sample::Index>)], position_of: impl Fn(usize) -> usize) -> Vec<Node<'static>> {
        let mut nodes = vec![Node::default(); shape.len()];
        for (index, (content, edges)) in shape.iter().enumerate() {
            let edge = |to: &prop::sample::Index| Edge::to(NodeIndex(position_of(to.index(shape.len())) as u32));
            nodes[position_of(index)] = Node {
                content: Digest(*content),
                position: None,
                edges: Vec::from_iter(edges.iter().map(edge)).leak(),
            };
        }
        nodes
    }

    fn digests(nodes: &[Node]) -> Vec<Digest> {
        let digests = Digests::of_all(nodes, &[], Positions::All);
        (0..nodes.len()).map(|node| digests.get(node)).collect()
    }

    fn reaches(nodes: &[Node], from: usize, goal: usize) -> bool {
        let mut seen = vec![from];
        for index in 0.. {
            let Some(&node) = seen.get(index) else { break };
            let new: Vec<_> =
                nodes[node].edges.iter().map(|edge| edge.to.get()).filter(|to| !seen.contains(to)).collect();
            seen.extend(new);
        }
        seen.contains(&goal)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn a_digest_follows_what_is_reached_and_not_the_layout(
            shape in prop::collection::vec((0..3u64, prop::collection::vec(any::<prop::sample::Index>(), 0..3)), 1..12),
            edited: prop::sample::Index,
        ) {
            let (mut nodes, last) = (graph(&shape, |index| index), shape.len() - 1);
            let before = digests(&nodes);
            let mut mirrored = digests(&graph(&shape, |index| last - index));
            mirrored.reverse();
            prop_assert_eq!(&before, &mirrored);

            let edited = edited.index(nodes.len());
            nodes[edited].content = Digest(99);
            for (node, after) in digests(&nodes).into_iter().enumerate() {
                prop_assert_eq!(after != before[node], reaches(&nodes, node, edited));
            }
        }
    }
}
