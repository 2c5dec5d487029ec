//! What a view knows of each path that its runs have touched.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::baseline::Baseline;
use super::tree::{Node, is_folder};
use crate::attributes::Attributes;
use crate::config::Account;
use crate::git::Head;
use crate::planner::Flags;
use crate::wire::Name;
use crate::wire::{Change, ChangeKind, Changes, Code, Result, Review};

const NAMED_IGNORED: usize = 20;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Manifest {
    pub workspace: Name,
    /// The folder with the repository's objects and refs, if there is one.
    pub git_folder: Option<Name>,
    /// Where `HEAD` was when the view was made.
    #[serde(default)]
    pub start: Head,
    pub review: Review,

    /// Set from the start of a run until its changes are in `paths`. It is saved apart, so that a
    /// run need not rewrite them all. Formats 1 and 2 have it here.
    #[serde(rename = "unsealed", default, skip_serializing)]
    pub baseline: Option<Baseline>,
    /// Whether there is a bundle that no apply has fetched.
    pub unfetched: bool,
    /// How many applies and undos have been completed.
    pub transactions: u64,
    pub paths: BTreeMap<Name, Record>,
}

#[serde_with::apply(
    Option => #[serde(default, skip_serializing_if = "Option::is_none")],
    bool => #[serde(default, skip_serializing_if = "std::ops::Not::not")],
)]
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// What the host had when a run first touched the path.
    pub original: Option<Node>,
    /// Those of `original`, for an undo, once an apply has taken it away.
    pub original_attributes: Option<Box<Attributes>>,
    /// What the host should have now: `original`, or what was last applied.
    pub host: Option<Node>,
    pub view: Option<Node>,
    /// That of the view's file when it was read. While it stays the same, so does `view`.
    pub stamp: Option<String>,
    pub ignored: bool,
    /// It has been removed or replaced in the view, so runs no longer see what the host has beneath
    /// it.
    pub covers: bool,
    /// The host may have changed the path during the run, so `original` may not be what the run
    /// saw.
    pub doubtful: bool,
    /// If the last apply was a merge. The host then has more than `host` says.
    pub merged: Option<Box<Merged>>,
}

/// What an undo needs to know of a merge.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Merged {
    /// What the host had before it, and after.
    pub before: Option<Node>,
    pub after: Option<Node>,
    /// The record's `host` before it.
    pub base: Option<Node>,
}

impl Record {
    pub fn is_changed(&self) -> bool {
        self.original != self.view
    }

    pub fn is_pending(&self) -> bool {
        self.host != self.view
    }

    pub fn is_applied(&self) -> bool {
        self.host != self.original || self.merged.is_some()
    }
}

impl Manifest {
    /// The record at `path`, and those beneath it.
    pub fn within<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = (&'a Path, &'a Record)> {
        let onwards = self
            .paths
            .range::<Path, _>((Bound::Included(path), Bound::Unbounded));
        onwards
            .map(|(name, record)| (name.0.as_path(), record))
            .take_while(move |(inner, _)| inner.starts_with(path))
    }

    /// What naming `path` stands for. That includes files that git ignores only if it ignores
    /// `path` too.
    pub fn named<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = (&'a Path, &'a Record)> {
        let with_ignored = self.paths.get(path).is_some_and(|record| record.ignored);
        self.within(path)
            .filter(move |(_, record)| with_ignored || !record.ignored)
    }

    /// What callers and retention are told. `review` itself is never `Clean`.
    pub fn state(&self) -> Review {
        match self.review {
            Review::Discarded => Review::Discarded,
            _ if self.baseline.is_some() => Review::Pending,
            Review::Pending if self.has_pending() => Review::Pending,
            Review::Pending if self.paths.values().any(Record::is_applied) => Review::Applied,
            Review::Pending => Review::Clean,
            other => other,
        }
    }

    /// Forgets the changes that are not applied.
    pub fn discard(&mut self) {
        self.paths.retain(|_, record| record.is_applied());
        // A later run may have changed an applied path again.
        for record in self.paths.values_mut() {
            record.view = record.host.clone();
        }
        self.review = Review::Discarded;
        self.baseline = None;
        self.unfetched = false;
    }

    /// Where the repository's git folder lies in the workspace, if it does. It need not be called
    /// `.git`.
    pub fn inner_git_folder(&self) -> Option<&Path> {
        self.git_folder
            .as_ref()?
            .0
            .strip_prefix(&self.workspace.0)
            .ok()
    }

    /// Whether `path` is the config or a hook of a git folder that a run has made under another
    /// name than `.git`.
    fn is_in_new_git_folder(&self, path: &Path) -> bool {
        let mut obeyed = path
            .ancestors()
            .filter(|place| place.ends_with("config") || place.ends_with("hooks"));
        obeyed.any(|place| {
            self.paths
                .contains_key(place.with_file_name("HEAD").as_path())
        })
    }

