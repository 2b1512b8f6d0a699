//! Two stored builds, and the tests that their differences call for.
//!
//! A test is not recommended only if one of its records holds in both builds: then it does the same in each.

use crate::choose::explain;
use crate::diff::{MethodChange, changed_methods};
use crate::judge::{EnvironmentId, Judge, Subject, World};
use rayon::prelude::*;
use rustc_hash::FxHashSet;
use std::collections::{BTreeMap, BTreeSet};
use testimpact_schemas::build::Build;
use testimpact_schemas::impact::{History, ModuleTable, TestHistory};
use testimpact_schemas::input::{Input, Salt, View};
use testimpact_schemas::manifest::Manifest;
use testimpact_schemas::report::{ChangeKind, Reason, ReasonKind};
use testimpact_schemas::settings::{Paths, Settings};
use testimpact_schemas::{Digest, MethodId, ModuleKey, Place, Root, TestId, TestKind};

pub struct Between<'a> {
    previous: &'a Build,
    in_use: &'a Build,
    settings: &'a Settings,
    pub methods: Vec<MethodChange>,
    method_ids: FxHashSet<MethodId>,
    pub files: BTreeMap<&'a Place, ChangeKind>,
}

pub struct Recommendation {
    pub id: TestId,
    pub kind: TestKind,
    pub reasons: Vec<Reason>,
}

/// One of the two builds, as a world in which an input has changed if the builds differ in it.
pub struct Side<'a> {
    between: &'a Between<'a>,
    build: &'a Build,
}

impl<'a> Between<'a> {
    pub fn new(previous: &'a Build, in_use: &'a Build, settings: &'a Settings) -> Between<'a> {
        let manifest = |build: &'a Build, key: &ModuleKey| build.module(key).map(|module| &module.manifest);
        let keys = in_use.modules.keys().chain(previous.modules.keys().filter(|key| in_use.module(key).is_none()));
        let pairs: Vec<_> = keys.map(|key| (manifest(previous, key), manifest(in_use, key))).collect();
        let mut methods: Vec<_> = pairs.into_par_iter().flat_map_iter(|(old, new)| changed_methods(old, new)).collect();
        // A function is not new to the project just because one more program links it.
        let mut elsewhere = FxHashSet::default();
        for (build, kind) in [(previous, ChangeKind::Added), (in_use, ChangeKind::Removed)] {
            let doubtful: FxHashSet<_> =
                methods.iter().filter(|it| it.reason.change == Some(kind)).map(|it| it.id).collect();
            let all = build
                .modules
                .par_iter()
                .filter(|_| !doubtful.is_empty())
                .flat_map_iter(|it| it.1.manifest.table.methods_once().unwrap_or_default());
            elsewhere.par_extend(all.filter(|method| doubtful.contains(&method.id)).map(|method| (method.id, kind)));
        }
        methods.retain(|it| it.reason.change.is_none_or(|kind| !elsewhere.contains(&(it.id, kind))));

        let mut files = BTreeMap::new();
        for (place, digest) in &in_use.files {
            files.extend(match previous.files.get(place) {
                None => Some((place, ChangeKind::Added)),
                Some(old) => (old != digest).then_some((place, ChangeKind::Changed)),
            });
        }
        files.extend(
            previous
                .files
                .keys()
                .filter(|place| !in_use.files.contains_key(place))
                .map(|place| (place, ChangeKind::Removed)),
        );
        let method_ids = methods.iter().map(|change| change.id).filter(|&id| id != MethodId::REST).collect();
        Between { previous, in_use, settings, methods, method_ids, files }
    }

    pub fn previous(&'a self) -> Side<'a> {
        Side { between: self, build: self.previous }
    }

    /// The changed methods and the project's changed files, the project's own sources first.
    pub fn changed(&self) -> Vec<Reason> {
        let files = self.files.iter().filter(|(place, _)| place.root == Root::Project);
        let files = files.map(|(place, kind)| Reason { change: Some(*kind), ..Reason::new(ReasonKind::File, place) });
        let mut all: Vec<_> =
            self.methods.iter().map(|it| it.reason.clone()).chain(files).collect::<BTreeSet<_>>().into_iter().collect();
        all.sort_by_key(|reason| reason.kind == ReasonKind::Method && !reason.is_in_project());
        all
    }

    /// The tests of one configuration that the differences call for.
    pub fn recommend(&'a self, history: &History, limit: usize) -> Vec<Recommendation> {
        let (old_side, new_side) = (self.previous(), Side { between: self, build: self.in_use });
        let (mut old, mut new) = (Judge::new(&old_side, history), Judge::new(&new_side, history));
        let none = TestHistory::default();
        let recommended = self.in_use.tests_with(history).into_iter().filter_map(|(id, kind)| {
            let test = history.tests.get(id).unwrap_or(&none);
            let [before, now] = [self.previous, self.in_use].map(|build| Subject {
                command: build.tests.get(id).map(|test| test.1),
                environment: EnvironmentId::default(),
            });
            if test
                .records()
                .any(|(result, record)| old.holds(result.run, record, before) && new.holds(result.run, record, now))
            {
                return None;
            }
            let passed_before = test.records().find(|(result, record)| old.holds(result.run, record, before));
            let passed_now = test.records().find(|(result, record)| new.holds(result.run, record, now));
            let reasons = match (passed_before, passed_now) {
                (Some((result, record)), _) => new.reasons(result.run, record, now, limit),
                (_, Some((result, record))) => {
                    old.reasons(result.run, record, before, limit).into_iter().map(Reason::reversed).collect()
                }
                _ => explain(&mut new, test, now, limit),
            };
            Some(Recommendation { id: id.clone(), kind, reasons })
        });
        recommended.collect()
    }

    fn changed_below<'b>(&'b self, place: &'b Place, view: View) -> Option<(&'b Place, ChangeKind)> {
        if let Some((place, kind)) = self.files.get_key_value(place) {
            return (view != View::Existence || *kind != ChangeKind::Changed).then_some((place, *kind));
        }
        // Builds hold only files. A folder's entry comes or goes with the last file below it.
        let holds = |build: &Build, folder: &Place| {
            below(&build.files, folder).next().is_some() || build.files.contains_key(folder)
        };
        let differs = |folder: &Place| holds(self.previous, folder) != holds(self.in_use, folder);
        let mut inside = self
            .files
            .range::<&Place, _>(place..)
            .take_while(|(it, _)| it.starts_like(place))
            .filter(|(it, _)| it.is_within(place));
        let entry = |file: &Place| {
            Place::new(
                place.root,
                file.path().iter().take(place.path().iter().count() + 1).collect::<std::path::PathBuf>(),
            )
        };
        inside
            .find(|(file, _)| differs(&if view == View::Content { entry(file) } else { place.clone() }))
            .map(|(file, kind)| (*file, *kind))
    }

    /// A record knows a delivered file by where it was installed, and a build by its path within the delivery.
    fn as_delivered(&self, place: Place) -> Place {
        let builds = [self.previous, self.in_use].into_iter().filter(|build| build.header.delivered);
        let parts: Vec<_> = place.path().iter().collect();
        let mut tails = (0..parts.len())
            .map(|start| Place::new(Root::Project, parts[start..].iter().collect::<std::path::PathBuf>()));
        let origin = builds.clone().flat_map(|build| &build.origins).find(|origin| place.is_within(origin));
        let inside = origin
            .and_then(|origin| place.path().strip_prefix(origin.path()).ok())
            .map(|inside| Place::new(Root::Project, inside));
        inside
            .or_else(|| tails.find(|tail| builds.clone().any(|build| below(&build.files, tail).next().is_some())))
            .unwrap_or(place.clone())
    }

    fn any_matching(&self, paths: &Paths) -> bool {
        self.files.keys().any(|place| place.root == Root::Project && paths.matches(place.path()))
    }
}

fn below<'a>(files: &'a BTreeMap<Place, Digest>, folder: &'a Place) -> impl Iterator<Item = &'a Place> {
    files
        .range(folder..)
        .map(|(place, _)| place)
        .take_while(|it| it.starts_like(folder))
        .filter(|it| it.is_within(folder))
}

impl World for Side<'_> {
    fn manifest_id(&self, module: &ModuleTable) -> Option<Digest> {
        self.manifest(module).map(|manifest| manifest.id)
    }

