//! Short runs that are cordon's own and no job: an agent's `--version`, git's part in a review.

use std::fs::File;
use std::os::fd::AsFd;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::pipes::Pipes;
use super::{Broker, Excerpt};
use crate::plan::{Command, Plan, Program};
use crate::sandbox::{Change, Exit};
use crate::wire::{Code, Context, Result};

const MAX_OUTPUT_BYTES: u64 = 64 << 20;

pub struct Helper<'a> {
    /// Nobody serves its proxy, so it has no network.
    pub plan: &'a Plan,
    pub program: Program,
    pub input: &'a [u8],
    /// Takes standard output, which is otherwise returned.
    pub output: Option<&'a File>,
    pub patience: Duration,
}

pub struct Said {
    pub succeeded: bool,
    pub output: Vec<u8>,
    pub errors: String,
}

impl Broker {
    pub(super) async fn run_helper(
        &self,
        Helper { plan, program, input, output, patience }: Helper<'_>,
    ) -> Result<Said> {
        let name = program.name.to_string_lossy().into_owned();

        let work = async {
            let (sandbox, _) = self.launcher.launch(&plan.limits)?.confine(plan).await?;
            let Pipes { stdin: mut feed, stdout: out, stderr: err, inside } = Pipes::new()?;
            let streams = [inside[0].as_fd(), output.map_or(inside[1].as_fd(), AsFd::as_fd), inside[2].as_fd()];
            sandbox.start(Command::Program(program), streams).await.map_err(|error| error.explain(&name))?;
            drop(inside);

            let mut output = Vec::new();
            let read = async { out.take(MAX_OUTPUT_BYTES).read_to_end(&mut output).await };
            let write = async move { drop(feed.write_all(input).await) };
            let ((), read, errors) = tokio::join!(write, read, Excerpt::of_receiver(err));
            read.cannot(format_args!("read what {name} says"))?;
            let succeeded = matches!(sandbox.changed().await, Change::Ended(ending) if ending.exit == Exit::Code(0));
            if plan.has_overlay() {
                sandbox.destroy().await;
            }
            Ok(Said { succeeded, output, errors: errors.text() })
        };
        let late = |_| Err(Code::Unavailable.because(format_args!("{name} took more than {patience:?}")));
        tokio::time::timeout(patience, work).await.unwrap_or_else(late)
    }
}
