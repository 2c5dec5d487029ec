//! A sandbox as its supervisor sees it. The types put the steps in order: confine, start, wait.

use std::fmt::Display;
use std::io;
use std::net::TcpListener;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use nix::sys::signal::Signal;

use super::cgroup::{Cgroup, Counters, Reading};
use super::channel::{AsyncChannel, Channel, Event, Exit, Order, Whom};
use super::child::Child;
use super::door::Door;
use super::launcher::Lease;
use crate::plan::{Command, Plan, Program};
use crate::wire::{Code, Context, Error, Layer, Result, Usage};

/// An init that waits for its plan.
pub struct Unconfined {
    pub(super) stream: UnixStream,
    pub(super) lease: Option<Lease>,
}

/// An init that is building its sandbox, and waits for its command.
pub struct Instructed(Channel);

/// An init that has its command, and has said how building the sandbox went.
pub struct Launched {
    channel: Channel,
    born: Born,
    confined: Received,
    /// The command has not started before this.
    pub ordered: Instant,
}

/// Init's first event.
struct Born {
    cgroup: Option<Cgroup>,
    init: OwnedFd,
}

type Received = io::Result<(Event, Vec<OwnedFd>)>;

/// A confined sandbox. It runs one command. Dropping it, and its [`Child`] if it has one, ends whatever still runs.
pub struct Sandbox {
    channel: AsyncChannel,
    init: OwnedFd,
    cgroup: Option<Cgroup>,
    /// Open ahead of the end only in a child. A server, with its many sandboxes, saves the descriptors.
    counters: Option<Counters>,
    pub landlock_abi: u32,
    /// Why a cache shows nothing of its lower layers, if one does not.
    pub cache_trouble: Option<String>,
    _lease: Option<Lease>,
}

/// What the supervisor has of a sandbox's network.
pub struct Loopback {
    /// One for each of the plan's addresses.
    pub listeners: Vec<TcpListener>,
    pub door: Option<Door>,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Sandbox(#[from] Error),
    /// The program is absent or can't be executed.
    #[error(transparent)]
    Program(io::Error),
}

impl StartError {
    /// Says in words what `execve` meant.
    pub fn explain(self, program: &str) -> Error {
        let cause = match self {
            Self::Sandbox(error) => return error,
            Self::Program(cause) => cause,
        };
        let error = Error::from_io(&cause, format_args!("run {program}"));
        match error.code {
            Code::NotFound => error.fix("check the name; if it or its interpreter lies outside the sandbox's view, add that folder with --read, or to `read` under [files]"),
            Code::TooLarge => error.fix("keep each argument below 128 KiB, and pass longer text in a file or on stdin"),
            _ => error,
        }
    }
}

pub enum Change {
    Suspended,
    Ended(Ending),
}

/// How a command ended. By now no process of its sandbox is left.
#[derive(Debug)]
pub struct Ending {
    pub exit: Exit,
    pub usage: Usage,
    pub hit_memory_limit: bool,
    pub hit_process_limit: bool,
    /// Init was killed before it could say how the command ended.
    pub abrupt: bool,
}

impl Unconfined {
    pub async fn confine(self, plan: &Plan) -> Result<(Sandbox, Loopback)> {
        let channel = AsyncChannel::new(self.stream).cannot("reach the sandbox")?;
        unless_gone(channel.send(&Order::Confine(plan.clone()), &[]).await)?;
        unless_gone(channel.send(&Order::Join, &[]).await)?;
        let born = Born::new(channel.receive().await)?;
        let confined = channel.receive().await;
        Sandbox::confined(channel, born, confined, self.lease, plan)
    }

