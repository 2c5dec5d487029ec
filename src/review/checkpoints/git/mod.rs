//! The steps that take back what has happened in git folders.
//!
//! Git keeps the same state in many forms, and rewrites them when it likes. So refs and the index
//! are compared by what they mean, and objects are only ever added.

mod guards;
mod refs;
mod tips;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cordon_policy::git::Index;

use super::files::{Draft, Remarks, opened};
use super::refs::Refs;
use super::work_trees::{Position, common_of, top_of};
use crate::api::Name;
use crate::workspace::snapshot::{
    Content, Differences, Item, Node, Role, Stat, Stored, is_folder, unless_absent,
};

/// What in a git folder has a rule of its own.
enum Part {
    Objects,
    Refs,
    Index,
    Log,
    /// Later changes may depend on it, so it is brought back but never removed or replaced.
    Needed,
    /// It is one work tree's own, such as `MERGE_HEAD`.
    Local,
    Shared,
}

impl Part {
    fn of(inner: &Path, items: &[Option<Item>; 2]) -> Self {
        let is_folder = items.iter().flatten().any(|it| is_folder(it.node()));
        let first = inner.iter().next().unwrap_or_default().as_bytes();
        match first {
            b"objects" => Self::Objects,
            b"" | b"shallow" | b"modules" | b"worktrees" => Self::Needed,
            _ if first.starts_with(b"sharedindex.") => Self::Needed,
            // Git insists on these folders. With a reftable, `refs/heads` is a file that says so.
            b"refs" if is_folder || inner == Path::new("refs/heads") => Self::Needed,
            b"HEAD" | b"refs" | b"packed-refs" | b"reftable" => Self::Refs,
            b"logs" if inner == Path::new("logs/refs/stash") => Self::Refs,
            b"logs" => Self::Log,
            b"index" => Self::Index,
            b"config" | b"hooks" | b"info" => Self::Shared,
            _ => Self::Local,
        }
    }
}

