//! Tests that do unusual things keep their verdicts, and get a record only if we saw all of it.

use crate::support::*;
use rustix::process::Signal;

const HOSTILE: &str = r#"
static char *self;
int leaf(void) { return 0; }
static void *nothing(void *it) { close(open(".gitignore", O_RDONLY)); return it; }
static void *execs(void *it) { execl(self, self, "leaf", NULL); return it; }
static void trapped(int signal) { _exit(leaf()); }
static int filter(int flags) {
    struct sock_filter allow = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
    struct sock_fprog program = {1, &allow};
    return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &program) < 0;
}
int main(int argc, char **argv) {
    pthread_t threads[300];
    int child, failures = 0;
    self = argv[0];
    if (IS("leaf")) return leaf();
    if (IS("threads")) { for (int i = 0; i < 300; i++) pthread_create(threads + i, 0, nothing, 0); for (int i = 0; i < 300; i++) pthread_join(threads[i], 0); return leaf(); }
    if (IS("children")) { for (int i = 0; i < 200; i++) if (!fork()) execs(0); for (int i = 0; i < 200; i++) failures |= waited(-1); return !!failures; }
    if (IS("thread_execs")) { pthread_create(threads, 0, execs, 0); pause(); }
    if (IS("vforks")) { if (!(child = vfork())) execs(0); return !!waited(child); }
    if (IS("closes_all")) { for (int i = 0; i < 1024; i++) close(i); execs(0); }
    if (IS("own_filter")) { if (filter(0)) return 1; execs(0); }
    if (IS("own_trap")) { signal(SIGTRAP, trapped); __asm__("int3"); return 1; }
    if (IS("floods")) { static char block[1 << 16]; for (int i = 0; i < 4000; i++) write(1, block, sizeof block); return leaf(); }
    if (IS("odd_name")) return access("caf\xe9", F_OK) == 0 || leaf();
    if (IS("killed_child")) { if (!(child = fork())) { if (!leaf()) raise(SIGKILL); _exit(0); } return waited(child) != SIGKILL; }

    if (IS("own_listener")) return filter(SECCOMP_FILTER_FLAG_NEW_LISTENER);
    if (IS("own_tracer")) { if (!(child = fork())) _exit(!!ptrace(PTRACE_TRACEME, 0, 0, 0)); return !!waited(child); }
    if (IS("io_uring")) return syscall(SYS_io_uring_setup, 0, 0) >= 0;
    if (IS("old_interface")) { if (!(child = fork())) { __asm__ volatile("int $0x80" : : "a"(20)); _exit(0); } waited(child); return 0; }
    if (IS("setuid")) return !!system("./setuid");

    if (IS("daemon")) { if (!fork()) { setsid(); while (access("go", F_OK)) usleep(5000); dprintf(1, "late"); dprintf(creat("done", 0644), "%d", getpid()); } return 0; }
    if (IS("hangs")) { signal(SIGTERM, SIG_IGN); if (!fork()) { setsid(); dprintf(creat("child", 0644), "%d\n", getpid()); } for (;;) pause(); }
    return 0;
}
"#;

fn hostile(cases: &[&str]) -> Project {
    Project::c(&format!("{C}{HOSTILE}"), "-pthread", cases)
}

#[test]
fn unusual_processes_are_recorded_by_method() {
    let cases = [
        "children",
        "closes_all",
        "floods",
        "killed_child",
        "odd_name",
        "own_filter",
        "own_trap",
        "thread_execs",
        "threads",
        "vforks",
    ];
    let project = hostile(&[&cases[..], &["idle"]].concat());
    assert_eq!(project.ok("run").err, "");
    assert_eq!(project.files("../tmp").len(), 0);
    project.edit("main.c", "int leaf(void)", "int added(void) { return 1; } int leaf(void)");
    assert_eq!(project.selected(), NONE);
    project.sh("touch \"$(printf 'caf\\351')\"");
    assert_eq!(project.selected(), ["odd_name"]);
    project.edit("main.c", "int leaf(void) { return 0; }", "int leaf(void) { return 1; }");
    assert_eq!(project.selected(), cases);
    project.call("run").exits(1).says("0 passed, 10 failed, 1 skipped").says("bytes left out");
}

#[test]
fn what_cannot_be_observed_passes_and_runs_every_time() {
    let reasons =
        [("io_uring", "io_uring"), ("own_listener", "listener"), ("own_tracer", "tracer"), ("setuid", "setuid")];
    let project = hostile(&reasons.map(|it| it.0));
    project.sh("cp /bin/true setuid; chmod u+s setuid");
    project.ok("run");
    assert_eq!(project.selected(), reasons.map(|it| it.0));
    reasons.iter().for_each(|(test, reason)| _ = project.ok(&format!("why {test}")).says(reason));
}

