//! What a symbol's name says: its language, its stable part, and whether the standard library gives it a meaning.

use crate::meanings::{Meaning, meanings};
use crate::memo::{Keys, Memo};
use crate::outline::FunctionIndex;
use memchr::memmem::Finder;
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::fmt::Write;
use std::sync::LazyLock;
use testimpact_schemas::{Digest, Hasher};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scheme {
    /// Rust, without generic arguments.
    Legacy,
    /// Rust, with them.
    V0,
    Cpp,
    Plain,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Name {
    /// Demangled, and without hashes or the numbers that compilers append to copies.
    pub text: String,
    pub scheme: Scheme,
    /// Its v0 symbol names only the toolchain's crates: for the function, its arguments, and who compiled it.
    pub wholly_toolchains: bool,
    standard: bool,
    panics: bool,
    formats: bool,
    drops: bool,
    is_cold: bool,
    meanings: u16,
}

/// Crates that come compiled with the toolchain.
const STANDARD: [&str; 5] = ["core", "alloc", "std", "test", "__rustc"];
/// The standard library's own dependencies. A project can also build these itself.
const VENDORED: [&str; 14] = [
    "addr2line",
    "adler2",
    "compiler_builtins",
    "getopts",
    "gimli",
    "hashbrown",
    "libc",
    "memchr",
    "miniz_oxide",
    "object",
    "panic_abort",
    "panic_unwind",
    "rustc_demangle",
    "std_detect",
];

/// The names of a module's functions. A generic function's instances differ only in the hash that ends their legacy
/// symbols, and share one.
pub struct Names {
    pub distinct: Vec<Name>,
    /// For each function, an index into `distinct`.
    numbers: Vec<u32>,
}

impl Names {
    pub fn read<'a>(count: usize, symbol: impl Fn(usize) -> &'a [u8] + Sync, memo: &Memo) -> Names {
        // Without an early exit, this compiles to vector instructions.
        let is_hex = |digits: &[u8]| digits.iter().fold(true, |all, digit| all & digit.is_ascii_hexdigit());
        let is_hash = |end: &[u8; 20]| end.starts_with(b"17h") && is_hex(&end[3..19]) && end[19] == b'E';
        let key = |symbol: &[u8]| match symbol.split_last_chunk() {
            Some((stem, end)) if stem.starts_with(b"_ZN") && is_hash(end) => {
                let mut hasher = Hasher::default();
                Keys { stem: hasher.bytes(stem).number(0).finish(), symbol: hasher.bytes(end).finish() }
            }
            _ => Keys::without_hash(Digest::of(symbol)),
        };
        let keys = memo.start((0..count).into_par_iter().map(|function| key(symbol(function))).collect());
        let (mut known, mut firsts) = (FxHashMap::default(), Vec::new());
        let number = |(function, key)| {
            *known.entry(key).or_insert_with(|| {
                firsts.push(function);
                firsts.len() as u32 - 1
            })
        };
        let numbers = keys.iter().map(|keys| keys.stem).enumerate().map(number).collect();
        let name = |function: usize| memo.name(keys[function].stem, symbol(function));
        Names { distinct: firsts.into_par_iter().map(name).collect(), numbers }
    }

    pub fn number(&self, function: FunctionIndex) -> usize {
        self.numbers[function.get()] as usize
    }

    pub fn of(&self, function: FunctionIndex) -> &Name {
        &self.distinct[self.number(function)]
    }

    pub fn passing(&self, test: impl Fn(&Name) -> bool) -> Vec<FunctionIndex> {
        let passes: Vec<_> = self.distinct.iter().map(test).collect();
        let numbers = if passes.contains(&true) { &self.numbers[..] } else { &[] };
        numbers.iter().zip(0..).filter(|it| passes[*it.0 as usize]).map(|it| FunctionIndex(it.1)).collect()
    }
}

