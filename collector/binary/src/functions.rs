//! Every piece of a module's code, decoded, and how far each can be trusted to point only at the starts of objects.

use crate::debug::Sources;
use crate::elf::{Elf, Pointee, Role, Symbol};
use crate::inlined::Inlined;
use crate::meanings::Meaning;
use crate::names::{KnownNames, Name, Scheme};
use crate::ranks::Ranks;
use crate::unwind::{self, Handlers};
use crate::x86::scan::{Reference, Scan, Style, scan};
use crate::x86::{padding_length, plt_slot, unpadded_length};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use std::ops::Range;
use testimpact_schemas::probe::Address;

/// An index into [`Code::functions`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FunctionIndex(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// Unoptimised Rust, which takes an object's own address and does any arithmetic at run time.
    Literal,
    /// The toolchain's. Its data changes only with the toolchain, which is digested separately.
    Precompiled,
    /// Optimised code and other languages, which may point into an object or just outside it.
    Folded,
}

pub struct Function<'a> {
    pub symbol: Symbol<'a>,
    pub name: Name,
    /// Its size and the filler after it.
    pub room: u64,
    pub scan: Scan,
    pub handlers: Option<Handlers>,
    pub origin: Origin,
    /// Code elsewhere that registers this function as a test, and counts as part of it.
    pub registration: Vec<Scan>,
    /// It runs for every test but only to register one.
    pub only_registers: bool,
}

impl Function<'_> {
    pub fn range(&self) -> Range<Address> {
        self.symbol.start..self.symbol.end()
    }

    /// Whether this is code between the symbols.
    pub fn is_nameless(&self) -> bool {
        self.symbol.name.is_empty()
    }
}

pub struct Code<'a> {
    /// Sorted by address.
    pub functions: Vec<Function<'a>>,
    /// Whether all of its Rust but the toolchain's is. Then a library's function is never inlined unless it asks to be.
    pub is_unoptimised: bool,
    starts: Ranks,
}

/// What is known of the code before it is decoded.
pub struct Outline<'a> {
    pieces: Vec<(Symbol<'a>, u64)>,
    handlers: FxHashMap<Address, Handlers>,
}

impl<'a> Outline<'a> {
    pub fn read(elf: &Elf<'a>) -> Outline<'a> {
        Outline { pieces: pieces(elf), handlers: unwind::handlers(elf) }
    }
}

impl<'a> std::ops::Index<FunctionIndex> for Code<'a> {
    type Output = Function<'a>;
    fn index(&self, index: FunctionIndex) -> &Function<'a> {
        &self.functions[index.0 as usize]
    }
}

