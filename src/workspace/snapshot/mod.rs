//! What a folder held at one moment: each path's kind, mode and content hash.
//!
//! Content lies in the [`Objects`] that all snapshots share. **Bulk** is left out: git's objects,
//! and large folders and files that git ignores. So is the content of a hidden file.

mod bulk;
mod checkout;
mod ignored;
mod node;
mod objects;
mod progress;
mod take;
mod tree;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

pub use checkout::Checkout;
pub use ignored::IgnoreRules;
pub use node::{Content, Hash, Moment, Node, Stamp, Stat, await_tick, file_clock, is_folder};
pub use objects::Objects;
pub use progress::Progress;
use serde::{Deserialize, Serialize};
pub use take::Camera;
pub use tree::{Tree, is_git, unless_absent};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Snapshot {
    /// By their paths from the top, which is the empty one. Bytes compare far faster than paths do,
    /// and a folder still comes before what is in it.
    pub entries: BTreeMap<OsString, Entry>,
    /// What was not read, also within bulk.
    pub hidden: BTreeSet<OsString>,
}

pub static EMPTY: Snapshot = Snapshot {
    entries: BTreeMap::new(),
    hidden: BTreeSet::new(),
};

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    pub kind: Kind,
    pub role: Role,
    /// That of the file that it was read from, or checked out to.
    pub stamp: Stamp,
    /// Whether any later change must have given the file another stamp.
    pub is_settled: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    Node(Node),
    Bulk,
    /// Hidden by the profile, or not readable.
    Hidden {
        is_folder: bool,
    },
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Role {
    /// Tracked, or untracked and not ignored.
    Plain,
    Ignored,
    /// It is a git folder, or lies in one.
    Git,
}

impl Snapshot {
    pub fn get(&self, path: &Path) -> Option<&Entry> {
        self.entries.get(path.as_os_str())
    }

    pub fn node(&self, path: &Path) -> Option<&Node> {
        match &self.get(path)?.kind {
            Kind::Node(node) => Some(node),
            Kind::Bulk | Kind::Hidden { .. } => None,
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Path, &Entry)> {
        let entries = self.entries.iter();
        entries.map(|(path, entry)| (Path::new(path), entry))
    }

    pub fn hashes(&self) -> impl Iterator<Item = Hash> {
        self.entries.values().filter_map(|entry| match &entry.kind {
            Kind::Node(node) => node.hash(),
            _ => None,
        })
    }

    /// The folders that hold a `.git`.
    pub fn work_trees(&self) -> impl Iterator<Item = &Path> {
        let gits = self.iter().filter(|(_, entry)| entry.role == Role::Git);
        gits.filter(|(path, _)| path.ends_with(".git"))
            .filter_map(|(path, _)| path.parent())
    }
}

/// A snapshot of each folder that makes up a workspace: its own, and after that the git folder of a
/// linked work tree.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Snapshots(pub Vec<(OsString, Snapshot)>);

impl Snapshots {
    pub fn load(file: &Path) -> io::Result<Self> {
        postcard::from_bytes(&std::fs::read(file)?).map_err(io::Error::other)
    }

    /// It is whole after a crash, but may be lost in a power cut.
    pub fn save(&self, file: &Path) -> io::Result<()> {
        let draft = tempfile::NamedTempFile::new_in(file.parent().unwrap_or(file))?;
        let bytes = postcard::to_stdvec(self).map_err(io::Error::other)?;
        draft.as_file().write_all(&bytes)?;
        Ok(draft.persist(file).map(drop)?)
    }

    pub fn of(&self, folder: &Path) -> Option<&Snapshot> {
        let found = self.0.iter().find(|(known, _)| known == folder);
        found.map(|(_, snapshot)| snapshot)
    }

    pub fn hashes(&self) -> impl Iterator<Item = Hash> {
        self.0.iter().flat_map(|(_, snapshot)| snapshot.hashes())
    }

    /// As absolute paths.
    pub fn hidden(&self) -> impl Iterator<Item = PathBuf> {
        self.0.iter().flat_map(|(folder, snapshot)| {
            snapshot
                .hidden
                .iter()
                .map(|path| Path::new(folder).join(path))
        })
    }
}
