//! Lets the supervisor use a sandbox's loopback from outside.
//!
//! A socket belongs to the network namespace that it was made in. So init makes them, and hands them out.

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use rustix::net::{AddressFamily, SocketFlags, SocketType};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Mutex;

use super::channel::{AsyncChannel, Channel, Event};

/// Listening sockets come first in the kernel's tables, and this holds hundreds.
const TABLE_BYTES: usize = 64 << 10;

/// Init's side.
pub struct Keeper(pub Channel);

/// The supervisor's side.
pub struct Door {
    channel: Mutex<AsyncChannel>,
    /// The kernel's lists of the sandbox's TCP sockets.
    tables: Vec<File>,
}

impl Keeper {
    /// Also returns the descriptors that make up the [`Door`].
    pub fn new() -> io::Result<(Self, Vec<OwnedFd>)> {
        let (ours, theirs) = UnixStream::pair()?;
        let tables = ["/proc/self/net/tcp", "/proc/self/net/tcp6"].into_iter().flat_map(File::open);
        Ok((Self(Channel(ours)), [theirs.into()].into_iter().chain(tables.map(OwnedFd::from)).collect()))
    }

    /// Answers one knock with an IPv4 socket and, if the kernel has that, an IPv6 one.
    pub fn answer(&self) -> io::Result<()> {
        self.0.receive::<()>()?;
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let make = |family| rustix::net::socket_with(family, SocketType::STREAM, flags, None).ok();
        let sockets: Vec<_> = [AddressFamily::INET, AddressFamily::INET6].into_iter().map_while(make).collect();
        self.0.send(&Event::Sockets, &sockets.iter().map(AsFd::as_fd).collect::<Vec<_>>())
    }
}

impl Door {
    pub(super) fn new(descriptors: Vec<OwnedFd>) -> io::Result<Option<Self>> {
        let mut descriptors = descriptors.into_iter();
        let channel = descriptors.next().map(|stream| AsyncChannel::new(stream.into())).transpose()?;
        Ok(channel.map(|channel| Self { channel: channel.into(), tables: descriptors.map(File::from).collect() }))
    }

    /// The ports on which something listens inside.
    pub fn listening(&self) -> Vec<u16> {
        let (mut ports, mut buffer) = (Vec::new(), vec![0; TABLE_BYTES]);
        for table in &self.tables {
            let mut length = 0;
            while let Ok(more @ 1..) = table.read_at(&mut buffer[length..], length as u64) {
                length += more;
            }
            ports.extend(String::from_utf8_lossy(&buffer[..length]).lines().filter_map(listening_port));
        }
        ports
    }

    pub async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        let mut outcome = Err(io::Error::other("the sandbox has no socket to spare"));
        for (socket, address) in
            self.sockets().await?.zip([Ipv4Addr::LOCALHOST.into(), std::net::IpAddr::from(Ipv6Addr::LOCALHOST)])
        {
            outcome = socket.connect((address, port).into()).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    pub async fn listen(&self, port: u16) -> io::Result<TcpListener> {
        let socket = self.sockets().await?.next().ok_or(io::ErrorKind::OutOfMemory)?;
        socket.set_reuseaddr(true)?;
        socket.bind((Ipv4Addr::LOCALHOST, port).into())?;
        socket.listen(128)
    }

    /// Safe to cancel, since any answer fits any knock.
    async fn sockets(&self) -> io::Result<impl Iterator<Item = TcpSocket> + use<>> {
        let channel = self.channel.lock().await;
        channel.send(&(), &[]).await?;
        Ok(channel.receive().await?.1.into_iter().map(|socket| TcpSocket::from_std_stream(socket.into())))
    }
}

/// A line is like `0: 0100007F:1435 00000000:0000 0A …`, where state 0A is listening.
fn listening_port(line: &str) -> Option<u16> {
    let mut fields = line.split_whitespace();
    let port = fields.nth(1)?.rsplit(':').next()?;
    u16::from_str_radix(port, 16).ok().filter(|_| fields.nth(1) == Some("0A"))
}
