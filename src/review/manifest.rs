//! What a view knows of each path that its runs have touched, and of their commits.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::path::{Path, PathBuf};

use cordon_policy::git::Repository;
use serde::{Deserialize, Serialize};

use crate::api::{Code, Name, Result, Review};
use crate::attributes::Attributes;
use crate::workspace::snapshot::{Hash, Node, Stamp};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Manifest {
    pub workspace: Name,
    /// The folder with the `HEAD` of the workspace's repository, if there is one.
    pub git_dir: Option<Name>,
    pub review: Review,
    /// Set from the start of a run until its changes are in `records`.
    pub is_running: bool,
    /// One for each repository. The workspace's own comes first.
    pub histories: Vec<History>,
    /// Whether there are commits that no apply has fetched.
    pub unfetched: bool,
    /// How many applies and undos have been completed.
    pub transactions: u64,
    /// How applies have moved the user's branches.
    pub advances: Vec<Advance>,
    /// The new branches that its work has been put on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub branches: Vec<String>,
    /// The absolute paths whose content the snapshot lacks.
    pub hidden: Vec<Name>,
    /// What no apply can copy, each with the reason.
    pub left_out: BTreeMap<Name, LeftOut>,
    pub records: BTreeMap<Name, Record>,
    /// The further projects of its runs. Each has a manifest of its own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub also: Vec<Name>,
    /// Theirs, from the moment that a transaction is committed until each is saved in its place.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub committed: Vec<Manifest>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LeftOut {
    GitFolder,
    TooDeep,
    Sparse,
}

#[serde_with::apply(
    Option => #[serde(default, skip_serializing_if = "Option::is_none")],
    Vec => #[serde(default, skip_serializing_if = "Vec::is_empty")],
    bool => #[serde(default, skip_serializing_if = "std::ops::Not::not")],
)]
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// What the change starts from: the snapshot's version, or what was last applied.
    pub base: Option<Node>,
    pub view: Option<Node>,
    /// That of the view's file when it was read. While it stays the same, so does `view`.
    pub stamp: Option<Box<Stamp>>,
    pub ignored: bool,
    /// The deleted file that this one was moved from.
    pub from: Option<Name>,
    /// Git ignores it, but it is half of a move. So it is applied. It is committed only if it was tracked.
    pub is_moved_ignored: bool,
    /// It lies in an ignored folder, such as a cache, and lands only since a folder above has moved.
    pub is_carried: bool,
    /// `base` may not be what the run saw.
    pub conflict: bool,
    /// Oldest first.
    pub applies: Vec<Applied>,
}

/// What an undo needs to know of one apply of one path.
#[serde_with::apply(Option => #[serde(default, skip_serializing_if = "Option::is_none")])]
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Applied {
    pub transaction: u64,
    pub base: Option<Node>,
    pub view: Option<Node>,
    /// What the host had before it and after, if it was a merge.
    pub merged: Option<Box<[Option<Node>; 2]>>,
    /// Those of the file or folder that it took away.
    pub attributes: Option<Box<Attributes>>,
}

/// The commits of one repository.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    /// It starts at the workspace.
    pub top: Name,
    pub git_dir: Name,
    /// Where `HEAD` was when the snapshot was taken, and where it is now.
    pub start: Option<String>,
    pub head: Option<String>,
    /// All that its refs named then.
    pub known: BTreeSet<String>,
    /// Each ref that leads to something new, with what it names.
    pub tips: BTreeMap<String, String>,
    /// A run has made it, so its commits go to the repository with this git folder instead.
    pub kept_in: Option<Name>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Advance {
    /// That of the workspace's repository, or of a submodule.
    pub git_dir: Name,
    /// `HEAD`, if that was detached.
    pub reference: String,
    pub from: Option<String>,
    pub to: String,
}

impl Record {
    pub fn is_pending(&self) -> bool {
        self.base != self.view
    }

    pub fn is_applied(&self) -> bool {
        !self.applies.is_empty()
    }

    /// The base before any apply.
    pub fn original(&self) -> Option<&Node> {
        self.applies
            .first()
            .map_or(&self.base, |first| &first.base)
            .as_ref()
    }

    /// What the view's runs have made of it, without what a later snapshot has brought.
    pub fn outcome(&self) -> Option<&Node> {
        let applied = self.applies.last().filter(|_| !self.is_pending());
        applied.map_or(&self.view, |last| &last.view).as_ref()
    }
}

