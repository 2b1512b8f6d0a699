//! Which functions get probes, and how a map of counters becomes the set of methods that ran.

use crate::elf::{Elf, ElfError};
use crate::functions::{Code, Function, FunctionIndex, Origin};
use crate::graph::NodeIndex;
use crate::identity::Methods;
use crate::links::Links;
use crate::meanings::Meaning;
use crate::x86::probe::{self, COUNTER, JUMP, ProbedCode, Trampolines};
use crate::x86::scan::{Usage, uses_third_argument};
use rayon::prelude::*;
use roaring::RoaringBitmap;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use testimpact_schemas::manifest::Positions;
use testimpact_schemas::probe::Address;

/// The index of [`testimpact_schemas::MethodId::REST`].
const REST: u32 = 0;

/// All bitmaps hold indexes into the module's manifest.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ProbePlan {
    sites: Vec<Address>,
    site_methods: Vec<u32>,
    /// Methods that count as run whenever the module is loaded.
    always: RoaringBitmap,
    /// Methods that can run without a probe firing, each with those that refer to it.
    implied: Vec<(u32, RoaringBitmap)>,
    read_positions: RoaringBitmap,
    panic: RoaringBitmap,
    /// Methods that can get at a panic's message, other than the toolchain's.
    intercept_panic: RoaringBitmap,
    print_panic_backtrace: RoaringBitmap,
    resolve_backtrace: RoaringBitmap,
    ensure_folder: RoaringBitmap,
    ask_file_size: RoaringBitmap,
    walk_environment: RoaringBitmap,
    /// The standard library's listing of variables, and its callers other than those that spawn.
    list_variables: (RoaringBitmap, RoaringBitmap),
}

/// What a process can have done that no system call shows, judged by the methods that it ran.
#[derive(Clone, Copy, Debug, Default)]
pub struct Behaviour {
    /// What it can have seen itself.
    pub positions: Positions,
    /// It printed a position, for whoever reads its output.
    pub panicked: bool,
    pub printed_panic_backtrace: bool,
    pub resolved_backtrace: bool,
    pub ensured_folder: bool,
    pub asked_file_size: bool,
    pub walked_environment: bool,
}

impl ProbePlan {
    /// For a module that is one method, and could do anything.
    pub(crate) fn without_probes() -> ProbePlan {
        let rest = RoaringBitmap::from([REST]);
        ProbePlan { always: rest.clone(), walk_environment: rest.clone(), ensure_folder: rest, ..ProbePlan::default() }
    }

