//! Makes sockets on the sandbox's loopback for the supervisor. A socket belongs to the namespace
//! that it was made in.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::sandbox::channel::{Channel, Event};

pub struct SocketSource(pub Channel);

impl SocketSource {
    /// Also returns what the supervisor needs: its end of the channel, and the kernel's lists of
    /// TCP sockets.
    pub fn new() -> io::Result<(Self, Vec<OwnedFd>)> {
        let (ours, theirs) = UnixStream::pair()?;
        let tables = ["/proc/self/net/tcp", "/proc/self/net/tcp6"]
            .into_iter()
            .flat_map(File::open);
        Ok((
            Self(Channel(ours)),
            [theirs.into()]
                .into_iter()
                .chain(tables.map(OwnedFd::from))
                .collect(),
        ))
    }

    /// Answers one request with an IPv4 socket and, if the kernel has that, an IPv6 one.
    pub fn answer(&self) -> io::Result<()> {
        self.0.receive::<()>()?;
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let make = |family| rustix::net::socket_with(family, SocketType::STREAM, flags, None).ok();
        let sockets: Vec<_> = [AddressFamily::INET, AddressFamily::INET6]
            .into_iter()
            .map_while(make)
            .collect();
        self.0.send(
            &Event::Sockets,
            &sockets.iter().map(AsFd::as_fd).collect::<Vec<_>>(),
        )
    }
}
