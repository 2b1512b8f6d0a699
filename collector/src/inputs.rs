//! The present digest of any input. Recording and selecting both come here, so they cannot disagree.

use crate::digests::{FileDigests, hash_file};
use crate::module::Module;
use crate::modules::Modules;
use crate::stamp::FileStamp;
use crate::variables;
use rayon::prelude::*;
use std::collections::BTreeMap;
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use testimpact_binary::{archive_digest, loaded_digest, map_file};
use testimpact_harness::{Environment, cargo};
use testimpact_schemas::input::{Input, Salt, View};
use testimpact_schemas::settings::{Paths, Settings};
use testimpact_schemas::{Digest, Hasher, Place, Root, Roots};

/// Paths longer than this are apt to overflow a socket's address or a script's first line.
const SHORT_PATH: usize = 72;

/// What was at a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Observation {
    pub digest: Digest,
    /// For a regular file.
    pub stamp: Option<FileStamp>,
    pub exists: bool,
}

pub struct Inputs {
    pub modules: Modules,
    pub settings: Arc<Settings>,
    /// Our own state, which is nobody's input.
    state: PathBuf,
    /// The folders that our runs keep their tests' temporary folders in. Each has a new name, and no listing counts it.
    scratch: Mutex<Vec<PathBuf>>,
    digests: FileDigests,
    project_files: OnceLock<BTreeMap<Place, Digest>>,
    /// Inputs that take many files to digest.
    wide: Mutex<BTreeMap<Input, Digest>>,
}

impl Inputs {
    /// The digest of a path at which there is nothing.
    pub const MISSING: Digest = Digest(0);

    pub fn new(modules: Modules, settings: Arc<Settings>, state: PathBuf) -> Inputs {
        Inputs {
            digests: modules.file_digests(),
            modules,
            settings,
            state,
            scratch: Mutex::default(),
            project_files: OnceLock::new(),
            wide: Mutex::default(),
        }
    }

    pub fn roots(&self) -> &Roots {
        &self.modules.roots
    }

    pub(crate) fn add_scratch(&self, folder: &Path) {
        crate::locked(&self.scratch).push(folder.to_owned());
    }

    /// Whether the settings say to overlook changes of this input.
    pub fn is_ignored(&self, input: &Input) -> bool {
        let ignore = &self.settings.ignore;
        match input {
            Input::Path(place, _) => {
                place.is_matched_by(&ignore.paths) || ignore.paths.matches(&self.roots().resolve(place))
            }
            Input::Variable(name) => ignore.variables.matches(name),
            _ => false,
        }
    }

    pub fn digest(&self, input: &Input, environment: &Environment, salt: Salt) -> Digest {
        match input {
            Input::Path(place, view) => self.observe(&self.roots().resolve(place), *view).digest,
            Input::WholeModule(key) => self.modules.get(key).map_or(Digest::default(), |module| self.whole(&module)),
            Input::Variable(name) => variables::digest(name, environment, self.roots(), salt),
            Input::VariableNames => variables::names_digest(environment, &self.settings.ignore.variables, salt),
            Input::PathShape => {
                Hasher::default().number(self.shape(Root::Project)).number(self.shape(Root::Build)).finish()
            }
            Input::RemoteRole => Digest(testimpact_schemas::ids::random()),
            Input::Suppliers => self.once(input, || self.modules.suppliers()),
            Input::Declared(pattern) => self.once(input, || {
                Paths::try_from(vec![pattern.clone()]).map_or(Digest::default(), |it| self.matching(&it))
            }),
            Input::Service(address) => self.once(input, || match self.settings.service_at(address) {
                Some(service) => self.matching(&service.paths),
                None => {
                    let files = self
                        .project_files()
                        .iter()
                        .filter(|(place, _)| !place.is_matched_by(&self.settings.ignore.paths));
                    Hasher::default().digest(combine(files)).digest(self.modules.content()).finish()
                }
            }),
        }
    }

