//! Which of a server's own functions can leave something behind for a later request, or pick it up.
//! This is a judgement from names, references and parameter types; whatever it cannot see counts as leaving anything.

use crate::Phases;
use crate::elf::{Pointee, Role};
use crate::functions::Function;
use crate::names::Name;
use crate::origins::Origin;
use crate::outline::{FunctionIndex, through_tables};
use crate::x86::scan::Reference;
use roaring::RoaringBitmap;
use rustc_hash::{FxHashMap, FxHashSet};
use testimpact_schemas::{Digest, Root};

/// Ways to change something that is shared, in Rust, C and C++.
#[rustfmt::skip]
const SHARING: [&str; 24] = [
    "Mutex", "RwLock", "Once", "Lazy", "Cell<", "Cell::", "Cell>", "atomic", "Atomic", "mpsc", "Sender", "Receiver", "DashMap",
    "ArcSwap", "Cache", "pthread_mutex", "pthread_once", "pthread_rwlock", "pthread_setspecific", "pthread_getspecific",
    "mutex", "call_once", "lock_guard", "unique_lock",
];

/// All bitmaps hold indexes into the module's manifest.
#[derive(Default)]
pub struct StateUse {
    /// For each variable, the methods that refer to it. One entry stands for all that is shared on the heap.
    variables: FxHashMap<Digest, RoaringBitmap>,
    /// Methods that can change what they are handed.
    unrestricted: RoaringBitmap,
    /// Methods with a loop, each with the project's methods that it calls.
    loops: Vec<(u32, RoaringBitmap)>,
}

impl StateUse {
    pub(crate) fn find(Phases { elf, dwarf, sources, code, extents, links, methods, .. }: Phases) -> StateUse {
        let is_own = |index: FunctionIndex, function: &Function| match sources.file(index) {
            Some(file) => file.root != Root::CargoHome && !["usr", "rustc", "rust"].iter().any(|top| file.root == Root::System && file.path().starts_with(top)),
            None => function.origin != Origin::Precompiled && !function.name.text.starts_with('_') && !function.name.may_be_precompiled(),
        } && !function.name.text.starts_with("std::");
        let changers = dwarf.functions_taking_mutable();
        let mut found = StateUse::default();
        for (index, function) in code.iter().filter(|&(index, function)| is_own(index, function)) {
            let method = methods.of_function[index.0 as usize];
            // An optimiser inlines the calls that we go by.
            let is_opaque =
                sources.file(index).is_none() || (function.name.is_rust() && function.origin == Origin::Folded);
            if is_opaque || changers.contains(&function.symbol.start) {
                found.unrestricted.insert(method);
            }
            let mut callees = RoaringBitmap::new();
            let (mut pending, mut seen) = (vec![index.0 as usize], FxHashSet::default());
            while let Some(node) = pending.pop() {
                for to in links.nodes[node].edges.iter().map(|edge| edge.to.get()).filter(|&to| seen.insert(to)) {
                    if let Some(callee) = code.functions.get(to) {
                        callees.extend(is_own(FunctionIndex(to as u32), callee).then_some(methods.of_function[to]));
                    } else {
                        pending.push(to);
                    }
                }
            }
            let starts = seen.iter().filter_map(|&node| links.data_address(node, code, extents));
            let objects = starts
                .filter(|&start| elf.role_at(start) == Some(Role::Variables))
                .filter_map(|start| elf.object_at(start));
            let is_stream = |name: &[u8]| {
                ["_ZSt", "stdout", "stderr", "DW.ref."].iter().any(|prefix| name.starts_with(prefix.as_bytes()))
            };
            let variables =
                objects.map(|object| elf.objects[object].name).filter(|name| !is_stream(name)).map(Digest::of);
            let import = |reference: &Reference| match through_tables(elf, reference.target) {
                Pointee::Import(name, _) => Some(Name::new(name)),
                _ => None,
            };
            let is_sharing = |name: &Name| {
                !name.text.contains("FnOnce") && !name.is_drop_glue() && SHARING.iter().any(|it| name.text.contains(it))
            };
            let shares = code.callees(elf, function).any(|callee| is_sharing(code.name(callee)))
                || function.scan.references.iter().filter_map(import).any(|name| is_sharing(&name));
            for variable in variables.chain(shares.then(Digest::default)) {
                found.variables.entry(variable).or_default().insert(method);
            }
            found.loops.extend(function.scan.loops.then_some((method, callees)));
        }
        found
    }

    /// The variables that the given methods refer to.
    pub fn variables<'a>(&'a self, ran: &'a RoaringBitmap) -> impl Iterator<Item = Digest> + 'a {
        self.variables.iter().filter(|(_, users)| !users.is_disjoint(ran)).map(|(variable, _)| *variable)
    }

    pub fn can_change_anything(&self, ran: &RoaringBitmap) -> bool {
        !self.unrestricted.is_disjoint(ran)
    }

    /// The loops among `earlier` that were not entered anew in `ran`, and so may be where the server sits.
    pub fn resident(&self, earlier: &RoaringBitmap, ran: &RoaringBitmap) -> RoaringBitmap {
        self.loops
            .iter()
            .map(|(method, _)| *method)
            .filter(|&method| earlier.contains(method) && !ran.contains(method))
            .collect()
    }

    /// Those of `ran` that a `resident` loop calls, and whose results it can therefore keep.
    pub fn called_by(&self, resident: &RoaringBitmap, ran: &RoaringBitmap) -> RoaringBitmap {
        self.loops
            .iter()
            .filter(|(method, _)| resident.contains(*method))
            .fold(RoaringBitmap::new(), |all, (_, callees)| all | (callees & ran))
    }
}
