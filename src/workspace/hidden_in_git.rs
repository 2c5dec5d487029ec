//! Keeps git working in a repository of which the profile hides files, without a mark in the index.
//!
//! Git must pass over a file that it can't read. An untracked one gets a line in the run's
//! `info/exclude`. A tracked one gets a [`StandIn`], which git takes for the file, unchanged.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use cordon_policy::git::{Ignores, Index, MAX_TEXT_BYTES, Repository};
use cordon_policy::host::Memo;
use cordon_policy::paths::{open_parent, open_plain_file, read_plain_file};
use cordon_sandbox::Interior;
use cordon_sandbox::plan::{Cover, StandIn};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT};

/// The kernel stamps files by a clock that can lag by this much.
pub const CLOCK_TICK: Duration = Duration::from_millis(12);

/// What the hidden files of one repository need.
#[derive(Default)]
pub struct Needs {
    pub covers: Vec<(PathBuf, Cover)>,
    /// Git does not trust its record of one of them before then.
    pub settles_at: Option<SystemTime>,
    pub trouble: Option<String>,
}

/// What an index says of some hidden paths.
struct Records {
    /// For each path.
    stand_ins: Vec<Vec<StandIn>>,
    must_be_read: bool,
}

/// Each repository that holds some of `hidden`, with those.
pub fn by_repository<'a>(
    hidden: impl Iterator<Item = &'a PathBuf>,
) -> Vec<(Repository, Vec<PathBuf>)> {
    let mut by_top = BTreeMap::<_, Vec<_>>::new();
    for path in hidden {
        if let Some(top) = path
            .ancestors()
            .skip(1)
            .find(|folder| folder.join(".git").exists())
        {
            by_top.entry(top).or_default().push(path.clone());
        }
    }
    let found = by_top.into_iter();
    found
        .filter_map(|(top, paths)| Some((Repository::of_work_tree(top)?, paths)))
        .collect()
}

impl Needs {
    /// In a view, the run's index is not the host's.
    pub fn of(
        repository: &Repository,
        hidden: &[PathBuf],
        interior: &Interior,
        is_view: bool,
    ) -> Self {
        let mut needs = Self::default();
        // A `.git` file can name any folder, but nothing is read for a run that it could not reach.
        if interior.find(&repository.own.join("HEAD")).is_ok()
            && let Err(error) = needs.add(repository, hidden, interior, is_view)
        {
            needs.trouble = Some(format!(
                "git may fail on the hidden files of {}: {error}",
                repository.top.display()
            ));
        }
        needs
    }

    fn add(
        &mut self,
        repository: &Repository,
        hidden: &[PathBuf],
        interior: &Interior,
        is_view: bool,
    ) -> io::Result<()> {
        let index = repository.own.join("index");
        let inner: Vec<_> = hidden
            .iter()
            .flat_map(|path| path.strip_prefix(&repository.top))
            .map(Path::to_owned)
            .collect();
        let (root, own_index) = interior.at(&index);
        let records = match is_view {
            true => Records::read(Index::read(root, own_index), &inner)?.into(),
            false => Records::of_host(&index, &inner)?,
        };
        let times = records.stand_ins.iter().flatten().map(|it| it.modified);
        if let Some(newest) = times.max() {
            self.settles_at = match is_view {
                true => make_trusted(&open_plain_file(root, own_index)?, newest, None)?,
                false => make_trusted(&open_plain_file(CWD, &index)?, newest, Some(repository))?,
            };
        }

        let mut ignores = Ignores::default();
        let mut untracked = Vec::new();
        for ((path, inner), stand_ins) in hidden.iter().zip(inner).zip(&records.stand_ins) {
            if (stand_ins.is_empty() || path.is_dir())
                && (is_view || !ignores.covers(repository, path))
            {
                untracked.push(inner);
            }
            // Git would try to read a stand-in that it does not trust yet, fail, and strike the
            // file's size from the index for good.
            let trusted = stand_ins.iter().filter(|_| self.settles_at.is_none());
            self.covers
                .push((path.clone(), Cover::Mask(trusted.cloned().collect())));
        }
        let exclude = repository.common.join("info/exclude");
        if !untracked.is_empty() {
            // On the host, the run's own may be covered already.
            let text = match (is_view, interior.at(&exclude)) {
                (true, (root, path)) => read_plain_file(root, path, MAX_TEXT_BYTES),
                (false, _) => interior
                    .find(&exclude)
                    .and_then(|_| read_plain_file(CWD, &exclude, MAX_TEXT_BYTES)),
            };
            match text {
                Ok(text) => self.covers.push((
                    exclude,
                    Cover::File(Ignores::exclude_with(text, &untracked)),
                )),
                Err(_)
                    if untracked
                        .iter()
                        .all(|path| ignores.covers(repository, &repository.top.join(path))) => {}
                Err(_) => {
                    return Err(io::Error::other(
                        "it neither ignores them nor has an info/exclude",
                    ));
                }
            }
        }
        if records.must_be_read {
            return Err(io::Error::other(
                "its index does not record their size; `git add` or `git restore` them on the host",
            ));
        }
        Ok(())
    }
}

