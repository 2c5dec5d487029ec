//! A sandbox as its supervisor sees it. The types put the steps in order: confine, start, wait.

use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use cordon_sandbox::channel::{
    Channel, Enforced, Event, Exit, InitRequest, SetUp, SharedPath, SignalTarget,
};
use cordon_sandbox::launcher::Request;
use cordon_sandbox::plan::{CacheFolders, Command, Limits, Plan};
use cordon_sandbox::{Cgroup, Cgroups, Child, Interior};
use nix::sys::signal::Signal;
use std::sync::Arc;
use tokio::io::Interest;

use super::channel::AsyncChannel;
use super::file_operation::{self, Replacement};
use super::launcher::{Launcher, Lease};
use super::network::{Loopback, Network};
use super::watched::Watched;
use crate::api::{Cause, Code, Context, Error, Result, Usage};
use crate::blocking::unblock;

/// An init that waits for its plan.
pub struct Unconfined {
    stream: UnixStream,
    owner: Owner,
}

/// Dropping it ends the sandbox, and removes its cgroup.
pub(super) enum Owner {
    Launcher { _lease: Lease },
    ThisProcess(Child),
}

/// An init that has taken its first request.
struct Init {
    channel: AsyncChannel,
    /// So that a signal can never reach another process that has got init's number.
    pidfd: OwnedFd,
    cgroup: Option<Cgroup>,
    _owner: Owner,
}

/// A confined sandbox. It runs one command. Dropping it ends whatever still runs.
pub struct Sandbox {
    /// Only a caller's program has one. It is dropped before init is killed, so that the work of
    /// taking the mounts down falls to init.
    pub interior: Option<Arc<Interior>>,
    init: Init,
    pub enforced: Enforced,
    /// What the run leaves in its set-up folder can be read through this, even after it has ended.
    pub setup_folder: Option<OwnedFd>,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Sandbox(#[from] Error),
    /// The program is absent or can't be executed.
    #[error(transparent)]
    Program(io::Error),
}

pub enum Change {
    Suspended,
    /// A file operation waits for [`Sandbox::copy_attributes`].
    Replacing(Replacement),
    Ended(Ending),
}

/// How a command ended. By now no process of its sandbox is left.
#[derive(Debug)]
pub struct Ending {
    pub exit: Exit,
    pub usage: Usage,
    pub hit_memory_limit: bool,
    pub hit_process_limit: bool,
    /// Whether processes were still running when the command ended.
    pub left_processes: bool,
    /// Init was killed before it could say how the command ended.
    pub abrupt: bool,
}

type Received = io::Result<(Event, Vec<OwnedFd>)>;

impl StartError {
    /// Says in words what `execve` meant.
    pub fn explain(self, program: &str) -> Error {
        let cause = match self {
            Self::Sandbox(error) => return error,
            Self::Program(cause) => cause,
        };
        let error = Error::from_io(&cause, format_args!("run {program}"));
        match error.code {
            Code::NotFound => error.caused_by(Cause::NoProgram).fix(
                "check the name; if it or its interpreter lies outside the sandbox's view, the \
                 operator can add that folder to `read` under [files]",
            ),
            Code::TooLarge => error.fix(
                "keep each argument below 128 KiB, and pass longer text in a file or on stdin",
            ),
            _ => error,
        }
    }
}

impl Unconfined {
    pub fn from_launcher(launcher: &Launcher, limits: &Limits) -> Result<Self> {
        let (stream, lease) = launcher.launch(|id| Request::Launch(id, *limits))?;
        Ok(Self {
            stream,
            owner: Owner::Launcher { _lease: lease },
        })
    }

    /// Clones init from this very process, which must not have started a thread or read a secret
    /// yet.
    pub fn as_child(cgroups: Option<&Cgroups>) -> Result<Self> {
        let (stream, theirs) = UnixStream::pair().cannot("make a channel to the sandbox")?;
        let child = Child::spawn(cgroups, None, None, &Channel(theirs), file_operation::run)?;
        Ok(Self {
            stream,
            owner: Owner::ThisProcess(child),
        })
    }

