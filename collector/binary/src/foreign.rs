//! What the observer needs to know of any program or library, the project's or not.

use crate::elf::Elf;
use crate::names::is_environ;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use testimpact_schemas::probe::{Address, page_floor};

#[derive(Clone, Debug, Default)]
pub struct Linkage {
    /// The kernel opens it without a system call that we could see.
    pub interpreter: Option<PathBuf>,
    pub entry: Address,
    pub is_c_library: bool,
    /// Whether it can read variables without `getenv`.
    pub imports_environ: bool,
    /// LeakSanitizer traces its own threads, which hides nothing from us.
    pub has_leak_checker: bool,
    /// The file offset and address of the first writable pages that the loader maps after the code.
    pub first_data: Option<(u64, Address)>,
}

impl Linkage {
    pub fn read(bytes: &[u8]) -> Option<Linkage> {
        let elf = Elf::outline(bytes).ok()?;
        let defines = |name: &[u8]| elf.dynamic.iter().any(|it| it.name == name && it.address.is_some());
        let after_code = elf.segments.iter().rev().take_while(|segment| !segment.executable);
        Some(Linkage {
            interpreter: elf.interpreter.map(|path| OsStr::from_bytes(path).into()),
            entry: elf.entry,
            is_c_library: defines(b"getenv") && defines(b"__libc_start_main"),
            imports_environ: elf.dynamic.iter().any(|it| it.address.is_none() && is_environ(it.name)),
            has_leak_checker: defines(b"__lsan_do_leak_check"),
            first_data: after_code
                .filter(|it| it.writable)
                .last()
                .map(|it| (page_floor(it.offset), Address(page_floor(it.address.0)))),
        })
    }
}
