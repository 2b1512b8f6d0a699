//! A hook on the C library's `getenv` that logs each name in shared memory.
//!
//! The log starts with a 32-bit cursor and a 32-bit overflow flag. A hash table follows, whose entries hold a name's
//! hash, how often it was asked for, and where its text is. The texts come last.

use super::probe::{Assembler, ProbedCode, lay_out};
use super::scan::{Subject, scan};
use crate::elf::Elf;
use std::ffi::{CStr, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

const ENTRY: usize = 16;
const ENTRIES: usize = 128;
const TEXTS: usize = ENTRY + ENTRIES * ENTRY;
const LOG_SIZE: usize = 8192;
const LOGGER_SIZE: usize = 256;

// Called with the name in rdi and the log in r11. Keeps every register.
std::arch::global_asm!(
    ".pushsection .rodata.testimpact_logger, \"a\"",
    ".globl testimpact_logger",
    "testimpact_logger:",
    "push rax; push rcx; push rdx; push rsi; push rdi; push r8; push r9",
    "movabs r8, 0xcbf29ce484222325", // FNV-1a, which leaves the length with its NUL in rcx
    "movabs rsi, 0x100000001b3",
    "xor ecx, ecx",
    "2: movzx eax, byte ptr [rdi + rcx]",
    "inc rcx; xor r8, rax; imul r8, rsi; test eax, eax; jnz 2b",
    "mov r9, r8; shr r9, 32; or r8, 1; mov esi, {entries}",
    "3: and r9d, {entries} - 1", // claim or find its entry
    "imul edx, r9d, {entry}",
    "lea rdx, [r11 + rdx + {entry}]",
    "xor eax, eax",
    "lock cmpxchg qword ptr [rdx], r8",
    "je 4f; cmp rax, r8; je 5f",
    "inc r9d; dec esi; jnz 3b",
    "mov dword ptr [r11 + 4], 1; jmp 6f",
    "4: mov eax, ecx", // a new name: reserve room and copy it
    "lock xadd dword ptr [r11], eax",
    "lea rsi, [rax + rcx]; cmp rsi, {size} - {texts}; ja 5f",
    "add eax, {texts}; mov rsi, rdi; lea rdi, [r11 + rax]; rep movsb",
    "mov dword ptr [rdx + 12], eax",
    "5: lock inc dword ptr [rdx + 8]",
    "6: pop r9; pop r8; pop rdi; pop rsi; pop rdx; pop rcx; pop rax; ret",
    ".org testimpact_logger + {logger}, 0xcc",
    ".popsection",
    entry = const ENTRY,
    entries = const ENTRIES,
    texts = const TEXTS,
    size = const LOG_SIZE,
    logger = const LOGGER_SIZE,
);

// SAFETY: the assembly above defines this symbol as read-only bytes, and `.org` makes them exactly this many.
unsafe extern "C" {
    safe static testimpact_logger: [u8; LOGGER_SIZE];
}

/// The probed page of a library that defines `getenv`. Its map is a [`VariableLog`].
pub fn hook_getenv(library: &[u8]) -> Option<ProbedCode<'_>> {
    let elf = Elf::outline(library).ok()?;
    let getenv = elf.dynamic.iter().find(|symbol| symbol.name == b"getenv")?;
    let entry = getenv.address?;
    let subject = Subject { elf: &elf, function: entry..entry + getenv.size, inlined: None };
    if scan(&subject, &mut Default::default()).branches_under_jump {
        return None;
    }
    let mut code = lay_out(&elf, &[entry], 1, LOG_SIZE as u64)?;
    let (layout, mut stubs) = (code.layout, Assembler::new(code.layout.stubs.address));
    stubs.bytes.extend(testimpact_logger);
    code.jumps[0].1 = stubs.here();
    stubs.relative(&[0x4c, 0x8d, 0x1d], layout.map.address, &[]); // lea r11, [log]
    stubs.relative(&[0xe8], layout.stubs.address, &[]); // call logger
    stubs.displaced(elf.bytes_at(entry), entry)?;
    Some(ProbedCode { stubs: stubs.bytes, ..code })
}

pub struct VariableLog<'a>(pub &'a [u8]);

impl VariableLog<'_> {
    /// Each name with how often it was asked for, or `None` if some name is missing from the log.
    pub fn names(&self) -> Option<Vec<(OsString, u32)>> {
        let number = |bytes: &[u8], at: usize| Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
        if number(self.0, 4)? != 0 {
            return None;
        }
        let used = self.0.get(ENTRY..TEXTS)?.chunks(ENTRY).filter(|entry| entry[0] != 0);
        used.map(|entry| {
            let text = number(entry, 12).filter(|&offset| offset != 0)? as usize;
            let name = CStr::from_bytes_until_nul(self.0.get(text..)?).ok()?;
            Some((OsStr::from_bytes(name.to_bytes()).to_owned(), number(entry, 8)?))
        })
        .collect()
    }
}
