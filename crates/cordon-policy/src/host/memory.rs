//! The paths that have been read, each until an event names it or a folder above it.
//!
//! A stale answer would be a hole in a guard. So a path is watched before it is read, and wherever
//! inotify could miss a change, a function here returns `None`.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::fs::{self, FileType};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use cordon_sandbox::plan::{Inode, MAX_LINKS};
use globset::{Glob, GlobSet};
use nix::sys::inotify::AddWatchFlags as Kind;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::mounts::MountTable;
use super::watcher::{self, Event, Subscription};

/// An entry comes, goes or changes its permissions.
const ENTRIES: Kind = watcher::ENTRIES.union(Kind::IN_ATTRIB);
/// A write through a mapping shows only when the file is closed.
const CONTENT: Kind = Kind::IN_MODIFY
    .union(Kind::IN_CLOSE_WRITE)
    .union(Kind::IN_ATTRIB);
/// Most paths need no watch of their own.
const PATHS_A_WATCH: usize = 8;
/// Each costs every call a few look-ups.
const MAX_POLLED: usize = 16;
/// A run can nest folders so deeply that keeping track of them would take minutes.
const MAX_PATH_BYTES: usize = 1024;
/// How long a full memory keeps what it has, before it makes room for what is read by then.
const FULL_TIME: Duration = Duration::from_secs(300);

static MEMORY: Mutex<Option<Memory>> = Mutex::new(None);

/// Stands for one thing that was read. It dangles once that may have changed.
pub type Mark = Weak<()>;
pub type Entries = Arc<[(OsString, FileType)]>;

/// Which entries a listing has, besides the folders.
#[derive(Clone)]
pub enum Names {
    None,
    Matching(Arc<(Vec<Glob>, GlobSet)>),
    All,
}

/// What is meant by a path that ends in a link.
#[derive(Clone, Copy, PartialEq)]
pub enum End {
    Entry,
    Target,
}

pub struct Memory {
    /// It grows whenever a mark comes to dangle.
    pub generation: u64,
    events: Subscription,
    mounts: MountTable,
    unwatchable: HashMap<PathBuf, String>,
    /// What has been found in sysfs. That has no events, but a look there never blocks.
    polled: Vec<(PathBuf, Option<Inode>)>,
    /// By paths that hold no links. The folder above each has a place too, and is watched.
    places: BTreeMap<OsString, Place>,
    full_since: Option<Instant>,
}

/// What has been read at one path, where there may be nothing.
#[derive(Default)]
struct Place {
    mark: Arc<()>,
    link: Option<PathBuf>,
    has_folder_watch: bool,
    has_content_watch: bool,
    listings: Vec<Listing>,
}

struct Listing {
    mark: Arc<()>,
    names: Names,
    entries: Arc<OnceLock<Entries>>,
}

/// Until this is called, nothing is recorded: a process that plans once would gain nothing.
pub fn start_remembering() {
    let mut memory = MEMORY.lock();
    if memory.is_none() {
        let failed = |error: &io::Error| tracing::warn!("every call is planned afresh: {error}");
        *memory = Memory::new(1).inspect_err(failed).ok();
    }
}

impl Names {
    pub fn matching(globs: Vec<Glob>) -> Self {
        GlobSet::new(&globs).map_or(Self::All, |set| Self::Matching(Arc::new((globs, set))))
    }

    pub fn has(&self, name: &OsStr) -> bool {
        match self {
            Self::None => false,
            Self::Matching(globs) => globs.1.is_match(name),
            Self::All => true,
        }
    }
}

impl PartialEq for Names {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Matching(one), Self::Matching(other)) => one.0 == other.0,
            _ => std::mem::discriminant(self) == std::mem::discriminant(other),
        }
    }
}

