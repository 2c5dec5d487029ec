//! Two states of a workspace as a list of changes, in the shape that a view has.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cordon_policy::config::Account;
use cordon_policy::planner::Flags;

use super::super::manifest::{Manifest, Record};
use super::super::views::{View, ViewSet};
use super::reach::Reach;
use super::refs::changed_refs;
use super::taking::Checkpoints;
use crate::api::text::listed;
use crate::api::{Changes, Code, Context, JobId, Name, Prefix, Result, Review};
use crate::store::{CheckpointRecord, Store};
use crate::workspace::snapshot::{
    Content, EMPTY, Hash, Item, Judge, Kind, Node, Objects, Progress, Role, Stored,
};

pub struct Comparison {
    /// It has no tree, and serves for the list and the diff.
    pub view: ViewSet,
    pub notes: Vec<String>,
    /// The same for a job's result, in which an ordinary commit needs no word.
    pub(super) brief_notes: Vec<String>,
    /// Also in git's own files, which are not listed.
    pub has_changes: bool,
    /// Keeps the content of a state that has no record.
    _objects: Option<Objects>,
}

impl Comparison {
    /// With `reach`, it has only what that [covers](Reach::covers).
    pub(super) fn new(
        store: &Arc<Store>,
        objects: &Objects,
        record: &CheckpointRecord,
        states: [Hash; 2],
        reach: Option<&Reach>,
    ) -> Result<Self> {
        let manifest = Manifest {
            workspace: Name(record.workspace.clone()),
            git_dir: reach.and_then(|it| Some(Name(it.project.repository.clone()?.own))),
            review: Review::Applied,
            ..Manifest::default()
        };
        let mut this = Self {
            view: ViewSet::of(View::of_changes(
                store,
                record.job.unwrap_or(JobId(0)),
                manifest,
            )),
            notes: Vec::new(),
            brief_notes: Vec::new(),
            has_changes: false,
            _objects: None,
        };
        this.fill(objects, states, reach)
            .cannot("compare the workspace's states")?;
        Ok(this)
    }

    /// Takes in that of a further project.
    pub fn add(&mut self, other: Self) {
        let prefix = Prefix::between(self.view.workspace(), other.view.workspace());
        other
            .view
            .parts
            .into_iter()
            .for_each(|part| self.view.add(part));
        self.notes
            .extend(other.notes.into_iter().map(|note| prefix.note(note)));
        self.has_changes |= other.has_changes;
    }

    pub fn changes(&self, most: usize) -> Changes {
        Changes {
            notes: self.notes.clone(),
            ..self.view.changes(Path::new(""), most)
        }
    }

    /// The list that goes with the diff of `path`, if there is such a diff.
    pub fn changes_for_diff(&self, path: &Path) -> Result<Changes> {
        let mut changes = self.view.changes_for_diff(path, false)?;
        changes.notes.extend_from_slice(&self.notes);
        Ok(changes)
    }

    fn fill(
        &mut self,
        objects: &Objects,
        states: [Hash; 2],
        reach: Option<&Reach>,
    ) -> io::Result<()> {
        let (before, after) = (
            Stored::all(objects, states[0])?,
            Stored::all(objects, states[1])?,
        );
        let account = Account::current().map_err(io::Error::other)?;
        let mut flags = None;
        let (mut bulk, mut repositories) = (Vec::new(), Vec::new());
        let view = &mut self.view.parts[0];
        let records = &mut view.manifest.records;
        let mut refs = Vec::new();
        for (before, after) in before.iter().zip(&after) {
            let is_workspace = before.folder == view.manifest.workspace.0;
            let git_folder = Path::new(if is_workspace { ".git" } else { "" });
            if before.get(git_folder)? != after.get(git_folder)? {
                // Whatever a run has left there must not cost the list of files.
                refs.extend(changed_refs([before, after], git_folder).unwrap_or_default());
            }
            for (path, [old, new]) in before.differences(after, Path::new(""))? {
                let role = old
                    .as_ref()
                    .or(new.as_ref())
                    .map_or(Role::Plain, |it| it.role);
                if is_removed_bulk([&old, &new]) {
                    bulk.push(Name(path));
                    self.has_changes = true;
                    continue;
                }
                if role == Role::Git {
                    // Even `git status` rewrites the index.
                    self.has_changes |= !path.ends_with("index");
                    let is_history = path.ends_with(".git/objects") && new.is_none();
                    repositories.extend(
                        path.parent()
                            .filter(|_| is_history)
                            .map(|it| Name(it.into())),
                    );
                    continue;
                }
                let is_own = reach.is_none_or(|it| it.covers(&before.folder.join(&path)));
                let Some([base, view]) = shown([old, new]).filter(|_| is_own) else {
                    continue;
                };
                self.has_changes = true;
                if path.as_os_str().is_empty() {
                    continue;
                }
                let mut ignored_folders = Vec::new();
                for folder in path
                    .ancestors()
                    .skip(1)
                    .take_while(|_| role == Role::Ignored)
                {
                    let item = before.get(folder)?.or(after.get(folder)?);
                    ignored_folders
                        .extend(item.filter(|it| it.role == Role::Ignored).map(|_| folder));
                }
                // A tool's output is only counted. A file such as .env or local.db is listed.
                let flags = flags.get_or_insert_with(|| Flags::new(&before.folder, &account));
                let ignored = role == Role::Ignored
                    && (base.is_none() || !ignored_folders.is_empty())
                    && !flags.runs_on_host(&path);
                for folder in ignored_folders.into_iter().filter(|_| ignored) {
                    records.entry(Name(folder.into())).or_default().ignored = true;
                }
                let record = Record {
                    base,
                    view,
                    ignored,
                    ..Record::default()
                };
                records.insert(Name(path), record);
            }
        }
        if !self.has_changes {
            view.manifest.review = Review::Clean;
        }
        if !repositories.is_empty() {
            self.notes.push(format!(
                "git's history has been removed from {}",
                listed(&repositories)
            ));
        }
        self.notes.extend(note_on_removed(&bulk));
        self.brief_notes.clone_from(&self.notes);
        self.notes.extend(note_on_refs(&refs));
        refs.retain(|change| change.ends_with(" deleted"));
        self.brief_notes.extend(note_on_refs(&refs));
        view.find_moves(&EMPTY)
    }
}

