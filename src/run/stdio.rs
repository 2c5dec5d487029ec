//! A command's three streams. Pipes rather than sockets, so that it can open `/dev/stdout`.
//!
//! Also the short runs that are no job and whose output is simply collected: file operations, and
//! cordon's helpers.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe::{Receiver, Sender};

use super::excerpt::Excerpt;
use super::runner::Runner;
use super::spec::{PlannedRun, RunSpec};
use super::supervise::{Failure, Supervisor};
use crate::api::text::abridged;
use crate::api::{Code, Context, Result, Run, State};
use crate::net::Traffic;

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
            let input = io::pipe()?;
            let output = io::pipe()?;
            let errors = io::pipe()?;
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

/// More than the largest file that can be edited.
const MAX_COLLECTED_BYTES: u64 = 80 << 20;

/// What a short run gets, and how long.
#[derive(Clone, Copy)]
pub struct ShortRun<'a> {
    pub timeout: Duration,
    pub input: &'a [u8],
    /// Takes standard output, which is otherwise collected.
    pub output: Option<&'a File>,
}

pub struct CommandOutput {
    pub run: Run,
    pub traffic: Traffic,
    pub stdout: Vec<u8>,
    /// Its start and end.
    pub stderr: String,
}

impl ShortRun<'_> {
    pub fn within(timeout: Duration) -> Self {
        Self {
            timeout,
            input: &[],
            output: None,
        }
    }

    /// `name` is what an error calls the work. Dropping the future ends the run.
    pub async fn collect(
        self,
        runner: &Arc<Runner>,
        run: PlannedRun,
        name: &str,
    ) -> Result<CommandOutput> {
        self.collect_with(runner, run, name, None).await
    }

    /// `data` takes the place of standard input. It is closed here once the run has it.
    pub async fn collect_with(
        self,
        runner: &Arc<Runner>,
        run: PlannedRun,
        name: &str,
        data: Option<OwnedFd>,
    ) -> Result<CommandOutput> {
        let too_slow =
            || Code::Unavailable.because(format_args!("{name} took more than {:?}", self.timeout));
        let Pipes {
            mut stdin,
            stdout,
            stderr,
            inside,
        } = Pipes::new()?;
        let streams = [
            data.as_ref().unwrap_or(&inside[0]).as_fd(),
            self.output.map_or(inside[1].as_fd(), AsFd::as_fd),
            inside[2].as_fd(),
        ];
        let mut supervisor = Supervisor::new(Some(self.timeout));
        let running =
            supervisor
                .start(runner, run, streams)
                .await
                .map_err(|failure| match failure {
                    Failure::Stopped(_) => too_slow(),
                    Failure::Start(error) => error.explain(name),
                })?;
        drop((inside, data));

        let mut collected = Vec::new();
        // A command need not read its input, and a broken pipe is how that shows.
        let write = async move { drop(stdin.write_all(self.input).await) };
        let read = async {
            stdout
                .take(MAX_COLLECTED_BYTES)
                .read_to_end(&mut collected)
                .await
        };
        let (outcome, (), read, errors) = tokio::join!(
            supervisor.supervise(running, |_, _| ()),
            write,
            read,
            Excerpt::of_receiver(stderr)
        );
        read.cannot(format_args!("read what {name} says"))?;
        if outcome.run.state == State::TimedOut {
            return Err(too_slow());
        }
        Ok(CommandOutput {
            run: outcome.run,
            traffic: outcome.traffic,
            stdout: collected,
            stderr: errors.text(),
        })
    }

    /// Plans and runs `spec`. Any exit code but 0 is an error, which quotes the command's own.
    pub async fn succeed(self, runner: &Arc<Runner>, spec: RunSpec) -> Result<CommandOutput> {
        let name = spec.name();
        let output = self.collect(runner, spec.plan().await?, &name).await?;
        if output.run.exit_code != Some(0) {
            return Err(Code::Unavailable.because(format_args!(
                "{name} failed: {}",
                abridged(output.stderr.trim(), 500)
            )));
        }
        Ok(output)
    }
}
