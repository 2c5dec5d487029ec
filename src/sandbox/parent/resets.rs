//! Sees the connections that are refused in a sandbox, whatever its programs say of them.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::OwnedFd;

use futures_util::FutureExt;
use futures_util::future::select_all;

use crate::sandbox::sys::Watched;

/// A run can go on being refused for as long as these are read.
const MOST_AT_ONCE: usize = 256;

/// Raw sockets, which are read just as UDP sockets are. There is at least one.
pub struct Resets(Vec<Watched<UdpSocket>>);

impl Resets {
    pub(super) fn new(sockets: Vec<OwnedFd>) -> io::Result<Self> {
        let watch = |socket: OwnedFd| Watched::new(socket.into());
        sockets
            .into_iter()
            .map(watch)
            .collect::<Result<_, _>>()
            .map(Self)
    }

    /// Returns when [`Self::take`] may have something.
    pub async fn wait(&self) -> io::Result<()> {
        let each = self.0.iter().map(|socket| socket.readable().boxed());
        select_all(each).await.0?.clear_ready();
        Ok(())
    }

    /// Where the connections were meant to go that have been refused since the last call.
    pub fn take(&self) -> Vec<SocketAddr> {
        let each = self.0.iter().map(|socket| socket.get_ref());
        each.flat_map(|socket| std::iter::from_fn(|| next_refused(socket)).take(MOST_AT_ONCE))
            .collect()
    }
}

/// A reset comes from the address and port that the connection went to.
fn next_refused(socket: &UdpSocket) -> Option<SocketAddr> {
    let mut packet = [0; 22];
    let (_, sender) = socket.recv_from(&mut packet).ok()?;
    // Only IPv4 leaves its own header on. The source port comes first in TCP's.
    let port = match (sender, packet) {
        (SocketAddr::V4(_), [.., high, low]) | (SocketAddr::V6(_), [high, low, ..]) => [high, low],
    };
    Some(SocketAddr::new(sender.ip(), u16::from_be_bytes(port)))
}