impl Applied {
    /// What the host had before it, and after.
    pub fn on_host(&self) -> [Option<&Node>; 2] {
        match self.merged.as_deref() {
            Some([before, after]) => [before.as_ref(), after.as_ref()],
            None => [self.base.as_ref(), self.view.as_ref()],
        }
    }
}

impl Manifest {
    pub fn repository(&self) -> Option<Repository> {
        let Name(own) = self.git_dir.clone()?;
        Some(Repository::with_git_folder(&self.workspace.0, own))
    }

    pub fn own_history(&self) -> Option<&History> {
        self.histories.iter().find(|it| it.top == Name::default())
    }

    /// Those with new commits, in or beneath a submodule whose link is among `changed`.
    pub fn linked_histories<T>(&self, changed: &BTreeMap<PathBuf, T>) -> Vec<&History> {
        let is_linked = |it: &&History| {
            let is_changed = it.top.0.ancestors().any(|top| changed.contains_key(top));
            is_changed && it.kept_in.is_none() && it.head != it.start
        };
        self.histories.iter().filter(is_linked).collect()
    }

    /// The record at `path`, and those beneath it.
    pub fn within<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = (&'a Path, &'a Record)> {
        let onwards = self
            .records
            .range::<Path, _>((Bound::Included(path), Bound::Unbounded));
        onwards
            .map(|(name, record)| (name.0.as_path(), record))
            .take_while(move |(inner, _)| inner.starts_with(path))
    }

    /// What naming `path` stands for. That includes files that git ignores only if it ignores
    /// `path` too.
    pub fn named<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = (&'a Path, &'a Record)> {
        let with_ignored = self.records.get(path).is_some_and(|record| record.ignored);
        self.within(path)
            .filter(move |(_, record)| with_ignored || !record.ignored)
    }

    /// What callers and retention are told. `review` itself is never `Clean`.
    pub fn state(&self) -> Review {
        match self.review {
            Review::Discarded => Review::Discarded,
            _ if self.is_running => Review::Pending,
            Review::Pending if self.has_pending() => Review::Pending,
            Review::Pending if self.records.values().any(Record::is_applied) => Review::Applied,
            Review::Pending => Review::Clean,
            other => other,
        }
    }

    pub fn has_pending(&self) -> bool {
        self.unfetched
            || self
                .records
                .values()
                .any(|record| record.is_pending() && !record.ignored)
    }

    /// Forgets the changes that are not applied.
    pub fn discard(&mut self) {
        self.records.retain(|_, record| record.is_applied());
        // A later run may have changed an applied path again.
        for record in self.records.values_mut() {
            record.view = record.base.clone();
        }
        self.review = Review::Discarded;
        self.is_running = false;
        self.unfetched = false;
        self.left_out.clear();
    }

    /// Each change at or beneath `path`, from what to what. While an apply is due, that is what it
    /// would do.
    pub fn differences<'a>(
        &'a self,
        path: &'a Path,
    ) -> impl Iterator<Item = (&'a Path, Option<&'a Node>, Option<&'a Node>)> {
        let is_due = self.has_pending();
        let steps = self.named(path).map(move |(path, record)| match is_due {
            true => (path, record.base.as_ref(), record.view.as_ref()),
            false => (path, record.original(), record.outcome()),
        });
        steps.filter(|(_, from, to)| from != to)
    }

    /// Refuses a path that a caller has named, if it stands for no change.
    pub fn require_change(&self, path: &Path) -> Result<()> {
        let is_change = |(_, record): (_, &Record)| record.is_pending() || record.is_applied();
        if path.as_os_str().is_empty() || self.named(path).any(is_change) {
            return Ok(());
        }
        let name = Name(path.to_owned());
        let error = Code::NotFound.because(format_args!("there is no change at {name}"));
        Err(error.fix("name paths as `changes` and `ignored_paths` have them"))
    }

    /// The content that it may still need.
    pub fn hashes(&self) -> impl Iterator<Item = Hash> {
        let all = [self].into_iter().chain(&self.committed);
        all.flat_map(|it| it.records.values()).flat_map(|record| {
            let applied = record
                .applies
                .iter()
                .flat_map(|it| [it.on_host(), [it.base.as_ref(), it.view.as_ref()]]);
            let all = applied.chain([[record.base.as_ref(), record.view.as_ref()]]);
            all.flatten().filter_map(|node| node?.hash())
        })
    }
}
