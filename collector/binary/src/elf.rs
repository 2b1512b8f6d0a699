//! An x86-64 ELF module as the later phases need it: sections by role, symbols, and where its pointers point.

use crate::names::is_rust_symbol;
use crate::ranks::Ranks;
use object::elf as format;
use object::read::elf::{Dyn, FileHeader, ProgramHeader, Rela, SectionHeader, SectionTable, Sym};
use object::{LittleEndian, SymbolIndex};
use std::ops::Range;
use testimpact_schemas::probe::Address;
use testimpact_schemas::{Digest, Hasher, Roots};

type Header = format::FileHeader64<LittleEndian>;
const LE: LittleEndian = LittleEndian;

/// `.tbss` shares its addresses with other sections, so thread-local data is moved here.
pub const THREAD_LOCALS: Address = Address(1 << 46);
/// No program that x86-64's code models can link comes near this.
const ADDRESS_LIMIT: u64 = 1 << 44;

#[derive(Debug, thiserror::Error)]
pub enum ElfError {
    #[error("it is not a readable ELF file: {0}")]
    Malformed(#[from] object::Error),
    #[error("it is not an x86-64 program or shared library")]
    Unsupported,
    #[error("its sections or segments overlap, or lie outside the file")]
    Layout,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Code,
    Plt,
    Got,
    Constants,
    Variables,
    /// Found by position instead of by reference, like `.init_array` or a section that a macro fills.
    Gathered,
    /// The loader's and the unwinder's tables, which are digested by meaning.
    Bookkeeping,
}

pub struct Section<'a> {
    pub name: &'a [u8],
    pub range: Range<Address>,
    /// Empty for a section that starts as zeros.
    pub bytes: &'a [u8],
    pub role: Role,
}

impl Section<'_> {
    pub fn holds_data(&self) -> bool {
        matches!(self.role, Role::Got | Role::Constants | Role::Variables | Role::Gathered)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Segment {
    pub address: Address,
    pub offset: u64,
    pub file_size: u64,
    pub memory_size: u64,
    pub executable: bool,
    pub writable: bool,
}

#[derive(Clone, Copy)]
pub struct Symbol<'a> {
    pub name: &'a [u8],
    /// The source file that a local symbol is listed under.
    pub file: &'a [u8],
    pub start: Address,
    pub size: u64,
}

impl Symbol<'_> {
    pub fn end(&self) -> Address {
        self.start + self.size
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pointee<'a> {
    Local(Address),
    /// A word of a fixed-address program that may be only a number.
    Guessed(Address),
    Import(&'a [u8], i64),
    /// Some of this module's thread-local data.
    ThreadLocal(i64),
}

pub struct Dynamic<'a> {
    pub name: &'a [u8],
    pub address: Option<Address>,
    pub size: u64,
    pub weak: bool,
    pub versioned: bool,
}

#[derive(Default)]
pub struct Elf<'a> {
    pub bytes: &'a [u8],
    pub fixed_address: bool,
    pub is_library: bool,
    pub is_pie: bool,
    pub relocates_text: bool,
    pub interpreter: Option<&'a [u8]>,
    pub entry: Address,
    pub segments: Vec<Segment>,
    /// Sorted, like the three lists below.
    pub sections: Vec<Section<'a>>,
    pub functions: Vec<Symbol<'a>>,
    pub objects: Vec<Symbol<'a>>,
    pub pointers: Vec<(Address, Pointee<'a>)>,
    pub dynamic: Vec<Dynamic<'a>>,
    /// Functions that the loader calls: `DT_INIT`, `DT_FINI` and IFUNC resolvers.
    pub loader_calls: Vec<Address>,
    /// How far below the thread pointer a program's thread-local data starts.
    pub thread_local_size: u64,
    /// Needed libraries, search paths, stack flags and compiler versions.
    pub loader_facts: Vec<Vec<u8>>,
    thread_local_start: Address,
    image: Range<Address>,
    section_starts: Ranks,
    slots: Ranks,
    object_starts: Ranks,
}

