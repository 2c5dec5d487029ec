//! The steps that take back the changes in one folder of a workspace.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use super::super::apply::Revert;
use super::arrivals::Arrivals;
use super::changes::{is_removed_bulk, note_on_removed};
use super::request::Rewind;
use super::work_trees::WorkTree;
use crate::api::Name;
use crate::api::text::listed;
use crate::workspace::snapshot::{
    Differences, Item, Kind, Node, Objects, Role, Stored, Tree, is_folder, is_git,
};

/// Its paths start at that folder.
pub struct Draft<'a> {
    pub revert: Revert<'a>,
    /// For the folders, by absolute paths. The journal leaves each open to its owner.
    pub modes: Vec<(PathBuf, u32)>,
    pub(super) rewind: &'a Rewind<'a>,
    pub(super) before: &'a Stored<'a>,
    pub(super) after: &'a Stored<'a>,
    pub(super) now: &'a Stored<'a>,
    pub(super) setting: &'a Setting,
}

/// What holds in all folders of the workspace.
pub struct Setting {
    /// Whether all that git would run in the checkpoint is the user's own.
    pub is_calm: bool,
    pub others: Vec<WorkTree>,
}

/// What the caller is to be told, besides the changes.
#[derive(Default)]
pub struct Remarks {
    /// Those of the caller's paths at which something has changed.
    pub named: BTreeSet<PathBuf>,
    pub(super) on_git: Vec<String>,
    pub(super) guarded: Vec<Name>,
    /// What a program is at work on. Then nothing may change.
    pub in_use: Vec<Name>,
    pub(super) changed_since: Vec<Name>,
    removed_bulk: Vec<Name>,
    left_out: Vec<Name>,
    arrived: Vec<Name>,
    work_trees: Vec<Name>,
}

impl<'a> Draft<'a> {
    pub fn new(
        rewind: &'a Rewind<'a>,
        objects: &'a Objects,
        [before, after, now]: [&'a Stored<'a>; 3],
        setting: &'a Setting,
        remarks: &mut Remarks,
    ) -> io::Result<Self> {
        let mut this = Self {
            revert: Revert::new(Tree::open(&before.folder)?, objects),
            modes: Vec::new(),
            rewind,
            before,
            after,
            now,
            setting,
        };
        let mut in_git = Differences::new();
        let differences = this.differences()?;
        let arrivals = Arrivals::new(rewind.record.time, &differences)?;
        for (path, items) in differences {
            // The git folder of a linked work tree stands for its `.git`.
            let inner = if this.is_workspace() {
                &*path
            } else {
                Path::new(".git")
            };
            if !rewind.is_chosen(inner) {
                continue;
            }
            let named = rewind
                .paths
                .iter()
                .filter(|chosen| Rewind::holds(chosen, inner));
            remarks.named.extend(named.cloned());
            let is_pointer =
                is_git(&path) && !items.iter().flatten().any(|it| is_folder(it.node()));
            if let Some(top) = this.others_work_tree(&path) {
                remarks.work_trees.push(Name(top));
            } else if is_removed_bulk(items.each_ref()) {
                remarks.removed_bulk.push(Name(path));
            } else if items.iter().flatten().any(|it| it.role == Role::Git) && !is_pointer {
                in_git.insert(path, items);
            } else if let [None, Some(new)] = &items
                && arrivals.has(&this.revert.host, &path, new)?
            {
                remarks.arrived.push(Name(this.outermost_new(&path)?));
            } else {
                this.take_back_file(&path, &items, remarks)?;
            }
        }
        this.keep_databases_whole(remarks)?;
        this.take_back_git(in_git, remarks)?;
        this.keep_guards(remarks)?;
        this.revert.fit_folders()?;
        Ok(this)
    }

    pub fn role_of(&self, path: &Path) -> io::Result<Role> {
        for place in path.ancestors() {
            if let Some(item) = self.before.get(place)?.or(self.now.get(place)?) {
                return Ok(item.role);
            }
        }
        Ok(Role::Plain)
    }

    pub(super) fn is_workspace(&self) -> bool {
        self.before.folder == self.rewind.record.workspace
    }

    /// Tools rewrite their caches and outputs, and nobody can put those back by hand. So a clash
    /// there stops nothing.
    pub(super) fn is_output(&self, path: &Path) -> io::Result<bool> {
        Ok(
            self.role_of(path.parent().unwrap_or(path))? == Role::Ignored
                || (!self.before.has(path)? && self.role_of(path)? == Role::Ignored),
        )
    }