impl<'a> Code<'a> {
    pub fn read(elf: &Elf<'a>, Outline { pieces, mut handlers }: Outline<'a>, sources: &Sources) -> Code<'a> {
        let (unlisted, has_no_dwarf) = (Inlined::default(), sources.functions.is_empty());
        let decode = |names: &mut KnownNames<'a>, (symbol, room): (Symbol<'a>, u64)| {
            let name = names.get(if symbol.name.is_empty() { b"(code without a symbol)" } else { symbol.name });
            let may_have_inlined = has_no_dwarf && name.is_rust() && handlers.contains_key(&symbol.start);
            let inlined = sources.inlined.get(&symbol.start).or(may_have_inlined.then_some(&unlisted));
            Function {
                symbol,
                name,
                room,
                scan: scan(elf, symbol.start..symbol.end(), inlined),
                handlers: None,
                origin: Origin::Folded,
                registration: Vec::new(),
                only_registers: false,
            }
        };
        let mut functions: Vec<_> = pieces.into_par_iter().map_init(KnownNames::default, decode).collect();
        for function in &mut functions {
            function.handlers = handlers.remove(&function.symbol.start);
        }
        judge_origins(&mut functions);
        for function in functions.iter_mut().filter(|it| it.origin == Origin::Literal) {
            function.scan.code = function.scan.unshuffled.unwrap_or(function.scan.code);
        }
        let is_optimised =
            |it: &Function| it.origin == Origin::Folded && it.scan.is_plainly_optimised && it.name.is_rust();
        let is_unoptimised =
            functions.iter().any(|it| it.origin == Origin::Literal) && !functions.iter().any(is_optimised);
        Code { starts: Ranks::new(functions.iter().map(|it| it.symbol.start)), is_unoptimised, functions }
    }

    pub fn iter(&self) -> impl Iterator<Item = (FunctionIndex, &Function<'a>)> {
        self.functions.iter().enumerate().map(|(index, function)| (FunctionIndex(index as u32), function))
    }

    /// The function that holds `address`, or whose filler does.
    pub fn at(&self, address: Address) -> Option<FunctionIndex> {
        let (index, offset) = self.starts.floor_and_offset(address)?;
        (offset < self.functions[index].room).then_some(FunctionIndex(index as u32))
    }

    /// The function of this module that a call to `address`, or through the slot there, reaches.
    pub fn callee(&self, elf: &Elf, address: Address) -> Option<FunctionIndex> {
        match through_tables(elf, address) {
            Pointee::Local(target) | Pointee::Guessed(target) => self.at(target),
            _ => None,
        }
    }

    /// The name of the function that is called next after `reference`.
    pub fn callee_name(&self, elf: &Elf, reference: &Reference) -> Option<&Name> {
        Some(&self[self.callee(elf, reference.callee?)?].name)
    }
}

/// What a PLT entry or GOT slot stands for. Any other address stands for itself.
pub fn through_tables<'a>(elf: &Elf<'a>, address: Address) -> Pointee<'a> {
    let slot = match elf.role_at(address) {
        Some(Role::Plt) => plt_slot(elf.bytes_at(address), address),
        Some(Role::Got) => Some(address),
        _ => None,
    };
    slot.and_then(|slot| elf.pointer_at(slot)).unwrap_or(Pointee::Local(address))
}

/// Divides the code sections among their symbols, and makes nameless functions of what is left.
fn pieces<'a>(elf: &Elf<'a>) -> Vec<(Symbol<'a>, u64)> {
    let mut pieces: Vec<(Symbol, u64)> = Vec::with_capacity(elf.functions.len());
    for section in elf.sections.iter().filter(|section| section.role == Role::Code) {
        let bytes = |range: Range<Address>| &elf.bytes_at(range.start)[..(range.end - range.start) as usize];
        let first = elf.functions.partition_point(|symbol| symbol.start < section.range.start);
        let symbols = &elf.functions[first..elf.functions.partition_point(|symbol| symbol.start < section.range.end)];
        let nameless = |start| Symbol { name: b"", file: b"", start, size: 0 };
        let leading =
            symbols.first().is_none_or(|it| it.start > section.range.start).then(|| nameless(section.range.start));
        let mut queue = leading.into_iter().chain(symbols.iter().copied()).peekable();
        while let Some(mut symbol) = queue.next() {
            let limit = queue.peek().map_or(section.range.end, |next| next.start);
            if symbol.size == 0 {
                symbol.size = unpadded_length(bytes(symbol.start..limit)) as u64;
            }
            if symbol.end() >= limit {
                // A symbol that reaches past the next one's start keeps its size: it can run on into that code.
                pieces.push((symbol, limit - symbol.start));
                continue;
            }
            let gap = symbol.end() + padding_length(bytes(symbol.end()..limit)) as u64;
            if symbol.size > 0 {
                pieces.push((symbol, gap - symbol.start));
            }
            if gap < limit {
                let size = unpadded_length(bytes(gap..limit)) as u64;
                pieces.push((Symbol { size, ..nameless(gap) }, limit - gap));
            }
        }
    }
    pieces
}