impl<'a> Elf<'a> {
    /// Reads the headers and the dynamic symbols only.
    pub fn outline(bytes: &'a [u8]) -> Result<Elf<'a>, ElfError> {
        let header = Header::parse(bytes)?;
        let kind = header.e_type(LE);
        if header.e_machine(LE) != format::EM_X86_64 || ![format::ET_EXEC, format::ET_DYN].contains(&kind) {
            return Err(ElfError::Unsupported);
        }
        let entry = Address(header.e_entry(LE));
        let mut elf = Elf { bytes, fixed_address: kind == format::ET_EXEC, entry, ..Elf::default() };
        elf.read_segments(header)?;
        let table = header.sections(LE, bytes)?;
        elf.read_sections(&table)?;
        elf.read_dynamic(&table)?;
        elf.is_library = !elf.fixed_address && !elf.is_pie && elf.interpreter.is_none();
        Ok(elf)
    }

    pub fn parse(bytes: &'a [u8], debug: Option<&'a [u8]>) -> Result<Elf<'a>, ElfError> {
        let mut elf = Elf::outline(bytes)?;
        elf.read_symbols(bytes)?;
        if let Some(debug) = debug.filter(|_| elf.functions.is_empty()) {
            elf.read_symbols(debug)?;
        }
        elf.read_pointers(&Header::parse(bytes)?.sections(LE, bytes)?)?;
        Ok(elf)
    }

    fn read_segments(&mut self, header: &Header) -> Result<(), ElfError> {
        for segment in header.program_headers(LE, self.bytes)? {
            let (address, memory_size) = (segment.p_vaddr(LE), segment.p_memsz(LE));
            if address >= ADDRESS_LIMIT || memory_size >= ADDRESS_LIMIT {
                return Err(ElfError::Layout);
            }
            match segment.p_type(LE) {
                format::PT_LOAD => {
                    segment.data(LE, self.bytes).map_err(|()| ElfError::Layout)?;
                    let (offset, file_size) = segment.file_range(LE);
                    let [executable, writable] =
                        [format::PF_X, format::PF_W].map(|flag| segment.p_flags(LE) & flag != 0);
                    self.segments.push(Segment {
                        address: Address(address),
                        offset,
                        file_size,
                        memory_size,
                        executable,
                        writable,
                    });
                }
                format::PT_INTERP => self.interpreter = segment.interpreter(LE, self.bytes)?,
                format::PT_TLS => {
                    self.thread_local_start = Address(address);
                    self.thread_local_size = memory_size.next_multiple_of(segment.p_align(LE).clamp(1, 1 << 30));
                }
                format::PT_GNU_STACK => {
                    self.loader_facts.push(format!("stack {} {memory_size}", segment.p_flags(LE)).into_bytes());
                }
                _ => {}
            }
        }
        let start = self.segments.iter().map(|it| it.address).min().unwrap_or_default();
        self.image = start..self.segments.iter().map(|it| it.address + it.memory_size + 1).max().unwrap_or_default();
        self.loader_facts.extend(self.interpreter.map(<[u8]>::to_vec));
        Ok(())
    }

    fn read_sections(&mut self, table: &SectionTable<'a, Header>) -> Result<(), ElfError> {
        for header in table.iter() {
            let (name, flags, size) = (table.section_name(LE, header)?, header.sh_flags(LE) as u32, header.sh_size(LE));
            if name == b".comment" {
                let mut versions: Vec<_> = header.data(LE, self.bytes)?.split(|&byte| byte == 0).collect();
                versions.sort_unstable();
                versions.dedup();
                self.loader_facts.push(versions.concat());
            }
            if flags & format::SHF_ALLOC == 0 || size == 0 {
                continue;
            }
            let mut start = Address(header.sh_addr(LE));
            if start.0 >= ADDRESS_LIMIT || size >= ADDRESS_LIMIT {
                return Err(ElfError::Layout);
            }
            if flags & format::SHF_TLS != 0 {
                start = THREAD_LOCALS + (start - self.thread_local_start) % ADDRESS_LIMIT;
            }
            let (bytes, role) = (header.data(LE, self.bytes)?, role(name, header.sh_type(LE), flags));
            if matches!(role, Role::Code | Role::Plt | Role::Got) && bytes.len() as u64 != size {
                return Err(ElfError::Layout);
            }
            self.sections.push(Section { name, range: start..start + size, bytes, role });
        }
        self.sections.sort_by_key(|section| section.range.start);
        self.section_starts = Ranks::new(self.sections.iter().map(|section| section.range.start));
        let disjoint = self.sections.windows(2).all(|pair| pair[0].range.end <= pair[1].range.start);
        if disjoint { Ok(()) } else { Err(ElfError::Layout) }
    }

