//! Chooses the steps of an apply or an undo, and refuses them all if the host has changed one of
//! their paths.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use super::conflict::conflict;
use super::journal::{ContentSource, Step};
use super::manifest::{Manifest, Merged, Record};
use super::tree::{Node, Tree, is_folder, is_git};
use super::{View, journal};
use crate::store::remove_tree;
use crate::wire::Name;
use crate::wire::name::looks_like;
use crate::wire::{Changes, Code, Context, Result, Review};

type Steps = BTreeMap<PathBuf, Step>;

/// What to do about a file that the host has changed too.
#[derive(Clone, Copy, PartialEq)]
pub enum OnChange {
    Refuse,
    Merge,
}

impl View {
    /// Takes a path as a caller gives it: relative to the workspace, or absolute.
    pub fn inner_path(&self, given: &str) -> PathBuf {
        let Name(path) = Name::from(given.to_owned());
        let inner = path.strip_prefix(self.workspace()).unwrap_or(&path);
        let inner: PathBuf = inner
            .components()
            .filter(|part| *part != std::path::Component::CurDir)
            .collect();
        if self.manifest.named(&inner).next().is_some() {
            return inner;
        }
        let changed = self
            .manifest
            .paths
            .keys()
            .flat_map(|Name(path)| path.ancestors());
        let mut fitting = changed.filter(|path| looks_like(path.as_os_str(), inner.as_os_str()));
        let only = fitting
            .next()
            .filter(|first| fitting.all(|other| other == *first));
        only.map_or(inner.clone(), PathBuf::from)
    }

    /// Without `paths`, applies every change but those to files that git ignores.
    pub fn apply(
        &mut self,
        paths: Option<&[PathBuf]>,
        on_change: OnChange,
        most: usize,
    ) -> Result<Changes> {
        self.carry_out(self.choose(paths)?, ContentSource::View, on_change, most)
    }

    pub fn undo(&mut self, most: usize) -> Result<Changes> {
        let applied = self
            .manifest
            .paths
            .iter()
            .filter(|(_, record)| record.is_applied());
        let steps: Steps = applied
            .map(|(Name(path), record)| match &record.merged {
                Some(merged) => step(path, &merged.after, &merged.before),
                None => step(path, &record.host, &record.original),
            })
            .collect();
        if steps.is_empty() && self.manifest.review != Review::Applied {
            return Err(Code::InvalidArgument.because(format_args!(
                "nothing of the view of {} is applied",
                self.id
            )));
        }
        let note = steps.is_empty().then(|| {
            "no file was applied, so none is restored; a branch or a ref stays until you delete \
             it with git"
                .to_owned()
        });
        let mut changes = self.carry_out(steps, ContentSource::Blobs, OnChange::Refuse, most)?;
        changes.notes.extend(note);
        Ok(changes)
    }

    pub(super) fn choose(&self, paths: Option<&[PathBuf]>) -> Result<Steps> {
        self.require_kept()?;
        let manifest = &self.manifest;
        let mut chosen = Vec::new();
        for path in paths.unwrap_or(&[PathBuf::new()]) {
            manifest.require_change(path)?;
            chosen.extend(
                manifest
                    .named(path)
                    .filter(|(_, record)| record.is_pending())
                    .map(|(path, _)| path.to_owned()),
            );
        }

        let mut steps = Steps::new();
        while let Some(path) = chosen.pop() {
            let Some(record) = manifest
                .paths
                .get(path.as_path())
                .filter(|record| record.is_pending())
            else {
                continue;
            };
            if steps.contains_key(&path) {
                continue;
            }
            // A file needs its folder, and one that takes a folder's place needs that emptied.
            let lacks_folder = |parent: &&Path| {
                manifest
                    .paths
                    .get(*parent)
                    .is_some_and(|it| !is_folder(it.host.as_ref()))
            };
            chosen.extend(path.parent().filter(lacks_folder).map(Path::to_owned));
            if record.view.is_some() && !is_folder(record.view.as_ref()) {
                chosen.extend(
                    manifest
                        .within(&path)
                        .skip(1)
                        .map(|(inner, _)| inner.to_owned()),
                );
            }
            steps.extend([step(&path, &record.host, &record.view)]);
        }
        Ok(steps)
    }

