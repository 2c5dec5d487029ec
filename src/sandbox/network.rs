//! The sandbox's network: its own loopback, and the sockets through which the supervisor listens on it.

use std::fs::File;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use nix::sched::{CloneFlags, setns, unshare};

use super::{child, namespaces, sys};
use crate::wire::{Context, Result};

/// A network namespace in the making. It is the slowest to make, so a thread does that beside the mounts.
pub struct Network(JoinHandle<io::Result<File>>);

impl Network {
    pub fn begin() -> Result<Self> {
        // It must not end before its cores are set, or the call would set this thread's.
        let (placed, go_on) = mpsc::channel::<()>();
        let make = move || {
            unshare(CloneFlags::CLONE_NEWNET)?;
            sys::bring_up_loopback(UnixDatagram::unbound()?.as_fd())?;
            let _ = go_on.recv();
            File::open("/proc/thread-self/ns/net")
        };
        let thread = thread::Builder::new().spawn(make).cannot("start on the sandbox's network")?;
        // Left to itself, it would wait for this core. With only one, it has to.
        let _ = child::other_cores().map(|cores| sys::set_affinity(&thread, &cores));
        drop(placed);
        Ok(Self(thread))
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
