//! C++ test frameworks register each test from a static initialiser, which runs before every test of the program.
//! Left alone, adding one test would change a method in every record.
//!
//! In unoptimised code, the line table shows which instructions came from a test macro. Those move into the digest of
//! the test that they register, and the initialiser keeps the rest, such as the user's own globals.

use crate::arena::Arena;
use crate::debug::DebugInfo;
use crate::elf::{Elf, Pointee, Role};
use crate::functions::{Code, Function};
use crate::names::Name;
use crate::outline::{FunctionIndex, through_tables};
use crate::x86::scan::{Parts, Reference, Scratch, Subject, Usage, scan};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use testimpact_schemas::probe::Address;

const REGISTRARS: [&str; 3] =
    ["testing::internal::MakeAndRegisterTestInfo", "Catch::AutoReg::AutoReg", "doctest::detail::regTest"];
/// What a test macro may call or refer to without being more than a registration.
const MACHINERY: [&str; 9] =
    ["testing::", "Catch::", "doctest", "std::", "operator", "__cxa_", "_Unwind_", "__dso_handle", "__stack_chk_fail"];

fn is_initialiser(name: &Name) -> bool {
    ["__static_initialization_and_destruction_0", "__cxx_global_var_init"].iter().any(|it| name.text.starts_with(it))
}

/// With the calls, which a [`Function`] keeps apart and without their places.
fn all_references(elf: &Elf, function: &Function) -> Vec<Reference> {
    let mut scratch = Scratch::default();
    scan(&Subject { elf, function: function.range(), inlined: None }, &mut scratch);
    scratch.references().to_vec()
}

/// The name of the function, import or object that a reference leads to.
fn target_name(elf: &Elf, code: &Code, target: Address) -> Option<String> {
    match through_tables(elf, target) {
        Pointee::Import(name, _) => Some(Name::new(name).text),
        Pointee::Local(target) | Pointee::Guessed(target) => match code.at(target) {
            Some(function) => Some(code[function].name.text.clone()),
            None => elf.object_at(target).map(|index| Name::new(elf.objects[index].name).text),
        },
        Pointee::ThreadLocal(_) => Some("thread-local".into()),
    }
}

pub fn split<'a>(elf: &Elf, dwarf: &DebugInfo, code: &mut Code<'a>, arena: &'a Arena) {
    let mut initialisers: Vec<_> =
        code.named(is_initialiser).map(|(index, function)| (index, all_references(elf, function))).collect();
    let targets: FxHashSet<_> = initialisers.iter().flat_map(|it| &it.1).map(|it| it.target).collect();
    let names: FxHashMap<_, _> =
        targets.into_par_iter().filter_map(|target| Some((target, target_name(elf, code, target)?))).collect();
    let registers =
        |it: &Reference| names.get(&it.target).is_some_and(|name| REGISTRARS.iter().any(|it| name.starts_with(it)));
    initialisers.retain(|(_, references)| references.iter().any(registers));
    if initialisers.is_empty() {
        return;
    }
    let tables = dwarf.unoptimised_lines(&initialisers.iter().map(|it| code[it.0].range()).collect::<Vec<_>>());
    let bodies: FxHashMap<_, _> = code
        .iter()
        .filter_map(|(index, it)| Some(((it.name.text.strip_suffix("::TestBody()")?, it.symbol.file), index)))
        .collect();
    let split_one = |((index, references), lines): (&(FunctionIndex, Vec<Reference>), &Vec<_>)| {
        let function = &code[*index];
        // Clang gives each variable an initialiser of its own, so all of it comes from one macro.
        let is_for_one = function.name.text.starts_with("__cxx");
        if lines.is_empty() && !is_for_one {
            return None;
        }
        let lines = if is_for_one { &[(function.symbol.start, (0, 0))][..] } else { lines };
        let line_at = |address: Address| lines[lines.partition_point(|it| it.0 <= address).saturating_sub(1)].1;
        let (parts, mut by_line) = (Parts::of(elf, function.range()), BTreeMap::<_, (Vec<_>, Vec<_>)>::new());
        references.iter().for_each(|it| by_line.entry(line_at(it.at)).or_default().0.push(it));
        parts.instructions.iter().for_each(|&it| by_line.entry(line_at(it)).or_default().1.push(it));
        let (mut moved, mut macro_lines) = (Vec::new(), FxHashSet::default());
        for (line, (references, instructions)) in by_line {
            let test = references
                .iter()
                .copied()
                .any(registers)
                .then(|| registered_test(elf, code, &names, &bodies, function, &references));
            if let Some(test) = test.flatten() {
                macro_lines.insert(line);
                moved.push((test, parts.scan(&instructions, arena)));
            }
        }
        let rest = || parts.scan_without(|address| macro_lines.contains(&line_at(address)), arena);
        (!moved.is_empty()).then(|| (moved, (*index, rest(), is_for_one)))
    };
    let (moved, kept): (Vec<_>, Vec<_>) = initialisers.par_iter().zip(&tables).filter_map(split_one).unzip();
    for (test, scan) in moved.into_iter().flatten() {
        let registration = &mut code.functions[test.get()].registration;
        *registration = arena.keep(&[registration, &[scan][..]].concat());
    }
    for (index, rest, only_registers) in kept {
        let function = &mut code.functions[index.get()];
        function.reduce_to(rest);
        (function.handlers, function.only_registers) = (None, only_registers);
    }
    for function in &mut code.functions {
        let name = &function.name.text;
        function.only_registers |=
            name.starts_with("testing::internal::TestFactoryImpl<") && !name.ends_with("::CreateTest()");
    }
    drop_registration_calls(elf, code, arena);
}

