//! The sandbox's network: its own loopback, and the sockets through which the supervisor listens on it.

use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;

use super::{namespaces, sys};
use crate::wire::{Context, Result};

pub fn bring_up_loopback() -> Result<()> {
    UnixDatagram::unbound()
        .and_then(|socket| sys::bring_up_loopback(socket.as_fd()))
        .cannot("bring up the sandbox's loopback")
        .map_err(namespaces::explain)
}

/// A socket stays in the namespace where it was made, whoever holds it later.
pub fn listen(addresses: &[SocketAddr]) -> Result<Vec<TcpListener>> {
    let bind = |address| TcpListener::bind(address).cannot(format_args!("listen on {address} in the sandbox"));
    addresses.iter().map(bind).collect()
}
