//! Names the changed code that no test reaches.

use crate::workspace::{Current, Workspace};
use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use testimpact_collector::{Module, SourceCopies, rust_sources};
use testimpact_recommender::{MethodChange, changed_methods, methods_where, reached_ids, unreached};
use testimpact_schemas::file::remove_abandoned;
use testimpact_schemas::impact::History;
use testimpact_schemas::labels::Described;
use testimpact_schemas::report::{ChangeKind, Reason};

/// What has been rebuilt since the last run.
pub struct Rebuilt<'a> {
    workspace: &'a Workspace,
    cache: &'a Path,
    modules: Vec<Arc<Module>>,
    sources: SourceCopies,
}

impl<'a> Rebuilt<'a> {
    pub fn new(workspace: &'a Workspace, current: &'a Current) -> Rebuilt<'a> {
        let mut modules = current.inputs.modules.all();
        modules.retain(|module| !module.was_seen(&workspace.configuration));
        let outputs = modules.iter().map(|module| module.path.as_path());
        let libraries = current.libraries.iter().map(AsRef::as_ref).filter(|_| !modules.is_empty());
        let sources = SourceCopies::new(
            &current.inputs,
            &workspace.configuration,
            rust_sources(&current.inputs, outputs.chain(libraries)),
        );
        Rebuilt { workspace, cache: &current.inputs.modules.cache, modules, sources }
    }

    /// `blamed` holds the changes that tests are selected for.
    pub fn unreached(&self, history: &History, blamed: &[Reason]) -> Vec<Reason> {
        let changed_in = |module: &Arc<Module>| {
            Some(changed_methods(Some(&module.previous_manifest(&self.workspace.configuration)?), module.manifest()))
        };
        let changes: Vec<MethodChange> = self.modules.iter().filter_map(changed_in).flatten().collect();
        let changed = changes.iter().filter(|change| change.reason.change == Some(ChangeKind::Changed));
        let mut found: BTreeSet<_> = unreached(changed, [history]).into_iter().collect();

        // The linker drops a function that nothing calls, so only its source shows the edit. An optimiser drops those
        // that it has inlined too, but then their callers have changed.
        let inlines = self.workspace.options.cargo.profile.is_some() && !blamed.is_empty();
        let mut edited = self.sources.edited_functions();
        edited.retain(|(place, function)| {
            let is_here = |it: &&Reason| {
                it.path == Some(place.to_string()) && it.line.is_some_and(|line| function.lines.contains(&line))
            };
            !inlines
                && !function.is_test_code
                && (blamed.is_empty() || !function.may_vanish)
                && !blamed.iter().chain(&found).any(|it| is_here(&it))
        });
        let manifests = self.modules.iter().filter(|_| !edited.is_empty()).filter_map(|module| module.manifest());
        let instances = methods_where(manifests, |method| {
            edited.iter().position(|(place, function)| match method.file {
                Some(file) => file == *place && function.lines.contains(&method.line),
                None => method.name.rsplit("::").next() == function.name.rsplit("::").next(),
            })
        });
        let reached = reached_ids(history, &instances.iter().map(|(id, _)| *id).collect());
        for (index, (place, function)) in edited.iter().enumerate() {
            if !instances.iter().any(|(id, owner)| *owner == index && reached.contains(id)) {
                found.insert(Reason::method(
                    Described { file: Some(place), line: *function.lines.start(), name: &function.name },
                    Some(ChangeKind::Changed),
                ));
            }
        }
        found.into_iter().collect()
    }

    /// Makes this build the one that later changes are told from, and tidies the cache that holds it.
    pub fn mark_seen(&self) {
        self.sources.refresh();
        self.modules.iter().for_each(|module| module.mark_seen(&self.workspace.configuration));
        if !self.modules.is_empty() {
            remove_abandoned(self.cache);
        }
    }
}
