//! Turns inotify's events into the paths that a [`Tracker`](super::Tracker) must look at again.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use cordon_policy::host::MountTable;
use cordon_policy::host::watcher::{ENTRIES, Subscription, WRITES};
use nix::sys::inotify::AddWatchFlags as Kind;

const SELF: Kind = Kind::IN_DELETE_SELF.union(Kind::IN_MOVE_SELF);

/// What has happened since the last look.
#[derive(Default)]
pub struct News {
    /// By absolute paths.
    pub paths: BTreeMap<PathBuf, Touch>,
    /// Then anything may have changed.
    pub is_incomplete: bool,
    pub are_objects_removed: bool,
    /// A write through a new hard link has no event at the file's old name.
    pub may_have_linked: bool,
    /// The names that have come since.
    pub arrivals: HashSet<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, PartialOrd, Eq, Ord)]
pub enum Touch {
    /// Only its mode or its times.
    Attributes,
    /// It may have changed without an event, and its stamp will tell.
    Suspected,
    /// Its stamp is not trusted.
    Written,
}

pub struct Watch {
    events: Subscription,
    mounts: MountTable,
    removals: PathBuf,
}

impl News {
    pub fn is_empty(&self) -> bool {
        self.paths.is_empty()
            && !(self.is_incomplete || self.are_objects_removed || self.may_have_linked)
    }

    pub fn add(&mut self, path: PathBuf, touch: Touch) {
        let known = self.paths.entry(path).or_insert(touch);
        *known = touch.max(*known);
    }
}

impl Watch {
    /// It fails where files can change without an event.
    pub fn new<'a>(
        mut folders: impl Iterator<Item = &'a Path>,
        removals: PathBuf,
    ) -> io::Result<Self> {
        let mounts = MountTable::now()?;
        let unwatchable = mounts.unwatchable()?;
        let is_affected = |it: &Path| {
            unwatchable
                .keys()
                .any(|top| it.starts_with(top) || top.starts_with(it))
        };
        if folders.any(is_affected) {
            return Err(io::ErrorKind::Unsupported.into());
        }
        // Events wait in its queue until they are wanted.
        let events = Subscription::new(|| ())?;
        events.watch(&removals, Kind::IN_ATTRIB | SELF)?;
        Ok(Self {
            events,
            mounts,
            removals,
        })
    }

    /// Of bulk, only the top is followed.
    pub fn add(&self, folder: &Path, is_bulk: bool) -> io::Result<()> {
        let kinds = match is_bulk {
            true => ENTRIES,
            false => WRITES | Kind::IN_ATTRIB | SELF,
        };
        self.events.watch_if_room(folder, kinds)
    }

    /// Returns false if it has become blind, so that another must take its place.
    pub fn read_into(&self, news: &mut News) -> bool {
        let events = self.events.take();
        news.is_incomplete |= events.are_some_lost;
        news.are_objects_removed |= events.are_some_lost;
        let mut is_whole = self.mounts.is_current();
        let mut moved_out = 0;
        for event in events.list {
            if event.path == self.removals {
                news.are_objects_removed = true;
                is_whole &= !event.kind.intersects(SELF);
                continue;
            }
            // A link may have come and gone, or be in a folder that was not yet watched.
            let is_removed = event.kind.intersects(Kind::IN_DELETE | Kind::IN_MOVED_TO);
            news.may_have_linked |= is_removed && news.arrivals.contains(&event.path);
            if event.is_arrival() {
                news.may_have_linked |= event.kind.contains(Kind::IN_ISDIR);
                news.arrivals.insert(event.path.clone());
            }
            moved_out += i32::from(event.kind.contains(Kind::IN_MOVED_FROM));
            moved_out -= i32::from(event.kind.contains(Kind::IN_MOVED_TO));
            let touch = match event.kind.contains(Kind::IN_ATTRIB) {
                true => Touch::Attributes,
                false => Touch::Written,
            };
            news.add(event.path, touch);
        }
        news.may_have_linked |= moved_out > 0;
        is_whole
    }
}
