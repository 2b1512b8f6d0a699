//! Records in other checkouts, remotes and shards.

use crate::support::*;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::process::Stdio;

#[test]
fn records_hold_in_another_clone_unless_its_path_is_odd() {
    let project = Project::copy("calculator");
    project.commit("Start");
    project.ok("run");
    project.ok("build add 1");
    project.ok("reset adds");
    project.ok("push --remote ../remote");
    project.ok("push --remote ../remote").says("0 new files");
    let inside = |folder: &str, script: &str| {
        project.shell(&format!("(test -d '../{folder}' || git clone -q --depth 1 file://$PWD '../{folder}') && cd '../{folder}' && {script}")).exits(0)
    };
    assert_eq!(
        listed(&inside("a-longer-name", "GITHUB_RUN_ID=2 testimpact select --json --remote ../remote").json()),
        ["adds"]
    );
    inside("a-longer-name", "testimpact pull --remote ../remote && testimpact build list").says("1 ");
    let after_bug = inside("a-longer-name", "sed -i 's/a - b/a + b/' src/lib.rs && testimpact select --json");
    assert_eq!(listed(&after_bug.json()), ["adds", "program_subtracts", "subtracts"]);
    inside("with space", "testimpact import ../project/.testimpact && testimpact why program_subtracts")
        .says("the project's own path");
}

fn numbered(tests: usize) -> Project {
    let names: Vec<_> = (0..tests).map(|test| test.to_string()).collect();
    Project::c(
        &format!("{C}int main(int c, char **v) {{ return usleep(atoi(v[1]) % 4 ? 0 : 150000); }}"),
        "",
        &names.iter().map(String::as_str).collect::<Vec<_>>(),
    )
}

#[test]
fn shards_cover_the_choice_once_whatever_each_has_recorded() {
    let project = numbered(14);
    let mut all: Vec<_> = (1..=3).flat_map(|shard| project.ran(&format!("--shard {shard}/3"))).collect();
    all.sort();
    all.dedup();
    assert_eq!((all.len(), project.selected().len()), (14, 0));
    project.ok("select --all --write-timings out/timings.json");
    for shard in 1..=4 {
        let own = listed(&project.json(&format!("select --all --shard {shard}/4 --timings out/timings.json")));
        assert_eq!(own.iter().filter(|name| name.parse::<u32>().unwrap() % 4 == 0).count(), 1, "{own:?}");
    }
    project.call("run --shard 5/4").exits(2);
}

#[test]
fn a_damaged_object_only_makes_more_tests_run() {
    let project = numbered(2);
    project.ok("run 0");
    project.ok("run 1");
    project.ok("push --remote ../remote");
    project.sh("rm -r .testimpact; truncate -s 99 $(ls ../remote/v1/files/*.impact | head -1)");
    project.call("pull --remote ../remote").exits(4).says("damaged");
    assert_eq!(listed(&project.ok("select --json --remote ../remote").says("damaged").json()), ["0"]);
    project.call("pull --remote ../nowhere").exits(4);
    project.call("push").exits(2).says("no remote");
}

fn with_s3(project: Project, port: u16, secret: &str) -> Project {
    let project = project
        .with("AWS_ENDPOINT_URL", &format!("http://127.0.0.1:{port}"))
        .with("TESTIMPACT_REMOTE", "s3://records/team");
    project.with("AWS_ACCESS_KEY_ID", "tester-key").with("AWS_SECRET_ACCESS_KEY", secret)
}

#[test]
fn a_bad_remote_costs_a_bounded_wait() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let cutting = TcpListener::bind("127.0.0.1:0").unwrap();
    let ports = [free_port(), silent.local_addr().unwrap().port(), cutting.local_addr().unwrap().port()];
    std::thread::spawn(move || {
        for mut stream in cutting.incoming().take(50).flatten() {
            _ = stream.read(&mut [0; 4096]);
            _ = stream.write(b"HTTP/1.1 200 OK\r\nContent-Length: 999\r\n\r\n<List");
        }
    });
    for port in ports {
        let project = with_s3(numbered(2), port, "very-secret").with("TESTIMPACT_REMOTE_TIMEOUT", "1");
        project.ok("run").says("going on with the records that are here").says("2 passed");
        project.call("pull").exits(4).says("the remote failed");
    }
    let project = numbered(1).with("AWS_ENDPOINT_URL", &format!("http://127.0.0.1:{}", ports[0]));
    let said = project.call("pull --remote s3://user:very-secret@bucket").exits(2);
    assert!(!said.err.contains("very-secret"));
}

#[test]
fn through_a_real_s3_server() {
    if !has("SeaweedFS, an S3 server", "command -v weed") {
        return;
    }
    let host = Project::new(&[(
        "s3.json",
        r#"{"identities": [{"name": "tester", "actions": ["Admin", "Read", "Write", "List"],
        "credentials": [{"accessKey": "tester-key", "secretKey": "very-secret"}]}]}"#,
    )]);
    let held: Vec<_> = (0..8).map(|_| TcpListener::bind("127.0.0.1:0").unwrap()).collect();
    let ports: Vec<_> = held.into_iter().map(|listener| listener.local_addr().unwrap().port()).collect();
    let parts = ["s3", "master", "volume", "filer"].iter().zip(ports.chunks(2));
    let mut server = host.command("weed");
    server.args("server -dir=. -s3.port.iceberg=0 -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3 -s3.config=s3.json -master.volumeSizeLimitMB=64 -master.telemetry=false".split(' '));
    server.args(
        parts.flat_map(|(part, ports)| {
            [format!("-{part}.port={}", ports[0]), format!("-{part}.port.grpc={}", ports[1])]
        }),
    );
    let _server = Background::start(server.stdout(Stdio::null()).stderr(Stdio::null()), host.root.join("log"));
    let curl = format!(
        "curl -sf --noproxy '*' --aws-sigv4 aws:amz:us-east-1:s3 -u tester-key:very-secret -H x-amz-content-sha256:UNSIGNED-PAYLOAD -X PUT http://127.0.0.1:{}/records",
        ports[0]
    );
    eventually("the server takes an object", || host.shell(&format!("{curl}; {curl}/ready -d x")).code == 0);

    let clones: Vec<_> = (0..9).map(|_| with_s3(numbered(8), ports[0], "very-secret")).collect();
    (0..8).for_each(|test| _ = clones[test].ok(&format!("run --remote '' --shard {}/8", test + 1)));
    let pushes: Vec<_> = clones[..8].iter().map(|clone| clone.start("push", "log")).collect();
    pushes.into_iter().for_each(|mut push| assert_eq!(push.wait(), 0, "{}", push.log()));
    assert_eq!(clones[8].selected(), NONE);

    // A listing of more than one page, in which the real heads come last.
    let day = 999_999 - std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() / 86_400;
    host.sh(&format!("{curl}'/team/v1/heads/{day}/0000[1000-2099].other' -d x"));
    clones[8].sh("rm -r .testimpact");
    clones[8].ok("pull").says("8 new files");

    let refused = with_s3(numbered(1), ports[0], "wrong-secret");
    let said = refused.call("push").exits(4).says("403");
    assert!(!said.err.contains("wrong-secret") && !said.err.contains("tester-key"));
    refused.ok("run").says("going on");
}
