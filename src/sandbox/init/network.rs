//! The sandbox's network: its own loopback, and the sockets through which the supervisor listens on
//! it.

use std::io;
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;

use nix::sched::{CloneFlags, unshare};

use super::{namespaces, sys};
use crate::plan::Listener;
use crate::wire::{Context, Result};

/// Takes init off the host's network. The sockets stay in the new namespace, whoever holds them
/// later.
pub fn enter(listeners: &[Listener]) -> Result<Vec<TcpListener>> {
    let create = || -> io::Result<()> {
        unshare(CloneFlags::CLONE_NEWNET)?;
        // A new namespace's loopback is down. Any socket of the namespace serves to bring it up.
        sys::bring_up_loopback(UnixDatagram::unbound()?.as_fd())
    };
    create()
        .cannot("create the sandbox's network")
        .map_err(namespaces::explain)?;
    let bind = |Listener { address, .. }: &Listener| {
        TcpListener::bind(address).cannot(format_args!("listen on {address} in the sandbox"))
    };
    listeners.iter().map(bind).collect()
}
