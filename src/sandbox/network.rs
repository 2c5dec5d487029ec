//! The sandbox's network: its own loopback, and the sockets through which the supervisor listens on it.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;

use nix::sched::{CloneFlags, unshare};

use super::{namespaces, sys};
use crate::wire::{Context, Result};

/// Takes this thread off the host's network. The sockets stay in the new namespace, whoever holds them later.
pub fn enter(addresses: &[SocketAddr]) -> Result<Vec<TcpListener>> {
    let create = || -> io::Result<()> {
        unshare(CloneFlags::CLONE_NEWNET)?;
        sys::bring_up_loopback(UnixDatagram::unbound()?.as_fd())
    };
    create().cannot("create the sandbox's network").map_err(namespaces::explain)?;
    let bind = |address| TcpListener::bind(address).cannot(format_args!("listen on {address} in the sandbox"));
    addresses.iter().map(bind).collect()
}
