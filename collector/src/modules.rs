//! The project's programs and libraries in one build.

use crate::digests::FileDigests;
use crate::module::Module;
use crate::notes;
use crate::stamp::FileStamp;
use rustc_hash::FxHashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, RwLock};
use testimpact_binary::Memo;
use testimpact_harness::ModuleFile;
use testimpact_schemas::settings::Names;
use testimpact_schemas::{Digest, Hasher, ModuleKey, Roots};

type Opening = Arc<OnceLock<Option<Arc<Module>>>>;

/// Lets several loads of one build's modules share their work, as when some are loaded while the build goes on.
#[derive(Default)]
pub struct Opened {
    modules: Mutex<FxHashMap<(ModuleKey, FileStamp, Digest), Opening>>,
    /// For the modules that are being compiled.
    memos: Mutex<FxHashMap<PathBuf, Arc<Mutex<Option<Memo>>>>>,
}

impl Opened {
    /// Reads what the analysis of `file` will need, while that is being compiled.
    pub fn expect(&self, file: &ModuleFile, modules: &Modules) {
        let slot = crate::locked(&self.memos).entry(file.path.clone()).or_default().clone();
        crate::locked(&slot).get_or_insert_with(|| notes::read(&modules.cache_of(file), modules.maker));
    }

    fn open(&self, file: &ModuleFile, modules: &Modules) -> Option<Arc<Module>> {
        let stamp = FileStamp::of(&file.path)?;
        let setting = Digest::of(format!("{:?}", (&file.path, &modules.roots)));
        let opening = crate::locked(&self.modules).entry((file.key.clone(), stamp, setting)).or_default().clone();
        let memo = || {
            let slot = crate::locked(&self.memos).remove(&file.path)?;
            crate::locked(&slot).take()
        };
        opening.get_or_init(|| Module::open(file.clone(), stamp, modules, memo()).map(Arc::new)).clone()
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
    pub(crate) maker: Digest,
    pub(crate) not_collected: Names,
    known: RwLock<Known>,
}

impl Modules {
    /// How many to analyse at once. Each analysis is partly parallel, so more would cost memory and gain little.
    pub const AT_ONCE: usize = 3;

    /// Analyses those of `files` that changed, largest first.
    pub fn load(
        files: &[ModuleFile],
        roots: &Roots,
        cache: PathBuf,
        not_collected: &Names,
        opened: &Opened,
    ) -> Modules {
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
                .for_each(|file| _ = opened.open(file, &modules).and_then(|module| modules.insert(module)))
        };
        std::thread::scope(|scope| {
            (1..Modules::AT_ONCE.min(files.len())).for_each(|_| _ = scope.spawn(work));
            work();
        });
        modules
    }

    /// Where the summary of `file` is cached.
    pub(crate) fn cache_of(&self, file: &ModuleFile) -> PathBuf {
        self.cache.join(Digest::of(file.path.as_os_str().as_encoded_bytes()).to_string())
    }

    /// Adds a module that the build did not report. It takes the place of any other of its key.
    pub fn add(&self, file: ModuleFile) -> Option<Arc<Module>> {
        self.insert(self.open_unshared(file)?)
    }

    fn open_unshared(&self, file: ModuleFile) -> Option<Arc<Module>> {
        let stamp = FileStamp::of(&file.path)?;
        Module::open(file, stamp, self, None).map(Arc::new)
    }

    fn insert(&self, module: Arc<Module>) -> Option<Arc<Module>> {
        let mut known = self.known.write().ok()?;
        known.by_key.insert(module.key.clone(), module.clone());
        known.by_identity.insert(module.stamp.identity, module.clone());
        Some(module)
    }

    /// As [`Modules::add`], but a module of the build keeps its place.
    pub(crate) fn open(&self, file: ModuleFile) -> Option<Arc<Module>> {
        if self.get(&file.key).is_none() { self.add(file) } else { self.open_unshared(file) }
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
            module
                .exports()
                .into_iter()
                .for_each(|symbol| exporters.entry(symbol).or_default().push(Digest::of(&module.key.0)));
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