    pub(crate) fn make(elf: &Elf, code: &Code, links: &Links, methods: &Methods) -> ProbePlan {
        let method = |function: FunctionIndex| methods.of_function[function.0 as usize];
        let named = |meaning| code.iter().filter(|it| it.1.name.means(meaning)).map(|it| method(it.0)).collect();
        let mut plan = ProbePlan {
            always: RoaringBitmap::from([REST]),
            panic: named(Meaning::StartsPanic),
            print_panic_backtrace: named(Meaning::PrintsPanicBacktrace),
            resolve_backtrace: named(Meaning::ResolvesOwnBacktrace),
            ensure_folder: named(Meaning::EnsuresFolder),
            ask_file_size: named(Meaning::AsksFileSize),
            ..ProbePlan::default()
        };
        let referrers = Referrers::new(links, code.functions.len());
        let as_methods = |functions: Vec<Option<FunctionIndex>>| {
            functions.into_iter().map(|it| it.map_or(REST, method)).collect::<RoaringBitmap>()
        };

        // The toolchain reads a position to print a panic, and libtest takes that message only to print it later.
        let is_users = |it: &Option<FunctionIndex>| it.is_none_or(|it| code[it].origin != Origin::Precompiled);
        let users_of = |meaning| {
            let functions = code.iter().filter(|it| it.1.name.means(meaning)).map(|it| it.0);
            let users = functions
                .flat_map(|it| if is_users(&Some(it)) { vec![Some(it)] } else { referrers.of(NodeIndex(it.0)) });
            as_methods(users.filter(is_users).collect())
        };
        plan.read_positions = users_of(Meaning::ReadsLocation);
        let redirects = links.redirectors.iter().flat_map(|&node| referrers.users(node)).filter(is_users);
        plan.intercept_panic = users_of(Meaning::InterceptsPanics) | as_methods(redirects.collect());
        let is_visible = |it: &Function| it.origin == Origin::Precompiled && it.name.means(Meaning::InterceptsPanics);
        if elf.is_static() || !code.functions.iter().any(is_visible) {
            plan.intercept_panic.insert(REST);
        }

        let mut blocked = FxHashSet::default();
        let mut entered_midway = FxHashSet::default();
        for &(function, address, may_enter) in &links.side_entries {
            blocked.extend((address < code[function].symbol.start + JUMP).then_some(function));
            entered_midway.extend(may_enter.then_some(function));
        }
        let exported: FxHashSet<_> = elf.dynamic.iter().filter_map(|symbol| symbol.address).collect();
        let mut parents = FxHashMap::<&str, Vec<u32>>::default();
        if code.functions.iter().any(|function| function.name.cold_parent().is_some()) {
            code.iter().for_each(|(index, it)| parents.entry(&it.name.text).or_default().push(method(index)));
        }
        let can_probe: Vec<_> = code.functions.par_iter().map(|function| can_probe(elf, function)).collect();
        for (index, function) in code.iter().filter(|it| !it.1.only_registers) {
            let probed = can_probe[index.0 as usize] && !blocked.contains(&index);
            if probed {
                plan.sites.push(function.symbol.start);
                plan.site_methods.push(method(index));
            }
            if probed && !entered_midway.contains(&index) {
                continue;
            }
            let mut causes = as_methods(referrers.of(NodeIndex(index.0)));
            causes.extend(function.name.cold_parent().and_then(|name| parents.get(name)).into_iter().flatten());
            // Code before it may run on into it.
            let previous =
                index.0.checked_sub(1).map(FunctionIndex).filter(|&it| code[it].symbol.end() >= function.symbol.start);
            let unseen =
                !probed && (causes.is_empty() || exported.contains(&function.symbol.start) || function.is_nameless());
            causes.extend(
                previous.filter(|&it| !code[it].name.is_rust() && function.name.cold_parent().is_none()).map(method),
            );
            if unseen || causes.contains(REST) {
                plan.always.insert(method(index));
            } else {
                plan.implied.push((method(index), causes));
            }
        }
        if elf.is_static() {
            plan.always.extend(start_up(elf, code).into_iter().map(method));
        }

        let mut readers: Vec<_> = links.environ_readers.iter().flat_map(|&node| referrers.users(node)).collect();
        let mut listers = FxHashSet::default();
        while let Some(reader) = readers.pop() {
            match reader.map(|reader| (reader, &code[reader].name)) {
                Some((_, name)) if name.spawns() => {}
                Some((reader, name)) if name.lists_variables_for_caller() => {
                    plan.list_variables.0.insert(method(reader));
                    listers.insert(reader);
                }
                _ => _ = plan.walk_environment.insert(reader.map_or(REST, method)),
            }
        }
        let mut callers: Vec<_> = listers.iter().flat_map(|lister| referrers.of(NodeIndex(lister.0))).collect();
        while let Some(caller) = callers.pop() {
            match caller {
                Some(caller) if code[caller].name.spawns() => {}
                Some(caller) if code[caller].name.lists_variables_for_caller() => {
                    if listers.insert(caller) {
                        callers.extend(referrers.of(NodeIndex(caller.0)));
                    }
                }
                _ => _ = plan.list_variables.1.insert(caller.map_or(REST, method)),
            }
        }
        let takes_environment = |it: &Function| it.name.text == "main" && uses_third_argument(elf, &it.range());
        plan.walk_environment.extend(code.iter().filter(|it| takes_environment(it.1)).map(|it| method(it.0)));
        plan
    }

    pub fn has_probes(&self) -> bool {
        !self.sites.is_empty()
    }

    /// The probed code of the program that this plan was made from. `None` if it has no probes.
    pub fn probe(&self, program: &[u8], trampolines: Trampolines) -> Result<Option<ProbedCode>, ElfError> {
        (!self.sites.is_empty()).then(|| probe::probe(program, &self.sites, trampolines)).transpose()
    }

    /// The methods that ran, given the map that the probes wrote.
    pub fn reached(&self, map: &[u8]) -> RoaringBitmap {
        const BLOCK: usize = 16;
        let mut bits = Vec::<u8>::new();
        for (block, counters) in map.as_chunks::<{ BLOCK * COUNTER }>().0.iter().enumerate() {
            if *counters != [0; BLOCK * COUNTER] {
                let sites = counters.as_chunks::<COUNTER>().0.iter().zip(self.site_methods.iter().skip(block * BLOCK));
                for (_, &method) in sites.filter(|(counter, _)| **counter != [0; COUNTER]) {
                    bits.resize(bits.len().max(method as usize / 8 + 1), 0);
                    bits[method as usize / 8] |= 1 << (method % 8);
                }
            }
        }
        let mut reached = RoaringBitmap::from_lsb0_bytes(0, &bits) | &self.always;
        loop {
            let before = reached.len();
            for (method, causes) in &self.implied {
                if !reached.contains(*method) && !causes.is_disjoint(&reached) {
                    reached.insert(*method);
                }
            }
            if reached.len() == before {
                return reached;
            }
        }
    }

