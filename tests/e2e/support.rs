//! A scratch project, and ways to call the program in it.

use serde_json::Value;
use std::collections::BTreeSet;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_testimpact");
const HUNG: Duration = Duration::from_secs(240);
pub const NONE: [&str; 0] = [];

pub struct Project {
    pub scratch: tempfile::TempDir,
    pub root: PathBuf,
    pub variables: Vec<(String, String)>,
}

#[derive(Debug)]
pub struct Said {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl Said {
    pub fn of(command: &mut Command) -> Said {
        let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (id, (sender, ended)) = (rustix::process::Pid::from_child(&child), std::sync::mpsc::channel());
        std::thread::spawn(move || sender.send(child.wait_with_output().unwrap()));
        let output = ended.recv_timeout(HUNG).unwrap_or_else(|_| {
            _ = rustix::process::kill_process(id, rustix::process::Signal::KILL);
            panic!("{command:?} hangs")
        });
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        Said { code: output.status.code().unwrap_or(-1), out, err }
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Said {
        assert_eq!(self.code, code, "\n{}\n{}", self.out, self.err);
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Said {
        assert!(self.out.contains(text) || self.err.contains(text), "no {text:?} in:\n{}\n{}", self.out, self.err);
        self
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    pub fn events(&self) -> Vec<Value> {
        self.out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

/// The last part of each test's name, sorted.
pub fn names<'a>(tests: impl IntoIterator<Item = &'a Value>) -> Vec<String> {
    let mut names: Vec<_> =
        tests.into_iter().map(|test| test["name"].as_str().unwrap().rsplit("::").next().unwrap().to_owned()).collect();
    names.sort();
    names
}

pub fn listed(answer: &Value) -> Vec<String> {
    names(answer["tests"].as_array().unwrap())
}

impl Project {
    pub fn new(files: &[(&str, &str)]) -> Project {
        let kept = std::env::var_os("E2E_KEEP").is_some();
        let scratch = tempfile::Builder::new().prefix("e2e").disable_cleanup(kept).tempdir().unwrap();
        let root = scratch.path().canonicalize().unwrap().join("project");
        std::fs::create_dir(scratch.path().join("tmp")).unwrap();
        let project = Project { scratch, root, variables: Vec::new() };
        project.write(".gitignore", "/target\n/build\n/out\nCargo.lock\n");
        files.iter().for_each(|(path, text)| project.write(path, text));
        project
    }

    /// A Cargo package named `sample`, without doctests.
    pub fn rust(library: &str) -> Project {
        let manifest = "[package]\nname = 'sample'\nversion = '0.1.0'\nedition = '2021'\n[lib]\ndoctest = false\n";
        Project::new(&[("Cargo.toml", manifest), ("src/lib.rs", library)])
    }

    /// One C program, `out/main`, and a test for each of `cases`, which passes that as its argument.
    pub fn c(source: &str, flags: &str, cases: &[&str]) -> Project {
        let build = format!(
            "mkdir -p out && if ! cmp -s main.c out/built.c; then cc -w -g main.c -o out/main {flags} && cp main.c out/built.c; fi"
        );
        let tests: String = cases
            .iter()
            .map(|case| format!("[[test]]\nname = '{case}'\nprogram = 'out/main'\narguments = ['{case}']\n"))
            .collect();
        Project::new(&[
            ("main.c", source),
            ("testimpact.toml", &format!("[build]\ncommand = '{build}'\nfolder = 'out'\n{tests}")),
        ])
    }

    /// A copy of one of `tests/projects`, whose manifests are named so that Cargo overlooks them.
    pub fn copy(name: &str) -> Project {
        let project = Project::new(&[]);
        project.sh(&format!(
            "cp -R '{}/tests/projects/{name}/.' . && for f in $(find . -name Cargo.toml.in); do mv $f ${{f%.in}}; done",
            env!("CARGO_MANIFEST_DIR")
        ));
        project
    }

    pub fn with(mut self, name: &str, value: &str) -> Project {
        self.variables.push((name.into(), value.into()));
        self
    }

    pub fn write(&self, path: &str, text: &str) {
        std::fs::create_dir_all(self.root.join(path).parent().unwrap()).unwrap();
        std::fs::write(self.root.join(path), text).unwrap();
    }

    pub fn read(&self, path: &str) -> String {
        std::fs::read_to_string(self.root.join(path)).unwrap()
    }

    #[track_caller]
    pub fn edit(&self, path: &str, old: &str, new: &str) {
        let text = self.read(path);
        assert!(text.contains(old), "no {old:?} in {path}");
        self.write(path, &text.replacen(old, new, 1));
    }

    /// Puts settings before those that the project has.
    pub fn configure(&self, settings: &str) {
        let old = std::fs::read_to_string(self.root.join("testimpact.toml")).unwrap_or_default();
        self.write("testimpact.toml", &format!("{settings}\n{old}"));
    }

    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        let inherited = |name: &str| {
            ["CARGO_", "TESTIMPACT_", "AWS_", "GIT_", "NEXTEST"].iter().any(|it| name.starts_with(it))
                && name != "CARGO_HOME"
        };
        std::env::vars().filter(|(name, _)| inherited(name)).for_each(|(name, _)| _ = command.env_remove(name));
        let path = format!("{}:{}", Path::new(PROGRAM).parent().unwrap().display(), std::env::var("PATH").unwrap());
        command
            .env_remove("LD_LIBRARY_PATH")
            .env_remove("RUSTFLAGS")
            .env("PATH", path)
            .env("TMPDIR", self.scratch.path().join("tmp"));
        command.envs(
            ["AUTHOR", "COMMITTER"]
                .iter()
                .flat_map(|who| [(format!("GIT_{who}_NAME"), "t"), (format!("GIT_{who}_EMAIL"), "t@example.org")]),
        );
        command.envs(self.variables.iter().cloned()).current_dir(&self.root).stdin(Stdio::null());
        command
    }

    pub fn shell(&self, script: &str) -> Said {
        Said::of(self.command("sh").args(["-c", script]))
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.shell(script).exits(0).out
    }

    pub fn commit(&self, message: &str) {
        self.sh(&format!(
            "(test -e .git || git init -q -b main) && git add -A && git commit -q --allow-empty -m {}",
            shlex::try_quote(message).unwrap()
        ));
    }

    /// Calls testimpact with `arguments`, split as a shell would.
    pub fn call(&self, arguments: &str) -> Said {
        Said::of(self.command(PROGRAM).args(shlex::split(arguments).unwrap()))
    }

    #[track_caller]
    pub fn ok(&self, arguments: &str) -> Said {
        self.call(arguments).exits(0)
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        self.ok(&format!("--json {arguments}")).json()
    }

    #[track_caller]
    pub fn selected(&self) -> Vec<String> {
        listed(&self.json("select"))
    }

    /// Runs, and returns the tests that ran.
    #[track_caller]
    pub fn ran(&self, options: &str) -> Vec<String> {
        names(
            self.ok(&format!("run --json {options}")).events().iter().filter(|event| event["event"] == "test_finished"),
        )
    }

    /// Starts testimpact, with its output going to a file of the given name beside the project.
    pub fn start(&self, arguments: &str, log: &str) -> Background {
        let log = self.scratch.path().join(log);
        let file = std::fs::File::create(&log).unwrap();
        let mut command = self.command(PROGRAM);
        Background::start(
            command.args(shlex::split(arguments).unwrap()).stdout(file.try_clone().unwrap()).stderr(file),
            log,
        )
    }

    /// The processes that were started in this project, and are still alive.
    pub fn processes(&self) -> Vec<PathBuf> {
        let mark = format!("TMPDIR={}", self.scratch.path().display());
        let is_marked = |process: &PathBuf| {
            String::from_utf8_lossy(&std::fs::read(process.join("environ")).unwrap_or_default()).contains(&mark)
        };
        self.files("/proc").into_iter().filter(is_marked).collect()
    }

    pub fn files(&self, folder: &str) -> BTreeSet<PathBuf> {
        self.root.join(folder).read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect()
    }
}

/// A process of ours, which is ended with its group when the test is.
pub struct Background {
    pub child: Child,
    log: PathBuf,
}

impl Background {
    pub fn start(command: &mut Command, log: PathBuf) -> Background {
        Background { child: command.process_group(0).spawn().unwrap(), log }
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap_or_default()
    }

    pub fn signal(&self, signal: rustix::process::Signal) {
        rustix::process::kill_process(rustix::process::Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn wait(&mut self) -> i32 {
        self.child.wait().unwrap().code().unwrap_or(-1)
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if self.child.try_wait().unwrap().is_none() {
            _ = rustix::process::kill_process_group(
                rustix::process::Pid::from_child(&self.child),
                rustix::process::Signal::KILL,
            );
            self.wait();
        }
    }
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(45), "never happened: {what}");
        std::thread::sleep(Duration::from_millis(15));
    }
}

/// Whether a process has ended, even if nobody has reaped it.
pub fn is_gone(pid: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{}/stat", pid.trim())).map_or(true, |stat| stat.contains(") Z "))
}

pub fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// Whether `probe` succeeds in a shell. If not, the calling test is left out, and says so; under `.ci/run` it fails.
#[track_caller]
pub fn has(what: &str, probe: &str) -> bool {
    let found = Said::of(Command::new("sh").args(["-c", probe])).code == 0;
    assert!(found || std::env::var_os("E2E_NEEDS_ALL_TOOLS").is_none(), "{what} is not installed");
    if !found {
        // Unlike `eprintln!`, this is not captured.
        let notice = format!("left out {}: it needs {what}\n", std::thread::current().name().unwrap());
        std::io::stderr().write_all(notice.as_bytes()).unwrap();
    }
    found
}

/// The start of a C program whose `main` can ask `IS("case")`.
pub const C: &str = "#define _GNU_SOURCE
#include <arpa/inet.h>\n#include <dirent.h>\n#include <dlfcn.h>\n#include <errno.h>\n#include <fcntl.h>
#include <linux/filter.h>\n#include <linux/seccomp.h>\n#include <pthread.h>\n#include <signal.h>\n#include <stdio.h>
#include <stdlib.h>\n#include <string.h>\n#include <sys/prctl.h>\n#include <sys/ptrace.h>\n#include <sys/stat.h>
#include <sys/syscall.h>\n#include <sys/wait.h>\n#include <time.h>\n#include <unistd.h>
#define IS(name) (!strcmp(argv[1], name))
static int first(int descriptor) { char letter = 0; read(descriptor, &letter, 1); return letter; }
static int waited(int child) { int status; waitpid(child, &status, 0); return status; }
";
