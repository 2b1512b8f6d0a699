use crate::args::BuildArgs;
use crate::exit::{Exit, unknown};
use crate::known::Known;
use crate::ui;
use crate::workspace::Workspace;
use anyhow::Result;
use std::collections::BTreeSet;
use testimpact_recommender::{Target, who_reaches};
use testimpact_schemas::report::{SCHEMA, Test, TestList};

#[derive(clap::Args)]
pub struct Args {
    /// A method's name or its end, a source or data file, or FILE:LINE
    #[arg(value_name = "METHOD|FILE[:LINE]")]
    subject: String,
    #[command(flatten)]
    build: BuildArgs,
}

pub fn run(args: &Args) -> Result<Exit> {
    let workspace = Workspace::open(&args.build)?;
    let (current, recorded) = workspace.prepare()?;
    let (path, line) = match args.subject.rsplit_once(':').and_then(|(path, line)| Some((path, line.parse().ok()?))) {
        Some((path, line)) => (path, Some(line)),
        None => (args.subject.as_str(), None),
    };
    let file = [&workspace.project.folder, &workspace.project.root]
        .into_iter()
        .map(|base| base.join(path))
        .find(|file| file.exists());
    let target = match file.as_ref().map(|file| current.inputs.roots().place(file).tidied()) {
        Some(place) => {
            let source = file
                .filter(|file| line.is_some() && file.extension() == Some("rs".as_ref()))
                .and_then(|file| std::fs::read_to_string(file).ok());
            let outline = source.and_then(|source| testimpact_harness::cargo::outline::Outline::of(&source));
            let around = outline
                .zip(line)
                .and_then(|(outline, line)| outline.functions.into_iter().rfind(|it| it.lines.contains(&line)));
            Target::File { place, line, starts_at: around.map(|function| *function.lines.start()) }
        }
        None => Target::Method(args.subject.clone()),
    };
    let modules = current.inputs.modules.all();
    let manifests: Vec<_> = modules.iter().filter_map(|module| module.manifest()).collect();
    let Some(mut found) = who_reaches(&target, &manifests, &recorded.history) else {
        let labels: Vec<_> = manifests.iter().map(|manifest| manifest.table.labels()).collect();
        let methods = labels.iter().flat_map(|labels| labels.described()).filter(|method| method.file.is_some());
        let names: BTreeSet<_> = methods.map(|method| method.name).collect();
        let mut error = unknown("method or file", &args.subject, names);
        error.0 += "\nA function that no test program calls, or that was inlined, is in no program; `coverage` lists those too.";
        return Err(error.into());
    };
    let live: BTreeSet<_> = current.tests.tests.iter().map(|test| &test.id).collect();
    let known = Known::of(&workspace.store, &workspace.configuration).map(|known| known.tests).unwrap_or_default();
    let built: BTreeSet<_> = live.iter().map(|id| &id.suite).collect();
    found.retain(|it| {
        it.id.is_external() || live.contains(&it.id) || (known.contains_key(&it.id) && !built.contains(&it.id.suite))
    });

    let tests: Vec<_> =
        found.into_iter().map(|it| Test::new(&it.id, it.kind, &workspace.configuration, it.reasons)).collect();
    tests.iter().for_each(|test| {
        if ui::style().verbose { super::select::describe(test, &test.id) } else { say!("{}", test.id) }
    });
    if tests.is_empty() {
        ui::note(format_args!("no recorded test reaches {}", args.subject));
    }
    ui::json(&TestList { schema: SCHEMA, tests });
    Ok(Exit::Success)
}
