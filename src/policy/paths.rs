//! Paths as profiles write them, and as the file system has them.

use std::path::{Component, Path, PathBuf};
use std::str::FromStr;
use std::{fmt, fs};

use globset::{GlobBuilder, GlobMatcher};

use crate::plan::{Inode, MAX_LINKS};

/// A path with every link followed, and the links that it took to get there.
#[derive(Clone, Debug, PartialEq)]
pub struct Resolved {
    pub path: PathBuf,
    /// Each link's own place, and its target as written.
    pub links: Vec<(PathBuf, PathBuf)>,
    /// `None` if nothing is there, or nothing that this user can reach.
    pub inode: Option<Inode>,
}

impl Resolved {
    /// Resolves an absolute path. Whatever part of it does not exist is taken as written.
    pub fn new(path: &Path) -> Self {
        Self::beneath(Path::new("/"), path)
    }

    /// Resolves `rest` from `folder`, which holds no links.
    pub fn beneath(folder: &Path, rest: &Path) -> Self {
        let mut resolved = Self { path: folder.to_owned(), links: Vec::new(), inode: None };
        if resolved.walk(rest) && resolved.inode.is_none() {
            resolved.inode = inode(&resolved.path);
        }
        resolved
    }

    /// The same as `new`, but quicker for a path beneath `folder`, which holds no links.
    pub fn near(folder: &Path, path: &Path) -> Self {
        path.strip_prefix(folder).map_or_else(|_| Self::new(path), |rest| Self::beneath(folder, rest))
    }

    /// Returns false if the end is known not to exist.
    fn walk(&mut self, path: &Path) -> bool {
        let mut exists = true;
        for component in path.components() {
            self.inode = None;
            match component {
                Component::ParentDir => exists = self.path.pop() || exists,
                Component::RootDir => self.path = PathBuf::from("/"),
                Component::Normal(name) => {
                    self.path.push(name);
                    exists = exists && self.follow();
                }
                Component::CurDir | Component::Prefix(_) => {}
            }
        }
        exists
    }

    fn follow(&mut self) -> bool {
        let Ok(metadata) = fs::symlink_metadata(&self.path) else { return false };
        if !metadata.is_symlink() {
            self.inode = Some(Inode::from(&metadata));
        } else if self.links.len() < MAX_LINKS
            && let Ok(target) = fs::read_link(&self.path)
        {
            self.links.push((self.path.clone(), target.clone()));
            self.path.pop();
            return self.walk(&target);
        }
        true
    }

    pub fn is_folder(&self) -> bool {
        self.inode.is_some_and(|inode| inode.folder)
    }
}

/// The file at `path`, unless that is a link.
pub fn inode(path: &Path) -> Option<Inode> {
    fs::symlink_metadata(path).ok().filter(|metadata| !metadata.is_symlink()).as_ref().map(Inode::from)
}

/// A path in a profile: absolute, or beginning with `~`, `$workspace` or `$roots`.
#[derive(Clone, Debug, PartialEq)]
pub struct PathSpec {
    pub anchor: Anchor,
    pub rest: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Anchor {
    Top,
    Home,
    Workspace,
    Roots,
}

const ANCHORS: [(&str, Anchor); 4] =
    [("", Anchor::Top), ("~", Anchor::Home), ("$workspace", Anchor::Workspace), ("$roots", Anchor::Roots)];

impl FromStr for PathSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (first, rest) = text.trim().split_once('/').unwrap_or((text.trim(), ""));
        let anchor = ANCHORS.iter().find(|(name, _)| first.eq_ignore_ascii_case(name));
        match anchor {
            Some(&(_, anchor)) if !text.trim().is_empty() && !text.contains('\0') => {
                Ok(Self { anchor, rest: rest.trim_matches('/').into() })
            }
            _ => Err(format!("the path {text:?} must start with /, ~, $workspace or $roots")),
        }
    }
}

impl fmt::Display for PathSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match ANCHORS.iter().find(|(_, anchor)| *anchor == self.anchor).map_or("", |(name, _)| name) {
            name if !name.is_empty() && self.rest.as_os_str().is_empty() => f.write_str(name),
            name => write!(f, "{name}/{}", self.rest.display()),
        }
    }
}

super::serde_as_text!(PathSpec);

/// A [`PathSpec`] that may hold `*`, `**`, `?`, `[…]` and `{…}`.
#[derive(Clone, Debug)]
pub struct Pattern {
    /// The part before the first wildcard.
    pub start: PathSpec,
    glob: Option<GlobMatcher>,
}

impl Pattern {
    /// Matches only this absolute path, whatever characters it has.
    pub fn literal(path: &Path) -> Self {
        Self {
            start: PathSpec { anchor: Anchor::Top, rest: path.strip_prefix("/").unwrap_or(path).to_owned() },
            glob: None,
        }
    }

    /// How many folders deep beneath its start it can match. `None` if it has no wildcard.
    pub fn depth(&self) -> Option<usize> {
        let text = self.glob.as_ref()?.glob().glob();
        Some(if text.contains("**") { usize::MAX } else { text.split('/').count() })
    }

    /// `rest` is a path beneath the place that `self.start` stands for.
    pub fn matches(&self, rest: &Path) -> bool {
        self.glob.as_ref().is_some_and(|glob| glob.is_match(rest))
    }
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some(wildcard) = text.find(['*', '?', '[', '{']) else {
            return Ok(Self { start: text.parse()?, glob: None });
        };
        let (start, glob) = text.split_at(text[..wildcard].rfind('/').map_or(text.len(), |slash| slash + 1));
        let start = start.parse()?;
        let glob = GlobBuilder::new(glob.trim_end().trim_end_matches('/')).literal_separator(true).build();
        Ok(Self { start, glob: Some(glob.map_err(|error| error.to_string())?.compile_matcher()) })
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.glob {
            Some(glob) => write!(f, "{}/{}", self.start.to_string().trim_end_matches('/'), glob.glob()),
            None => self.start.fmt(f),
        }
    }
}

super::serde_as_text!(Pattern);
