//! Ways that a program's behaviour can change while the bodies of the functions that ran do not.

use crate::support::*;

/// Each edit breaks the test beside it.
const RUST_EDITS: [(&str, &str, &str); 18] = [
    ("whole_table", "15, 16]", "15, 17]"),
    ("whole_text", "cut once", "cut oncE"),
    ("whole_struct", "high: 900", "high: 901"),
    ("past_a_borrowed_field", "large: 600", "large: 601"),
    ("field_on_the_stack", "flags.loud =", "flags.fast ="),
    ("kind_of_a_value", "Kind = Sizes", "Kind = Flags"),
    ("shaped_like_a_location", "line: 70", "line: 71"),
    ("table_of_strings", "\"mauve\"", "\"mauvE\""),
    ("one_of_two_variables", "{ LEFT.fetch_add", "{ RIGHT.fetch_add"),
    ("cycle_of_statics", "Link(22", "Link(23"),
    ("thread_local", "new(31)", "new(32)"),
    ("call_between_instances", "{ width::<u16>() }", "{ width::<u64>() }"),
    ("only_in_a_library_function", "[u8; 24]", "[u8; 25]"),
    ("all_tables_of_functions", "width::<u32>]", "width::<u64>]"),
    ("after_a_probe_retires", "{ n ^ 5 }", "{ (n ^ 5) + 1 }"),
    ("expects_a_panic", "= \"too big\"", "= \"too bad\""),
    ("sees_where_it_panicked", "#[inline(never)]\npub fn", "\n#[inline(never)]\npub fn"),
    ("gathered_by_the_linker", "u32 = 42", "u32 = 43"),
];

fn edit_values(project: &Project, old: &str, new: &str) {
    project.edit(if old.contains("pub fn") { "src/elsewhere.rs" } else { "src/lib.rs" }, old, new);
}

fn misses_nothing(flags: &str, profile: &str) {
    let project = Project::copy("values").with("RUSTFLAGS", flags);
    project.write("Cargo.toml", &format!("{}[profile.dev]\n{profile}", project.read("Cargo.toml")));
    project.ok("run");
    for (test, old, new) in RUST_EDITS {
        edit_values(&project, old, new);
        let selected = project.selected();
        assert!(selected.contains(&test.to_owned()), "{test} was missed: {selected:?}");
        project.shell(&format!("cargo test -- --exact {test}")).exits(101).says("1 failed");
        edit_values(&project, new, old);
    }
    assert_eq!(project.selected(), NONE);
}

#[test]
fn in_a_debug_build() {
    misses_nothing("", "");
}

#[test]
fn with_line_tables_only() {
    misses_nothing("", "debug = 'line-tables-only'");
}

#[test]
fn in_an_optimised_build() {
    misses_nothing("", "opt-level = 3");
}

#[test]
fn with_v0_symbols_no_debug_information_and_the_gnu_linker() {
    misses_nothing("-C symbol-mangling-version=v0 -C link-arg=-fuse-ld=bfd", "debug = 0\nopt-level = 1");
}

#[test]
fn shifted_lines_and_neighbouring_edits_select_next_to_nothing() {
    let project = Project::copy("values");
    project.ok("run");
    project.edit("src/lib.rs", "use std::hint", "// One.\n// Two.\nuse std::hint");
    assert_eq!(project.selected(), ["sees_where_it_panicked"]);
    project.ok("run");
    project.edit(
        "src/lib.rs",
        "mod elsewhere;",
        "impl Link { fn first() {} } #[test] fn new() { Link::first() } mod elsewhere;",
    );
    assert_eq!(project.selected(), ["new"]);
    project.ok("run");
    project.edit("src/lib.rs", "Link(22", "Link(23");
    assert_eq!(project.selected(), ["cycle_of_statics"]);
}

#[test]
fn line_tables_alone_say_where_a_method_is() {
    let project = Project::rust("fn two() -> u8 { 2 }\n#[test] fn asks() { two(); }");
    project.write("Cargo.toml", &format!("{}[profile.dev]\ndebug = 'line-tables-only'", project.read("Cargo.toml")));
    project.ok("run");
    project.edit("src/lib.rs", "{ 2 }", "{ 3 }");
    project.ok("why asks").says("sample::two (src/lib.rs:1)");
}

