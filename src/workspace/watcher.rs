//! The one inotify instance that all of a process's runs share, and the thread that reads it.
//!
//! A user gets only 128 instances by default. And a thread of its own answers within a fraction of
//! a millisecond, however busy the event loop is.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};
use parking_lot::Mutex;

use crate::watch::share_of_watches;

/// An entry comes or goes.
pub const ENTRIES: AddWatchFlags = AddWatchFlags::IN_CREATE
    .union(AddWatchFlags::IN_DELETE)
    .union(AddWatchFlags::IN_MOVE);
/// Those, and writes to the files in the folder.
pub const WRITES: AddWatchFlags = ENTRIES
    .union(AddWatchFlags::IN_MODIFY)
    .union(AddWatchFlags::IN_CLOSE_WRITE);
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
    nudge: EventFd,
    max_watches: usize,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    /// Who has each watch, and by which path they know its folder.
    folders: HashMap<WatchDescriptor, HashMap<u64, PathBuf>>,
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
        let mut table = self.watcher.table.lock();
        if table.folders.len() >= self.watcher.max_watches && events == ENTRIES {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        let how = AddWatchFlags::IN_ONLYDIR | AddWatchFlags::IN_DONT_FOLLOW | KEEP_EARLIER_EVENTS;
        let watch = match self.watcher.inotify.add_watch(folder, events | how) {
            Err(
                nix::Error::ENOENT
                | nix::Error::ENOTDIR
                | nix::Error::EACCES
                | nix::Error::ENAMETOOLONG,
            ) => return Ok(()),
            watch => watch?,
        };
        table
            .folders
            .entry(watch)
            .or_default()
            .insert(self.id, folder.to_owned());
        table
            .subscribers
            .entry(self.id)
            .and_modify(|it| _ = it.watches.insert(watch));
        Ok(())
    }

    /// All that has happened up to this moment, and has not been taken.
    pub fn take(&self) -> Events {
        let mut table = self.watcher.table.lock();
        if self.watcher.read_into(&mut table) {
            let _ = self.watcher.nudge.write(1);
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
            let holders = table.folders.entry(watch).or_default();
            holders.remove(&self.id);
            if holders.is_empty() {
                table.folders.remove(&watch);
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
        let watcher = &*Box::leak(Box::new(Self {
            inotify: Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?,
            nudge: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
            max_watches: share_of_watches()?,
            table: Mutex::default(),
        }));
        std::thread::Builder::new()
            .name("watcher".into())
            .spawn(|| watcher.run())?;
        Ok(running.insert(watcher))
    }

    fn run(&self) {
        loop {
            let mut sources = [self.inotify.as_fd(), self.nudge.as_fd()]
                .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            let _ = poll(&mut sources, PollTimeout::NONE);
            let _ = self.nudge.read();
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

    /// Hands each pending event to those who watch its folder. Returns whether there were any.
    fn read_into(
        &self,
        Table {
            folders,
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
            for (id, folder) in folders.get(&event.wd).into_iter().flatten() {
                let Some(Subscriber {
                    events, watches, ..
                }) = subscribers.get_mut(id)
                else {
                    continue;
                };
                match &event.name {
                    Some(_) if events.list.len() == MAX_QUEUED => events.are_some_lost = true,
                    Some(name) => events.list.push(Event {
                        path: folder.join(name),
                        kind: event.mask,
                    }),
                    None if event.mask.contains(AddWatchFlags::IN_IGNORED) => {
                        _ = watches.remove(&event.wd)
                    }
                    None => {}
                }
            }
            // Its folder has gone.
            if event.mask.contains(AddWatchFlags::IN_IGNORED) {
                folders.remove(&event.wd);
            }
        }
        has_read
    }
}
