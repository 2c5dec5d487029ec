//! The sandbox's network: its own loopback, and the sockets through which the supervisor serves it.
//!
//! No packet can leave the namespace. But every address is made local in it, so a connection to the
//! outside reaches the loopback, where the supervisor can take it or see it refused.

use std::fs::File;
use std::io;
use std::net::{TcpListener, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};

use netlink_bindings::rt_addr::{self, Ifaddrmsg};
use netlink_bindings::rt_route::{self, Rtmsg};
use nix::sched::{CloneFlags, unshare};
use rustix::fs::{Mode, OFlags};
use socket2::{Domain, Protocol, SockFilter, Socket, Type};

use super::{namespaces, sys};
use crate::channel::NetworkPart;
use crate::error::{Context, Result};
use crate::netlink::Requests;
use crate::plan::{Listener, OWN_ADDRESS, Plan, RESOLVER};

/// In every namespace, the loopback is the first interface.
const LOOPBACK_INDEX: u32 = 1;

/// For the supervisor. A socket stays in the namespace that it was made in, whoever holds it.
pub struct Network {
    pub listeners: Vec<TcpListener>,
    pub parts: Vec<(NetworkPart, OwnedFd)>,
}

/// Init's folder in the host's /proc. A file held open in the sandbox's own /proc would make init
/// show there.
pub struct OwnProcess(File);

impl OwnProcess {
    pub fn open() -> Result<Self> {
        File::open("/proc/self").map(Self).cannot("open /proc/self")
    }

    /// It lists the sockets of the namespace that init is in now.
    fn tcp_table(&self, path: &str) -> io::Result<(NetworkPart, OwnedFd)> {
        let table = rustix::fs::openat(&self.0, path, OFlags::CLOEXEC, Mode::empty())?;
        Ok((NetworkPart::TcpTable, table))
    }
}

/// Takes init off the host's network. Returns a socket for changing the routes of its own.
pub fn enter() -> Result<Socket> {
    let create = || -> io::Result<Socket> {
        unshare(CloneFlags::CLONE_NEWNET)?;
        let routes = netlink(libc::NETLINK_ROUTE)?;
        // A new namespace's loopback is down. Any socket of the namespace serves to bring it up.
        sys::bring_up_loopback(routes.as_fd())?;
        Ok(routes)
    };
    create()
        .cannot("create the sandbox's network")
        .map_err(namespaces::explain)
}

pub fn set_up(plan: &Plan, routes: Socket, process: OwnProcess) -> Result<Network> {
    let listen = |Listener { address, .. }: &Listener| {
        let bind = || {
            let listener = TcpListener::bind(address)?;
            // Room for a burst of connections. Past the backlog, each would wait for a second.
            rustix::net::listen(&listener, libc::SOMAXCONN)?;
            io::Result::Ok(listener)
        };
        bind().cannot(format_args!("listen on {address} in the sandbox"))
    };
    let listeners = plan.listeners.iter().map(listen).collect::<Result<_>>()?;
    let mut parts = Vec::new();
    if plan.has_network {
        parts = open_parts(&routes, &process).cannot("set up the sandbox's network")?;
    }
    Ok(Network { listeners, parts })
}

fn open_parts(routes: &Socket, process: &OwnProcess) -> io::Result<Vec<(NetworkPart, OwnedFd)>> {
    const IPV4_HEADER_BYTES: u32 = 20;

    add_own_address(routes)?;
    make_all_local(routes, libc::AF_INET)?;
    let mut parts = vec![
        (NetworkPart::Resolver, UdpSocket::bind(RESOLVER)?.into()),
        (
            NetworkPart::Resets,
            watch_resets(Domain::IPV4, IPV4_HEADER_BYTES)?,
        ),
        process.tcp_table("net/tcp")?,
    ];
    // A kernel may lack IPv6, or have it switched off.
    parts.extend(process.tcp_table("net/tcp6"));
    if make_all_local(routes, libc::AF_INET6).is_ok() {
        // An IPv6 socket gets its packets without their IP header.
        parts.push((NetworkPart::Resets, watch_resets(Domain::IPV6, 0)?));
    }
    // Without netfilter the proxy still works. The supervisor says so if a run needs more.
    if let Ok(socket) = netlink(libc::NETLINK_NETFILTER) {
        parts.push((NetworkPart::Netfilter, socket.into()));
    }
    Ok(parts)
}

fn netlink(protocol: i32) -> io::Result<Socket> {
    Socket::new(libc::AF_NETLINK.into(), Type::RAW, Some(protocol.into()))
}

/// With only 127.0.0.1, a look-up with `AI_ADDRCONFIG` would return nothing.
fn add_own_address(routes: &Socket) -> io::Result<()> {
    let mut request = rt_addr::Request::new()
        .set_create()
        .op_newaddr_do(&Ifaddrmsg {
            ifa_family: libc::AF_INET as u8,
            ifa_prefixlen: 32,
            ifa_index: LOOPBACK_INDEX,
            ..Ifaddrmsg::default()
        });
    request.encode().push_local(OWN_ADDRESS.into());
    let mut requests = Requests::default();
    requests.push(&request);
    requests.send(routes)
}

/// As `ip route add local default dev lo` does.
fn make_all_local(routes: &Socket, family: i32) -> io::Result<()> {
    let mut request = rt_route::Request::new()
        .set_create()
        .op_newroute_do(&Rtmsg {
            rtm_family: family as u8,
            rtm_table: libc::RT_TABLE_LOCAL,
            rtm_scope: libc::RT_SCOPE_HOST,
            rtm_type: libc::RTN_LOCAL,
            ..Rtmsg::default()
        });
    request.encode().push_oif(LOOPBACK_INDEX);
    if family == libc::AF_INET {
        // Otherwise a connection would come from the very address that it goes to.
        request.encode().push_prefsrc(OWN_ADDRESS.into());
    }
    let mut requests = Requests::default();
    requests.push(&request);
    requests.send(routes)
}

/// A raw socket that gets a copy of each packet which refuses a TCP connection, and of no other.
fn watch_resets(domain: Domain, tcp_header: u32) -> io::Result<OwnedFd> {
    use libc::{BPF_ABS, BPF_B, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    const SEQUENCE_NUMBER: u32 = 4;
    const FLAGS: u32 = 13;
    const RST_AND_ACK: u32 = 0x14;
    let step = |code: u32, skip_unless_equal, value| {
        SockFilter::new(code as u16, 0, skip_unless_equal, value)
    };

    let socket = Socket::new(domain, Type::RAW.nonblocking(), Some(Protocol::TCP))?;
    // Only the reset that answers a SYN has the sequence number 0.
    socket.attach_filter(&[
        step(BPF_LD | BPF_B | BPF_ABS, 0, tcp_header + FLAGS),
        step(BPF_JMP | BPF_JEQ, 3, RST_AND_ACK),
        step(BPF_LD | BPF_W | BPF_ABS, 0, tcp_header + SEQUENCE_NUMBER),
        step(BPF_JMP | BPF_JEQ, 1, 0),
        step(BPF_RET, 0, u32::MAX),
        step(BPF_RET, 0, 0),
    ])?;
    Ok(socket.into())
}
