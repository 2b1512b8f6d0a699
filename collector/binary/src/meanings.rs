//! The library functions that tell us something when they run, known by their names.

use aho_corasick::AhoCorasick;
use aho_corasick::packed::Searcher;
use std::sync::LazyLock;

/// What a function's name says that it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Meaning {
    /// Every panic passes through one of these.
    StartsPanic,
    /// It lets its caller see what a panic would only print.
    InterceptsPanics,
    PrintsPanicBacktrace,
    ResolvesOwnBacktrace,
    /// It makes folders without minding that they exist.
    EnsuresFolder,
    AsksFileSize,
    HandlesTypeIds,
    ReadsLocation,
    OrdersTypeIds,
    PrintsTypeIds,
}

/// Which names a sign counts in.
#[derive(Clone, Copy)]
enum Scope {
    Standard,
    Any,
    /// Any that starts with it, but for `<` and `&`.
    Start,
}

#[rustfmt::skip]
const SIGNS: &[(Meaning, Scope, &[&str])] = &[
    (Meaning::StartsPanic, Scope::Standard, &["panic_with_hook", "rust_begin_unwind"]),
    (Meaning::InterceptsPanics, Scope::Standard, &["::set_hook", "::take_hook", "::update_hook", "set_output_capture"]),
    (Meaning::PrintsPanicBacktrace, Scope::Standard, &["backtrace::_print_fmt", "DisplayBacktrace"]),
    (Meaning::ResolvesOwnBacktrace, Scope::Standard, &["backtrace::lazy_resolve", "backtrace::Capture", "std::backtrace::Backtrace as core::fmt"]),
    (Meaning::ResolvesOwnBacktrace, Scope::Start, &["backtrace::symbolize"]),
    (Meaning::EnsuresFolder, Scope::Standard, &["create_dir_all", "DirBuilder>::_create", "DirBuilder::_create"]),
    (Meaning::EnsuresFolder, Scope::Any, &["filesystem::create_directories"]),
    (Meaning::AsksFileSize, Scope::Standard, &["Metadata::len", "Metadata>::len", "MetadataExt>::size", "MetadataExt>::st_size"]),
    (Meaning::AsksFileSize, Scope::Any, &["filesystem::file_size"]),
    (Meaning::HandlesTypeIds, Scope::Standard, &["::any::", "type_id", "downcast"]),
    (Meaning::HandlesTypeIds, Scope::Any, &[" as core::any::Any>::type_id"]),
    (Meaning::ReadsLocation, Scope::Start, &["core::panic::location::Location"]),
    (Meaning::ReadsLocation, Scope::Any, &["metadata::Metadata::line", "metadata::Metadata>::line", "metadata::Metadata::name", "metadata::Metadata>::name"]),
    (Meaning::ReadsLocation, Scope::Start, &["tracing_core::metadata::Metadata as core::fmt"]),
    (Meaning::OrdersTypeIds, Scope::Start, &["core::any::TypeId as core::hash", "core::any::TypeId as core::cmp::Ord", "core::any::TypeId as core::cmp::PartialOrd"]),
    (Meaning::PrintsTypeIds, Scope::Start, &["core::any::TypeId as core::fmt"]),
];

/// A bit for each [`Meaning`] of a name.
pub fn meanings(text: &str, is_standard: bool) -> u16 {
    fn signs() -> impl Iterator<Item = (&'static str, (Meaning, Scope))> {
        SIGNS.iter().flat_map(|&(meaning, scope, signs)| signs.iter().map(move |&sign| (sign, (meaning, scope))))
    }
    static FINDER: LazyLock<(AhoCorasick, Vec<(Meaning, Scope)>)> = LazyLock::new(|| {
        let (signs, meanings): (Vec<_>, _) = signs().unzip();
        (AhoCorasick::new(signs).expect("the signs are few"), meanings)
    });
    // Most names have no sign, which vector instructions show several times faster.
    static ANY: LazyLock<Option<Searcher>> = LazyLock::new(|| Searcher::new(signs().map(|sign| sign.0)));
    if ANY.as_ref().is_some_and(|any| any.find(text).is_none()) {
        return 0;
    }
    let found = FINDER.0.find_overlapping_iter(text).map(|it| (it.start(), FINDER.1[it.pattern()]));
    let counts = |&(start, (_, scope)): &(usize, (Meaning, Scope))| match scope {
        Scope::Standard => is_standard && !text.starts_with("core::ptr::"),
        Scope::Any => true,
        Scope::Start => text[..start].bytes().all(|byte| b"<&".contains(&byte)),
    };
    found.filter(counts).fold(0, |bits, (_, (meaning, _))| bits | 1 << meaning as u16)
}
