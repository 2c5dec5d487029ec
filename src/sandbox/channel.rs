//! The supervisor's end of a channel to init or the launcher, on the event loop.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use cordon_sandbox::channel::{Event, Frame, receive};
use serde::Serialize;
use tokio::io::Interest;
use tokio::net::UnixStream;

pub struct AsyncChannel(UnixStream);

impl AsyncChannel {
    pub fn new(stream: std::os::unix::net::UnixStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        UnixStream::from_std(stream).map(Self)
    }

    pub async fn send(
        &self,
        message: &impl Serialize,
        descriptors: &[BorrowedFd<'_>],
    ) -> io::Result<()> {
        let mut frame = Frame::new(message, descriptors)?;
        let mut send = || frame.send(&self.0);
        // Trying first saves a turn of the event loop on a new socket.
        match send() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.0.async_io(Interest::WRITABLE, send).await
            }
            other => other,
        }
    }

    /// Sends a short message, unless the other side has stopped reading.
    pub fn try_send(&self, message: &impl Serialize) -> io::Result<()> {
        Frame::new(message, &[])?.send(&self.0)
    }

    /// Safe to cancel, since an event is read in one go.
    pub async fn receive(&self) -> io::Result<(Event, Vec<OwnedFd>)> {
        let receive = || receive(&self.0);
        self.0.async_io(Interest::READABLE, receive).await
    }
}
