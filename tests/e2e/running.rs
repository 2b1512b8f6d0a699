//! `run`, `select` and `why` on Cargo projects.

use crate::support::*;

#[test]
fn only_impacted_tests_run() {
    let project = Project::copy("calculator");
    project.sh("cargo test --no-run");
    assert!(!project.ok("run").says("6 passed").err.contains("Compiling"));
    assert_eq!(project.ok("run").out.lines().count(), 1);
    assert_eq!(project.ok("run -q").out, "");
    assert_eq!(project.ran("multiplies"), ["multiplies"]);
    assert_eq!(project.ran("multiplies --impacted"), NONE);
    assert_eq!(project.ran("--all --lib -- --skip add").len(), 3);
    project.ok("why multiplies").says("would be skipped");
    project.call("why subtract").exits(2).says("matches 2 tests");
    project.call("run multipleis").exits(2).says("tests::multiplies");

    project.edit("src/lib.rs", "a - b", "a - b + 1");
    project.ok("why program_subtracts").says("calculator::subtract (src/lib.rs:5) changed");
    project.call("run -v").exits(1).says("2 of 6 tests impacted").says("left: 3");
    let reason = &project.json("select")["tests"][0]["reasons"][0];
    assert_eq!(reason["kind"], "failed");
    project.edit("src/lib.rs", "a - b + 1", "a - b");
    assert_eq!(project.ran(""), NONE);
    project.ok("status").says("6 passed, 0 failed");
}

#[test]
fn changed_code_that_no_test_reaches_is_named() {
    let project = Project::copy("calculator");
    project.ok("run");
    project.edit("src/lib.rs", "a.max(b)", "a.min(b)");
    project.edit("src/lib.rs", "    -a", "    0 - a");
    project.edit("src/lib.rs", "add(a: i32, b: i32) -> i32 {\n    a + b", "add(x: i32, b: i32) -> i32 {\n    x + b");
    assert_eq!(names(project.json("select")["unreached"].as_array().unwrap()), ["larger", "negate"]);
    project.ok("run").says("No test reaches this changed code").says("negate (src/lib.rs:13)");
    assert_eq!(project.ok("run").out.lines().count(), 1);
}

#[test]
fn a_failed_build_loses_nothing() {
    let project = Project::copy("calculator");
    project.ok("run");
    project.edit("src/lib.rs", "a * b", "a * nonsense");
    project.call("run").exits(3).says("cannot find value `nonsense`");
    project.call("run -q").exits(3).says("cannot find value `nonsense`");
    project.edit("src/lib.rs", "a * nonsense", "a * b");
    project.sh("cargo clean");
    assert_eq!(project.selected(), NONE);
    project.call("run -p nowhere").exits(2);
    Project::new(&[]).call("run").exits(2).says("not in a Cargo or CMake project");
}

#[test]
fn a_failure_on_the_same_content_runs_until_it_passes() {
    let project = Project::c(&format!("{C}int main() {{ return nice(0) == 19; }}"), "", &["moody"]);
    project.ok("run");
    project.shell("nice -n 40 testimpact run --all").exits(1);
    assert_eq!(project.ran(""), ["moody"]);
    assert_eq!(project.ran(""), NONE);
}

#[test]
fn a_test_gets_what_cargo_would_give_it() {
    let project = Project::rust(
        r#"use std::env::var;
        #[test] fn sees() {
            assert_eq!([var("FROM_CONFIG").unwrap(), var("FROM_RUNNER").unwrap(), var("CARGO_PKG_NAME").unwrap()], ["1", "2", "sample"]);
            assert!(var("RUSTDOC").is_err() && var("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER").is_err());
            assert_eq!(std::env::temp_dir().read_dir().unwrap().count(), 0);
        }
        #[test] #[ignore] fn parked() { panic!() }"#,
    );
    project
        .write(".cargo/config.toml", "env.FROM_CONFIG = '1'\n[target.'cfg(unix)']\nrunner = ['env', 'FROM_RUNNER=2']");
    project.write("tests/plain.rs", "fn main() { assert_eq!(std::env::args().count(), 1) }");
    project.write("Cargo.toml", &(project.read("Cargo.toml") + "[[test]]\nname = 'plain'\nharness = false"));
    assert_eq!(project.ran(""), ["plain", "sees"]);
    assert_eq!(project.ran(""), NONE);
    project.call("run -- --ignored parked").exits(1);
    project.edit(".cargo/config.toml", "RUNNER=2", "RUNNER=3");
    assert_eq!(project.selected(), ["plain", "sees"]);
}