#[test]
fn a_version_bump_selects_only_what_can_see_it() {
    let source = r#"use std::{any::Any, hint::black_box};
        struct Own;
        fn counted(by: u32) -> u32 {
            { static SEEN: std::sync::Mutex<u32> = std::sync::Mutex::new(0); *SEEN.lock().unwrap() += by; }
            { static SEEN: std::sync::Mutex<u32> = std::sync::Mutex::new(0); *SEEN.lock().expect("fine") }
        }
        #[test] fn unwraps() {
            let text = std::ffi::CString::new(black_box("12")).unwrap().into_string().expect("text");
            assert_eq!(text.parse::<u8>().unwrap() + black_box(Some(1)).unwrap(), 13);
        }
        #[test] fn unwraps_errors_that_need_dropping() {
            let folder = std::env::current_dir().unwrap();
            assert!(std::fs::metadata(&folder).unwrap().is_dir() && std::fs::exists(&folder).unwrap());
        }
        #[test] fn spawns() { std::thread::spawn(|| counted(1)).join().unwrap(); }
        #[test] fn downcasts() { assert!(black_box(&Own as &dyn Any).is::<Own>()); }
        #[test] fn searches() { assert!(black_box([1, 2]).iter().any(|&it| it > 1) && "a".chars().all(char::is_lowercase)); }
        #[test] fn prints_a_type_id() { black_box(format!("{:?}", Own.type_id())); }"#;
    for debug in ["2", "'line-tables-only'", "0"] {
        let project = Project::rust(source);
        project.write("Cargo.toml", &format!("{}[profile.dev]\ndebug = {debug}", project.read("Cargo.toml")));
        project.ok("run --lib");
        for version in 1..5 {
            project.edit("Cargo.toml", &format!("0.1.{}", version - 1), &format!("0.1.{version}"));
            let mut selected = listed(&project.json("select --lib"));
            // Only DWARF's variables show where one small error ends on the stack, and the next begins.
            selected.retain(|test| debug == "2" || test != "unwraps");
            assert_eq!(selected, ["prints_a_type_id"], "0.1.{version} with {debug}");
        }
    }
}

#[test]
fn a_type_that_a_test_could_have_dropped_does_not_select_it() {
    let project = Project::rust(
        r#"struct Detail { _text: String }
        enum Answer { Plain, Detailed(Box<Detail>) }
        #[test] fn plain() { std::hint::black_box(Answer::Plain); }
        #[test] fn detailed() { std::hint::black_box(Answer::Detailed(Box::new(Detail { _text: String::new() }))); }"#,
    );
    project.ok("run --lib");
    project.edit("src/lib.rs", "_text: String }", "_text: String, _more: String }");
    project.edit("src/lib.rs", "String::new()", "String::new(), _more: String::new()");
    assert_eq!(listed(&project.json("select --lib")), ["detailed"]);
}

#[test]
fn where_a_panic_happened_counts_only_for_a_test_that_can_learn_it() {
    let project = Project::rust(
        r#"use std::{panic, process::Command};
        fn fail() { std::hint::black_box(None::<u8>).unwrap(); }
        unsafe extern "C" { fn dup2(old: i32, new: i32) -> i32; }
        #[test] #[should_panic] fn expects() { fail() }
        #[test] fn catches() { panic::catch_unwind(fail).unwrap_err(); }
        #[test] fn hooks() { panic::set_hook(Box::new(|_| ())); panic::catch_unwind(fail).unwrap_err(); }
        #[test] fn redirects() { unsafe { dup2(1, 2) }; panic::catch_unwind(fail).unwrap_err(); }
        #[test] fn reads_a_child() { Command::new(std::env::current_exe().unwrap()).args(["expects", "--nocapture"]).output().unwrap(); }"#,
    );
    project.ok("run");
    project.edit("src/lib.rs", "fn fail", "\nfn fail");
    assert_eq!(listed(&project.json("select --lib")), ["hooks", "reads_a_child", "redirects"]);
}

