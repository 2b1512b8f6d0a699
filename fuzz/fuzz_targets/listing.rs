#![no_main]

use std::ffi::OsString;
use testimpact_harness::Framework::{Catch2, Doctest, GoogleTest, Libtest};

// The first line is another runner's command line, and the rest is what the program lists.
libfuzzer_sys::fuzz_target!(|text: &str| {
    let (command, listing) = text.split_once('\n').unwrap_or_default();
    let arguments: Vec<_> = command.split(' ').map(OsString::from).collect();
    for framework in [Libtest, GoogleTest, Catch2, Doctest] {
        let Ok(cases) = framework.list::<std::convert::Infallible>(|_| Ok(listing.to_owned()));
        cases.iter().for_each(|case| _ = framework.run_arguments(&case.name));
        framework.recognise(&arguments, &cases);
    }
});