/// The test that one line's references register, if they do nothing else.
fn registered_test(
    elf: &Elf,
    code: &Code,
    names: &FxHashMap<Address, String>,
    bodies: &FxHashMap<(&str, &[u8]), FunctionIndex>,
    initialiser: &Function,
    references: &[&Reference],
) -> Option<FunctionIndex> {
    let mut tests = FxHashSet::default();
    for reference in references {
        let Some(name) = names.get(&reference.target) else {
            if elf.role_at(reference.target) == Some(Role::Constants) {
                continue;
            }
            return None;
        };
        let last_part = name.rsplit("::").next().unwrap_or_default();
        if let Some(class) = name.strip_suffix("::test_info_") {
            tests.insert(*bodies.get(&(class, initialiser.symbol.file)).or(bodies.get(&(class, b"")))?);
        } else if ["C_A_T_C_H_T_E_S_T", "____C_A_T_C_H____", "CATCH2_INTERNAL_TEST", "DOCTEST_ANON_FUNC"]
            .iter()
            .any(|it| last_part.starts_with(it))
        {
            tests.insert(code.callee(elf, reference.target).filter(|_| reference.usage != Usage::Branch)?);
        } else if !MACHINERY.iter().any(|it| name.split(' ').any(|word| word.starts_with(it)))
            && !["autoRegistrar", "DOCTEST_ANON_VAR"].iter().any(|it| last_part.starts_with(it))
        {
            return None;
        }
    }
    tests.iter().next().copied().filter(|_| tests.len() == 1)
}

fn drop_registration_calls<'a>(elf: &Elf, code: &mut Code<'a>, arena: &'a Arena) {
    for index in 0..code.functions.len() {
        let function = &code.functions[index];
        if function.name.text.starts_with("_GLOBAL__sub_I_") {
            let registers = |it: &&Reference| code.at(it.target).is_some_and(|callee| code[callee].only_registers);
            let calls: FxHashSet<_> = all_references(elf, function).iter().filter(registers).map(|it| it.at).collect();
            if !calls.is_empty() {
                let rest = Parts::of(elf, function.range()).scan_without(|address| calls.contains(&address), arena);
                code.functions[index].reduce_to(rest);
            }
        }
    }
}
