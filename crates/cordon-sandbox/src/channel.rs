//! What the supervisor, the launcher and init say to each other, and how.
//!
//! A frame is a length and a postcard message on a Unix stream. Descriptors ride on its first byte.

use std::io;
use std::io::{IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use socket2::SockRef;

use super::cgroup::Cgroup;
use crate::plan::{CacheFolders, Command, Plan};
use crate::{Error, any_path};

/// The kernel's own limit for one message.
const MAX_DESCRIPTORS: usize = 253;

/// From the supervisor to init: `Confine`, `Run`, and then any number of signals.
#[derive(Serialize, Deserialize)]
pub enum InitRequest {
    /// The cgroup has its limits by now. Comes with the shared mounts, and then with any streams
    /// that the command may open again.
    Confine(SetUp),
    /// Comes with standard input, output and error.
    Run(Command),
    Signal(i32, SignalTarget),
    /// To an [`Event::Question`].
    Answer(Vec<u8>),
}

#[derive(Serialize, Deserialize)]
pub struct SetUp {
    pub plan: Plan,
    /// For each of the plan's caches, in their order. Without any, it has no caches.
    pub caches: Vec<CacheFolders>,
    pub shared: Vec<SharedPath>,
}

/// The place of an overlay that comes from a keeper.
#[derive(Serialize, Deserialize)]
pub struct SharedPath(#[serde(with = "any_path")] pub PathBuf);

/// What a descriptor of a sandbox's network is.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum NetworkPart {
    /// The channel on which init hands out sockets.
    SocketSource,
    /// The stub resolver's UDP socket.
    Resolver,
    Netfilter,
    /// A raw socket that sees refused connections. Each of IPv4 and IPv6 has one, and a table.
    Resets,
    /// The kernel's list of TCP sockets.
    TcpTable,
}

pub(crate) fn out_of_turn() -> Error {
    Error::new("init got a request out of turn")
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum SignalTarget {
    /// The command's process group, as a terminal would have it.
    Command,
    Everyone,
}

/// From init to the supervisor. Each fits in one packet, so it arrives whole.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// Comes with init's pidfd.
    Born(Option<Cgroup>),
    /// Comes with the plan's listening sockets, its set-up folder, the way in, and these parts.
    Confined(Enforced, Vec<NetworkPart>),
    /// The answer to a request for sockets. Comes with them.
    Sockets,
    /// Comes with the master side of the terminal, if the command has one.
    Running,
    /// The sandbox is fine, but `execve` failed with this `errno`.
    CannotExecute(i32),
    Suspended,
    /// From a [`Builtin`](crate::Builtin), with any descriptors of its choice.
    Question(Vec<u8>),
    /// The command has ended, and no other process is left.
    Ended {
        exit: Exit,
        /// Whether any had to be killed for that.
        left_processes: bool,
        cpu_ms: u64,
        largest_process_bytes: u64,
    },
    /// Set-up went wrong. This is never confused with an exit code.
    Failed(Error),
}

/// What init has done, in its own words.
#[derive(Debug, Serialize, Deserialize)]
pub struct Enforced {
    pub layers: Vec<Layer>,
    pub landlock_abi: u32,
    /// Why a cache shows nothing of its lower layers, if one does not.
    pub cache_trouble: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Layer {
    Namespaces,
    Landlock,
    Seccomp,
    Cgroup,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

/// An end that blocks. An event loop uses [`Frame`] and [`receive`] instead.
pub struct Channel(pub UnixStream);

impl Channel {
    pub fn send(&self, message: &impl Serialize, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        Frame::new(message, descriptors)?.send(self)
    }

    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        receive(self)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A message on its way.
pub struct Frame<'a> {
    bytes: Vec<u8>,
    sent: usize,
    descriptors: &'a [BorrowedFd<'a>],
}

impl<'a> Frame<'a> {
    pub fn new(message: &impl Serialize, descriptors: &'a [BorrowedFd<'a>]) -> io::Result<Self> {
        let mut bytes = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
        let length = u32::try_from(bytes.len() - 4).map_err(io::Error::other)?;
        bytes[..4].copy_from_slice(&length.to_ne_bytes());
        Ok(Self {
            bytes,
            sent: 0,
            descriptors,
        })
    }

    /// After `WouldBlock`, another call goes on from where this one stopped.
    pub fn send(&mut self, stream: impl AsFd) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        while self.sent < self.bytes.len() {
            let mut control = SendAncillaryBuffer::new(&mut space);
            if self.sent == 0
                && !self.descriptors.is_empty()
                && !control.push(SendAncillaryMessage::ScmRights(self.descriptors))
            {
                return Err(io::Error::other("too many descriptors for one message"));
            }
            let data = [IoSlice::new(&self.bytes[self.sent..])];
            self.sent += rustix::io::retry_on_intr(|| {
                rustix::net::sendmsg(&stream, &data, &mut control, SendFlags::NOSIGNAL)
            })?;
        }
        Ok(())
    }
}

/// On a socket that does not block, only an [`Event`] is sure to be there whole.
pub fn receive<T: DeserializeOwned>(stream: impl AsFd) -> io::Result<(T, Vec<OwnedFd>)> {
    let socket = SockRef::from(&stream);
    let mut stream = &*socket;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut length = [0; 4];
    let header = rustix::io::retry_on_intr(|| {
        rustix::net::recvmsg(
            stream,
            &mut [IoSliceMut::new(&mut length)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )
    })?;
    if header.flags.contains(ReturnFlags::CTRUNC) {
        return Err(rustix::io::Errno::MFILE.into());
    }
    stream.read_exact(&mut length[header.bytes..])?;

    let mut descriptors = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            descriptors.extend(rights);
        }
    }
    let mut body = vec![0; u32::from_ne_bytes(length) as usize];
    stream.read_exact(&mut body)?;
    Ok((
        postcard::from_bytes(&body).map_err(io::Error::other)?,
        descriptors,
    ))
}
