//! Which functions get probes. A probe's cost is mostly the cache misses of its stub, so a library's function gets none
//! where its callers' probes say nearly as much. That can only add to a record.

use crate::elf::{Elf, Segment};
use crate::functions::{Code, Function};
use crate::links::Links;
use crate::origins::Origin;
use crate::outline::FunctionIndex;
use crate::sources::Sources;
use crate::x86::probe::{self, JUMP};
use rayon::prelude::*;
use rustc_hash::FxHashSet;
use testimpact_schemas::Root;
use testimpact_schemas::probe::Address;

/// How we learn that a function ran.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sign {
    Probe,
    /// It is a library's, and only code refers to it: code that is sure to call it, or that would change with it.
    Callers,
    /// It cannot take a probe, so it counts with whatever refers to it.
    Referrers,
}

pub fn of_each(elf: &Elf, code: &Code, links: &Links, sources: &Sources, exported: &FxHashSet<Address>) -> Vec<Sign> {
    let (known, segment) = (known_callers(code, links), probe::probed_segment(elf));
    let sign = |(index, function): (usize, &Function)| {
        let index = FunctionIndex(index as u32);
        let has_room = code.outline.pieces[index.get()].1 >= JUMP && !links.notes.entered_under_jump.contains(&index);
        if function.only_registers || !has_room || !segment.is_some_and(|it| can_probe(&it, function)) {
            Sign::Referrers
        } else if is_plain_library_code(function, index, sources)
            && !exported.contains(&function.symbol.start)
            && match known[index.0 as usize] {
                Callers::Sure => true,
                Callers::Unsure => seldom_changes_alone(function),
                Callers::None | Callers::Unknown => false,
            }
        {
            Sign::Callers
        } else {
            Sign::Probe
        }
    };
    code.functions.par_iter().enumerate().map(sign).collect()
}

/// The worst that can be said of what refers to a function.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Callers {
    None,
    Sure,
    Unsure,
    /// Data, or optimised code.
    Unknown,
}

fn known_callers(code: &Code, links: &Links) -> Vec<Callers> {
    let mut known = vec![Callers::None; code.functions.len()];
    let mut surely_called_by = vec![u32::MAX; links.nodes.len()];
    for (node, from) in links.nodes.iter().zip(0..) {
        let is_literal = code.functions.get(from as usize).is_some_and(|it| it.origin == Origin::Literal);
        node.edges.iter().filter(|it| it.is_sure_call).for_each(|it| surely_called_by[it.to.get()] = from);
        for to in node.edges.iter().map(|it| it.to.get()).filter(|&to| to < code.functions.len()) {
            known[to] = known[to].max(match is_literal {
                true if surely_called_by[to] == from => Callers::Sure,
                true => Callers::Unsure,
                false => Callers::Unknown,
            });
        }
    }
    known
}

/// A panic can come between a caller and its call. So the project's own functions, whose coverage we report, and those
/// that tell us what a test did, keep their probes.
fn is_plain_library_code(function: &Function, index: FunctionIndex, sources: &Sources) -> bool {
    let is_elsewhere = || sources.file(index).is_some_and(|file| file.root == Root::CargoHome);
    function.origin == Origin::Literal
        && !function.name.means_anything()
        && (function.name.is_standard() || is_elsewhere())
}

/// The standard library's code follows the layout of its arguments, as its callers do. Drop glue goes by all they hold.
fn seldom_changes_alone(function: &Function) -> bool {
    function.name.is_standard() && !function.name.is_drop_glue()
}

fn can_probe(segment: &Segment, function: &Function) -> bool {
    let entry = function.symbol.start;
    entry >= segment.address
        && entry + JUMP <= segment.address + segment.file_size
        && !function.is_nameless()
        // A cold part is entered by jumps, with the flags and the stack in use.
        && function.name.cold_parent().is_none()
        && !function.scan.branches_under_jump
        && function.scan.can_displace
}