    /// Returns the steps that are to be taken. A folder that needs none after all is noted in
    /// `manifest`.
    fn vet(
        &self,
        manifest: &mut Manifest,
        mut steps: Steps,
        origin: ContentSource,
        on_change: OnChange,
    ) -> Result<Vec<Step>> {
        let host = Tree::open(self.workspace())
            .cannot(format_args!("open {}", self.workspace().display()))?;
        let mut conflicts = Vec::new();
        // Deepest first, so that a folder is judged when it is known what stays in it.
        for path in steps.keys().rev().cloned().collect::<Vec<_>>() {
            let verdict = judge(&host, manifest, &steps, &path)
                .cannot(format_args!("check {}", path.display()))?;
            let Some(record) = manifest.paths.get_mut(path.as_path()) else {
                continue;
            };
            match verdict {
                Verdict::Go => continue,
                Verdict::Changed => {
                    let merged = match on_change {
                        OnChange::Merge => self
                            .merge(&host, &steps[&path])
                            .cannot(format_args!("merge {}", path.display()))?,
                        OnChange::Refuse => None,
                    };
                    match merged {
                        Some(step) => drop(steps.insert(path, step)),
                        None => conflicts.push(Name(path)),
                    }
                    continue;
                }
                // An undo leaves what has been put there since, such as a compiler's cache.
                Verdict::FolderStays | Verdict::FolderHolds(_)
                    if origin == ContentSource::Blobs =>
                {
                    record.original = record.host.clone()
                }
                Verdict::FolderHolds(path) | Verdict::Conflict(path) => {
                    conflicts.push(Name(path));
                    continue;
                }
                Verdict::FolderIsThere => {
                    let folder = steps[&path].to.clone();
                    record.original = folder.clone();
                    record.host = folder;
                }
                Verdict::FolderStays => record.ignored = true,
            }
            steps.remove(&path);
        }
        if conflicts.is_empty() {
            return Ok(steps.into_values().collect());
        }
        Err(conflict(conflicts).fix(match (origin, on_change) {
            (ContentSource::Blobs, _) => "an undo needs those paths as the apply left them",
            (_, OnChange::Merge) => {
                "these can't be merged; make a branch instead, or apply the other paths by name"
            }
            (_, OnChange::Refuse) => {
                "an apply can merge changes to different lines of a text file, or make a branch \
                 instead; or put those paths back as they were"
            }
        }))
    }

    fn carry_out(
        &mut self,
        steps: Steps,
        origin: ContentSource,
        on_change: OnChange,
        most: usize,
    ) -> Result<Changes> {
        let _turn = self.take_turn()?;
        let mut manifest = self.manifest.clone();
        let steps = self.vet(&mut manifest, steps, origin, on_change)?;
        remove_tree(&self.folder.join("diffs")).cannot("remove the earlier diff")?;
        let steps = journal::transact(self, steps, origin, |steps| {
            for step in steps {
                if let Some(record) = manifest.paths.get_mut(&step.path) {
                    record.note(step, origin);
                }
            }
            manifest.review = match origin {
                ContentSource::View if manifest.has_pending() => Review::Pending,
                ContentSource::View => Review::Applied,
                ContentSource::Blobs if manifest.review == Review::Discarded => Review::Discarded,
                ContentSource::Blobs => Review::Undone,
            };
            manifest
        })?;
        let taken = steps.iter().filter(|step| step.from != step.to);
        let taken = taken.map(|step| (step.path.0.as_path(), step.from.as_ref(), step.to.as_ref()));
        let merged = steps.iter().filter(|step| step.is_merged).take(most);
        Ok(Changes {
            merged: merged.map(|step| step.path.to_string()).collect(),
            ..self.manifest.list(taken, most)
        })
    }
}

