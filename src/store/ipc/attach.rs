//! The socket over which a command of the operator's gets the terminal of another process's job.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};

use super::control::{ControlMessage, ServerId};
use crate::api::{Context, JobId, Result};
use crate::store::Store;

impl Store {
    pub fn ask_for_terminal(&self, server: ServerId, job: JobId) -> Result<UnixStream> {
        let step = format_args!("attach to {job}");
        let number = getrandom::u64().cannot(step)?;
        let _removal = self.receipt(number);
        let listener = self.at_socket(number, UnixListener::bind).cannot(step)?;
        self.request(server, ControlMessage::Attach, &(job, number))?;
        Ok(listener.accept().cannot(step)?.0)
    }

    /// The other side of that.
    pub fn connect_terminal(&self, number: u64) -> io::Result<tokio::net::UnixStream> {
        let socket = self.at_socket(number, UnixStream::connect)?;
        socket.set_nonblocking(true)?;
        tokio::net::UnixStream::from_std(socket)
    }

    /// By a short way, since a socket's path has at most 107 bytes.
    fn at_socket<T>(&self, number: u64, act: fn(String) -> io::Result<T>) -> io::Result<T> {
        let folder = File::open(self.folder.join("servers"))?;
        act(format!(
            "/proc/self/fd/{}/receipt-{number}",
            folder.as_raw_fd()
        ))
    }
}