    /// For a `child` of this process. It waits for no answer, so the caller's work overlaps with the mounts.
    ///
    /// Those of `streams` that are files can be opened again inside, as `/dev/stdout` and the like.
    pub fn instruct(self, child: &Child, plan: &Plan, streams: [BorrowedFd<'_>; 3]) -> Result<Instructed> {
        let channel = Channel(self.stream);
        unless_gone(channel.send(&Order::Confine(plan.clone()), &streams))?;
        child.limit(&plan.limits)?;
        unless_gone(channel.send(&Order::Join, &[]))?;
        Ok(Instructed(channel))
    }
}

impl Instructed {
    /// Blocks until the sandbox is built. Init has use for two cores until then, so the caller's work waits.
    pub fn start(self, program: Program, streams: [BorrowedFd<'_>; 3]) -> Result<Launched> {
        let (channel, ordered) = (self.0, Instant::now());
        unless_gone(channel.send(&Order::Run(Command::Program(program)), &streams))?;
        let born = Born::new(channel.receive())?;
        Ok(Launched { confined: channel.receive(), channel, born, ordered })
    }
}

impl Launched {
    /// Hands it to the event loop. [`Sandbox::started`] comes next.
    pub fn adopt(self, plan: &Plan) -> Result<(Sandbox, Loopback)> {
        let channel = AsyncChannel::new(self.channel.0).cannot("reach the sandbox")?;
        Sandbox::confined(channel, self.born, self.confined, None, plan)
    }
}

impl Born {
    /// After an error nothing more may be received: the rest of the event could still be in the channel.
    fn new(received: Received) -> Result<Self> {
        match received {
            Ok((Event::Born(cgroup), mut pidfd)) if pidfd.len() == 1 => Ok(Self { cgroup, init: pidfd.remove(0) }),
            other => Err(failure(other, None)),
        }
    }
}

impl Sandbox {
    fn confined(
        channel: AsyncChannel,
        Born { cgroup, init }: Born,
        confined: Received,
        lease: Option<Lease>,
        plan: &Plan,
    ) -> Result<(Self, Loopback)> {
        match confined {
            Ok((Event::Confined { landlock_abi, cache_trouble }, mut listeners)) => {
                let door = Door::new(listeners.split_off(plan.listen.len().min(listeners.len())))
                    .cannot("reach the sandbox's ports")?;
                let counters = cgroup.as_ref().filter(|_| lease.is_none()).map(Cgroup::counters);
                let sandbox = Self { channel, init, cgroup, counters, landlock_abi, cache_trouble, _lease: lease };
                Ok((sandbox, Loopback { listeners: listeners.into_iter().map(TcpListener::from).collect(), door }))
            }
            other => Err(failure(other, cgroup.as_ref())),
        }
    }

    pub fn layers(&self) -> Vec<Layer> {
        let cgroup = self.cgroup.as_ref().map(|_| Layer::Cgroup);
        [Layer::Namespaces, Layer::Landlock, Layer::Seccomp].into_iter().chain(cgroup).collect()
    }

