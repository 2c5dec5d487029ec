//! Takes a view's applies back, the latest first, around whatever the user has edited since.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use super::super::manifest::{Applied, Record};
use super::super::views::View;
use super::conflict::conflict;
use super::journal::{self, Step};
use super::merge::{merge, text_of};
use crate::api::text::listed;
use crate::api::{Changes, Code, Context, Name, Result, Review};
use crate::workspace::snapshot::{Node, Objects, Tree, is_folder};

struct Undo<'a> {
    host: Tree,
    objects: &'a Objects,
    /// Also for the paths that stay as they are.
    steps: BTreeMap<PathBuf, Step>,
    conflicts: Vec<Name>,
    /// Those that have changed too much to be taken back, and need not stop the rest.
    left: Vec<Name>,
}

impl View {
    /// Takes back the applies from the transaction with the number `first` on.
    pub(in crate::review) fn undo(&mut self, first: u64, most: usize) -> Result<Changes> {
        let is_meant = |applied: &Applied| applied.transaction >= first;
        let applied = || {
            self.manifest
                .records
                .iter()
                .filter(|(_, record)| record.applies.iter().any(is_meant))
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
        let mut undo = Undo {
            host: self.open_workspace()?,
            objects: &objects,
            steps: BTreeMap::new(),
            conflicts: Vec::new(),
            left: Vec::new(),
        };
        for (name, record) in applied() {
            let start = record.applies.partition_point(|it| !is_meant(it));
            undo.revert(&name.0, record, &record.applies[start..])
                .cannot(format_args!("check {name}"))?;
        }
        undo.fit_folders().cannot("check the workspace's folders")?;
        let Undo {
            steps,
            conflicts,
            left,
            ..
        } = undo;
        if !conflicts.is_empty() {
            return Err(conflict(conflicts).fix("an undo needs those lines as the apply left them"));
        }

        let mut manifest = self.manifest.clone();
        for record in manifest.records.values_mut() {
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
        let steps = steps
            .into_values()
            .filter(|step| step.from != step.to)
            .collect();
        let steps = journal::transact(self, &objects, steps, |_| manifest)?;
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
        Ok(changes)
    }
}

impl Undo<'_> {
    fn revert(&mut self, path: &Path, record: &Record, applies: &[Applied]) -> io::Result<()> {
        let mut present = self.host.read(path)?;
        let mut step = Step::new(path, present.clone(), present.clone());
        for (age, applied) in applies.iter().rev().enumerate() {
            let [before, after] = applied.on_host();
            let now = step.to.as_ref();
            if before == after || now == before {
                continue;
            }
            if now == after || (is_folder(now) && is_folder(after) && !is_folder(before)) {
                step.to = before.cloned();
                step.attributes = applied.attributes.clone().or(step.attributes);
                continue;
            }
            if step.to == present {
                // A merge reads it from there.
                present = self.objects.keep(&self.host, path)?;
                (step.from, step.to) = (present.clone(), present.clone());
            }
            let now = step.to.as_ref();
            if let Some(merged) = merge(self.objects, [after, now, before])? {
                step.to = Some(merged);
                continue;
            }
            // Tools rewrite their caches and outputs, and nobody can put those back by hand. Nor can
            // anyone change what was between two applies.
            let is_generated = record.ignored
                || record.is_moved_ignored
                || (now.is_some_and(Node::is_file) && text_of(self.objects, now).is_none());
            match is_generated || age > 0 || (is_folder(now) && is_folder(before)) {
                true => self.left.push(Name(path.to_owned())),
                false => self.conflicts.push(Name(path.to_owned())),
            }
            break;
        }
        self.steps.insert(path.to_owned(), step);
        Ok(())
    }

    /// Keeps or makes each folder that something is to be in.
    fn fit_folders(&mut self) -> io::Result<()> {
        let mut pending: Vec<_> = self.steps.keys().cloned().collect();
        // Deepest first, so that a folder is judged when it is known what stays in it.
        while let Some(path) = pending.pop() {
            let Step { from, to, .. } = &self.steps[&path];
            if is_folder(from.as_ref()) && !is_folder(to.as_ref()) {
                let stays =
                    |child: &PathBuf| self.steps.get(child).is_none_or(|step| step.to.is_some());
                match (self.host.children(&path)?.into_iter().find(stays), to) {
                    (None, _) => {}
                    (Some(child), Some(_)) => self.conflicts.push(Name(child)),
                    (Some(_), None) => drop(
                        self.steps
                            .entry(path.clone())
                            .and_modify(|it| it.to = it.from.clone()),
                    ),
                }
            }
            let Step { from, to, .. } = &self.steps[&path];
            let Some(parent) = path.parent().filter(|_| to.is_some() && from != to) else {
                continue;
            };
            if !self.steps.contains_key(parent) {
                let present = self.host.node(parent)?;
                if is_folder(present.as_ref()) {
                    continue;
                }
                self.steps.insert(
                    parent.to_owned(),
                    Step::new(parent, present.clone(), present),
                );
                pending.insert(
                    pending.partition_point(|other| other.as_path() < parent),
                    parent.to_owned(),
                );
            }
            let Some(folder) = self.steps.get_mut(parent) else {
                continue;
            };
            match &folder.to {
                Some(Node::Folder { .. }) => {}
                Some(_) => self.conflicts.push(Name(path)),
                None => {
                    let present = folder.from.clone().filter(|node| is_folder(Some(node)));
                    folder.to = present.or(Some(Node::Folder { mode: 0o755 }));
                }
            }
        }
        Ok(())
    }
}
