//! The paths that one test touched, sorted into inputs and scratch.
//!
//! An input is digested while the call that names it is still paused, and again when the test ends. What the test made
//! itself is scratch, though the folder that it needed is an input, and so is whatever it saw before writing.

use crate::inputs::{Inputs, Observation};
use rustc_hash::{FxHashMap, FxHashSet};
use std::ffi::{OsStr, OsString};
use std::fs::Metadata;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use testimpact_schemas::input::{Input, View};
use testimpact_schemas::place::tidy;
use testimpact_schemas::{Digest, Root};
use testimpact_trace::Access;

/// Where a test may make a mess.
#[derive(Clone, Debug, Default)]
pub struct Scratch {
    /// Nothing at or below these is an input: our own folder for the run, and what the test's fixtures wrote.
    pub private: Vec<PathBuf>,
    /// A temporary folder that others use too. Each entry of it that the test writes in is taken for its own.
    pub shared: Option<PathBuf>,
}

#[derive(Default)]
pub struct PathLog {
    scratch: Scratch,
    looks: FxHashMap<(PathBuf, View), Observation>,
    /// What a loader did not find. If it appears and is used, that is a look of its own.
    missing: FxHashSet<OsString>,
    /// Files and folders whose whole content the test made.
    own: FxHashSet<PathBuf>,
    /// Everything that it changed, or tried to.
    touched: FxHashSet<PathBuf>,
    removed: FxHashSet<PathBuf>,
    /// Files that it added to without looking, as they were before.
    appended: FxHashMap<PathBuf, Observation>,
    /// Folders that were missing when it made them, or something in them.
    ensured: FxHashMap<PathBuf, Observation>,
    /// Looks inside its own folders. Next time those may not start empty, so these count as it left them.
    late: FxHashSet<(PathBuf, View)>,
    made_links: bool,
    /// The last parts of all paths that it can have made into links.
    link_names: FxHashSet<OsString>,
    pub used_private_folder: bool,
    pub moved_foreign_folder: bool,
}

pub struct PathFindings {
    pub inputs: Vec<(Input, Digest)>,
    /// An input that somebody else changed while the test ran.
    pub disturbed: Option<PathBuf>,
    /// The test changed what it had read, so a second attempt would not start as the first did.
    pub changed_own_input: bool,
}

impl PathLog {
    pub fn new(scratch: Scratch) -> PathLog {
        PathLog { scratch, ..PathLog::default() }
    }

    fn is_private(&self, path: &Path) -> bool {
        let path = path.as_os_str().as_encoded_bytes();
        let mut rests =
            self.scratch.private.iter().filter_map(|folder| path.strip_prefix(folder.as_os_str().as_encoded_bytes()));
        rests.any(|rest| rest.first().is_none_or(|&next| next == b'/'))
    }

    fn is_within(set: &FxHashSet<PathBuf>, path: &Path) -> bool {
        !set.is_empty() && path.ancestors().any(|ancestor| set.contains(ancestor))
    }

    fn is_scratch(&self, path: &Path) -> bool {
        self.is_private(path) || PathLog::is_within(&self.own, path)
    }

    /// Follows the test's own links and `..`, which can lead out of scratch to a real input.
    pub fn escape(&self, mut path: PathBuf, access: Access) -> PathBuf {
        let follows_last = matches!(access, Access::Execute | Access::Replace | Access::Append)
            || matches!(access, Access::Look(view) | Access::Modify(view) if !matches!(view, View::Link | View::Existence));
        let may_lead_out = |part: &OsStr| part == ".." || self.link_names.contains(part);
        for _ in 0..40 {
            if !path.as_os_str().as_bytes().split(|&byte| byte == b'/').any(|it| may_lead_out(OsStr::from_bytes(it))) {
                break;
            }
            let parts: Vec<_> = path.components().collect();
            let mut walked = PathBuf::new();
            let step = parts.iter().enumerate().find_map(|(index, part)| {
                let rest = || parts[index + 1..].iter().collect::<PathBuf>();
                if *part == Component::ParentDir && self.is_scratch(&walked) {
                    return Some(tidy(&walked.join(part)).join(rest()));
                }
                walked.push(part);
                let follows = self.link_names.contains(part.as_os_str())
                    && (follows_last || index + 1 < parts.len())
                    && self.is_scratch(&walked);
                Some(walked.parent()?.join(follows.then(|| walked.read_link().ok())??).join(rest()))
            });
            let Some(next) = step else { break };
            path = next.components().collect();
        }
        path
    }

