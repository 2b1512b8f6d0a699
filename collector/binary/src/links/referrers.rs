//! The graph's edges, backwards.

use super::Links;
use crate::graph::NodeIndex;
use crate::lists::Lists;
use crate::outline::FunctionIndex;
use rustc_hash::FxHashSet;

pub struct Referrers {
    sources: Lists,
    functions: usize,
    rest: NodeIndex,
}

impl Referrers {
    pub fn new(links: &Links, functions: usize) -> Referrers {
        let nodes = links.nodes.iter().zip(0..);
        let backwards = nodes.flat_map(|(node, from)| node.edges.iter().map(move |edge| (edge.to.0, from)));
        let strays = links.strays.iter().map(|stray| (stray.0, links.rest.0));
        Referrers { sources: Lists::new(links.nodes.len(), backwards.chain(strays)), functions, rest: links.rest }
    }

    /// The code and data that refer to `node` itself.
    pub fn direct(&self, node: NodeIndex) -> impl Iterator<Item = NodeIndex> {
        self.sources.of(node.0).iter().map(|&it| NodeIndex(it))
    }

    /// The functions that refer to `node`, directly or through data. `None` is the rest of the module.
    pub fn of(&self, node: NodeIndex) -> Vec<Option<FunctionIndex>> {
        let (mut found, mut pending, mut seen) = (Vec::new(), vec![node], FxHashSet::from_iter([node]));
        while let Some(node) = pending.pop() {
            for from in self.direct(node).filter(|&from| seen.insert(from)) {
                match self.as_user(from) {
                    Some(user) => found.push(user),
                    None => pending.push(from),
                }
            }
        }
        found
    }

    fn as_user(&self, node: NodeIndex) -> Option<Option<FunctionIndex>> {
        if node.get() < self.functions {
            Some(Some(FunctionIndex(node.0)))
        } else {
            (node == self.rest).then_some(None)
        }
    }

    /// `node` itself if it is code, and otherwise the code that refers to it.
    pub fn users(&self, node: NodeIndex) -> Vec<Option<FunctionIndex>> {
        self.as_user(node).map_or_else(|| self.of(node), |user| vec![user])
    }
}
