//! CMake, CTest and the C++ frameworks.

use crate::support::*;

pub fn has_google() -> bool {
    has("CMake and GoogleTest", "command -v ctest && echo '#include <gtest/gtest.h>' | c++ -E -x c++ -")
}

fn selects_by_method(options: &str) {
    let project = Project::copy("parcels");
    project.sh(&format!("cmake -B build -DCMAKE_BUILD_TYPE=Debug {options}"));
    assert_eq!(project.ran("--category unit"), ["Rates.Letter", "Rates.Parcel", "Rates.Recovers", "Sizes.Longest"]);
    project.edit("src/rates.cpp", "450", "451");
    project.edit("src/rates.cpp", "std::runtime_error", "std::logic_error");
    assert_eq!(project.selected(), ["Rates.Parcel", "Rates.Recovers"]);
    project.shell("build/google --gtest_filter=\"$(testimpact select --format gtest)\"").says("Running 2 tests");
    project.shell("ctest --test-dir build -R \"$(testimpact select --format ctest)\"").says("1 tests failed");
    project.edit("src/rates.cpp", "451", "450");
    project.edit("src/rates.cpp", "std::logic_error", "std::runtime_error");
    project.shell("ctest --test-dir build -R \"$(testimpact select --format ctest)\"").says("No tests were found");
    project.shell("build/google --gtest_filter=\"$(testimpact select --format gtest)\"").says("Running 0 tests");

    project.edit("tests/rates.cpp", "TEST(Rates, Letter)", "TEST(Rates, New) {}\nTEST(Rates, Letter)");
    assert!(!project.selected().contains(&"Sizes.Longest".to_owned()));
    project.edit("tests/rates.cpp", "+= 5", "+= 6");
    assert!(project.selected().contains(&"Sizes.Longest".to_owned()));
}

#[test]
fn google_test_with_gcc() {
    has_google().then(|| selects_by_method("-DCMAKE_CXX_FLAGS=-gdwarf-4"));
}

#[test]
fn google_test_with_clang() {
    (has_google() && has("Clang", "command -v clang++")).then(|| selects_by_method("-DCMAKE_CXX_COMPILER=clang++"));
}

#[test]
fn catch2_and_doctest_are_split_into_cases() {
    if !has(
        "CMake, Catch2 and doctest",
        "command -v ctest && printf '#include <catch2/catch.hpp>\\n#include <doctest/doctest.h>' | c++ -E -x c++ -",
    ) {
        return;
    }
    let cases = "int one(); int two();\nTEST_CASE(\"first, [odd]\") { CHECK(one() == 1); }\nTEST_CASE(\"second \") { CHECK(two() == 2); }\n";
    let lists = "cmake_minimum_required(VERSION 3.20)\nproject(p CXX)\nenable_testing()\nforeach(it catch doctest)
        add_executable(${it} ${it}.cpp ${it}_main.cpp numbers.cpp)\nadd_test(NAME ${it} COMMAND ${it})\nendforeach()";
    let project = Project::new(&[
        ("CMakeLists.txt", lists),
        ("numbers.cpp", "int one() { return 1; }\nint two() { return 2; }"),
        ("catch.cpp", &format!("#include <catch2/catch.hpp>\n{cases}")),
        ("catch_main.cpp", "#define CATCH_CONFIG_MAIN\n#include <catch2/catch.hpp>"),
        ("doctest.cpp", &format!("#include <doctest/doctest.h>\n{cases}")),
        (
            "doctest_main.cpp",
            "#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN\n#include <doctest/doctest.h>\nTEST_CASE(\"apart\") {}",
        ),
    ]);
    assert_eq!(project.ran("").len(), 5);
    project.edit("numbers.cpp", "return 1", "return 3");
    assert_eq!(project.selected(), ["first, [odd]"; 2]);
    project.call("run").exits(1).says("0 passed, 2 failed");
    project.edit("doctest.cpp", "TEST_CASE(\"second \")", "TEST_CASE(\"new\") {}\nTEST_CASE(\"second \")");
    assert!(!project.selected().contains(&"apart".to_owned()));
}

