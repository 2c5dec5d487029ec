//! Waits on a descriptor of a sandbox that tokio has no type for: a pidfd, a terminal, a raw socket.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use tokio::io::{Interest, Ready};
use tokio::net::UnixStream;

/// tokio's own `AsyncFd` needs `unsafe`. These calls of its `UnixStream` only ask epoll, so they
/// work on anything that epoll takes.
pub struct Watched(UnixStream);

impl Watched {
    pub fn new(descriptor: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&descriptor, true)?;
        UnixStream::from_std(descriptor.into()).map(Self)
    }

    pub async fn ready(&self, interest: Interest) -> io::Result<Ready> {
        self.0.ready(interest).await
    }

    /// If `call` would block, the descriptor is no longer taken to be ready.
    pub fn try_io<T>(
        &self,
        interest: Interest,
        call: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<T> {
        self.0.try_io(interest, call)
    }
}

impl AsFd for Watched {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