#[test]
fn the_line_of_a_log_event_counts_only_for_a_test_that_reads_it() {
    let project = Project::rust(
        r#"use tracing::{Event, Metadata, span};
        fn work() { tracing::info!("working"); }
        struct Lines(bool);
        impl tracing::Subscriber for Lines {
            fn event(&self, event: &Event) { if self.0 { std::hint::black_box(event.metadata().line()); } }
            fn enabled(&self, _: &Metadata) -> bool { true }
            fn new_span(&self, _: &span::Attributes) -> span::Id { span::Id::from_u64(1) }
            fn record(&self, _: &span::Id, _: &span::Record) {}
            fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
            fn enter(&self, _: &span::Id) {}
            fn exit(&self, _: &span::Id) {}
        }
        #[test] fn silent() { work() }
        #[test] fn without_lines() { tracing::subscriber::with_default(Lines(false), work) }
        #[test] fn with_lines() { tracing::subscriber::with_default(Lines(true), work) }"#,
    )
    // Our own build has fetched it.
    .with("CARGO_NET_OFFLINE", "true");
    let tracing = "[dependencies]\ntracing = { version = '0.1', default-features = false, features = ['std'] }";
    project.write("Cargo.toml", &format!("{}{tracing}", project.read("Cargo.toml")));
    project.ok("run --lib");
    project.edit("src/lib.rs", "fn work", &format!("{}fn work", "\n".repeat(10)));
    assert_eq!(listed(&project.json("select --lib")), ["with_lines"]);
    project.edit("src/lib.rs", "info!", "warn!");
    assert_eq!(listed(&project.json("select --lib")).len(), 3);
}

const TABLES: &str = r#"
int before[2] = {1, 2};
int counted[4] = {10, 20, 30, 40};
int years[3] = {7, 8, 9};
volatile int one = 1, four = 4, year = 1902;
__thread int per_thread[2] = {5, 6};
static int early;
__attribute__((constructor)) static void prepare(void) { early = 77; }
__attribute__((noinline)) int first_of_each(void) { return before[one] + counted[0] + years[0]; }
__attribute__((noinline)) int from_one(int n) { int sum = 0; for (int i = 1; i <= n; i++) sum += (counted - 1)[i]; return sum; }
__attribute__((noinline)) int of_year(long n) { return years[n - 1900]; }
__attribute__((noinline)) const char *whole(void) { return "over the hill"; }
__attribute__((noinline)) const char *ending(void) { return "the hill"; }
__attribute__((noinline, cold)) int rare(int n) { return n + 300; }
__attribute__((noinline)) int mostly(int n) { if (n == 4) return rare(n) + 1000; return n; }
__asm__(".text\n.globl tiny\n.type tiny,@function\ntiny: mov $3,%al\n ret\n.size tiny,.-tiny\n.type next,@function\nnext: ret\n.size next,.-next");
char tiny(void);
int main(int argc, char **argv) {
    if (IS("others")) return first_of_each() != 19 || ending()[one] != 'h';
    if (IS("biased")) return from_one(four) != 100;
    if (IS("far")) return of_year(year) != 9;
    if (IS("merged")) return whole()[four + 8] != 'l';
    if (IS("cold")) return mostly(four) != 1304;
    if (IS("unprobed")) return tiny() != 3;
    if (IS("thread")) return per_thread[one] != 6;
    return early != 77;
}
"#;

#[test]
fn in_c_however_it_is_compiled() {
    let edits = [
        ("biased", "30, 40", "30, 41"),
        ("far", "8, 9}", "8, 10}"),
        ("merged", "over the hill", "over the hilL"),
        ("cold", "+ 1000", "+ 1001"),
        ("unprobed", "$3,", "$4,"),
        ("thread", "{5, 6}", "{5, 7}"),
        ("constructor", "early = 77", "early = 78"),
    ];
    let cases: Vec<_> = edits.iter().map(|edit| edit.0).chain(["others"]).collect();
    for flags in ["-O0", "-O2", "-O2 -fno-pie -no-pie", "-O2 -static", "-O1 -s", "-O2 -Wl,-z,noseparate-code"] {
        let project = Project::c(&format!("{C}{TABLES}"), flags, &cases);
        project.ok("run");
        assert_eq!(project.selected(), NONE, "{flags}");
        for (test, old, new) in edits {
            project.edit("main.c", old, new);
            assert!(project.selected().contains(&test.to_owned()), "{test} was missed with {flags}");
            project.shell(&format!("out/main {test}")).exits(1);
            project.edit("main.c", new, old);
        }
    }
}

