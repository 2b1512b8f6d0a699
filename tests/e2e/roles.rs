//! Servers under test, and manual tests.

use crate::support::*;
use rustix::process::Signal;

fn serve(project: &Project, options: &str, program: &str, port: u16) -> Background {
    let role = project.start(&format!("role api {options} -- {program} {port}"), "role.log");
    eventually("the server listens", || role.log().contains("listening"));
    role
}

fn stop(mut role: Background) {
    role.signal(Signal::TERM);
    role.wait();
}

fn perform(project: &Project, port: u16, tests: &[&str]) {
    for test in tests {
        project.ok(&format!("manual start {test}"));
        project.sh(&format!("curl -sf --noproxy '*' http://127.0.0.1:{port}/{test}"));
        project.ok("manual pass");
    }
}

#[test]
fn manual_tests_follow_handlers_and_shared_state() {
    let (project, port) = (Project::copy("server"), free_port());
    project.ok("build add 1");
    let role = serve(&project, "", "target/debug/server", port);
    perform(&project, port, &["greet", "cheapest", "dearest"]);
    stop(role);
    assert_eq!(project.json("status")["tests"][0]["build"], "1");
    assert_eq!(listed(&project.json("compare 1")), NONE);

    for (old, new, expected) in [
        ("\"hello\"", "\"howdy\"", &["greet"][..]),
        ("vec![3, 4]", "vec![3, 5]", &["cheapest", "dearest"]),
        ("\"listening\"", "\"listening now\"", &["cheapest", "dearest", "greet"]),
    ] {
        project.edit("src/main.rs", old, new);
        assert_eq!(listed(&project.json("compare 1")), expected);
        assert_eq!(project.selected(), expected);
        project.edit("src/main.rs", new, old);
    }
    project.ok("reset greet");
    project.ok("run").says("manual greet: it was reset to active");
}

#[test]
fn state_on_the_heap_is_credited_too() {
    let (project, port) = (Project::copy("server"), free_port());
    project.edit(
        "src/main.rs",
        "fn handle(mut stream: TcpStream)",
        "fn handle(mut stream: TcpStream, last: &mut String)",
    );
    project.edit(
        "src/main.rs",
        "\"/greet\" => greet(),",
        "\"/greet\" => std::mem::replace(last, greet()),\n\"/recall\" => last.clone(),",
    );
    project.edit("src/main.rs", "    for stream", "    let mut last = String::new();\n    for stream");
    project.edit("src/main.rs", "handle(stream.unwrap())", "handle(stream.unwrap(), &mut last)");
    project.sh("cargo build");
    let _role = serve(&project, "", "target/debug/server", port);
    perform(&project, port, &["greet", "recall"]);
    project.edit("src/main.rs", "\"hello\"", "\"howdy\"");
    assert_eq!(project.selected(), ["greet", "recall"]);
}

#[test]
fn a_doubtful_manual_test_gets_no_record() {
    let (project, port) = (Project::copy("server"), free_port());
    project.sh("cargo build");
    project.call("manual pass").exits(2).says("no manual test is open");
    project.ok("manual start idle");
    project.ok("status").says("`idle` is still open");
    project.call("manual pass").exits(4).says("nothing was observed");
    for (test, kills_role) in [("crash", false), ("killed", true)] {
        let mut role = serve(&project, "", "target/debug/server", port);
        project.ok(&format!("manual start {test}"));
        if kills_role {
            role.signal(Signal::KILL)
        } else {
            _ = project.shell(&format!("curl --noproxy '*' http://127.0.0.1:{port}/crash"))
        }
        role.wait();
        project.call("manual pass").exits(4).says("the role api died");
    }
    assert_eq!(project.selected(), ["crash", "idle", "killed"]);
}

#[test]
fn a_test_that_talks_to_a_role_is_fully_observed() {
    let (project, port) = (Project::copy("server"), free_port());
    let client = format!("#[test] fn asks() {{ use std::io::*; let mut it = std::net::TcpStream::connect(\"127.0.0.1:{port}\").unwrap();
        it.write_all(b\"GET /greet HTTP/1.1\\r\\n\\r\\n\").unwrap(); assert!(read_to_string(it).unwrap().ends_with(\"hello\")) }}");
    project.write("tests/client.rs", &client);
    project.sh("cargo test --no-run");
    let _role = serve(&project, "", "target/debug/server", port);
    project.ok("run");
    project.edit("src/main.rs", "vec![3, 4]", "vec![3, 5]");
    assert_eq!(project.selected(), NONE);
    project.edit("src/main.rs", "\"hello\"", "\"howdy\"");
    assert_eq!(project.selected(), ["asks"]);
}

#[test]
fn delivered_programs_are_compared_after_they_are_gone() {
    let project = Project::new(&[]);
    for (build, word, data) in [("41", "a", "x"), ("42", "b", "x"), ("43", "b", "y")] {
        project.write("app.c", &format!("{C}int say(void) {{ return !puts(\"{word}\"); }} int main(int c, char **v) {{ return c > 1 ? !first(open(v[1], O_RDONLY)) : say(); }}"));
        project.sh(&format!("mkdir {build} && cc -w -g app.c -o {build}/app && echo {data} > {build}/data.txt"));
        project.ok(&format!("build add {build} {build}"));
    }
    for (test, command) in [("says", "41/app"), ("reads", "41/app 41/data.txt")] {
        project.ok(&format!("manual start {test}"));
        project.ok(&format!("collect -- {command}"));
        project.ok("manual pass");
    }
    project.sh("rm -r 41 42 43");
    assert_eq!(listed(&project.json("compare 41 --in-use 42")), ["says"]);
    assert_eq!(listed(&project.json("compare 41 --in-use 43")), ["reads", "says"]);
}

#[test]
fn a_role_on_another_machine_is_joined_by_import() {
    let (project, elsewhere, port) =
        (Project::copy("server").with("TESTIMPACT_RUN", "night"), Project::copy("server"), free_port());
    elsewhere.sh("cargo build");
    let role = serve(&elsewhere, "--run night", "target/debug/server", port);
    perform(&project, port, &["greet"]);
    stop(role);
    project.ok("why greet").says("has not been imported");
    let import = format!("import {}", elsewhere.root.join(".testimpact/parts").display());
    project.ok(&import).says("1 new file");
    project.ok(&import).says("0 new files");
    assert_eq!(project.selected(), NONE);
    project.edit("src/main.rs", "\"hello\"", "\"howdy\"");
    assert_eq!(project.selected(), ["greet"]);
}
