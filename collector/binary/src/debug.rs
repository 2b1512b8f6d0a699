//! What DWARF adds to symbols: generic arguments, source files and lines. Nothing depends on its being there.

use crate::entries::{Entry, attributes, walk};
use crate::inlined::{Inlined, InlinedReader};
use gimli::{AttributeValue, DwarfSections, EndianSlice, LittleEndian, UnitOffset};
use object::{Object, ObjectSection};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use std::borrow::Cow;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use testimpact_schemas::probe::Address;
use testimpact_schemas::{Digest, Hasher, Place, Roots};

pub type Bytes<'a> = EndianSlice<'a, LittleEndian>;
pub type Dwarf<'a> = gimli::Dwarf<Bytes<'a>>;
pub type Unit<'a> = gimli::Unit<Bytes<'a>>;

#[derive(Clone, Copy, Default)]
pub struct Source {
    /// A digest of the function's own name with its generic arguments.
    pub arguments: Option<Digest>,
    /// An index into [`Sources::files`].
    pub file: Option<u32>,
    pub line: u32,
}

#[derive(Default)]
pub struct Sources {
    pub files: Vec<Place>,
    pub functions: FxHashMap<Address, Source>,
    /// For the Rust functions that have several others inlined.
    pub inlined: FxHashMap<Address, Inlined>,
}

pub struct DebugInfo<'a>(DwarfSections<Cow<'a, [u8]>>);

impl<'a> DebugInfo<'a> {
    pub fn load(bytes: &'a [u8]) -> DebugInfo<'a> {
        use gimli::SectionId::{DebugAranges, DebugLoc, DebugLocLists, DebugMacinfo, DebugMacro, DebugTypes};
        let file = object::File::parse(bytes).ok();
        let section = |id: gimli::SectionId| {
            let wanted = ![DebugAranges, DebugLoc, DebugLocLists, DebugMacinfo, DebugMacro, DebugTypes].contains(&id);
            let section = file.as_ref().filter(|_| wanted).and_then(|file| file.section_by_name(id.name()));
            // A compressed section states its own size, which a damaged file can make enormous.
            let data = section
                .and_then(|it| it.compressed_data().ok())
                .filter(|it| it.uncompressed_size / 1000 <= it.data.len() as u64);
            Ok::<_, std::convert::Infallible>(data.and_then(|it| it.decompress().ok()).unwrap_or_default())
        };
        let Ok(sections) = DwarfSections::load(section);
        DebugInfo(sections)
    }

    pub fn dwarf(&self) -> Dwarf<'_> {
        self.0.borrow(|section| Bytes::new(section, LittleEndian))
    }

    pub fn sources(&self, roots: &Roots) -> Sources {
        let dwarf = self.dwarf();
        let headers = headers(&dwarf);
        let units: Vec<_> = headers.par_iter().filter_map(|header| read_unit(&dwarf, &headers, *header).ok()).collect();
        let mut sources = Sources::default();
        let mut numbers = FxHashMap::default();
        sources.functions.reserve(units.iter().map(|unit| unit.functions.len()).sum());
        for unit in units {
            let mut number = |path: PathBuf| {
                *numbers.entry(path.into_os_string()).or_insert_with_key(|path| {
                    sources.files.push(roots.place(path.as_ref()));
                    sources.files.len() as u32 - 1
                })
            };
            let files: Vec<u32> = unit.files.into_iter().map(&mut number).collect();
            for (address, source) in unit.functions {
                let source = Source { file: source.file.map(|file| files[file as usize]), ..source };
                let known = sources.functions.entry(address).or_insert(source);
                *known = if known.file.is_some() { *known } else { Source { arguments: known.arguments, ..source } };
            }
            sources.inlined.extend(unit.inlined);
        }
        sources
    }

    /// For each of `functions` that was compiled without optimisation: where each stretch of its code starts, and the
    /// file and line that it came from.
    pub fn unoptimised_lines(&self, functions: &[Range<Address>]) -> Vec<Vec<(Address, (u64, u64))>> {
        let dwarf = self.dwarf();
        let mut lines = vec![Vec::new(); functions.len()];
        for unit in headers(&dwarf).into_iter().filter_map(|header| dwarf.unit(header).ok()) {
            let root =
                unit.entries_tree(None).and_then(|mut tree| tree.root()?.entry().attr_value(gimli::DW_AT_producer));
            let producer = root
                .ok()
                .flatten()
                .and_then(|value| dwarf.attr_string(&unit, value).ok())
                .map(|it| it.to_string_lossy());
            let level = producer.as_deref().and_then(|it| it.split(' ').rfind(|flag| flag.starts_with("-O")));
            let Some(program) = unit.line_program.clone().filter(|_| level.is_none_or(|level| level == "-O0")) else {
                continue;
            };
            let mut rows = program.rows();
            while let Ok(Some((_, row))) = rows.next_row() {
                let address = Address(row.address());
                let index = functions.partition_point(|function| function.end <= address);
                if !row.end_sequence() && functions.get(index).is_some_and(|function| function.contains(&address)) {
                    lines[index].push((address, (row.file_index(), row.line().map_or(0, |line| line.get()))));
                }
            }
        }
        lines
    }
}

