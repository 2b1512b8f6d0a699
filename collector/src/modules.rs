//! The project's programs and libraries, analysed once per build. The analyses are cached beside the build.

use crate::digests::FileDigests;
use crate::stamp::FileStamp;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, RwLock};
use testimpact_binary::{Analysis, StateUse, analyse, analyse_state, debug_file, loaded_part, map_file};
use testimpact_harness::{Framework, Listed, ModuleFile};
use testimpact_schemas::file::{self, Durability, Packed, Stored};
use testimpact_schemas::manifest::Manifest;
use testimpact_schemas::settings::Names;
use testimpact_schemas::{Configuration, Digest, Hasher, ModuleKey, Place, Roots};

/// What a command that finds nothing changed needs of a module.
#[derive(Clone, Serialize, Deserialize)]
struct Summary {
    version: (Digest, FileStamp),
    manifest: Digest,
    framework: Option<Framework>,
    exports: Packed<Vec<Digest>>,
    cases: Option<Vec<Listed>>,
}

impl Stored for Summary {
    const KIND: &'static [u8; 4] = b"SUMM";
}

#[derive(Serialize, Deserialize)]
struct Cached {
    version: (Digest, FileStamp),
    analysis: Analysis,
}

impl Stored for Cached {
    const KIND: &'static [u8; 4] = b"ANAL";
}

pub struct Module {
    pub key: ModuleKey,
    pub path: PathBuf,
    pub place: Place,
    pub(crate) has_hashed_name: bool,
    pub(crate) stamp: FileStamp,
    /// Whether it gets probes. If not, it counts as a whole file.
    pub(crate) collected: bool,
    pub(crate) in_role: AtomicBool,
    pub(crate) framework: Option<Framework>,
    pub manifest_id: Digest,
    summary: Mutex<Summary>,
    analysis: OnceLock<Option<Analysis>>,
    cache: PathBuf,
    roots: Roots,
}

/// Analyses the file that has `stamp`, if it is still at `path`.
fn analyse_file(path: &Path, stamp: FileStamp, roots: &Roots) -> Option<(Analysis, Option<Framework>)> {
    let bytes = map_file(&File::open(path).ok()?).ok()?;
    let debug = debug_file(path, &bytes);
    let analysis = crate::surviving(|| analyse(&bytes, debug.as_deref(), roots).map_err(std::io::Error::other))
        .unwrap_or_else(|error| Analysis::opaque(Digest::of(&bytes[..]), &error.to_string()));
    let framework = Framework::detect(loaded_part(&bytes));
    (FileStamp::of(path) == Some(stamp)).then_some((analysis, framework))
}

impl Module {
    fn open(file: ModuleFile, modules: &Modules) -> Option<Module> {
        let stamp = FileStamp::of(&file.path)?;
        let cache = modules.cache.join(Digest::of(file.path.as_os_str().as_encoded_bytes()).to_string());
        let version = (modules.maker, stamp);
        let analysis = OnceLock::new();
        let summary = match file::read::<Summary>(&cache).ok().filter(|summary| summary.version == version) {
            Some(summary) => summary,
            None => {
                let (found, framework) = analyse_file(&file.path, stamp, &modules.roots)?;
                let exports = Packed::plain(&found.exports);
                let summary = Summary { version, manifest: found.manifest.id, framework, exports, cases: None };
                let cached = Cached { version, analysis: found };
                // A cache that cannot be written only costs time.
                _ = file::write(&cache.with_extension("analysis"), &cached, Durability::Cache);
                _ = file::write(&cache, &summary, Durability::Cache);
                _ = analysis.set(Some(cached.analysis));
                summary
            }
        };
        Some(Module {
            collected: !modules.not_collected.matches(&file.key.0)
                && !file.path.file_name().is_some_and(|name| modules.not_collected.matches(name)),
            place: modules.roots.place(&file.path),
            key: file.key,
            path: file.path,
            has_hashed_name: file.has_hashed_name,
            stamp,
            in_role: AtomicBool::new(false),
            framework: summary.framework,
            manifest_id: summary.manifest,
            summary: Mutex::new(summary),
            analysis,
            cache,
            roots: modules.roots.clone(),
        })
    }