impl Record {
    /// Takes in a step that has been taken.
    fn note(&mut self, step: &Step, origin: ContentSource) {
        let was_applied = self.is_applied();
        let kind = |node: &Option<Node>| node.as_ref().map(std::mem::discriminant);
        if let Some(attributes) = &step.removed_attributes
            && kind(&step.from) == kind(&self.original)
        {
            self.original_attributes = Some(attributes.clone().into());
        }
        match (origin, self.merged.take()) {
            (ContentSource::Blobs, Some(merged)) => self.host = merged.base,
            (ContentSource::Blobs, None) => self.host = step.to.clone(),
            (ContentSource::View, earlier) if step.is_merged => {
                let base = std::mem::replace(&mut self.host, self.view.clone());
                // An undo goes back past an earlier merge only if that loses no edit of the host's.
                let (before, base) = match earlier.filter(|earlier| earlier.after == step.from) {
                    Some(earlier) => (earlier.before, earlier.base),
                    None => (step.from.clone(), base),
                };
                let after = step.to.clone();
                self.merged = Some(
                    Merged {
                        before,
                        after,
                        base,
                    }
                    .into(),
                );
            }
            (ContentSource::View, _) => {
                // Staging has put digests in the place of stamps.
                if !was_applied {
                    self.original = step.from.clone();
                }
                self.view = step.to.clone();
                self.host = step.to.clone();
            }
        }
    }
}

enum Verdict {
    Go,
    /// The host has something else at the path, or may have had.
    Changed,
    Conflict(PathBuf),
    /// It was to go, but the host has put this in it.
    FolderHolds(PathBuf),
    /// The host has made the same folder.
    FolderIsThere,
    /// It was to go, but holds what is not applied or is never removed.
    FolderStays,
}

fn judge(host: &Tree, manifest: &Manifest, steps: &Steps, path: &Path) -> io::Result<Verdict> {
    let Step { from, to, .. } = &steps[path];
    let was_folder = is_folder(from.as_ref());
    let becomes_folder = is_folder(to.as_ref());
    if from.is_none() && becomes_folder && host.is_folder(path)? {
        return Ok(Verdict::FolderIsThere);
    }
    let parent = path.parent().unwrap_or(path);
    let has_parent = steps
        .get(parent)
        .is_some_and(|step| is_folder(step.to.as_ref()))
        || host.is_folder(parent)?;
    match (has_parent, to) {
        (true, _) => {}
        // Both have removed it.
        (false, None) if from.is_none() => return Ok(Verdict::Go),
        (false, None) => return Ok(Verdict::Changed),
        (false, Some(_)) => return Ok(Verdict::Conflict(path.to_owned())),
    }
    let record = &manifest.paths[path];
    let is_merge_undone = record
        .merged
        .as_ref()
        .is_some_and(|merged| merged.after == *from);
    if (record.doubtful && !is_merge_undone) || !host.holds(path, from.as_ref())? {
        return Ok(Verdict::Changed);
    }
    let mut verdict = Verdict::Go;
    if was_folder && !becomes_folder {
        for child in host
            .children(path)?
            .into_iter()
            .filter(|child| !steps.contains_key(child))
        {
            let is_known = is_git(&child)
                || manifest
                    .paths
                    .get(child.as_path())
                    .is_some_and(|record| record.host.is_some())
                || host.stat_node(&child)? == Some(Node::Special);
            if to.is_some() {
                return Ok(Verdict::Conflict(child));
            } else if !is_known {
                return Ok(Verdict::FolderHolds(child));
            }
            verdict = Verdict::FolderStays;
        }
    }
    Ok(verdict)
}

fn step(path: &Path, from: &Option<Node>, to: &Option<Node>) -> (PathBuf, Step) {
    (
        path.to_owned(),
        Step {
            path: Name(path.to_owned()),
            from: from.clone(),
            to: to.clone(),
            is_merged: false,
            removed_attributes: None,
        },
    )
}
