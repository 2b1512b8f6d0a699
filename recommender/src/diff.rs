//! The methods that differ between two builds of a module.

use testimpact_schemas::MethodId;
use testimpact_schemas::labels::Described;
use testimpact_schemas::manifest::{Manifest, Method, Positions};
use testimpact_schemas::report::{ChangeKind, Reason};

const NAMELESS: Described =
    Described { file: None, line: 0, name: "(methods of a dependency or the standard library)" };

pub struct MethodChange {
    pub id: MethodId,
    pub reason: Reason,
}

/// Finds sorted `methods` by their ids, if it is asked in the same order.
fn walk<'a>(methods: &'a [Method]) -> impl FnMut(MethodId) -> Option<&'a Method> {
    let mut rest = methods.iter().peekable();
    move |id| {
        while rest.next_if(|method| method.id < id).is_some() {}
        rest.next_if(|method| method.id == id)
    }
}

/// A missing manifest is a module that only the other build has. Moved lines alone are not a change.
pub fn changed_methods(old: Option<&Manifest>, new: Option<&Manifest>) -> Vec<MethodChange> {
    if old.map(|manifest| manifest.id) == new.map(|manifest| manifest.id) {
        return Vec::new();
    }
    let [old_methods, new_methods] =
        [old, new].map(|manifest| manifest.and_then(|it| it.table.methods_once()).unwrap_or_default());
    let describe =
        |manifest: Option<&Manifest>, methods: &[Method], kind: &mut dyn FnMut(&Method) -> Option<ChangeKind>| {
            let labels = std::cell::LazyCell::new(|| manifest.map(|it| it.table.labels()).unwrap_or_default());
            let changes = methods.iter().enumerate().filter_map(|(index, method)| {
                let kind = kind(method)?;
                Some(MethodChange {
                    id: method.id,
                    reason: Reason::method(labels.describe(index).unwrap_or(NAMELESS), Some(kind)),
                })
            });
            changes.collect::<Vec<_>>()
        };
    let mut in_old = walk(&old_methods);
    let mut changes = describe(new, &new_methods, &mut |method| match in_old(method.id) {
        Some(before) => {
            (before.digest(Positions::Plain) != method.digest(Positions::Plain)).then_some(ChangeKind::Changed)
        }
        None => Some(ChangeKind::Added),
    });
    let mut in_new = walk(&new_methods);
    changes
        .extend(describe(old, &old_methods, &mut |method| in_new(method.id).is_none().then_some(ChangeKind::Removed)));
    changes
}
