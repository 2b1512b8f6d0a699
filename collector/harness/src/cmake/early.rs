//! Lists the tests while the build goes on. That is only done where CTest's scripts are plain lists: one that includes
//! another, as `gtest_discover_tests` makes it, can run programs and write files.

use super::listing::Listing;
use std::path::Path;

/// How the lines of a plain script start, but for those that name a folder.
const PLAIN: [&str; 4] = ["#", "add_test(", "set_tests_properties(", "set_directory_properties("];
/// Deeper folders are taken for a cycle.
const DEPTH_LIMIT: usize = 64;

/// The text of the scripts in and below `folder`. `None` unless they are plain.
fn plain_scripts(folder: &Path, depth: usize) -> Option<String> {
    let is_customised = ["CTestCustom.cmake", "CTestCustom.ctest"].iter().any(|name| folder.join(name).exists());
    let path = Some(folder.join("CTestTestfile.cmake")).filter(|_| !is_customised && depth < DEPTH_LIMIT)?;
    let own = if path.exists() { std::fs::read_to_string(path).ok()? } else { String::new() };
    own.lines().map(str::trim).filter(|line| !line.is_empty()).try_fold(own.clone(), |all, line| {
        match line.strip_prefix("subdirs(\"").and_then(|rest| rest.strip_suffix("\")")) {
            Some(name) if !name.contains(['\\', '$', '"', ';']) => {
                Some(all + &plain_scripts(&folder.join(name), depth + 1)?)
            }
            _ => PLAIN.iter().any(|start| line.starts_with(start)).then_some(all),
        }
    })
}

pub(super) struct EarlyListing {
    scripts: String,
    listing: Listing,
}

impl EarlyListing {
    pub fn ask(folder: &Path, variant: Option<&str>) -> Option<EarlyListing> {
        let scripts = plain_scripts(folder, 0)?;
        // CTest searches for a program that has no full path, or that is missing, as one is while it is linked.
        let tests = scripts.lines().filter_map(|line| line.trim().strip_prefix("add_test("));
        let full_path = |test| str::split(test, '"').nth(1).filter(|program| program.starts_with('/'));
        let mut given: Vec<_> = tests.map(full_path).collect::<Option<_>>()?;
        let listing = Listing::ask(folder, variant).ok()?;
        let mut found: Vec<_> = listing.programs().collect::<Option<_>>()?;
        [&mut given, &mut found].into_iter().for_each(|programs| programs.sort_unstable());
        (given == found).then_some(EarlyListing { scripts, listing })
    }

    /// The listing, if the finished build would give the same.
    pub fn confirm(self, folder: &Path) -> Option<Listing> {
        let are_built = self.listing.programs().flatten().all(|program| Path::new(program).is_file());
        (are_built && plain_scripts(folder, 0)? == self.scripts).then_some(self.listing)
    }
}
