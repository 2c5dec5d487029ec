//! Marks hidden files in a repository's own index for as long as any run needs that, and then takes
//! the marks back.
//!
//! The file `cordon-marks` in the git folder lists the marks that are cordon's, each path ending in
//! a NUL. It lies there so that it goes wherever the index goes. Each run that needs the marks has
//! a shared lock on it.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::io::{Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Mode, OFlags};

use super::index::Index;
use super::{lock, read_up_to};

const RECORD: &str = "cordon-marks";
const MAX_RECORD_BYTES: u64 = 64 << 20;

/// One run's share in the marks. The descriptors keep it valid if the repository is moved.
pub struct Marks {
    git_folder: OwnedFd,
    record: File,
}

impl Marks {
    pub fn hold(git_folder: &Path) -> io::Result<Self> {
        lock::retry("cordon-marks is locked", || {
            let marks = Self::open(git_folder, OFlags::CREATE)?;
            // Its last holder may have removed it in between.
            let is_held =
                marks.record.try_lock_shared().is_ok() && marks.record.metadata()?.nlink() > 0;
            Ok(is_held.then_some(marks))
        })
    }

    /// Marks `files`, which start at the top of the work tree.
    pub fn add(&self, files: &[PathBuf]) -> io::Result<()> {
        self.rewrite_index(|index| {
            // A mark that the user has set is not recorded, and so it stays.
            let marked = index.set_skipped(files, true);
            let lines: Vec<_> = marked
                .iter()
                .flat_map(|file| [file.as_os_str().as_bytes(), b"\0"].concat())
                .collect();
            (&self.record).write_all(&lines)?;
            Ok(!marked.is_empty())
        })
    }

    /// Takes the marks back, unless another run holds them. Returns whether it has.
    pub fn release(self) -> io::Result<bool> {
        self.record.unlock()?;
        if self.record.try_lock().is_err() {
            return Ok(false);
        }
        (&self.record).rewind()?;
        let bytes = read_up_to(&self.record, MAX_RECORD_BYTES)?;
        let files: Vec<_> = bytes
            .split(|byte| *byte == 0)
            .map(|file| PathBuf::from(OsStr::from_bytes(file)))
            .collect();
        match self.rewrite_index(|index| Ok(!index.set_skipped(&files, false).is_empty())) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        // Emptied for whoever has it open and comes next.
        self.record.set_len(0)?;
        if self.record.metadata()?.nlink() > 0 {
            rustix::fs::unlinkat(&self.git_folder, RECORD, AtFlags::empty())?;
        }
        Ok(true)
    }

    /// Takes back what a crash has left in `git_folder`. Returns whether no mark of cordon's is
    /// left there.
    pub fn release_abandoned(git_folder: &Path) -> io::Result<bool> {
        match Self::open(git_folder, OFlags::empty()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(true),
            other => other?.release(),
        }
    }

    /// Runs write in the git folder, so no link is followed.
    fn open(git_folder: &Path, creation: OFlags) -> io::Result<Self> {
        let git_folder = lock::open_folder(git_folder)?;
        let flags =
            OFlags::RDWR | OFlags::APPEND | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let record = File::from(rustix::fs::openat(
            &git_folder,
            RECORD,
            flags | creation,
            Mode::from(0o644),
        )?);
        let metadata = record.metadata()?;
        if !metadata.is_file() || metadata.nlink() > 1 {
            return Err(io::Error::other("cordon-marks is no plain file"));
        }
        Ok(Self { git_folder, record })
    }

    /// Changes the index under git's own lock. `change` says whether there is anything to write.
    fn rewrite_index(&self, change: impl FnOnce(&mut Index) -> io::Result<bool>) -> io::Result<()> {
        let folder = self.git_folder.as_fd();
        let lock = lock::take(folder, "index.lock")?;
        let write = || {
            let mut index = Index::read(folder, Path::new("index"))?;
            if !change(&mut index)? {
                return Ok(false);
            }
            index.write_to(&lock)?;
            rustix::fs::renameat(folder, "index.lock", folder, "index")?;
            Ok(true)
        };
        let written = write();
        if !matches!(written, Ok(true)) {
            rustix::fs::unlinkat(folder, "index.lock", AtFlags::empty())?;
        }
        written.map(drop)
    }
}
