//! Makes a sandboxed program behave like one that the shell started: signals, job control, the terminal.

mod relay;
mod screen;
mod start;

use std::os::fd::OwnedFd;
use std::task::Poll;
use std::time::Duration;

use nix::sys::signal::{SigSet, SigmaskHow, Signal, raise};
use relay::Relay;
pub use screen::Screen;
pub use start::{Started, Watch};
use tokio::signal::unix;
use tokio::signal::unix::SignalKind;

use crate::broker::{Excerpt, Execution, Outfit, sleep_for};
use crate::plan::Attach;
use crate::policy::Hindsight;
use crate::sandbox::{Change, Exit, StartError, Whom};
use crate::wire::{Context, Result, Run, State};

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

/// Keeps the signals that a [`Foreground`] handles waiting, in a process that has no other thread yet.
pub struct HeldSignals(SigSet);

impl HeldSignals {
    pub fn new() -> Result<Self> {
        SigSet::from_iter(HANDLED).thread_swap_mask(SigmaskHow::SIG_BLOCK).map(Self).cannot("hold signals back")
    }
}

impl Drop for HeldSignals {
    fn drop(&mut self) {
        let _ = self.0.thread_set_mask();
    }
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

    /// Sees a program through to its end.
    pub async fn run(
        self,
        Started { launched, attached, watch, screen, tee, capture }: Started,
        outfit: Outfit<'_>,
        timeout: Option<Duration>,
    ) -> Result<(Run, Exit), StartError> {
        let hindsight = Hindsight::new(&outfit.planned, outfit.profile);
        let (execution, terminal) = Execution::of_child(launched, outfit).await?;
        let attendance = self.attend(execution, terminal.map(|master| (master, screen.clone())), attached, timeout);
        let ((mut run, exit), errors) = match capture {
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
        let mut outgrown = Box::pin(execution.outgrows_disk());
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
                () = &mut outgrown => break (execution.stop(Signal::SIGKILL).await, Some(State::Killed)),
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
        drop((relay, outgrown));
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

fn ignored_signals() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok()).unwrap_or(0)
}