    /// Whether `reached` holds more than it would if no probe had fired.
    pub fn saw_any_probe(&self, reached: &RoaringBitmap) -> bool {
        reached.len() > self.reached(&[]).len()
    }

    pub fn behaviour(&self, reached: &RoaringBitmap) -> Behaviour {
        let ran = |methods: &RoaringBitmap| !methods.is_disjoint(reached);
        let saw_panic = ran(&self.panic) && ran(&self.intercept_panic);
        Behaviour {
            panicked: ran(&self.panic),
            positions: match (saw_panic || ran(&self.resolve_backtrace), ran(&self.read_positions)) {
                (true, _) => Positions::All,
                (false, true) => Positions::Passed,
                (false, false) => Positions::Plain,
            },
            printed_panic_backtrace: ran(&self.print_panic_backtrace),
            resolved_backtrace: ran(&self.resolve_backtrace),
            ensured_folder: ran(&self.ensure_folder),
            asked_file_size: ran(&self.ask_file_size),
            walked_environment: ran(&self.walk_environment)
                || (ran(&self.list_variables.0) && ran(&self.list_variables.1)),
        }
    }
}

fn can_probe(elf: &Elf, function: &Function) -> bool {
    let entry = function.symbol.start;
    let in_segment =
        probe::probed_segment(elf).is_some_and(|it| entry >= it.address && entry + JUMP <= it.address + it.file_size);
    let bytes = elf.bytes_at(entry);
    in_segment
        && function.room >= JUMP
        && !function.is_nameless()
        // A cold part is entered by jumps, with the flags and the stack in use.
        && function.name.cold_parent().is_none()
        && function.scan.first_label.is_none_or(|label| label >= entry + JUMP)
        && probe::can_displace(&bytes[..bytes.len().min(function.symbol.size as usize)], entry)
}

/// What a static program can run before its probes are in place: all that its entry and its IFUNC resolvers call directly.
fn start_up(elf: &Elf, code: &Code) -> FxHashSet<FunctionIndex> {
    let mut pending: Vec<_> =
        elf.loader_calls.iter().chain([&elf.entry]).filter_map(|&address| code.at(address)).collect();
    let mut found = FxHashSet::default();
    while let Some(function) = pending.pop() {
        if found.insert(function) {
            let calls =
                code[function].scan.references.iter().filter(|it| matches!(it.usage, Usage::Branch | Usage::Access(8)));
            pending
                .extend(calls.filter_map(|it| code.callee(elf, it.target)).filter(|&it| code[it].name.text != "main"));
        }
    }
    found
}

/// The graph's edges, backwards.
struct Referrers {
    /// The sources of each node's edges, one node after another.
    sources: Vec<NodeIndex>,
    /// Where each node's sources start, then their count.
    starts: Vec<u32>,
    functions: usize,
    rest: NodeIndex,
}

impl Referrers {
    fn new(links: &Links, functions: usize) -> Referrers {
        let edges = || {
            let nodes = links.nodes.iter().zip((0..).map(NodeIndex));
            let forwards = nodes.flat_map(|(node, from)| node.edges.iter().map(move |edge| (edge.to, from)));
            forwards.chain(links.strays.iter().map(|&stray| (stray, links.rest)))
        };
        let mut starts = vec![0; links.nodes.len() + 1];
        edges().for_each(|(to, _)| starts[to.get()] += 1);
        (1..starts.len()).for_each(|node| starts[node] += starts[node - 1]);
        let mut sources = vec![links.rest; starts[links.nodes.len()] as usize];
        edges().for_each(|(to, from)| {
            starts[to.get()] -= 1;
            sources[starts[to.get()] as usize] = from;
        });
        Referrers { sources, starts, functions, rest: links.rest }
    }

    /// The functions that refer to `node`, directly or through data. `None` is the rest of the module.
    fn of(&self, node: NodeIndex) -> Vec<Option<FunctionIndex>> {
        let (mut found, mut pending, mut seen) = (Vec::new(), vec![node], FxHashSet::from_iter([node]));
        while let Some(node) = pending.pop() {
            let sources = &self.sources[self.starts[node.get()] as usize..self.starts[node.get() + 1] as usize];
            for &from in sources.iter().filter(|&&from| seen.insert(from)) {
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
    fn users(&self, node: NodeIndex) -> Vec<Option<FunctionIndex>> {
        self.as_user(node).map_or_else(|| self.of(node), |user| vec![user])
    }
}
