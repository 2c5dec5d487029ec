//! The sandbox's network: its own loopback, and the sockets through which the supervisor listens on it.

use std::fs::File;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::thread::{self, JoinHandle};

use nix::sched::{CloneFlags, setns, unshare};

use super::{namespaces, sys};
use crate::wire::{Context, Result};

/// A network namespace in the making. It is the slowest to make, so a thread does that beside the mounts.
pub struct Network(JoinHandle<io::Result<File>>);

impl Network {
    pub fn begin() -> Result<Self> {
        let make = || {
            unshare(CloneFlags::CLONE_NEWNET)?;
            sys::bring_up_loopback(UnixDatagram::unbound()?.as_fd())?;
            File::open("/proc/thread-self/ns/net")
        };
        thread::Builder::new().spawn(make).map(Self).cannot("start on the sandbox's network")
    }

    /// Leaves the host's network, and this process with one thread again.
    ///
    /// The sockets that it returns stay in the new namespace, whoever holds them later.
    pub fn enter(self, addresses: &[SocketAddr]) -> Result<Vec<TcpListener>> {
        let made = self.0.join().unwrap_or_else(|_| Err(io::Error::other("its thread panicked")));
        let entered = made.and_then(|namespace| Ok(setns(namespace, CloneFlags::CLONE_NEWNET)?));
        entered.cannot("create the sandbox's network").map_err(namespaces::explain)?;
        let bind = |address| TcpListener::bind(address).cannot(format_args!("listen on {address} in the sandbox"));
        addresses.iter().map(bind).collect()
    }
}