#[test]
fn a_separate_debug_file_gives_a_stripped_program_its_methods() {
    let split = "&& objcopy --only-keep-debug out/main out/main.debug && strip out/main && objcopy --add-gnu-debuglink=out/main.debug out/main";
    let project = Project::c(&format!("{C}{TABLES}"), split, &["cold", "others"]);
    project.ok("run");
    project.edit("main.c", "n + 300", "n + 301");
    assert_eq!(project.selected(), ["cold"]);
    project.ok("why cold").says("rare (main.c:");
}

#[test]
fn a_library_counts_by_method_and_by_who_supplies_a_symbol() {
    let main = "int linked(void); int main(int c, char **argv) {
        if (IS(\"linked\")) return linked() != 1;
        return ((int (*)(void))dlsym(dlopen(\"out/libopened.so\", RTLD_NOW), argv[1]))() != 2; }";
    let project = Project::c(&format!("{C}{main}"), "", &["linked", "left", "right"]);
    project.write("linked.c", "int base(void) { return 1; } int linked(void) { return base(); }");
    project.write("opened.c", "int left(void) { return 2; } int right(void) { return 1 + 1; }");
    let build = "mkdir -p out; for l in linked opened; do cc -g -shared -fPIC $l.c -o out/lib$l.so; done; cc -w main.c -o out/main -Lout -llinked -Wl,-rpath,$PWD/out #";
    project.edit("testimpact.toml", "command = '", &format!("command = '{build}"));
    project.ok("run");
    project.edit("opened.c", "1 + 1", "3");
    assert_eq!(project.selected(), ["right"]);
    project.edit("opened.c", "3", "1 + 1");
    project.edit("main.c", "int linked(void);", "int linked(void); int base(void) { return 9; }");
    assert!(project.selected().contains(&"linked".to_owned()));
    project.shell("out/main linked").exits(1);
}

#[test]
fn a_position_for_a_function_that_tracks_its_caller_counts_only_if_it_is_read() {
    let project = Project::rust(
        r#"#[track_caller] fn line(wanted: bool) -> u32 { if wanted { std::panic::Location::caller().line() } else { 0 } }
        struct Lookalike { _file: &'static str, line: u32, _column: u32 }
        fn own_line(it: &Lookalike) -> u32 { it.line }
        #[test] fn reads() { std::hint::black_box(line(true)); }
        #[test] fn ignores() { std::hint::black_box(line(false)); }
        #[test] fn own_data() { std::hint::black_box(own_line(&Lookalike { _file: file!(), line: line!(), _column: 1 })); }
        #[test] fn unwraps() { std::hint::black_box(Some(1)).unwrap(); }"#,
    );
    project.ok("run");
    project.edit("src/lib.rs", "#[track_caller]", "// One.\n#[track_caller]");
    assert_eq!(listed(&project.json("select --lib")), ["own_data", "reads"]);
}

#[test]
fn notes_from_an_earlier_build_change_no_digest() {
    let filler: String = (0..4100).map(|number| format!("int f{number}(void) {{ return {number}; }}\n")).collect();
    let source = format!(
        "{filler}int calls(void) {{ return f1() - 1; }} int counts(void) {{ return f2() - 2; }} int rests(void) {{ return 0; }}
        int main(int n, char **a) {{ return a[1][1] == 'a' ? calls() : a[1][1] == 'o' ? counts() : rests(); }}"
    );
    let project = Project::c(&source, "-fPIE -pie", &["calls", "counts", "rests"]);
    let notes = || project.sh("stat -c %i out/.testimpact-cache/*.notes");
    project.ok("run");
    project.edit("main.c", "int rests", "\nint rests");
    assert_eq!(project.selected(), NONE);
    let first = notes();
    // The first moves all code, and the second changes only an address.
    project.edit("main.c", "return 0; }\nint f1(", "return f2() + f3(); }\nint f1(");
    assert_eq!(project.selected(), NONE);
    project.edit("main.c", "return f1() - 1", "return f3() - 1");
    assert_eq!(project.selected(), ["calls"]);
    assert_eq!(notes(), first);

    project.sh("truncate -s 1000 out/.testimpact-cache/*.notes");
    project.edit("main.c", "return f3() - 1", "return f1() - 1");
    project.edit("main.c", "f2() - 2", "f2() - 3");
    assert_eq!(project.selected(), ["counts"]);
    project.sh("test $(stat -c %s out/.testimpact-cache/*.notes) -gt 1000");
}
