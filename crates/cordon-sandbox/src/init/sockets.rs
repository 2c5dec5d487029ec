//! Makes sockets on the sandbox's loopback for the supervisor. A socket belongs to the namespace
//! that it was made in.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::channel::{Channel, Event};
use crate::readable;

pub struct SocketSource(pub Channel);

impl SocketSource {
    /// Also returns the supervisor's end.
    pub fn new() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = UnixStream::pair()?;
        Ok((Self(Channel(ours)), theirs.into()))
    }

    /// Answers requests until there is something to read on `channel`, or the supervisor has gone.
    pub fn answer_until(&self, channel: &Channel) -> io::Result<()> {
        loop {
            let [ordered, knocked] = readable([channel, &self.0].map(|it| Some(it.as_fd())), None)?;
            if ordered || (knocked && self.answer().is_err()) {
                return Ok(());
            }
        }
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