    /// The one that holds `path`, unless the caller has named that work tree or something in it.
    fn others_work_tree(&self, path: &Path) -> Option<PathBuf> {
        let tops = self.setting.others.iter().map(|it| &it.top);
        let mut tops = tops.filter_map(|top| top.strip_prefix(&self.before.folder).ok());
        let is_named = |top: &Path| self.rewind.paths.iter().any(|it| it.starts_with(top));
        let top = tops.find(|top| path.starts_with(top) && !is_named(top))?;
        Some(top.to_owned())
    }

    fn outermost_new(&self, path: &Path) -> io::Result<PathBuf> {
        let mut outermost = path;
        while let Some(parent) = outermost.parent()
            && !self.before.has(parent)?
        {
            outermost = parent;
        }
        Ok(outermost.to_owned())
    }

    /// Of what the run has closed, only the present is known.
    fn differences(&self) -> io::Result<Differences> {
        let mut differences = self.before.differences(self.after, Path::new(""))?;
        let is_closed = |_: &_, [_, new]: &mut [Option<Item>; 2]| {
            new.as_ref()
                .is_some_and(|it| matches!(it.kind, Kind::Closed { .. }))
        };
        for (path, [old, _]) in Vec::from_iter(differences.extract_if(.., is_closed)) {
            differences.insert(path.clone(), [old, self.now.get(&path)?]);
            differences.extend(self.before.differences(self.now, &path)?);
        }
        Ok(differences)
    }

    fn take_back_file(
        &mut self,
        path: &Path,
        items: &[Option<Item>; 2],
        remarks: &mut Remarks,
    ) -> io::Result<()> {
        let [old, new] = items;
        let is_hidden = new
            .as_ref()
            .is_some_and(|it| matches!(it.kind, Kind::Hidden { .. }));
        if is_hidden || old.as_ref().is_some_and(|it| it.node().is_none()) {
            return Ok(());
        }
        if !self.rewind.reach.covers(&self.before.folder.join(path)) {
            remarks.guarded.push(Name(path.to_owned()));
        } else if new.as_ref().is_some_and(|it| it.node().is_none()) || self.now.leaves_out(path)? {
            let is_there = self.now.leaves_out(path)?;
            remarks
                .left_out
                .extend(is_there.then(|| Name(path.to_owned())));
            if !is_there && !self.now.has(path)? {
                self.take_back(path, &[old.clone(), None])?;
            }
        } else if !self.take_back(path, items)? {
            let is_only_mode = items
                .iter()
                .all(|it| is_folder(it.as_ref().and_then(Item::node)))
                && self.revert.host.is_folder(path)?;
            match self.is_output(path)? || is_only_mode {
                true => remarks.changed_since.push(Name(path.to_owned())),
                false => self.revert.conflicts.push(Name(path.to_owned())),
            }
        }
        Ok(())
    }

    /// Returns false if that clashes with a later change.
    pub(super) fn take_back(&mut self, path: &Path, items: &[Option<Item>; 2]) -> io::Result<bool> {
        let [old, mut new] = items
            .each_ref()
            .map(|item| item.as_ref().and_then(Item::node).map(opened));
        // A snapshot has nothing of a FIFO or socket, but one may be in a file's place.
        if new.is_none() && self.revert.step(path)?.from == Some(Node::Special) {
            new = Some(Node::Special);
        }
        let is_taken_back = self.revert.take_back(path, [old.as_ref(), new.as_ref()])?;
        if let [Some(Node::Folder { mode }), later] =
            items.each_ref().map(|it| it.as_ref().and_then(Item::node))
            && is_taken_back
            && (mode & 0o700 != 0o700 || is_folder(later))
        {
            self.modes.push((self.before.folder.join(path), *mode));
        }
        Ok(is_taken_back)
    }
}

/// As the journal knows it.
pub(super) fn opened(node: &Node) -> Node {
    match node {
        Node::Folder { mode } => Node::Folder { mode: mode | 0o700 },
        other => other.clone(),
    }
}

impl Remarks {
    pub fn into_notes(self) -> Vec<String> {
        let lists = [
            (self.changed_since, "it has been changed again"),
            (self.guarded, "the job's profile can't write it"),
            (self.left_out, "no checkpoint can hold what is there now"),
            (
                self.arrived,
                "it was moved there from what no checkpoint holds",
            ),
            (
                self.work_trees,
                "that work tree has committed or switched meanwhile",
            ),
        ];
        let lists = lists.into_iter().filter(|(names, _)| !names.is_empty());
        let left = lists.map(|(mut names, reason)| {
            names.dedup();
            format!("not taken back, since {reason}: {}", listed(&names))
        });
        let notes = self.on_git.into_iter().chain(left);
        notes.chain(note_on_removed(&self.removed_bulk)).collect()
    }
}
