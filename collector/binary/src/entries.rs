//! Finds the few kinds of DWARF entries that we read. Most are types, and stepping over them is much of an analysis.

use crate::debug::{Bytes, Unit};
use gimli::{Abbreviation, AttributeValue, DwAt, UnitOffset};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    /// With code, unless the linker has dropped that.
    Function,
    /// With a location.
    Variable,
    InlinedCall,
}

impl Entry {
    fn of(abbreviation: &Abbreviation) -> Option<Entry> {
        let has = |name| abbreviation.attributes().iter().any(|it| it.name() == name);
        match abbreviation.tag() {
            gimli::DW_TAG_subprogram if has(gimli::DW_AT_low_pc) || has(gimli::DW_AT_ranges) => Some(Entry::Function),
            gimli::DW_TAG_variable | gimli::DW_TAG_formal_parameter if has(gimli::DW_AT_location) => {
                Some(Entry::Variable)
            }
            gimli::DW_TAG_inlined_subroutine => Some(Entry::InlinedCall),
            _ => None,
        }
    }
}

/// Bytes of fixed length, then perhaps a number that mostly fits one byte. Masks spare the walk its branches.
#[derive(Clone, Copy, Default)]
struct Stretch {
    fixed: usize,
    /// 1 if there is a number.
    numbers: u8,
    /// All ones if it counts the bytes of a block that follows.
    counts: u8,
}

#[derive(Clone, Copy)]
struct Layout {
    entry: Option<Entry>,
    stretches: [Stretch; 2],
    rest: usize,
}

impl Layout {
    /// `None` for an unusual one.
    fn of(unit: &Unit, code: u8) -> Option<Layout> {
        let mut layout = Layout { entry: None, stretches: Default::default(), rest: 1 };
        if code == 0 {
            return Some(layout);
        }
        let abbreviation = unit.abbreviations.get(code.into())?;
        let mut stretches = layout.stretches.iter_mut();
        for attribute in abbreviation.attributes() {
            let counts = match (attribute.size(&unit.header), attribute.form()) {
                (Some(size), _) => {
                    layout.rest += size;
                    continue;
                }
                (_, gimli::DW_FORM_udata | gimli::DW_FORM_sdata) => 0,
                (_, gimli::DW_FORM_exprloc) => u8::MAX,
                _ => return None,
            };
            *stretches.next()? = Stretch { fixed: std::mem::take(&mut layout.rest), numbers: 1, counts };
        }
        Some(Layout { entry: Entry::of(abbreviation), ..layout })
    }

    /// Where the entry at `at` ends. `None` if one of its numbers is long.
    fn end(&self, bytes: &[u8], mut at: usize) -> Option<usize> {
        let mut long = 0;
        for Stretch { fixed, numbers, counts } in self.stretches {
            let number = *bytes.get(at + fixed)?;
            long |= number >> 7 & numbers;
            at += fixed + usize::from(numbers) + usize::from(number & counts);
        }
        (long == 0).then_some(at + self.rest)
    }
}

/// Calls `visit` for each of the unit's entries of those kinds, in order.
pub fn walk(unit: &Unit, mut visit: impl FnMut(Entry, UnitOffset) -> gimli::Result<()>) -> gimli::Result<()> {
    let first = unit.header.header_size();
    let bytes = unit.header.range_from(UnitOffset(first)..)?.slice();
    let mut layouts = [None; 256];
    let codes = (0..0x80).take_while(|&code| code == 0 || unit.abbreviations.get(code.into()).is_some());
    codes.for_each(|code: u8| layouts[usize::from(code)] = Layout::of(unit, code));
    let mut at = 0;
    while let Some(&code) = bytes.get(at) {
        let offset = UnitOffset(first + at);
        let entry;
        (entry, at) = match layouts[usize::from(code)].as_ref().and_then(|it| Some((it.entry, it.end(bytes, at)?))) {
            Some(usual) => usual,
            None => {
                let mut entries = unit.entries_raw(Some(offset))?;
                let abbreviation = entries.read_abbreviation()?;
                entries.skip_attributes(abbreviation.map_or(&[], |it| it.attributes()))?;
                (abbreviation.and_then(Entry::of), entries.next_offset().0 - first)
            }
        };
        if let Some(entry) = entry {
            visit(entry, offset)?;
        }
    }
    Ok(())
}

/// Those of an entry's attributes that `names` asks for.
pub fn attributes<'a, const N: usize>(
    unit: &Unit<'a>,
    entry: UnitOffset,
    names: [DwAt; N],
) -> gimli::Result<[Option<AttributeValue<Bytes<'a>>>; N]> {
    let (mut entries, mut values) = (unit.entries_raw(Some(entry))?, [None; N]);
    let all = entries.read_abbreviation()?.map_or(&[][..], |it| it.attributes());
    let mut unread = 0;
    for (place, specification) in all.iter().enumerate() {
        if let Some(index) = names.iter().position(|&name| name == specification.name()) {
            entries.skip_attributes(&all[std::mem::replace(&mut unread, place + 1)..place])?;
            values[index] = Some(entries.read_attribute(*specification)?.value());
        }
    }
    Ok(values)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::debug::{DebugInfo, headers};

    #[test]
    fn it_finds_what_gimli_finds() {
        let program = crate::compiled("fn main() { std::env::args().next().unwrap(); }", &["-g"]);
        let info = DebugInfo::load(&program);
        let (dwarf, mut count) = (info.dwarf(), 0);
        for unit in headers(&dwarf).into_iter().map(|header| dwarf.unit(header).unwrap()) {
            let (mut found, mut expected, mut entries) = (Vec::new(), Vec::new(), unit.entries());
            walk(&unit, |entry, offset| {
                found.push((entry, offset));
                Ok(())
            })
            .unwrap();
            while let Some((_, it)) = entries.next_dfs().unwrap() {
                expected
                    .extend(Entry::of(unit.abbreviations.get(it.code()).unwrap()).map(|entry| (entry, it.offset())));
            }
            assert!(found == expected);
            count += found.len();
        }
        assert!(count > 1000);
    }
}