    fn read_dynamic(&mut self, table: &SectionTable<'a, Header>) -> Result<(), ElfError> {
        if let Some((entries, link)) = table.dynamic(LE, self.bytes)? {
            let strings = table.strings(LE, self.bytes, link)?;
            for entry in entries {
                let value = entry.d_val(LE);
                match entry.tag32(LE).unwrap_or(format::DT_NULL) {
                    tag @ (format::DT_NEEDED | format::DT_RPATH | format::DT_RUNPATH | format::DT_SONAME) => {
                        self.loader_facts.push([&[tag as u8], entry.string(LE, strings)?].concat());
                    }
                    format::DT_INIT | format::DT_FINI => self.loader_calls.push(Address(value)),
                    format::DT_TEXTREL => self.relocates_text = true,
                    tag @ (format::DT_FLAGS | format::DT_FLAGS_1) => {
                        self.relocates_text |= tag == format::DT_FLAGS && value & u64::from(format::DF_TEXTREL) != 0;
                        self.is_pie |= tag == format::DT_FLAGS_1 && value & u64::from(format::DF_1_PIE) != 0;
                        self.loader_facts.push(format!("flags {tag} {value}").into_bytes());
                    }
                    _ => {}
                }
            }
        }
        let symbols = table.symbols(LE, self.bytes, format::SHT_DYNSYM)?;
        let versions = table.gnu_versym(LE, self.bytes)?.map_or(&[][..], |it| it.0);
        for (index, symbol) in symbols.iter().enumerate().skip(1) {
            self.dynamic.push(Dynamic {
                name: symbols.symbol_name(LE, symbol)?,
                address: (!symbol.is_undefined(LE)).then(|| symbol_address(symbol)),
                size: symbol.st_size(LE),
                weak: symbol.st_bind() != format::STB_GLOBAL,
                versioned: versions.get(index).is_some_and(|version| version.0.get(LE) > format::VER_NDX_GLOBAL),
            });
        }
        Ok(())
    }

    fn read_symbols(&mut self, bytes: &'a [u8]) -> Result<(), ElfError> {
        let symbols = Header::parse(bytes)?.sections(LE, bytes)?.symbols(LE, bytes, format::SHT_SYMTAB)?;
        let mut file: &[u8] = b"";
        for entry in symbols.iter() {
            let (name, start) = (symbols.symbol_name(LE, entry)?, symbol_address(entry));
            if entry.st_type() == format::STT_FILE {
                file = name;
            }
            let defined = !entry.is_undefined(LE) && !entry.is_absolute(LE);
            let Some(section) = self.section_at(start).filter(|_| defined) else { continue };
            // The C runtime gives this pointer no size.
            let size = if name == b"__dso_handle" { 8 } else { entry.st_size(LE) }.min(section.range.end - start);
            let symbol = Symbol { name, file: if entry.is_local() { file } else { b"" }, start, size };
            match entry.st_type() {
                format::STT_FUNC | format::STT_GNU_IFUNC if section.role == Role::Code => self.functions.push(symbol),
                _ if section.holds_data() && size > 0 => self.objects.push(symbol),
                _ => {}
            }
        }
        // Of several names for one address the least is kept, so that the choice does not follow the link order.
        for list in [&mut self.functions, &mut self.objects] {
            list.sort_unstable_by(|a, b| (a.start, b.size, a.name).cmp(&(b.start, a.size, b.name)));
            list.dedup_by_key(|symbol| symbol.start);
        }
        self.objects.dedup_by(|inner, outer| {
            let overlaps = inner.start < outer.end();
            if overlaps {
                outer.size = outer.end().max(inner.end()) - outer.start;
            }
            overlaps
        });
        self.object_starts = Ranks::new(self.objects.iter().map(|object| object.start));
        Ok(())
    }