    /// Starts `command` on these streams.
    pub async fn start(&self, command: Command, streams: [BorrowedFd<'_>; 3]) -> Result<(), StartError> {
        unless_gone(self.channel.send(&Order::Run(command), &streams).await)?;
        self.started().await.map(drop)
    }

    /// Like [`Self::start`], but hands `command` back if init died without reading it. None of it has run then.
    pub async fn offer(&self, command: Command, streams: [BorrowedFd<'_>; 3]) -> Result<Option<Command>, StartError> {
        let order = Order::Run(command);
        let answer = match self.channel.send(&order, &streams).await {
            Ok(()) => self.channel.receive().await,
            Err(_) => Err(io::ErrorKind::ConnectionReset.into()),
        };
        match (answer, order) {
            // A socket is reset only if it is closed with something unread.
            (Err(error), Order::Run(command)) if error.kind() == io::ErrorKind::ConnectionReset => Ok(Some(command)),
            (answer, _) => self.running(answer).map(|_| None),
        }
    }

    /// Returns the master side of the command's terminal, if it asked for one.
    pub async fn started(&self) -> Result<Option<OwnedFd>, StartError> {
        self.running(self.channel.receive().await)
    }

    fn running(&self, answer: Received) -> Result<Option<OwnedFd>, StartError> {
        match answer {
            Ok((Event::Running, mut terminal)) => Ok(terminal.pop()),
            Ok((Event::CannotExecute(errno), _)) => Err(StartError::Program(io::Error::from_raw_os_error(errno))),
            other => Err(failure(other, self.cgroup.as_ref()).into()),
        }
    }

    /// Waits for the command to stop or end. Safe to cancel.
    pub async fn changed(&self) -> Change {
        let (exit, cpu_ms, largest_process_bytes, abrupt) = match self.channel.receive().await {
            Ok((Event::Suspended, _)) => return Change::Suspended,
            Ok((Event::Ended { exit, cpu_ms, largest_process_bytes }, _)) => {
                (exit, cpu_ms, largest_process_bytes, false)
            }
            _ => {
                // The channel closes early in init's exit, before the other processes have gone.
                self.destroy().await;
                (Exit::Signal(Signal::SIGKILL as i32), 0, 0, true)
            }
        };
        let reading = match (&self.counters, &self.cgroup) {
            (Some(counters), _) => counters.read(),
            (None, Some(cgroup)) => cgroup.counters().read(),
            (None, None) => Reading::default(),
        };
        Change::Ended(Ending {
            exit,
            usage: Usage { cpu_ms, peak_memory_bytes: reading.peak_bytes.unwrap_or(largest_process_bytes) },
            hit_memory_limit: reading.oom_kills > 0,
            hit_process_limit: reading.refused_forks > 0,
            abrupt,
        })
    }

    pub fn signal(&self, signal: Signal, whom: Whom) {
        // A sandbox that has ended needs no signal.
        let _ = self.channel.try_send(&Order::Signal(signal as i32, whom));
    }

    /// Returns when every process and mount of the sandbox has gone.
    pub async fn destroy(&self) {
        self.kill();
        if let Ok(init) = self.init.try_clone().and_then(super::sys::Watched::new) {
            let _ = init.readable().await;
        }
    }

    /// Ends every process at once, without any help from init.
    pub fn kill(&self) {
        let _ = rustix::process::pidfd_send_signal(&self.init, rustix::process::Signal::KILL);
    }
}

/// If init is gone already, its last event says why. After any other failure to send, it would never answer.
fn unless_gone(sent: io::Result<()>) -> Result<()> {
    match sent {
        Err(error) if matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) => Ok(()),
        other => other.cannot("reach the sandbox"),
    }
}

fn failure(received: Received, cgroup: Option<&Cgroup>) -> Error {
    match received {
        _ if cgroup.is_some_and(|cgroup| cgroup.counters().read().oom_kills > 0) => {
            Code::Unavailable.because("the memory limit is too low for the sandbox to start").fix("raise it")
        }
        Ok((Event::Failed(error), _)) => error,
        Ok((event, _)) => Code::Internal.because(format_args!("the sandbox reported {event:?} out of turn")),
        Err(error) => went_away(error),
    }
}

pub(super) fn went_away(cause: impl Display) -> Error {
    Code::Unavailable.because(format_args!("the sandbox went away while it was starting: {cause}")).fix("try again")
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn a_command_that_cannot_be_sent_is_not_waited_for() {
        let start = |stream: UnixStream| {
            let program = Program::new(vec!["x".repeat(1 << 24).into()], Vec::new(), "/".as_ref());
            stream.set_nonblocking(true).unwrap();
            Instructed(Channel(stream)).start(program, [io::stdin().as_fd(); 3]).map(drop)
        };
        let (ours, _unread) = UnixStream::pair().unwrap();
        assert!(start(ours).unwrap_err().to_string().contains("reach the sandbox"));
        let (ours, theirs) = UnixStream::pair().unwrap();
        drop(theirs);
        assert!(start(ours).unwrap_err().to_string().contains("went away"));
    }
}