impl Checkpoints {
    /// Compares the state of `record` with `later`, or with the workspace as it is now.
    pub fn compare(
        &self,
        record: &CheckpointRecord,
        later: Option<&str>,
        reach: Option<&Reach>,
    ) -> Result<Comparison> {
        let objects = self.objects()?;
        let before = root_of(&record.root)?;
        let after = match (later, reach) {
            (Some(root), _) => root_of(root)?,
            (None, Some(reach)) => {
                let mut tracker = self.passing_tracker(&folders_of(&objects, before)?);
                let judge = Judge::Like(before.into());
                self.take(&mut tracker, reach, judge, &Progress::default())?
                    .state
                    .root
            }
            (None, None) => return Err(Code::NotFound.because("the workspace is gone")),
        };
        let comparison = Comparison::new(&self.store, &objects, record, [before, after], reach)?;
        Ok(Comparison {
            _objects: Some(objects),
            ..comparison
        })
    }
}

pub fn root_of(text: &str) -> Result<Hash> {
    Hash::parse(text).ok_or_else(|| Code::Unavailable.because("the checkpoint's record is damaged"))
}

pub(super) fn folders_of(objects: &Objects, root: Hash) -> Result<Vec<PathBuf>> {
    let layers = Stored::all(objects, root).cannot("read the checkpoint")?;
    Ok(layers.into_iter().map(|layer| layer.folder).collect())
}

/// Or emptied so far that it is bulk no more.
pub(super) fn is_removed_bulk([old, new]: [&Option<Item>; 2]) -> bool {
    old.as_ref().is_some_and(|it| it.kind == Kind::Bulk)
        && new.as_ref().is_none_or(|it| it.node().is_some())
}

pub(super) fn note_on_removed(bulk: &[Name]) -> Option<String> {
    let note = || {
        format!(
            "removed, wholly or in part, and too large for a checkpoint to bring back: {}",
            listed(bulk)
        )
    };
    (!bulk.is_empty()).then(note)
}

fn note_on_refs(refs: &[String]) -> Option<String> {
    (!refs.is_empty()).then(|| format!("in git: {}", listed(refs)))
}

/// `None` if nothing can be said of the change.
fn shown([old, new]: [Option<Item>; 2]) -> Option<[Option<Node>; 2]> {
    let base = match old.map(|item| item.kind) {
        Some(Kind::Node(node)) => Some(node),
        Some(_) => return None,
        None => None,
    };
    let unread = |mode| Node::File {
        mode,
        content: Content::Unread {
            size: 0,
            modified: (0, 0),
        },
    };
    let view = match (new.map(|item| item.kind), &base) {
        (None, _) => None,
        (Some(Kind::Node(node)), _) => Some(node),
        (Some(Kind::Closed { is_folder: true }), _) => Some(Node::Folder { mode: 0 }),
        (Some(Kind::Closed { .. }), _) => Some(unread(0)),
        (Some(Kind::Bulk), Some(Node::File { mode, .. })) => Some(unread(*mode)),
        (Some(Kind::Bulk | Kind::Hidden { .. }), _) => return None,
    };
    Some([base, view])
}
