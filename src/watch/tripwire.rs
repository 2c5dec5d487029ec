//! Tells whether any of a set of files has changed, come or gone.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use nix::sys::inotify::{AddWatchFlags, InotifyEvent, WatchDescriptor};

use super::watcher::{ENTRIES, Watcher, is_absence};
use crate::paths::Resolved;

/// A write through a mapping shows only when the file is closed.
const CONTENT: AddWatchFlags = AddWatchFlags::IN_MODIFY
    .union(AddWatchFlags::IN_CLOSE_WRITE)
    .union(AddWatchFlags::IN_ATTRIB);

pub struct Tripwire {
    /// Gone once it has tripped.
    watcher: Option<Watcher>,
    watches: HashMap<PathBuf, WatchDescriptor>,
    interests: HashMap<WatchDescriptor, Interest>,
}

/// Which of a folder's entries matter.
#[derive(Default)]
struct Interest {
    names: HashSet<OsString>,
    folders: bool,
    all: bool,
}

impl Tripwire {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            watcher: Some(Watcher::new()?),
            watches: HashMap::new(),
            interests: HashMap::new(),
        })
    }

    /// What `path` leads to, or would: a file's content, or a folder's list of entries.
    pub fn add(&mut self, path: &Path) -> io::Result<()> {
        let target = self.add_way_to(path)?;
        // A file has a watch of its own, since it can be written through another hard link.
        let events = if target.is_folder() { ENTRIES } else { CONTENT };
        if let Some(interest) = self.interest(&target.path, events)? {
            interest.all = true;
        }
        Ok(())
    }

    /// The folders in `folder`, and whether it has entries with these names.
    pub fn add_folders_in(&mut self, folder: &Path, names: &[&str]) -> io::Result<()> {
        let target = self.add_way_to(folder)?;
        if target.is_folder()
            && let Some(interest) = self.interest(&target.path, ENTRIES)?
        {
            interest.folders = true;
            interest.names.extend(names.iter().map(OsString::from));
        }
        Ok(())
    }

    /// It grows with whatever is added that was not there.
    pub fn size(&self) -> usize {
        let size = |interest: &Interest| {
            1 + interest.names.len() + usize::from(interest.folders) + usize::from(interest.all)
        };
        self.interests.values().map(size).sum()
    }

    pub fn has_tripped(&mut self) -> bool {
        let matters = |event: &InotifyEvent| {
            let (Some(interest), Some(name)) = (self.interests.get(&event.wd), &event.name) else {
                return true;
            };
            interest.all
                || interest.names.contains(name)
                || (interest.folders && event.mask.contains(AddWatchFlags::IN_ISDIR))
        };
        let tripped = self.watcher.take_if(|watcher| {
            watcher
                .drain()
                .is_none_or(|events| events.iter().any(matters))
        });
        // Closing it waits for the kernel, for several milliseconds.
        if let Some(watcher) = tripped {
            let _ = std::thread::Builder::new().spawn(move || drop(watcher));
        }
        self.watcher.is_none()
    }

    fn add_way_to(&mut self, path: &Path) -> io::Result<Resolved> {
        let target = Resolved::new(path);
        let places = target
            .links
            .iter()
            .map(|(link, _)| link)
            .chain([&target.path]);
        for step in places.flat_map(|place| place.ancestors()) {
            if let Some((folder, name)) = step.parent().zip(step.file_name())
                && let Some(interest) =
                    self.interest(folder, ENTRIES | AddWatchFlags::IN_ONLYDIR)?
            {
                interest.names.insert(name.to_owned());
            }
        }
        Ok(target)
    }

    /// `None` if nothing is there.
    fn interest(
        &mut self,
        path: &Path,
        events: AddWatchFlags,
    ) -> io::Result<Option<&mut Interest>> {
        let watcher = self
            .watcher
            .as_ref()
            .filter(|watcher| self.interests.len() < watcher.most);
        let watcher = watcher.ok_or(io::ErrorKind::QuotaExceeded)?;
        let watch = match self.watches.get(path) {
            Some(known) => *known,
            None => match watcher.add(path, events) {
                Err(error) if is_absence(&error) => return Ok(None),
                other => other?,
            },
        };
        self.watches.insert(path.to_owned(), watch);
        Ok(Some(self.interests.entry(watch).or_default()))
    }
}
