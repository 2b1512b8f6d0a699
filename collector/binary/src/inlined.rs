//! What DWARF says of the frame of a Rust function that has others inlined into it.

use crate::debug::{Bytes, Unit};
use crate::entries::{Entry, attributes};
use gimli::{AttributeValue, LittleEndian, Reader, UnitOffset};
use rustc_hash::FxHashMap;
use testimpact_schemas::probe::Address;

const STACK_POINTER: gimli::DwOp = gimli::DW_OP_reg7;

/// Offsets from the stack pointer.
pub struct Variable {
    pub start: i64,
    pub end: Option<i64>,
}

#[derive(Default)]
pub struct Inlined {
    pub variables: Vec<Variable>,
}

/// Is shown a unit's entries in order.
#[derive(Default)]
pub struct InlinedReader {
    function: Option<(Address, UnitOffset)>,
    variables: Vec<UnitOffset>,
    calls: usize,
    /// For each inlined function's variable that has been met.
    sizes: FxHashMap<UnitOffset, Option<i64>>,
    pub found: Vec<(Address, Inlined)>,
}

fn size_of(unit: &Unit, variable: UnitOffset) -> Option<i64> {
    let [Some(AttributeValue::UnitRef(kind))] = attributes(unit, variable, [gimli::DW_AT_type]).ok()? else {
        return None;
    };
    attributes(unit, kind, [gimli::DW_AT_byte_size]).ok()?[0]?.udata_value()?.try_into().ok()
}

impl InlinedReader {
    pub fn member(&mut self, kind: Entry, entry: UnitOffset) {
        match kind {
            Entry::Variable if self.function.is_some() => self.variables.push(entry),
            Entry::InlinedCall => self.calls += 1,
            _ => {}
        }
    }

    /// The entries that follow belong to `function`, or to none of interest.
    pub fn enter(&mut self, unit: &Unit, function: Option<(Address, UnitOffset)>) -> gimli::Result<()> {
        if let Some((start, entry)) = std::mem::replace(&mut self.function, function).filter(|_| self.calls > 1) {
            let inlined = self.frame(unit, entry)?;
            self.found.push((start, inlined));
        }
        self.variables.clear();
        self.calls = 0;
        Ok(())
    }

    fn frame(&mut self, unit: &Unit, function: UnitOffset) -> gimli::Result<Inlined> {
        let mut inlined = Inlined::default();
        let base = attributes(unit, function, [gimli::DW_AT_frame_base])?[0].and_then(|it| it.exprloc_value());
        if base.is_none_or(|base| base.0.slice() != [STACK_POINTER.0]) {
            return Ok(inlined);
        }
        for &variable in &self.variables {
            let [location, origin] = attributes(unit, variable, [gimli::DW_AT_location, gimli::DW_AT_abstract_origin])?;
            let location = location.and_then(|it| it.exprloc_value()).map_or(&[][..], |it| it.0.slice());
            let Some(rest) = location.strip_prefix(&[gimli::DW_OP_fbreg.0]) else { continue };
            let mut rest = Bytes::new(rest, LittleEndian);
            let start = rest.read_sleb128()?;
            // With more to the expression, the variable is a part of that slot, or lies behind it.
            let size = match origin {
                Some(AttributeValue::UnitRef(origin)) if rest.is_empty() => {
                    *self.sizes.entry(origin).or_insert_with(|| size_of(unit, origin))
                }
                _ => None,
            };
            inlined
                .variables
                .push(Variable { start, end: size.filter(|&it| it > 0).and_then(|it| start.checked_add(it)) });
        }
        Ok(inlined)
    }
}