    fn read_pointers(&mut self, table: &SectionTable<'a, Header>) -> Result<(), ElfError> {
        let symbols = table.symbols(LE, self.bytes, format::SHT_DYNSYM)?;
        let mut pointers = Vec::new();
        for header in table.iter().filter(|header| header.sh_flags(LE) & u64::from(format::SHF_ALLOC) != 0) {
            for relocation in header.rela(LE, self.bytes)?.map_or(&[][..], |it| it.0) {
                let addend = relocation.r_addend(LE);
                let symbol = match relocation.r_sym(LE, false) {
                    0 => None,
                    index => Some(symbols.symbol(SymbolIndex(index as usize))?),
                };
                let pointee = match (relocation.r_type(LE, false), symbol) {
                    (format::R_X86_64_NONE | format::R_X86_64_COPY, _) => continue,
                    (_, Some(symbol)) if symbol.is_undefined(LE) => {
                        Pointee::Import(symbols.symbol_name(LE, symbol)?, addend)
                    }
                    (format::R_X86_64_IRELATIVE, _) => {
                        self.loader_calls.push(Address(addend as u64));
                        Pointee::Local(Address(addend as u64))
                    }
                    (
                        format::R_X86_64_RELATIVE
                        | format::R_X86_64_64
                        | format::R_X86_64_GLOB_DAT
                        | format::R_X86_64_JUMP_SLOT,
                        symbol,
                    ) => Pointee::Local(symbol.map_or(Address(0), symbol_address) + addend as u64),
                    (_, symbol) => {
                        Pointee::ThreadLocal(addend.wrapping_add(symbol.map_or(0, |it| it.st_value(LE) as i64)))
                    }
                };
                pointers.push((self.relocated(relocation.r_offset(LE)), pointee));
            }
            for slot in header.relr(LE, self.bytes)?.into_iter().flatten().map(|slot| self.relocated(slot)) {
                pointers.extend(self.word(slot).map(|word| (slot, Pointee::Local(Address(word)))));
            }
        }
        if self.fixed_address {
            self.guess_pointers(&mut pointers);
        }
        pointers.sort_by_key(|pointer| pointer.0);
        pointers.dedup_by_key(|pointer| pointer.0);
        self.slots = Ranks::new(pointers.iter().map(|pointer| pointer.0));
        self.pointers = pointers;
        Ok(())
    }

    /// A fixed-address program needs no relocations, so any aligned word that looks like an address may be one.
    fn guess_pointers(&self, pointers: &mut Vec<(Address, Pointee<'a>)>) {
        let image = self.image();
        for section in self.sections.iter().filter(|section| section.holds_data()) {
            let first = section.range.start.0.next_multiple_of(8);
            for slot in (first..section.range.start.0 + section.bytes.len() as u64).step_by(8).map(Address) {
                let target = self.word(slot).map(Address).filter(|target| image.contains(target));
                pointers.extend(target.map(|target| (slot, Pointee::Guessed(target))));
            }
        }
    }

    /// Where a relocation's slot is, given that the initial values of thread-locals were moved.
    fn relocated(&self, slot: u64) -> Address {
        let moved = THREAD_LOCALS + (Address(slot) - self.thread_local_start);
        if moved >= THREAD_LOCALS && self.word(moved).is_some() { moved } else { Address(slot) }
    }

    /// The addresses of everything that is loaded, and the one just past it.
    pub fn image(&self) -> Range<Address> {
        self.image.clone()
    }

    pub fn is_static(&self) -> bool {
        !self.is_library && self.interpreter.is_none()
    }

    pub fn section_index(&self, address: Address) -> Option<usize> {
        self.section_starts.floor(address).filter(|&index| address < self.sections[index].range.end)
    }

    pub fn section_at(&self, address: Address) -> Option<&Section<'a>> {
        self.section_index(address).map(|index| &self.sections[index])
    }

    pub fn role_at(&self, address: Address) -> Option<Role> {
        self.section_at(address).map(|section| section.role)
    }