/// Nothing in a program says how it was compiled, so this goes by the look of the code. A function too small to show
/// a style takes its neighbours'. Any doubt gives `Folded`, which only makes digests cover more.
fn judge_origins(functions: &mut [Function]) {
    // A generic function of the standard library is compiled with the user's crate, and may hold the user's code. Where
    // the toolchain has v0 symbols, those tell the two apart.
    let panics = functions.iter().find(|it| it.name.means(Meaning::StartsPanic) && it.name.text.starts_with("std::"));
    let toolchains = || functions.iter().filter(|it| it.name.wholly_toolchains);
    if toolchains().filter(|it| it.scan.style == Style::Unoptimised).count() * 5 > toolchains().count() {
        // The project builds the standard library itself.
        return functions.iter_mut().for_each(|function| function.origin = Origin::Folded);
    }
    let toolchain_has_v0 = panics.is_some_and(|it| it.name.scheme == Scheme::V0);
    // Link-time optimisation makes every symbol local, and can move the user's constants into the toolchain's code.
    let is_linked_as_given = panics.is_some_and(|it| it.symbol.file.is_empty());
    let is_toolchains = |name: &Name| match name.scheme {
        Scheme::V0 => name.wholly_toolchains,
        Scheme::Legacy if toolchain_has_v0 => false,
        _ => name.may_be_precompiled(),
    };
    let evidence = |function: &Function| match function.scan.style {
        _ if !function.name.is_rust() => None,
        _ if function.name.wholly_toolchains => None,
        Style::Unoptimised => Some(Origin::Literal),
        Style::Optimised if !is_toolchains(&function.name) => Some(Origin::Folded),
        _ => None,
    };
    let mut evidence: Vec<_> = functions.iter().map(evidence).collect();
    // Unoptimised code saves registers too when a call has many arguments, but not in function after function.
    let shown: Vec<_> = (0..evidence.len()).filter(|&index| evidence[index].is_some()).collect();
    let folded = || shown.iter().filter(|&&index| evidence[index] == Some(Origin::Folded));
    let is_all_slight =
        folded().count() * 20 < shown.len() && folded().all(|&it| !functions[it].scan.is_plainly_optimised);
    let is_stray = |run: &&[usize]| {
        let is_among_literal = run[0] != shown[0] && run.last() != shown.last();
        let is_slight = run.len() <= 4 && run.iter().all(|&index| !functions[index].scan.is_plainly_optimised);
        (is_among_literal && (run.len() == 1 || is_slight)) || is_all_slight
    };
    for &index in shown.chunk_by(|&a, &b| evidence[a] == evidence[b]).filter(is_stray).flatten().collect::<Vec<_>>() {
        evidence[index].take_if(|origin| *origin == Origin::Folded);
    }
    let count = |origin| evidence.iter().filter(|it| **it == Some(origin)).count();
    let mostly_literal = count(Origin::Literal) * 2 > count(Origin::Folded) + if toolchain_has_v0 { 0 } else { 8 };
    let partly_literal = count(Origin::Literal) * 8 > count(Origin::Folded);
    let nearest = |last: &mut Option<Origin>, own: &Option<Origin>| {
        *last = own.or(*last);
        Some(*last)
    };
    let before: Vec<_> = evidence.iter().scan(None, nearest).collect();
    let after: Vec<_> = evidence.iter().rev().scan(None, nearest).collect();
    for (function, (before, after)) in functions.iter_mut().zip(before.into_iter().zip(after.into_iter().rev())) {
        function.origin = match function.scan.style {
            _ if function.name.is_c_runtime() => Origin::Precompiled,
            _ if !function.name.is_rust() => Origin::Folded,
            Style::Unoptimised if partly_literal && !function.name.wholly_toolchains => Origin::Literal,
            _ if function.name.wholly_toolchains && is_linked_as_given => Origin::Precompiled,
            _ if !mostly_literal => Origin::Folded,
            _ if is_toolchains(&function.name) => Origin::Precompiled,
            _ if [before, after].contains(&Some(Origin::Folded)) => Origin::Folded,
            _ => Origin::Literal,
        };
    }
}
