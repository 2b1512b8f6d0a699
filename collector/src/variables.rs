//! Which variables count, and their digests. Values are never stored.

use crate::digests::shorten;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use testimpact_harness::Environment;
use testimpact_schemas::input::Salt;
use testimpact_schemas::settings::Names;
use testimpact_schemas::{Digest, Root, Roots};

/// Stands for all that the loader reads, before any hook of ours is in place.
pub const LOADER: &str = "LD_*";

/// Set by test runners, us included, for each run anew. They never count.
const OF_RUNNERS: [&str; 3] = ["NEXTEST*", "__NEXTEST*", "TESTIMPACT_*"];

/// These differ between terminals, sessions and CI jobs. They count only for a test that asks for one by name.
#[rustfmt::skip]
const VOLATILE: &[&str] = &[
    "_", "PWD", "OLDPWD", "SHLVL", "HOSTNAME", "LS_COLORS", "COLUMNS", "LINES", "COLORTERM", "TERM", "TERM_*", "TMUX*",
    "STY", "WINDOW", "WINDOWID", "KITTY_*", "WEZTERM_*", "ALACRITTY_*", "KONSOLE_*", "GNOME_TERMINAL_*", "WT_SESSION",
    "VSCODE_*", "SSH_*", "GPG_TTY", "XDG_SESSION_*", "DBUS_SESSION_BUS_ADDRESS", "INVOCATION_ID", "JOURNAL_STREAM",
    "SYSTEMD_EXEC_PID", "STARSHIP_*", "MAKEFLAGS", "MFLAGS", "MAKELEVEL", "MAKE_TERM*", "CARGO_MAKEFLAGS",
    "RUST_RECURSION_COUNT", "RUSTUP_TOOLCHAIN_SOURCE", "CTEST_*", "DART_TEST_FROM_DART", "DASHBOARD_TEST_FROM_CTEST",
    "GITHUB_*", "RUNNER_*", "ACTIONS_*", "GITLAB_*", "BUILDKITE_*", "CIRCLE_*", "TRAVIS_*", "DRONE_*",
    "BITBUCKET_*", "TEAMCITY_*", "JENKINS_*", "HUDSON_*", "BUILD_ID", "BUILD_NUMBER", "BUILD_TAG", "BUILD_URL",
    "BUILD_BUILD*", "SYSTEM_JOB*", "AGENT_ID", "AGENT_NAME", "AGENT_MACHINENAME", "AGENT_JOB*", "HYPERFINE_*",
    "CI_JOB_*", "CI_PIPELINE_*", "CI_COMMIT_*", "CI_RUNNER_*", "CI_PROJECT_*", "CI_BUILD*", "CI_MERGE_REQUEST_*",
    "CI_OPEN_MERGE_REQUESTS", "CI_NODE_*", "CI_CONCURRENT_*", "CI_REGISTRY_*", "CI_DEPENDENCY_PROXY_*", "CI_SERVER_*",
    "CI_REPOSITORY_URL",
];

fn is_listed(name: &OsStr, list: &[&str]) -> bool {
    let name = name.as_bytes();
    list.iter().any(|pattern| {
        pattern.strip_suffix('*').map_or(name == pattern.as_bytes(), |prefix| name.starts_with(prefix.as_bytes()))
    })
}

pub fn never_counts(name: &OsStr) -> bool {
    is_listed(name, &OF_RUNNERS)
}

/// The variables that a test depends on if it can have read any of them.
pub fn all_that_count<'a>(environment: &'a Environment, ignored: &'a Names) -> impl Iterator<Item = &'a OsString> {
    environment.keys().filter(|name| !never_counts(name) && !is_listed(name, VOLATILE) && !ignored.matches(name))
}

fn keyed(salt: Salt) -> blake3::Hasher {
    let words = [salt.0[0], salt.0[1], 0, 0].map(u64::to_le_bytes);
    blake3::Hasher::new_keyed(&std::array::from_fn(|index| words[index / 8][index % 8]))
}

pub fn names_digest(environment: &Environment, ignored: &Names, salt: Salt) -> Digest {
    let mut hasher = keyed(salt);
    all_that_count(environment, ignored).for_each(|name| _ = hasher.update(name.as_bytes()).update(b"\0"));
    shorten(hasher.finalize())
}

pub fn digest(name: &OsStr, environment: &Environment, roots: &Roots, salt: Salt) -> Digest {
    let mut hasher = keyed(salt);
    let mut add = |name: &OsStr, value: &OsStr| {
        let value =
            if name == "LD_LIBRARY_PATH" { without_build_folders(value, roots) } else { value.as_bytes().to_vec() };
        hasher.update(name.as_bytes()).update(b"=").update(&roots.neutralise(&value)).update(b"\0");
    };
    if name == LOADER {
        let read = environment.iter().filter(|(name, _)| is_listed(name, &["LD_*", "GLIBC_TUNABLES", "MALLOC_*"]));
        read.for_each(|(name, value)| add(name, value));
    } else if let Some(value) = environment.get(name) {
        add(name, value);
    }
    shorten(hasher.finalize())
}

/// Cargo and nextest list their own folders differently. What the loader finds there is recorded by path.
fn without_build_folders(search_path: &OsStr, roots: &Roots) -> Vec<u8> {
    let folders = search_path.as_bytes().split(|&byte| byte == b':');
    let users = folders.filter(|folder| {
        ![Root::Build, Root::Toolchain].contains(&roots.place(OsStr::from_bytes(folder).as_ref()).root)
    });
    users.collect::<Vec<_>>().join(&b':')
}
