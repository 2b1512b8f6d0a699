//! What DWARF adds to symbols: generic arguments, source files and lines.

use crate::debug::{Bytes, DebugInfo, Dwarf, Unit, headers};
use crate::entries::{Entry, attributes, walk};
use crate::inlined::{Inlined, InlinedReader};
use crate::outline::{FunctionIndex, Outline};
use gimli::{AttributeValue, Section, UnitOffset};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use testimpact_schemas::probe::Address;
use testimpact_schemas::{Digest, Hasher, Place, Roots};

#[derive(Clone, Copy, Default)]
pub struct Source {
    /// A digest of the function's own name with its generic arguments.
    pub arguments: Option<Digest>,
    /// An index into [`Sources::files`].
    pub file: Option<u32>,
    pub line: u32,
}

/// What each compilation unit says, by address.
pub struct Units {
    files: Vec<Place>,
    units: Vec<UnitSources>,
}

impl Units {
    pub fn read(info: &DebugInfo, roots: &Roots) -> Units {
        let dwarf = info.dwarf();
        let headers = headers(&dwarf);
        let read = headers.par_iter().with_max_len(8).filter_map(|header| read_unit(&dwarf, &headers, *header).ok());
        let (mut units, mut files, mut numbers) = (read.collect::<Vec<_>>(), Vec::new(), FxHashMap::default());
        for unit in &mut units {
            let number = |path: PathBuf| {
                *numbers.entry(path.into_os_string()).or_insert_with_key(|path| {
                    files.push(roots.place(path.as_ref()));
                    files.len() as u32 - 1
                })
            };
            let own: Vec<u32> = unit.files.drain(..).map(number).collect();
            unit.functions.iter_mut().for_each(|(_, source)| source.file = source.file.map(|it| own[it as usize]));
        }
        Units { files, units }
    }
}

/// The same by function.
pub struct Sources<'a> {
    pub files: &'a [Place],
    /// Both are empty if no function is described.
    functions: Vec<Option<Source>>,
    inlined: Vec<Option<&'a Inlined>>,
}

impl<'a> Sources<'a> {
    pub fn new(Units { files, units }: &'a Units, outline: &Outline) -> Sources<'a> {
        let count = if units.iter().all(|unit| unit.functions.is_empty()) { 0 } else { outline.pieces.len() };
        let mut sources = Sources { files, functions: vec![None; count], inlined: vec![None; count] };
        for (start, source) in units.iter().flat_map(|unit| &unit.functions) {
            let Some(function) = outline.starting_at(*start) else { continue };
            let known = sources.functions[function.get()].get_or_insert(*source);
            *known = if known.file.is_some() { *known } else { Source { arguments: known.arguments, ..*source } };
        }
        for (start, inlined) in units.iter().flat_map(|unit| &unit.inlined) {
            outline.starting_at(*start).into_iter().for_each(|it| sources.inlined[it.get()] = Some(inlined));
        }
        sources
    }

    pub fn is_empty(&self) -> bool {
        self.functions.is_empty()
    }

    pub fn of(&self, function: FunctionIndex) -> Source {
        self.functions.get(function.get()).copied().flatten().unwrap_or_default()
    }

    pub fn file(&self, function: FunctionIndex) -> Option<&'a Place> {
        Some(&self.files[self.of(function).file? as usize])
    }

    /// For a Rust function that has several others inlined.
    pub fn inlined(&self, function: FunctionIndex) -> Option<&'a Inlined> {
        *self.inlined.get(function.get())?
    }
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
    let (mut inlined, mut names) = (InlinedReader::default(), Vec::new());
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
        let (mut source, mut name) = (Source::default(), None);
        let mut next = found.describe(dwarf, &unit, offset, &mut source, &mut name)?;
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
            next = found.describe(dwarf, owner, inner, &mut source, &mut name)?;
        }
        for start in [first].into_iter().chain(starts) {
            found.functions.push((Address(start), source));
            names.push(name);
        }
        inlined.enter(&unit, is_rust.then_some((Address(first), offset)))
    })?;
    inlined.enter(&unit, None)?;
    found.inlined = inlined.found;
    found.add_arguments(&names);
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

    /// `names` has one for each function.
    fn add_arguments(&mut self, names: &[Option<Text>]) {
        for (functions, names) in self.functions.chunks_mut(64).zip(names.chunks(64)) {
            // The names are scattered, and this way their cache misses overlap.
            let starts = names.iter().flatten().flat_map(|name| name.0.iter().step_by(64).take(4));
            std::hint::black_box(starts.fold(0, |all, byte| all | byte));
            for ((_, source), name) in functions.iter_mut().zip(names) {
                source.arguments = name.map(|name| without_impl_numbers(name.bytes()));
            }
        }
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
        name: &mut Option<Text<'a>>,
    ) -> gimli::Result<Option<gimli::DebugInfoOffset>> {
        use gimli::{DW_AT_abstract_origin, DW_AT_decl_file, DW_AT_decl_line, DW_AT_name, DW_AT_specification};
        let wanted = [DW_AT_name, DW_AT_decl_file, DW_AT_decl_line, DW_AT_specification, DW_AT_abstract_origin];
        let [own_name, file, line, specification, origin] = attributes(unit, offset, wanted)?;
        *name = name.or_else(|| Text::of(dwarf, unit, own_name?));
        if let (None, Some(AttributeValue::FileIndex(index))) = (source.file, file) {
            source.file = Some(self.file(dwarf, unit, index));
        }
        if source.line == 0 {
            source.line = line.and_then(|line| line.udata_value()).unwrap_or(0) as u32;
        }
        Ok(match origin.or(specification) {
            Some(AttributeValue::UnitRef(inner)) => inner.to_debug_info_offset(&unit.header),
            Some(AttributeValue::DebugInfoRef(outer)) => Some(outer),
            _ => None,
        })
    }
}

/// Bytes that start with a string. gimli would look for its end at once, and byte by byte.
#[derive(Clone, Copy)]
struct Text<'a>(&'a [u8]);

impl<'a> Text<'a> {
    fn of(dwarf: &Dwarf<'a>, unit: &Unit<'a>, value: AttributeValue<Bytes<'a>>) -> Option<Text<'a>> {
        match value {
            AttributeValue::DebugStrRef(offset) => dwarf.debug_str.reader().slice().get(offset.0..).map(Text),
            _ => Some(Text(dwarf.attr_string(unit, value).ok()?.slice())),
        }
    }

    fn bytes(self) -> &'a [u8] {
        &self.0[..memchr::memchr(0, self.0).unwrap_or(self.0.len())]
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
    let text = |value| Text::of(dwarf, unit, value).map(Text::bytes);
    let parts = [unit.comp_dir.map(|it| it.slice()), file.directory(header).and_then(text), text(file.path_name())];
    let joined: PathBuf = parts.into_iter().flatten().map(OsStr::from_bytes).collect();
    Some(testimpact_schemas::place::tidy(&joined))
}
