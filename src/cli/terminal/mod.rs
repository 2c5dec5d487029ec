//! Makes a sandboxed program behave like one that the shell started: signals, job control, the terminal.

mod relay;
mod screen;

use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::task::Poll;
use std::time::Duration;

use nix::sys::signal::{Signal, raise};
use rustix::fs::FileType;
use tokio::signal::unix::{self, SignalKind};

use crate::broker::{Excerpt, Execution, Outfit, sleep_for};
use crate::plan::{Attach, Program};
use crate::policy::Hindsight;
use crate::sandbox::{Change, Child, Exit, Instructed, StartError, Unconfined, Whom};
use crate::wire::{Code, Context, Result, Run, State};
use relay::Relay;
pub use screen::Screen;

const HANDLED: [Signal; 9] = [
    Signal::SIGINT,
    Signal::SIGTERM,
    Signal::SIGHUP,
    Signal::SIGQUIT,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGTSTP,
    Signal::SIGCONT,
    Signal::SIGWINCH,
];

/// Sends `init` its plan.
pub fn instruct(init: Unconfined, child: &Child, outfit: &Outfit<'_>) -> Result<Instructed> {
    init.instruct(child, &outfit.planned.plan, [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()])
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

/// Catches signals from its creation on, so that none ends this process with the terminal raw.
pub struct Foreground(Vec<(Signal, unix::Signal)>);

impl Foreground {
    pub fn new() -> Result<Self> {
        // Under nohup, or in a script's background, the caller has asked for some signals to be ignored.
        let ignored = ignored_signals();
        let wanted = HANDLED
            .into_iter()
            .filter(|signal| ignored & (1 << (*signal as u32 - 1)) == 0 || *signal == Signal::SIGTERM);
        let listen = |signal| Ok((signal, unix::signal(SignalKind::from_raw(signal as i32)).cannot("handle signals")?));
        wanted.map(listen).collect::<Result<_>>().map(Self)
    }

    /// Runs `program` on this process's streams, in a sandbox that it has launched.
    pub async fn run(
        self,
        init: Instructed,
        outfit: Outfit<'_>,
        program: Program,
        watch: Watch,
        timeout: Option<Duration>,
    ) -> Result<(Run, Exit), StartError> {
        let (stdin, stdout, stderr) = (io::stdin(), io::stdout(), io::stderr());
        let (hindsight, mut streams) =
            (Hindsight::new(&outfit.planned, outfit.profile), [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()]);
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

        let (execution, terminal) =
            Execution::of_child(init, outfit, Program { streams: attached, ..program }, streams).await?;
        let attendance = self.attend(execution, terminal.map(|master| (master, screen.clone())), attached, timeout);
        let ((mut run, exit), errors) = match capture.map(|((out, _), (err, _))| (out, err)) {
            Some((out, err)) => {
                let (outcome, out, err) =
                    tokio::join!(attendance, Excerpt::of_pipe(out.into()), Excerpt::of_pipe(err.into()));
                let ((mut run, exit), err) = (outcome?, err.cannot("read the output")?);
                Excerpt::fill(&mut run, &out.cannot("read the output")?, &err);
                ((run, exit), err.text())
            }
            None => {
                let outcome = attendance.await?;
                tee.into_iter().for_each(screen::Tee::finish);
                (outcome, if matches!(watch, Watch::Errors) { screen.text() } else { String::new() })
            }
        };
        run.denials.extend(hindsight.denials(&errors));
        Ok((run, exit))
    }

    /// Stays with the command until it ends. `terminal` is the master side of its terminal.
    async fn attend(
        mut self,
        execution: Execution,
        terminal: Option<(OwnedFd, Screen)>,
        attached: [Attach; 3],
        timeout: Option<Duration>,
    ) -> Result<(Run, Exit)> {
        let relay = terminal
            .map(|(master, screen)| Relay::start(master, attached, screen))
            .transpose()
            .cannot("relay the terminal")?;
        let mut deadline = std::pin::pin!(sleep_for(timeout));
        // Without a terminal or a request, a command that stops itself must not be able to stop cordon.
        let mut may_suspend = relay.is_some();
        let (ending, stopped_as) = loop {
            tokio::select! {
                change = execution.sandbox.changed() => match change {
                    Change::Ended(ending) => break (ending, None),
                    Change::Suspended if may_suspend => {
                        suspend(&execution, relay.as_ref());
                        may_suspend = relay.is_some();
                    }
                    Change::Suspended => {}
                },
                () = &mut deadline => break (execution.stop(Signal::SIGTERM).await, Some(State::TimedOut)),
                signal = self.next_signal() => match signal {
                    Signal::SIGINT | Signal::SIGTERM | Signal::SIGHUP => break (execution.stop(signal).await, Some(State::Cancelled)),
                    Signal::SIGWINCH | Signal::SIGCONT => relay.iter().for_each(Relay::refresh),
                    _ => {
                        may_suspend |= signal == Signal::SIGTSTP;
                        execution.sandbox.signal(signal, Whom::Command);
                    }
                },
            }
        };
        drop(relay);
        Ok((execution.conclude(&ending, stopped_as).await.0, ending.exit))
    }

    async fn next_signal(&mut self) -> Signal {
        std::future::poll_fn(|context| {
            let ready =
                self.0.iter_mut().find_map(|(signal, stream)| stream.poll_recv(context).is_ready().then_some(*signal));
            ready.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

/// Stops this process as the command has stopped, and returns when the shell continues it.
fn suspend(execution: &Execution, relay: Option<&Relay>) {
    // Nothing may run on while nobody watches the time-out.
    execution.sandbox.signal(Signal::SIGSTOP, Whom::Everyone);
    relay.inspect(|relay| relay.restore());
    let _ = raise(Signal::SIGSTOP);
    relay.inspect(|relay| relay.refresh());
    execution.sandbox.signal(Signal::SIGCONT, Whom::Everyone);
}

fn is_same_file(one: BorrowedFd<'_>, other: BorrowedFd<'_>) -> bool {
    let identity = |stream| rustix::fs::fstat(stream).map(|stat| (stat.st_dev, stat.st_ino));
    identity(one) == identity(other)
}

fn ignored_signals() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok()).unwrap_or(0)
}