    fn manifest(&self, module: &ModuleTable) -> Option<&Manifest> {
        self.build.module(&module.key).map(|module| &module.manifest)
    }

    /// Delivered programs say nothing of the test programs, except through the functions that both hold.
    fn changed_without_module(&self, method: MethodId) -> bool {
        !self.build.header.delivered || self.between.method_ids.contains(&method)
    }

    fn input_change(&self, input: &Input, recorded: Digest, _: Salt, _: EnvironmentId) -> Option<Reason> {
        let Between { previous, in_use, settings, files, .. } = self.between;
        let changed = |differs: bool| differs.then(|| Reason::input(input));
        // Whichever build a record was made on, the difference belongs to the other.
        let made_here = |place: &Place, view| view != View::Metadata && self.build.files.get(place) == Some(&recorded);
        match input {
            Input::Path(place, _) if place.is_matched_by(&settings.ignore.paths) => None,
            Input::Path(place, view) => {
                let place = self.between.as_delivered(place.tidied());
                let comparable = *view == View::Content && self.build.files.contains_key(&place);
                match self.between.changed_below(&place, *view) {
                    _ if made_here(&place, *view) => None,
                    Some((file, kind)) if *file == place => Some(Reason { change: Some(kind), ..Reason::input(input) }),
                    difference => changed(difference.is_some() || comparable),
                }
            }
            Input::WholeModule(key) => {
                changed(self.build.module(key).map_or(!self.build.header.delivered, |module| module.file != recorded))
            }
            Input::Declared(pattern) => changed(
                Paths::try_from(vec![pattern.clone()]).ok().is_none_or(|paths| self.between.any_matching(&paths)),
            ),
            Input::Service(address) => match settings.service_at(address) {
                Some(service) => changed(self.between.any_matching(&service.paths)),
                None => changed(!files.is_empty() || previous.header.content != in_use.header.content),
            },
            Input::RemoteRole => changed(true),
            Input::Suppliers | Input::Variable(_) | Input::VariableNames | Input::PathShape => None,
        }
    }
}