#[test]
fn properties_give_ctests_verdicts() {
    if !has("CMake", "command -v ctest") {
        return;
    }
    let tests = [
        ("environment", "test $A$B = 1x2", "ENVIRONMENT \"A=1;B=x\" ENVIRONMENT_MODIFICATION B=string_append:2"),
        ("folder", "test -f CMakeLists.txt", "WORKING_DIRECTORY ${CMAKE_SOURCE_DIR}"),
        ("inverted", "false", "WILL_FAIL ON"),
        ("inverted_wrongly", "true", "WILL_FAIL ON"),
        ("pass_pattern", "echo 'all {good}' && false", "PASS_REGULAR_EXPRESSION \"l {go+d}\""),
        ("pass_pattern_absent", "true", "PASS_REGULAR_EXPRESSION good"),
        ("fail_pattern", "echo leak", "FAIL_REGULAR_EXPRESSION leak"),
        ("skip_pattern", "echo later && false", "SKIP_REGULAR_EXPRESSION later"),
        ("skip_code", "exit 77", "SKIP_RETURN_CODE 77"),
        ("slow", "sleep 30", "TIMEOUT 1"),
        ("slow_after_match", "echo go && sleep 3", "TIMEOUT_AFTER_MATCH \"0.2;go\""),
        ("line_ends", r"printf 'a\r\nb'", r#"PASS_REGULAR_EXPRESSION "^a\nb\n$""#),
        ("ctests_own_variable", "test $CTEST_INTERACTIVE_DEBUG_MODE = 1", "LABELS any"),
        ("disabled", "false", "DISABLED ON"),
        ("needs_file", "true", "REQUIRED_FILES nowhere"),
        ("lock_a", "flock -n ../seed sleep 0.2", "RESOURCE_LOCK folder"),
        ("lock_b", "flock -n ../seed sleep 0.2", "RESOURCE_LOCK folder"),
        ("serial", "flock -n ../seed sleep 0.2", "RUN_SERIAL ON"),
        ("uses", "grep -q one made", "FIXTURES_REQUIRED data"),
        ("sets_up", "cat ../seed > made", "FIXTURES_SETUP data"),
        ("cleans_up", "rm made", "FIXTURES_CLEANUP data"),
        ("bad_set_up", "false", "FIXTURES_SETUP broken"),
        ("blocked", "true", "FIXTURES_REQUIRED broken"),
    ];
    let added = tests.map(|(name, script, properties)| {
        format!(
            "add_test(NAME {name} COMMAND sh -c [=[{script}]=])\nset_tests_properties({name} PROPERTIES {properties})\n"
        )
    });
    let project = Project::new(&[
        ("seed", "one"),
        (
            "CMakeLists.txt",
            &format!("cmake_minimum_required(VERSION 3.22)\nproject(p NONE)\nenable_testing()\n{}", added.concat()),
        ),
    ]);
    let ours = names(
        project
            .call("run --json -j4")
            .exits(1)
            .events()
            .iter()
            .filter(|it| it["event"] == "test_finished" && it["outcome"] != "passed"),
    );
    let report = project.shell("ctest --test-dir build -j4").out;
    let mut theirs: Vec<_> = report
        .split("tests FAILED:")
        .nth(1)
        .unwrap()
        .lines()
        .filter_map(|line| line.split_whitespace().nth(2))
        .collect();
    theirs.sort_unstable();
    assert_eq!(ours, theirs);
    assert_eq!(ours.len(), 8);
    assert_eq!(project.selected(), ours);

    project.write("seed", "two");
    project.ok("run sets_up");
    let selected = listed(&project.json("select --impacted uses"));
    assert_eq!(selected, ["cleans_up", "sets_up", "uses"]);
}

#[test]
fn leak_checking_still_works() {
    let project = Project::c(
        &format!(
            "{C}int main(int c, char **argv) {{ if (IS(\"leaks\")) for (int i = 0; i < 9; i++) strdup(argv[1]); return 0; }}"
        ),
        "-fsanitize=address",
        &["leaks", "tidy"],
    );
    project.call("run").exits(1).says("LeakSanitizer: detected memory leaks").says("1 passed, 1 failed");
    assert_eq!(project.selected(), ["leaks"]);
}

#[test]
fn the_projects_time_limit_holds() {
    let lists = "cmake_minimum_required(VERSION 3.20)\nproject(p NONE)\nset(DART_TESTING_TIMEOUT 1 CACHE STRING \"\")
        include(CTest)\nadd_test(NAME slow COMMAND sleep 30)";
    has("CMake", "command -v ctest")
        .then(|| Project::new(&[("CMakeLists.txt", lists)]).call("run").exits(1).says("time limit"));
}

#[test]
fn the_tests_are_those_of_the_finished_build() {
    if !has("CMake", "command -v ctest") {
        return;
    }
    let lists = "cmake_minimum_required(VERSION 3.20)\nproject(p C)\nenable_testing()\nadd_executable(false main.c)
        add_subdirectory(inner)";
    let project = Project::new(&[
        ("CMakeLists.txt", lists),
        ("inner/CMakeLists.txt", "add_test(NAME one COMMAND false)\n# More"),
        ("main.c", "int main(void) { return 0; }"),
    ]);
    assert_eq!(project.ran(""), ["one"]);
    project.edit("inner/CMakeLists.txt", "# More", "add_test(NAME two COMMAND false 2)");
    assert_eq!(project.ran(""), ["two"]);

    // Until ours is built, CTest finds the system's `false`.
    project.edit("CMakeLists.txt", "add_subdirectory", "add_test(searched false 3)\nadd_subdirectory");
    assert_eq!(project.ran(""), ["searched"]);
    project.sh("rm build/false");
    project.ok("run --all").says("3 passed");

    project.write("CMakeLists.txt", &format!("{lists}\n{GENERATES_A_TEST}"));
    project.write("more.cmake", "");
    project.ok("run");
    project.write("more.cmake", "add_test(generated /bin/true)");
    assert_eq!(project.ran(""), ["generated"]);
}

const GENERATES_A_TEST: &str = "set_property(DIRECTORY PROPERTY TEST_INCLUDE_FILES ${CMAKE_BINARY_DIR}/made.cmake)
    add_custom_target(made ALL sleep 0.2 COMMAND cp ${CMAKE_SOURCE_DIR}/more.cmake made.cmake)";
