//! Git's way of locking a file: creating another beside it, with `.lock` added to the name.

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

/// How long another process may keep a file locked.
const TIMEOUT: Duration = Duration::from_secs(2);

/// Creates the lock file `name`. The caller must rename or remove it.
pub fn take(folder: BorrowedFd<'_>, name: &str) -> io::Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let deadline = Instant::now() + TIMEOUT;
    loop {
        match rustix::fs::openat(folder, name, flags, Mode::from(0o600)) {
            Err(Errno::EXIST) if Instant::now() > deadline => {
                return Err(io::Error::other(format!("another git keeps {name}")));
            }
            Err(Errno::EXIST) => std::thread::sleep(Duration::from_millis(5)),
            other => return Ok(File::from(other?)),
        }
    }
}
