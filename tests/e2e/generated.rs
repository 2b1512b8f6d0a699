//! A seeded property: in generated programs, an edit that changes what a test prints always selects it.

use crate::support::*;
use fastrand::Rng;

const FUNCTIONS: usize = 9;
const TESTS: usize = 5;

/// A program as its shape and its numbers. An edit changes one number.
struct Program {
    shapes: Vec<u8>,
    numbers: Vec<[u32; 6]>,
}

impl Program {
    fn new(random: &mut Rng) -> Program {
        let shapes = (0..FUNCTIONS).map(|_| random.u8(0..7)).collect();
        Program { shapes, numbers: (0..FUNCTIONS).map(|_| std::array::from_fn(|_| random.u32(1..200))).collect() }
    }

    /// Function `index` calls only later ones, and the last is followed by two that call nothing.
    fn source(&self, is_rust: bool) -> String {
        let functions = self.shapes.iter().zip(&self.numbers).enumerate().map(|(index, (shape, &[a, b, c, d, e, f]))| {
            let [next, other] = [e, f].map(|number| format!("f{}", index + 1 + number as usize % (FUNCTIONS + 1 - index)));
            let text: String = [a, b, c, d].map(|number| char::from(b'a' + (number % 26) as u8)).iter().collect();
            let body = match (shape, is_rust) {
                (0, _) => format!("return {next}(x + {a}) * {b} + {other}(x);"),
                (1, true) => format!("const T: &[u32] = &[{a}, {b}, {c}, {d}]; const U: &[u32] = T.split_at(2).1; T[x as usize % 4] + U[x as usize % 2] + {next}(x)"),
                (1, false) => format!("static const u32 t[] = {{{a}, {b}, {c}, {d}}}; return (t - 1)[x % 4 + 1] + {next}(x);"),
                (2, true) => format!("u32::from(\"{text}\".as_bytes()[x as usize % 4]) + {next}(x)"),
                (2, false) => format!("return \"{text}\"[x % 4] + {next}(x);"),
                (3, true) => format!("match x % 5 {{ 0 => {a}, 1 => {next}({b}), 2 => {c}, 3 => {other}({d}), _ => x }}"),
                (3, false) => format!("switch (x % 5) {{ case 0: return {a}; case 1: return {next}({b}); case 2: return {c}; case 3: return {other}({d}); case 4: return x; }}"),
                (4, true) => format!("static P: [fn(u32) -> u32; 2] = [{next}, {other}]; P[x as usize % 2](x + {a})"),
                (4, false) => format!("static u32 (*const p[])(u32) = {{{next}, {other}}}; return p[x % 2](x + {a});"),
                (5, true) => format!("(f64::from(x % 99) * {a}.{b}) as u32 + [{c}, {d}].iter().map(|n| {next}(n + x)).sum::<u32>()"),
                (5, false) => format!("return (u32)(x % 99 * {a}.{b}) + {next}(x + {c});"),
                (_, true) => format!("thread_local!(static L: [u32; 2] = const {{ [{a}, {b}] }}); L.with(|l| std::hint::black_box(l)[x as usize % 2]) + {next}(x)"),
                (_, false) => format!("static __thread u32 l[] = {{{a}, {b}}}; return l[x % 2]++ + {next}(x);"),
            };
            match (is_rust, index % 2 == 0) {
                (true, apart) => format!("{} fn f{index}(x: u32) -> u32 {{ {body} }}\n", if apart { "#[inline(never)]" } else { "" }),
                (false, apart) => format!("{} static u32 f{index}(u32 x) {{ {body} }}\n", if apart { "__attribute__((noinline))" } else { "" }),
            }
        });
        let (functions, [y, z]): (String, _) = (functions.rev().collect(), [FUNCTIONS, FUNCTIONS + 1]);
        if is_rust {
            return format!(
                "{functions}fn f{y}(x: u32) -> u32 {{ x }} fn f{z}(x: u32) -> u32 {{ x ^ 1 }} fn main() {{
                let n: u32 = std::env::args().nth(1).unwrap().parse().unwrap();
                let all: [fn(u32) -> u32; {TESTS}] = [f0, f1, f2, f3, f4];
                for x in n..n + 3 {{ println!(\"{{}}\", all[n as usize](x)) }} }}"
            );
        }
        format!(
            "#include <stdio.h>\ntypedef unsigned u32; static u32 f{y}(u32 x) {{ return x; }} static u32 f{z}(u32 x) {{ return x ^ 1; }}\n{functions}
            int main(int c, char **v) {{ u32 n = v[1][0] - '0'; u32 (*all[])(u32) = {{f0, f1, f2, f3, f4}};
            for (u32 x = n; x < n + 3; x++) printf(\"%u\\n\", all[n](x)); }}"
        )
    }
}

/// Returns how many tests changed, and how many were selected.
fn check(seed: u64, compiler: &str, edits: usize) -> (usize, usize) {
    let (mut random, is_rust) = (Rng::with_seed(seed), compiler.starts_with("rustc"));
    let mut program = Program::new(&mut random);
    let project = Project::c(&program.source(is_rust), "", &["0", "1", "2", "3", "4"]);
    project.edit("testimpact.toml", "cc -w -g", compiler);
    project.ok("run");
    let printed = || (0..TESTS).map(|test| project.sh(&format!("out/main {test}"))).collect::<Vec<_>>();
    let (before, mut changed, mut selections) = (printed(), 0, 0);
    for _ in 0..edits {
        let (function, number) = (random.usize(0..FUNCTIONS), random.usize(0..6));
        program.numbers[function][number] += 1;
        project.write("main.c", &program.source(is_rust));
        let selected = project.selected();
        for (test, _) in printed().iter().zip(&before).enumerate().filter(|(_, (now, then))| now != then) {
            assert!(
                selected.contains(&test.to_string()),
                "seed {seed}, {compiler}: test {test} was missed in\n{}",
                program.source(is_rust)
            );
            changed += 1;
        }
        selections += selected.len();
        program.numbers[function][number] -= 1;
    }
    (changed, selections)
}

#[test]
fn changed_behaviour_changes_a_method_that_ran() {
    let rust = "rustc --edition 2021 -A warnings -C overflow-checks=off";
    let compilers =
        ["cc -w -O0", "cc -w -O1", "cc -w -O2", "cc -w -O3 -fno-pie -no-pie", "cc -w -Os"].map(String::from);
    let compilers = compilers
        .into_iter()
        .chain(["-g", "", "-C opt-level=1", "-C opt-level=3"].map(|flags| format!("{rust} {flags}")));
    let rounds: u64 = std::env::var("E2E_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap());
    let (mut changed, mut selected, mut all) = (0, 0, 0);
    for (index, compiler) in compilers.enumerate() {
        for round in 0..rounds {
            let counts = check(round * 100 + index as u64, &compiler, 10);
            (changed, selected, all) = (changed + counts.0, selected + counts.1, all + 10 * TESTS);
        }
    }
    assert!(changed >= 30, "only {changed} edits changed anything");
    assert!(selected < all / 2, "selecting {selected} of {all} proves nothing");
}
