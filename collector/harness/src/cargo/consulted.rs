//! The paths that Cargo goes by when it decides that there is nothing to build.

use super::Sources;
use std::path::{Path, PathBuf};
use testimpact_schemas::{Root, Roots};

#[derive(Clone, Debug, Default)]
pub struct Consulted {
    /// Where Cargo was started.
    pub(super) folder: PathBuf,
    /// Each compiled file, with its package's folder.
    pub(super) outputs: Vec<(PathBuf, PathBuf)>,
    /// Each build script's `OUT_DIR`, with its package's folder.
    pub(super) scripts: Vec<(PathBuf, PathBuf)>,
}

/// A folder to take whole, with whether git's patterns leave files out of it.
type Tree = (PathBuf, bool);

impl Consulted {
    pub fn outside_packages(&self, roots: &Roots) -> std::collections::BTreeSet<PathBuf> {
        let is_outside = |package: &&PathBuf| ![Root::Project, Root::CargoHome].contains(&roots.place(package).root);
        self.outputs.iter().map(|output| &output.1).filter(is_outside).cloned().collect()
    }

    /// Files, which may be missing, and folders. `None` if rustc's notes on some output cannot be read.
    pub fn paths(&self, roots: &Roots) -> Option<(Vec<PathBuf>, Vec<Tree>)> {
        let (project, cargo_home) = (roots.folder(Root::Project), roots.folder(Root::CargoHome));
        let (mut files, mut trees) = (Vec::new(), vec![(project.to_owned(), true)]);
        let settings = [
            "Cargo.toml",
            "Cargo.lock",
            "rust-toolchain",
            "rust-toolchain.toml",
            ".cargo/config",
            ".cargo/config.toml",
        ];
        files.extend(self.folder.ancestors().flat_map(|folder| settings.map(|name| folder.join(name))));
        let rustup = std::env::var_os("RUSTUP_HOME").map_or(roots.folder(Root::Home).join(".rustup"), PathBuf::from);
        files.extend([
            cargo_home.join("config"),
            cargo_home.join("config.toml"),
            rustup.join("settings.toml"),
            roots.folder(Root::Toolchain).join("bin/rustc"),
        ]);

        for (output, package) in &self.outputs {
            files.push(output.clone());
            // Cargo takes a downloaded package to be unchanging.
            if !package.starts_with(cargo_home) {
                files.extend(Sources::of(&compiled_as(output)?, project)?.files);
                trees.push((package.clone(), true));
                files.extend(package.ancestors().map(|folder| folder.join("Cargo.toml")));
            }
        }
        for (out_dir, package) in &self.scripts {
            let said = std::fs::read(out_dir.with_file_name("output")).ok()?;
            let said = String::from_utf8_lossy(&said);
            let named = said.lines().filter_map(|line| {
                line.trim_start_matches("cargo:").trim_start_matches(':').strip_prefix("rerun-if-changed=")
            });
            trees.extend(
                named.map(|path| (package.join(path), false)).filter(|(path, _)| !path.starts_with(cargo_home)),
            );
        }
        files.extend(trees.iter().map(|tree| tree.0.clone()));
        trees.sort();
        trees.dedup_by(|inner, outer| {
            inner == outer || (inner.1 && outer.1 && inner.0.starts_with(&outer.0) && outer.0 == project)
        });
        Some((files, trees))
    }
}

/// rustc's own name for an output, which Cargo may have linked to a plainer one.
fn compiled_as(output: &Path) -> Option<PathBuf> {
    use std::os::unix::fs::MetadataExt;
    let (folder, file) = (output.parent()?, output.metadata().ok()?);
    if folder.ends_with("deps") {
        return Some(output.to_owned());
    }
    let candidates =
        [folder.join("deps"), folder.to_owned()].into_iter().flat_map(|folder| folder.read_dir()).flatten().flatten();
    candidates
        .filter(|entry| std::os::unix::fs::DirEntryExt::ino(entry) == file.ino())
        .map(|entry| entry.path())
        .find(|path| path != output)
}
