//! Lets the supervisor use a sandbox's loopback from outside.
//!
//! A socket belongs to the network namespace that it was made in. So init makes them, and hands
//! them out.

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Mutex;

use crate::sandbox::channel::AsyncChannel;

/// Listening sockets come first in the kernel's tables, and this holds hundreds.
const TABLE_BYTES: usize = 64 << 10;

pub struct NetnsSockets {
    channel: Mutex<AsyncChannel>,
    /// The kernel's lists of the sandbox's TCP sockets.
    tables: Vec<File>,
}

impl NetnsSockets {
    pub(super) fn new(descriptors: Vec<OwnedFd>) -> io::Result<Option<Self>> {
        let mut descriptors = descriptors.into_iter();
        let channel = descriptors
            .next()
            .map(|stream| AsyncChannel::new(stream.into()))
            .transpose()?;
        Ok(channel.map(|channel| Self {
            channel: channel.into(),
            tables: descriptors.map(File::from).collect(),
        }))
    }

    /// The ports on which something listens inside.
    pub fn listening(&self) -> Vec<u16> {
        let mut ports = Vec::new();
        let mut buffer = vec![0; TABLE_BYTES];
        for table in &self.tables {
            let mut length = 0;
            while let Ok(more @ 1..) = table.read_at(&mut buffer[length..], length as u64) {
                length += more;
            }
            ports.extend(
                String::from_utf8_lossy(&buffer[..length])
                    .lines()
                    .filter_map(listening_port),
            );
        }
        ports
    }

    pub async fn connect(&self, port: u16) -> io::Result<TcpStream> {
        let mut outcome = Err(io::Error::other("the sandbox has no socket to spare"));
        for (socket, address) in self.sockets().await?.zip([
            Ipv4Addr::LOCALHOST.into(),
            std::net::IpAddr::from(Ipv6Addr::LOCALHOST),
        ]) {
            outcome = socket.connect((address, port).into()).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    pub async fn listen(&self, port: u16) -> io::Result<TcpListener> {
        let socket = self
            .sockets()
            .await?
            .next()
            .ok_or(io::ErrorKind::OutOfMemory)?;
        socket.set_reuseaddr(true)?;
        socket.bind((Ipv4Addr::LOCALHOST, port).into())?;
        socket.listen(128)
    }

    /// Safe to cancel, since any answer fits any request.
    async fn sockets(&self) -> io::Result<impl Iterator<Item = TcpSocket> + use<>> {
        let channel = self.channel.lock().await;
        channel.send(&(), &[]).await?;
        Ok(channel
            .receive()
            .await?
            .1
            .into_iter()
            .map(|socket| TcpSocket::from_std_stream(socket.into())))
    }
}

/// A line is like `0: 0100007F:1435 00000000:0000 0A …`, where state 0A is listening.
fn listening_port(line: &str) -> Option<u16> {
    let mut fields = line.split_whitespace();
    let port = fields.nth(1)?.rsplit(':').next()?;
    u16::from_str_radix(port, 16)
        .ok()
        .filter(|_| fields.nth(1) == Some("0A"))
}
