//! Finds, in DWARF, the functions that are handed something which they may change.

use crate::debug::{Bytes, DebugInfo, headers};
use gimli::{AttributeValue, DebuggingInformationEntry, Dwarf, Unit};
use rustc_hash::FxHashSet;
use testimpact_schemas::probe::Address;

/// Changing one of these only talks to the client.
const STREAMS: [&str; 12] = [
    "Stream",
    "BufReader",
    "BufWriter",
    "Formatter",
    "Write",
    "Read",
    "task::wake::Context",
    "FILE",
    "ostream",
    "istream",
    "sockaddr",
    "Lines<",
];

type Entry<'a, 'b> = DebuggingInformationEntry<'b, 'b, Bytes<'a>>;

impl DebugInfo<'_> {
    pub fn functions_taking_mutable(&self) -> FxHashSet<Address> {
        let (dwarf, mut found) = (self.dwarf(), FxHashSet::default());
        for unit in headers(&dwarf).into_iter().filter_map(|header| dwarf.unit(header).ok()) {
            let (mut entries, mut depth) = (unit.entries(), 0);
            let mut functions: Vec<(isize, Option<Address>)> = Vec::new();
            while let Ok(Some((step, entry))) = entries.next_dfs() {
                depth += step;
                functions.retain(|(own_depth, _)| *own_depth < depth);
                match (entry.tag(), functions.last()) {
                    (gimli::DW_TAG_subprogram, _) => {
                        let start = dwarf.die_ranges(&unit, entry).ok().and_then(|mut ranges| ranges.next().ok()?);
                        functions.push((depth, start.map(|range| Address(range.begin))));
                    }
                    (gimli::DW_TAG_formal_parameter, Some(&(own_depth, Some(start)))) if own_depth + 1 == depth => {
                        found.extend((is_mutable(&dwarf, &unit, entry) != Some(false)).then_some(start));
                    }
                    _ => {}
                }
            }
        }
        found
    }
}

/// `None` if the parameter's type cannot be found.
fn is_mutable<'a>(dwarf: &Dwarf<Bytes<'a>>, unit: &Unit<Bytes<'a>>, parameter: &Entry<'a, '_>) -> Option<bool> {
    let follow = |entry: &Entry<'a, '_>, attribute| match entry.attr_value(attribute).ok()?? {
        AttributeValue::UnitRef(offset) => unit.entry(offset).ok(),
        _ => None,
    };
    let name = |entry: &Entry<'a, '_>| {
        Some(dwarf.attr_string(unit, entry.attr_value(gimli::DW_AT_name).ok()??).ok()?.to_string_lossy())
    };
    let is_stream = |name: &str| STREAMS.iter().any(|stream| name.contains(stream));
    let first = follow(parameter, gimli::DW_AT_type)
        .or_else(|| follow(&follow(parameter, gimli::DW_AT_abstract_origin)?, gimli::DW_AT_type))?;
    let mut behind_pointer = false;
    for entry in std::iter::successors(Some(first), |entry| follow(entry, gimli::DW_AT_type)).take(16) {
        match (entry.tag(), name(&entry)) {
            // Rust names its references, also where they are wide or inside an `Option`.
            (_, Some(name)) if name.contains("&mut ") || name.contains("*mut ") => {
                return Some(!is_stream(&name) && !name.contains("_env#"));
            }
            (gimli::DW_TAG_pointer_type, Some(_)) => return Some(false),
            (gimli::DW_TAG_pointer_type | gimli::DW_TAG_reference_type | gimli::DW_TAG_rvalue_reference_type, None) => {
                behind_pointer = true
            }
            (gimli::DW_TAG_const_type, _) if behind_pointer => return Some(false),
            // Text is nearly always a request or its answer.
            (_, Some(name)) if is_stream(&name) || name == "char" => return Some(false),
            _ => {}
        }
    }
    Some(behind_pointer)
}
