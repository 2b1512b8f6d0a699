//! From methods back to the tests that reach them.

use crate::compare::Recommendation;
use crate::diff::MethodChange;
use roaring::RoaringBitmap;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;
use testimpact_schemas::impact::{History, ModuleTable, Record, Tables};
use testimpact_schemas::labels::Described;
use testimpact_schemas::manifest::Manifest;
use testimpact_schemas::report::{ChangeKind, Reason};
use testimpact_schemas::{MethodId, Place, Stamp};

/// For each table of each run, the methods that some set of records reaches.
#[derive(Default)]
struct Reach(FxHashMap<(Stamp, u32), RoaringBitmap>);

impl Reach {
    pub fn add(&mut self, run: Stamp, record: &Record) {
        for (table, methods) in &record.methods {
            *self.0.entry((run, *table)).or_default() |= methods;
        }
    }

    pub fn tables<'a>(&'a self, history: &'a History) -> impl Iterator<Item = (&'a ModuleTable, &'a RoaringBitmap)> {
        let table = |tables: &'a Tables, index: u32| tables.modules.get(index as usize);
        self.0
            .iter()
            .filter_map(move |((run, index), methods)| Some((table(history.tables.get(run)?, *index)?, methods)))
    }
}

/// Which of `wanted` any test's newest record reaches, in any module.
pub fn reached_ids(history: &History, wanted: &FxHashSet<MethodId>) -> FxHashSet<MethodId> {
    let mut reach = Reach::default();
    for (result, record) in
        history.tests.values().filter(|_| !wanted.is_empty()).filter_map(|test| test.records().next())
    {
        reach.add(result.run, record);
    }
    let mut found = FxHashSet::default();
    for (module, bits) in reach.tables(history) {
        let methods = module.table.methods_once().unwrap_or_default();
        found
            .extend(bits.iter().filter_map(|bit| Some(methods.get(bit as usize)?.id)).filter(|id| wanted.contains(id)));
    }
    found
}

/// The project's own changed and added methods that no test's record reaches, in any of their instances.
pub fn unreached<'a>(
    changes: impl IntoIterator<Item = &'a MethodChange>,
    histories: impl IntoIterator<Item = &'a History>,
) -> Vec<Reason> {
    let own: Vec<_> = changes
        .into_iter()
        .filter(|it| it.reason.is_in_project() && it.reason.change != Some(ChangeKind::Removed))
        .collect();
    let wanted = own.iter().map(|change| change.id).collect();
    let reached: FxHashSet<_> = histories.into_iter().flat_map(|history| reached_ids(history, &wanted)).collect();
    let hit: BTreeSet<_> =
        own.iter().filter(|it| reached.contains(&it.id)).map(|it| (&it.reason.path, it.reason.line)).collect();
    let missed = own.iter().filter(|it| !hit.contains(&(&it.reason.path, it.reason.line)));
    missed.map(|change| change.reason.clone()).collect::<BTreeSet<_>>().into_iter().collect()
}

/// The methods for which `pick` has something to say, with that.
pub fn methods_where<'a, T>(
    manifests: impl IntoIterator<Item = &'a Manifest>,
    mut pick: impl FnMut(Described) -> Option<T>,
) -> Vec<(MethodId, T)> {
    let mut found = Vec::new();
    for manifest in manifests {
        let (methods, labels) = (manifest.table.methods_once().unwrap_or_default(), manifest.table.labels());
        found.extend(
            methods.iter().enumerate().filter_map(|(index, method)| Some((method.id, pick(labels.describe(index)?)?))),
        );
    }
    found
}

/// For each group of methods, the positions in `records` of those that reach any of them.
pub fn tests_by_group(
    groups: &[&[MethodId]],
    records: &[Option<(Stamp, &Record)>],
    history: &History,
) -> Vec<RoaringBitmap> {
    let group_of: FxHashMap<_, _> =
        groups.iter().enumerate().flat_map(|(group, ids)| ids.iter().map(move |id| (*id, group))).collect();
    let mut tables = FxHashMap::<(Stamp, u32), (RoaringBitmap, FxHashMap<u32, usize>)>::default();
    let mut tests = vec![RoaringBitmap::new(); groups.len()];
    for (test, (run, record)) in (0..).zip(records).filter_map(|(test, record)| Some((test, (*record)?))) {
        for (table, reached) in &record.methods {
            let (grouped, groups) = tables.entry((run, *table)).or_insert_with(|| {
                let methods = history
                    .tables
                    .get(&run)
                    .and_then(|tables| tables.modules.get(*table as usize)?.table.methods_once());
                let groups: FxHashMap<_, _> = (0..)
                    .zip(methods.unwrap_or_default())
                    .filter_map(|(bit, it)| Some((bit, *group_of.get(&it.id)?)))
                    .collect();
                (groups.keys().collect(), groups)
            });
            (&*grouped & reached).iter().for_each(|bit| _ = tests[groups[&bit]].insert(test));
        }
    }
    tests
}

