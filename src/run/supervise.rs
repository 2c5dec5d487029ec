//! The one loop that watches a run: its time-out, its limits, and the requests to signal or end it.

use std::os::fd::BorrowedFd;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cordon_sandbox::channel::SignalTarget;
use futures_util::FutureExt;
use nix::sys::signal::Signal;
use tokio::sync::mpsc;

use super::conclude::Outcome;
use super::disk::DiskLimit;
use super::runner::Runner;
use super::running::Running;
use super::safeguards::Safeguards;
use super::spec::PlannedRun;
use crate::api::{Error, Result, Run, State};
use crate::blocking::sleep_for;
use crate::sandbox::{Change, Ending, StartError};

/// How long processes get between TERM and KILL.
const GRACE: Duration = Duration::from_secs(2);
/// How long init gets to do the killing, which lets it report the usage.
const KILL_TIMEOUT: Duration = Duration::from_millis(200);

/// A command that ends within this time is only recorded as ended.
const BRIEF: Duration = Duration::from_millis(20);

/// A reason to end a run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stop {
    /// What its result is to say.
    pub state: State,
    /// What its processes get first.
    pub signal: Signal,
}

#[derive(Clone, Copy)]
enum Request {
    Stop(Stop),
    /// For the command alone.
    Signal(Signal),
}

/// Lets any task or thread signal or end a run, at any stage. It never waits.
#[derive(Clone)]
pub struct Controller(mpsc::UnboundedSender<Request>);

/// Is in charge of one run, from before it is planned.
pub struct Supervisor {
    began: Instant,
    deadline: Option<tokio::time::Instant>,
    requests: mpsc::UnboundedReceiver<Request>,
    controller: Controller,
    /// Whether an agent whose API is lost is ended. One that a person attends is not.
    pub needs_api: bool,
    /// Set once the run is being ended.
    stopping: Option<Stop>,
    /// A request to suspend the command that came before it had started.
    suspension: Option<Signal>,
}

/// What happens while a command runs.
pub enum Event {
    /// It has been stopped, as by Ctrl-Z.
    Suspended,
    /// What its result says of its network has changed.
    Traffic,
    /// It has run for [`BRIEF`], and goes on.
    Lasting,
}

/// Why a command has not run.
pub enum Failure {
    Stopped(Stop),
    Start(StartError),
}

impl Stop {
    pub const fn new(state: State, signal: Signal) -> Self {
        Self { state, signal }
    }

    /// The result of a run that was ended before its command had started.
    pub fn before_start(self, so_far: Run) -> Run {
        let mut run = Run {
            state: self.state,
            signal: Some(self.signal.to_string()),
            ..so_far
        };
        run.notes
            .push("it was ended before its command had started".into());
        run
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Start(error.into())
    }
}

impl Controller {
    pub fn stop(&self, stop: Stop) {
        let _ = self.0.send(Request::Stop(stop));
    }

    /// TERM and KILL end the run. Any other signal is only passed to the command.
    pub fn signal(&self, signal: Signal) {
        match signal {
            Signal::SIGTERM | Signal::SIGKILL => self.stop(Stop::new(State::Killed, signal)),
            _ => drop(self.0.send(Request::Signal(signal))),
        }
    }
}

impl Supervisor {
    /// The time-out and the run's duration count from now.
    pub fn new(timeout: Option<Duration>) -> Self {
        let (sender, requests) = mpsc::unbounded_channel();
        Self {
            began: Instant::now(),
            deadline: timeout.map(|timeout| tokio::time::Instant::now() + timeout),
            requests,
            controller: Controller(sender),
            needs_api: false,
            stopping: None,
            suspension: None,
        }
    }

    pub fn controller(&self) -> Controller {
        self.controller.clone()
    }

    /// Does a step that comes before the command, unless the run is ended first. Dropping `step`
    /// must undo it.
    pub async fn set_up<T>(&mut self, step: impl Future<Output = Result<T>>) -> Result<T, Failure> {
        tokio::select! {
            biased;
            stop = self.stop_before_start() => Err(Failure::Stopped(stop)),
            outcome = step => Ok(outcome?),
        }
    }

    /// The same for a step whose time is not the run's.
    pub async fn set_up_untimed<T>(
        &mut self,
        step: impl Future<Output = Result<T>>,
    ) -> Result<T, Failure> {
        let (began, deadline) = (Instant::now(), self.deadline.take());
        let outcome = self.set_up(step).await;
        self.deadline = deadline.map(|deadline| deadline + began.elapsed());
        self.began += began.elapsed();
        outcome
    }

