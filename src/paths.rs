//! Paths as the file system has them. The planner decides by these, since a link can lead anywhere.

use std::fs;
use std::path::{Component, Path, PathBuf};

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
        let mut resolved = Self {
            path: folder.to_owned(),
            links: Vec::new(),
            inode: None,
        };
        if resolved.walk(rest) && resolved.inode.is_none() {
            resolved.inode = inode(&resolved.path);
        }
        resolved
    }

    /// The same as `new`, but quicker for a path beneath `folder`, which holds no links.
    pub fn near(folder: &Path, path: &Path) -> Self {
        path.strip_prefix(folder)
            .map_or_else(|_| Self::new(path), |rest| Self::beneath(folder, rest))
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
        let Ok(metadata) = fs::symlink_metadata(&self.path) else {
            return false;
        };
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
    fs::symlink_metadata(path)
        .ok()
        .filter(|metadata| !metadata.is_symlink())
        .as_ref()
        .map(Inode::from)
}
