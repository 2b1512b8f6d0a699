//! What each method is called when it is shown.

use crate::elf::Elf;
use crate::functions::Code;
use crate::outline::FunctionIndex;
use crate::sources::{Source, Sources};
use rayon::prelude::*;
use rustc_hash::FxHashSet;
use testimpact_schemas::labels::{Label, Labels};

/// Longer names are generic instances that nobody reads to the end.
const NAME_LIMIT: usize = 400;

pub fn single(name: &str) -> Labels {
    let mut labels = Labels::default();
    let name = labels.add_name(name);
    labels.labels.push(Label { name, ..Label::default() });
    labels
}

/// For the rest of the module, and then each of `functions`.
pub fn of(functions: &[FunctionIndex], elf: &Elf, code: &Code, sources: &Sources) -> Labels {
    let mut labels = single("(start-up data and data that no method refers to)");
    labels.files = sources.files.to_vec();
    let texts = code.outline.names.distinct.iter().map(|name| &name.text[..name.text.floor_char_boundary(NAME_LIMIT)]);
    let names: Vec<_> = texts.map(|text| labels.add_name(text)).collect();
    // The `main` that the compiler makes for tests claims the crate's first line.
    let mains = code.named(|name| name.text.ends_with("::main"));
    let made_up: FxHashSet<_> = mains
        .filter(|(_, main)| code.callees(elf, main).any(|it| code.name(it).runs_test_table()))
        .map(|it| it.0)
        .collect();
    labels.labels.par_extend(functions.par_iter().map(|&function| {
        let source = if made_up.contains(&function) { Source::default() } else { sources.of(function) };
        Label { name: names[code.outline.names.number(function)], file: source.file, line: source.line }
    }));
    labels
}
