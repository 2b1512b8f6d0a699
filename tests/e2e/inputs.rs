//! Ways that a process can learn something other than from its own code.

use crate::support::*;

const READER: &str = r#"
extern char **environ;
static char path[4096];
static int walk(void) { for (char **it = environ; *it; it++) if (!strncmp(*it, "WALKED=", 7)) return 1; return 0; }
static int in_temporary(const char *name) { sprintf(path, "%s/%s", getenv("TMPDIR"), name); return 0; }
int main(int argc, char **argv) {
    struct stat status;
    char text[4096] = "";
    if (IS("content")) return first(open("data/content", O_RDONLY)) != 'a';
    if (IS("raw_call")) return first(syscall(SYS_open, "data/raw_call", O_RDONLY)) != 'a';
    if (IS("from_folder")) return first(openat(open("data", O_PATH), "from_folder", O_RDONLY)) != 'a';
    if (IS("after_chdir")) return chdir("data") || first(open("after_chdir", O_RDONLY)) != 'a';
    if (IS("through_proc")) return first(open("/proc/self/cwd/data/through_proc", O_RDONLY)) != 'a';
    if (IS("outside")) return first(open("../outside", O_RDONLY)) != 'a';
    if (IS("own_link")) return in_temporary("link") || symlink(realpath("data/own_link", 0), path) || first(open(path, O_RDONLY)) != 'a';
    if (IS("moved_link")) return !realpath("data/moved_link", text) || chdir(getenv("TMPDIR")) || symlink(text, "one") || rename("one", "two") || first(open("two", O_RDONLY)) != 'a';
    if (IS("hard_link")) return in_temporary("hard") || link("data/hard_link", path) || first(open(path, O_RDONLY)) != 'a';
    if (IS("retargeted")) return first(open("data/current", O_RDONLY)) != 'a';
    if (IS("link_text")) return readlink("data/dangling", text, 9) != 1;
    if (IS("size")) return stat("data/size", &status) || status.st_size != 2;
    if (IS("mode")) return stat("data/mode", &status) || (status.st_mode & 0100);
    if (IS("missing")) return !access("data/missing", F_OK);
    if (IS("listing")) { int count = 0; for (DIR *it = opendir("listed"); readdir(it);) count++; return count != 3; }
    if (IS("needed_folder")) return creat("needed/note", 0644) < 0;
    if (IS("updated")) return first(open("data/updated", O_RDWR)) != 'a';
    if (IS("script")) return !!system("data/script");
    if (IS("interpreter")) return !!system("data/interpreted");
    if (IS("variable")) return !!getenv("NAMED");
    if (IS("computed")) return sprintf(text, "PART_%d", argc) < 0 || getenv(text);
    if (IS("by_libc")) { time_t zero = 0; return localtime(&zero)->tm_hour == 5; }
    if (IS("walked")) return walk();
    if (IS("proc_environ")) { FILE *it = fopen("/proc/self/environ", "r"); char *entry = 0; size_t size;
        while (getdelim(&entry, &size, 0, it) > 0) if (!strncmp(entry, "WALKED=", 7)) return 1; return 0; }
    if (IS("scratch")) return in_temporary("own") || write(creat(path, 0644), argv, 8) != 8 || !first(open(path, O_RDONLY)) && 0;
    return 0;
}
"#;