pub enum Target {
    /// A method's whole name, or its last parts.
    Method(String),
    /// A file or folder. With a `line`, only the function there, which `starts_at` another line if that is known.
    File { place: Place, line: Option<u32>, starts_at: Option<u32> },
}

/// A name without its generic arguments, parameters or trait: `a::B::c` for `<a::B<T> as d::E>::c` and `a::B::c(int)`.
fn plain_name(name: &str) -> String {
    let qualified = name
        .strip_prefix('<')
        .and_then(|rest| Some((rest.split_once(" as ").or(rest.rsplit_once(">::"))?.0, rest.rsplit_once(">::")?.1)));
    let name = qualified.map_or(name.to_owned(), |(own_type, method)| format!("{own_type}::{method}"));
    let mut depth = 0;
    let outside = name.chars().take_while(|&c| c != '(').filter(|&c| {
        depth += i32::from(c == '<') - i32::from(c == '>');
        depth == 0 && c != '>'
    });
    outside.collect::<String>().replace("::::", "::").trim_end_matches(':').to_owned()
}

/// The tests whose newest record reaches `target`. `None` if there is no such method.
pub fn who_reaches(target: &Target, manifests: &[&Manifest], history: &History) -> Option<Vec<Recommendation>> {
    let mut methods = methods_where(manifests.iter().copied(), |method| {
        let is_target = match target {
            Target::Method(name) => {
                let ends_so = |whole: &str| {
                    whole
                        .strip_suffix(name.as_str())
                        .is_some_and(|before| before.is_empty() || before.ends_with([':', ' ']))
                };
                method.name.contains(name.rsplit("::").next().unwrap_or(name))
                    && (ends_so(method.name) || ends_so(&plain_name(method.name)))
            }
            Target::File { place, line, .. } => {
                method.file.is_some_and(|file| file.is_within(place)) && line.is_none_or(|line| method.line <= line)
            }
        };
        is_target.then(|| Reason::method(method, None))
    });
    match target {
        Target::Method(_) if methods.is_empty() => return None,
        // `add` means the project's own, not every `add` of the standard library.
        Target::Method(_) if methods.iter().any(|(_, it)| it.is_in_project()) => {
            methods.retain(|(_, it)| it.is_in_project())
        }
        Target::File { line: Some(_), starts_at, .. } => {
            let functions =
                methods.iter().filter(|(_, it)| !it.name.contains("{closure") && !it.name.contains("{lambda"));
            let start = starts_at.or(functions.filter_map(|(_, it)| it.line).max());
            methods.retain(|(_, it)| it.line >= start);
        }
        _ => {}
    }
    let methods: FxHashMap<_, _> = methods.into_iter().collect();
    let mut in_tables = FxHashMap::<(Stamp, Option<u32>), Vec<(u32, Reason)>>::default();
    let found = history.tests.iter().filter_map(|(id, test)| {
        let (result, record) = test.records().next()?;
        let tables = history.tables.get(&result.run)?;
        let mut reasons = BTreeSet::new();
        for (table, bits) in
            record.methods.iter().map(|(table, bits)| (Some(*table), bits)).chain([(None, &record.inputs)])
        {
            let entries = in_tables.entry((result.run, table)).or_insert_with(|| match (table, target) {
                (Some(table), _) => {
                    let all = tables
                        .modules
                        .get(table as usize)
                        .and_then(|module| module.table.methods_once())
                        .unwrap_or_default();
                    (0..).zip(all).filter_map(|(bit, method)| Some((bit, methods.get(&method.id)?.clone()))).collect()
                }
                (None, Target::File { place, line: None, .. }) => {
                    let inputs = (0..).zip(tables.inputs.get().into_iter().flatten());
                    let inside =
                        inputs.filter(|(_, (input, _))| input.place().is_some_and(|it| it.tidied().is_within(place)));
                    inside.map(|(bit, (input, _))| (bit, Reason { change: None, ..Reason::input(input) })).collect()
                }
                (None, _) => Vec::new(),
            });
            reasons.extend(
                entries.iter().filter(|(bit, _)| bits.contains(*bit)).take(20).map(|(_, reason)| reason.clone()),
            );
        }
        (!reasons.is_empty()).then(|| Recommendation {
            id: id.clone(),
            kind: result.kind,
            reasons: reasons.into_iter().take(20).collect(),
        })
    });
    Some(found.collect())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_method_can_be_named_as_people_write_it() {
        for name in ["<a::B<T> as d::E>::c", "<a::B<u8>>::c", "a::B<T>::c", "a::B::c::<u8>", "a::B<int>::c(int) const"]
        {
            assert_eq!(super::plain_name(name), "a::B::c", "{name}");
        }
    }
}
