//! Each test depends on something that is not the body of a function which it runs.
#![cfg(test)]

use std::hint::black_box;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

const STEPS: &[u32] = &[11, 12, 13, 14, 15, 16];
const LATER: &[u32] = STEPS.split_at(2).1;
const SECOND: &u32 = &STEPS[1];
const MOTTO: &str = "measure twice, cut once";
const ENDING: &str = MOTTO.split_at(15).1;

#[test] fn whole_table() { assert_eq!(black_box(STEPS).iter().sum::<u32>(), 81) }
#[test] fn tail_of_table() { assert_eq!(black_box(LATER)[0] + *black_box(SECOND), 25) }
#[test] fn whole_text() { assert!(black_box(MOTTO).ends_with('e')) }
#[test] fn tail_of_text() { assert_eq!(black_box(ENDING).len(), 8) }

struct Limits { low: u64, rate: f64, high: u64 }
const LIMITS: &Limits = &Limits { low: 1, rate: 0.5, high: 900 };
#[inline(never)] fn span(limits: &Limits) -> u64 { limits.high - limits.low }

#[test] fn one_field() { assert_eq!(black_box(LIMITS.rate), 0.5) }
#[test] fn whole_struct() { assert_eq!(span(black_box(LIMITS)), 899) }

struct Sizes { small: u64, medium: u64, large: u64 }
const SIZES: Sizes = Sizes { small: 2, medium: 40, large: 600 };
#[inline(never)] fn total(sizes: &Sizes) -> u64 { sizes.small + sizes.medium + sizes.large }

// With something to drop, the compiler folds the field's offset into the address.
#[test] fn field_by_address() { let text = String::new(); assert_eq!(format!("{text}{}", SIZES.medium), "40") }
#[test] fn past_a_borrowed_field() { assert_eq!(total(black_box(&SIZES)), 642) }

#[derive(Default)] struct Flags { quiet: u64, loud: u64, fast: u64 }
#[inline(never)] fn volume(flags: &Flags) -> u64 { black_box((flags.quiet, flags.fast)); flags.loud }

#[test] fn field_on_the_stack() {
    let mut flags = Flags::default();
    flags.loud = "3".parse::<u64>().unwrap() + black_box(Some(4)).unwrap();
    assert_eq!(volume(&flags), 7)
}

fn is_kind<T: 'static>(value: &dyn std::any::Any) -> bool { value.is::<T>() }
#[test] fn other_kinds() { assert!(is_kind::<Flags>(&Flags::default()) && !is_kind::<Sizes>(&Flags::default())) }
#[test] fn kind_of_a_value() { type Kind = Sizes; assert!(is_kind::<Kind>(&SIZES)) }

struct Position { file: &'static str, line: u32, column: u32 }
#[inline(never)] fn line_of(position: &Position) -> u32 { black_box((position.file, position.column)); position.line }

#[test] fn shaped_like_a_location() { assert_eq!(line_of(black_box(&Position { file: "src/own.rs", line: 70, column: 3 })), 70) }

#[inline(never)] fn colour(code: u8) -> &'static str {
    match code { 0 => "red", 1 => "green", 2 => "blue", 3 => "cyan", 4 => "mauve", _ => "" }
}

#[test] fn table_of_strings() { assert!(colour(black_box(4)).ends_with('e')) }

static LEFT: AtomicU32 = AtomicU32::new(0);
static RIGHT: AtomicU32 = AtomicU32::new(0);
#[inline(never)] fn count() { LEFT.fetch_add(1, SeqCst); }

#[test] fn one_of_two_variables() { count(); assert_eq!((LEFT.load(SeqCst), RIGHT.load(SeqCst)), (1, 0)) }

struct Link(u32, &'static Link);
static HERE: Link = Link(21, &THERE);
static THERE: Link = Link(22, &HERE);

#[test] fn cycle_of_statics() { assert_eq!(black_box(&HERE).1.0, 22) }

thread_local!(static DEPTH: std::cell::Cell<u32> = const { std::cell::Cell::new(31) });

#[test] fn thread_local() { assert_eq!(DEPTH.with(|it| black_box(it).get()), 31) }

#[inline(never)] fn width<T>() -> usize { black_box(size_of::<T>()) }
#[inline(never)] fn chosen() -> usize { width::<u16>() }

#[test] fn other_instances() { assert_eq!(width::<u16>() + width::<u64>(), 10) }
#[test] fn call_between_instances() { assert_eq!(chosen(), 2) }

struct Wide([u8; 24]);

#[test] fn only_in_a_library_function() { assert_eq!(std::alloc::Layout::array::<Wide>(black_box(1)).unwrap().size(), 24) }

type Pair = [fn() -> usize; 2];
const PAIRS: [Pair; 3] = [[width::<u8>, width::<u16>], [width::<u16>, width::<u8>], [width::<u8>, width::<u32>]];
#[inline(never)] fn pair<const N: usize>() -> &'static Pair { const { &PAIRS[N] } }
#[inline(never)] fn sum_of(pairs: &[Pair; 3]) -> usize { pairs.iter().flatten().map(|it| it()).sum() }

#[test] fn each_table_of_functions() { assert_eq!(pair::<0>()[0]() + pair::<1>()[0](), 3) }
#[test] fn all_tables_of_functions() { assert_eq!(sum_of(black_box(&PAIRS)), 11) }

#[used] #[link_section = "plugins"] static ONE: u32 = 41;
#[used] #[link_section = "plugins"] static TWO: u32 = 42;
extern "C" { static __start_plugins: u32; }

#[test] fn gathered_by_the_linker() { assert_eq!(unsafe { std::slice::from_raw_parts(black_box(&raw const __start_plugins), 2) }.iter().sum::<u32>(), 83) }

#[inline(never)] fn hot(n: u64) -> u64 { n ^ 5 }

#[test] fn after_a_probe_retires() { assert_eq!((0..50_000).fold(1, |all, n| all + hot(black_box(n)) - (n ^ 5)), 1) }
#[test] #[should_panic(expected = "too big")] fn expects_a_panic() { panic!("far too big") }

#[test] fn sees_where_it_panicked() {
    static LINE: AtomicU32 = AtomicU32::new(0);
    std::panic::set_hook(Box::new(|info| LINE.store(info.location().unwrap().line(), SeqCst)));
    _ = std::panic::catch_unwind(elsewhere::fail);
    assert_eq!(LINE.load(SeqCst), 3);
}

mod elsewhere;
