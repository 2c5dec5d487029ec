//! The entries with certain names in a tree, kept up to date.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{fs, io};

use cordon_sandbox::plan::Inode;
use globset::{Glob, GlobSet};
use nix::sys::inotify::{AddWatchFlags, WatchDescriptor};
use parking_lot::Mutex;

use super::watcher::{ENTRIES, Watcher, is_absence};
use crate::paths;

const MAX_INDEXES: usize = 4;
/// How long a tree that can't be watched is left alone.
const RETRY_TIME: Duration = Duration::from_secs(300);

#[derive(Clone, PartialEq)]
pub struct Query {
    /// It holds no links.
    pub top: PathBuf,
    pub names: Vec<Glob>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Found {
    Named,
    /// A folder that this user may not list.
    Closed,
}

/// It answers nothing until it is enabled, since a process that plans once would gain nothing.
#[derive(Default)]
pub struct Indexes {
    is_enabled: AtomicBool,
    /// The one that was used last comes last.
    slots: Mutex<Vec<(Query, Arc<Mutex<Slot>>)>>,
}

#[derive(Default)]
struct Slot {
    index: Option<Index>,
    failed: Option<Instant>,
}

struct Index {
    top: (PathBuf, Option<Inode>),
    names: GlobSet,
    watcher: Watcher,
    folders: HashMap<WatchDescriptor, PathBuf>,
    found: BTreeMap<PathBuf, Found>,
}

impl Indexes {
    pub fn enable(&self) {
        self.is_enabled.store(true, Ordering::Relaxed);
    }

    pub fn is_enabled(&self) -> bool {
        self.is_enabled.load(Ordering::Relaxed)
    }

    /// What a walk that follows no link would find now. `None` if only a walk can tell.
    pub fn find(&self, query: &Query) -> Option<BTreeMap<PathBuf, Found>> {
        let slot = self.is_enabled().then(|| self.slot(query))?;
        let mut slot = slot.lock();
        if slot.failed.is_some_and(|time| time.elapsed() < RETRY_TIME) {
            return None;
        }
        slot.index = slot
            .index
            .take()
            .and_then(Index::updated)
            .or_else(|| Index::new(query).ok());
        slot.failed = slot.index.is_none().then(Instant::now);
        Some(slot.index.as_ref()?.found.clone())
    }

    fn slot(&self, query: &Query) -> Arc<Mutex<Slot>> {
        let mut slots = self.slots.lock();
        let known = slots.iter().position(|(other, _)| other == query);
        let slot = known
            .map(|position| slots.remove(position).1)
            .unwrap_or_default();
        if slots.len() == MAX_INDEXES {
            slots.remove(0);
        }
        slots.push((query.clone(), Arc::clone(&slot)));
        slot
    }
}

impl Index {
    fn new(query: &Query) -> io::Result<Self> {
        let mut index = Self {
            top: (query.top.clone(), paths::inode(&query.top)),
            names: GlobSet::new(&query.names).map_err(io::Error::other)?,
            watcher: Watcher::new()?,
            folders: HashMap::new(),
            found: BTreeMap::new(),
        };
        index.walk(query.top.clone())?;
        // Nothing would tell of a change to a top that is not watched.
        (!index.folders.is_empty())
            .then_some(index)
            .ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    /// Looks again at whatever an event names. `None` if it must start over.
    fn updated(mut self) -> Option<Self> {
        let mut changed = HashSet::new();
        for event in self
            .watcher
            .drain()
            .filter(|_| paths::inode(&self.top.0) == self.top.1)?
        {
            let Some(folder) = self.folders.get(&event.wd) else {
                continue;
            };
            match event.name {
                Some(name)
                    if event.mask.contains(AddWatchFlags::IN_ISDIR)
                        || self.names.is_match(&name) =>
                {
                    changed.insert(folder.join(name));
                }
                None if *folder == self.top.0 => return None,
                _ => {}
            }
        }
        if changed.is_empty() {
            return Some(self);
        }
        // All is forgotten first: a folder that has moved has the same watch in its new place.
        let is_changed = |path: &Path| path.ancestors().any(|above| changed.contains(above));
        self.found.retain(|path, _| !is_changed(path));
        for (watch, _) in self.folders.extract_if(|_, folder| is_changed(folder)) {
            self.watcher.remove(watch);
        }
        for path in changed
            .iter()
            .filter(|path| !path.parent().is_some_and(is_changed))
        {
            match path.symlink_metadata() {
                Ok(entry) => {
                    self.note(path);
                    if entry.is_dir() {
                        self.walk(path.clone()).ok()?;
                    }
                }
                Err(error) if is_absence(&error) => {}
                Err(_) => return None,
            }
        }
        Some(self)
    }

    fn note(&mut self, path: &Path) {
        if path
            .file_name()
            .is_some_and(|name| self.names.is_match(name))
        {
            self.found.insert(path.to_owned(), Found::Named);
        }
    }

    fn walk(&mut self, top: PathBuf) -> io::Result<()> {
        let mut pending = vec![top];
        while let Some(folder) = pending.pop() {
            match self.list(&folder) {
                Ok(folders) => pending.extend(folders),
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    self.found.insert(folder, Found::Closed);
                }
                // Its parent has an event about that.
                Err(error) if is_absence(&error) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Returns the folders in it.
    fn list(&mut self, folder: &Path) -> io::Result<Vec<PathBuf>> {
        // Watched before it is read, so that no entry slips in between.
        let watch = self
            .watcher
            .add(folder, ENTRIES | AddWatchFlags::IN_ONLYDIR)?;
        // A bind mount can show one folder in two places, and an event names only one.
        if self.folders.insert(watch, folder.to_owned()).is_some()
            || self.folders.len() > self.watcher.most
        {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let mut folders = Vec::new();
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let path = entry.path();
            self.note(&path);
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                folders.push(path);
            }
        }
        Ok(folders)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(48))]

        #[test]
        fn an_index_that_is_kept_up_has_what_a_new_one_finds(
            batches in prop::collection::vec(prop::collection::vec((0..5, "[abk](/[abk]){0,2}", "[abk](/[abk]){0,2}"), 1..8), 1..8)
        ) {
            let folder = tempfile::tempdir_in("/dev/shm").unwrap();
            let top = folder.path().canonicalize().unwrap();
            let query = Query { top: top.clone(), names: vec![Glob::new("k").unwrap()] };
            let mut index = Index::new(&query).unwrap();
            for batch in batches {
                for (kind, one, other) in batch {
                    let one = top.join(one);
                    let _ = match kind {
                        0 | 1 => fs::create_dir_all(one),
                        2 => fs::write(one, ""),
                        3 => fs::rename(one, top.join(other)),
                        _ => fs::remove_file(&one).or_else(|_| fs::remove_dir_all(&one)),
                    };
                }
                index = index.updated().expect("it needs no new start");
                let walk = walkdir::WalkDir::new(&top).into_iter().flatten().filter(|entry| entry.file_name() == "k");
                prop_assert_eq!(&index.found, &walk.map(|entry| (entry.into_path(), Found::Named)).collect());
            }
        }
    }
}