    /// Gets the run its sandbox, and starts its command on `streams`.
    pub async fn start(
        &mut self,
        runner: &Arc<Runner>,
        run: PlannedRun,
        streams: [BorrowedFd<'_>; 3],
    ) -> Result<Running, Failure> {
        // A server's streams are pipes, which can always be opened again.
        let reopenable = if runner.outlasts_runs() {
            &[][..]
        } else {
            &streams
        };
        let began = self.began;
        let (mut running, command) = self
            .set_up(Running::new(runner, run, reopenable, began))
            .await?;
        tokio::select! {
            biased;
            started = running.start(command, streams) => started.map_err(Failure::Start)?,
            stop = self.stop_before_start() => self.stopping = Some(stop),
        }
        if self.stopping.is_some() {
            // Init has not answered, but may have started the command. So the run is concluded
            // like any other.
            running.sandbox.destroy().await;
        }
        Ok(running)
    }

    /// Waits for the command to end, or for a reason to end it. No process of the run is left
    /// afterwards.
    pub async fn supervise(
        &mut self,
        running: Running,
        mut observe: impl FnMut(&Running, Event),
    ) -> Outcome {
        let mut outgrew_disk = false;
        let ending = match self.stopping {
            Some(_) => running.sandbox.abrupt_ending(),
            None => match self.watch(&running, &mut observe, &mut outgrew_disk).await {
                Ok(ending) => ending,
                Err(stop) => {
                    self.stopping = Some(stop);
                    self.end(&running, stop.signal).await
                }
            },
        };
        let stop = self.stopping.map(|stop| (stop.state, stop.signal));
        running.conclude(&ending, stop, outgrew_disk).await
    }

    async fn watch(
        &mut self,
        running: &Running,
        observe: &mut impl FnMut(&Running, Event),
        outgrew_disk: &mut bool,
    ) -> Result<Ending, Stop> {
        if let Some(signal) = self.suspension.take() {
            running.sandbox.signal(signal, SignalTarget::Command);
        }
        let needs_api = self.needs_api;
        let mut api_lost = pin!(running.egress.api_health().lost());
        let mut disk_outgrown = pin!(DiskLimit::outgrown(running.disk.as_ref()));
        let mut breached = pin!(Safeguards::attend(running.safeguards.as_ref()));
        let mut lasting = pin!(tokio::time::sleep(BRIEF).fuse());
        let mut traffic = running.egress.watch_traffic();
        loop {
            tokio::select! {
                biased;
                change = running.sandbox.changed() => match change {
                    Change::Ended(ending) => return Ok(ending),
                    Change::Suspended => observe(running, Event::Suspended),
                    Change::Replacing(files) => running.sandbox.copy_attributes(files).await,
                },
                request = self.next_request() => match request {
                    Request::Stop(stop) => return Err(stop),
                    Request::Signal(signal) => running.sandbox.signal(signal, SignalTarget::Command),
                },
                () = &mut disk_outgrown => {
                    *outgrew_disk = true;
                    return Err(Stop::new(State::Killed, Signal::SIGKILL));
                }
                () = &mut breached => return Err(Stop::new(State::Killed, Signal::SIGKILL)),
                () = &mut api_lost, if needs_api => return Err(Stop::new(State::Killed, Signal::SIGTERM)),
                () = &mut lasting => observe(running, Event::Lasting),
                Ok(()) = traffic.changed() => {
                    observe(running, Event::Traffic);
                    if traffic.borrow().out_of_tokens.is_some() {
                        return Err(Stop::new(State::Killed, Signal::SIGTERM));
                    }
                }
            }
        }
    }

    /// Sends `signal` to every process, and after the grace period KILL.
    async fn end(&mut self, running: &Running, signal: Signal) -> Ending {
        let ended = || async {
            loop {
                if let Change::Ended(ending) = running.sandbox.changed().await {
                    return ending;
                }
            }
        };
        if signal != Signal::SIGKILL {
            running.signal_all(signal);
            // A stopped process would not act on it.
            running.signal_all(Signal::SIGCONT);
            let kill_is_asked_for = async {
                while !matches!(
                    self.requests.recv().await,
                    Some(Request::Stop(Stop {
                        signal: Signal::SIGKILL,
                        ..
                    }))
                ) {}
            };
            tokio::select! {
                ending = ended() => return ending,
                _ = tokio::time::timeout(GRACE, kill_is_asked_for) => {}
            }
        }
        running.signal_all(Signal::SIGKILL);
        if let Ok(ending) = tokio::time::timeout(KILL_TIMEOUT, ended()).await {
            return ending;
        }
        // Init itself is stopped or stuck.
        running.sandbox.destroy().await;
        running.sandbox.abrupt_ending()
    }

    /// The time-out counts as a request. Safe to cancel.
    async fn next_request(&mut self) -> Request {
        let timeout = self
            .deadline
            .map(|deadline| deadline.saturating_duration_since(tokio::time::Instant::now()));
        tokio::select! {
            biased;
            () = sleep_for(timeout) => Request::Stop(Stop::new(State::TimedOut, Signal::SIGTERM)),
            Some(request) = self.requests.recv() => request,
        }
    }

    /// A command that has not started has no handlers, so each signal has its default effect.
    async fn stop_before_start(&mut self) -> Stop {
        use Signal::*;

        loop {
            match self.next_request().await {
                Request::Stop(stop) => return stop,
                Request::Signal(signal @ (SIGSTOP | SIGTSTP | SIGTTIN | SIGTTOU)) => {
                    self.suspension = Some(signal)
                }
                Request::Signal(SIGCONT) => self.suspension = None,
                Request::Signal(SIGCHLD | SIGURG | SIGWINCH) => {}
                Request::Signal(signal) => return Stop::new(State::Killed, signal),
            }
        }
    }
}
