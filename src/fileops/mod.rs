//! The file operations that init runs once it is confined.
//!
//! The kernel decides what they can reach. They only see to it that no link is followed, that
//! nothing blocks, and that a write is whole or absent.

mod edit;
mod encoding;
mod list;
mod processes;
mod read;
mod search;
mod skipped;
mod write;

use std::fs::File;
use std::io;
use std::io::Write;
use std::path::Path;

use cordon_sandbox::open_no_follow;
pub use read::{PAGE_BYTES, fitting};
use rustix::fs::{CWD, OFlags};
use serde::Serialize;

use crate::api::files::{FileAction, FileOp};
use crate::api::{Cause, Code, Context, Result};

/// Gives a new file the attributes of the old one whose place it is to take, and a mode.
pub type Inherit<'a> = &'a dyn Fn(&File, &File, u32) -> Result<()>;

/// Carries out `op` and writes a `Result` of its answer to `output`. A transfer's bytes go through
/// `data`.
pub fn run(op: &FileOp, data: File, output: impl Write, inherit: Inherit<'_>) -> io::Result<()> {
    let path = &op.path;
    match &op.action {
        FileAction::Read(reading) => answer(output, read::page(path, *reading)),
        FileAction::Search(search) => answer(output, search::run(path, search)),
        FileAction::Send => answer(output, read::send(path, data)),
        FileAction::Receive => answer(output, write::receive(path, data, inherit)),
        FileAction::Load => answer(output, read::whole(path)),
        FileAction::Tail => answer(output, read::tail(path)),
        FileAction::Processes { broker } => answer(output, processes::list(path, *broker)),
        FileAction::List { offset } => answer(output, list::folder(path, *offset)),
        FileAction::Stat => answer(output, list::stat(path)),
        FileAction::Write {
            content,
            is_text,
            mode,
            permissions,
        } => {
            let store = || {
                let folder = write::Folder::lock(path, true, inherit)?;
                if *is_text {
                    encoding::admit_text(path, content, *mode)?;
                }
                folder.store(&content[..], *mode, *permissions)
            };
            answer(output, store())
        }
        FileAction::Edit { old, new, all } => {
            answer(output, edit::run(path, old, new, *all, inherit))
        }
    }
}

fn answer(mut output: impl Write, result: Result<impl Serialize>) -> io::Result<()> {
    output.write_all(&postcard::to_stdvec(&result).map_err(io::Error::other)?)
}

/// Opens `path` unless a link is on the way. `NONBLOCK` keeps a FIFO from stalling the open.
fn open(path: &Path, flags: OFlags) -> io::Result<File> {
    open_no_follow(CWD, path, flags)
}

fn require_regular(file: &File, path: &Path) -> Result<std::fs::Metadata> {
    let name = path.display();
    let metadata = file.metadata().cannot(format_args!("inspect {name}"))?;
    if metadata.is_dir() {
        Err(Code::InvalidArgument
            .because(format_args!("{name} is a folder"))
            .fix("use file_list")
            .caused_by(Cause::Os(libc::EISDIR)))
    } else if !metadata.is_file() {
        Err(Code::InvalidArgument.because(format_args!(
            "{name} is not a regular file but a FIFO, socket or device"
        )))
    } else {
        Ok(metadata)
    }
}
