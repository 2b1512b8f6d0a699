//! Finds programs and shared libraries in folders, for build systems that do not list what they made.

use crate::project::ModuleFile;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use testimpact_schemas::ModuleKey;

/// Whether the file starts like an x86-64 ELF program or shared library.
pub fn is_module(path: &Path) -> bool {
    let mut header = [0; 20];
    let read = std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut header));
    read.is_ok() && header.starts_with(b"\x7fELF\x02") && matches!(header[16..], [2 | 3, 0, 62, 0])
}

/// The modules at or below `path`, without following links or entering hidden folders or CMake's own.
pub fn modules_below(path: &Path, depth: usize, found: &mut Vec<PathBuf>) {
    let Ok(metadata) = path.symlink_metadata() else { return };
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    if metadata.is_file() {
        let runnable = metadata.permissions().mode() & 0o111 != 0 || name.ends_with(".so") || name.contains(".so.");
        found.extend((runnable && !name.ends_with(".debug") && is_module(path)).then(|| path.to_owned()));
    } else if let Some(entries) = path.read_dir().ok().filter(|_| metadata.is_dir() && depth > 0) {
        for entry in entries.flatten() {
            let name = entry.file_name();
            if !name.as_encoded_bytes().starts_with(b".") && name != "CMakeFiles" {
                modules_below(&entry.path(), depth - 1, found);
            }
        }
    }
}

/// Names each module by its path below the first of `bases` that holds it.
pub fn named(mut paths: Vec<PathBuf>, bases: &[&Path]) -> Vec<ModuleFile> {
    paths.sort_unstable();
    paths.dedup();
    let key =
        |path: &Path| bases.iter().find_map(|base| path.strip_prefix(base).ok()).unwrap_or(path).display().to_string();
    let mut modules: Vec<ModuleFile> = Vec::new();
    for path in paths {
        let short = ModuleKey(key(&path));
        let taken = modules.iter().any(|module| module.key == short);
        modules.push(ModuleFile {
            key: if taken { ModuleKey(path.display().to_string()) } else { short },
            path,
            has_hashed_name: false,
        });
    }
    modules
}