    /// The file's bytes from `address` to the end of its section.
    pub fn bytes_at(&self, address: Address) -> &'a [u8] {
        self.section_at(address).and_then(|it| it.bytes.get((address - it.range.start) as usize..)).unwrap_or_default()
    }

    /// Those of them that lie in `range`.
    pub fn bytes_in(&self, range: &Range<Address>) -> &'a [u8] {
        let bytes = self.bytes_at(range.start);
        &bytes[..bytes.len().min((range.end - range.start) as usize)]
    }

    pub fn word(&self, address: Address) -> Option<u64> {
        self.bytes_at(address).first_chunk().map(|bytes| u64::from_le_bytes(*bytes))
    }

    /// An index into `pointers`.
    pub fn pointer_index(&self, slot: Address) -> Option<usize> {
        self.slots.index_of(slot)
    }

    pub fn pointer_at(&self, slot: Address) -> Option<Pointee<'a>> {
        self.pointer_index(slot).map(|index| self.pointers[index].1)
    }

    pub fn local_pointer_at(&self, slot: Address) -> Option<Address> {
        match self.pointer_at(slot)? {
            Pointee::Local(target) | Pointee::Guessed(target) => Some(target),
            _ => None,
        }
    }

    /// The pointers that overlap `range`.
    pub fn pointers_in(&self, range: &Range<Address>) -> &[(Address, Pointee<'a>)] {
        let first =
            range.start.0.checked_sub(8).and_then(|it| self.slots.floor(Address(it))).map_or(0, |last| last + 1);
        let count = self.pointers[first..].iter().take_while(|it| it.0 < range.end).count();
        &self.pointers[first..first + count]
    }

    /// The index of the named object that holds `address`.
    pub fn object_at(&self, address: Address) -> Option<usize> {
        self.object_starts.floor(address).filter(|&index| address < self.objects[index].end())
    }

    /// A digest of all that the loader maps, without the build id, which follows debug information.
    pub fn loaded_digest(&self, roots: &Roots) -> Digest {
        if self.sections.is_empty() {
            return Digest::of(self.bytes);
        }
        let mut digest = Hasher::default();
        for section in self.sections.iter().filter(|section| section.name != b".note.gnu.build-id") {
            digest.number(section.range.start.0).number(section.range.end.0).bytes(roots.neutralise(section.bytes));
        }
        self.loader_facts.iter().fold(digest.number(self.entry.0), |digest, fact| digest.bytes(roots.neutralise(fact)));
        digest.finish()
    }

    pub fn imports_rust_or_loads_libraries(&self) -> bool {
        self.dynamic.iter().any(|it| it.address.is_none() && (it.name.ends_with(b"dlopen") || is_rust_symbol(it.name)))
    }

    pub fn mangled_exports(&self) -> Vec<Digest> {
        let exported = self.dynamic.iter().filter(|it| it.address.is_some() && !it.weak && is_mangled(it.name));
        exported.map(|it| Digest::of(it.name)).collect()
    }
}

/// Whether a name is one that neither a system library nor a `dlsym` call is likely to use.
/// C++'s `operator new` and `operator delete` are mangled, but every program imports them.
pub fn is_mangled(name: &[u8]) -> bool {
    let replaceable = [&b"_Znw"[..], b"_Zna", b"_Zdl", b"_Zda", b"_ZSt", b"_ZNSt"];
    (name.starts_with(b"_Z") || name.starts_with(b"_R")) && !replaceable.iter().any(|it| name.starts_with(it))
}

fn symbol_address(symbol: &format::Sym64<LittleEndian>) -> Address {
    let base = if symbol.st_type() == format::STT_TLS { THREAD_LOCALS } else { Address(0) };
    base + symbol.st_value(LE)
}

fn role(name: &[u8], kind: u32, flags: u32) -> Role {
    let named = |names: &[&str]| names.iter().any(|it| name == it.as_bytes());
    if flags & format::SHF_EXECINSTR != 0 {
        return if name.starts_with(b".plt") || name == b".iplt" { Role::Plt } else { Role::Code };
    }
    let has_content = [
        format::SHT_PROGBITS,
        format::SHT_NOBITS,
        format::SHT_INIT_ARRAY,
        format::SHT_FINI_ARRAY,
        format::SHT_PREINIT_ARRAY,
    ];
    let tables = [".interp", ".eh_frame", ".eh_frame_hdr", ".gcc_except_table", ".sframe", ".debug_gdb_scripts"];
    if !has_content.contains(&kind) || named(&tables) || name == b".relro_padding" {
        Role::Bookkeeping
    } else if named(&[".got", ".got.plt"]) {
        Role::Got
    } else if named(&[".rodata", ".lrodata", ".data.rel.ro", ".data.rel.ro.local"]) || name.starts_with(b".rodata.") {
        Role::Constants
    } else if named(&[".data", ".ldata", ".bss", ".lbss", ".bss.rel.ro", ".dynbss", ".tdata", ".tbss"]) {
        Role::Variables
    } else {
        Role::Gathered
    }
}
