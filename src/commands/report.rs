use super::{compare, status};
use crate::covered::Covered;
use crate::exit::Exit;
use crate::reporters::html;
use crate::selection;
use crate::ui;
use crate::workspace::Workspace;
use anyhow::{Result, anyhow};
use std::path::PathBuf;
use testimpact_schemas::report::SCHEMA;

#[derive(clap::Args)]
#[group(id = "report")]
pub struct Args {
    /// The folder to write index.html in
    #[arg(long, value_name = "DIR")]
    html: PathBuf,
    #[command(flatten)]
    compare: compare::Args,
}

pub fn run(args: &Args) -> Result<Exit> {
    let workspace = Workspace::open(&args.compare.build)?;
    let (current, recorded) = workspace.prepare()?;
    // The rest of the page is worth having when there is nothing to compare with.
    let comparison = match compare::of(&workspace, &args.compare) {
        Err(error) if args.compare.previous.is_none() && args.compare.in_use.is_none() => Err(error.to_string()),
        compared => Ok(compared?),
    };
    let entries = selection::entries(&current, &recorded);
    let page = html::Page {
        project: workspace.project.root.file_name().unwrap_or_default().display().to_string(),
        configuration: &workspace.configuration,
        comparison,
        plan: status::pairs(&workspace, &args.compare.build, &[])?.into_iter().map(|pair| pair.test).collect(),
        covered: Covered::new(&current, &recorded, &entries),
        entries: &entries,
        catalog: &recorded.catalog,
    };
    let path = args.html.join("index.html");
    std::fs::create_dir_all(&args.html)
        .and_then(|()| std::fs::write(&path, page.render()))
        .map_err(|error| anyhow!("cannot write {}: {error}", path.display()))?;
    say!("Wrote {}.", path.display());
    ui::json(&serde_json::json!({ "schema": SCHEMA, "files": [path.display().to_string()] }));
    Ok(Exit::Success)
}