#[test]
fn tests_that_share_a_path_or_a_port_do_not_overlap() {
    let source = format!(
        "{C}int main(int c, char **argv) {{
            struct sockaddr_in port = {{AF_INET, htons({}), {{htonl(INADDR_LOOPBACK)}}}};
            if (argv[1][0] == 'p') return bind(socket(AF_INET, SOCK_DGRAM, 0), (void *)&port, sizeof port) || usleep(300000);
            write(creat(\"shared\", 0644), argv[1] + 4, 1); usleep(300000);
            return first(open(\"shared\", O_RDONLY)) != argv[1][4]; }}",
        free_port()
    );
    let project = Project::c(&source, "", &["file1", "file2", "port1", "port2"]);
    project.ok("run -j4").says("runs again alone");
    assert_eq!(project.ok("run -j4 --all").err, "");
}

#[test]
fn settings_keep_tests_apart_or_together() {
    let project = Project::rust(
        "static STEP: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);
        #[test] fn first() { STEP.store(true, std::sync::atomic::Ordering::SeqCst) }
        #[test] fn second() { std::thread::sleep(std::time::Duration::from_millis(200)); assert!(STEP.load(std::sync::atomic::Ordering::SeqCst)) }",
    );
    project.call("run").exits(1);
    project.configure("one-process = ['sample']");
    assert_eq!(project.ran(""), ["sample"]);

    let locking = format!("{C}int main() {{ return flock(open(\"main.c\", O_RDONLY), 6) || usleep(200000); }}");
    let project = Project::c(&locking, "", &["a", "b"]);
    project.configure("serial = [{ tests = ['a', 'b'] }]");
    project.ok("run -j2");
}

#[test]
fn last_failures_go_first_and_can_stop_the_run() {
    let project = Project::c(&format!("{C}int main(int c, char **argv) {{ return IS(\"z\"); }}"), "", &["a", "b", "z"]);
    project.call("run").exits(1);
    project.call("run --all -j1 --fail-fast").exits(1).says("0 passed, 1 failed, 2 not finished");
}

#[test]
fn configurations_and_categories() {
    let project = Project::copy("calculator");
    project.configure("[category.program]\nsuites = ['*::cli']");
    assert_eq!(project.ran("--category program"), ["program_subtracts"]);
    assert_eq!(project.ran("--config other --lib").len(), 5);
    assert_eq!(project.ran("--last"), NONE);
    assert_eq!(project.ran("--category quick").len(), 5);
    project.call("run --category prgram").exits(2).says("program");
    assert_eq!(project.json("status")["categories"]["program"]["passed"], 1);
    project.shell("cargo testimpact run").exits(0).says("Nothing to run");
}

#[test]
fn a_test_that_mends_its_own_input_and_fails_has_failed() {
    let project = Project::rust(
        r#"#[test] fn fresh() {
            let made = std::env::temp_dir().join("made");
            std::fs::write(&made, "new").unwrap();
            if std::fs::read("kept").unwrap() != b"new" { std::fs::copy(made, "kept").unwrap(); panic!("was stale") }
        }"#,
    );
    project.write("kept", "old");
    project.call("run --lib -- --test-threads=1").exits(1).says("was stale");
}

#[test]
fn a_test_that_weighs_a_program_depends_on_all_of_it() {
    let project = Project::rust(
        "#[test] fn small() { assert!(std::fs::metadata(std::env::current_exe().unwrap()).unwrap().len() > 0) }
        #[test] fn table() { std::hint::black_box(&[1u8; 1000]); }
        #[test] fn apart() { assert!(std::env::current_exe().unwrap().exists()) }",
    );
    project.ok("run");
    project.edit("src/lib.rs", "1000", "9000");
    assert_eq!(listed(&project.json("select --lib")), ["small", "table"]);
}

#[test]
fn editing_one_test_of_an_optimised_build_selects_it_alone() {
    let project = Project::rust(
        "#[test] fn a() { assert_eq!(std::hint::black_box(1), 1) }\n#[test] fn b() { assert_eq!(std::hint::black_box(22), 22) }",
    );
    project.ok("run --lib --release");
    project.edit("src/lib.rs", "(22), 22", "(23), 23");
    assert_eq!(listed(&project.json("select --lib --release")), ["b"]);
}

#[test]
fn starting_a_test_needs_none_of_our_locks() {
    // Without its per-thread cache and arenas, malloc takes the one lock at every call.
    let project = Project::rust("#[test] fn one() {} #[test] fn two() {} #[test] fn three() {}")
        .with("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0:glibc.malloc.arena_max=1");
    project.write(".cargo/config.toml", "[target.'cfg(unix)']\nrunner = ['wrap', 'without a first line']");
    project.sh("mkdir ../early ../late; echo 'shift; exec \"$@\"' > ../late/wrap; chmod +x ../late/wrap");
    let run = r#"PATH="$PWD/../early:$PWD/../late:$PATH" testimpact run"#;
    project.shell(run).says("3 passed");
    project.shell(run).says("0 of 3");
    project.sh("echo 'exit 1' > ../early/wrap; chmod +x ../early/wrap");
    project.shell(run).exits(1).says("3 failed");
}

#[test]
fn a_stripped_harness_that_mimics_libtest_is_split_into_its_cases() {
    let project = Project::rust("");
    project.write(
        "Cargo.toml",
        &format!("{}[[test]]\nname = 'own'\nharness = false\n[profile.dev]\nstrip = true", project.read("Cargo.toml")),
    );
    project.write(
        "tests/own.rs",
        r#"fn main() { match &std::env::args().skip(1).collect::<Vec<_>>().join(" ")[..] {
            "--list --format terse" => println!("one: test\ntwo: test"),
            "--help" => println!("No-op (libtest-mimic always runs in no-capture mode)"),
            _ => {}
        } }"#,
    );
    assert_eq!(project.selected(), ["one", "two"]);
}

#[test]
fn each_test_gets_fresh_folders_whatever_the_last_did_to_its_own() {
    let project = Project::rust(
        r#"use std::{fs, os::unix::fs::{PermissionsExt, symlink}, path::Path};
        fn check_then(spoil: fn(&Path) -> std::io::Result<()>) {
            for folder in ["TMPDIR", "TESTIMPACT_OUTPUT_DIR"].map(|name| std::env::var(name).unwrap()) {
                let found = fs::symlink_metadata(&folder).unwrap();
                assert!(found.is_dir() && found.permissions().mode() & 0o700 == 0o700);
                assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
                spoil(folder.as_ref()).unwrap();
            }
        }
        #[test] fn a_leaves_them() { check_then(|_| Ok(())) }
        #[test] fn b_litters() { check_then(|it| fs::write(it.join("note"), "")) }
        #[test] fn c_locks() { check_then(|it| fs::set_permissions(it, PermissionsExt::from_mode(0o500))) }
        #[test] fn d_removes() { check_then(|it| fs::remove_dir(it)) }
        #[test] fn e_links() { check_then(|it| fs::remove_dir(it).and(symlink("/nowhere", it))) }
        #[test] fn f_comes_last() { check_then(|_| Ok(())) }"#,
    );
    assert!(!project.ok("run --lib -j1").says("6 passed").err.contains("failed under observation"));
}

#[test]
fn the_users_count_of_libtest_threads_stands() {
    let source = r#"#[test] fn sees() { assert_eq!(std::env::var("RUST_TEST_THREADS").unwrap(), "77") }"#;
    assert!(!Project::rust(source).with("RUST_TEST_THREADS", "77").ok("run --lib").err.contains("under observation"));
}
