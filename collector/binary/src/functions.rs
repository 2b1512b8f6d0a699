//! Every piece of a module's code, decoded.

use crate::arena::Arena;
use crate::elf::{Elf, Pointee, Symbol};
use crate::inlined::Inlined;
use crate::meanings::Meaning;
use crate::memo::Memo;
use crate::names::Name;
use crate::origins::{self, Origin};
use crate::outline::{FunctionIndex, Outline, through_tables};
use crate::sources::Sources;
use crate::unwind::Handlers;
use crate::x86::scan::{Reference, Scan, Scratch, Subject, Usage};
use rayon::prelude::*;
use std::ops::Range;
use testimpact_schemas::probe::Address;

/// A branch to a function's entry, or a load of that entry from the GOT. Most addresses in code are one of these.
#[derive(Clone, Copy)]
pub struct Call {
    pub callee: FunctionIndex,
    /// Each run of the caller makes it.
    pub is_sure: bool,
}

impl Call {
    fn of(reference: &Reference, outline: &Outline) -> Option<Call> {
        let callee = match reference.usage {
            _ if reference.length.is_some() || reference.stride.is_some() => None,
            Usage::Branch => outline.starting_at(reference.target),
            Usage::Access(8) => outline.in_slot(reference.target),
            _ => None,
        };
        Some(Call { callee: callee?, is_sure: reference.is_sure_call() })
    }
}

pub struct Function<'a> {
    pub symbol: &'a Symbol<'a>,
    pub name: &'a Name,
    /// Its references leave out the calls.
    pub scan: Scan<'a>,
    /// In order, with `None` wherever the next of the scan's references comes between them.
    pub calls: &'a [Option<Call>],
    pub handlers: Option<&'a Handlers<'a>>,
    pub origin: Origin,
    /// Code elsewhere that registers this function as a test, and counts as part of it.
    pub registration: &'a [Scan<'a>],
    /// It runs for every test but only to register one.
    pub only_registers: bool,
}

impl<'a> Function<'a> {
    pub fn range(&self) -> Range<Address> {
        self.symbol.start..self.symbol.end()
    }

    /// Whether this is code between the symbols.
    pub fn is_nameless(&self) -> bool {
        self.symbol.name.is_empty()
    }

    pub fn called(&self) -> impl Iterator<Item = FunctionIndex> {
        self.calls.iter().flatten().map(|call| call.callee)
    }

    /// From now on it counts as only this part of its code.
    pub fn reduce_to(&mut self, part: Scan<'a>) {
        (self.scan.code, self.scan.references, self.calls) = (part.code, part.references, &[]);
    }
}

pub struct Code<'a> {
    pub outline: &'a Outline<'a>,
    pub functions: Vec<Function<'a>>,
    /// Whether all of its Rust but the toolchain's is. Then a library's function is never inlined unless it asks to be.
    pub is_unoptimised: bool,
}

impl<'a> std::ops::Index<FunctionIndex> for Code<'a> {
    type Output = Function<'a>;
    fn index(&self, index: FunctionIndex) -> &Function<'a> {
        &self.functions[index.get()]
    }
}

impl<'a> Code<'a> {
    pub fn read(elf: &Elf<'a>, outline: &'a Outline<'a>, sources: &Sources, memo: &Memo, arena: &'a Arena) -> Code<'a> {
        let unlisted = Inlined::default();
        let decode = |(scratch, calls, others): &mut (Scratch, Vec<_>, Vec<_>), index: usize| {
            let index = FunctionIndex(index as u32);
            let (symbol, name) = (&outline.pieces[index.get()].0, outline.names.of(index));
            let handlers = outline.handlers[index.get()];
            let may_have_inlined = sources.is_empty() && name.is_rust() && handlers.is_some();
            let inlined = sources.inlined(index).or(may_have_inlined.then_some(&unlisted));
            let subject = Subject { elf, function: symbol.start..symbol.end(), inlined };
            let whole = memo.scan(index, &subject, scratch);
            calls.clear();
            calls.extend(whole.references.iter().map(|reference| Call::of(reference, outline)));
            others.clear();
            others.extend(whole.references.iter().zip(&*calls).filter(|it| it.1.is_none()).map(|it| *it.0));
            Function {
                symbol,
                name,
                scan: whole.with_references(arena.keep(others)),
                calls: arena.keep(calls),
                handlers,
                origin: Origin::Folded,
                registration: &[],
                only_registers: false,
            }
        };
        let mut functions: Vec<_> =
            (0..outline.pieces.len()).into_par_iter().map_init(Default::default, decode).collect();
        origins::judge(&mut functions);
        let (mut has_literal, mut has_optimised) = (false, false);
        for Function { scan, origin, name, .. } in &mut functions {
            scan.code = scan.unshuffled.filter(|_| *origin == Origin::Literal).unwrap_or(scan.code);
            has_literal |= *origin == Origin::Literal;
            has_optimised |= *origin == Origin::Folded && scan.is_plainly_optimised && name.is_rust();
        }
        Code { outline, functions, is_unoptimised: has_literal && !has_optimised }
    }

    pub fn iter(&self) -> impl Iterator<Item = (FunctionIndex, &Function<'a>)> {
        self.functions.iter().enumerate().map(|(index, function)| (FunctionIndex(index as u32), function))
    }

    pub fn par_indexes(&self) -> impl IndexedParallelIterator<Item = FunctionIndex> {
        (0..self.functions.len() as u32).into_par_iter().map(FunctionIndex)
    }

    /// The functions whose names pass `test`, which is tried once for each name.
    pub fn named(&self, test: impl Fn(&Name) -> bool) -> impl Iterator<Item = (FunctionIndex, &Function<'a>)> {
        self.outline.names.passing(test).into_iter().map(|index| (index, &self[index]))
    }

    pub fn has(&self, meaning: Meaning) -> bool {
        self.outline.names.distinct.iter().any(|name| name.means(meaning))
    }

    pub fn name(&self, function: FunctionIndex) -> &'a Name {
        self.outline.names.of(function)
    }

    pub fn at(&self, address: Address) -> Option<FunctionIndex> {
        Some(self.outline.locate(address)?.0)
    }

    /// The function of this module that a call to `address`, or through the slot there, reaches.
    pub fn callee(&self, elf: &Elf, address: Address) -> Option<FunctionIndex> {
        self.outline.in_slot(address).or_else(|| match through_tables(elf, address) {
            Pointee::Local(target) | Pointee::Guessed(target) => self.at(target),
            _ => None,
        })
    }

    /// The functions that `function` calls, or takes the address of.
    pub fn callees(&self, elf: &Elf, function: &Function) -> impl Iterator<Item = FunctionIndex> {
        function.called().chain(function.scan.references.iter().filter_map(|it| self.callee(elf, it.target)))
    }

    /// The name of the function that is called next after `reference`.
    pub fn callee_name(&self, elf: &Elf, reference: &Reference) -> Option<&'a Name> {
        Some(self.name(self.callee(elf, reference.callee?)?))
    }
}