pub fn headers<'a>(dwarf: &Dwarf<'a>) -> Vec<gimli::UnitHeader<Bytes<'a>>> {
    let mut units = dwarf.units();
    std::iter::from_fn(|| units.next().ok()?).collect()
}

#[derive(Default)]
struct UnitSources {
    files: Vec<PathBuf>,
    numbers: FxHashMap<(gimli::UnitSectionOffset, u64), u32>,
    functions: Vec<(Address, Source)>,
    inlined: Vec<(Address, Inlined)>,
}

fn read_unit<'a>(
    dwarf: &Dwarf<'a>,
    headers: &[gimli::UnitHeader<Bytes<'a>>],
    header: gimli::UnitHeader<Bytes<'a>>,
) -> gimli::Result<UnitSources> {
    let unit = dwarf.unit(header)?;
    let mut found = UnitSources::default();
    // The precompiled standard library is in every program, and nobody edits it.
    if unit.comp_dir.is_some_and(|folder| folder.starts_with(b"/rustc/")) {
        return Ok(found);
    }
    let mut others = FxHashMap::default();
    let [language] = attributes(&unit, UnitOffset(header.header_size()), [gimli::DW_AT_language])?;
    let is_rust = language == Some(AttributeValue::Language(gimli::DW_LANG_Rust));
    let mut inlined = InlinedReader::default();
    walk(&unit, |entry, offset| {
        if entry != Entry::Function {
            inlined.member(entry, offset);
            return Ok(());
        }
        inlined.enter(&unit, None)?;
        let (first, mut ranges) = match attributes(&unit, offset, [gimli::DW_AT_ranges, gimli::DW_AT_low_pc])? {
            [Some(list), _] => (None, dwarf.attr_ranges(&unit, list)?),
            [None, low] => (low.map(|low| dwarf.attr_address(&unit, low)).transpose()?.flatten(), None),
        };
        let mut starts = first.into_iter().chain(std::iter::from_fn(|| Some(ranges.as_mut()?.next().ok()??.begin)));
        // The linker leaves functions that it dropped at address 0, where most of them are.
        let Some(first) = starts.next().filter(|&first| first > 1) else { return Ok(()) };
        let mut source = Source::default();
        let mut next = found.describe(dwarf, &unit, offset, &mut source)?;
        // An instance names its abstract origin, which names its declaration.
        for _ in 0..3 {
            let Some(offset) = next else { break };
            let index = headers.partition_point(|it| it.offset() <= offset.into()).saturating_sub(1);
            let Some(inner) = offset.to_unit_offset(&headers[index]) else { break };
            let owner = if headers[index].offset() == header.offset() {
                &unit
            } else {
                match others.entry(index) {
                    std::collections::hash_map::Entry::Occupied(known) => &*known.into_mut(),
                    std::collections::hash_map::Entry::Vacant(new) => &*new.insert(dwarf.unit(headers[index])?),
                }
            };
            next = found.describe(dwarf, owner, inner, &mut source)?;
        }
        found.functions.extend([first].into_iter().chain(starts).map(|start| (Address(start), source)));
        inlined.enter(&unit, is_rust.then_some((Address(first), offset)))
    })?;
    inlined.enter(&unit, None)?;
    found.inlined = inlined.found;
    if found.files.is_empty() && has_live_code(dwarf, &unit) {
        found.read_first_lines(dwarf, &unit)?;
    }
    Ok(found)
}

fn has_live_code(dwarf: &Dwarf, unit: &Unit) -> bool {
    dwarf.unit_ranges(unit).is_ok_and(|mut all| std::iter::from_fn(|| all.next().ok()?).any(|it| it.begin > 1))
}