impl Records {
    fn of_host(index: &Path, hidden: &[PathBuf]) -> io::Result<Arc<Self>> {
        // The index of a large repository takes longer to read than a sandbox to start.
        static KNOWN: Memo<(PathBuf, Vec<PathBuf>), Option<Arc<Records>>> = Memo::new();
        let read = || Self::read(Index::read(CWD, index), hidden).map(Arc::new);
        let (known, _) = KNOWN.get((index.to_owned(), hidden.to_vec()), || read().ok());
        known.map_or_else(read, Ok)
    }

    fn read(index: io::Result<Index>, hidden: &[PathBuf]) -> io::Result<Self> {
        let index = match index {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            index => Some(index?),
        };
        let tracked = |path| index.iter().flat_map(move |index| index.tracked(path));
        let stand_ins = hidden.iter().map(|path| {
            let stand_ins = tracked(path).map(|file| StandIn {
                path: file.path.strip_prefix(path).unwrap_or(file.path).to_owned(),
                size: file.stat.size.into(),
                modified: UNIX_EPOCH + Duration::from_secs(file.stat.mtime.secs.into()),
                is_executable: file.is_executable,
            });
            stand_ins.collect()
        });
        Ok(Self {
            stand_ins: stand_ins.collect(),
            must_be_read: hidden
                .iter()
                .flat_map(|path| tracked(path))
                .any(|file| file.must_be_read),
        })
    }
}

/// Git distrusts its record of a file that is not older than the index, by whole seconds, and reads
/// such a file. `git status` ends that by writing the index anew. This does it by the index's time
/// alone, which takes no lock from the user's git.
///
/// Returns when to try again, if the second of `newest` has not passed.
fn make_trusted(
    file: &File,
    newest: SystemTime,
    on_host: Option<&Repository>,
) -> io::Result<Option<SystemTime>> {
    let written = file.metadata()?.mtime();
    let settled = newest + Duration::from_secs(1);
    if UNIX_EPOCH + Duration::from_secs(written.unsigned_abs()) >= settled {
        return Ok(None);
    }
    match (settled + CLOCK_TICK).duration_since(SystemTime::now()) {
        Ok(wait) if wait > Duration::from_secs(2) => {
            return Err(io::Error::other("their time is in the future"));
        }
        Ok(_) => return Ok(Some(settled + CLOCK_TICK)),
        Err(_) => {}
    }
    on_host.map_or(Ok(()), |repository| touch_unnoticed(repository, written))?;
    // By descriptor: if git has replaced the index meanwhile, the new one is left alone.
    rustix::fs::futimens(file, &NOW)?;
    Ok(None)
}

/// The distrust lets git notice an edit that has kept a file's size and second. Such a file gets a
/// later time instead.
fn touch_unnoticed(repository: &Repository, written: i64) -> io::Result<()> {
    for record in Index::read(CWD, &repository.own.join("index"))?
        .tracked(Path::new(""))
        .filter(|it| i64::from(it.stat.mtime.secs) >= written)
    {
        let path = repository.top.join(record.path);
        let is_unnoticed = path.symlink_metadata().is_ok_and(|now| {
            let [ctime, then] = [
                (now.ctime() as u32, now.ctime_nsec() as u32),
                (record.stat.ctime.secs, record.stat.ctime.nsecs),
            ];
            now.mtime() as u32 == record.stat.mtime.secs
                && now.size() as u32 == record.stat.size
                && ctime != then
        });
        if is_unnoticed {
            let (folder, name) = open_parent(&path)?;
            rustix::fs::utimensat(folder, name, &NOW, AtFlags::SYMLINK_NOFOLLOW)?;
        }
    }
    Ok(())
}

const NOW: Timestamps = Timestamps {
    last_access: Timespec {
        tv_sec: 0,
        tv_nsec: UTIME_OMIT,
    },
    last_modification: Timespec {
        tv_sec: 0,
        tv_nsec: UTIME_NOW,
    },
};