impl Name {
    pub fn new(symbol: &[u8]) -> Name {
        let symbol = str::from_utf8(symbol).map_or_else(|_| String::from_utf8_lossy(symbol), Cow::Borrowed);
        if let Ok(rust) = rustc_demangle::try_demangle(&symbol) {
            let scheme = if symbol.starts_with("_R") { Scheme::V0 } else { Scheme::Legacy };
            // A C++ variable such as `_ZN1a1bE` reads as Rust too, but has no hash.
            if scheme == Scheme::V0 || symbol.contains("17h") {
                let wholly_toolchains = scheme == Scheme::V0
                    && crates_in(&symbol).all(|it| STANDARD.contains(&it) || VENDORED.contains(&it));
                let mut text = String::with_capacity(symbol.len());
                _ = write!(text, "{rust:#}");
                let text = if text.contains('.') { without_copy_numbers(&text) } else { text };
                return Name { wholly_toolchains, ..Name::demangled(text, scheme) };
            }
        }
        let (mangled, suffix) = symbol.split_at(symbol.find('.').filter(|&dot| dot > 0).unwrap_or(symbol.len()));
        let cpp = mangled
            .starts_with("_Z")
            .then(|| cpp_demangle::Symbol::new(mangled).ok()?.demangle(&Default::default()).ok());
        match cpp.flatten() {
            Some(text) => Name::demangled(text + &without_copy_numbers(suffix), Scheme::Cpp),
            None => Name::demangled(without_copy_numbers(&symbol), Scheme::Plain),
        }
    }

    /// Settles what is asked of a name at every call of its function.
    fn demangled(text: String, scheme: Scheme) -> Name {
        static DROP: LazyLock<Finder> = LazyLock::new(|| Finder::new("drop_in_place"));
        let name = Name {
            is_cold: text.ends_with(".cold"),
            drops: DROP.find(text.as_bytes()).is_some(),
            text,
            scheme,
            wholly_toolchains: false,
            standard: false,
            panics: false,
            formats: false,
            meanings: 0,
        };
        let text = &name.text;
        let standard =
            name.is_from(|it| STANDARD.contains(&it)) || text == "rust_eh_personality" || text.starts_with("__rust_");
        let formats = standard && (text.contains("fmt") || text.ends_with("print"));
        Name { standard, panics: standard && is_a_panic(text), formats, meanings: meanings(text, standard), ..name }
    }

    pub fn is_rust(&self) -> bool {
        self.is_mangled_rust() || self.is_standard()
    }

    fn is_mangled_rust(&self) -> bool {
        matches!(self.scheme, Scheme::Legacy | Scheme::V0)
    }

    /// Whether a Rust function comes from one of `crates`: for a trait's method, both the type and the trait do.
    fn is_from(&self, crates: impl Fn(&str) -> bool) -> bool {
        let starts_in = |path: &str| {
            let Some(head) = path.find(':').map(|colon| &path[..colon]) else { return false };
            // An inherent method of a primitive, like `<str>::len`, can only be the standard library's.
            head.ends_with('>') || head.rsplit(|c: char| !c.is_alphanumeric() && c != '_').next().is_some_and(&crates)
        };
        let trait_name = || {
            static AS: LazyLock<Finder> = LazyLock::new(|| Finder::new(" as "));
            let mut found = AS.find_iter(self.text.strip_prefix('<')?.as_bytes()).map(|at| at + 1);
            Some(&self.text[found.next()? + 4..found.next().unwrap_or(self.text.len())])
        };
        self.is_mangled_rust() && starts_in(&self.text) && trait_name().is_none_or(starts_in)
    }

    pub fn is_standard(&self) -> bool {
        self.standard
    }

    /// Whether it is the standard library's, and can take `fmt::Arguments`.
    pub fn formats(&self) -> bool {
        self.formats
    }

    pub fn takes_template(&self) -> bool {
        self.formats
            && (self.text == "core::fmt::Arguments::new" || self.text.starts_with("<core::fmt::Arguments>::new::<"))
    }

    /// Whether it is `any` or `all`, and hands `callee` the one byte of a `ControlFlow<()>` to compare with.
    pub fn passes_own_flag_to(&self, callee: &Name) -> bool {
        callee.text.starts_with("<core::ops::control_flow::ControlFlow<") && self.standard && is_any_or_all(&self.text)
    }

    /// Whether it is part of the start-up code that the C compiler links into everything.
    pub fn is_c_runtime(&self) -> bool {
        ["register_tm_clones", "deregister_tm_clones", "__do_global_dtors_aux"].contains(&&*self.text)
    }

    pub fn may_be_precompiled(&self) -> bool {
        self.is_standard() || self.is_from(|name| STANDARD.contains(&name) || VENDORED.contains(&name))
    }

    pub fn means(&self, meaning: Meaning) -> bool {
        self.meanings >> meaning as u16 & 1 != 0
    }

    pub fn means_anything(&self) -> bool {
        self.meanings != 0
    }

    pub fn is_drop_glue(&self) -> bool {
        self.drops
    }

    /// Whether calling it always panics.
    pub fn only_panics(&self) -> bool {
        self.panics
    }

    /// Whether it is the standard library's way to list variables, which only matters by who calls it.
    pub fn lists_variables_for_caller(&self) -> bool {
        ["std::env::vars", "std::env::vars_os", "std::sys::env::unix::env", "std::sys::pal::unix::os::env"]
            .contains(&&*self.text)
    }