    /// `None` if the file has been replaced and its analysis is gone too.
    pub(crate) fn analysis(&self) -> Option<&Analysis> {
        let load = || {
            let cached = file::read::<Cached>(&self.cache.with_extension("analysis"))
                .ok()
                .filter(|it| it.version.1 == self.stamp);
            let analysis =
                cached.map(|it| it.analysis).or_else(|| Some(analyse_file(&self.path, self.stamp, &self.roots)?.0));
            analysis.filter(|analysis| analysis.manifest.id == self.manifest_id)
        };
        self.analysis.get_or_init(load).as_ref()
    }

    pub fn manifest(&self) -> Option<&Manifest> {
        self.analysis().map(|analysis| &analysis.manifest)
    }

    pub(crate) fn state_use(&self) -> Option<StateUse> {
        let bytes = map_file(&File::open(&self.path).ok()?).ok()?;
        analyse_state(&bytes, debug_file(&self.path, &bytes).as_deref(), &self.roots).filter(|_| self.is_intact())
    }

    /// A module without probes may have run anything.
    pub(crate) fn ran_more_than_start_up(&self, ran: &roaring::RoaringBitmap) -> bool {
        self.analysis()
            .and_then(|analysis| analysis.plan.get())
            .is_none_or(|plan| !plan.has_probes() || plan.saw_any_probe(ran))
    }

    /// Whether the file is still the one that was analysed.
    pub(crate) fn is_intact(&self) -> bool {
        FileStamp::of(&self.path) == Some(self.stamp)
    }

    /// Its test cases, from the cache or else from `list`.
    pub(crate) fn cases<E>(&self, list: impl FnOnce() -> Result<Vec<Listed>, E>) -> Result<Vec<Listed>, E> {
        let Ok(mut summary) = self.summary.lock() else { return list() };
        if summary.cases.is_none() {
            summary.cases = Some(list()?);
            if self.is_intact() {
                _ = file::write(&self.cache, &*summary, Durability::Cache);
            }
        }
        Ok(summary.cases.clone().unwrap_or_default())
    }

    fn seen_path(&self, configuration: &Configuration) -> PathBuf {
        let name = Hasher::default().bytes(&configuration.0).bytes(&self.key.0).finish();
        self.cache.with_file_name(format!("{name}.seen"))
    }

    /// Whether this very build of it has been through [`Module::mark_seen`].
    pub fn was_seen(&self, configuration: &Configuration) -> bool {
        let identity = |path: PathBuf| FileStamp::of(&path).map(|stamp| stamp.identity);
        identity(self.seen_path(configuration)) == identity(self.cache.with_extension("analysis"))
    }

    /// Its manifest as [`Module::mark_seen`] left it, if that differs from the present one.
    pub fn previous_manifest(&self, configuration: &Configuration) -> Option<Manifest> {
        let cached = file::read::<Cached>(&self.seen_path(configuration)).ok()?;
        let same_maker = self.summary.lock().ok()?.version.0 == cached.version.0;
        Some(cached.analysis.manifest).filter(|manifest| same_maker && manifest.id != self.manifest_id)
    }

    /// Keeps this build's analysis, as a second name for its file, to tell later what has changed since.
    pub fn mark_seen(&self, configuration: &Configuration) {
        let seen = self.seen_path(configuration);
        // Without it, the next command only says less about what changed.
        _ = std::fs::remove_file(&seen);
        _ = std::fs::hard_link(self.cache.with_extension("analysis"), seen);
    }
}

#[derive(Default)]
struct Known {
    by_key: FxHashMap<ModuleKey, Arc<Module>>,
    by_identity: FxHashMap<(u64, u64), Arc<Module>>,
}

