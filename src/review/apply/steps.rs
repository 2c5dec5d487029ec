//! Chooses the steps of an apply, and refuses them all if the host has changed one of their paths.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};

use cordon_policy::config::Account;

use super::super::manifest::{Applied, Manifest};
use super::super::views::View;
use super::conflict::conflict;
use super::journal::Step;
use super::merge::merge;
use crate::api::name::looks_like;
use crate::api::{Context, Name, Result};
use crate::workspace::snapshot::{Content, IgnoreRules, Node, Objects, Tree, is_folder, is_git};

/// What to do about a file that the host has changed too.
#[derive(Clone, Copy, PartialEq)]
pub enum OnChange {
    Refuse,
    Merge,
}

/// An apply while it is being checked.
pub(super) struct Draft<'a> {
    view: &'a View,
    host: Tree,
    objects: &'a Objects,
    on_change: OnChange,
    /// As it will be afterwards, but for the steps.
    pub manifest: Manifest,
    pub steps: BTreeMap<PathBuf, Step>,
    pub merged: BTreeSet<PathBuf>,
    /// What was to be carried along with a folder, and stays since the host has changed it.
    pub stranded: Vec<Name>,
}

enum Verdict {
    Go,
    /// The host has something else at the path.
    Changed,
    Conflict(PathBuf),
    /// The host has made the same folder.
    FolderIsThere,
    /// It was to go, but holds what is not applied or is never removed.
    FolderStays,
}

impl View {
    /// `inner`, or the one changed path that looks like it.
    pub(in crate::review) fn as_meant(&self, inner: &Path) -> PathBuf {
        let inner = inner.to_owned();
        if self.manifest.named(&inner).next().is_some() {
            return inner;
        }
        let changed = self
            .manifest
            .records
            .keys()
            .flat_map(|Name(path)| path.ancestors());
        let mut fitting = changed.filter(|path| looks_like(path.as_os_str(), inner.as_os_str()));
        let only = fitting
            .next()
            .filter(|first| fitting.all(|other| other == *first));
        only.map_or(inner.clone(), PathBuf::from)
    }

    /// With nothing pending, the diff shows what was applied. So what the user has since put back as
    /// it was is due again. Nothing is saved.
    pub(super) fn renew_reverted(&mut self) -> Result<()> {
        if self.has_tree() || self.manifest.has_pending() || self.require_kept().is_err() {
            return Ok(());
        }
        let host = self.open_workspace()?;
        for (Name(path), record) in &mut self.manifest.records {
            let Some([before, _]) = record.applies.first().map(Applied::on_host) else {
                continue;
            };
            if !record.ignored
                && before != record.outcome()
                && host.holds(path, before).unwrap_or(false)
            {
                (record.base, record.view) =
                    (record.original().cloned(), record.outcome().cloned());
                record.applies.clear();
            }
        }
        Ok(())
    }

    /// Whether the host has changed the file at `path`, so that only a merge could apply it.
    pub(in crate::review) fn is_in_conflict(&self, path: &Path) -> bool {
        let record = self.manifest.records.get(path).filter(|it| it.is_pending());
        let holds = |base| self.open_workspace().ok()?.holds(path, base).ok();
        record.is_some_and(|it| {
            !is_folder(it.view.as_ref()) && holds(it.base.as_ref()) == Some(false)
        })
    }

    pub(in crate::review) fn has_changed_since_apply(&self, path: &Path) -> bool {
        let last = self
            .manifest
            .records
            .get(path)
            .and_then(|it| it.applies.last());
        let holds = |node| self.open_workspace().ok()?.holds(path, node).ok();
        last.is_some_and(|last| holds(last.on_host()[1]) == Some(false))
    }

    pub(super) fn open_workspace(&self) -> Result<Tree> {
        let opened = Tree::open(self.workspace());
        let opened = opened.cannot(format_args!("open {}", self.workspace().display()));
        opened.map_err(|error| {
            error.fix("put the workspace back, or save the changes with `cordon job diff`")
        })
    }

