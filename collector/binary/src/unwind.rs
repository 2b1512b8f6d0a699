//! Exception tables, which decide what a function catches without being part of its code.

use crate::arena::Arena;
use crate::elf::Elf;
use gimli::{BaseAddresses, CieOrFde, EhFrame, EndianSlice, LittleEndian, Pointer, Reader, UnwindSection};
use rustc_hash::FxHashMap;
use testimpact_schemas::probe::Address;
use testimpact_schemas::{Digest, Hasher};

#[derive(Clone, Copy, Debug, Default)]
pub struct Handlers<'a> {
    pub digest: Digest,
    /// Each caught type and the personality routine, or the slots that point to them.
    pub targets: &'a [Pointer],
    /// The lowest offset at which the unwinder enters the function.
    pub first_landing_pad: Option<u64>,
}

/// The address and the handlers of each function that has some.
pub fn handlers<'a>(elf: &Elf, arena: &'a Arena) -> Vec<(Address, &'a Handlers<'a>)> {
    let (mut found, mut targets) = (Vec::new(), Vec::new());
    let Some(section) = elf.sections.iter().find(|section| section.name == b".eh_frame") else { return found };
    let frames = EhFrame::new(section.bytes, LittleEndian);
    let bases = BaseAddresses::default().set_eh_frame(section.range.start.0);
    let (mut entries, mut commons) = (frames.entries(&bases), FxHashMap::default());
    while let Ok(Some(entry)) = entries.next() {
        let CieOrFde::Fde(partial) = entry else { continue };
        let offset = partial.cie_offset();
        let common = commons.entry(offset).or_insert_with(|| frames.cie_from_offset(&bases, offset).ok());
        let Some(common) = common.as_ref().filter(|common| common.has_lsda()) else { continue };
        let Ok(frame) = partial.parse(|_, _, _| Ok(common.clone())) else { continue };
        let Some(Pointer::Direct(table)) = frame.lsda().filter(|table| table.pointer() != 0) else { continue };
        let bytes = elf.bytes_at(Address(table));
        // A table that we cannot read counts with all that follows it.
        let handlers = read_table(bytes, Address(table), &mut targets).unwrap_or_else(|| {
            targets.clear();
            let digest = Digest::of(&bytes[..bytes.len().min(1 << 16)]);
            Handlers { digest, targets: &[], first_landing_pad: Some(1) }
        });
        targets.extend(frame.personality());
        let handlers = Handlers { targets: arena.keep(&targets), ..handlers };
        found.push((Address(frame.initial_address()), &arena.keep(&[handlers])[0]));
        targets.clear();
    }
    found
}

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

fn encoded(reader: &mut Bytes, encoding: u8) -> Option<i64> {
    match gimli::DwEhPe(encoding).format() {
        gimli::DW_EH_PE_uleb128 => reader.read_uleb128().map(|it| it as i64),
        gimli::DW_EH_PE_udata4 => reader.read_u32().map(i64::from),
        gimli::DW_EH_PE_sdata4 => reader.read_i32().map(i64::from),
        gimli::DW_EH_PE_absptr | gimli::DW_EH_PE_udata8 | gimli::DW_EH_PE_sdata8 => reader.read_i64(),
        _ => return None,
    }
    .ok()
}

/// Reads a language-specific data area of the Itanium C++ ABI, which Rust uses too.
fn read_table<'a>(bytes: &[u8], address: Address, targets: &mut Vec<Pointer>) -> Option<Handlers<'a>> {
    let omitted = gimli::DW_EH_PE_omit.0;
    let from = |offset: usize| Some(Bytes::new(bytes.get(offset..)?, LittleEndian));
    let mut reader = from(0)?;
    if reader.read_u8().ok()? != omitted {
        return None;
    }
    let type_encoding = reader.read_u8().ok()?;
    let types_end = if type_encoding == omitted { 0 } else { reader.read_uleb128().ok()? as usize };
    let types_end = types_end.checked_add(bytes.len() - reader.len())?;
    let site_encoding = reader.read_u8().ok()?;
    let sites_length = reader.read_uleb128().ok()? as usize;
    let mut sites = reader.split(sites_length).ok()?;
    let actions = bytes.len() - reader.len();

    let mut digest = Hasher::default();
    digest.bytes(sites.slice());
    let mut handlers = Handlers::default();
    let mut first_actions = Vec::new();
    while !sites.is_empty() {
        let [_, _, pad] = [(); 3].map(|()| encoded(&mut sites, site_encoding));
        let pad = Some(pad? as u64).filter(|&pad| pad > 0);
        handlers.first_landing_pad = handlers.first_landing_pad.into_iter().chain(pad).min();
        first_actions.extend((sites.read_uleb128().ok()? as usize).checked_sub(1));
    }
    first_actions.sort_unstable();
    first_actions.dedup();

    let mut types = Vec::new();
    for first in first_actions {
        let mut record = actions.checked_add(first)?;
        digest.number(first as u64);
        // A chain that is longer than any real one is a cycle.
        for length in 0.. {
            let mut reader = from(record).filter(|_| length < 4096)?;
            let filter = reader.read_sleb128().ok()?;
            digest.number(filter as u64);
            if filter > 0 {
                types.push(filter as usize);
            } else if filter < 0 {
                let mut list = from(types_end.checked_add(!filter as usize)?)?;
                while let index @ 1.. = list.read_uleb128().ok()? {
                    types.push(index as usize);
                    digest.number(index);
                }
            }
            let link = bytes.len() - reader.len();
            match reader.read_sleb128().ok()? {
                0 => break,
                next => record = link.checked_add_signed(next as isize)?,
            }
        }
    }
    types.sort_unstable();
    types.dedup();
    let encoding = gimli::DwEhPe(type_encoding);
    let size = if matches!(encoding.format(), gimli::DW_EH_PE_udata4 | gimli::DW_EH_PE_sdata4) { 4 } else { 8 };
    for index in types {
        let offset = types_end.checked_sub(index.checked_mul(size)?)?;
        let value = encoded(&mut from(offset)?, type_encoding)? as u64;
        digest.number(u64::from(value == 0));
        if value != 0 {
            let base =
                if encoding.application() == gimli::DW_EH_PE_pcrel { address + offset as u64 } else { Address(0) };
            let target = (base + value).0;
            targets.push(if encoding.is_indirect() { Pointer::Indirect(target) } else { Pointer::Direct(target) });
        }
    }
    handlers.digest = digest.finish();
    Some(handlers)
}
