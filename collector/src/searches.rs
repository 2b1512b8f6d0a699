//! Spares starting programs most of their pauses: the loader logs where it finds no library, and we read that once.

use rustc_hash::FxHashMap;
use std::path::PathBuf;
use std::sync::LazyLock;
use testimpact_binary::{map_file, patch_search};
use testimpact_schemas::probe::SearchPatch;
use testimpact_trace::{Event, Listener, Notification, QuietSearch, Task};

/// The loader asks for this once, before it searches.
const PRELOAD: &str = "/etc/ld.so.preload";
/// If it opens this next, it has no folders to search first.
const CACHE: &str = "/etc/ld.so.cache";

/// For the system's loader. Any other is paused at each call.
static PATCH: LazyLock<Option<SearchPatch>> =
    LazyLock::new(|| patch_search(&map_file(&std::fs::File::open("/lib64/ld-linux-x86-64.so.2").ok()?).ok()?));

#[derive(Default)]
pub struct Searches {
    about_to_search: FxHashMap<Task, Notification>,
    quiet: FxHashMap<Task, QuietSearch>,
    /// A test that sends signals can end a loader in mid-search.
    has_signalled: bool,
    has_lost_log: bool,
}

impl Searches {
    /// Sees every call before it is answered. Returns the paths that its task's loader has found missing meanwhile.
    pub fn follow(&mut self, listener: &Listener, call: &Notification, events: &[Event]) -> Vec<PathBuf> {
        let earlier = self.about_to_search.remove(&call.task).filter(|_| !self.has_signalled);
        match (events, earlier) {
            ([Event::Path(_, path)], _) if path.as_os_str() == PRELOAD => {
                self.about_to_search.insert(call.task, *call);
            }
            ([Event::Path(_, path)], Some(earlier)) if path.as_os_str() != CACHE => {
                let search = PATCH.as_ref().and_then(|patch| QuietSearch::start(listener, &earlier, call, patch));
                self.has_lost_log |= search.and_then(|search| self.quiet.insert(call.task, search)).is_some();
            }
            ([Event::Signals], _) => {
                self.has_lost_log = self.are_incomplete();
                self.has_signalled = true;
            }
            ([Event::ProgramStarts | Event::Exits(_)], _) => {
                let Some(search) = self.quiet.remove(&call.task) else { return Vec::new() };
                let missing = search.restore().and_then(|()| search.missing());
                self.has_lost_log |= missing.is_err() && !self.has_signalled;
                let absolute = |path: PathBuf| match path.is_absolute() {
                    true => path,
                    false => call.task.proc("cwd").read_link().unwrap_or_default().join(path).components().collect(),
                };
                return missing.into_iter().flatten().map(absolute).collect();
            }
            _ => {}
        }
        Vec::new()
    }

    /// Whether a loader ended of itself before we had read its log.
    pub fn are_incomplete(&self) -> bool {
        self.has_lost_log || (!self.has_signalled && self.quiet.values().any(QuietSearch::is_lost))
    }

    /// For processes that are no test's: forgets those that have ended.
    pub fn forget_lost(&mut self) {
        self.quiet.retain(|_, search| !search.is_lost());
        self.has_signalled = false;
    }
}
