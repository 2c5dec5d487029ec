//! What was known of the workspace when a run began, which tells afterwards whether the host has
//! changed a path.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsStr;
use std::fs::Metadata;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use rustix::fs::{Dir, FileType, MemfdFlags};
use serde::{Deserialize, Serialize};

use super::tree::{Tree, is_git};
use crate::wire::Name;

/// Keeps the start of a run from growing with the workspace.
const MOST_ENTRIES: usize = 1000;

/// Two clocks that are read one after the other, one of them in steps, agree to within this.
const CLOCK_SLACK: Duration = Duration::from_millis(50);
const SECOND: i128 = 1_000_000_000;

/// Seconds and nanoseconds since 1970.
type Moment = (i64, i64);

#[derive(Clone, Serialize, Deserialize)]
pub struct Baseline {
    began: Moment,
    inode: u64,
    /// The entries of the topmost folders, with their inodes. Without them, any change in a folder
    /// would put all its new files in doubt.
    folders: BTreeMap<Name, BTreeMap<Name, u64>>,
    /// When each of those entries had last been changed. Comparing these needs no trust in the
    /// clock.
    #[serde(default)]
    changed: BTreeMap<Name, Moment>,
    /// `began` by a clock that nobody can set.
    #[serde(default)]
    uptime: Option<Uptime>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Uptime {
    boot_id: String,
    elapsed: Duration,
}

impl Baseline {
    pub fn note(workspace: &Path) -> io::Result<Self> {
        let host = Tree::open(workspace)?;
        let began = next_tick()?;
        let uptime = Some(Uptime::now()?);
        let mut changed = BTreeMap::new();
        let mut note_time = |path: PathBuf| {
            let moment = host
                .metadata(&path)
                .ok()
                .flatten()
                .map(|found| (found.ctime(), found.ctime_nsec()));
            // A file that was changed just now could be changed again without a new time.
            if let Some(moment) = moment.filter(|moment| is_settled(*moment, began)) {
                changed.insert(Name(path), moment);
            }
        };
        note_time(PathBuf::new());
        let mut folders = BTreeMap::new();
        let mut pending = VecDeque::from([PathBuf::new()]);
        let mut room = MOST_ENTRIES;
        while let Some(folder) = pending.pop_front().filter(|_| room > 0) {
            let Ok(entries) = host.folder(&folder).and_then(|Tree(it)| {
                Ok(Dir::new(it)?.take(room).collect::<Result<Vec<_>, _>>()?)
            }) else {
                continue;
            };
            room -= entries.len();
            let mut inodes = BTreeMap::new();
            for entry in entries
                .iter()
                .filter(|entry| !matches!(entry.file_name().to_bytes(), b"." | b".."))
            {
                let name = Path::new(OsStr::from_bytes(entry.file_name().to_bytes()));
                pending.extend(
                    (entry.file_type() == FileType::Directory && !is_git(name))
                        .then(|| folder.join(name)),
                );
                inodes.insert(Name(name.to_owned()), entry.ino());
                note_time(folder.join(name));
            }
            // Only a whole list shows that a name was absent.
            folders.extend((room > 0).then_some((Name(folder), inodes)));
        }
        Ok(Self {
            began,
            inode: host.0.metadata()?.ino(),
            folders,
            changed,
            uptime,
        })
    }

    /// If the clock has been set back since, a later change can have an earlier time. So `began`
    /// goes back as far.
    pub fn allowing_for_clock(mut self) -> io::Result<Self> {
        let now = file_clock()?;
        let uptime = Uptime::now()?;
        let elapsed = match &self.uptime {
            Some(then) if then.boot_id == uptime.boot_id => {
                uptime.elapsed.saturating_sub(then.elapsed)
            }
            _ => Duration::ZERO,
        };
        let by_uptime = nanoseconds(now) - elapsed.as_nanos() as i128;
        if by_uptime < nanoseconds(self.began) - CLOCK_SLACK.as_nanos() as i128 {
            let earlier = by_uptime - CLOCK_SLACK.as_nanos() as i128;
            self.began = (
                earlier.div_euclid(SECOND) as i64,
                earlier.rem_euclid(SECOND) as i64,
            );
        }
        Ok(self)
    }

