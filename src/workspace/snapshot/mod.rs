//! What a folder held at one moment: each path's kind, mode and content hash.
//!
//! Content lies in the [`Objects`] that all snapshots share. **Bulk** is left out: large folders and
//! files that git ignores, and for a view git's objects. So is the content of a hidden file.
//!
//! A view checks one out. For checkpoints, a [`Tracker`] keeps one up to date, and each state that
//! it has seen can be read back as a [`Stored`].

mod bulk;
mod checkout;
mod events;
mod ignored;
mod layer;
mod node;
mod objects;
mod progress;
mod stored;
mod take;
mod tracker;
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
pub use stored::{Differences, Item, Marks, Stored};
pub use take::{Camera, Usage};
pub use tracker::{Judge, State, Subject, Tracker};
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
    /// Then it can be written without an event in its folder.
    pub has_other_names: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    Node(Node),
    Bulk,
    /// By the profile.
    Hidden {
        is_folder: bool,
    },
    /// It can't be read. For a view, that counts as hidden.
    Closed {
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

impl Entry {
    fn is_unread(&self) -> bool {
        matches!(&self.kind, Kind::Node(node) if node.is_file() && node.hash().is_none())
    }

    /// Whether `later` is a file that need not be read, since it is still this one.
    fn vouches_for(&self, later: &Self) -> bool {
        self.is_settled
            && self.stamp == later.stamp
            && later.is_unread()
            && self.kind.hash().is_some()
    }
}

impl Kind {
    pub fn node(&self) -> Option<&Node> {
        match self {
            Self::Node(node) => Some(node),
            Self::Bulk | Self::Hidden { .. } | Self::Closed { .. } => None,
        }
    }

    pub fn hash(&self) -> Option<Hash> {
        self.node()?.hash()
    }

    /// `None` for bulk.
    fn is_folder(&self) -> Option<bool> {
        match self {
            Self::Node(node) => Some(is_folder(Some(node))),
            Self::Bulk => None,
            Self::Hidden { is_folder } | Self::Closed { is_folder } => Some(*is_folder),
        }
    }
}

impl Snapshot {
    pub fn get(&self, path: &Path) -> Option<&Entry> {
        self.entries.get(path.as_os_str())
    }

    pub fn node(&self, path: &Path) -> Option<&Node> {
        self.get(path)?.kind.node()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Path, &Entry)> {
        let entries = self.entries.iter();
        entries.map(|(path, entry)| (Path::new(path), entry))
    }

    pub fn hashes(&self) -> impl Iterator<Item = Hash> {
        self.entries.values().filter_map(|entry| entry.kind.hash())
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

    pub fn save(&self, file: &Path) -> io::Result<()> {
        save(self, file)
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

/// It is whole after a crash, but may be lost in a power cut.
fn save(snapshots: &impl Serialize, file: &Path) -> io::Result<()> {
    let draft = tempfile::NamedTempFile::new_in(file.parent().unwrap_or(file))?;
    let bytes = postcard::to_stdvec(snapshots).map_err(io::Error::other)?;
    draft.as_file().write_all(&bytes)?;
    Ok(draft.persist(file).map(drop)?)
}
