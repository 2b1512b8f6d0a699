//! Kills, damage, full and read-only folders, and commands at once. `E2E_ROUNDS` multiplies the repetitions.

use crate::support::*;
use fastrand::Rng;
use rustix::process::Signal;
use std::path::PathBuf;

fn rounds(usual: usize) -> usize {
    usual * std::env::var("E2E_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap())
}

/// Each test passes while the file of its name starts with `a`.
fn readers(count: usize) -> Project {
    let names: Vec<_> = (0..count).map(|test| format!("t{test}")).collect();
    let project = Project::c(
        &format!("{C}int main(int c, char **v) {{ return first(open(v[1], O_RDONLY)) != 'a' || nice(0) == 19; }}"),
        "",
        &names.iter().map(String::as_str).collect::<Vec<_>>(),
    );
    names.iter().for_each(|name| project.write(name, "a"));
    project
}

#[test]
fn a_kill_at_any_moment_loses_no_finished_run_and_skips_no_failure() {
    let (project, mut random) = (readers(6), Rng::with_seed(1));
    project.ok("run");
    project.ok("reset t5");
    let started = std::time::Instant::now();
    project.ok("run t0 t1 t2");
    let usual = started.elapsed();
    for round in 0..rounds(25) {
        project.write("t0", &format!("b{round}"));
        project.write("t1", &format!("a{round}"));
        let mut run = project.start("run t0 t1 t2", "log");
        std::thread::sleep(usual.mul_f64(random.f64() * 1.3));
        run.signal(Signal::KILL);
        let finished = run.wait() == 1;
        let selected = project.ok("select --json");
        assert_eq!(selected.err, "");
        let selected = listed(&selected.json());
        assert!(
            selected == ["t0", "t5"] || (!finished && selected == ["t0", "t1", "t5"]),
            "round {round}: {selected:?}"
        );
        eventually("no process is left", || project.processes().is_empty());
        eventually("no folder is left", || project.files("../tmp").is_empty());
    }
}

fn files_below(folder: PathBuf) -> Vec<PathBuf> {
    folder
        .read_dir()
        .map_or(vec![folder.clone()], |entries| entries.flat_map(|entry| files_below(entry.unwrap().path())).collect())
}

#[test]
fn damage_loses_only_what_the_damaged_file_held() {
    let (project, mut random) = (readers(4), Rng::with_seed(2));
    project.ok("run");
    project.ok("run t1");
    project.shell("nice -n 40 testimpact run t2").exits(1);
    project.ok("reset t3");
    project.ok("select");
    project.sh("mkdir ../saved; cp -a .testimpact out/.testimpact-cache ../saved");
    for round in 0..rounds(40) {
        project.sh("rm -r .testimpact out/.testimpact-cache; cp -a ../saved/.testimpact .; cp -a ../saved/.testimpact-cache out");
        let [impacts, plans] =
            [".testimpact/impacts", ".testimpact/plan"].map(|folder| Vec::from_iter(project.files(folder)));
        let mut files =
            [".testimpact", "out/.testimpact-cache"].map(|folder| files_below(project.root.join(folder))).concat();
        files.retain(|path| path.metadata().unwrap().len() > 0);
        files.sort();
        let path = &files[random.usize(..files.len())];
        let mut bytes = std::fs::read(path).unwrap();
        let at = random.usize(..bytes.len());
        if random.bool() {
            bytes.truncate(at)
        } else {
            bytes[at] ^= 1 << random.u8(..8)
        }
        std::fs::write(path, bytes).unwrap();

        let said = project.ok("select --json");
        let selected = listed(&said.json());
        // The index may still know what a damaged plan file held.
        let allowed = match path {
            _ if *path == impacts[0] => [&["t0", "t2", "t3"][..]; 2],
            _ if Some(path) == plans.last() => [&["t2"][..], &["t2", "t3"]],
            _ => [&["t2", "t3"][..]; 2],
        };
        assert!(allowed.iter().any(|it| selected == *it), "round {round}, {}: {selected:?}", path.display());
        assert!(!impacts[..2].contains(path) || said.err.contains(&*path.file_name().unwrap().to_string_lossy()));
    }
}

#[test]
fn runs_at_once_lose_no_record() {
    let project = readers(8);
    project.ok("select");
    for round in 0..rounds(3) {
        (0..8).for_each(|test| project.write(&format!("t{test}"), &format!("a{round}")));
        let runs: Vec<_> = (0..8).map(|test| project.start(&format!("run t{test}"), &format!("log{test}"))).collect();
        runs.into_iter()
            .for_each(|mut run| assert!(run.wait() == 0 && !run.log().contains("warning"), "{}", run.log()));
        assert_eq!(project.selected(), NONE);
    }
}

#[test]
fn a_rebuild_during_a_run_credits_nothing_untested() {
    let source = "int value(void) { return 0; } int main(int c, char **argv) { if (IS(\"later\")) return value(); return system(\"sed -i s/return.0/return\\\\ 1/ main.c && cc -w main.c -o out/new && mv out/new out/main\"); }";
    let project = Project::c(
        &format!("{C}{}", source.replace("return.0/return\\\\ 1", "{.return.0/{return\\\\ 0*1+0*getpid\\\\(\\\\)")),
        "",
        &["rebuilds", "later"],
    );
    let original = project.read("main.c");
    project.ok("run -j1");
    project.write("main.c", &original);
    project.sh("rm out/built.c");
    assert!(project.selected().contains(&"later".to_owned()));
}

#[test]
fn the_store_stays_bounded_and_keeps_the_plan() {
    let project = readers(3);
    project.ok("run");
    project.ok("build add first");
    project.ok("reset t2");
    for round in 0..25 {
        project.write("t0", &format!("a{round}"));
        project.ok("run t0");
    }
    assert_eq!(project.selected(), ["t2"]);
    assert!(project.files(".testimpact/impacts").len() <= 5);
    project.ok("build show first");
}

#[test]
fn a_newer_format_is_refused_untouched() {
    let project = readers(1);
    project.ok("run");
    let path = project.root.join(".testimpact/impacts/0000000000000001000000aa-0000000000000000.impact");
    let newer = [&b"tstimpctIMPA\x02\0\0\0"[..], &xxhash_rust::xxh3::xxh3_128(b"tstimpctIMPA\x02\0\0\0").to_le_bytes()]
        .concat();
    std::fs::write(&path, &newer).unwrap();
    project.call("run").exits(4).says("upgrade testimpact");
    project.call("clean").exits(4);
    assert_eq!(std::fs::read(path).unwrap(), newer);
}

/// Runs `script` with a small file system of its own at `small`, which nothing outside sees.
fn with_small_disk(project: &Project, script: &str) -> Said {
    project.write(
        "../script",
        &format!(
            "set -e; mkdir -p small; mount -t tmpfs -o size=3m none small; export TESTIMPACT_DIR=small/state\n{script}"
        ),
    );
    project.shell("unshare -rm sh ../script").exits(0)
}

#[test]
fn a_full_or_read_only_disk_changes_no_verdict() {
    if !has("user namespaces", "unshare -rm true") {
        return;
    }
    let project = readers(3);
    let chosen = "testimpact select --format ids | tr '\\n' ,; echo";
    let script = format!(
        "testimpact run -q; testimpact reset -q t2; echo a1 > t0
        cat /dev/zero > small/filler 2> /dev/null || true
        testimpact run -q t0; {chosen}
        mount -o remount,ro small; testimpact run -q t0; {chosen}
        mount -o remount,rw small; rm small/filler; testimpact run -q t0; {chosen}"
    );
    assert_eq!(
        with_small_disk(&project, &script).says("this run was not recorded").out,
        "main t0,main t2,\nmain t0,main t2,\nmain t2,\n"
    );
}

#[test]
fn a_store_of_format_1_opens_whole() {
    let project = Project::new(&[]);
    project.sh(&format!("cp -R '{}/tests/stores/format-1' .testimpact", env!("CARGO_MANIFEST_DIR")));
    let status = project.ok("status");
    assert_eq!(status.err, "");
    status
        .says("active main left [default] on 42")
        .says("passed main right [default] on 41")
        .says("failed main broken")
        .says("passed manual by-hand");
    assert_eq!(listed(&project.json("compare")), ["broken", "left"]);
    assert!(project.ok("export right").out.contains(r#""name":"right","path":"main.c""#));
}

#[test]
fn debug_information_that_overflows_the_address_space_does_no_harm() {
    // One function that starts at the last address, and is two bytes long.
    let source = r#"__asm__(".pushsection .debug_abbrev; .byte 1,0x11,1,0,0, 2,0x2e,0,0x11,1,0x12,7,0,0, 0; .popsection;"
        ".pushsection .debug_info; .long 26; .short 4; .long 0; .byte 8,1,2; .quad -1,2; .byte 0; .popsection");
        int main(void) { return 0; }"#;
    let project = Project::c(source, "-g0", &["only"]);
    assert_eq!(project.ok("run").says("1 passed").err, "");
    assert_eq!(project.selected(), NONE);
}

const TWO_TESTS: &str = "pub fn one() -> u8 { 1 } pub fn two() -> u8 { 2 }
    #[test] fn first() { assert!(one() > 0) } #[test] fn second() { assert!(two() > 0) }";

#[test]
fn a_lost_or_damaged_analysis_is_made_again_while_the_build_is_stored() {
    for harm in ["rm", "truncate -s 100"] {
        let project = Project::rust(TWO_TESTS).with("RAYON_NUM_THREADS", "1");
        project.commit("Start");
        project.ok("select");
        project.sh(&format!("{harm} target/.testimpact-cache/*.analysis"));
        project.sh("cd target/.testimpact-cache; touch .partial-busy; touch -d '2 days ago' .partial-abandoned");
        project.shell("timeout 60 testimpact run").exits(0).says("2 passed");
        assert_eq!(project.sh("cd target/.testimpact-cache; echo .partial-*").trim(), ".partial-busy");
        project.sh("test $(stat -c %s target/.testimpact-cache/*.analysis) -gt 100");
        project.edit("src/lib.rs", "{ 2 }", "{ 3 }");
        assert_eq!(project.selected(), ["second"], "{harm}");
    }
}

#[test]
fn a_linkers_wrapper_may_rewrite_the_program() {
    let project = Project::rust(TWO_TESTS);
    let wrapper = r#"#!/bin/sh
        cc "$@" || exit
        while [ "$1" != -o ]; do shift; done
        cp "$2" ../whole; for _ in 1 2 3 4 5 6 7 8; do : > "$2"; sleep 0.01; cat ../whole > "$2"; sleep 0.01; done"#;
    project.write("wrap-gcc", wrapper);
    project.sh("chmod +x wrap-gcc");
    project.write(".cargo/config.toml", "[target.'cfg(unix)']\nlinker = './wrap-gcc'");
    assert_eq!(project.ran(""), ["first", "second"]);
    for (old, new, test) in [("{ 2 }", "{ 3 }", "second"), ("{ 1 }", "{ 4 }", "first")] {
        project.edit("src/lib.rs", old, new);
        assert_eq!(project.ran(""), [test]);
    }
}