    pub fn has_pending(&self) -> bool {
        self.unfetched
            || self
                .paths
                .values()
                .any(|record| record.is_pending() && !record.ignored)
    }

    /// Each change at or beneath `path`, from what to what. While an apply is due, that is what it
    /// would do.
    pub fn differences<'a>(
        &'a self,
        path: &'a Path,
    ) -> impl Iterator<Item = (&'a Path, Option<&'a Node>, Option<&'a Node>)> {
        let is_due = self.has_pending();
        let steps = self.named(path).map(move |(path, record)| {
            (
                path,
                if is_due {
                    &record.host
                } else {
                    &record.original
                },
                &record.view,
            )
        });
        steps
            .filter(|(_, from, to)| from != to)
            .map(|(path, from, to)| (path, from.as_ref(), to.as_ref()))
    }

    pub fn changes(&self, path: &Path, most: usize) -> Changes {
        let is_file =
            |record: &Record| !is_folder(record.view.as_ref().or(record.original.as_ref()));
        let ignored = self
            .within(path)
            .filter(|(_, record)| record.ignored && record.is_pending() && is_file(record));
        let mut count = 0;
        let mut tops = Vec::new();
        for (file, _) in ignored {
            let is_ignored =
                |place: &&Path| self.paths.get(*place).is_some_and(|record| record.ignored);
            let top = file
                .ancestors()
                .take_while(is_ignored)
                .last()
                .unwrap_or(file);
            count += 1;
            if tops.last() != Some(&top) && tops.len() < NAMED_IGNORED {
                tops.push(top);
            }
        }
        let ignored_paths = tops
            .into_iter()
            .map(|top| Name(top.to_owned()).to_string())
            .collect();
        Changes {
            ignored_changes: (count > 0).then_some(count),
            ignored_paths,
            ..self.list(self.differences(path), most)
        }
    }

    /// Refuses a path that a caller has named, if it stands for no change.
    pub fn require_change(&self, path: &Path) -> Result<()> {
        if path.as_os_str().is_empty()
            || self
                .named(path)
                .any(|(_, record)| record.is_changed() || record.is_pending())
        {
            return Ok(());
        }
        let error = Code::NotFound.because(format_args!(
            "the view has no change at {}",
            Name(path.to_owned())
        ));
        Err(error.fix("name paths as `changes` and `ignored_paths` have them"))
    }

    /// Takes each path, in order, with what it was and what it becomes.
    pub fn list<'a>(
        &self,
        steps: impl Iterator<Item = (&'a Path, Option<&'a Node>, Option<&'a Node>)>,
        most: usize,
    ) -> Changes {
        let mut steps = steps.peekable();
        let mut changes = Vec::new();
        let account = steps
            .peek()
            .filter(|_| most > 0)
            .and_then(|_| Account::current().ok());
        let mut flags =
            account.map(|account| Flags::new(&self.workspace.0, &account).with_nested());
        while let Some((path, from, to)) = steps.next() {
            let (kind, folder) = match (from, to) {
                (None, _) => (ChangeKind::Added, is_folder(to)),
                (_, None) => (ChangeKind::Deleted, is_folder(from)),
                _ => (ChangeKind::Modified, is_folder(to)),
            };
            // A folder that comes or goes with its files needs no mention.
            if folder
                && kind != ChangeKind::Modified
                && steps
                    .peek()
                    .is_some_and(|(next, ..)| next.starts_with(path))
            {
                continue;
            }
            // It puts a whole folder of programs on the PATH of a shell that trusts `bin/`.
            let is_linked_bin = matches!(to, Some(Node::Link { .. })) && path.ends_with("bin");
            let runs_on_host = flags.as_mut().is_none_or(|flags| flags.runs_on_host(path))
                || self.is_in_new_git_folder(path)
                || is_linked_bin;
            changes.push((path, folder, kind, runs_on_host));
        }
        let more_changes = changes.len().checked_sub(most).filter(|more| *more > 0);
        if more_changes.is_some() {
            // A flood of changes must not push these out of sight.
            changes.sort_by_key(|(.., runs_on_host)| !runs_on_host);
        }
        let change = |&(path, folder, kind, runs_on_host): &(&Path, _, _, _)| Change {
            path: Name(if folder {
                path.join("")
            } else {
                path.to_owned()
            })
            .to_string(),
            kind,
            runs_on_host,
            conflict: self.paths.get(path).is_some_and(|record| record.doubtful),
        };
        let changes = changes.iter().take(most).map(change).collect();
        Changes {
            review: self.state(),
            changes,
            more_changes,
            ..Changes::default()
        }
    }
}
