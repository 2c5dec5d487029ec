//! A command's three streams. Pipes rather than sockets, so that it can open `/dev/stdout`.

use std::io;
use std::os::fd::OwnedFd;

use tokio::net::unix::pipe::{Receiver, Sender};

use crate::wire::{Context, Result};

pub struct Pipes {
    pub stdin: Sender,
    pub stdout: Receiver,
    pub stderr: Receiver,
    /// The command's ends. No stream ends before these are dropped.
    pub inside: [OwnedFd; 3],
}

impl Pipes {
    pub fn new() -> Result<Self> {
        let make = || {
            let (input, output, errors) = (io::pipe()?, io::pipe()?, io::pipe()?);
            io::Result::Ok(Self {
                stdin: Sender::from_owned_fd(input.1.into())?,
                stdout: Receiver::from_owned_fd(output.0.into())?,
                stderr: Receiver::from_owned_fd(errors.0.into())?,
                inside: [input.0.into(), output.1.into(), errors.1.into()],
            })
        };
        make().cannot("make pipes for the command")
    }
}
