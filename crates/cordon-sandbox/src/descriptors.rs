//! Opening a path that a run could have tampered with, and waiting for input.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{Mode, OFlags, ResolveFlags};

/// Opens `path`, which starts at `folder`. Any link in it is an error, but one at the end is opened
/// itself with `PATH | NOFOLLOW`. Whatever is there, this can't block or take a terminal.
pub fn open_no_follow(folder: impl AsFd, path: &Path, mut flags: OFlags) -> io::Result<File> {
    if !flags.contains(OFlags::PATH) {
        flags |= OFlags::NONBLOCK | OFlags::NOCTTY;
    }
    let file = rustix::fs::openat2(
        folder,
        path,
        flags | OFlags::CLOEXEC,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    )?;
    Ok(file.into())
}

/// Waits until one of `sources` can be read or has been closed, and says which. After `timeout`, or
/// a signal, none has.
pub fn readable<const N: usize>(
    sources: [Option<BorrowedFd<'_>>; N],
    timeout: Option<Duration>,
) -> io::Result<[bool; N]> {
    let mut polled = Vec::from_iter(
        sources
            .iter()
            .flatten()
            .map(|source| PollFd::new(source, PollFlags::IN)),
    );
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    match rustix::event::poll(&mut polled, timeout.as_ref()) {
        Ok(_) | Err(rustix::io::Errno::INTR) => {}
        Err(error) => return Err(error.into()),
    }
    let mut answers = polled.iter().map(|source| !source.revents().is_empty());
    Ok(sources.map(|source| source.and_then(|_| answers.next()) == Some(true)))
}