    /// Whether a look at `path` would be an input.
    pub fn counts(&mut self, path: &Path, view: View) -> bool {
        if self.is_private(path) {
            self.used_private_folder = true;
            return false;
        }
        if PathLog::is_within(&self.own, path) {
            if !self.own.contains(path) || (view == View::Content && path.is_dir()) {
                self.late.insert((path.to_owned(), view));
            }
            return false;
        }
        !PathLog::is_within(&self.removed, path) || path.symlink_metadata().is_ok()
    }

    pub fn look(&mut self, inputs: &Inputs, path: &Path, view: View) {
        if self.counts(path, view) {
            self.note(path, view, || inputs.observe(path, view));
        }
    }

    /// As [`PathLog::look`], for a caller that has already asked [`PathLog::counts`] and the file system.
    pub fn look_at_found(&mut self, inputs: &Inputs, path: &Path, view: View, metadata: &io::Result<Metadata>) {
        self.note(path, view, || inputs.observe_found(path, view, metadata));
    }

    /// Notes a look that has been made already.
    pub fn found_missing(&mut self, path: PathBuf) {
        if self.counts(&path, View::Metadata) {
            self.missing.insert(path.into_os_string());
        }
    }

    fn note(&mut self, path: &Path, view: View, observe: impl FnOnce() -> Observation) {
        match self.appended.get(path) {
            Some(before) => self.looks.entry((path.to_owned(), View::Content)).or_insert(*before),
            None => self.looks.entry((path.to_owned(), view)).or_insert_with(observe),
        };
    }

    /// Notes a change that the test is about to make. Returns whether other tests should keep away from the path.
    pub fn change(&mut self, inputs: &Inputs, path: &Path, access: Access) -> bool {
        self.made_links |= matches!(access, Access::CreateSymlink) || (access == Access::Move && path.is_symlink());
        // A link can be renamed, linked to, or exchanged.
        if access == Access::Move
            || (self.made_links && matches!(access, Access::CreateSymlink | Access::Create | Access::Replace))
        {
            self.link_names.extend(path.file_name().map(OsStr::to_owned));
        }
        if self.is_private(path) {
            self.used_private_folder = true;
            return false;
        }
        let found = path.symlink_metadata().ok();
        let is_folder = found.as_ref().is_some_and(Metadata::is_dir);
        let can_replace = || !is_folder && rustix::fs::access(path, rustix::fs::Access::WRITE_OK).is_ok();
        match access {
            Access::Look(_) | Access::Execute => return false,
            Access::Replace | Access::Create | Access::CreateSymlink | Access::CreateFolder if found.is_none() => {
                if !self.needs_parent(inputs, path) {
                    return false;
                }
                match access {
                    Access::CreateFolder => self.ensure(inputs, path),
                    Access::Create | Access::CreateSymlink => self.look(inputs, path, View::Existence),
                    _ => {}
                }
                self.own.insert(path.to_owned());
            }
            Access::Create | Access::CreateSymlink | Access::CreateFolder => {
                self.look(inputs, path, View::Existence);
                return access != Access::CreateFolder;
            }
            Access::Replace if can_replace() => {
                self.needs_parent(inputs, path);
                self.own.insert(path.to_owned());
            }
            Access::Append if found.is_none() || can_replace() => {
                if self.needs_parent(inputs, path) && !self.is_scratch(path) {
                    self.appended.entry(path.to_owned()).or_insert_with(|| inputs.observe(path, View::Content));
                }
            }
            Access::Replace | Access::Append => self.look(inputs, path, View::Content),
            Access::Modify(view) => self.look(inputs, path, view),
            Access::Remove | Access::Move => {
                self.moved_foreign_folder |= access == Access::Move && is_folder && !self.is_scratch(path);
                let emptied = is_folder && self.touched.iter().any(|it| it.parent() == Some(path));
                self.look(
                    inputs,
                    path,
                    if (is_folder && !emptied) || access == Access::Move { View::Content } else { View::Existence },
                );
                self.removed.insert(path.to_owned());
            }
        }
        self.touched.insert(path.to_owned());
        access != Access::CreateFolder
    }