impl Draft<'_> {
    pub(super) fn take_back_git(
        &mut self,
        all: Differences,
        remarks: &mut Remarks,
    ) -> io::Result<()> {
        // By repository, and within that by git folder.
        let mut repositories = BTreeMap::<PathBuf, BTreeMap<PathBuf, Differences>>::new();
        for (path, items) in all {
            let folder = self.git_folder_of(&path)?;
            let folders = repositories
                .entry(common_of(&folder).to_owned())
                .or_default();
            folders.entry(folder).or_default().insert(path, items);
        }
        for (common, folders) in repositories {
            let place = self.before.folder.join(&common);
            // Half a repository would be of no use.
            let is_whole = !self.is_workspace() || self.rewind.is_chosen(&common);
            if !is_whole {
                let error =
                    "a part of a git folder can't be taken back alone; name the whole folder";
                return Err(io::Error::new(io::ErrorKind::InvalidInput, error));
            }
            if self.is_workspace() && !self.rewind.reach.covers(&place) {
                remarks.guarded.push(Name(common));
            } else if self.is_ours(&common)? || common.as_os_str().is_empty() {
                self.take_back_repository(&common, folders, remarks)?;
            }
        }
        Ok(())
    }

    fn take_back_repository(
        &mut self,
        common: &Path,
        folders: BTreeMap<PathBuf, Differences>,
        remarks: &mut Remarks,
    ) -> io::Result<()> {
        let mut stores = BTreeSet::new();
        let steps_before = self.count_changes();
        let linked = self.now.children(&common.join("worktrees"))?;
        for folder in linked.iter().map(PathBuf::as_path).chain([common]) {
            if self.is_ours(folder)? && self.before.has(folder)? {
                self.check_position(folder)?;
            }
        }
        for (folder, differences) in folders {
            let is_ours = self.is_ours(&folder)?;
            if !self.before.has(&folder)? {
                if is_ours {
                    self.remove_git_folder(&folder, common)?;
                    // A work tree that goes may have had commits of its own.
                    stores.extend(
                        (folder != common && self.before.has(common)?).then(|| common.to_owned()),
                    );
                }
            } else if Refs::read(self.now, &folder)?.is_empty()
                && (is_ours || self.is_wiped(common)?)
            {
                self.bring_back(&folder)?;
            } else if is_ours || folder == common {
                for (path, items) in differences {
                    let inner = path.strip_prefix(&folder).unwrap_or(&path);
                    match Part::of(inner, &items) {
                        Part::Objects if items[0].is_some() => self.put_back_object(&path)?,
                        Part::Refs => drop(stores.insert(folder.clone())),
                        Part::Index if is_ours => self.take_back_index(&path)?,
                        Part::Log
                            if items[0].as_ref().map(|it| it.size)
                                > items[1].as_ref().map(|it| it.size) =>
                        {
                            self.take_back_known(&path, &items)?
                        }
                        Part::Needed if !self.now.has(&path)? => self.put_back(&path)?,
                        Part::Local if is_ours => self.take_back_known(&path, &items)?,
                        Part::Shared => self.take_back_known(&path, &items)?,
                        _ => {}
                    }
                }
            }
        }
        self.take_back_refs(common, stores, remarks)?;
        // Git may since have pruned what only the old refs needed.
        if self.count_changes() > steps_before {
            for (path, [old, _]) in self.before.differences(self.now, &common.join("objects"))? {
                old.map_or(Ok(()), |_| self.put_back_object(&path))?;
            }
        }
        self.heed_locks(common, remarks)
    }

    /// A lock from before the job's end is one that a killed git has left.
    fn heed_locks(&self, common: &Path, remarks: &mut Remarks) -> io::Result<()> {
        let ended = self.rewind.record.ended.map_or(0, |time| time.0);
        for (path, step) in &self.revert.steps {
            if step.from != step.to
                && path.starts_with(common)
                && !path.starts_with(common.join("objects"))
            {
                let lock = path.with_added_extension("lock");
                let is_new =
                    |it: Stat| it.stamp.modified.0 * 1000 + it.stamp.modified.1 / 1_000_000 > ended;
                if self.revert.host.stat(&lock)?.is_some_and(is_new) {
                    remarks.in_use.push(Name(lock));
                }
            }
        }
        Ok(())
    }

    /// For one that has come during the job. It goes only if nobody has worked with it since.
    fn remove_git_folder(&mut self, folder: &Path, common: &Path) -> io::Result<()> {
        if !self.now.has(folder)? {
            return Ok(());
        }
        let [index, config, hooks] = ["index", "config", "hooks"].map(|name| folder.join(name));
        let [old, new] = [self.after, self.now].map(|it| read_index(it, &index).ok().flatten());
        let is_untouched = Refs::read(self.after, folder)? == Refs::read(self.now, folder)?
            && Index::stages_the_same(old.as_ref(), new.as_ref())
            && self.after.get(&config)? == self.now.get(&config)?
            && self.after.get(&hooks)? == self.now.get(&hooks)?;
        if !is_untouched && !self.after.leaves_out(folder)? {
            self.revert.conflicts.push(Name(folder.to_owned()));
        }
        for (path, item) in self.now.within(folder)? {
            if item.node().is_some() {
                self.revert.step(&path)?.to = None;
            }
        }
        // The folder that holds the work trees goes with the last of them.
        if let Some(above) = folder.parent().filter(|_| folder != common)
            && !self.before.has(above)?
        {
            self.revert.step(above)?.to = None;
        }
        Ok(())
    }

    /// For one that has no ref left: all that is missing there, or that the job has changed.
    fn bring_back(&mut self, folder: &Path) -> io::Result<()> {
        for (path, [old, now]) in self.before.differences(self.now, folder)? {
            if old.is_some()
                && (now.is_none() || now == self.after.get(&path)?)
                && self.git_folder_of(&path)? == folder
            {
                self.put_back(&path)?;
            }
        }
        Ok(())
    }

    /// Whether the work tree of this git folder is one that the undo is about.
    fn is_ours(&self, folder: &Path) -> io::Result<bool> {
        let Some(linked) = folder.ancestors().find(|place| common_of(place) != *place) else {
            return Ok(self.is_workspace());
        };
        let absolute = self.now.folder.join(linked);
        if self
            .setting
            .others
            .iter()
            .any(|it| it.git_folder == absolute)
        {
            return Ok(false);
        }
        for state in [self.before, self.after, self.now] {
            if let Some(top) = top_of(state, linked)? {
                return Ok(top.starts_with(&self.rewind.record.workspace));
            }
        }
        Ok(false)
    }

    /// If the job has moved `HEAD`, its changes fit only the commit where it has left that.
    fn check_position(&mut self, folder: &Path) -> io::Result<()> {
        let read = |state| Position::read(state, folder);
        let (before, after, now) = (read(self.before)?, read(self.after)?, read(self.now)?);
        if before != after && now != after && now != before && now.commit.is_some() {
            self.revert.conflicts.push(Name(folder.join("HEAD")));
        }
        Ok(())
    }

    fn is_wiped(&self, common: &Path) -> io::Result<bool> {
        Ok(Refs::read(self.now, common)?.is_empty())
    }

    fn put_back_object(&mut self, path: &Path) -> io::Result<()> {
        // These describe other files, and git does without them.
        let name = path.file_name().unwrap_or_default().as_bytes();
        let is_summary = path
            .iter()
            .any(|part| part.as_bytes().starts_with(b"commit-graph"))
            || name.starts_with(b"multi-pack-index")
            || path.ends_with("info/packs");
        match is_summary {
            true => Ok(()),
            false => self.put_back(path),
        }
    }

    /// Makes `path` as it was before, whatever is there.
    fn put_back(&mut self, path: &Path) -> io::Result<()> {
        let old = self.before.get(path)?;
        if let Some(node) = old
            .as_ref()
            .and_then(Item::node)
            .filter(|_| !self.now.leaves_out(path).unwrap_or(true))
        {
            self.revert.step(path)?.to = Some(opened(node));
        }
        Ok(())
    }

    /// A clash leaves git's file as it is.
    fn take_back_known(&mut self, path: &Path, items: &[Option<Item>; 2]) -> io::Result<()> {
        let is_known = items.iter().flatten().all(|it| it.node().is_some());
        if is_known && !self.now.leaves_out(path)? {
            self.take_back(path, items)?;
        }
        Ok(())
    }

    fn take_back_index(&mut self, path: &Path) -> io::Result<()> {
        let read = |state| read_index(state, path);
        let is_untouched = self.after.get(path)? == self.now.get(path)?;
        let (before, after, now) = match (read(self.before), read(self.after), read(self.now)) {
            (Ok(before), Ok(after), Ok(now)) => (before, after, now),
            (_, _, now) if is_untouched || now.is_err() => return self.put_back(path),
            _ => return Ok(()),
        };
        if Index::stages_the_same(before.as_ref(), after.as_ref()) {
            return Ok(());
        }
        match now.filter(|now| !Index::stages_the_same(after.as_ref(), Some(now))) {
            None if before.is_none() => self.revert.step(path)?.to = None,
            None => self.put_back(path)?,
            Some(mut now) => {
                now.take_back(before.as_ref(), after.as_ref());
                let mut bytes = Vec::new();
                now.write(&mut bytes)?;
                self.write(path, &bytes)?;
            }
        }
        Ok(())
    }

    /// Has the file at `path` get this content.
    fn write(&mut self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        let content = Content::Sha256(self.revert.objects.add(bytes)?);
        let step = self.revert.step(path)?;
        let mode = match step.from {
            Some(Node::File { mode, .. }) => mode,
            _ => 0o644,
        };
        step.to = Some(Node::File { mode, content });
        Ok(())
    }

    fn count_changes(&self) -> usize {
        self.revert
            .steps
            .values()
            .filter(|step| step.from != step.to)
            .count()
    }

    /// The innermost one that is or holds `path`: a repository's, a submodule's or a work tree's.
    fn git_folder_of(&self, path: &Path) -> io::Result<PathBuf> {
        let mut found: Option<&Path> = None;
        for place in Vec::from_iter(path.ancestors()).into_iter().rev() {
            let is_one = match found.and_then(|outer| place.strip_prefix(outer).ok()) {
                None => self.find(place)?.is_some_and(|item| item.role == Role::Git),
                Some(inner) if inner.starts_with("modules") => {
                    self.find(&place.join("HEAD"))?.is_some()
                }
                Some(inner) if inner.starts_with("worktrees") => inner.iter().count() == 2,
                Some(_) => break,
            };
            found = if is_one { Some(place) } else { found };
        }
        Ok(found.unwrap_or(path).to_owned())
    }

    fn find(&self, path: &Path) -> io::Result<Option<Item>> {
        self.before
            .get(path)?
            .map_or_else(|| self.after.get(path), |item| Ok(Some(item)))
    }
}

fn read_index(state: &Stored<'_>, path: &Path) -> io::Result<Option<Index>> {
    let content = |file: &Path| state.content(file)?.ok_or(io::ErrorKind::NotFound.into());
    unless_absent(Index::read_with(path, content))
}
