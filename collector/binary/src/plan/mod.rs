//! What to probe in a module, and what the methods that ran say of a process.

mod signs;
mod sites;

use crate::elf::{Elf, ElfError};
use crate::functions::Code;
use crate::graph::NodeIndex;
use crate::links::{Links, Referrers};
use crate::meanings::Meaning;
use crate::origins::Origin;
use crate::outline::FunctionIndex;
use crate::x86::arguments::uses_third_argument;
use crate::x86::probe::{self, ProbedCode, Trampolines};
use roaring::RoaringBitmap;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
pub(crate) use sites::Sites;
use testimpact_schemas::manifest::Positions;

/// The index of [`testimpact_schemas::MethodId::REST`].
const REST: u32 = 0;

/// All bitmaps hold indexes into the module's manifest.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ProbePlan {
    sites: Sites,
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
        ProbePlan { walk_environment: rest.clone(), ensure_folder: rest, ..ProbePlan::default() }
    }

    /// `methods` has each function's index in the manifest.
    pub(crate) fn make(
        elf: &Elf,
        code: &Code,
        links: &Links,
        referrers: &Referrers,
        sites: Sites,
        methods: &[u32],
    ) -> ProbePlan {
        let method = |function: FunctionIndex| methods[function.get()];
        let named = |meaning| code.named(|name| name.means(meaning)).map(|it| method(it.0)).collect();
        let mut plan = ProbePlan {
            sites: sites.numbered(methods),
            panic: named(Meaning::StartsPanic),
            print_panic_backtrace: named(Meaning::PrintsPanicBacktrace),
            resolve_backtrace: named(Meaning::ResolvesOwnBacktrace),
            ensure_folder: named(Meaning::EnsuresFolder),
            ask_file_size: named(Meaning::AsksFileSize),
            ..ProbePlan::default()
        };
        let as_methods = |functions: Vec<Option<FunctionIndex>>| {
            functions.into_iter().map(|it| it.map_or(REST, method)).collect::<RoaringBitmap>()
        };

        // The toolchain reads a position to print a panic, and libtest takes that message only to print it later.
        let is_users = |it: &Option<FunctionIndex>| it.is_none_or(|it| code[it].origin != Origin::Precompiled);
        let users_of = |meaning| {
            let functions = code.named(|name| name.means(meaning)).map(|it| it.0);
            let users = functions
                .flat_map(|it| if is_users(&Some(it)) { vec![Some(it)] } else { referrers.of(NodeIndex(it.0)) });
            as_methods(users.filter(is_users).collect())
        };
        plan.read_positions = users_of(Meaning::ReadsLocation);
        let redirects = links.notes.redirectors.iter().flat_map(|&node| referrers.users(node)).filter(is_users);
        plan.intercept_panic = users_of(Meaning::InterceptsPanics) | as_methods(redirects.collect());
        let mut interceptors = code.named(|name| name.means(Meaning::InterceptsPanics));
        if elf.is_static() || !interceptors.any(|it| it.1.origin == Origin::Precompiled) {
            plan.intercept_panic.insert(REST);
        }

        let mut readers: Vec<_> = links.notes.environ_readers.iter().flat_map(|&node| referrers.users(node)).collect();
        let mut listers = FxHashSet::default();
        while let Some(reader) = readers.pop() {
            match reader.map(|reader| (reader, code.name(reader))) {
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
        let take_environment =
            code.named(|name| name.text == "main").filter(|it| uses_third_argument(elf, &it.1.range()));
        plan.walk_environment.extend(take_environment.map(|it| method(it.0)));
        plan
    }

    pub fn has_probes(&self) -> bool {
        !self.sites.entries(Trampolines::Retiring).is_empty()
    }

    /// The probed code of the program that this plan was made from. `None` if it has no probes.
    pub fn probe<'a>(&self, program: &'a [u8], trampolines: Trampolines) -> Result<Option<ProbedCode<'a>>, ElfError> {
        self.has_probes().then(|| probe::probe(program, self.sites.entries(trampolines), trampolines)).transpose()
    }

    /// The methods that ran, given the map that the probes wrote.
    pub fn reached(&self, map: &[u8]) -> RoaringBitmap {
        self.sites.reached(map)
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