    /// `shared` takes the place of the plan's overlays at those paths. Those of `streams` that are
    /// files can be opened again inside, as `/dev/stdout` and the like.
    pub async fn confine(
        self,
        plan: &Plan,
        caches: Vec<CacheFolders>,
        shared: Vec<(PathBuf, OwnedFd)>,
        streams: &[BorrowedFd<'_>],
    ) -> Result<(Sandbox, Loopback)> {
        // A child was cloned before its limits were known.
        if let Owner::ThisProcess(child) = &self.owner {
            child.limit(&plan.limits)?;
        }
        let request = InitRequest::Confine(SetUp {
            plan: plan.clone(),
            caches,
            shared: shared
                .iter()
                .map(|(path, _)| SharedPath(path.clone()))
                .collect(),
        });
        let trees = shared.iter().map(|(_, tree)| tree.as_fd());
        let descriptors: Vec<_> = trees.chain(streams.iter().copied()).collect();
        let init = self.send_first(&request, &descriptors).await?;
        let (enforced, parts, descriptors) = match init.channel.receive().await {
            Ok((Event::Confined(enforced, parts), descriptors)) => (enforced, parts, descriptors),
            other => return Err(init.failure(other)),
        };

        let mut descriptors = descriptors.into_iter();
        let listeners = plan
            .listeners
            .iter()
            .copied()
            .zip(descriptors.by_ref().map(TcpListener::from))
            .collect();
        let setup_folder = plan.setup_bytes().and_then(|_| descriptors.next());
        let interior = plan
            .has_network
            .then(|| Interior::new(&mut descriptors).map(Arc::new))
            .flatten();
        let way_in = interior.as_ref().map(Arc::downgrade).unwrap_or_default();
        let network = Network::new(parts.into_iter().zip(descriptors).collect())
            .cannot("reach the sandbox's network")?;
        let sandbox = Sandbox {
            interior,
            init,
            enforced,
            setup_folder,
        };
        Ok((
            sandbox,
            Loopback {
                listeners,
                network,
                interior: way_in,
            },
        ))
    }

    async fn send_first(
        self,
        request: &InitRequest,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<Init> {
        let channel = AsyncChannel::new(self.stream).cannot("reach the sandbox")?;
        unless_gone(channel.send(request, descriptors).await)?;
        // After an error nothing more may be received: the rest of the event could still be in the
        // channel.
        match channel.receive().await {
            Ok((Event::Born(cgroup), mut pidfd)) if pidfd.len() == 1 => Ok(Init {
                channel,
                pidfd: pidfd.remove(0),
                cgroup,
                _owner: self.owner,
            }),
            other => Err(failure(other, None)),
        }
    }
}

impl Init {
    /// Why `received` is not the event that was due.
    fn failure(&self, received: Received) -> Error {
        failure(received, self.cgroup.as_ref())
    }

    async fn destroy(&self) {
        let _ = rustix::process::pidfd_send_signal(&self.pidfd, rustix::process::Signal::KILL);
        if let Ok(init) = self.pidfd.try_clone().and_then(Watched::new) {
            // A process that hangs in the kernel, as on a dead network disk, dies only when that
            // returns.
            let _ = tokio::time::timeout(EXIT_TIMEOUT, init.ready(Interest::READABLE)).await;
        }
    }
}

/// What became of a command that was sent to init.
pub enum StartOutcome {
    /// With the master side of its terminal, if it asked for one.
    Running(Option<OwnedFd>),
    /// Init died without reading it, so none of it has run.
    Unread(Command),
}

impl Sandbox {
    /// Starts `command` on these streams.
    pub async fn start(
        &self,
        command: Command,
        streams: [BorrowedFd<'_>; 3],
    ) -> Result<StartOutcome, StartError> {
        let request = InitRequest::Run(command);
        let sent = self.init.channel.send(&request, &streams).await;
        let answer = match unless_gone(sent)? {
            Delivery::Sent => self.init.channel.receive().await,
            Delivery::Gone => Err(io::ErrorKind::ConnectionReset.into()),
        };
        match (answer, request) {
            (Ok((Event::Running, mut terminal)), _) => Ok(StartOutcome::Running(terminal.pop())),
            (Ok((Event::CannotExecute(errno), _)), _) => {
                Err(StartError::Program(io::Error::from_raw_os_error(errno)))
            }
            // A socket is reset only if it is closed with something unread.
            (Err(error), InitRequest::Run(command))
                if error.kind() == io::ErrorKind::ConnectionReset =>
            {
                Ok(StartOutcome::Unread(command))
            }
            (other, _) => Err(self.init.failure(other).into()),
        }
    }

    /// Why init has died without reading its command.
    pub fn cause_of_death(&self) -> Error {
        self.init
            .failure(Err(io::ErrorKind::ConnectionReset.into()))
    }

    /// Waits for the command to stop or end. Safe to cancel.
    pub async fn changed(&self) -> Change {
        match self.init.channel.receive().await {
            Ok((Event::Suspended, _)) => Change::Suspended,
            Ok((Event::Question(question), files)) => match Replacement::asked(&question, files) {
                Some(replacement) => Change::Replacing(replacement),
                None => self.lost().await,
            },
            Ok((
                Event::Ended {
                    exit,
                    left_processes,
                    cpu_ms,
                    largest_process_bytes,
                },
                _,
            )) => {
                let usage = Usage {
                    cpu_ms,
                    peak_memory_bytes: largest_process_bytes,
                };
                Change::Ended(Ending {
                    left_processes,
                    ..self.ending(exit, usage)
                })
            }
            _ => self.lost().await,
        }
    }

    async fn lost(&self) -> Change {
        // The channel closes early in init's exit, before the other processes have gone.
        self.destroy().await;
        Change::Ended(self.abrupt_ending())
    }

    pub async fn copy_attributes(&self, replacement: Replacement) {
        let answer = InitRequest::Answer(unblock(|| replacement.copy_attributes()).await);
        // If init has gone, the next change says so.
        let _ = self.init.channel.send(&answer, &[]).await;
    }

    /// For a sandbox that has been killed whole.
    pub fn abrupt_ending(&self) -> Ending {
        let usage = Usage {
            cpu_ms: 0,
            peak_memory_bytes: 0,
        };
        Ending {
            abrupt: true,
            ..self.ending(Exit::Signal(Signal::SIGKILL as i32), usage)
        }
    }

    fn ending(&self, exit: Exit, usage: Usage) -> Ending {
        let reading = self
            .init
            .cgroup
            .as_ref()
            .map(Cgroup::read)
            .unwrap_or_default();
        Ending {
            exit,
            // The cgroup knows the sum. Init knows only the largest process.
            usage: Usage {
                peak_memory_bytes: reading.peak_bytes.unwrap_or(usage.peak_memory_bytes),
                ..usage
            },
            hit_memory_limit: reading.oom_kills > 0,
            hit_process_limit: reading.refused_forks > 0,
            left_processes: false,
            abrupt: false,
        }
    }

    pub fn signal(&self, signal: Signal, target: SignalTarget) {
        // A sandbox that has ended needs no signal.
        let _ = self
            .init
            .channel
            .try_send(&InitRequest::Signal(signal as i32, target));
    }

    /// Ends every process without any help from init. Returns when they and the sandbox's mounts
    /// have gone.
    pub async fn destroy(&self) {
        self.init.destroy().await;
    }
}

/// How long the kernel gets to take a killed sandbox down.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

enum Delivery {
    Sent,
    Gone,
}

/// If init is gone already, its last event says why. After any other failure to send, it would
/// never answer.
fn unless_gone(sent: io::Result<()>) -> Result<Delivery> {
    match sent {
        Err(error)
            if matches!(
                error.kind(),
                io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset
            ) =>
        {
            Ok(Delivery::Gone)
        }
        other => other.map(|()| Delivery::Sent).cannot("reach the sandbox"),
    }
}

fn failure(received: Received, cgroup: Option<&Cgroup>) -> Error {
    match received {
        _ if cgroup.is_some_and(|cgroup| cgroup.read().oom_kills > 0) => Code::Unavailable
            .because("the memory limit is too low for the sandbox to start")
            .fix("raise it"),
        Ok((Event::Failed(error), _)) => error.into(),
        Ok((event, _)) => {
            Code::Internal.because(format_args!("the sandbox reported {event:?} out of turn"))
        }
        Err(error) => cordon_sandbox::Error::went_away(error).into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_that_cannot_be_sent_to_a_living_init_is_not_waited_for() {
        let sent = |kind: io::ErrorKind| unless_gone(Err(kind.into()));
        assert!(matches!(
            sent(io::ErrorKind::BrokenPipe),
            Ok(Delivery::Gone)
        ));
        assert!(
            sent(io::ErrorKind::OutOfMemory)
                .is_err_and(|error| error.message.contains("reach the sandbox"))
        );
    }
}
