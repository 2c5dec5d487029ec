//! The caller's own code, which a confined init runs in place of a program.

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;

use crate::channel::{Channel, Event, InitRequest};

/// Gets the bytes of a [`Command::Builtin`](crate::plan::Command::Builtin), and the three standard
/// streams that came with it.
pub type Builtin = fn(&[u8], [File; 3], &Supervisor<'_>) -> io::Result<()>;

/// Does for a [`Builtin`] what can't be done from inside.
pub struct Supervisor<'a>(pub(crate) &'a Channel);

impl Supervisor<'_> {
    /// Sends an [`Event::Question`], and waits for its answer.
    pub fn ask(&self, question: Vec<u8>, descriptors: &[BorrowedFd<'_>]) -> io::Result<Vec<u8>> {
        self.0.send(&Event::Question(question), descriptors)?;
        match self.0.receive()? {
            (InitRequest::Answer(answer), _) => Ok(answer),
            _ => Err(io::Error::other("a request came in place of the answer")),
        }
    }
}
