//! Takes a view's applies back, the latest first, around whatever the user has edited since.

use std::io;
use std::path::{Path, PathBuf};

use super::super::listing::{DRY_RUN, LISTED_CHANGES};
use super::super::manifest::{Applied, Record};
use super::super::views::View;
use super::conflict::conflict;
use super::merge::text_of;
use super::revert::Revert;
use crate::api::text::listed;
use crate::api::{Changes, Code, Context, Name, Result, Review};
use crate::workspace::snapshot::{Node, is_folder};

impl View {
    /// Takes back the applies from the transaction with the number `first` on.
    pub(in crate::review) fn undo(&mut self, first: u64, most: usize) -> Result<Changes> {
        self.undo_within(&[PathBuf::new()], first, false, most)
    }

    /// Takes back the applies of these paths, or of all. It moves no branch.
    pub fn undo_part(&mut self, paths: &[String], is_dry_run: bool) -> Result<Changes> {
        let mut paths = Vec::from_iter(paths.iter().map(|path| self.inner_path(path)));
        for path in &paths {
            if !self
                .manifest
                .within(path)
                .any(|(_, record)| record.is_applied())
            {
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
        let is_meant = |applied: &Applied| applied.transaction >= first;
        let is_chosen = |Name(path): &Name| paths.iter().any(|chosen| path.starts_with(chosen));
        let applied = || {
            let records = self.manifest.records.iter();
            records.filter(|(name, record)| is_chosen(name) && record.applies.iter().any(is_meant))
        };
        let has_files = applied().next().is_some();
        if first == 0
            && !has_files
            && self.manifest.review != Review::Applied
            && self.manifest.advances.is_empty()
        {
            let error = format!("nothing of the view of {} is applied", self.id);
            return Err(Code::InvalidArgument.because(error));
        }
        let _turn = self.take_turn()?;
        let objects = self.objects().cannot("open cordon's objects")?;
        let mut revert = Revert::new(self.open_workspace()?, &objects);
        let mut left = Vec::new();
        for (name, record) in applied() {
            let start = record.applies.partition_point(|it| !is_meant(it));
            let is_done = revert_applies(&mut revert, &name.0, record, &record.applies[start..]);
            if !is_done.cannot(format_args!("check {name}"))? {
                left.push(name.clone());
            }
        }
        revert
            .fit_folders()
            .cannot("check the workspace's folders")?;
        if !revert.conflicts.is_empty() {
            let error = conflict(revert.conflicts);
            return Err(error.fix("an undo needs those lines as the apply left them"));
        }

        let mut manifest = self.manifest.clone();
        for (_, record) in manifest
            .records
            .iter_mut()
            .filter(|(name, _)| is_chosen(name))
        {
            let start = record.applies.partition_point(|it| !is_meant(it));
            if start < record.applies.len() {
                if !self.has_tree() {
                    record.view = record.outcome().cloned();
                }
                record.base = record
                    .applies
                    .drain(start..)
                    .next()
                    .and_then(|first| first.base);
            }
        }
        if manifest.review != Review::Discarded {
            manifest.review = Review::Undone;
        }
        let steps = match is_dry_run {
            true => revert.into_steps(),
            false => self.transact(&objects, revert.into_steps(), |_| manifest)?,
        };
        let taken = steps
            .iter()
            .map(|step| (step.path.0.as_path(), step.from.as_ref(), step.to.as_ref()));
        let mut changes = self.manifest.list(taken, most);
        if !left.is_empty() {
            changes.notes.push(format!(
                "not taken back, since the host has changed it: {}",
                listed(&left)
            ));
        }
        if !has_files && self.manifest.advances.is_empty() {
            let note = "no file was applied, so none is restored; a branch or a ref stays until you delete it with git";
            changes.notes.push(note.into());
        }
        changes.notes.extend(is_dry_run.then(|| DRY_RUN.into()));
        Ok(changes)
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
