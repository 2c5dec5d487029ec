//! Git's way of locking a file: creating another beside it, with `.lock` added to the name.

use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

/// How long another process may keep a file locked.
const TIMEOUT: Duration = Duration::from_secs(2);

/// Runs write in a git folder, so no link is followed.
pub fn open_folder(path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    Ok(rustix::fs::openat2(
        CWD,
        path,
        flags,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    )?)
}

/// Creates the lock file `name`. The caller must rename or remove it.
pub fn take(folder: BorrowedFd<'_>, name: &str) -> io::Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    retry(
        &format!("another git keeps {name}"),
        || match rustix::fs::openat(folder, name, flags, Mode::from(0o600)) {
            Err(Errno::EXIST) => Ok(None),
            other => Ok(Some(File::from(other?))),
        },
    )
}

pub fn retry<T>(
    obstacle: &str,
    mut attempt: impl FnMut() -> io::Result<Option<T>>,
) -> io::Result<T> {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        match attempt()? {
            Some(done) => return Ok(done),
            None if Instant::now() > deadline => return Err(io::Error::other(obstacle)),
            None => std::thread::sleep(Duration::from_millis(5)),
        }
    }
}
