//! Lets the supervisor use a sandbox's loopback from outside.
//!
//! A socket belongs to the network namespace that it was made in. So init makes them, and hands
//! them out.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use parking_lot::Mutex;
use rustix::net::sockopt;
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use super::channel::AsyncChannel;

/// Listening sockets come first in the kernel's tables, and this holds hundreds.
const TABLE_BYTES: usize = 64 << 10;

pub struct NetnsSockets {
    channel: tokio::sync::Mutex<AsyncChannel>,
    /// The kernel's lists of the sandbox's TCP sockets. Each is read by one thread at a time.
    tables: Mutex<Vec<File>>,
    /// The inode of the supervisor's latest listener at each address.
    own_listeners: Mutex<HashMap<SocketAddr, u64>>,
}

impl NetnsSockets {
    pub const LOCALHOST: [IpAddr; 2] = [
        IpAddr::V4(Ipv4Addr::LOCALHOST),
        IpAddr::V6(Ipv6Addr::LOCALHOST),
    ];
    pub const ANY: [IpAddr; 2] = [
        IpAddr::V4(Ipv4Addr::UNSPECIFIED),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED),
    ];

    pub(super) fn new(channel: OwnedFd, tables: Vec<OwnedFd>) -> io::Result<Self> {
        Ok(Self {
            channel: AsyncChannel::new(channel.into())?.into(),
            tables: Mutex::new(tables.into_iter().map(File::from).collect()),
            own_listeners: Mutex::default(),
        })
    }

    /// The ports on which the run's own programs listen. It can take milliseconds.
    pub fn listening(&self) -> BTreeSet<u16> {
        let mut listeners = Vec::new();
        let mut buffer = vec![0; TABLE_BYTES];
        for table in &*self.tables.lock() {
            let mut length = 0;
            while let Ok(more @ 1..) = table.read_at(&mut buffer[length..], length as u64) {
                length += more;
            }
            listeners.extend(
                String::from_utf8_lossy(&buffer[..length])
                    .lines()
                    .filter_map(listener_in),
            );
        }
        let own = self.own_listeners.lock();
        listeners.retain(|(_, inode)| own.values().all(|own| own != inode));
        listeners.into_iter().map(|(port, _)| port).collect()
    }

    /// Keeps a listener of the supervisor's out of [`Self::listening`].
    pub fn note_own(
        &self,
        address: SocketAddr,
        listener: impl std::os::fd::AsFd,
    ) -> io::Result<()> {
        let inode = rustix::fs::fstat(listener)?.st_ino;
        self.own_listeners.lock().insert(address, inode);
        Ok(())
    }

    pub async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        let mut outcome = Err(io::Error::other("the sandbox has no socket to spare"));
        for (socket, address) in self.sockets().await?.into_iter().zip(Self::LOCALHOST) {
            outcome = socket.connect((address, port).into()).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome.and_then(|stream| stream.set_nodelay(true).map(|()| stream))
    }

    /// The same for one address of its loopback.
    pub async fn connect_at(&self, address: SocketAddr) -> io::Result<TcpStream> {
        let socket = self
            .sockets()
            .await?
            .into_iter()
            .nth(usize::from(address.is_ipv6()));
        socket
            .ok_or(io::ErrorKind::AddrNotAvailable)?
            .connect(address)
            .await
    }

    pub async fn listen(&self, address: SocketAddr) -> io::Result<TcpListener> {
        let position = usize::from(address.is_ipv6());
        let socket = self.sockets().await?.into_iter().nth(position);
        let socket = socket.ok_or(io::ErrorKind::AddrNotAvailable)?;
        socket.set_reuseaddr(true)?;
        if address.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, true)?;
        }
        socket.bind(address)?;
        self.note_own(address, &socket)?;
        socket.listen(libc::SOMAXCONN as u32)
    }

    /// Listens on an IPv4 address and, where the kernel has that, on an IPv6 one.
    pub async fn listen_on_both(
        &self,
        [ipv4, ipv6]: [IpAddr; 2],
        port: u16,
    ) -> io::Result<Vec<TcpListener>> {
        let first = self.listen((ipv4, port).into()).await?;
        match self.listen((ipv6, port).into()).await {
            Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => Ok(vec![first]),
            second => Ok(vec![first, second?]),
        }
    }

    /// Safe to cancel, since any answer fits any request.
    async fn sockets(&self) -> io::Result<Vec<TcpSocket>> {
        let channel = self.channel.lock().await;
        channel.send(&(), &[]).await?;
        let (_, sockets) = channel.receive().await?;
        let adopt = |socket: OwnedFd| TcpSocket::from_std_stream(socket.into());
        Ok(sockets.into_iter().map(adopt).collect())
    }
}

/// The port and inode in a line like `0: 0100007F:1435 00000000:0000 0A … INODE …`, if its state is
/// 0A, which is listening.
fn listener_in(line: &str) -> Option<(u16, u64)> {
    let fields: Vec<_> = line.split_whitespace().collect();
    let [_, local, _, "0A", _, _, _, _, _, inode, _, ..] = fields[..] else {
        return None;
    };
    let port = u16::from_str_radix(local.rsplit(':').next()?, 16).ok()?;
    Some((port, inode.parse().ok()?))
}
