//! Takes a view's applies back, the latest first, around whatever the user has edited since.

use std::io;
use std::path::{Path, PathBuf};

use super::super::listing::{DRY_RUN, LISTED_CHANGES};
use super::super::manifest::{Applied, Manifest, Record};
use super::super::views::{View, ViewSet};
use super::conflict::conflict;
use super::journal::Step;
use super::merge::text_of;
use super::revert::Revert;
use crate::api::text::listed;
use crate::api::{Changes, Code, Context, Name, Result, Review};
use crate::workspace::snapshot::{Node, Objects, is_folder};

/// What an undo is to do in one part of a view.
struct Reversal {
    steps: Vec<Step>,
    /// As it will be afterwards.
    manifest: Manifest,
    /// What the host has changed too much.
    left: Vec<Name>,
}

impl ViewSet {
    /// Takes back the applies from the transaction with the number `first` on.
    pub(in crate::review) fn undo(&mut self, first: u64, most: usize) -> Result<Changes> {
        self.undo_within(&[PathBuf::new()], first, false, most)
    }

    /// Takes back the applies of these paths, or of all. It moves no branch.
    pub fn undo_part(&mut self, paths: &[String], is_dry_run: bool) -> Result<Changes> {
        let mut paths = Vec::from_iter(paths.iter().map(|path| self.inner_path(path)));
        for path in &paths {
            let parts = self.split(path).into_iter();
            let mut records = parts.flat_map(|(part, inner)| part.manifest.within(inner));
            if !records.any(|(_, record)| record.is_applied()) {
                let error = format!("nothing is applied at {}", Name(path.clone()));
                return Err(Code::NotFound.because(error));
            }
        }
        paths.extend(paths.is_empty().then(PathBuf::new));
        self.undo_within(&paths, 0, is_dry_run, LISTED_CHANGES)
    }

    fn undo_within(
        &mut self,
        paths: &[PathBuf],
        first: u64,
        is_dry_run: bool,
        most: usize,
    ) -> Result<Changes> {
        let has_files = self.parts.iter().any(|part| {
            let own = self.paths_in(part, paths);
            part.applied(&own, first).next().is_some()
        });
        let manifests = || self.parts.iter().map(|part| &part.manifest);
        let has_advances = manifests().any(|it| !it.advances.is_empty());
        if first == 0
            && !has_files
            && !has_advances
            && manifests().all(|it| it.review != Review::Applied)
        {
            let error = format!("nothing of the view of {} is applied", self.id);
            return Err(Code::InvalidArgument.because(error));
        }
        let _turn = self.parts[0].take_turn()?;
        let objects = self.parts[0].objects().cannot("open cordon's objects")?;
        let (mut steps, mut manifests, mut left) = (Vec::new(), Vec::new(), Vec::new());
        for part in &self.parts {
            let reversal = part.reversal(&self.paths_in(part, paths), first, &objects);
            let reversal = reversal.map_err(|error| part.prefix.error(error))?;
            steps.push(reversal.steps);
            manifests.push(reversal.manifest);
            left.extend(
                reversal
                    .left
                    .iter()
                    .map(|name| Name(part.prefix.0.join(&name.0))),
            );
        }
        if !is_dry_run {
            steps = self.transact(&objects, steps, |number, _| {
                std::mem::take(&mut manifests[number])
            })?;
        }

        let mut changes = Changes::none();
        for (part, steps) in self.parts.iter().zip(&steps) {
            let taken = steps.iter();
            let taken =
                taken.map(|step| (step.path.0.as_path(), step.from.as_ref(), step.to.as_ref()));
            part.prefix
                .add_to(&mut changes, part.manifest.list(taken, most), most);
        }
        if !left.is_empty() {
            changes.notes.push(format!(
                "not taken back, since the host has changed it: {}",
                listed(&left)
            ));
        }
        if !has_files && !has_advances {
            let note = "no file was applied, so none is restored; a branch or a ref stays until you delete it with git";
            changes.notes.push(note.into());
        }
        changes.notes.extend(is_dry_run.then(|| DRY_RUN.into()));
        Ok(changes)
    }
}

impl View {
    /// The records at or beneath `paths` that the transaction `first` or a later one has applied.
    fn applied<'a>(
        &'a self,
        paths: &'a [PathBuf],
        first: u64,
    ) -> impl Iterator<Item = (&'a Name, &'a Record)> {
        self.manifest
            .records
            .iter()
            .filter(move |(Name(path), record)| {
                paths.iter().any(|chosen| path.starts_with(chosen))
                    && record.applies.iter().any(|it| it.transaction >= first)
            })
    }

    fn reversal(&self, paths: &[PathBuf], first: u64, objects: &Objects) -> Result<Reversal> {
        let mut revert = Revert::new(self.open_workspace()?, objects);
        let mut manifest = self.manifest.clone();
        let mut left = Vec::new();
        for (name, record) in self.applied(paths, first) {
            let start = record.applies.partition_point(|it| it.transaction < first);
            let is_done = revert_applies(&mut revert, &name.0, record, &record.applies[start..]);
            if !is_done.cannot(format_args!("check {name}"))? {
                left.push(name.clone());
            }
            let mut undone = record.clone();
            if !self.has_tree() {
                undone.view = record.outcome().cloned();
            }
            undone.base = undone.applies.drain(start..).next().and_then(|it| it.base);
            manifest.records.insert(name.clone(), undone);
        }
        revert
            .fit_folders()
            .cannot("check the workspace's folders")?;
        if !revert.conflicts.is_empty() {
            let error = conflict(revert.conflicts);
            return Err(error.fix("an undo needs those lines as the apply left them"));
        }
        if manifest.review != Review::Discarded {
            manifest.review = Review::Undone;
        }
        Ok(Reversal {
            steps: revert.into_steps(),
            manifest,
            left,
        })
    }
}

/// Returns false if the host has changed `path` too much, and that need not stop the rest.
fn revert_applies(
    revert: &mut Revert<'_>,
    path: &Path,
    record: &Record,
    applies: &[Applied],
) -> io::Result<bool> {
    for (age, applied) in applies.iter().rev().enumerate() {
        let [before, after] = applied.on_host();
        let is_taken_back = revert.take_back(path, [before, after])?;
        let objects = revert.objects;
        let step = revert.step(path)?;
        if is_taken_back {
            step.attributes = applied.attributes.clone().or(step.attributes.take());
            continue;
        }
        // Tools rewrite their caches and outputs, and nobody can put those back by hand. Nor can
        // anyone change what was between two applies.
        let now = step.to.as_ref();
        let is_generated = record.ignored
            || record.is_moved_ignored
            || (now.is_some_and(Node::is_file) && text_of(objects, now).is_none());
        if is_generated || age > 0 || (is_folder(now) && is_folder(before)) {
            return Ok(false);
        }
        revert.conflicts.push(Name(path.to_owned()));
        break;
    }
    Ok(true)
}
