//! The project's git history, through git2. Nothing here writes to the repository.

use git2::{ObjectType, Oid, Repository};
use regex::Regex;
use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use testimpact_schemas::report::WorkItem;
use testimpact_schemas::settings::WorkItems;

/// `#12`, `AB#12` and `PROJ-12`. What precedes one must not make it part of a word, a path or an HTML entity.
const USUAL_ITEMS: &str = r"(?:^|[^\w&/#-])((?:AB)?#\d+|[A-Z][A-Z0-9]+-\d+)\b";
const NOT_ITEMS: [&str; 10] = ["UTF-", "SHA-", "ISO-", "RFC-", "CVE-", "CRC-", "AES-", "IEEE-", "X86-", "AVX-"];

#[derive(Debug, thiserror::Error)]
pub enum GitError {
    #[error("the project is not in a git repository")]
    NoRepository,
    #[error("the repository has no commit yet")]
    NoCommit,
    #[error("git knows no revision `{revision}`; {}", remedy(*.shallow))]
    Unknown { revision: String, shallow: bool },
    #[error("`{revision}` and HEAD have no commit in common here; {}", remedy(*.shallow))]
    Unrelated { revision: String, shallow: bool },
    #[error("git failed: {}", .0.message())]
    Git(#[from] git2::Error),
    #[error("cannot write a copy of the commit: {0}")]
    Io(#[from] std::io::Error),
}

fn remedy(shallow: bool) -> &'static str {
    if shallow {
        "this clone is shallow, so run `git fetch --unshallow`, or clone with the full history"
    } else {
        "check its spelling, or run `git fetch`"
    }
}

/// The files that differ from a commit, relative to the repository.
#[derive(Debug, Default)]
pub struct ChangedFiles {
    pub committed: BTreeSet<PathBuf>,
    pub modified: BTreeSet<PathBuf>,
    pub untracked: BTreeSet<PathBuf>,
}

pub struct Git {
    repository: Repository,
    /// The project's folder within the work tree.
    pub prefix: PathBuf,
}

impl Git {
    pub fn open(project: &Path) -> Result<Git, GitError> {
        let repository = Repository::discover(project).map_err(|_| GitError::NoRepository)?;
        let top = repository.workdir().and_then(|top| top.canonicalize().ok()).ok_or(GitError::NoRepository)?;
        let prefix = project.strip_prefix(top).map_err(|_| GitError::NoRepository)?.to_owned();
        Ok(Git { repository, prefix })
    }

    pub fn head(&self) -> Result<String, GitError> {
        let head = self.repository.head().and_then(|head| head.peel_to_commit()).map_err(|_| GitError::NoCommit)?;
        Ok(head.id().to_string())
    }

    pub fn is_shallow(&self) -> bool {
        self.repository.is_shallow()
    }

    pub fn commit(&self, revision: &str) -> Result<String, GitError> {
        self.head()?;
        let commit = self.repository.revparse_single(revision).and_then(|object| object.peel_to_commit());
        let unknown = |_| GitError::Unknown { revision: revision.to_owned(), shallow: self.is_shallow() };
        Ok(commit.map_err(unknown)?.id().to_string())
    }

    /// The head commit and the newest of those before it.
    pub fn ancestors(&self, most: usize) -> Result<Vec<String>, GitError> {
        let mut walk = self.repository.revwalk()?;
        walk.push_head()?;
        Ok(walk.map_while(Result::ok).take(most).map(|id| id.to_string()).collect())
    }

    /// A file of the project as it was in a commit.
    pub fn text_at(&self, commit: &str, path: &Path) -> Option<String> {
        let entry = self
            .repository
            .find_commit(commit.parse().ok()?)
            .ok()?
            .tree()
            .ok()?
            .get_path(&self.prefix.join(path))
            .ok()?;
        String::from_utf8(self.repository.find_blob(entry.id()).ok()?.content().to_vec()).ok()
    }

    pub fn merge_base(&self, revision: &str) -> Result<String, GitError> {
        let base = self.repository.merge_base(self.commit(revision)?.parse()?, self.head()?.parse()?);
        Ok(base
            .map_err(|_| GitError::Unrelated { revision: revision.to_owned(), shallow: self.is_shallow() })?
            .to_string())
    }

    /// Fails for an index that libgit2 cannot read, such as a split or sparse one.
    pub fn changed_files(&self, base: &str) -> Result<ChangedFiles, GitError> {
        let tree = |commit: &str| self.repository.find_commit(commit.parse()?)?.tree();
        let committed = self.repository.diff_tree_to_tree(Some(&tree(base)?), Some(&tree(&self.head()?)?), None)?;
        let committed = committed.deltas().filter_map(|delta| delta.new_file().path().map(Path::to_owned)).collect();
        let mut changed = ChangedFiles { committed, ..ChangedFiles::default() };
        let mut options = git2::StatusOptions::new();
        options.include_untracked(true).recurse_untracked_dirs(true).update_index(false);
        let left_out = self.left_out();
        for entry in self.repository.statuses(Some(&mut options))?.iter() {
            let path = PathBuf::from(std::ffi::OsStr::from_bytes(entry.path_bytes()));
            if entry.status().is_wt_new() {
                changed.untracked.insert(path);
            } else if !(entry.status().is_wt_deleted() && left_out.contains(&path)) {
                changed.modified.insert(path);
            }
        }
        Ok(changed)
    }