    fn once(&self, input: &Input, compute: impl FnOnce() -> Digest) -> Digest {
        let Ok(mut wide) = self.wide.lock() else { return compute() };
        *wide.entry(input.clone()).or_insert_with(compute)
    }

    /// Plain, short paths are all alike. Any other counts by its very text.
    fn shape(&self, root: Root) -> u64 {
        let path = self.roots().folder(root).as_os_str().as_encoded_bytes();
        let is_plain = path.iter().all(|byte| byte.is_ascii_alphanumeric() || b"/._-".contains(byte));
        if is_plain && path.len() <= SHORT_PATH { 0 } else { Digest::of(path).0 }
    }

    /// Every byte of a module's file, as it was when it was analysed.
    pub(crate) fn whole(&self, module: &Module) -> Digest {
        let digest = self.digests.get(module.stamp, || hash_file(&module.path)).ok().filter(|_| module.is_intact());
        digest.unwrap_or_else(|| Digest(testimpact_schemas::ids::random()))
    }

    pub(crate) fn observe(&self, path: &Path, view: View) -> Observation {
        self.observe_found(
            path,
            view,
            &if matches!(view, View::Link | View::Existence) { path.symlink_metadata() } else { path.metadata() },
        )
    }

    pub(crate) fn observe_found(&self, path: &Path, view: View, metadata: &io::Result<Metadata>) -> Observation {
        let found = metadata
            .as_ref()
            .map_err(|error| error.kind())
            .and_then(|it| self.digest_found(path, view, it).map_err(|error| error.kind()));
        // A path is as missing below a file as below nothing.
        let trouble = |kind| {
            if matches!(kind, io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) {
                Inputs::MISSING
            } else {
                Digest(1)
            }
        };
        let stamp = metadata.as_ref().ok().filter(|it| it.is_file()).map(FileStamp::new);
        Observation { digest: found.unwrap_or_else(trouble), stamp, exists: metadata.is_ok() }
    }

    fn digest_found(&self, path: &Path, view: View, metadata: &Metadata) -> io::Result<Digest> {
        const TYPE: u32 = 0o170_000;
        let mut digest = Hasher::default();
        digest.number(u64::from(metadata.mode() & if view == View::Existence { TYPE } else { u32::MAX }));
        let stamp = FileStamp::new(metadata);
        let module = || self.modules.find(stamp);
        match view {
            View::Existence => &mut digest,
            _ if metadata.is_symlink() => {
                digest.bytes(self.roots().neutralise(path.read_link()?.as_os_str().as_encoded_bytes()))
            }
            View::Content if metadata.is_dir() => {
                let ours = [&crate::locked(&self.scratch)[..], std::slice::from_ref(&self.state)].concat();
                let entries = path.read_dir()?.flatten().filter(|entry| !ours.contains(&entry.path()));
                let named = |entry: std::fs::DirEntry| {
                    let kind =
                        entry.file_type().map_or(3, |kind| u64::from(kind.is_dir()) + 2 * u64::from(kind.is_symlink()));
                    Hasher::default().bytes(entry.file_name().as_encoded_bytes()).number(kind).finish()
                };
                digest.digest(Digest::unordered(entries.map(named)))
            }
            _ if !metadata.is_file() => &mut digest,
            // The size of something that the build made follows its code, which is recorded more finely.
            View::Metadata | View::Link if module().is_some() || self.is_rust_library(path) => &mut digest,
            View::Metadata | View::Link => digest.number(metadata.len()),
            View::Program if let Some(module) = module() => digest.bytes(module.key.file_stem()),
            View::Content | View::Program => digest.digest(self.digests.get(stamp, || {
                let portable =
                    (module().is_none() && self.is_rust_library(path)).then(|| self.library_digest(path, stamp));
                portable.flatten().map_or_else(|| hash_file(path), Ok)
            })?),
        };
        Ok(digest.finish())
    }

