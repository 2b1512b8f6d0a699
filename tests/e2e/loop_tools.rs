//! `watch` and `serve`.

use crate::support::*;
use rustix::process::Signal;
use serde_json::Value;
use std::os::unix::fs::PermissionsExt;

#[test]
fn watch_follows_sources_and_inputs_but_not_the_tests_writes() {
    let source = "int pause_for(void) { return 0; } int main(int c, char **argv) { dprintf(creat(\"written\", 0644), \"%d\", getpid());
        if (IS(\"data\")) return first(open(\"../outside\", O_RDONLY)) != 'a'; if (pause_for()) creat(\"out/slow\", 0644); return sleep(pause_for()); }";
    let project = Project::c(&format!("{C}{source}"), "", &["data", "code"]);
    project.sh("echo a > ../outside");
    let mut watch = project.start("watch --json", "log");
    let events = |kind: &str| -> Vec<Value> {
        let all = watch.log().lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()).collect::<Vec<_>>();
        all.into_iter().filter(|event| event["event"] == kind).collect()
    };
    let round = |number: usize| {
        eventually(&format!("round {number} ends"), || events("run_finished").len() >= number);
        let last = events("run_finished").pop().unwrap();
        [&last["passed"], &last["failed"]].map(|count| count.as_u64().unwrap())
    };
    assert_eq!(round(1), [2, 0]);
    std::thread::sleep(std::time::Duration::from_millis(500));
    project.sh("echo b > ../new && mv ../new ../outside");
    assert_eq!(round(2), [0, 1]);
    project.sh("sed -i 's/return 0;/nonsense/' main.c");
    eventually("the build fails", || !events("diagnostic").iter().all(|it| it["level"] != "error"));
    project.sh("echo a > ../outside; sed -i 's/nonsense/return 600;/' main.c");
    eventually("the slow test starts", || project.root.join("out/slow").exists());
    project.edit("main.c", "return 600;", "return getpid() < 0;");
    eventually("the stale round gives way", || events("run_finished").iter().any(|it| it["unfinished"] != 0));
    eventually("all passes", || project.call("status").out.contains("0 active, 2 passed") && round(4)[0] > 0);
    std::thread::sleep(std::time::Duration::from_millis(300));
    let settled = watch.log();
    std::thread::sleep(std::time::Duration::from_millis(700));
    assert_eq!(watch.log(), settled);
    watch.signal(Signal::INT);
    assert_eq!(watch.wait(), 0);
    project.ok("watch --once").says("Nothing to run");
}

#[test]
fn serve_answers_without_cargo_until_anything_changes() {
    let project = Project::copy("calculator");
    project.write("../cargo", "#!/bin/sh\necho >> $0.calls\nunset CARGO\nexec cargo \"$@\"");
    project.sh("chmod +x ../cargo");
    let wrapper = project.root.join("../cargo").display().to_string();
    let project = project.with("CARGO", &wrapper);
    project.ok("run");
    let socket = project.root.join(".testimpact/serve/socket");
    let mut server = project.start("serve", "log");
    eventually("it listens", || server.log().contains("serving"));
    assert_eq!(socket.metadata().unwrap().permissions().mode() & 0o077, 0);
    let warm_up = || {
        eventually("it answers by itself", || {
            let calls = project.read("../cargo.calls");
            project.ok("run").says("Nothing to run: 0 of 6 tests impacted");
            project.read("../cargo.calls") == calls
        });
    };
    for (change, undo, expected) in [
        ("sed -i 's/a \\* b/b * a/' src/lib.rs", ":", "1 passed"),
        ("echo 5 > tests/difference.txt", "echo 4 > tests/difference.txt", "1 failed"),
        ("echo '#[test] fn new() {}' > tests/new.rs", "rm tests/new.rs", "1 passed"),
        ("testimpact reset adds", ":", "1 passed"),
        ("export RUST_MIN_STACK=9999999", ":", "6 passed"),
    ] {
        warm_up();
        project.shell(&format!("{change}; testimpact run")).says(expected);
        project.sh(undo);
    }
    server.signal(Signal::KILL);
    server.wait();
    project.ok("run").says("Nothing to run");
    project.ok("serve --idle 0.1");
    assert!(!socket.exists());
}
