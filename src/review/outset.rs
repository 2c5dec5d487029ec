//! What was known of the workspace when a run began, which tells afterwards whether the host has changed a path.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsStr;
use std::fs::Metadata;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use rustix::fs::{Dir, FileType};
use serde::{Deserialize, Serialize};

use super::Name;
use super::tree::{Tree, is_git};

/// Keeps the start of a run from growing with the workspace.
const MOST_ENTRIES: usize = 1000;

/// Seconds and nanoseconds since 1970.
type Moment = (i64, i64);

#[derive(Clone, Serialize, Deserialize)]
pub struct Outset {
    began: Moment,
    inode: u64,
    /// The entries of the topmost folders, with their inodes. Without them, any change in a folder would put
    /// all its new files in doubt.
    folders: BTreeMap<Name, BTreeMap<Name, u64>>,
}

impl Outset {
    pub fn note(workspace: &Path) -> io::Result<Self> {
        let (host, began) = (Tree::open(workspace)?, next_tick()?);
        let (mut folders, mut pending, mut room) = (BTreeMap::new(), VecDeque::from([PathBuf::new()]), MOST_ENTRIES);
        while let Some(folder) = pending.pop_front().filter(|_| room > 0) {
            let Ok(entries) = host
                .folder(&folder)
                .and_then(|Tree(it)| Ok(Dir::new(it)?.take(room).collect::<Result<Vec<_>, _>>()?))
            else {
                continue;
            };
            room -= entries.len();
            let mut inodes = BTreeMap::new();
            for entry in entries.iter().filter(|entry| !matches!(entry.file_name().to_bytes(), b"." | b"..")) {
                let name = Path::new(OsStr::from_bytes(entry.file_name().to_bytes()));
                pending.extend((entry.file_type() == FileType::Directory && !is_git(name)).then(|| folder.join(name)));
                inodes.insert(Name(name.to_owned()), entry.ino());
            }
            // Only a whole list shows that a name was absent.
            folders.extend((room > 0).then_some((Name(folder), inodes)));
        }
        Ok(Self { began, inode: host.0.metadata()?.ino(), folders })
    }

    pub fn is_same_workspace(&self, host: &Tree) -> io::Result<bool> {
        Ok(host.0.metadata()?.ino() == self.inode)
    }

    /// Whether the host may have had something else at `path` than it has now.
    pub fn may_have_changed(&self, host: &Tree, path: &Path) -> io::Result<bool> {
        let mut below: Option<(&Path, Option<Metadata>)> = None;
        for place in path.ancestors() {
            let found = host.metadata(place)?;
            if found.as_ref().is_some_and(|found| self.is_newer(found)) {
                let listed = |inner: &Path| Some(self.folders.get(place)?.get(Path::new(inner.file_name()?)).copied());
                let is_suspect = match &below {
                    None => true,
                    Some((inner, None)) => listed(inner) != Some(None),
                    // A folder that is moved into place keeps the old times within. Its own changes, and its parent's.
                    Some((inner, Some(folder))) => self.is_newer(folder) && listed(inner) != Some(Some(folder.ino())),
                };
                if is_suspect {
                    return Ok(true);
                }
            }
            below = Some((place, found));
        }
        Ok(false)
    }

    fn is_newer(&self, found: &Metadata) -> bool {
        match (found.ctime(), found.ctime_nsec()) {
            // Some file systems keep only whole seconds, or even ones.
            (seconds, 0) => (seconds + 2, 0) >= self.began,
            moment => moment >= self.began,
        }
    }
}

/// A moment that is after every change so far, and not after any to come. Files are stamped by a clock
/// that moves in steps of some milliseconds, so this waits for its next step.
fn next_tick() -> nix::Result<Moment> {
    let now = clock_gettime(ClockId::CLOCK_REALTIME)?;
    let mut coarse = clock_gettime(ClockId::CLOCK_REALTIME_COARSE)?;
    // Bounded, in case the clock is set back meanwhile.
    for _ in 0..100 {
        if coarse > now {
            break;
        }
        std::thread::sleep(Duration::from_micros(500));
        coarse = clock_gettime(ClockId::CLOCK_REALTIME_COARSE)?;
    }
    Ok((coarse.tv_sec(), coarse.tv_nsec()))
}