impl Memory {
    fn new(generation: u64) -> io::Result<Self> {
        let mounts = MountTable::now()?;
        // The watcher's thread has guards to put back, and must not wait. The events stay queued.
        let wake = || {
            MEMORY
                .try_lock()
                .into_iter()
                .for_each(|mut memory| Self::catch_up(&mut memory))
        };
        Ok(Self {
            generation,
            events: Subscription::new(wake)?,
            unwatchable: mounts.unwatchable()?,
            mounts,
            polled: Vec::new(),
            places: BTreeMap::new(),
            full_since: None,
        })
    }

    pub fn lock() -> Option<MappedMutexGuard<'static, Self>> {
        MutexGuard::try_map(MEMORY.lock(), Option::as_mut).ok()
    }

    /// Without all that has changed up to this moment.
    pub fn caught_up() -> Option<MappedMutexGuard<'static, Self>> {
        let mut memory = MEMORY.lock();
        Self::catch_up(&mut memory);
        MutexGuard::try_map(memory, Option::as_mut).ok()
    }

    fn catch_up(slot: &mut Option<Self>) {
        let Some(this) = slot else { return };
        let events = this.events.take();
        events.list.iter().for_each(|event| this.take_in(event));
        if events.are_some_lost
            || !this.mounts.is_current()
            || this.polled.iter().any(|(path, then)| inode(path) != *then)
            || this
                .full_since
                .is_some_and(|time| time.elapsed() > FULL_TIME)
        {
            *slot = Self::new(this.generation + 1).ok();
        }
    }

    fn take_in(&mut self, Event { path, kind }: &Event) {
        self.forget(path);
        let Some((folder, name)) = path.parent().zip(path.file_name()) else {
            return;
        };
        // A listing has only names and types.
        if kind.intersects(watcher::ENTRIES)
            && let Some(folder) = self.places.get_mut(folder.as_os_str())
        {
            let has_it =
                |listing: &mut Listing| kind.contains(Kind::IN_ISDIR) || listing.names.has(name);
            self.generation += folder.listings.extract_if(.., has_it).count() as u64;
        }
    }

    /// `path`, and all that is beneath it.
    fn forget(&mut self, path: &Path) {
        if self.places.remove(path.as_os_str()).is_some() {
            self.generation += 1;
            let start = path.join("").into_os_string();
            let later = self.places.range(start.clone()..).map(|(key, _)| key);
            let beneath = later.take_while(|key| Path::new(key).starts_with(path));
            for key in Vec::from_iter(beneath.cloned()) {
                self.places.remove(&key);
            }
        }
    }

    /// Marks the way to `path`. Returns where that ends.
    pub fn find(&mut self, path: &Path, end: End, marks: &mut Vec<Mark>) -> Option<PathBuf> {
        let is_end = |place: &&Place| end == End::Entry || place.link.is_none();
        if let Some(place) = self.places.get(path.as_os_str()).filter(is_end) {
            marks.push(Arc::downgrade(&place.mark));
            return Some(path.to_owned());
        }
        (path.is_absolute() && path.as_os_str().len() <= MAX_PATH_BYTES).then_some(())?;
        // A walk has just been in the folder above.
        let is_known = |folder: &&Path| {
            self.places
                .get(folder.as_os_str())
                .is_some_and(|it| it.link.is_none())
        };
        let (mut real, rest) = match path.parent().filter(is_known).zip(path.file_name()) {
            Some((folder, name)) => (folder.to_owned(), Path::new(name)),
            None => (PathBuf::new(), path),
        };
        let mut pending: Vec<_> = rest.iter().rev().map(OsString::from).collect();
        let mut links = 0;
        while let Some(name) = pending.pop() {
            match name.as_encoded_bytes() {
                b"." => {}
                // For the kernel, the way ends at a folder that is absent or closed.
                b".." => _ = real.join(".").exists().then(|| real.pop())?,
                _ => real.push(name),
            }
            let place = self.place(&real)?;
            let link = place
                .link
                .as_ref()
                .filter(|_| end == End::Target || !pending.is_empty());
            // The mark of a place also stands for the folders above it.
            if link.is_some() || pending.last().is_none_or(|next| next == "..") {
                marks.push(Arc::downgrade(&place.mark));
            }
            if let Some(target) = link {
                links += 1;
                (links <= MAX_LINKS).then_some(())?;
                pending.extend(target.iter().rev().map(OsString::from));
                real.pop();
            }
        }
        Some(real)
    }

    pub fn content(&mut self, path: &Path, marks: &mut Vec<Mark>) -> Option<()> {
        let file = self.find(path, End::Target, marks)?;
        // It has a watch of its own, since it can be written through another hard link.
        let has_watch = self.place(&file)?.has_content_watch;
        if !has_watch && file.is_file() {
            self.watch(&file, CONTENT)?;
        }
        self.place(&file)?.has_content_watch = true;
        Some(())
    }

    /// Returns where its entries are kept, once they are read.
    pub fn listing(
        &mut self,
        path: &Path,
        names: &Names,
        marks: &mut Vec<Mark>,
    ) -> Option<Arc<OnceLock<Entries>>> {
        let folder = self.find(path, End::Target, marks)?;
        let listings = &mut self.watched_folder(&folder)?.listings;
        let listing = match listings.iter().position(|it| it.names == *names) {
            Some(position) => &listings[position],
            None => listings.push_mut(Listing {
                mark: Arc::default(),
                names: names.clone(),
                entries: Arc::default(),
            }),
        };
        marks.push(Arc::downgrade(&listing.mark));
        Some(Arc::clone(&listing.entries))
    }

    /// `path` holds no links, but may be one.
    fn place(&mut self, path: &Path) -> Option<&mut Place> {
        if !self.places.contains_key(path.as_os_str()) {
            self.has_room()?;
            match (self.unwatchable_at(path), path.parent()) {
                (None, Some(folder)) => _ = self.watched_folder(folder)?,
                (None, None) => {}
                (Some("sysfs"), _) if self.polled.len() < MAX_POLLED => {
                    let found = inode(path);
                    // A look at it is one at the folders above it too.
                    self.polled
                        .retain(|(above, _)| found.is_none() || !path.starts_with(above));
                    self.polled.push((path.to_owned(), found));
                }
                (Some(_), _) => return None,
            }
            let link = fs::read_link(path).ok();
            self.places.insert(
                path.into(),
                Place {
                    link,
                    ..Place::default()
                },
            );
        }
        self.places.get_mut(path.as_os_str())
    }

    fn watched_folder(&mut self, folder: &Path) -> Option<&mut Place> {
        if !self.place(folder)?.has_folder_watch {
            self.watch(folder, ENTRIES | Kind::IN_ONLYDIR)?;
        }
        let place = self.place(folder)?;
        place.has_folder_watch = true;
        Some(place)
    }

    fn watch(&mut self, path: &Path, events: Kind) -> Option<()> {
        self.has_room()
            .filter(|()| self.unwatchable_at(path).is_none())?;
        match self.events.watch_any(path, events) {
            // One inode has one watch. It has been renamed, or has several names.
            Ok(Some(former)) if former != path && self.places.contains_key(former.as_os_str()) => {
                self.forget(&former);
                None
            }
            Ok(_) => Some(()),
            // The folder above tells when something is there.
            Err(nix::Error::ENOENT | nix::Error::ENOTDIR | nix::Error::ENAMETOOLONG) => Some(()),
            // It also tells when a closed folder is opened. One that can be entered is not closed.
            Err(nix::Error::EACCES) => (!path.join(".").exists()).then_some(()),
            Err(_) => None,
        }
    }

    fn unwatchable_at(&self, path: &Path) -> Option<&str> {
        let kind = path
            .ancestors()
            .find_map(|above| self.unwatchable.get(above));
        kind.map(String::as_str)
    }

    fn has_room(&mut self) -> Option<()> {
        let (watches, most) = self.events.share();
        if watches < most && self.places.len() < most * PATHS_A_WATCH {
            return Some(());
        }
        self.full_since.get_or_insert_with(Instant::now);
        None
    }
}

fn inode(path: &Path) -> Option<Inode> {
    fs::symlink_metadata(path).ok().as_ref().map(Inode::from)
}
