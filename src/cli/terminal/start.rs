//! Starts a program on this process's streams, in a sandbox that it has launched.

use std::io;
use std::io::{IsTerminal, PipeReader};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::FileType;

use super::screen::{Screen, Tee};
use crate::plan::{Attach, Plan, Program};
use crate::sandbox::{Child, Launched, Unconfined};
use crate::wire::{Code, Context, Result};

/// Which of the command's output cordon gets to see.
pub enum Watch {
    Nothing,
    /// The end of standard output goes to this screen.
    Output(Screen),
    /// The end of standard error is read for denials.
    Errors,
    /// Both go into the result instead of being passed on.
    Capture,
}

/// A program that is on its way. [`Foreground::run`](super::Foreground::run) comes next.
pub struct Started {
    pub(super) launched: Launched,
    pub(super) attached: [Attach; 3],
    pub(super) watch: Watch,
    pub(super) screen: Screen,
    pub(super) tee: Option<Tee>,
    /// Standard output and error, for [`Watch::Capture`].
    pub(super) capture: Option<(PipeReader, PipeReader)>,
}

impl Started {
    /// Blocks while the sandbox is built, and needs no event loop.
    pub fn new(init: Unconfined, child: &Child, plan: &Plan, program: Program, watch: Watch) -> Result<Self> {
        let (stdin, stdout, stderr) = (io::stdin(), io::stdout(), io::stderr());
        let mut streams = [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()];
        let init = init.instruct(child, plan, streams)?;

        let capture = matches!(watch, Watch::Capture)
            .then(|| io::Result::Ok((io::pipe()?, io::pipe()?)))
            .transpose()
            .cannot("make a pipe")?;
        if let Some(((_, out), (_, err))) = &capture {
            (streams[1], streams[2]) = (out.as_fd(), err.as_fd());
        }
        let attached = [attachment(streams[0])?, attachment(streams[1])?, attachment(streams[2])?];

        let (screen, watched) = match &watch {
            Watch::Output(screen) => (screen.clone(), Some(1)),
            other => (Screen::default(), matches!(other, Watch::Errors).then_some(2)),
        };
        let watched = watched.filter(|index| attached[*index] == Attach::Directly).map(|index| streams[index]);
        let tee = watched.map(|stream| screen.tee(stream)).transpose().cannot("make a pipe")?;
        if let Some((tee, watched)) = tee.as_ref().zip(watched) {
            // Two streams that go to one place share the pipe, which keeps their order.
            streams[1..]
                .iter_mut()
                .filter(|stream| is_same_file(**stream, watched))
                .for_each(|stream| *stream = tee.pipe.as_fd());
        }

        let launched = init.start(Program { streams: attached, ..program }, streams)?;
        Ok(Self { launched, attached, watch, screen, tee, capture: capture.map(|((out, _), (err, _))| (out, err)) })
    }
}

/// How one of this process's standard streams is to reach the command.
fn attachment(stream: BorrowedFd<'_>) -> Result<Attach> {
    let stat = rustix::fs::fstat(stream).cannot("inspect a standard stream")?;
    match FileType::from_raw_mode(stat.st_mode) {
        FileType::Directory => {
            Err(Code::InvalidArgument.because("a standard stream is a folder, which would lead out of the sandbox"))
        }
        FileType::CharacterDevice if stream.is_terminal() => Ok(Attach::Terminal),
        FileType::CharacterDevice if stat.st_rdev == rustix::fs::makedev(1, 3) => Ok(Attach::Null),
        _ => Ok(Attach::Directly),
    }
}

fn is_same_file(one: BorrowedFd<'_>, other: BorrowedFd<'_>) -> bool {
    let identity = |stream| rustix::fs::fstat(stream).map(|stat| (stat.st_dev, stat.st_ino));
    identity(one) == identity(other)
}
