//! CMake builds.

mod early;
mod listing;

use crate::project::{BuildOptions, Built, Project, Stage, Tell, run_step};
use crate::{HarnessError, scan};
use early::EarlyListing;
use listing::Listing;
use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Once;

const CACHE: &str = "CMakeCache.txt";
/// The build does not say what it is going to link. We expect this many of the modules that it linked last.
const FORESEEN: usize = 3;

struct CacheEntry {
    name: String,
    kind: String,
    value: String,
}

fn read_cache(build: &Path) -> Vec<CacheEntry> {
    let text = std::fs::read(build.join(CACHE)).unwrap_or_default();
    let entry = |line: &str| {
        let (declaration, value) = line.split_once('=').filter(|_| !line.starts_with(['#', '/']))?;
        let (name, kind) = declaration.rsplit_once(':')?;
        Some(CacheEntry { name: name.into(), kind: kind.into(), value: value.into() })
    };
    String::from_utf8_lossy(&text).lines().filter_map(entry).collect()
}

fn cached(cache: &[CacheEntry], name: &str) -> Option<String> {
    cache.iter().find(|entry| entry.name == name && !entry.value.is_empty()).map(|entry| entry.value.clone())
}

/// The source folder that `build` was configured for.
pub(crate) fn source_of(build: &Path) -> Option<PathBuf> {
    Path::new(&cached(&read_cache(build), "CMAKE_HOME_DIRECTORY")?).canonicalize().ok()
}

/// The outermost folder of the project that `folder` is a part of, without leaving its repository.
pub(crate) fn top_folder(folder: &Path) -> PathBuf {
    let mut top = folder;
    for ancestor in folder.ancestors() {
        let lists = std::fs::read(ancestor.join("CMakeLists.txt")).ok();
        let top_is_project =
            std::fs::read_to_string(top.join("CMakeLists.txt")).is_ok_and(|it| it.to_lowercase().contains("project("));
        match lists {
            Some(_) => top = ancestor,
            None if top_is_project => break,
            None => {}
        }
        if ancestor.join(".git").exists() || (ancestor == top && configured_folders(top).next().is_some()) {
            break;
        }
    }
    top.to_owned()
}

/// Build folders of `root` where people and editors put them: `build`, `build/debug`, `out/build/x`, `cmake-build-x`.
fn configured_folders(root: &Path) -> impl Iterator<Item = PathBuf> {
    let children = |folder: PathBuf| folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let parents = ["", "build", "_build", "out", "out/build"].map(|parent| root.join(parent));
    let candidates = [root.to_owned()].into_iter().chain(parents.into_iter().flat_map(children));
    candidates.filter(move |folder| source_of(folder).as_deref() == Some(root))
}

pub(crate) fn build_folder(project: &Project, options: &BuildOptions) -> PathBuf {
    let given = options.build_dir.as_ref().map(|folder| project.folder.join(folder));
    let current =
        || project.folder.ancestors().find(|it| source_of(it).as_ref() == Some(&project.root)).map(Path::to_owned);
    let usual = project.root.join("build");
    let found = || configured_folders(&project.root).min_by_key(|folder| (*folder != usual, folder.clone()));
    let folder = given.or_else(current).or_else(found).unwrap_or(usual.clone());
    folder.canonicalize().unwrap_or(folder)
}

fn configure(root: &Path, build: &Path, arguments: &[String], options: &BuildOptions) -> Result<(), HarnessError> {
    let mut command = Command::new("cmake");
    command.arg("-S").arg(root).arg("-B").arg(build).args(arguments);
    run_step(command, options, &|_| true)
}

