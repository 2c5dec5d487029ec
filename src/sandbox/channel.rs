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
use tokio::io::Interest;

use super::cgroup::Cgroup;
use super::sys::Watched;
use crate::plan::{CacheLayers, Command, Overlay, Plan};
use crate::wire::{Code, Error, Layer, any_path};

/// The kernel's own limit for one message.
const MAX_DESCRIPTORS: usize = 253;

/// From the supervisor to init: `Confine`, `Run`, and then any number of signals.
#[derive(Serialize, Deserialize)]
pub enum InitRequest {
    /// The cgroup has its limits by now. Comes with the shared mounts, and then with any streams
    /// that the command may open again.
    Confine(SetUp),
    /// Instead of all the others: makes this init a keeper.
    Keep(Vec<Overlay>),
    /// Comes with standard input, output and error.
    Run(Command),
    Signal(i32, SignalTarget),
    /// The answer to [`Event::Replacing`].
    AttributesCopied(Result<(), Error>),
}

#[derive(Serialize, Deserialize)]
pub struct SetUp {
    pub plan: Plan,
    pub caches: CacheLayers,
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

pub fn out_of_turn() -> Error {
    Code::Internal.because("init got a request out of turn")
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
    /// A keeper's answer to a request for copies of its mounts. Comes with them.
    Mounts,
    /// The answer to a request for sockets. Comes with them.
    Sockets,
    /// Comes with the master side of the terminal, if the command has one.
    Running,
    /// The sandbox is fine, but `execve` failed with this `errno`.
    CannotExecute(i32),
    Suspended,
    /// Comes with a file and the new one that is to take its place, which needs its attributes and
    /// this mode.
    Replacing {
        mode: u32,
    },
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(i32),
    Signal(i32),
}

/// The blocking end, for the launcher and init.
pub struct Channel(pub UnixStream);

impl Channel {
    pub fn send(&self, message: &impl Serialize, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let frame = encode(message)?;
        let mut sent = 0;
        while sent < frame.len() {
            sent += send_from(&self.0, &frame, sent, descriptors)?;
        }
        Ok(())
    }

    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        receive(&self.0)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The supervisor's end.
pub struct AsyncChannel(Watched<UnixStream>);

impl AsyncChannel {
    pub fn new(stream: UnixStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Watched::new(stream).map(Self)
    }

    pub async fn send(
        &self,
        message: &impl Serialize,
        descriptors: &[BorrowedFd<'_>],
    ) -> io::Result<()> {
        let frame = encode(message)?;
        let mut sent = 0;
        while sent < frame.len() {
            let send = |stream: &UnixStream| send_from(stream, &frame, sent, descriptors);
            // Trying first saves a turn of the event loop on a new socket.
            sent += match send(self.0.get_ref()) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.0.async_io(Interest::WRITABLE, send).await?
                }
                other => other?,
            };
        }
        Ok(())
    }

    /// Sends a short message, unless the other side has stopped reading.
    pub fn try_send(&self, message: &impl Serialize) -> io::Result<()> {
        send_from(self.0.get_ref(), &encode(message)?, 0, &[]).map(drop)
    }

    /// Safe to cancel, since an event is read in one go.
    pub async fn receive(&self) -> io::Result<(Event, Vec<OwnedFd>)> {
        self.0.async_io(Interest::READABLE, receive).await
    }
}

fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
    let length = u32::try_from(frame.len() - 4).map_err(io::Error::other)?;
    frame[..4].copy_from_slice(&length.to_ne_bytes());
    Ok(frame)
}

fn send_from(
    stream: &UnixStream,
    frame: &[u8],
    start: usize,
    descriptors: &[BorrowedFd<'_>],
) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if start == 0
        && !descriptors.is_empty()
        && !control.push(SendAncillaryMessage::ScmRights(descriptors))
    {
        return Err(io::Error::other("too many descriptors for one message"));
    }
    let data = [IoSlice::new(&frame[start..])];
    Ok(rustix::io::retry_on_intr(|| {
        rustix::net::sendmsg(stream, &data, &mut control, SendFlags::NOSIGNAL)
    })?)
}

fn receive<T: DeserializeOwned>(mut stream: &UnixStream) -> io::Result<(T, Vec<OwnedFd>)> {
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
