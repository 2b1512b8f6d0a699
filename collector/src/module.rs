//! A program or library of the project, analysed once per build. The analysis is cached beside the build.

use crate::modules::Modules;
use crate::notes;
use crate::stamp::FileStamp;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::{Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;
use testimpact_binary::{Analysis, Memo, Mmap, StateUse, analyse, analyse_state, debug_file, loaded_part, map_file};
use testimpact_harness::{Framework, Listed, ModuleFile};
use testimpact_schemas::file::{self, Durability, Packed, Stored};
use testimpact_schemas::manifest::Manifest;
use testimpact_schemas::{Configuration, Digest, Hasher, ModuleKey, Place, Roots};

/// An analysis is written to the cache this long after it is made, or on demand: the first test needs the processors.
const SAVING_DELAY: Duration = Duration::from_millis(150);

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
    /// In case the cached one is damaged.
    remade: OnceLock<Option<Analysis>>,
    saving: Mutex<Option<JoinHandle<()>>>,
    cache: PathBuf,
    roots: Roots,
    maker: Digest,
}

impl Drop for Module {
    fn drop(&mut self) {
        self.finish_saving();
    }
}

/// Where the analysis is, beside the summary at `cache`.
fn analysis_path(cache: &Path) -> PathBuf {
    cache.with_extension("analysis")
}

struct Analysed {
    analysis: Analysis,
    framework: Option<Framework>,
    memo: Memo,
    /// Unmapping a large program takes long enough to be left for later.
    bytes: Mmap,
}

/// Analyses the file that has `stamp`, if it is still at `path`.
fn analyse_file(path: &Path, stamp: FileStamp, roots: &Roots, memo: Memo) -> Option<Analysed> {
    let bytes = map_file(&File::open(path).ok()?).ok()?;
    let debug = debug_file(path, &bytes);
    // From within the pool, a small program's phases need no other thread.
    let (analysis, framework) = rayon::join(
        || crate::surviving(|| analyse(&bytes, debug.as_deref(), roots, &memo).map_err(std::io::Error::other)),
        || Framework::detect(loaded_part(&bytes)),
    );
    let analysis = analysis.unwrap_or_else(|error| Analysis::opaque(Digest::of(&bytes[..]), &error.to_string()));
    (FileStamp::of(path) == Some(stamp)).then_some(Analysed { analysis, framework, memo, bytes })
}

impl Module {
    /// `memo` is for its analysis, if that has been read already.
    pub(crate) fn open(file: ModuleFile, stamp: FileStamp, modules: &Modules, memo: Option<Memo>) -> Option<Module> {
        let cache = modules.cache_of(&file);
        let version = (modules.maker, stamp);
        let mut fresh = None;
        // The analysis is written last, and an interrupted command may not have come to that.
        let is_usable = |summary: &Summary| summary.version == version && analysis_path(&cache).exists();
        let summary = match file::read::<Summary>(&cache).ok().filter(is_usable) {
            Some(summary) => summary,
            None => {
                let memo = memo.unwrap_or_else(|| notes::read(&cache, modules.maker));
                let found = analyse_file(&file.path, stamp, &modules.roots, memo)?;
                let Analysed { ref analysis, framework, .. } = found;
                let exports = Packed::plain(&analysis.exports);
                let summary = Summary { version, manifest: analysis.manifest.id, framework, exports, cases: None };
                // A cache that cannot be written only costs time.
                _ = std::fs::remove_file(analysis_path(&cache));
                _ = file::write(&cache, &summary, Durability::Cache);
                fresh = Some(found);
                summary
            }
        };
        let module = Module {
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
            analysis: OnceLock::new(),
            remade: OnceLock::new(),
            saving: Mutex::default(),
            cache,
            roots: modules.roots.clone(),
            maker: modules.maker,
        };
        if let Some(analysed) = fresh {
            _ = module.analysis.set(Some(module.save(analysed)));
        }
        Some(module)
    }

    /// Writes `analysis` to the cache soon, while we go on.
    fn save(&self, Analysed { analysis, memo, bytes, .. }: Analysed) -> Analysis {
        let (cache, maker) = (self.cache.clone(), self.maker);
        let cached = Cached { version: (maker, self.stamp), analysis: analysis.clone() };
        let write = move || {
            std::thread::park_timeout(SAVING_DELAY);
            _ = file::write(&analysis_path(&cache), &cached, Durability::Cache);
            notes::write(&cache, maker, memo);
            drop(bytes);
        };
        *crate::locked(&self.saving) = std::thread::Builder::new().spawn(write).ok();
        analysis
    }

    /// Ends the delay before its analysis is written.
    pub fn start_saving(&self) {
        crate::locked(&self.saving).iter().for_each(|writer| writer.thread().unpark());
    }

    fn finish_saving(&self) {
        self.start_saving();
        _ = crate::locked(&self.saving).take().map(JoinHandle::join);
    }

    /// `None` if the file has been replaced and its analysis is gone too.
    pub(crate) fn analysis(&self) -> Option<&Analysis> {
        let is_ours = |analysis: &Analysis| analysis.manifest.id == self.manifest_id;
        let read = || {
            let cached = file::read::<Cached>(&analysis_path(&self.cache)).ok()?;
            Some(cached.analysis).filter(|analysis| cached.version == (self.maker, self.stamp) && is_ours(analysis))
        };
        self.analysis.get_or_init(read).as_ref().or_else(|| {
            // Under no lock: an analysis needs the pool's threads, which may be waiting here too.
            if self.remade.get().is_none() {
                let remade = analyse_file(&self.path, self.stamp, &self.roots, Memo::default());
                let remade = remade.filter(|it| is_ours(&it.analysis));
                self.remade.get_or_init(|| remade.map(|analysis| self.save(analysis)));
            }
            self.remade.get()?.as_ref()
        })
    }

    pub fn manifest(&self) -> Option<&Manifest> {
        self.analysis().map(|analysis| &analysis.manifest)
    }

    pub(crate) fn exports(&self) -> Vec<Digest> {
        crate::locked(&self.summary).exports.unpack().unwrap_or_default()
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
        identity(self.seen_path(configuration)).is_some_and(|it| Some(it) == identity(analysis_path(&self.cache)))
    }

    /// Its manifest as [`Module::mark_seen`] left it, if that differs from the present one.
    pub fn previous_manifest(&self, configuration: &Configuration) -> Option<Manifest> {
        let cached = file::read::<Cached>(&self.seen_path(configuration)).ok()?;
        Some(cached.analysis.manifest)
            .filter(|manifest| cached.version.0 == self.maker && manifest.id != self.manifest_id)
    }

    /// Keeps this build's analysis, as a second name for its file, to tell later what has changed since.
    pub fn mark_seen(&self, configuration: &Configuration) {
        let seen = self.seen_path(configuration);
        self.finish_saving();
        // Without it, the next command only says less about what changed.
        _ = std::fs::remove_file(&seen);
        _ = std::fs::hard_link(analysis_path(&self.cache), seen);
    }
}
