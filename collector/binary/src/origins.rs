//! How far each function can be trusted to point only at the starts of objects.

use crate::functions::Function;
use crate::meanings::Meaning;
use crate::names::{Name, Scheme};
use crate::x86::scan::Style;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// Unoptimised Rust, which takes an object's own address and does any arithmetic at run time.
    Literal,
    /// The toolchain's. Its data changes only with the toolchain, which is digested separately.
    Precompiled,
    /// Optimised code and other languages, which may point into an object or just outside it.
    Folded,
}

/// Nothing in a program says how it was compiled, so this goes by the look of the code. A function too small to show
/// a style takes its neighbours'. Any doubt gives `Folded`, which only makes digests cover more.
pub fn judge(functions: &mut [Function]) {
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
        Style::Optimised if !is_toolchains(function.name) => Some(Origin::Folded),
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
            _ if is_toolchains(function.name) => Origin::Precompiled,
            _ if [before, after].contains(&Some(Origin::Folded)) => Origin::Folded,
            _ => Origin::Literal,
        };
    }
}
