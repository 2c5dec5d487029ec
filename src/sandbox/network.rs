//! What the supervisor has of a sandbox's network.

use std::io;
use std::net::{TcpListener, UdpSocket};
use std::os::fd::OwnedFd;

use cordon_sandbox::Netfilter;
use cordon_sandbox::channel::NetworkPart;
use cordon_sandbox::plan::Listener;

use super::resets::Resets;
use super::sockets::NetnsSockets;

pub struct Loopback {
    pub listeners: Vec<(Listener, TcpListener)>,
    /// If the plan has one.
    pub network: Option<Network>,
    /// For what a run asks to have mounted.
    pub interior: std::sync::Weak<cordon_sandbox::Interior>,
}

pub struct Network {
    pub sockets: NetnsSockets,
    pub resolver: UdpSocket,
    pub netfilter: Netfilter,
    pub resets: Resets,
}

impl Network {
    pub(super) fn new(mut parts: Vec<(NetworkPart, OwnedFd)>) -> io::Result<Option<Self>> {
        let mut take = |wanted| -> Vec<OwnedFd> {
            let taken = parts.extract_if(.., |(part, _)| *part == wanted);
            taken.map(|(_, descriptor)| descriptor).collect()
        };
        let source = take(NetworkPart::SocketSource).pop();
        let Some((source, resolver)) = source.zip(take(NetworkPart::Resolver).pop()) else {
            return Ok(None);
        };
        Ok(Some(Self {
            sockets: NetnsSockets::new(source, take(NetworkPart::TcpTable))?,
            resolver: resolver.into(),
            netfilter: Netfilter::new(take(NetworkPart::Netfilter).pop()),
            resets: Resets::new(take(NetworkPart::Resets))?,
        }))
    }
}