#[test]
fn a_32_bit_call_cannot_be_observed() {
    let project = hostile(&["old_interface"]);
    project.write("probe.c", "int main() { __asm__ volatile(\"int $0x80\" : : \"a\"(20)); return 0; }");
    project.ok("run");
    // Where the kernel has no 32-bit interface, the call never happens.
    let exists = project.shell("cc probe.c -o probe && ./probe").code == 0;
    assert_eq!(project.ok("why old_interface").out.contains("32-bit"), exists);
}

#[test]
fn where_the_kernel_refuses_the_tests_run_unrecorded() {
    let project = hostile(&["leaf"]);
    project.ok("select");
    // A second listener is refused.
    project.ok("collect --test outer -- testimpact run").says("another seccomp listener").says("1 passed");
    project.call("collect --test outer -- testimpact doctor").exits(4).says("problem observation");
    assert!(project.selected().contains(&"leaf".to_owned()));
    project.ok("doctor").says("probes mapped");
}

#[test]
fn a_daemon_outlives_the_run_unharmed() {
    let project = hostile(&["daemon", "leaf"]);
    project.ok("run -j1");
    project.write("go", "");
    eventually("the daemon goes on working", || project.root.join("done").metadata().is_ok_and(|it| it.len() > 0));
    eventually("our folder goes with it", || project.files("../tmp").is_empty());
}

#[test]
fn a_time_limit_ends_every_process() {
    let project = hostile(&["hangs", "leaf"]);
    project.call("run --timeout 1 --slow-after 0.2").exits(1).says("SLOW").says("TIMEOUT").says("1 passed, 1 failed");
    assert!(is_gone(&project.read("child")));
}

#[test]
fn ctrl_c_keeps_what_finished_and_a_kill_ends_the_tests() {
    for (signal, code, left) in [(Signal::INT, 4, &["hangs"][..]), (Signal::KILL, -1, &["hangs", "leaf"])] {
        let project = hostile(&["leaf", "hangs"]);
        let mut run = project.start("run -j1", "log");
        eventually("the test hangs", || project.root.join("child").exists() && project.read("child").ends_with('\n'));
        run.signal(signal);
        assert_eq!(run.wait(), code);
        eventually("its child ends", || is_gone(&project.read("child")));
        eventually("our folder goes", || project.files("../tmp").is_empty());
        assert_eq!(project.selected(), left);
    }
}

#[test]
fn killing_collect_or_watch_ends_all_that_they_started() {
    for command in ["collect -- sh -c 'setsid -w out/main hangs; true'", "watch"] {
        let project = hostile(&["hangs"]);
        project.ok("select");
        let mut ours = project.start(command, "log");
        eventually("the test hangs", || project.root.join("child").exists() && project.read("child").ends_with('\n'));
        ours.signal(Signal::KILL);
        ours.wait();
        eventually("nothing is left", || project.processes().is_empty());
    }
}

#[test]
fn a_kernel_without_the_newer_seccomp_flags_records_all_the_same() {
    // Refuses WAIT_KILLABLE_RECV (5.19) and the listener's SET_FLAGS (6.6), as kernels before them do.
    let older = r#"#define LOAD(offset) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offset)
        #define SKIP(test, value, yes, no) BPF_JUMP(BPF_JMP | test | BPF_K, value, yes, no)
        int main(int c, char **argv) {
            struct sock_filter steps[] = {
                LOAD(0), SKIP(BPF_JEQ, SYS_seccomp, 0, 2), LOAD(24), SKIP(BPF_JSET, 32, 3, 4),
                SKIP(BPF_JEQ, SYS_ioctl, 0, 3), LOAD(24), SKIP(BPF_JEQ, 0x40082104, 0, 1),
                BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EINVAL), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
            struct sock_fprog program = {9, steps};
            return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, 2, &program) || execvp(argv[1], argv + 1);
        }"#;
    let project = hostile(&["children", "idle", "threads"]);
    project.write("../older.c", &format!("{C}{older}"));
    project.sh("cc -w ../older.c -o ../older && ../older testimpact run");
    assert_eq!(project.selected(), NONE);
    project.edit("main.c", "int leaf(void) { return 0; }", "int leaf(void) { return 1; }");
    assert_eq!(project.selected(), ["children", "threads"]);
}
