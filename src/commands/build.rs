use super::compare::{self, Side};
use crate::args::BuildArgs;
use crate::builds;
use crate::exit::{Exit, Usage, unknown};
use crate::known::Known;
use crate::ui::{self, FAINT, STRONG};
use crate::workspace::Workspace;
use anyhow::Result;
use std::path::PathBuf;
use testimpact_harness::BuildOptions;
use testimpact_schemas::build::{Build, BuildHeader};
use testimpact_schemas::plan::Change;
use testimpact_schemas::report::{BuildDetails, BuildList, BuildSummary, SCHEMA};
use testimpact_store::{Catalog, Scope};

/// The name that `build use` takes to go back to the working tree.
pub const WORKING_TREE: &str = ".";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Snapshot the project's build, in each configuration that has run, or the given programs and folders
    Add {
        /// What to call it
        name: String,
        /// Delivered programs, libraries and folders
        #[arg(value_name = "PATH")]
        paths: Vec<PathBuf>,
        #[command(flatten)]
        build: Box<BuildArgs>,
    },
    /// List the builds, oldest first
    List,
    /// Show a build's commit, and its changed methods and impacted tests against the build before it
    Show {
        /// The build
        name: String,
    },
    /// Choose the build in use
    Use {
        /// The build, or `.` for the working tree
        name: String,
    },
}

pub fn run(command: &Command) -> Result<Exit> {
    let workspace = match command {
        Command::Add { build, paths, .. } if !paths.is_empty() => Workspace::open_anywhere(build)?,
        Command::Add { build, .. } => Workspace::open(build)?,
        _ => Workspace::open(&BuildArgs::default())?,
    };
    let catalog = workspace.load(Scope::None)?.catalog;
    match command {
        Command::Add { name, paths, build } => add(&workspace, &catalog, name, paths, build)?,
        Command::List => list(&catalog),
        Command::Show { name } => show(&workspace, &catalog, name)?,
        Command::Use { name } => {
            let name = (name != WORKING_TREE).then(|| named(&catalog, name)).transpose()?;
            workspace.store.add_change(Change::UseBuild(name.map(str::to_owned)))?;
            say!("The build in use is {}.", name.unwrap_or("the working tree"));
            ui::json(&BuildList { schema: SCHEMA, builds: summaries(&workspace.load(Scope::None)?.catalog) });
        }
    }
    Ok(Exit::Success)
}

pub fn named<'a>(catalog: &Catalog, name: &'a str) -> Result<&'a str, Usage> {
    let names = catalog.build_names();
    if names.contains(&name) { Ok(name) } else { Err(unknown("build", name, names)) }
}

