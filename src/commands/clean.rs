use crate::args::BuildArgs;
use crate::exit::Exit;
use crate::ui;
use crate::workspace::Workspace;
use anyhow::Result;
use testimpact_schemas::report::SCHEMA;

pub fn run() -> Result<Exit> {
    let removed = Workspace::open(&BuildArgs::default())?.store.clean()?;
    if !ui::style().quiet {
        say!(
            "Removed {}, so every test runs next time. The test plan and named builds stay.",
            ui::count(removed, "impact file")
        );
    }
    ui::json(&serde_json::json!({ "schema": SCHEMA, "removed": removed }));
    Ok(Exit::Success)
}
