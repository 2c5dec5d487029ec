//! The one inotify instance that all of a process's runs and plans share, and the thread that reads it.
//!
//! A user gets only 128 instances by default. And a thread of its own answers within a fraction of
//! a millisecond, however busy the event loop is.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cordon_sandbox::readable;
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};

/// An entry comes or goes.
pub const ENTRIES: AddWatchFlags = AddWatchFlags::IN_CREATE
    .union(AddWatchFlags::IN_DELETE)
    .union(AddWatchFlags::IN_MOVE);
/// Those, and writes to the files in the folder.
pub const WRITES: AddWatchFlags = ENTRIES
    .union(AddWatchFlags::IN_MODIFY)
    .union(AddWatchFlags::IN_CLOSE_WRITE);
/// It takes at most this part of the user's watches. Editors need theirs.
const SHARE: usize = 4;
/// A subscriber that falls this far behind is told that events were lost.
const MAX_QUEUED: usize = 1 << 16;
/// Enough to empty the kernel's queue, but not to be kept busy for ever.
const MAX_READS: usize = 1024;
/// `nix` has no name for `IN_MASK_ADD`.
const KEEP_EARLIER_EVENTS: AddWatchFlags = AddWatchFlags::from_bits_retain(libc::IN_MASK_ADD);

pub struct Event {
    pub path: PathBuf,
    pub kind: AddWatchFlags,
}

#[derive(Default)]
pub struct Events {
    pub list: Vec<Event>,
    /// Then anything may have changed.
    pub are_some_lost: bool,
}

/// Dropping it gives up the watches that nobody else has.
pub struct Subscription {
    watcher: &'static Watcher,
    id: u64,
}

struct Watcher {
    inotify: Inotify,
    /// Wakes the thread for events that another has read.
    nudge: OwnedFd,
    max_watches: usize,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    /// Who has each watch, by which path they know its file, and which events they want.
    holders: HashMap<WatchDescriptor, Vec<(u64, PathBuf, AddWatchFlags)>>,
    subscribers: HashMap<u64, Subscriber>,
    next_id: u64,
}

struct Subscriber {
    events: Events,
    watches: HashSet<WatchDescriptor>,
    wake: Arc<dyn Fn() + Send + Sync>,
}

impl Event {
    /// Whether something has been put at its path.
    pub fn is_arrival(&self) -> bool {
        self.kind
            .intersects(AddWatchFlags::IN_CREATE | AddWatchFlags::IN_MOVED_TO)
    }
}

impl Events {
    fn is_empty(&self) -> bool {
        self.list.is_empty() && !self.are_some_lost
    }
}

impl Subscription {
    /// The watcher's thread calls `wake` whenever there are events. That must take them.
    pub fn new(wake: impl Fn() + Send + Sync + 'static) -> io::Result<Self> {
        let watcher = Watcher::get()?;
        let mut table = watcher.table.lock();
        table.next_id += 1;
        let id = table.next_id;
        let subscriber = Subscriber {
            events: Events::default(),
            watches: HashSet::new(),
            wake: Arc::new(wake),
        };
        table.subscribers.insert(id, subscriber);
        Ok(Self { watcher, id })
    }

