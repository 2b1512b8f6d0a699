use crate::args::BuildArgs;
use crate::exit::Exit;
use crate::ui::{self, BAD, GOOD, WARY};
use crate::workspace::Workspace;
use anyhow::Result;
use std::process::Command;
use testimpact_collector::self_test;
use testimpact_harness::System;
use testimpact_recommender::git::Git;
use testimpact_schemas::report::{Check, Diagnosis, Level, SCHEMA};
use testimpact_store::{Kind, Scope};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    build: BuildArgs,
}

fn check(name: &str, level: Level, message: impl ToString) -> Check {
    Check { name: name.to_owned(), ok: level == Level::Note, level, message: message.to_string() }
}

pub fn run(args: &Args) -> Result<Exit> {
    let mut checks = machine();
    match Workspace::open(&args.build) {
        Ok(workspace) => checks.extend(project(&workspace)),
        Err(error) => checks.push(check("project", Level::Error, error)),
    }
    for Check { name, level, message, .. } in &checks {
        let (ink, word) = [(GOOD, "ok"), (WARY, "warning"), (BAD, "problem")][*level as usize];
        say!("{ink}{word:7}{ink:#} {name:11} {}", message.replace('\n', &format!("\n{:20}", "")));
    }
    let problems = checks.iter().filter(|check| check.level == Level::Error).count();
    ui::json(&Diagnosis { schema: SCHEMA, checks });
    anyhow::ensure!(problems == 0, "found {}", ui::count(problems, "problem"));
    Ok(Exit::Success)
}

fn machine() -> Vec<Check> {
    let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
    let mut checks = vec![check("system", Level::Note, format!("x86-64 Linux {kernel}"))];
    checks.push(match self_test() {
        Ok(()) => check("observation", Level::Note, "system calls can be observed, and probes mapped into programs"),
        Err(why) => check("observation", Level::Error, why),
    });
    checks
}

fn project(workspace: &Workspace) -> Vec<Check> {
    let project = &workspace.project;
    let (system, tools): (_, &[&str]) = match project.system {
        System::Cargo => ("Cargo", &["cargo"]),
        System::CMake => ("CMake", &["cmake", "ctest"]),
        System::Custom => ("testimpact.toml", &[]),
    };
    let mut checks = vec![check(
        "project",
        Level::Note,
        format!("{} ({system}, configuration {})", project.root.display(), workspace.configuration),
    )];
    checks.extend(tools.iter().map(|tool| match Command::new(tool).arg("--version").output() {
        Ok(output) => {
            check(tool, Level::Note, String::from_utf8_lossy(&output.stdout).lines().next().unwrap_or_default())
        }
        Err(error) => check(tool, Level::Error, format!("cannot run it: {error}. Install it, or put it on PATH")),
    }));
    checks.push(match Git::open(&project.root) {
        Ok(git) if git.is_shallow() => check(
            "git",
            Level::Warning,
            "the clone is shallow, so --since and compare may need `git fetch --unshallow`",
        ),
        Ok(_) => check("git", Level::Note, "--since and work items can use the history"),
        Err(error) => check("git", Level::Warning, format!("{error}; all but --since and work items works without")),
    });
    let folder = &workspace.store.folder;
    let existing = folder.ancestors().find(|it| it.exists()).unwrap_or(folder);
    checks.push(match (workspace.load(Scope::None), rustix::fs::access(existing, rustix::fs::Access::WRITE_OK)) {
        (Err(error), _) => check("store", Level::Error, error),
        (_, Err(error)) => check(
            "store",
            Level::Error,
            format!("cannot write to {}: {error}. Mend that, or set TESTIMPACT_DIR", existing.display()),
        ),
        (Ok(contents), _) => {
            let runs = contents.catalog.files.iter().filter(|name| name.kind == Kind::Impact).count();
            check("store", Level::Note, format!("{} holds {}", folder.display(), ui::count(runs, "impact file")))
        }
    });
    checks
}