    pub fn is_same_workspace(&self, host: &Tree) -> io::Result<bool> {
        Ok(host.0.metadata()?.ino() == self.inode)
    }

    /// Whether the host may have had something else at `path` than it has now.
    pub fn may_have_changed(&self, host: &Tree, path: &Path) -> io::Result<bool> {
        let mut below: Option<(&Path, Option<Metadata>)> = None;
        for place in path.ancestors() {
            let found = host.metadata(place)?;
            if found
                .as_ref()
                .is_some_and(|found| self.is_newer(place, found))
            {
                let listed = |inner: &Path| {
                    Some(
                        self.folders
                            .get(place)?
                            .get(Path::new(inner.file_name()?))
                            .copied(),
                    )
                };
                let is_suspect = match &below {
                    None => true,
                    Some((inner, None)) => listed(inner) != Some(None),
                    // A folder that is moved into place keeps the old times within. Its own
                    // changes, and its parent's.
                    Some((inner, Some(folder))) => {
                        self.is_newer(inner, folder) && listed(inner) != Some(Some(folder.ino()))
                    }
                };
                if is_suspect {
                    return Ok(true);
                }
            }
            below = Some((place, found));
        }
        Ok(false)
    }

    fn is_newer(&self, path: &Path, found: &Metadata) -> bool {
        let moment = (found.ctime(), found.ctime_nsec());
        match self.changed.get(path) {
            Some(before) => moment != *before,
            None => latest(moment) >= self.began,
        }
    }
}

impl Uptime {
    fn now() -> io::Result<Self> {
        let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        Ok(Self {
            boot_id,
            elapsed: clock_gettime(ClockId::CLOCK_BOOTTIME)?.into(),
        })
    }
}

/// The latest time that a file with this stamp can have been changed at.
fn latest(moment: Moment) -> Moment {
    match moment {
        // Some file systems keep only whole seconds, or even ones.
        (seconds, 0) => (seconds + 2, 0),
        exact => exact,
    }
}

/// Whether it is well before `began`, or from a time when the clock was ahead.
fn is_settled(moment: Moment, began: Moment) -> bool {
    latest(moment) < began || moment.0 > began.0 + 2
}

fn nanoseconds((seconds, nanoseconds): Moment) -> i128 {
    i128::from(seconds) * SECOND + i128::from(nanoseconds)
}

/// The time that the kernel would give a file now.
fn file_clock() -> io::Result<Moment> {
    let file =
        std::fs::File::from(rustix::fs::memfd_create("clock", MemfdFlags::CLOEXEC)?).metadata()?;
    Ok((file.ctime(), file.ctime_nsec()))
}

/// A moment that is after every change so far, and not after any to come. Files are stamped by a
/// clock that moves in steps of some milliseconds, so this waits for its next step.
fn next_tick() -> io::Result<Moment> {
    let now = file_clock()?;
    let mut later = now;
    // Bounded, in case the clock is set back meanwhile.
    for _ in 0..100 {
        if later > now {
            break;
        }
        std::thread::sleep(Duration::from_micros(500));
        later = file_clock()?;
    }
    Ok(later)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Moving `began` forwards is what a clock that is set back looks like afterwards.
    fn is_seen(listed: bool, step_back: i64, edit: bool) -> bool {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path().canonicalize().unwrap();
        std::fs::write(top.join("file"), "before").unwrap();
        let mut baseline = Baseline::note(&top).unwrap();
        baseline.began.0 += step_back;
        if !listed {
            baseline.changed.clear();
        }
        if edit {
            std::fs::write(top.join("file"), "edited").unwrap();
        }
        let baseline = baseline.allowing_for_clock().unwrap();
        baseline
            .may_have_changed(&Tree::open(&top).unwrap(), Path::new("file"))
            .unwrap()
    }

    #[test]
    fn an_edit_is_seen_after_the_clock_has_been_set_back() {
        for listed in [true, false] {
            assert!(!is_seen(listed, 0, false));
            assert!(
                [0, 1, 3600]
                    .into_iter()
                    .all(|step| is_seen(listed, step, true))
            );
        }
        assert!(!is_seen(true, 3600, false));
    }
}