pub struct Modules {
    pub roots: Roots,
    pub cache: PathBuf,
    /// Tells apart the programs and checkouts whose analyses differ.
    maker: Digest,
    not_collected: Names,
    known: RwLock<Known>,
}

impl Modules {
    /// How many to analyse at once. Each analysis is partly parallel, so more would cost memory and gain little.
    pub const AT_ONCE: usize = 3;

    /// Analyses those of `files` that changed, largest first.
    pub fn load(files: &[ModuleFile], roots: &Roots, cache: PathBuf, not_collected: &Names) -> Modules {
        let own =
            FileStamp::of(Path::new("/proc/self/exe")).map(|stamp| (stamp.identity, stamp.size, stamp.changed_at()));
        let maker = Digest::of(format!("{own:?} {:?}", roots.embedded()));
        let modules = Modules {
            roots: roots.clone(),
            cache,
            maker,
            not_collected: not_collected.clone(),
            known: RwLock::default(),
        };
        let mut files = files.to_vec();
        files.sort_by_cached_key(|file| std::cmp::Reverse(FileStamp::of(&file.path).map(|stamp| stamp.size)));
        let next = AtomicUsize::new(0);
        let work = || {
            std::iter::from_fn(|| files.get(next.fetch_add(1, Ordering::Relaxed)))
                .for_each(|file| _ = modules.add(file.clone()))
        };
        std::thread::scope(|scope| {
            (1..Modules::AT_ONCE.min(files.len())).for_each(|_| _ = scope.spawn(work));
            work();
        });
        modules
    }

    /// Adds a module that the build did not report. It takes the place of any other of its key.
    pub fn add(&self, file: ModuleFile) -> Option<Arc<Module>> {
        let module = Arc::new(Module::open(file, self)?);
        let mut known = self.known.write().ok()?;
        known.by_key.insert(module.key.clone(), module.clone());
        known.by_identity.insert(module.stamp.identity, module.clone());
        Some(module)
    }

    /// As [`Modules::add`], but a module of the build keeps its place.
    pub(crate) fn open(&self, file: ModuleFile) -> Option<Arc<Module>> {
        if self.get(&file.key).is_none() { self.add(file) } else { Module::open(file, self).map(Arc::new) }
    }

    pub fn get(&self, key: &ModuleKey) -> Option<Arc<Module>> {
        self.known.read().ok()?.by_key.get(key).cloned()
    }

    /// The module whose file has this stamp.
    pub(crate) fn find(&self, stamp: FileStamp) -> Option<Arc<Module>> {
        self.known.read().ok()?.by_identity.get(&stamp.identity).filter(|module| module.stamp == stamp).cloned()
    }

    /// Sorted by key.
    pub fn all(&self) -> Vec<Arc<Module>> {
        let mut all: Vec<_> = self.known.read().iter().flat_map(|known| known.by_key.values().cloned()).collect();
        all.sort_by(|a, b| a.key.cmp(&b.key));
        all
    }

    pub fn content(&self) -> Digest {
        testimpact_schemas::build::content_of(self.all().iter().map(|module| (&module.key, module.manifest_id)))
    }

    /// A digest of the symbols that several modules export, with who exports each.
    pub(crate) fn suppliers(&self) -> Digest {
        let mut exporters = FxHashMap::<Digest, Vec<Digest>>::default();
        for module in self.all() {
            let exports = module.summary.lock().ok().and_then(|summary| summary.exports.unpack()).unwrap_or_default();
            exports.into_iter().for_each(|symbol| exporters.entry(symbol).or_default().push(Digest::of(&module.key.0)));
        }
        let contested = exporters.into_iter().filter(|(_, modules)| modules.len() > 1);
        Digest::unordered(
            contested
                .map(|(symbol, modules)| Hasher::default().digest(symbol).digest(Digest::unordered(modules)).finish()),
        )
    }

    pub(crate) fn file_digests(&self) -> FileDigests {
        FileDigests::load(self.cache.join("digests"), self.maker)
    }
}
