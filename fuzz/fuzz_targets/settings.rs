#![no_main]

use testimpact_schemas::settings::Settings;

libfuzzer_sys::fuzz_target!(|text: &str| drop(Settings::parse(text)));
