//! The code that a diverted thread runs: it makes some mappings, closes some descriptors, and repeats its system call.

use crate::task::RemoteAddress;

const CODE: usize = 256;
/// The words after the code: the call to repeat, where, then the lists of descriptors and of mappings.
const NUMBER: usize = 0;
const RESUME: usize = 1;
const DESCRIPTORS: usize = 2;
const MAPPINGS: usize = 8;
/// Two modules, each with stubs, a map and code, and a zero to end the list.
const WORDS: usize = MAPPINGS + 6 * 6 + 1;
pub const SIZE: usize = CODE + WORDS * 8;
pub const JUMP_SIZE: usize = 12;
const SYSCALL_SIZE: u64 = 2;

// It sits in code that the last mapping replaces, so it first moves to a page of its own. The kernel has already
// clobbered rax, rcx and r11; everything else is kept, and so is the red zone.
std::arch::global_asm!(
    ".pushsection .rodata.testimpact_bootstrap, \"a\"",
    ".globl testimpact_bootstrap",
    "testimpact_bootstrap:",
    "2: lea rsp, [rsp - 128]",
    "pushfq; push rdi; push rsi; push rdx; push r10; push r8; push r9; push rbx",
    "mov eax, {mmap}; xor edi, edi; mov esi, 4096; mov edx, {rwx}; mov r10d, {anonymous}; mov r8, -1; xor r9d, r9d",
    "syscall",
    "cmp rax, -4096; ja 5f",
    "mov rdi, rax; lea rsi, [rip + 2b]; mov ecx, {size}; rep movsb",
    "lea rdi, [rip + 3f]; lea rsi, [rip + 2b]; sub rdi, rsi; add rax, rdi; jmp rax",
    "3: lea rbx, [rip + 2b + {code} + 8 * {mappings}]",
    "4: mov rdi, [rbx]; test rdi, rdi; jz 5f", // make each mapping, and give up at the first that lands elsewhere
    "mov rsi, [rbx + 8]; mov rdx, [rbx + 16]; mov r10, [rbx + 24]; mov r8, [rbx + 32]; mov r9, [rbx + 40]",
    "mov eax, {mmap}; syscall",
    "add rbx, 48; cmp rax, rdi; je 4b",
    "5: lea rbx, [rip + 2b + {code} + 8 * {descriptors}]",
    "6: mov rdi, [rbx]; test rdi, rdi; js 7f",
    "mov eax, {close}; syscall",
    "add rbx, 8; jmp 6b",
    "7: pop rbx; pop r9; pop r8; pop r10; pop rdx; pop rsi; pop rdi; popfq",
    "lea rsp, [rsp + 128]",
    "mov rax, [rip + 2b + {code} + 8 * {number}]",
    "jmp [rip + 2b + {code} + 8 * {resume}]",
    ".org testimpact_bootstrap + {code}, 0xcc",
    ".popsection",
    mmap = const libc::SYS_mmap,
    close = const libc::SYS_close,
    rwx = const libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC,
    anonymous = const libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_POPULATE,
    size = const SIZE,
    code = const CODE,
    number = const NUMBER,
    resume = const RESUME,
    descriptors = const DESCRIPTORS,
    mappings = const MAPPINGS,
);

// SAFETY: the assembly above defines this symbol as read-only bytes, and `.org` makes them exactly this many.
unsafe extern "C" {
    safe static testimpact_bootstrap: [u8; CODE];
}

/// `mappings` are `mmap`'s arguments. There is room for six of them and five descriptors.
pub fn bootstrap(number: i64, resumes_at: RemoteAddress, mappings: &[[u64; 6]], descriptors: &[i32]) -> Vec<u8> {
    let mut words = [0; WORDS];
    words[NUMBER] = number as u64;
    words[RESUME] = resumes_at.0 - SYSCALL_SIZE;
    words[DESCRIPTORS..MAPPINGS].fill(u64::MAX);
    for (index, &descriptor) in descriptors.iter().enumerate() {
        words[DESCRIPTORS..MAPPINGS - 1][index] = descriptor as u64;
    }
    words[MAPPINGS..WORDS - 1][..mappings.len() * 6].copy_from_slice(mappings.as_flattened());
    testimpact_bootstrap.into_iter().chain(words.into_iter().flat_map(u64::to_le_bytes)).collect()
}

/// `movabs rcx, target; jmp rcx`
pub fn jump(target: RemoteAddress) -> Vec<u8> {
    [&[0x48, 0xb9][..], &target.0.to_le_bytes(), &[0xff, 0xe1]].concat()
}