    fn is_rust_library(&self, path: &Path) -> bool {
        path.extension().is_some_and(|it| it == "rlib" || it == "rmeta" || it == "so")
            && path.parent().is_some_and(|folder| folder.ends_with("deps"))
            && self.roots().place(path).root == Root::Build
    }

    /// rustc writes different bytes each time, and the checkout's folder among them. So a library counts by its code
    /// and, as its generic functions have none yet, by the sources that it was made from.
    fn library_digest(&self, path: &Path, stamp: FileStamp) -> Option<Digest> {
        let (roots, bytes) = (self.roots().embedded(), map_file(&std::fs::File::open(path).ok()?).ok()?);
        let mut digest = Hasher::default();
        match path.extension()?.to_str()? {
            "so" => return loaded_digest(&bytes, &roots),
            "rlib" => digest.digest(archive_digest(&bytes, &roots)?),
            _ => &mut digest,
        };
        let sources = cargo::Sources::of(path, roots.folder(Root::Project))?;
        digest.bytes(roots.neutralise(sources.variables.as_bytes()));
        // Downloaded crates never change, and their versions are in the library's name.
        for source in sources.files.iter().filter(|source| roots.place(source).root != Root::CargoHome) {
            let found = self.observe(source, View::Content);
            found.stamp.filter(|source| source.changed_at() <= stamp.changed_at())?;
            digest.digest(found.digest);
        }
        Some(digest.finish())
    }

    /// The files of the project that git does not ignore, whether or not there is a repository.
    pub(crate) fn project_files(&self) -> &BTreeMap<Place, Digest> {
        self.project_files.get_or_init(|| self.digest_files(self.walk(self.roots().folder(Root::Project), true)))
    }

    pub(crate) fn walk(&self, top: &Path, obey_git: bool) -> Vec<PathBuf> {
        self.walk_with_folders(top, obey_git).into_iter().filter(|entry| !entry.1).map(|entry| entry.0).collect()
    }

    /// Each path at or below `top`, with whether it is a folder. The build folder and our state are left out.
    pub(crate) fn walk_with_folders(&self, top: &Path, obey_git: bool) -> Vec<(PathBuf, bool)> {
        let mut walk = ignore::WalkBuilder::new(top);
        walk.standard_filters(obey_git).hidden(false).ignore(false).require_git(false).parents(false).git_global(false);
        let skipped = [self.state.clone(), self.roots().folder(Root::Build).to_owned()];
        walk.filter_entry(move |entry| entry.file_name() != ".git" && !skipped.iter().any(|it| it == entry.path()));
        walk.build()
            .flatten()
            .map(|entry| (entry.path().to_owned(), entry.file_type().is_some_and(|it| it.is_dir())))
            .collect()
    }

    pub(crate) fn digest_files(&self, paths: Vec<PathBuf>) -> BTreeMap<Place, Digest> {
        let digest = |path: PathBuf| {
            (
                self.roots().place(&path),
                self.observe(&path, if path.is_dir() { View::Link } else { View::Content }).digest,
            )
        };
        paths.into_par_iter().map(digest).collect()
    }

    fn matching(&self, paths: &Paths) -> Digest {
        let project = self.roots().folder(Root::Project);
        let mut found = Vec::new();
        for pattern in &paths.patterns {
            let is_literal = |part: &&std::ffi::OsStr| !part.to_string_lossy().contains(['*', '?', '[', '{']);
            let top = project.join(Path::new(pattern).iter().take_while(is_literal).collect::<PathBuf>());
            found.extend(
                self.walk(&top, false)
                    .into_iter()
                    .filter(|path| paths.matches(path.strip_prefix(project).unwrap_or(path)) || paths.matches(path)),
            );
        }
        Hasher::default().bytes(paths.patterns.join("\n")).digest(combine(self.digest_files(found).iter())).finish()
    }
}

fn combine<'a>(files: impl Iterator<Item = (&'a Place, &'a Digest)>) -> Digest {
    Digest::unordered(files.map(|(place, digest)| Hasher::default().bytes(place.to_string()).digest(*digest).finish()))
}
