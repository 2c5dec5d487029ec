//! How this process's standard streams reach a command, and what cordon sees of them on the way.

use std::io;
use std::io::{IsTerminal, PipeReader, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd};

use cordon_sandbox::plan::Attach;
use rustix::fs::FileType;
use rustix::stdio;

use super::screen::{Screen, Tee};
use crate::api::{Code, Context, Result};
use crate::run::Excerpt;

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

pub struct Streams {
    pub attached: [Attach; 3],
    /// Has the end of what is watched, also if that goes to a terminal.
    pub screen: Screen,
    reads_errors: bool,
    /// Each with this process's stream that it leads to.
    tees: Vec<(Tee, BorrowedFd<'static>)>,
    /// For standard output and error, under [`Watch::Capture`].
    pipes: Option<[(PipeReader, PipeWriter); 2]>,
}

impl Streams {
    /// A run that `may_serve` has its standard output read for errors too, since servers log there.
    pub fn new(watch: Watch, may_serve: bool) -> Result<Self> {
        let mut attached = [
            attachment(stdio::stdin())?,
            attachment(stdio::stdout())?,
            attachment(stdio::stderr())?,
        ];
        let [_, output, errors] = attached;
        let mut pipes = None;
        let mut screen = Screen::default();
        let mut watched = Vec::new();
        match &watch {
            Watch::Nothing => {}
            Watch::Output(given) => {
                screen = given.clone();
                watched.push((stdio::stdout(), output));
            }
            Watch::Errors => {
                watched.push((stdio::stderr(), errors));
                watched.extend(may_serve.then_some((stdio::stdout(), output)));
            }
            Watch::Capture => {
                let pipe = || io::pipe().cannot("make a pipe");
                pipes = Some([pipe()?, pipe()?]);
                attached[1..].fill(Attach::Directly);
            }
        }
        let mut tees = Vec::new();
        for (stream, _) in watched
            .into_iter()
            .filter(|(_, attach)| *attach == Attach::Directly)
        {
            tees.push((screen.tee(stream).cannot("make a pipe")?, stream));
        }
        Ok(Self {
            attached,
            screen,
            reads_errors: matches!(watch, Watch::Errors),
            tees,
            pipes,
        })
    }

    pub fn for_command(&self) -> [BorrowedFd<'_>; 3] {
        if let Some([(_, output), (_, errors)]) = &self.pipes {
            return [stdio::stdin(), output.as_fd(), errors.as_fd()];
        }
        // Two streams that go to one place share the pipe, which keeps their order.
        let route = |stream: BorrowedFd<'static>| {
            let tee = self
                .tees
                .iter()
                .find(|(_, watched)| is_same_file(stream, *watched));
            tee.map_or(stream, |(tee, _)| tee.pipe.as_fd())
        };
        [
            stdio::stdin(),
            route(stdio::stdout()),
            route(stdio::stderr()),
        ]
    }

    /// Reads standard output and error to their end, if they are captured. The command must have
    /// started.
    pub async fn capture(&mut self) -> Result<Option<(Excerpt, Excerpt)>> {
        let Some(pipes) = self.pipes.take() else {
            return Ok(None);
        };
        let [output, errors] = pipes.map(|(reader, _)| Excerpt::of_pipe(reader.into()));
        tokio::try_join!(output, errors)
            .map(Some)
            .cannot("read the output")
    }

    /// Waits for the last of the output. Returns the end of the error output, if that is watched.
    pub fn finish(self) -> String {
        self.tees.into_iter().for_each(|(tee, _)| tee.finish());
        if self.reads_errors {
            self.screen.text()
        } else {
            String::new()
        }
    }
}

/// How one of this process's standard streams is to reach the command.
fn attachment(stream: BorrowedFd<'_>) -> Result<Attach> {
    let stat = rustix::fs::fstat(stream).cannot("inspect a standard stream")?;
    match FileType::from_raw_mode(stat.st_mode) {
        FileType::Directory => Err(Code::InvalidArgument
            .because("a standard stream is a folder, which would lead out of the sandbox")),
        FileType::CharacterDevice if stream.is_terminal() => Ok(Attach::Terminal),
        FileType::CharacterDevice if stat.st_rdev == rustix::fs::makedev(1, 3) => Ok(Attach::Null),
        _ => Ok(Attach::Directly),
    }
}

fn is_same_file(one: BorrowedFd<'_>, other: BorrowedFd<'_>) -> bool {
    let identity = |stream| rustix::fs::fstat(stream).map(|stat| (stat.st_dev, stat.st_ino));
    identity(one) == identity(other)
}