    /// Follows the entries of `folder`, if there is such a folder and this user may list it.
    pub fn watch(&self, folder: &Path, events: AddWatchFlags) -> io::Result<()> {
        use nix::errno::Errno::{EACCES, ENAMETOOLONG, ENOENT, ENOTDIR};

        if events == ENTRIES && self.watcher.table.lock().holders.len() >= self.watcher.max_watches
        {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        match self.watch_any(folder, events | AddWatchFlags::IN_ONLYDIR) {
            Ok(_) | Err(ENOENT | ENOTDIR | EACCES | ENAMETOOLONG) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// The same for a subscriber that can do without. It leaves half of the watches to the others.
    pub fn watch_if_room(&self, folder: &Path, events: AddWatchFlags) -> io::Result<()> {
        let (own, most) = self.share();
        if own >= most || self.watcher.table.lock().holders.len() >= self.watcher.max_watches {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        self.watch(folder, events)
    }

    /// Returns the path by which it has known that file so far. Events now name it by `path`.
    pub(super) fn watch_any(
        &self,
        path: &Path,
        events: AddWatchFlags,
    ) -> nix::Result<Option<PathBuf>> {
        let mut table = self.watcher.table.lock();
        let how = AddWatchFlags::IN_DONT_FOLLOW | KEEP_EARLIER_EVENTS;
        let watch = self.watcher.inotify.add_watch(path, events | how)?;
        let own = table.subscribers.entry(self.id);
        own.and_modify(|own| _ = own.watches.insert(watch));
        let holders = table.holders.entry(watch).or_default();
        let Some((_, known, wanted)) = holders.iter_mut().find(|(id, ..)| *id == self.id) else {
            holders.push((self.id, path.to_owned(), events));
            return Ok(None);
        };
        *wanted |= events;
        Ok(Some(std::mem::replace(known, path.to_owned())))
    }

    /// How many watches it has, and how many it can have and still leave as many to others.
    pub(super) fn share(&self) -> (usize, usize) {
        let table = self.watcher.table.lock();
        let own = table.subscribers.get(&self.id);
        (
            own.map_or(0, |own| own.watches.len()),
            self.watcher.max_watches / 2,
        )
    }

    /// All that has happened up to this moment, and has not been taken.
    pub fn take(&self) -> Events {
        let mut table = self.watcher.table.lock();
        if self.watcher.read_into(&mut table) {
            let _ = rustix::io::write(&self.watcher.nudge, &1_u64.to_ne_bytes());
        }
        let own = table.subscribers.get_mut(&self.id);
        own.map(|own| std::mem::take(&mut own.events))
            .unwrap_or_default()
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut table = self.watcher.table.lock();
        for watch in table
            .subscribers
            .remove(&self.id)
            .into_iter()
            .flat_map(|it| it.watches)
        {
            let holders = table.holders.entry(watch).or_default();
            holders.retain(|(id, ..)| *id != self.id);
            if holders.is_empty() {
                table.holders.remove(&watch);
                let _ = self.watcher.inotify.rm_watch(watch);
            }
        }
    }
}

impl Watcher {
    fn get() -> io::Result<&'static Self> {
        static RUNNING: Mutex<Option<&Watcher>> = Mutex::new(None);
        let mut running = RUNNING.lock();
        if let Some(watcher) = *running {
            return Ok(watcher);
        }
        let limit = std::fs::read_to_string("/proc/sys/fs/inotify/max_user_watches")?;
        let watcher = &*Box::leak(Box::new(Self {
            inotify: Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?,
            nudge: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            max_watches: limit.trim().parse().unwrap_or(0) / SHARE,
            table: Mutex::default(),
        }));
        std::thread::Builder::new()
            .name("watcher".into())
            .spawn(|| watcher.run())?;
        Ok(running.insert(watcher))
    }

    fn run(&self) {
        loop {
            let _ = readable([Some(self.inotify.as_fd()), Some(self.nudge.as_fd())], None);
            let _ = rustix::io::read(&self.nudge, &mut [0; 8]);
            let mut table = self.table.lock();
            self.read_into(&mut table);
            let waiting = table
                .subscribers
                .values()
                .filter(|it| !it.events.is_empty());
            let to_wake: Vec<_> = waiting.map(|it| Arc::clone(&it.wake)).collect();
            drop(table);
            to_wake.iter().for_each(|wake| wake());
        }
    }

    /// Hands each pending event to those who want it. Returns whether there were any.
    fn read_into(
        &self,
        Table {
            holders,
            subscribers,
            ..
        }: &mut Table,
    ) -> bool {
        let batches = std::iter::from_fn(|| self.inotify.read_events().ok());
        let mut has_read = false;
        for event in batches.take(MAX_READS).flatten() {
            has_read = true;
            if event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW) {
                subscribers
                    .values_mut()
                    .for_each(|it| it.events.are_some_lost = true);
            }
            for (id, path, wanted) in holders.get(&event.wd).into_iter().flatten() {
                let Some(Subscriber {
                    events, watches, ..
                }) = subscribers.get_mut(id)
                else {
                    continue;
                };
                if event.mask.contains(AddWatchFlags::IN_IGNORED) {
                    watches.remove(&event.wd);
                } else if events.list.len() == MAX_QUEUED {
                    events.are_some_lost = true;
                } else if event.mask.intersects(*wanted) {
                    events.list.push(Event {
                        path: event
                            .name
                            .as_ref()
                            .map_or_else(|| path.clone(), |name| path.join(name)),
                        kind: event.mask,
                    });
                }
            }
            // Its file has gone.
            if event.mask.contains(AddWatchFlags::IN_IGNORED) {
                holders.remove(&event.wd);
            }
        }
        has_read
    }
}
