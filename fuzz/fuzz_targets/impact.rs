#![no_main]

use testimpact_schemas::file;
use testimpact_schemas::impact::ImpactFile;

// Without its envelope, as the checksum would turn nearly every input away.
libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    if let Ok(impact) = file::decode::<ImpactFile>(body) {
        impact.results.unpack();
        impact.tables.inputs.unpack();
        for module in &impact.tables.modules {
            module.table.methods();
            module.table.labels();
        }
    }
});