#[test]
fn each_kind_of_input_selects_its_reader() {
    let by_file = [
        "content",
        "raw_call",
        "from_folder",
        "after_chdir",
        "through_proc",
        "own_link",
        "moved_link",
        "hard_link",
        "updated",
    ];
    let mut changes: Vec<_> = by_file
        .iter()
        .map(|&name| (name, format!("cp -p data/{name} .time; echo b > data/{name}; touch -r .time data/{name}")))
        .collect();
    changes.extend(
        [
            ("outside", "echo b > ../outside"),
            ("retargeted", "ln -sf second data/current"),
            ("link_text", "ln -sf longer data/dangling"),
            ("size", "echo longer > data/size"),
            ("mode", "chmod +x data/mode"),
            ("missing", "touch data/missing"),
            ("listing", "touch listed/two"),
            ("needed_folder", "rm -r needed"),
            ("script", "echo exit 1 >> data/script"),
            ("interpreter", "cp /bin/false data/engine"),
        ]
        .map(|(name, change)| (name, change.to_owned())),
    );
    let by_variable = [
        ("variable", "NAMED=1"),
        ("computed", "PART_2=1"),
        ("by_libc", "TZ=XXX-5"),
        ("walked", "WALKED=1"),
        ("proc_environ", "WALKED=1"),
    ];
    let cases: Vec<_> =
        changes.iter().map(|it| it.0).chain(by_variable.iter().map(|it| it.0)).chain(["scratch"]).collect();
    let project = Project::c(&format!("{C}{READER}"), "", &cases).with("TZ", "UTC0");
    project.sh(&format!(
        "mkdir data listed needed; for f in {} size mode first ../../outside ../listed/one; do echo a > data/$f; done",
        by_file.join(" ")
    ));
    project.sh("cd data; echo b > second; ln -s first current; ln -s x dangling; cp /bin/true engine; echo '#!/bin/sh' > script");
    project.sh("echo '#!data/engine' > data/interpreted; chmod +x data/script data/interpreted");
    project.ok("run");
    assert_eq!(project.selected(), NONE);

    let sees_everything = ["interpreter", "proc_environ", "script", "walked"];
    assert_eq!(listed(&project.shell("UNREAD=1 testimpact select --json").json()), sees_everything);
    assert_eq!(listed(&project.shell("GITHUB_RUN_ID=7 testimpact select --json").json()), NONE);
    for (test, setting) in by_variable {
        let mut selected = listed(&project.shell(&format!("{setting} testimpact select --json")).json());
        selected.retain(|name| name == test || !sees_everything.contains(&name.as_str()));
        assert_eq!(selected, [test]);
        project.shell(&format!("{setting} out/main {test}")).exits(1);
    }
    let mut expected = Vec::new();
    for (test, change) in changes {
        project.sh(&change);
        expected.push(test);
        expected.sort_unstable();
        assert_eq!(project.selected(), expected);
    }
    project.call("run").exits(1).says(&format!("0 passed, {} failed", expected.len()));
}

#[test]
fn the_third_argument_of_main_is_the_whole_environment() {
    let source = "int main(int c, char **v, char **all) { for (; *all; all++) if (**all == 'Q') return 1; return 0; }";
    for flags in ["-O0", "-O2"] {
        let project = Project::c(source, flags, &["walks"]);
        project.ok("run");
        assert_eq!(project.with("Q", "1").selected(), ["walks"]);
    }
}

#[test]
fn in_rust_listing_variables_counts_and_passing_them_on_does_not() {
    let project = Project::rust(
        r#"#[test] fn lists() { assert!(std::env::vars().all(|it| it.0 != "SEEN")) }
        #[test] fn reads_terminal() { assert_ne!(std::env::var("TERM").ok().as_deref(), Some("odd")) }
        #[test] fn spawns() { std::process::Command::new(std::env::current_exe().unwrap()).arg("--help").env("A", "b").output().unwrap(); }"#,
    )
    .with("SECRET", "hunter2-hunter2");
    project.ok("run");
    assert_eq!(listed(&project.shell("SEEN=1 testimpact select --json").json()), ["lists"]);
    assert_eq!(listed(&project.shell("TERM=odd testimpact select --json").json()), ["reads_terminal"]);
    assert!(!project.ok("export").out.contains("hunter2"));
    project.shell("grep -r hunter2 .testimpact target/.testimpact-cache").exits(1);
}

#[test]
fn a_file_that_changes_during_a_test_voids_its_record() {
    let source = "int main() { int seen = first(open(\"data\", O_RDONLY)); creat(\"started\", 0644); while (first(open(\"/proc/self/cwd/../go\", O_RDONLY)) != 'y') usleep(1000); return seen != 'a'; }";
    let project = Project::c(&format!("{C}{source}"), "", &["reads"]);
    project.write("data", "a");
    project.configure("ignore.paths = ['/**/go', 'go']");
    let mut run = project.start("run", "log");
    eventually("the test starts", || project.root.join("started").exists());
    project.sh("printf b > data; printf a > data; echo y > ../go");
    assert_eq!(run.wait(), 0);
    project.ok("why reads").says("data changed while it ran");
}

