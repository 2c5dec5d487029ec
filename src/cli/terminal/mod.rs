//! Makes a sandboxed program behave like one that the shell started: signals, job control, the
//! terminal.

mod attach;
mod questions;
mod relay;
mod screen;
mod streams;

use std::cell::{Cell, OnceCell};
use std::sync::Arc;
use std::task::Poll;

pub use attach::attach;
use nix::sys::signal::{Signal, raise};
use procfs_core::FromRead;
use procfs_core::process::Status;
pub use questions::{Asker, Turn};
use relay::Relay;
pub use screen::Screen;
use streams::Streams;
pub use streams::Watch;
use tokio::signal::unix;
use tokio::signal::unix::SignalKind;

use crate::api::{Context, Result, State};
use crate::packages;
use crate::run::{
    Event, Excerpt, Failure, Outcome, RunSpec, Runner, Running, Stop, Supervisor, Work,
};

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

/// Sees a run through on this process's own streams. `on_change` is called when it has started, and
/// after new traffic.
pub async fn run(
    runner: &Arc<Runner>,
    mut spec: RunSpec,
    watch: Watch,
    supervisor: &mut Supervisor,
    mut on_change: impl FnMut(&Running),
) -> Result<Outcome, Failure> {
    // Caught from here on, so that none ends this process with the terminal raw.
    let mut signals = Signals::catch()?;
    let profile = &spec.context.profile;
    let mut streams = Streams::new(watch, !profile.network.publish.is_empty())?;
    let turn = Turn::default();
    let asker = profile
        .asks()
        .then(|| Asker::new(&spec.context.settings, &turn))
        .flatten();
    if let Work::Program(program) = &mut spec.work {
        program.streams = streams.attached;
    }
    let relay = OnceCell::new();
    // Without a terminal or a request, a command that stops itself must not be able to stop cordon.
    let was_asked_to_suspend = Cell::new(false);
    let controller = supervisor.controller();

    let pass_signals = async {
        loop {
            match signals.next().await {
                signal @ (Signal::SIGINT | Signal::SIGTERM | Signal::SIGHUP) => {
                    controller.stop(Stop::new(State::Cancelled, signal))
                }
                Signal::SIGWINCH | Signal::SIGCONT => {
                    relay.get().into_iter().for_each(Relay::refresh)
                }
                signal => {
                    was_asked_to_suspend.update(|was| was || signal == Signal::SIGTSTP);
                    controller.signal(signal);
                }
            }
        }
    };
    let work = async {
        let _packages = supervisor
            .set_up_untimed(packages::provide(runner, &mut spec))
            .await?;
        let planned = supervisor.set_up(spec.plan()).await?;
        let mut running = supervisor
            .start(runner, planned, streams.for_command())
            .await?;
        on_change(&running);
        if let Some(master) = running.terminal.take() {
            let started = Relay::start(
                master,
                streams.attached,
                streams.screen.clone(),
                Arc::clone(&turn),
            )
            .cannot("relay the terminal")?;
            relay.get_or_init(|| started);
        }
        let observe = |running: &Running, event| match event {
            Event::Suspended if was_asked_to_suspend.take() || relay.get().is_some() => {
                suspend(running, relay.get())
            }
            Event::Suspended | Event::Lasting => {}
            Event::Traffic => on_change(running),
        };
        let (outcome, captured) =
            tokio::join!(supervisor.supervise(running, observe), streams.capture());
        Ok::<_, Failure>((outcome, captured?))
    };
    let (mut outcome, captured) = tokio::select! {
        biased;
        never = pass_signals => never,
        worked = work => worked?,
        never = Asker::ask_all(asker) => match never {},
    };

    // Waits for the last of the output, in which denials show.
    drop(relay);
    let errors = match captured {
        Some((stdout, stderr)) => {
            Excerpt::fill(&mut outcome.run, &stdout, &stderr);
            stderr.text()
        }
        None => streams.finish(),
    };
    outcome.read_errors(&errors);
    Ok(outcome)
}

struct Signals(Vec<(Signal, unix::Signal)>);

impl Signals {
    fn catch() -> Result<Self> {
        // Under nohup, or in a script's background, the caller has asked for some signals to be
        // ignored.
        let ignored = Status::from_file("/proc/self/status").map_or(0, |status| status.sigign);
        let is_wanted = |signal: &Signal| {
            ignored & (1 << (*signal as u32 - 1)) == 0 || *signal == Signal::SIGTERM
        };
        let listen = |signal| {
            Ok((
                signal,
                unix::signal(SignalKind::from_raw(signal as i32)).cannot("handle signals")?,
            ))
        };
        HANDLED
            .into_iter()
            .filter(is_wanted)
            .map(listen)
            .collect::<Result<_>>()
            .map(Self)
    }

    async fn next(&mut self) -> Signal {
        std::future::poll_fn(|context| {
            let ready = self.0.iter_mut().find_map(|(signal, stream)| {
                stream.poll_recv(context).is_ready().then_some(*signal)
            });
            ready.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

/// Stops this process as the command has stopped, and returns when the shell continues it.
fn suspend(running: &Running, relay: Option<&Relay>) {
    // Nothing may run on while nobody watches the time-out.
    running.signal_all(Signal::SIGSTOP);
    relay.inspect(|relay| relay.restore());
    let _ = raise(Signal::SIGSTOP);
    relay.inspect(|relay| relay.refresh());
    running.signal_all(Signal::SIGCONT);
}