fn add(workspace: &Workspace, catalog: &Catalog, name: &str, paths: &[PathBuf], args: &BuildArgs) -> Result<()> {
    if name.trim().is_empty() || name == WORKING_TREE || name.contains(char::is_control) {
        return Err(Usage(format!("{name:?} cannot be a build's name")).into());
    }
    let real =
        |path: &PathBuf| path.canonicalize().map_err(|error| Usage(format!("cannot open {}: {error}", path.display())));
    let paths = paths.iter().map(real).collect::<Result<Vec<_>, _>>()?;
    let of_project = |workspace: &Workspace| -> Result<Build> {
        let current = workspace.build()?;
        workspace.add_programs(&current)?;
        Ok(builds::of_working_tree(workspace, &current, Some(name)))
    };
    let mut taken =
        vec![if paths.is_empty() { of_project(workspace)? } else { builds::of_delivered(workspace, name, &paths) }];
    if taken[0].modules.is_empty() && taken[0].files.is_empty() {
        return Err(Usage("there are no programs or files to take".into()).into());
    }
    if paths.is_empty() && !args.picks_configuration() {
        // Configurations that differ only in name share one snapshot.
        let unnamed =
            |options: &BuildOptions| workspace.project.configuration(&BuildOptions { name: None, ..options.clone() });
        let differs = |known: &Known| {
            unnamed(&known.options) != unnamed(&workspace.options)
                && catalog.configurations.contains(&known.configuration)
        };
        for known in Known::all(&workspace.store).iter().filter(|known| differs(known)) {
            match of_project(&workspace.like(known)) {
                Ok(build) => taken.push(build),
                Err(error) => {
                    ui::warn(format_args!("configuration {} is left out of the build: {error}", known.configuration))
                }
            }
        }
    }
    let mut new = Vec::new();
    for build in &taken {
        let header = &build.header;
        match catalog.named_build(name, &header.configuration).filter(|old| old.configuration == header.configuration) {
            Some(old) if old.content == header.content && workspace.store.build(catalog, old)?.files == build.files => {
            }
            Some(_) => {
                return Err(
                    Usage(format!("there is already a different build named `{name}`; choose another name")).into()
                );
            }
            None => new.push(build),
        }
    }
    for build in new {
        workspace.store.add_build(build)?;
    }
    for build in &taken {
        let (modules, files) = (ui::count(build.modules.len(), "program"), ui::count(build.files.len(), "file"));
        say!(
            "Build {STRONG}{name}{STRONG:#} [{}] has {modules} and {files}{}.",
            build.header.configuration,
            commit_note(&build.header)
        );
    }
    ui::json(&BuildList { schema: SCHEMA, builds: summaries(&workspace.load(Scope::None)?.catalog) });
    Ok(())
}

fn commit_note(header: &BuildHeader) -> String {
    let state = if header.clean || header.delivered { "" } else { " with uncommitted changes" };
    header.commit.as_ref().map_or(String::new(), |commit| format!(", at commit {commit:.9}{state}"))
}

fn summaries(catalog: &Catalog) -> Vec<BuildSummary> {
    let summary = |name: &str| {
        let parts: Vec<_> = catalog.builds.iter().filter(|build| build.name.as_deref() == Some(name)).collect();
        BuildSummary {
            name: name.to_owned(),
            commit: parts[0].commit.clone(),
            clean: parts[0].clean,
            delivered: parts[0].delivered,
            in_use: catalog.in_use() == Some(name),
            configurations: parts.iter().map(|build| build.configuration.clone()).collect(),
        }
    };
    catalog.build_names().into_iter().map(summary).collect()
}

fn list(catalog: &Catalog) {
    let builds = summaries(catalog);
    for build in &builds {
        let configurations: Vec<_> = build.configurations.iter().map(ToString::to_string).collect();
        let origin = if build.delivered { "delivered".to_owned() } else { configurations.join(", ") };
        let mark = if build.in_use { "*" } else { " " };
        say!(
            "{mark} {STRONG}{:12}{STRONG:#} {:9.9} {FAINT}{origin}{FAINT:#}{}",
            build.name,
            build.commit.as_deref().unwrap_or("-"),
            if build.in_use { "  (in use)" } else { "" }
        );
    }
    if builds.is_empty() {
        ui::note("there is no build yet; `testimpact build add NAME` takes one");
    }
    ui::json(&BuildList { schema: SCHEMA, builds });
}

fn show(workspace: &Workspace, catalog: &Catalog, name: &str) -> Result<()> {
    named(catalog, name)?;
    let mut builds = summaries(catalog);
    let position = builds.iter().position(|build| build.name == name).unwrap_or_default();
    let previous = position.checked_sub(1).map(|before| Side::Named(builds[before].name.clone()));
    let comparison = previous
        .map(|previous| compare::compare(workspace, &previous, &Side::Named(name.to_owned()), false))
        .transpose()?;
    say!(
        "{STRONG}Build {name}{STRONG:#}{}",
        catalog.named_build(name, &workspace.configuration).map(commit_note).unwrap_or_default()
    );
    match &comparison {
        Some(comparison) => compare::describe(comparison),
        None => say!("It is the first build, so there is nothing to compare it with."),
    }
    ui::json(&BuildDetails { build: builds.swap_remove(position), comparison });
    Ok(())
}