#[test]
fn a_writer_brings_its_readers() {
    let source = "int word(void) { return 'a'; } int main(int c, char **argv) {
        if (IS(\"writes\")) { char letter = word(); return write(creat(\"shared\", 0644), &letter, 1) != 1; }
        return IS(\"reads\") && first(open(\"shared\", O_RDONLY)) != 'a'; }";
    let project = Project::c(&format!("{C}{source}"), "", &["writes", "reads", "other"]);
    project.ok("run -j1");
    assert_eq!(project.selected(), NONE);
    project.edit("main.c", "return 'a'", "return 'b'");
    assert_eq!(project.selected(), ["reads", "writes"]);
    project.call("run").exits(1).says("1 passed, 1 failed");
}

#[test]
fn an_outside_service_depends_on_everything_until_it_is_declared() {
    let service = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = service.local_addr().unwrap();
    let project = Project::rust(&format!(
        r#"use std::net::*;
        #[test] fn outside() {{ TcpStream::connect("{address}").unwrap(); }}
        #[test] fn own() {{ let own = TcpListener::bind("127.0.0.1:0").unwrap(); TcpStream::connect(own.local_addr().unwrap()).unwrap(); }}"#
    ));
    project.write("service/schema.sql", "one");
    project.ok("run");
    assert_eq!(project.selected(), NONE);
    project.write("notes.txt", "anything");
    assert_eq!(project.selected(), ["outside"]);
    project.ok("why outside").says(&format!("[[service]]\naddress = \"{address}\""));

    project.configure(&format!("[[service]]\naddress = '{address}'\npaths = ['service']"));
    project.ok("run");
    project.write("notes.txt", "something else");
    assert_eq!(project.selected(), NONE);
    project.write("service/schema.sql", "two");
    assert_eq!(project.selected(), ["outside"]);
}

#[test]
fn doctests_follow_their_sources_and_their_dependencies() {
    let project = Project::new(&[
        ("Cargo.toml", "[workspace]\nmembers = ['base', 'top', 'apart', 'tool']\nresolver = '2'"),
        ("base/Cargo.toml", "[package]\nname = 'base'\nedition = '2021'\n[lib]\ndoctest = false"),
        ("base/src/lib.rs", "pub fn generic<T>(_: T) -> u32 { if cfg!(a) { 1 } else { 3 } }"),
        ("apart/Cargo.toml", "[package]\nname = 'apart'\nedition = '2021'\n[lib]\ndoctest = false"),
        ("apart/src/lib.rs", ""),
        ("top/Cargo.toml", "[package]\nname = 'top'\nedition = '2021'\n[dependencies]\nbase.path = '../base'"),
        (
            "top/src/lib.rs",
            "//! ```\n//! assert_eq!(base::generic(()).to_string(), std::fs::read_to_string(\"one.txt\").unwrap());\n//! ```",
        ),
        ("top/one.txt", "1"),
        ("base/build.rs", r#"fn main() { println!("cargo:rustc-check-cfg=cfg(a, b)\ncargo:rustc-cfg=a") }"#),
        ("tool/Cargo.toml", "[package]\nname = 'tool'\nedition = '2021'"),
        ("tool/build.rs", r#"fn main() { println!("cargo:rustc-env=REVISION=1") }"#),
        ("tool/src/main.rs", "fn main() {}"),
    ]);
    assert_eq!(project.ran(""), ["doctests"]);
    project
        .sh("touch base/src/lib.rs top/src/lib.rs; echo 'pub fn new() {}' > apart/src/lib.rs; echo x > top/notes.md");
    project.edit("tool/build.rs", "=1", "=2");
    assert_eq!(project.selected(), NONE);
    for (path, old, new) in
        [("base/src/lib.rs", "{ 1 }", "{ 2 }"), ("top/one.txt", "1", "2"), ("base/build.rs", "cfg=a", "cfg=b")]
    {
        project.edit(path, old, new);
        assert_eq!(project.selected(), ["doctests"]);
        project.edit(path, new, old);
        assert_eq!(project.selected(), NONE);
    }
}

#[test]
fn settings_add_and_remove_inputs() {
    let source = "int unused(void) { return 1; } int main(int c, char **argv) { return IS(\"logs\") && first(open(\"noise.log\", O_RDONLY)) == 'x' || getenv(\"NOISE\") && 0; }";
    let project = Project::c(&format!("{C}{source}"), "", &["always", "extra", "logs"]);
    project.configure("always-run = ['alw*']\nignore = { paths = ['*.log'], variables = ['NOI*'] }\ninputs = [{ tests = ['extra'], paths = ['seed/*.sql'] }]");
    project.ok("run");
    project.write("noise.log", "x");
    assert_eq!(listed(&project.shell("NOISE=1 testimpact select --json").json()), ["always"]);
    project.call("audit").exits(1).says("MISS main logs");
    project.write("noise.log", "y");
    project.ok("run");
    project.write("seed/new.sql", "");
    assert_eq!(project.ran(""), ["always", "extra"]);

    project.configure("not-collected = ['main']");
    project.ok("clean");
    project.ok("run");
    project.edit("main.c", "return 1;", "return 2;");
    assert_eq!(project.selected(), ["always", "extra", "logs"]);
    project.configure("\n\nalways_run = []");
    project.call("run").exits(2).says("line 3: unknown key `always_run`; did you mean `always-run`?");
}

#[test]
fn audit_tells_a_flaky_test_from_a_miss() {
    let project = Project::c(
        &format!("{C}int main() {{ return first(open(\"/proc/self/comm\", O_RDONLY)) && nice(0) == 19; }}"),
        "",
        &["moody"],
    );
    project.ok("run");
    project.ok("audit").says("0 missed, 0 flaky");
    project.shell("nice -n 40 testimpact audit").exits(1).says("0 missed, 1 flaky");
}

#[test]
fn a_library_that_appears_earlier_in_the_loaders_search_selects() {
    let source = format!(
        r#"{C}int main(int c, char **argv) {{
            if (IS("lacks")) return system("LD_LIBRARY_PATH=first ../needy") >> 8 != 127;
            if (IS("kills")) {{ int child = vfork(); if (!child) execl("/bin/sleep", "sleep", "9", NULL); kill(child, 9); return !waited(child); }}
            if (IS("opens")) return !!dlopen("libplug.so", RTLD_NOW);
            return system("../needy"); }}"#
    );
    let project = Project::c(&source, "", &["kills", "lacks", "needs", "opens"]);
    let folders = format!("{}/early:first:../late", project.root.display());
    let project = project.with("LD_LIBRARY_PATH", &folders);
    project.sh("mkdir early first ../late; cd ..; echo 'int f() { return 0; }' | cc -xc -shared - -o late/libf.so");
    project.sh("cd ..; echo 'int f(); int main() { return f(); }' | cc -xc - -o needy -Llate -lf");
    project.ok("run");
    for (place, selected) in [
        ("early/libf.so", &["needs"][..]),
        ("first/libf.so", &["lacks", "needs"]),
        ("early/libplug.so", &["opens"]),
        ("early/libother.so", &[]),
        ("early/glibc-hwcaps/x86-64-v2/libf.so", &["kills", "lacks", "needs", "opens"]),
    ] {
        let racing = |tests: Vec<String>| tests.into_iter().filter(|it| it != "kills").collect::<Vec<_>>();
        assert_eq!(project.selected(), NONE);
        project.sh(&format!("install -D ../late/libf.so {place}"));
        assert_eq!(racing(project.selected()), racing(selected.iter().map(ToString::to_string).collect()), "{place}");
        project.sh(&format!("rm {place}"));
    }
}

#[test]
fn our_own_folder_does_not_count_for_a_test_that_searches_upwards() {
    let project = Project::rust(
        "#[test] fn searches() { std::env::temp_dir().ancestors().take(3).for_each(|it| _ = it.read_dir().unwrap().count()) }",
    );
    project.ok("run");
    assert_eq!(project.selected(), NONE);
    project.sh("touch ../tmp/other");
    assert_eq!(project.selected(), ["searches"]);
}
