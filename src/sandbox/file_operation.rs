//! A file operation as init's built-in work, and the supervisor's part in it.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use cordon_sandbox::Supervisor;
use cordon_sandbox::plan::Command;

use crate::api::files::FileOp;
use crate::api::{Context, Result};
use crate::attributes::Attributes;
use crate::fileops;

pub fn file_command(operation: &FileOp) -> Result<Command> {
    let request = encode(operation).cannot("send the file operation")?;
    Ok(Command::Builtin(request))
}

/// Runs in init, once that is confined.
pub fn run(request: &[u8], streams: [File; 3], supervisor: &Supervisor<'_>) -> io::Result<()> {
    let [data, output, _] = streams;
    // Only the supervisor can name a user or a group that the sandbox does not map.
    let inherit = |old: &File, new: &File, mode: u32| {
        encode(&mode)
            .and_then(|question| supervisor.ask(question, &[old.as_fd(), new.as_fd()]))
            .and_then(|answer| decode(&answer))
            .cannot("reach the supervisor")?
    };
    fileops::run(&decode(request)?, data, output, &inherit)
}

/// A file, and the new one that is to take its place with its attributes and this mode.
pub struct Replacement {
    old: File,
    new: File,
    mode: u32,
}

impl Replacement {
    pub(super) fn asked(question: &[u8], files: Vec<OwnedFd>) -> Option<Self> {
        let [old, new] = <[_; 2]>::try_from(files).ok()?.map(File::from);
        let mode = decode(question).ok()?;
        Some(Self { old, new, mode })
    }

    /// Returns the answer for init.
    pub(super) fn copy_attributes(self) -> Vec<u8> {
        let copied = Attributes::of(&self.old).and_then(|old| old.give_to(&self.new, self.mode));
        // An empty answer is an error too.
        encode(&copied.cannot("replace the file")).unwrap_or_default()
    }
}

fn encode(value: &impl serde::Serialize) -> io::Result<Vec<u8>> {
    postcard::to_stdvec(value).map_err(io::Error::other)
}

fn decode<T: serde::de::DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    postcard::from_bytes(bytes).map_err(io::Error::other)
}