impl UnitSources {
    fn file<'a>(&mut self, dwarf: &Dwarf<'a>, unit: &Unit<'a>, index: u64) -> u32 {
        *self.numbers.entry((unit.header.offset(), index)).or_insert_with(|| {
            self.files.push(file_path(dwarf, unit, index).unwrap_or_default());
            self.files.len() as u32 - 1
        })
    }

    /// With line tables only, a function's place is the first row of its sequence.
    fn read_first_lines<'a>(&mut self, dwarf: &Dwarf<'a>, unit: &Unit<'a>) -> gimli::Result<()> {
        let Some(mut rows) = unit.line_program.clone().map(gimli::IncompleteLineProgram::rows) else { return Ok(()) };
        let mut is_first = true;
        while let Some((_, row)) = rows.next_row()? {
            if std::mem::replace(&mut is_first, row.end_sequence()) && row.address() > 1 {
                let (file, line) =
                    (self.file(dwarf, unit, row.file_index()), row.line().map_or(0, |it| it.get() as u32));
                self.functions.push((Address(row.address()), Source { arguments: None, file: Some(file), line }));
            }
        }
        Ok(())
    }

    /// Fills what `source` lacks from one entry, and returns the entry that it refers to for the rest.
    fn describe<'a>(
        &mut self,
        dwarf: &Dwarf<'a>,
        unit: &Unit<'a>,
        offset: UnitOffset,
        source: &mut Source,
    ) -> gimli::Result<Option<gimli::DebugInfoOffset>> {
        let mut entries = unit.entries_raw(Some(offset))?;
        let mut next = None;
        for &specification in entries.read_abbreviation()?.map_or(&[][..], |it| it.attributes()) {
            let attribute = entries.read_attribute(specification)?;
            match (attribute.name(), attribute.value()) {
                (gimli::DW_AT_name, name) if source.arguments.is_none() => {
                    source.arguments = dwarf.attr_string(unit, name).ok().map(|name| without_impl_numbers(&name));
                }
                (gimli::DW_AT_decl_file, AttributeValue::FileIndex(index)) if source.file.is_none() => {
                    source.file = Some(self.file(dwarf, unit, index));
                }
                (gimli::DW_AT_decl_line, line) if source.line == 0 => {
                    source.line = line.udata_value().unwrap_or(0) as u32
                }
                (gimli::DW_AT_specification | gimli::DW_AT_abstract_origin, target) => {
                    next = match target {
                        AttributeValue::UnitRef(inner) => inner.to_debug_info_offset(&unit.header),
                        AttributeValue::DebugInfoRef(outer) => Some(outer),
                        _ => None,
                    }
                }
                _ => {}
            }
        }
        Ok(next)
    }
}

/// `{impl#N}` is renumbered whenever an `impl` block is added above it.
fn without_impl_numbers(name: &[u8]) -> Digest {
    let mut digest = Hasher::default();
    let mut start = 0;
    for end in memchr::memchr_iter(b'}', name).map(|at| at + 1).chain([name.len()]) {
        let piece = &name[std::mem::replace(&mut start, end)..end];
        let number = memchr::memrchr(b'#', piece).filter(|&hash| piece[..hash].ends_with(b"{impl"));
        digest.bytes(&piece[..number.unwrap_or(piece.len())]);
    }
    digest.finish()
}

fn file_path<'a>(dwarf: &Dwarf<'a>, unit: &Unit<'a>, index: u64) -> Option<PathBuf> {
    let header = unit.line_program.as_ref()?.header();
    let file = header.file(index)?;
    let text = |value| dwarf.attr_string(unit, value).ok();
    let parts = [unit.comp_dir, file.directory(header).and_then(text), text(file.path_name())];
    let joined: PathBuf = parts.into_iter().flatten().map(|part| OsStr::from_bytes(part.slice())).collect();
    Some(testimpact_schemas::place::tidy(&joined))
}

/// The separate debug file of the program at `path`, looked for where debuggers look. It must have the same build id.
pub fn debug_file(path: &Path, program: &[u8]) -> Option<memmap2::Mmap> {
    let file = object::File::parse(program).ok().filter(|file| !file.has_debug_symbols())?;
    let (id, folder) = (file.build_id().ok()??, path.parent()?);
    let hex: String = id.iter().map(|byte| format!("{byte:02x}")).collect();
    let mut candidates =
        vec![Path::new("/usr/lib/debug/.build-id").join(hex.get(..2)?).join(format!("{}.debug", &hex[2..]))];
    if let Some((name, _)) = file.gnu_debuglink().ok()? {
        candidates.extend([folder.to_owned(), folder.join(".debug")].map(|it| it.join(OsStr::from_bytes(name))));
    }
    candidates.into_iter().find_map(|candidate| {
        let debug = crate::map_file(&std::fs::File::open(candidate).ok()?).ok()?;
        (object::File::parse(&debug[..]).ok()?.build_id().ok()? == Some(id)).then_some(debug)
    })
}
