//! One run's use of the caches.

use std::collections::BTreeSet;
use std::fs::{File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use cordon_sandbox::plan::{Cache, CacheLayers, Inode, Overlay, Source};
use parking_lot::Mutex;

use super::{Caches, layers, make_folder};
use crate::api::Timestamp;
use crate::store::{Claim, remove_tree};

/// The numbers of the places that this process holds, which saves trying their locks.
static HELD: Mutex<BTreeSet<u32>> = Mutex::new(BTreeSet::new());

pub struct CacheLease {
    caches: Caches,
    workspace: PathBuf,
    /// The newest first, each with the lock that pins it.
    layers: Vec<(PathBuf, File)>,
    /// Holds the run's `upper` and `work` folders.
    folder: PathBuf,
    /// A review run needs none: it writes in its view.
    place: Option<Place>,
    /// Each upper folder. One that is no part of an overlay comes with the time of its last change.
    uppers: Vec<(PathBuf, Option<(i64, i64)>)>,
    /// In seconds since 1970.
    began: i64,
}

/// One of `runs/N`. Most runs write no cache, so the empty folders in it are left for the next.
struct Place {
    number: u32,
    /// Not empty unless the last run is known to have left no trace.
    lock: File,
}

impl Caches {
    pub fn lease(&self, workspace: &Path, view: Option<&Path>) -> io::Result<CacheLease> {
        let kept = self.kept(workspace);
        let mut pinned = Vec::new();
        if kept.exists() {
            let _turn = self.take_turn()?;
            for layer in layers::live(&kept).unwrap_or_default() {
                let pin = File::open(&layer)?;
                pin.lock_shared()?;
                pinned.push((layer, pin));
            }
            // The time of its last use.
            let _ = File::open(&kept).and_then(|folder| folder.set_modified(SystemTime::now()));
        }
        let (folder, place) = match view {
            Some(view) => {
                remove_tree(&view.join("caches/work")).map(|()| (view.join("caches"), None))?
            }
            None => self
                .take_place()
                .map(|(folder, place)| (folder, Some(place)))?,
        };
        Ok(CacheLease {
            caches: self.clone(),
            workspace: workspace.to_owned(),
            layers: pinned,
            folder,
            place,
            uppers: Vec::new(),
            began: Timestamp::now().0 / 1000,
        })
    }

    fn take_place(&self) -> io::Result<(PathBuf, Place)> {
        let mut held = HELD.lock();
        for number in (0..=u32::MAX).filter(|number| !held.contains(number)) {
            let folder = self.0.join(format!("runs/{number}"));
            let open = || {
                File::options()
                    .write(true)
                    .create(true)
                    .truncate(false)
                    .open(folder.join("lock"))
            };
            let lock = open().or_else(|_| make_folder(&folder).and_then(|()| open()))?;
            match lock.try_lock() {
                Err(TryLockError::WouldBlock) => continue,
                other => other?,
            }
            held.insert(number);
            drop(held);
            let place = Place { number, lock };
            if place.lock.metadata()?.len() > 0 {
                clear(&folder)?;
            }
            // An overlay leaves traces in its folders even if the run writes nothing, and may still
            // be in the course of going away. So it never gets the same folders twice.
            for used in fs::read_dir(folder.join("work"))
                .into_iter()
                .flatten()
                .flatten()
            {
                remove_tree(&folder.join("upper").join(used.file_name()))?;
                remove_tree(&used.path())?;
            }
            return place.lock.set_len(1).map(|()| (folder, place));
        }
        Err(io::ErrorKind::QuotaExceeded.into())
    }
}

impl CacheLease {
    /// The folders for each of `caches`. What is missing is made.
    pub fn layers<'a>(
        &mut self,
        caches: impl Iterator<Item = &'a Cache>,
    ) -> io::Result<CacheLayers> {
        caches
            .map(|cache| Ok((cache.name.clone(), self.overlay(cache)?)))
            .collect()
    }

    fn overlay(&mut self, cache: &Cache) -> io::Result<Overlay> {
        let name = cache.name.replace('%', "%25").replace('/', "%2F");
        let source = |path: PathBuf| {
            let found = path.symlink_metadata()?;
            io::Result::Ok((
                Source {
                    path,
                    inode: Inode::from(&found),
                },
                (found.ctime(), found.ctime_nsec()),
            ))
        };
        let own = |part| {
            let path = self.folder.join(part).join(&name);
            source(path.clone()).or_else(|_| make_folder(&path).and_then(|()| source(path)))
        };
        let earlier = self
            .layers
            .iter()
            .flat_map(|(layer, _)| source(layer.join(&name)))
            .map(|(layer, _)| layer);
        let lower: Vec<_> = earlier.chain(cache.host_copy.clone()).collect();
        let (upper, changed) = own("upper")?;
        // Without a lower layer there is no overlay, and so no need for a work folder.
        let work = if lower.is_empty() {
            upper.clone()
        } else {
            own("work")?.0
        };
        self.uppers
            .push((upper.path.clone(), lower.is_empty().then_some(changed)));
        Ok(Overlay {
            lower,
            upper: Some((upper, work)),
        })
    }

    /// Whether its folders are still there, and no run has added a layer since.
    pub fn is_current(&self) -> bool {
        let layers = layers::live(&self.caches.kept(&self.workspace)).unwrap_or_default();
        layers.iter().eq(self.layers.iter().map(|(layer, _)| layer))
            && self
                .place
                .iter()
                .all(|place| place.lock.metadata().is_ok_and(|lock| lock.nlink() > 0))
    }

    /// Call it when no process of the run is left. Returns the lease if the run has written
    /// something.
    pub fn end(self) -> Option<Self> {
        let place = self.place.as_ref()?;
        let mut is_untouched = true;
        for (upper, before) in &self.uppers {
            let is_same = |before| {
                upper
                    .metadata()
                    .is_ok_and(|now| (now.ctime(), now.ctime_nsec()) == before)
            };
            is_untouched &= before.is_none_or(is_same);
            // A folder that was made just now can be changed within the same tick of the clock.
            let is_old = before.is_some_and(|(seconds, _)| seconds < self.began - 1);
            let may_have_files = !is_untouched || !is_old;
            if may_have_files && !is_empty(upper) {
                return Some(self);
            }
        }
        if is_untouched {
            let _ = place.lock.set_len(0);
        }
        None
    }

    /// Keeps what the run has written, within `limit` for all workspaces. With `None`, drops it.
    pub fn settle(mut self, limit: Option<&Claim>) -> io::Result<()> {
        self.layers.clear();
        let upper = self.folder.join("upper");
        for entry in fs::read_dir(&upper)? {
            let _ = fs::remove_dir(entry?.path());
        }
        let kept = limit.map_or(Ok(()), |limit| {
            self.caches.add(&self.workspace, &upper, limit)
        });
        clear(&self.folder).and(kept)
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        HELD.lock().remove(&self.number);
    }
}

fn clear(place: &Path) -> io::Result<()> {
    remove_tree(&place.join("upper")).and_then(|()| remove_tree(&place.join("work")))
}

fn is_empty(folder: &Path) -> bool {
    fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_none())
}