    /// The paths that an apply of `paths` takes.
    pub(super) fn choose(&self, paths: Option<&[PathBuf]>) -> Result<BTreeSet<PathBuf>> {
        self.require_kept()?;
        let manifest = &self.manifest;
        let mut wanted = Vec::new();
        for path in paths.unwrap_or(&[PathBuf::new()]) {
            manifest.require_change(path)?;
            wanted.extend(self.pending(path).map(Path::to_owned));
        }
        let moves = manifest.within(Path::new(""));
        let moved_to: BTreeMap<_, _> = moves
            .filter_map(|(new, record)| Some((record.from.as_ref()?.0.as_path(), new)))
            .collect();
        let mut chosen = BTreeSet::new();
        while let Some(path) = wanted.pop() {
            let Some(record) = manifest
                .records
                .get(path.as_path())
                .filter(|it| it.is_pending())
            else {
                continue;
            };
            if !chosen.insert(path.clone()) {
                continue;
            }
            // Half a move would lose the file, or double it.
            wanted.extend(record.from.iter().map(|Name(old)| old.clone()));
            wanted.extend(moved_to.get(path.as_path()).map(|new| new.to_path_buf()));
            // A file needs its folder, and one that takes a folder's place needs that emptied.
            let lacks_folder = |parent: &&Path| {
                manifest
                    .records
                    .get(*parent)
                    .is_some_and(|it| !is_folder(it.base.as_ref()))
            };
            wanted.extend(path.parent().filter(lacks_folder).map(Path::to_owned));
            if record.view.is_some() && !is_folder(record.view.as_ref()) {
                wanted.extend(
                    manifest
                        .within(&path)
                        .skip(1)
                        .map(|(inner, _)| inner.to_owned()),
                );
            }
        }
        Ok(chosen)
    }

    pub(super) fn draft<'a>(
        &'a self,
        paths: Option<&[PathBuf]>,
        on_change: OnChange,
        objects: &'a Objects,
    ) -> Result<Draft<'a>> {
        let chosen = self.choose(paths)?;
        let mut draft = Draft {
            view: self,
            host: self.open_workspace()?,
            objects,
            on_change,
            manifest: self.manifest.clone(),
            steps: BTreeMap::new(),
            merged: BTreeSet::new(),
            stranded: Vec::new(),
        };
        for path in &chosen {
            let record = &self.manifest.records[path.as_path()];
            draft.steps.insert(
                path.clone(),
                Step::new(path, record.base.clone(), record.view.clone()),
            );
            if on_change == OnChange::Merge && record.view.is_some() {
                draft
                    .add_removed_folders(path)
                    .cannot(format_args!("check {}", path.display()))?;
            }
        }
        let mut conflicts = Vec::new();
        // Deepest first, so that a folder is judged when it is known what stays in it.
        for path in chosen.iter().rev() {
            let conflict = draft
                .vet(path)
                .cannot(format_args!("check {}", path.display()))?;
            conflicts.extend(conflict.map(Name));
        }
        if !conflicts.is_empty() {
            return Err(conflict(conflicts).fix(match on_change {
                OnChange::Merge => "these can't be merged; make a branch instead, or apply the other paths by name",
                OnChange::Refuse => {
                    "an apply can merge changes to different lines of a text file, or make a branch \
                     instead; or put those paths back as they were"
                }
            }));
        }
        for path in Vec::from_iter(draft.steps.keys().cloned()) {
            let is_kept = draft
                .keep_content(&path)
                .cannot(format_args!("keep a copy of {}", path.display()))?;
            is_kept
                .then_some(())
                .ok_or_else(|| conflict(vec![Name(path)]))?;
        }
        Ok(draft)
    }

    /// Puts the view's version of `path` among the objects, and returns it.
    pub(in crate::review) fn keep_version(
        &self,
        objects: &Objects,
        path: &Path,
        node: Option<&Node>,
    ) -> io::Result<Option<Node>> {
        let Some(file @ Node::File { mode, .. }) = node else {
            return Ok(node.cloned());
        };
        if file.hash().is_some_and(|hash| objects.has_intact(hash)) {
            return Ok(node.cloned());
        }
        let [upper, _] = self.folders_of(&self.layers()[0]);
        let hash = objects.add(Tree::open(&upper)?.file(path)?)?;
        if file.hash().is_some_and(|known| known != hash) {
            return Err(io::Error::other(
                "cordon's copy is damaged, perhaps by a power cut",
            ));
        }
        Ok(Some(Node::File {
            mode: *mode,
            content: Content::Sha256(hash),
        }))
    }
}