    /// Notes that making `path` needs its folder, and says whether that is there.
    fn needs_parent(&mut self, inputs: &Inputs, path: &Path) -> bool {
        let Some(parent) = path.parent() else { return false };
        let exists = parent.is_dir();
        if exists {
            self.look(inputs, parent, View::Metadata)
        } else {
            self.ensure(inputs, parent)
        }
        exists
    }

    fn ensure(&mut self, inputs: &Inputs, folder: &Path) {
        if self.counts(folder, View::Existence) {
            self.ensured.entry(folder.to_owned()).or_insert_with(|| inputs.observe(folder, View::Existence));
        }
    }

    /// Forgets all but what is scratch. Returns whether anything was changed, other than by adding to it.
    pub fn forget_looks(&mut self) -> bool {
        let wrote = self.touched.iter().any(|path| !self.appended.contains_key(path));
        let PathLog { scratch, own, made_links, link_names, .. } = std::mem::take(self);
        *self = PathLog { scratch, own, made_links, link_names, ..PathLog::default() };
        wrote
    }

    /// Everything that the test changed outside our private folder.
    pub fn touched(&self) -> impl Iterator<Item = &PathBuf> {
        self.touched.iter()
    }

    /// `tolerant` says that the test makes folders in a way that does not mind their being there already.
    pub fn findings(&self, inputs: &Inputs, tolerant: bool) -> PathFindings {
        let roots = inputs.roots();
        let shared_entry = |path: &Path| {
            let shared = self.scratch.shared.as_ref()?;
            let entry = shared.join(path.strip_prefix(shared).ok()?.iter().next()?);
            (![Root::Project, Root::Build].iter().any(|&root| roots.folder(root).starts_with(&entry))).then_some(entry)
        };
        let taken: FxHashSet<_> = self.touched.iter().filter_map(|path| shared_entry(path)).collect();
        let is_input = |path: &Path| taken.is_empty() || shared_entry(path).is_none_or(|entry| !taken.contains(&entry));
        let parents: FxHashSet<_> = self.touched.iter().filter_map(|path| path.parent()).collect();

        let mut findings =
            PathFindings { inputs: Vec::with_capacity(self.looks.len()), disturbed: None, changed_own_input: false };
        for ((path, view), seen) in self.looks.iter().filter(|((path, _), _)| is_input(path)) {
            let input = Input::Path(roots.place(path), *view);
            let own_doing =
                PathLog::is_within(&self.touched, path) || (*view == View::Content && parents.contains(path.as_path()));
            if !own_doing
                && findings.disturbed.is_none()
                && differs(seen, &inputs.observe(path, *view), *view)
                && !inputs.is_ignored(&input)
            {
                findings.disturbed = Some(path.clone());
            }
            findings.changed_own_input |=
                self.touched.contains(path) && seen.digest != inputs.observe(path, *view).digest;
            findings.inputs.push((input, seen.digest));
        }
        let missing = self.missing.iter().map(Path::new).filter(|path| is_input(path));
        findings.inputs.extend(missing.map(|path| (Input::Path(roots.place(path), View::Metadata), Inputs::MISSING)));
        let ensured = self.ensured.iter().filter(|(path, _)| is_input(path) && !(tolerant && self.own.contains(*path)));
        findings
            .inputs
            .extend(ensured.map(|(path, seen)| (Input::Path(roots.place(path), View::Existence), seen.digest)));
        let late = self.late.iter().filter(|(path, _)| is_input(path) && path.parent().is_some_and(Path::exists));
        findings.inputs.extend(
            late.map(|(path, view)| (Input::Path(roots.place(path), *view), inputs.observe(path, *view).digest)),
        );
        findings
    }
}

/// A file that was changed and changed back has the same digest, but the test may have read either.
fn differs(before: &Observation, after: &Observation, view: View) -> bool {
    before.digest != after.digest || (matches!(view, View::Content | View::Program) && before.stamp != after.stamp)
}