    /// Whether it touches the environment only to pass it to a child.
    pub fn spawns(&self) -> bool {
        let path = self.text.trim_start_matches('<');
        ["std::sys::process::", "std::sys::pal::unix::process::", "std::sys_common::process::"]
            .iter()
            .any(|it| path.starts_with(it))
            || self.text.starts_with("testing::internal::ExecDeathTest")
            || self.text == "testing::internal::GetEnviron()"
    }

    pub fn runs_test_table(&self) -> bool {
        self.text.starts_with("test::test_main_static")
    }

    /// For a part that the compiler moved out of a function, that function's name.
    pub fn cold_parent(&self) -> Option<&str> {
        self.is_cold.then(|| self.text.strip_suffix(".cold"))?
    }
}

fn is_a_panic(standard: &str) -> bool {
    if standard.starts_with('<') || !(standard.contains("panic") || standard.contains("_fail")) {
        return false;
    }
    let path = standard.split("::<").next().unwrap_or_default();
    let last = path.rsplit("::").next().unwrap_or_default();
    path.starts_with("core::panicking::")
        || last.starts_with("panic_")
        || last.ends_with("_fail")
        || last.ends_with("_failed")
        || last == "begin_panic"
}

fn is_any_or_all(standard: &str) -> bool {
    // With v0 symbols, the closure's type comes last.
    let path = if standard.ends_with('>') { standard.split("::<").next().unwrap_or_default() } else { standard };
    let owner = path.strip_suffix("::any").or(path.strip_suffix("::all"));
    owner.is_some_and(|it| it.trim_end_matches('>').ends_with("iter::traits::iterator::Iterator"))
}

/// The crates that a v0 symbol names, each as `Cs`, a hash, `_`, a length and the name. Other text can look like one.
fn crates_in(symbol: &str) -> impl Iterator<Item = &str> {
    symbol.match_indices("Cs").filter_map(|(start, _)| {
        let (hash, rest) = symbol[start + 2..].split_once('_')?;
        let digits = rest.bytes().take_while(u8::is_ascii_digit).count();
        let name = rest[digits..].strip_prefix('_').unwrap_or(&rest[digits..]);
        name.get(..rest[..digits].parse().ok()?).filter(|_| (8..=11).contains(&hash.len()))
    })
}

pub fn is_environ(symbol: &[u8]) -> bool {
    let unversioned = symbol.split(|&byte| byte == b'@').next().unwrap_or_default();
    matches!(unversioned, b"environ" | b"_environ" | b"__environ")
}

pub fn is_rust_symbol(symbol: &[u8]) -> bool {
    symbol.starts_with(b"_R") || (symbol.starts_with(b"_ZN") && memchr::memmem::find(symbol, b"17h").is_some())
}

pub fn redirects_output(import: &[u8]) -> bool {
    matches!(import, b"dup" | b"dup2" | b"dup3" | b"freopen" | b"freopen64")
}

/// Drops `.12` and `.llvm.345`, which change when other code does.
pub fn without_copy_numbers(name: &str) -> String {
    let tail = name.rfind([':', '>', ')', '}']).map_or(0, |at| at + 1);
    let mut parts = name[tail..].split('.');
    let mut text = name[..tail].to_owned() + parts.next().unwrap_or_default();
    for part in parts.filter(|part| *part != "llvm" && !part.bytes().all(|byte| byte.is_ascii_hexdigit())) {
        text.push('.');
        text.push_str(part);
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_lose_what_changes_with_other_code() {
        for (symbol, text) in [
            ("_ZN7pricing5money3add17h0123456789abcdefE.llvm.42", "pricing::money::add"),
            ("_ZL5labell.constprop.0.cold", "label(long).constprop.cold"),
            ("count.12", "count"),
            ("anon.0a1b2c.7.llvm.99", "anon"),
        ] {
            assert_eq!(Name::new(symbol.as_bytes()).text, text);
        }
    }

    #[test]
    fn a_users_impl_of_a_standard_trait_is_not_standard() {
        let standard = |text: &str| Name::demangled(text.into(), Scheme::V0).is_standard();
        assert!(
            standard("<&str as core::fmt::Display>::fmt") && standard("<[u8]>::to_vec") && standard("core::ptr::read")
        );
        assert!(!standard("<shop::Till as core::fmt::Display>::fmt") && !standard("<u8 as shop::Weight>::grams"));
        assert!(!standard("<alloc::string::String as shop::Weight>::grams"));
    }
}