impl Draft<'_> {
    /// A merge brings back the folders that the host has removed, for a file that is to go there.
    fn add_removed_folders(&mut self, path: &Path) -> io::Result<()> {
        for folder in path.ancestors().skip(1) {
            if self.steps.contains_key(folder) || self.host.stat(folder)?.is_some() {
                continue;
            }
            let record = self.manifest.records.get(folder);
            let parent = folder.parent().unwrap_or(folder);
            let is_free = self.host.stat(parent)?.is_none_or(|it| it.is_folder());
            let Some(record) = record.filter(|_| is_free) else {
                break;
            };
            self.steps.insert(
                folder.to_owned(),
                Step::new(folder, None, record.view.clone()),
            );
            self.merged.insert(folder.to_owned());
        }
        Ok(())
    }

    /// Settles the step at `path`. Returns the path that is in conflict, if one is.
    fn vet(&mut self, path: &Path) -> io::Result<Option<PathBuf>> {
        if !self.steps.contains_key(path) || self.merged.contains(path) {
            return Ok(None);
        }
        let verdict = self.judge(path)?;
        if matches!(verdict, Verdict::Changed)
            && self.on_change == OnChange::Merge
            && self.merge(path)?
        {
            return Ok(None);
        }
        let Some(record) = self.manifest.records.get_mut(path) else {
            return Ok(None);
        };
        match verdict {
            Verdict::Go => return Ok(None),
            Verdict::Changed | Verdict::Conflict(_) if record.is_carried => {
                record.ignored = true;
                self.stranded.push(Name(path.to_owned()));
            }
            Verdict::Changed => return Ok(Some(path.to_owned())),
            Verdict::Conflict(path) => return Ok(Some(path)),
            Verdict::FolderIsThere => record.base = record.view.clone(),
            Verdict::FolderStays => record.ignored = true,
        }
        self.steps.remove(path);
        Ok(None)
    }

    fn judge(&self, path: &Path) -> io::Result<Verdict> {
        let Self {
            host,
            manifest,
            steps,
            ..
        } = self;
        let Step { from, to, .. } = &steps[path];
        let becomes_folder = is_folder(to.as_ref());
        if from.is_none() && becomes_folder && host.is_folder(path)? {
            return Ok(Verdict::FolderIsThere);
        }
        let parent = path.parent().unwrap_or(path);
        let has_parent = steps
            .get(parent)
            .is_some_and(|step| is_folder(step.to.as_ref()))
            || host.is_folder(parent)?;
        if !has_parent && to.is_some() {
            return Ok(Verdict::Conflict(path.to_owned()));
        }
        if manifest.records[path].conflict || !host.holds(path, from.as_ref())? {
            return Ok(Verdict::Changed);
        }
        let mut verdict = Verdict::Go;
        if is_folder(from.as_ref()) && !becomes_folder {
            for child in host
                .children(path)?
                .into_iter()
                .filter(|child| !steps.contains_key(child))
            {
                let is_known = is_git(&child)
                    || manifest
                        .records
                        .get(child.as_path())
                        .is_some_and(|it| it.base.is_some())
                    || host.node(&child)? == Some(Node::Special);
                let may_stay = is_known
                    || self.on_change == OnChange::Merge
                    || manifest.records[path].is_carried
                    || self.is_ignored(&child)?;
                if to.is_some() || !may_stay {
                    return Ok(Verdict::Conflict(child));
                }
                verdict = Verdict::FolderStays;
            }
        }
        Ok(verdict)
    }

    /// By the host's rules.
    fn is_ignored(&self, path: &Path) -> io::Result<bool> {
        let account = Account::current().map_err(io::Error::other)?;
        let repository = self.manifest.repository();
        let locate = |path: &Path| Some(path.to_owned());
        let mut rules = IgnoreRules::new(
            self.view.workspace(),
            repository.as_ref(),
            &account,
            &locate,
        );
        Ok(rules.ignores(path, self.host.is_folder(path)?))
    }

    /// Replaces the step at `path`, which the host has changed. Returns whether both changes can be
    /// had.
    fn merge(&mut self, path: &Path) -> io::Result<bool> {
        let ours = self.objects.keep(&self.host, path)?;
        let record = &self.view.manifest.records[path];
        // If the view has moved the file, the host's change goes with it.
        let is_its_move = |new: &&PathBuf| {
            let from = self
                .view
                .manifest
                .records
                .get(new.as_path())
                .and_then(|it| it.from.as_ref());
            from.is_some_and(|Name(from)| from == path)
        };
        let moved =
            (record.view.is_none() && ours.is_some()).then(|| self.steps.keys().find(is_its_move));
        let target = moved.flatten().map_or(path, PathBuf::as_path).to_owned();
        let theirs =
            self.view
                .keep_version(self.objects, &target, self.steps[&target].to.as_ref())?;
        let result = match ours == theirs && !is_folder(ours.as_ref()) {
            true => theirs,
            false if record.conflict => return Ok(false),
            false => match merge(
                self.objects,
                [record.base.as_ref(), ours.as_ref(), theirs.as_ref()],
            )? {
                None => return Ok(false),
                merged => merged,
            },
        };
        if target != path && self.host.stat(&target)?.is_some() {
            return Ok(false);
        }
        self.steps
            .entry(path.to_owned())
            .and_modify(|step| step.from = ours);
        self.steps
            .entry(target.clone())
            .and_modify(|step| step.to = result);
        self.merged.extend([path.to_owned(), target]);
        Ok(true)
    }

    /// Puts both sides of a step among the objects. Returns false if the host has just changed.
    fn keep_content(&mut self, path: &Path) -> io::Result<bool> {
        let Some(step) = self.steps.get_mut(path) else {
            return Ok(true);
        };
        step.to = self
            .view
            .keep_version(self.objects, path, step.to.as_ref())?;
        let is_kept = |node: &Node| {
            !node.is_file() || node.hash().is_some_and(|it| self.objects.has_intact(it))
        };
        if step.from.as_ref().is_none_or(is_kept) {
            return Ok(true);
        }
        let kept = self.objects.keep(&self.host, path)?;
        let is_same = kept == step.from || self.host.holds(path, step.from.as_ref())?;
        step.from = kept;
        Ok(is_same)
    }
}

impl Manifest {
    /// Takes in a step that has been taken.
    pub(super) fn note(&mut self, step: &Step, is_merged: bool) {
        let Some(record) = self.records.get_mut(&step.path) else {
            return;
        };
        let on_host = [step.from.clone(), step.to.clone()];
        // The step has hashes where the record's files were not read.
        let ([base, view], merged) = match is_merged {
            true => (
                [record.base.clone(), record.view.clone()],
                Some(on_host.into()),
            ),
            false => (on_host, None),
        };
        let attributes = step.attributes.clone();
        record.applies.push(Applied {
            transaction: self.transactions + 1,
            base,
            view,
            merged,
            attributes,
        });
        record.base = record.view.clone();
        record.conflict = false;
    }
}
