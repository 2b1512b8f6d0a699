//! A patch for the C library's loader, whose search for libraries would otherwise be most of a short test's paused calls.

use super::decoder;
use super::probe::{Assembler, JUMP, probed_segment};
use crate::elf::Elf;
use iced_x86::{Mnemonic, OpKind, Register};
use testimpact_schemas::probe::{PatchedCall, QUIET_MARK, SEARCH_LOG, SearchPatch, page_ceil};

const OPENAT: u32 = 257;
const NEWFSTATAT: u32 = 262;
const LOG_ADDRESS: u64 = 8;
const TRIAL_SIZE: usize = 160;

// Called in place of either system call, it makes the call unseen. It returns with the zero flag set and the result in rax
// if the path was missing and is now in the log, or if all that was learnt is that a folder to search is there.
// Otherwise every register is as it was, and the call has to be made again for us to see.
std::arch::global_asm!(
    ".pushsection .rodata.testimpact_trial, \"a\"",
    ".globl testimpact_trial",
    "testimpact_trial:",
    "2: .quad 0",
    "push r9; push rax; push rdi; push rsi",
    "movabs r9, {mark}; syscall",
    "cmp rax, -2; je 3f",
    "test rax, rax; js 6f",
    "cmp dword ptr [rsp + 16], {openat}; jne 5f",
    "mov edi, eax; mov eax, 3; syscall; jmp 6f", // close
    "3: cmp edi, -100; jne 6f", // AT_FDCWD
    "mov r11, [rip + 2b]; mov rdi, [r11]",
    "4: cmp rdi, {size}; jae 6f",
    "mov cl, [rsi]; mov [r11 + rdi + 8], cl; inc rsi; inc rdi; test cl, cl; jnz 4b",
    "mov [r11], rdi",
    "5: pop rsi; pop rdi; pop r9; pop r9; cmp eax, eax; ret",
    "6: pop rsi; pop rdi; pop rax; pop r9; test eax, eax; ret",
    ".org testimpact_trial + {trial}, 0xcc",
    ".popsection",
    mark = const QUIET_MARK,
    openat = const OPENAT,
    size = const SEARCH_LOG,
    trial = const TRIAL_SIZE,
);

// SAFETY: the assembly above defines this symbol as read-only bytes, and `.org` makes them exactly this many.
unsafe extern "C" {
    safe static testimpact_trial: [u8; TRIAL_SIZE];
}

/// How many bytes at the start of `code` only fill registers, if a system call follows them.
fn set_up_length(code: &[u8]) -> Option<usize> {
    let mut instructions = decoder(code, Default::default()).into_iter().skip(1).take(6);
    let other = instructions.find(|it| {
        let has_memory = (0..it.op_count()).any(|operand| it.op_kind(operand) == OpKind::Memory);
        it.mnemonic() != Mnemonic::Mov || has_memory || it.op0_register().full_register() == Register::RAX
    });
    other.filter(|it| it.mnemonic() == Mnemonic::Syscall).map(|it| it.ip() as usize)
}

/// `None` if the stubs do not fit in the rest of the code's last page.
pub fn patch_search(loader: &[u8]) -> Option<SearchPatch> {
    let elf = Elf::outline(loader).ok()?;
    let segment = probed_segment(&elf)?;
    let text = loader.get(segment.offset as usize..)?.get(..segment.file_size as usize)?;
    let code = segment.address..segment.address + segment.file_size;
    let (mut stubs, mut calls) = (Assembler::new(code.end), Vec::new());
    stubs.bytes.extend(testimpact_trial);
    for number in [OPENAT, NEWFSTATAT] {
        let [a, b, c, d] = number.to_le_bytes();
        let original = [0xb8, a, b, c, d]; // mov eax, number
        for offset in memchr::memmem::find_iter(text, &original) {
            let Some(length) = set_up_length(&text[offset..]) else { continue };
            let at = code.start + offset as u64;
            let (system_call, mut jump) = (at + length as u64, Assembler::new(at));
            jump.jump(stubs.here());
            stubs.bytes.extend(&text[offset..offset + length]);
            stubs.bytes.extend([0x48, 0x8d, 0x64, 0x24, 0x80]); // lea rsp, [rsp - 128], past the red zone
            stubs.relative(&[0xe8], code.end + LOG_ADDRESS, &[]); // call
            stubs.bytes.extend([0x48, 0x8d, 0xa4, 0x24, 0x80, 0, 0, 0]); // lea rsp, [rsp + 128]
            stubs.relative(&[0x0f, 0x85], system_call, &[]); // jnz
            stubs.jump(system_call + 2);
            let jump: [u8; JUMP as usize] = jump.bytes.try_into().ok()?;
            calls.push(PatchedCall { opens: number == OPENAT, at, original, jump, resumes_at: system_call + 2 });
        }
    }
    (stubs.here().0 <= page_ceil(code.end.0)).then_some(SearchPatch { code, stubs: stubs.bytes, calls })
}
