//! `push`, `pull` and `import`.

use crate::args::{BuildArgs, RemoteArgs};
use crate::builds;
use crate::exit::{Exit, Usage};
use crate::ui;
use crate::workspace::Workspace;
use anyhow::{Result, bail};
use indicatif::ProgressBar;
use std::path::{Path, PathBuf};
use std::time::Duration;
use testimpact_recommender::git::Git;
use testimpact_schemas::file;
use testimpact_schemas::impact::ImpactFile;
use testimpact_schemas::report::SCHEMA;
use testimpact_store::remote::{Address, Remote, RemoteError, Transfer, Wanted};
use testimpact_store::{Kind, StoreError};

/// How far back a pull looks for a commit that somebody pushed from.
const ANCESTORS: usize = 36;
const LIMIT_FOR_RUN: Duration = Duration::from_secs(20);
const LIMIT: Duration = Duration::from_secs(600);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    remote: RemoteArgs,
    #[command(flatten)]
    build: BuildArgs,
}

#[derive(clap::Args)]
pub struct ImportArgs {
    /// Impact files, or folders that hold them, such as another checkout's .testimpact
    #[arg(value_name = "PATH", required = true)]
    paths: Vec<PathBuf>,
}

/// `None` if no remote is configured.
fn open(workspace: &Workspace, args: &RemoteArgs, creates: bool) -> Option<Result<Remote, RemoteError>> {
    let given = args.remote.as_deref().map(|url| (url, &workspace.project.folder));
    let (url, base) = given
        .or(workspace.settings.remote.as_deref().map(|url| (url, &workspace.project.root)))
        .filter(|(url, _)| !url.is_empty())?;
    Some(Remote::open(&Address { url, base, instance_credentials: workspace.settings.instance_credentials }, creates))
}

fn pull_from(
    remote: &Remote,
    workspace: &Workspace,
    only_own: bool,
    builds: bool,
    limit: Duration,
    bar: &ProgressBar,
) -> Result<Transfer, RemoteError> {
    let commits = Git::open(&workspace.project.root).and_then(|git| git.ancestors(ANCESTORS)).unwrap_or_default();
    let wanted = Wanted { commits: &commits, configuration: only_own.then_some(&workspace.configuration), builds };
    remote.pull(&workspace.store, &wanted, limit, &|done, all| ui::advance(bar, done, all))
}

/// Pulls for a run, which goes on whatever happens: without the records it only runs more.
pub fn pull_quietly(workspace: &Workspace, args: &RemoteArgs, builds: bool) {
    let limit = args.remote_timeout.map_or(LIMIT_FOR_RUN, |it| it.0);
    match open(workspace, args, false)
        .map(|remote| pull_from(&remote?, workspace, true, builds, limit, &ProgressBar::hidden()))
    {
        Some(Err(error)) => ui::warn(format_args!("going on with the records that are here, as {error}")),
        Some(Ok(transfer)) => transfer.damaged.iter().for_each(ui::warn),
        None => {}
    }
}

pub fn transfer(args: &Args, pushes: bool) -> Result<Exit> {
    let workspace = Workspace::open_anywhere(&args.build)?;
    let remote = match open(&workspace, &args.remote, pushes) {
        None => bail!(Usage(
            "there is no remote; give --remote URL, or set TESTIMPACT_REMOTE or `remote` in testimpact.toml".into()
        )),
        Some(Err(error @ RemoteError::Address(_))) => bail!(Usage(error.to_string())),
        Some(remote) => remote?,
    };
    let (limit, bar) = (args.remote.remote_timeout.map_or(LIMIT, |it| it.0), ui::progress_bar(0));
    let transfer = if pushes {
        remote.push(&workspace.store, builds::head(&workspace).as_deref(), limit, &|done, all| {
            ui::advance(&bar, done, all)
        })
    } else {
        pull_from(&remote, &workspace, args.build.picks_configuration(), true, limit, &bar)
    };
    bar.finish_and_clear();
    conclude(if pushes { "Pushed" } else { "Pulled" }, &transfer?, !pushes)
}

fn conclude(verb: &str, transfer: &Transfer, damage_fails: bool) -> Result<Exit> {
    transfer.damaged.iter().for_each(ui::warn);
    if !ui::style().quiet {
        say!("{verb} {} ({:.1} MB).", ui::count(transfer.files, "new file"), transfer.bytes as f64 / 1e6);
    }
    ui::json(
        &serde_json::json!({ "schema": SCHEMA, "files": transfer.files, "bytes": transfer.bytes, "damaged": transfer.damaged }),
    );
    if damage_fails && !transfer.damaged.is_empty() {
        bail!("{} could not be used, and the rest was taken", ui::count(transfer.damaged.len(), "file"));
    }
    Ok(Exit::Success)
}

/// The files at or below `path`, but for those that a store has set aside.
fn files_below(path: &Path, found: &mut Vec<PathBuf>) {
    match path.read_dir() {
        Ok(entries) => entries
            .flatten()
            .filter(|it| it.file_name() != "damaged" && !it.path().is_symlink())
            .for_each(|it| files_below(&it.path(), found)),
        Err(_) => found.push(path.to_owned()),
    }
}

pub fn import(args: &ImportArgs) -> Result<Exit> {
    let store = Workspace::open_anywhere(&BuildArgs::default())?.store;
    let kind_of = |path: &Path| Kind::ALL.into_iter().find(|kind| path.extension() == Some(kind.extension().as_ref()));
    let mut paths = Vec::new();
    for given in &args.paths {
        let before = paths.len();
        given.metadata().map_err(|error| Usage(format!("cannot open {}: {error}", given.display())))?;
        files_below(given, &mut paths);
        if !paths[before..].iter().any(|path| kind_of(path).is_some()) {
            bail!(Usage(format!("there is no .impact, .plan or .build file in {}", given.display())));
        }
    }
    // Parts come after the runs that they belong to.
    paths.sort_by_key(|path| path.parent().is_some_and(|folder| folder.ends_with("parts")));
    let mut transfer = Transfer::default();
    for path in paths {
        let is_output = path.parent().is_some_and(|folder| folder.ends_with("outputs"));
        let take = |bytes: Vec<u8>| -> Result<bool, StoreError> {
            let Some(kind) = kind_of(&path) else { return store.accept_output(&bytes).map(|()| false) };
            let part = file::unseal::<ImpactFile>(&bytes).ok().filter(|impact| impact.run.label.is_some());
            match part.as_ref().map(|part| Ok::<_, StoreError>((store.join(part)?, part))).transpose()? {
                Some((Some(joined), _)) => Ok(joined > 0),
                Some((None, part)) if part.is_of_role() => {
                    let label = part.run.label.as_deref().unwrap_or_default();
                    ui::warn(format_args!(
                        "{} belongs to run `{label}`, which has no results here; import it after those",
                        path.display()
                    ));
                    Ok(false)
                }
                _ => store.accept(kind, &bytes, &path),
            }
        };
        if kind_of(&path).is_some() || is_output {
            let size = path.metadata().map_or(0, |metadata| metadata.len());
            match file::read_bytes(&path)
                .map_err(|source| StoreError::File { path: path.clone(), source })
                .and_then(take)
            {
                Ok(true) => (transfer.files, transfer.bytes) = (transfer.files + 1, transfer.bytes + size),
                Ok(false) => {}
                Err(error @ StoreError::File { .. }) => transfer.damaged.push(error.to_string()),
                Err(error) => return Err(error.into()),
            }
        }
    }
    conclude("Imported", &transfer, true)
}
