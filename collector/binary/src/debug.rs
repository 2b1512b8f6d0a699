//! A module's DWARF, wherever it is kept. Nothing depends on its being there.

use crate::entries::attributes;
use gimli::{DwarfSections, EndianSlice, LittleEndian, UnitOffset};
use object::{Object, ObjectSection};
use rayon::prelude::*;
use std::borrow::Cow;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use testimpact_schemas::probe::Address;

pub type Bytes<'a> = EndianSlice<'a, LittleEndian>;
pub type Dwarf<'a> = gimli::Dwarf<Bytes<'a>>;
pub type Unit<'a> = gimli::Unit<Bytes<'a>>;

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

    /// For each of `functions` that was compiled without optimisation: where each stretch of its code starts, and the
    /// file and line that it came from.
    pub fn unoptimised_lines(&self, functions: &[Range<Address>]) -> Vec<Vec<(Address, (u64, u64))>> {
        let dwarf = self.dwarf();
        let of_unit = |header| {
            let unit = dwarf.unit(header).ok()?;
            let [producer] = attributes(&unit, UnitOffset(header.header_size()), [gimli::DW_AT_producer]).ok()?;
            let producer =
                producer.and_then(|value| dwarf.attr_string(&unit, value).ok()).map(|it| it.to_string_lossy());
            let level = producer.as_deref().and_then(|it| it.split(' ').rfind(|flag| flag.starts_with("-O")));
            let mut rows = unit.line_program.clone().filter(|_| level.is_none_or(|level| level == "-O0"))?.rows();
            let mut found = Vec::new();
            while let Ok(Some((_, row))) = rows.next_row() {
                let address = Address(row.address());
                let index = functions.partition_point(|function| function.end <= address);
                if !row.end_sequence() && functions.get(index).is_some_and(|function| function.contains(&address)) {
                    found.push((index, (address, (row.file_index(), row.line().map_or(0, |line| line.get())))));
                }
            }
            Some(found)
        };
        let mut lines = vec![Vec::new(); functions.len()];
        let found: Vec<_> = headers(&dwarf).into_par_iter().filter_map(of_unit).collect();
        found.into_iter().flatten().for_each(|(index, line)| lines[index].push(line));
        lines
    }
}

pub fn headers<'a>(dwarf: &Dwarf<'a>) -> Vec<gimli::UnitHeader<Bytes<'a>>> {
    let mut units = dwarf.units();
    std::iter::from_fn(|| units.next().ok()?).collect()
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
