//! The functions of the project's own source, for coverage: also those that are in no program, and without test code.

use crate::edits::rust_sources;
use crate::inputs::Inputs;
use rayon::prelude::*;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use testimpact_binary::{defined_functions, map_file};
use testimpact_harness::cargo::outline::Outline;
use testimpact_schemas::{MethodId, Place, Root};

pub struct OwnFunction {
    pub file: Place,
    pub name: String,
    /// Line 0 if it is not known.
    pub lines: RangeInclusive<u32>,
    /// Its instances and closures, in any module.
    pub methods: Vec<MethodId>,
    is_test_code: bool,
}

/// Goes by the names that Cargo gives a meaning, and that C and C++ projects use by custom.
fn is_test_file(file: &Place) -> bool {
    let is_rust = file.path().extension() == Some("rs".as_ref());
    let folders = file.path().parent().into_iter().flatten().take_while(|folder| !is_rust || *folder != "src");
    let stem = file.path().file_stem().unwrap_or_default().to_string_lossy().to_lowercase();
    folders.into_iter().any(|folder| {
        ["test", "tests", "unittest", "unittests", "benches", "examples"].iter().any(|name| folder == *name)
    }) || (!is_rust
        && (stem == "test"
            || stem.starts_with("test_")
            || ["_test", "_tests", "_unittest"].iter().any(|end| stem.ends_with(end))))
}

/// Sorted by file and line.
pub fn own_functions(inputs: &Inputs, libraries: &[PathBuf]) -> Vec<OwnFunction> {
    let (modules, roots) = (inputs.modules.all(), inputs.roots());
    let sources = rust_sources(
        inputs,
        modules.iter().map(|module| module.path.as_path()).chain(libraries.iter().map(AsRef::as_ref)),
    );
    let outline = |file: Place| {
        let text = std::fs::read_to_string(roots.resolve(&file)).ok()?;
        Some((file, (Outline::of(&text)?, text)))
    };
    let outlines: BTreeMap<_, _> = sources.into_par_iter().filter_map(outline).collect();
    let mut test_modules = Vec::new();
    let mut files = BTreeMap::<Place, Vec<OwnFunction>>::new();
    for (file, (outline, _)) in &outlines {
        let folders = [file.path().with_extension(""), file.path().parent().unwrap_or("".as_ref()).to_owned()];
        let is_root = ["lib.rs", "main.rs", "mod.rs"].iter().any(|name| file.path().ends_with(name));
        test_modules.extend(outline.test_modules.iter().map(|module| folders[usize::from(is_root)].join(module)));
        let declared = outline.functions.iter().map(|it| OwnFunction {
            file: file.clone(),
            name: it.name.clone(),
            lines: it.lines.clone(),
            methods: Vec::new(),
            is_test_code: it.is_test_code,
        });
        files.insert(file.clone(), declared.collect());
    }

    let mut linked = BTreeSet::new();
    for manifest in modules.iter().filter_map(|module| module.manifest()) {
        let (methods, labels) = (manifest.table.methods_once().unwrap_or_default(), manifest.table.labels());
        for (method, label) in
            methods.iter().enumerate().filter_map(|(index, method)| Some((method, labels.describe(index)?)))
        {
            linked.extend(outlines.is_empty().then(|| label.name.to_owned()));
            let Some(file) = label.file.filter(|file| file.root == Root::Project) else { continue };
            let functions = files.entry(file.clone()).or_default();
            match functions.iter_mut().filter(|it| it.lines.contains(&label.line)).max_by_key(|it| *it.lines.start()) {
                Some(function) => function.methods.push(method.id),
                None => {
                    // A macro made it, or it is not Rust. What the compiler makes up is nobody's code to test.
                    let line = outlines
                        .get(file)
                        .and_then(|(_, text)| text.lines().nth((label.line as usize).checked_sub(1)?));
                    let is_made_up = line.is_some_and(|line| !line.contains("fn "))
                        || label.name.starts_with("_GLOBAL__")
                        || label.name.starts_with("__static_init");
                    let is_test_code =
                        is_made_up || ["::tests::", "::test::", "_Test::"].iter().any(|part| label.name.contains(part));
                    functions.push(OwnFunction {
                        file: file.clone(),
                        name: label.name.to_owned(),
                        lines: label.line..=label.line,
                        methods: vec![method.id],
                        is_test_code,
                    });
                }
            }
        }
    }
    for (file, name) in unlinked(inputs).into_iter().filter(|(_, name)| outlines.is_empty() && !linked.contains(name)) {
        files.entry(file.clone()).or_default().push(OwnFunction {
            file,
            name,
            lines: 0..=0,
            methods: Vec::new(),
            is_test_code: false,
        });
    }
    files.retain(|file, _| {
        !is_test_file(file) && !test_modules.iter().any(|module| file.path().with_extension("").starts_with(module))
    });
    let mut all: Vec<_> = files.into_values().flatten().filter(|function| !function.is_test_code).collect();
    all.sort_by(|a, b| (&a.file, a.lines.start(), &a.name).cmp(&(&b.file, b.lines.start(), &b.name)));
    all
}

/// The functions in CMake's object files, each with its source: `src/CMakeFiles/x.dir/a/b.c.o` is from `src/a/b.c`.
fn unlinked(inputs: &Inputs) -> BTreeSet<(Place, String)> {
    let (build, project) = (inputs.roots().folder(Root::Build), inputs.roots().folder(Root::Project));
    let source_of = |object: &Path| {
        let parts: Vec<_> =
            object.strip_prefix(build).ok().filter(|it| it.extension() == Some("o".as_ref()))?.iter().collect();
        let at = parts.iter().position(|part| *part == "CMakeFiles")?;
        let source = parts[..at]
            .iter()
            .chain(parts.get(at + 2..)?)
            .map(|part| if *part == "__" { "..".as_ref() } else { *part });
        Some(project.join(source.collect::<PathBuf>().with_extension(""))).filter(|source| source.is_file())
    };
    let objects = if build.join("CMakeCache.txt").exists() { inputs.walk(build, false) } else { Vec::new() };
    let defined = objects.iter().filter_map(|object| {
        let file = inputs.roots().place(&source_of(object)?).tidied();
        Some(
            defined_functions(&map_file(&std::fs::File::open(object).ok()?).ok()?)
                .into_iter()
                .map(move |name| (file.clone(), name)),
        )
    });
    defined.flatten().collect()
}