    /// The files that a sparse checkout leaves out, which libgit2 would call deleted.
    fn left_out(&self) -> BTreeSet<PathBuf> {
        let skipped = |entry: &git2::IndexEntry| {
            git2::IndexEntryExtendedFlag::from_bits_truncate(entry.flags_extended).is_skip_worktree()
        };
        let paths = self
            .repository
            .index()
            .map(|index| index.iter().filter(skipped).map(|it| std::ffi::OsStr::from_bytes(&it.path).into()).collect());
        paths.unwrap_or_default()
    }

    /// The project's tracked files, relative to it. Some may match a pattern that ignores them.
    pub fn tracked(&self) -> Vec<PathBuf> {
        let inside = |entry: git2::IndexEntry| {
            Some(Path::new(std::ffi::OsStr::from_bytes(&entry.path)).strip_prefix(&self.prefix).ok()?.to_owned())
        };
        self.repository.index().map(|index| index.iter().filter_map(inside).collect()).unwrap_or_default()
    }

    /// The head commit, if the work tree is exactly that.
    pub fn clean_head(&self) -> Option<String> {
        let head = self.head().ok()?;
        let changed = self.changed_files(&head).ok()?;
        (changed.modified.is_empty() && changed.untracked.is_empty()).then_some(head)
    }

    /// Writes a commit's files below `destination`, with those of its submodules, and returns their paths there.
    pub fn export(&self, commit: &str, destination: &Path) -> Result<Vec<PathBuf>, GitError> {
        export_tree(&self.repository, commit.parse()?, destination, &self.left_out())
    }

    /// The work items that the commits from `from` to `to`, both included, name. Newest first.
    pub fn work_items(&self, from: &str, to: &str, configured: &[WorkItems]) -> Result<Vec<WorkItem>, GitError> {
        let (mut from, mut to): (Oid, Oid) = (from.parse()?, to.parse()?);
        if self.repository.graph_descendant_of(from, to)? {
            (from, to) = (to, from);
        }
        let mut walk = self.repository.revwalk()?;
        walk.set_sorting(git2::Sort::TOPOLOGICAL | git2::Sort::TIME)?;
        walk.push(to)?;
        walk.hide(from)?;
        let usual = [WorkItems { pattern: Regex::new(USUAL_ITEMS).expect("the pattern is valid"), link: None }];
        let mut items: Vec<WorkItem> = Vec::new();
        let mut places = std::collections::HashMap::new();
        for id in walk.chain([Ok(from)]) {
            let commit = self.repository.find_commit(id?)?;
            let message = String::from_utf8_lossy(commit.message_bytes());
            let found = configured.iter().map(|rule| (rule, 0)).chain(usual.iter().map(|rule| (rule, 1)));
            for (rule, group, captures) in
                found.flat_map(|(rule, group)| rule.pattern.captures_iter(&message).map(move |it| (rule, group, it)))
            {
                let id = &captures[group];
                if id.is_empty() || (group == 1 && NOT_ITEMS.iter().any(|prefix| id.starts_with(prefix))) {
                    continue;
                }
                let place = *places.entry(id.to_owned()).or_insert_with(|| {
                    let link = rule.link.as_ref().map(|template| {
                        let mut link = String::new();
                        captures.expand(template, &mut link);
                        link
                    });
                    let title = message.lines().next().unwrap_or_default().to_owned();
                    items.push(WorkItem { id: id.to_owned(), commits: Vec::new(), title, link });
                    items.len() - 1
                });
                if items[place].commits.last() != Some(&commit.id().to_string()) {
                    items[place].commits.push(commit.id().to_string());
                }
            }
        }
        Ok(items)
    }
}

fn export_tree(
    repository: &Repository,
    commit: Oid,
    destination: &Path,
    left_out: &BTreeSet<PathBuf>,
) -> Result<Vec<PathBuf>, GitError> {
    let mut files = Vec::new();
    std::fs::create_dir_all(destination)?;
    let mut pending = vec![(PathBuf::new(), repository.find_commit(commit)?.tree()?)];
    while let Some((folder, tree)) = pending.pop() {
        for entry in tree.iter() {
            let name = entry.name_bytes();
            let path = folder.join(std::ffi::OsStr::from_bytes(name));
            if name.contains(&b'/') || [&b".."[..], b".", b".git"].contains(&name) || left_out.contains(&path) {
                continue;
            }
            // Every call below fails if the name exists, so a link cannot be made to lead a later write elsewhere.
            let target = destination.join(&path);
            match entry.kind() {
                Some(ObjectType::Tree) => {
                    std::fs::create_dir(&target)?;
                    pending.push((path, repository.find_tree(entry.id())?));
                }
                Some(ObjectType::Commit) => {
                    std::fs::create_dir(&target)?;
                    // A submodule that is not checked out stays empty, as it is in the work tree.
                    if let Some(inner) = repository.workdir().and_then(|top| Repository::open(top.join(&path)).ok()) {
                        export_tree(&inner, entry.id(), &target, &BTreeSet::new())?;
                    }
                }
                _ if entry.filemode() == 0o120_000 => {
                    std::os::unix::fs::symlink(
                        std::ffi::OsStr::from_bytes(repository.find_blob(entry.id())?.content()),
                        target,
                    )?;
                }
                _ => {
                    let mode = if entry.filemode() & 0o100 == 0 { 0o666 } else { 0o777 };
                    let mut file = std::fs::File::options().write(true).create_new(true).mode(mode).open(target)?;
                    std::io::Write::write_all(&mut file, repository.find_blob(entry.id())?.content())?;
                    files.push(path);
                }
            }
        }
    }
    Ok(files)
}