/// Configures a build folder for `copy` with the settings of `project`'s, and returns it.
pub(crate) fn prepare_copy(project: &Project, copy: &Project, options: &BuildOptions) -> Result<PathBuf, HarnessError> {
    let original = build_folder(project, options);
    let build = copy.root.join(original.strip_prefix(&project.root).unwrap_or(Path::new("build")));
    let cache = read_cache(&original);
    let moved = |value: &str| {
        let value = value.replace(&*original.to_string_lossy(), &build.to_string_lossy());
        value.replace(&*project.root.to_string_lossy(), &copy.root.to_string_lossy())
    };
    let chosen = cache.iter().filter(|entry| !["INTERNAL", "STATIC"].contains(&&*entry.kind));
    let mut arguments: Vec<_> =
        chosen.map(|entry| format!("-D{}:{}={}", entry.name, entry.kind, moved(&entry.value))).collect();
    arguments.extend(cached(&cache, "CMAKE_GENERATOR").map(|generator| format!("-G{generator}")));
    configure(&copy.root, &build, &arguments, options)?;
    Ok(build)
}

pub(crate) fn build(project: &Project, options: &BuildOptions, tell: Tell) -> Result<Built, HarnessError> {
    let folder = build_folder(project, options);
    if !folder.join(CACHE).exists() && !options.as_it_is {
        configure(&project.root, &folder, &["-DCMAKE_BUILD_TYPE=Debug".into()], options)?;
    }
    let folder = folder.canonicalize().unwrap_or(folder);
    let cache = read_cache(&folder);
    let variants = cached(&cache, "CMAKE_CONFIGURATION_TYPES").unwrap_or_default();
    let variant = variants.split(';').find(|it| Some(*it) == options.name.as_deref()).or(variants.split(';').next());
    let variant = variant.filter(|it| !it.is_empty());

    let mut command = Command::new("cmake");
    command.arg("--build").arg(&folder).args(variant.iter().flat_map(|it| ["--config", it]));
    if std::env::var_os("CMAKE_BUILD_PARALLEL_LEVEL").is_none() {
        command.arg("--parallel").arg(std::thread::available_parallelism().map_or(1, usize::from).to_string());
    }
    let roots = project.roots(Some(&folder), None);
    let built_paths = || {
        let mut paths = Vec::new();
        scan::modules_below(&folder, usize::MAX, &mut paths);
        paths
    };
    let tell_of =
        |stage, paths| scan::named(paths, &[&folder]).into_iter().for_each(|module| tell(stage, module, roots.clone()));
    let foresee = || {
        let mut paths = built_paths();
        paths.sort_by_cached_key(|path| Reverse(path.metadata().and_then(|it| it.modified()).ok()));
        paths.truncate(FORESEEN);
        tell_of(Stage::Compiling, paths);
    };
    let at_work = Once::new();
    let early = std::thread::scope(|scope| {
        if options.as_it_is {
            return Ok(None);
        }
        let early = scope.spawn(|| EarlyListing::ask(&folder, variant));
        let is_news = |line: &str| {
            let is_work = line.contains("Building ") || line.contains("Linking ");
            if is_work {
                at_work.call_once(|| _ = scope.spawn(foresee));
            }
            is_work
        };
        run_step(command, options, &is_news).map(|()| early.join().ok().flatten())
    })?;
    let listing = early.and_then(|early| early.confirm(&folder)).map(Ok).unwrap_or_else(|| {
        if at_work.is_completed() {
            tell_of(Stage::Linked, built_paths());
        }
        Listing::ask(&folder, variant)
    })?;

    let mut paths = built_paths();
    // Some projects put their programs among their sources.
    let programs = listing.programs().flatten().filter_map(|program| Path::new(program).parent());
    let mut outside: Vec<_> = programs.filter(|it| it.starts_with(&project.root) && !it.starts_with(&folder)).collect();
    outside.sort_unstable();
    outside.dedup();
    outside.into_iter().for_each(|parent| scan::modules_below(parent, 1, &mut paths));
    let modules = scan::named(paths, &[&folder, &project.root]);

    let suites = listing.suites(project, &folder, &modules)?;
    Ok(Built { roots, modules, libraries: Vec::new(), suites, consulted: None })
}
