//! Sees the connections that are refused in a sandbox, whatever its programs say of them.

use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use futures_util::FutureExt;
use futures_util::future::select_all;
use rustix::net::RecvFlags;
use tokio::io::Interest;

use super::watched::Watched;

/// A run can go on being refused for as long as these are read.
const MOST_AT_ONCE: usize = 256;

/// Raw sockets. There is at least one.
pub struct Resets(Vec<Watched>);

impl Resets {
    pub(super) fn new(sockets: Vec<OwnedFd>) -> io::Result<Self> {
        sockets
            .into_iter()
            .map(Watched::new)
            .collect::<Result<_, _>>()
            .map(Self)
    }

    /// Returns when [`Self::take`] may have something.
    pub async fn wait(&self) -> io::Result<()> {
        let each = self.0.iter();
        let each = each.map(|socket| socket.ready(Interest::READABLE).boxed());
        let (ready, which, _) = select_all(each).await;
        ready?;
        // The next wait is for the next packet.
        let _ = self.0[which]
            .try_io::<()>(Interest::READABLE, || Err(io::ErrorKind::WouldBlock.into()));
        Ok(())
    }

    /// Where the connections were meant to go that have been refused since the last call.
    pub fn take(&self) -> Vec<SocketAddr> {
        self.0
            .iter()
            .flat_map(|socket| std::iter::from_fn(|| next_refused(socket)).take(MOST_AT_ONCE))
            .collect()
    }
}

/// A reset comes from the address and port that the connection went to.
fn next_refused(socket: &Watched) -> Option<SocketAddr> {
    let mut packet = [0; 22];
    let (.., sender) = rustix::net::recvfrom(socket, &mut packet, RecvFlags::empty()).ok()?;
    let sender = SocketAddr::try_from(sender?).ok()?;
    // Only IPv4 leaves its own header on. The source port comes first in TCP's.
    let port = match (sender, packet) {
        (SocketAddr::V4(_), [.., high, low]) | (SocketAddr::V6(_), [high, low, ..]) => [high, low],
    };
    Some(SocketAddr::new(sender.ip(), u16::from_be_bytes(port)))
}
