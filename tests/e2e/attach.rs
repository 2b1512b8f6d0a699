//! `collect`, under other runners.

use crate::support::*;

#[test]
fn under_cargo_test_a_process_vouches_for_all_its_tests() {
    let project = Project::copy("calculator");
    project.ok("collect -- cargo test").says("test result: ok. 5 passed");
    assert_eq!(project.selected(), NONE);
    project.edit("src/lib.rs", "a * b", "a * b + 1");
    assert_eq!(project.selected().len(), 5);
    project.call("collect -- cargo test").exits(101);
    assert_eq!(project.selected().len(), 5);
}

#[test]
fn under_nextest_each_test_gets_its_own_record() {
    if !has("cargo-nextest", "cargo nextest --version") {
        return;
    }
    let project = Project::copy("calculator");
    project.ok("collect -- cargo nextest run --workspace");
    assert_eq!(project.selected(), NONE);
    let chosen = "cargo nextest run --no-fail-fast --no-tests=pass -E \"$(testimpact select --format nextest)\"";
    project.shell(chosen).exits(0).says("0 tests run");
    project.edit("src/lib.rs", "a - b", "a - b + 1");
    assert_eq!(project.selected(), ["program_subtracts", "subtracts"]);
    project.shell(&format!("testimpact collect -- {chosen}")).exits(100).says("2 tests run");
    project.ok("status").says("4 passed, 2 failed");
}

#[test]
fn under_ctest() {
    if !crate::cmake::has_google() {
        return;
    }
    let project = Project::copy("parcels");
    project.edit(
        "CMakeLists.txt",
        "add_test(NAME google COMMAND google)\nset_tests_properties(google PROPERTIES LABELS unit)",
        "include(GoogleTest)\ngtest_discover_tests(google)",
    );
    project.sh("cmake -B build -DCMAKE_BUILD_TYPE=Debug && cmake --build build -j2");
    project.ok("collect -- ctest --test-dir build -j2");
    assert_eq!(project.selected(), NONE);
    project.edit("src/rates.cpp", "85", "86");
    assert_eq!(project.selected(), ["Rates.Letter"]);
}

#[test]
fn under_make_with_nothing_described() {
    let project = Project::new(&[
        ("Makefile", "check: one two\n\t./one\n\t./two\n%: %.c shared.c\n\tcc -g $^ -o $@\n"),
        ("shared.c", "int zero(void) { return 0; }\nint also_zero(void) { return 0 * 2; }"),
        ("one.c", "int zero(void); int main() { return zero(); }"),
        ("two.c", "int also_zero(void); int main() { return also_zero(); }"),
    ]);
    project.ok("collect -- make check");
    assert_eq!(project.selected(), NONE);
    project.edit("shared.c", "0 * 2", "2");
    project.sh("make one two");
    assert_eq!(project.selected(), ["two"]);
    project.call("run").exits(1);
}

#[test]
fn a_whole_command_is_one_test() {
    let project = Project::copy("calculator");
    project.ok("run");
    let said = project.call("collect --test smoke -- sh -c 'target/debug/calculate max; exit 0'").exits(0);
    assert_eq!((&*said.out, &*said.err), ("6\n", ""));
    assert_eq!(project.selected(), NONE);
    project.edit("src/lib.rs", "a.max(b)", "a.min(b)");
    assert_eq!(project.selected(), ["smoke"]);
    project.ok("run").says("Due, to be run by hand");
    project.call("collect --test smoke -- sh -c 'exit 9'").exits(9);
    project.call("collect --test smoke -- sh -c 'kill $$'").exits(143);
    project.call("collect -- no-such-program").exits(4).says("no-such-program");
}

#[test]
fn it_ends_even_if_it_was_started_with_signals_blocked() {
    let project = Project::new(&[]);
    project
        .shell(&format!("env --block-signal {} collect --test quick -- true", env!("CARGO_BIN_EXE_testimpact")))
        .exits(0);
}
