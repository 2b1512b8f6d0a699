//! The dep-info file that rustc writes beside each output.

use std::path::{Path, PathBuf};

pub struct Sources {
    pub files: Vec<PathBuf>,
    /// The lines about variables that `env!` read.
    pub variables: String,
}

impl Sources {
    /// What the library or program at `output` was compiled from. Relative paths start at `workspace`.
    pub fn of(output: &Path, workspace: &Path) -> Option<Sources> {
        let stem = output.file_stem()?.to_str()?;
        let stem = if output.extension().is_some() { stem.strip_prefix("lib")? } else { stem };
        let text = std::fs::read_to_string(output.with_file_name(format!("{stem}.d"))).ok()?;
        let (comments, rules): (Vec<_>, Vec<_>) = text.lines().partition(|line| line.starts_with('#'));
        // Each source has an empty rule of its own.
        let files =
            rules.iter().filter_map(|line| line.strip_suffix(':')).map(|path| workspace.join(path.replace("\\ ", " ")));
        Some(Sources { files: files.collect(), variables: comments.join("\n") })
            .filter(|sources| !sources.files.is_empty())
    }
}
