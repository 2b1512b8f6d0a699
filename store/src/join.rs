//! Joins what a role recorded on another machine to the results of the same run here, by the run's label and the test.

use crate::{Kind, Store, StoreError, failed};
use roaring::RoaringBitmap;
use std::collections::BTreeMap;
use testimpact_schemas::TestId;
use testimpact_schemas::file::{self, Packed};
use testimpact_schemas::impact::{Evidence, ImpactFile};
use testimpact_schemas::input::Input;

impl Store {
    /// Rewrites each of our runs that has `part`'s label to include it. Returns how many results gained something, or `None` if we have no such run.
    pub fn join(&self, part: &ImpactFile) -> Result<Option<usize>, StoreError> {
        let _lock = self.lock();
        let catalog = self.load_locked(crate::Scope::None, false)?.catalog;
        let has_label = |stamp| {
            catalog.runs.get(&stamp).is_some_and(|run| run.label == part.run.label && run.stamp != part.run.stamp)
        };
        let mut count = None;
        for name in catalog.files.iter().filter(|name| name.kind == Kind::Impact && has_label(name.stamp)) {
            let path = self.path(name);
            let mut own: ImpactFile =
                file::read(&path).map_err(|source| StoreError::File { path: path.clone(), source })?;
            let joined = if own.run.joined.contains(&part.run.stamp) { Some(0) } else { join(&mut own, part) };
            if let Some(joined) = joined.filter(|&joined| joined > 0 || own.run.joined.contains(&part.run.stamp)) {
                *count.get_or_insert(0) += joined;
            }
            if joined > Some(0) {
                // Killed between these two, we lose a record; in the other order, we would keep one that says too little.
                std::fs::remove_file(&path).map_err(failed("remove", &path))?;
                self.add_impact(&own)?;
            }
        }
        Ok(count)
    }
}

fn join(own: &mut ImpactFile, part: &ImpactFile) -> Option<usize> {
    let theirs: BTreeMap<_, _> = part.results.unpack()?.into_iter().collect();
    let whole_life = theirs.iter().find(|(id, _)| id.suite == TestId::ROLE).map(|(_, result)| result);
    let (mut inputs, mut results) = (own.tables.inputs.unpack()?, own.results.unpack()?);
    let is_answered = |input: &Input| match input {
        Input::Service(address) => part.run.ports.iter().any(|port| address.ends_with(&format!(":{port}"))),
        other => *other == Input::RemoteRole,
    };
    let answered: RoaringBitmap =
        (0..).zip(&inputs).filter(|(_, (input, _))| is_answered(input)).map(|(index, _)| index).collect();
    let (first_module, first_input) = (own.tables.modules.len() as u32, inputs.len() as u32);
    let their_inputs = part.tables.inputs.unpack()?;
    let mut count = 0;
    for (id, result) in &mut results {
        let Evidence::Record(record) = &mut result.evidence else { continue };
        let talked = || id.is_external() || !record.inputs.is_disjoint(&answered);
        let Some(other) = theirs.get(id).or(whole_life.filter(|_| talked())) else { continue };
        count += 1;
        match &other.evidence {
            Evidence::Record(added) => {
                // The other side's variables have another salt, and its awaited roles may be us.
                let usable = added.inputs.iter().filter(|&it| {
                    their_inputs
                        .get(it as usize)
                        .is_some_and(|(input, _)| !input.is_variable() && *input != Input::RemoteRole)
                });
                record.inputs -= &answered;
                record.inputs.extend(usable.map(|index| index + first_input));
                record
                    .methods
                    .extend(added.methods.iter().map(|(table, methods)| (table + first_module, methods.clone())));
                record.positions = record.positions.max(added.positions);
            }
            unusable => (result.evidence, result.outcome) = (unusable.clone(), other.outcome),
        }
    }
    inputs.extend(their_inputs);
    own.tables.modules.extend(part.tables.modules.iter().cloned());
    own.run.joined.extend((count > 0).then_some(part.run.stamp));
    (own.tables.inputs, own.results) = (Packed::compressed(&inputs), Packed::compressed(&results));
    Some(count)
}
