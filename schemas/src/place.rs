//! Paths that mean the same in another checkout, home or machine.

use crate::settings::Paths;
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Root {
    Project,
    Build,
    Toolchain,
    CargoHome,
    Home,
    System,
}

/// A path relative to one of the [`Roots`].
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Place {
    pub root: Root,
    #[serde(with = "serde_bytes")]
    path: Vec<u8>,
}

impl Place {
    pub fn new(root: Root, path: impl AsRef<Path>) -> Place {
        Place { root, path: path.as_ref().as_os_str().as_bytes().to_vec() }
    }

    pub fn path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.path))
    }

    /// Whether its text starts with `other`'s. Such places sort together.
    pub fn starts_like(&self, other: &Place) -> bool {
        self.root == other.root && self.path.starts_with(&other.path)
    }

    /// The place with each `..` applied to the text, as if no link were on the way.
    pub fn tidied(&self) -> Place {
        Place::new(self.root, tidy(self.path()))
    }

    pub fn is_matched_by(&self, patterns: &Paths) -> bool {
        !patterns.patterns.is_empty() && patterns.matches(Path::new(&self.tidied().to_string()))
    }

    /// Whether this is `other` or lies below it.
    pub fn is_within(&self, other: &Place) -> bool {
        self.root == other.root && self.path().starts_with(other.path())
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let prefix = match self.root {
            Root::Project if self.path.is_empty() => ".",
            Root::Project => "",
            Root::Build => "<build>/",
            Root::Toolchain => "<toolchain>/",
            Root::CargoHome => "<cargo>/",
            Root::Home => "~/",
            Root::System => "/",
        };
        write!(f, "{prefix}{}", self.path().display())
    }
}

/// Applies each `..` to the text of a path.
pub fn tidy(path: &Path) -> PathBuf {
    let mut tidied = PathBuf::new();
    for component in path.components() {
        if component != Component::ParentDir || tidied.ends_with("..") || !tidied.pop() {
            tidied.push(component);
        }
    }
    tidied
}

/// Where each [`Root`] is on this machine.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Roots {
    /// Longest first, so that the innermost root wins.
    folders: Vec<(Root, PathBuf)>,
}

impl Roots {
    pub fn new(folders: impl IntoIterator<Item = (Root, PathBuf)>) -> Roots {
        let mut folders: Vec<_> = folders
            .into_iter()
            .filter(|(_, path)| path.is_absolute() && path.parent().is_some())
            .map(|(root, path)| (root, path.components().collect::<PathBuf>()))
            .collect();
        folders.sort_by_key(|(root, path)| (std::cmp::Reverse(path.as_os_str().len()), *root));
        Roots { folders }
    }

    pub fn folder(&self, root: Root) -> &Path {
        self.folders.iter().find(|it| it.0 == root).map_or(Path::new("/"), |it| &it.1)
    }

    /// Only the roots whose paths a compiler writes into programs.
    pub fn embedded(&self) -> Roots {
        Roots { folders: self.folders.iter().filter(|it| it.0 != Root::Home).cloned().collect() }
    }

    pub fn place(&self, path: &Path) -> Place {
        let inside = self.folders.iter().find_map(|(root, folder)| Some((*root, path.strip_prefix(folder).ok()?)));
        let (root, rest) = inside.unwrap_or((Root::System, path.strip_prefix("/").unwrap_or(path)));
        Place::new(root, rest)
    }

    pub fn resolve(&self, place: &Place) -> PathBuf {
        let folder = self.folder(place.root);
        if place.path.is_empty() { folder.to_owned() } else { folder.join(place.path()) }
    }

    /// Replaces each mention of a root's folder with a marker that is the same everywhere.
    pub fn neutralise<'a>(&self, text: &'a [u8]) -> Cow<'a, [u8]> {
        let mut result = Vec::new();
        let mut copied = 0;
        for slash in memchr::memchr_iter(b'/', text) {
            let mentioned = self.folders.iter().find(|it| text[slash..].starts_with(it.1.as_os_str().as_bytes()));
            if let Some((root, folder)) = mentioned.filter(|_| slash >= copied) {
                result.extend_from_slice(&text[copied..slash]);
                result.extend_from_slice(&[0xff, b'<', b'0' + *root as u8, b'>', 0xff]);
                copied = slash + folder.as_os_str().len();
            }
        }
        if copied == 0 {
            return Cow::Borrowed(text);
        }
        result.extend_from_slice(&text[copied..]);
        Cow::Owned(result)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn roots(project: &str) -> Roots {
        Roots::new([(Root::Project, project.into()), (Root::Build, format!("{project}/target").into())])
    }

    #[test]
    fn the_innermost_root_wins() {
        let here = roots("/a/shop");
        let place = here.place(Path::new("/a/shop/target/debug/till"));
        assert_eq!(place, Place::new(Root::Build, "debug/till"));
        assert_eq!(roots("/b").resolve(&place), Path::new("/b/target/debug/till"));
        assert_eq!(here.place(Path::new("/a/shopping")), Place::new(Root::System, "a/shopping"));
    }

    #[test]
    fn text_is_the_same_in_any_checkout() {
        let (short, long) = (roots("/a"), roots("/much/longer"));
        assert_eq!(short.neutralise(b"x /a/d:/a/target"), long.neutralise(b"x /much/longer/d:/much/longer/target"));
        assert_ne!(short.neutralise(b"/a/d"), short.neutralise(b"/a/target/d"));
    }
}
