#![no_main]

use testimpact_schemas::Roots;

libfuzzer_sys::fuzz_target!(|program: &[u8]| {
    let roots = Roots::new([]);
    _ = testimpact_binary::analyse(program, None, &roots, &Default::default());
    _ = testimpact_binary::archive_digest(program, &roots);
});
