//! The launcher: this binary again, with one thread, an empty environment and no secrets.
//!
//! A server can't fork sandboxes itself, since each would start as a copy of its threads' locks
//! and of its keys. The launcher sees neither plans nor commands: those go straight to init.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

use super::child::Child;
use crate::plan::Limits;
use crate::sandbox::cgroup::Cgroups;
use crate::sandbox::channel::{AsyncChannel, Channel, Event};
use crate::sandbox::init::seccomp::Filter;
use crate::wire::{Context, Result};

/// The argument that makes this binary a launcher.
pub const LAUNCHER_ARGUMENT: &str = "--internal-launcher";

/// The first message to a launcher.
#[derive(Serialize, Deserialize)]
struct Settings {
    cgroups: Option<Cgroups>,
    /// The soft limit that the server started with, which commands get back.
    open_files: u64,
}

#[derive(Serialize, Deserialize)]
enum Request {
    /// Comes with init's end of the sandbox's channel.
    Launch(u64, Limits),
    /// The supervisor is done with this sandbox, its cgroup's counters included.
    Release(u64),
}

enum LauncherMessage {
    Send(Request, Option<UnixStream>),
    Stop(oneshot::Sender<()>),
}

/// The server's side. It starts the launcher, and another if that one dies.
pub struct Launcher {
    messages: mpsc::UnboundedSender<LauncherMessage>,
    next_id: AtomicU64,
}

/// Keeps a sandbox and its cgroup in existence.
pub struct Lease {
    id: u64,
    messages: mpsc::UnboundedSender<LauncherMessage>,
}

impl Launcher {
    /// Also raises this process's limit on open files: each running sandbox takes several.
    pub fn start(cgroups: Option<Cgroups>) -> Result<Self> {
        let (open_files, most) =
            getrlimit(Resource::RLIMIT_NOFILE).cannot("read the limit on open files")?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most).cannot("raise the limit on open files")?;
        let settings = Settings {
            cgroups,
            open_files,
        };
        let process = Process::spawn(&settings).cannot("start the launcher")?;
        let (messages, queue) = mpsc::unbounded_channel();
        tokio::spawn(relay_messages(process, settings, queue));
        Ok(Self {
            messages,
            next_id: AtomicU64::new(0),
        })
    }

    /// Returns the supervisor's end of the new sandbox's channel.
    pub(super) fn launch(&self, limits: &Limits) -> Result<(UnixStream, Lease)> {
        let (ours, theirs) = UnixStream::pair().cannot("make a channel to the sandbox")?;
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        // If this is never delivered, `theirs` closes and the sandbox fails to start.
        let _ = self.messages.send(LauncherMessage::Send(
            Request::Launch(id, *limits),
            Some(theirs),
        ));
        Ok((
            ours,
            Lease {
                id,
                messages: self.messages.clone(),
            },
        ))
    }

    /// Returns once every sandbox has ended and every cgroup is removed.
    pub async fn stop(&self) {
        let (done, stopped) = oneshot::channel();
        let _ = self.messages.send(LauncherMessage::Stop(done));
        let _ = stopped.await;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let _ = self
            .messages
            .send(LauncherMessage::Send(Request::Release(self.id), None));
    }
}

struct Process {
    child: tokio::process::Child,
    channel: AsyncChannel,
}

impl Process {
    fn spawn(settings: &Settings) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let channel = AsyncChannel::new(ours)?;
        channel.try_send(settings)?;
        // This name still works after an upgrade has replaced the file.
        let mut command = tokio::process::Command::new("/proc/self/exe");
        command
            .arg0("cordon")
            .arg(LAUNCHER_ARGUMENT)
            .env_clear()
            .current_dir("/")
            .process_group(0);
        let child = command
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()?;
        Ok(Self { child, channel })
    }

    async fn send(&self, request: &Request, stream: Option<&UnixStream>) -> io::Result<()> {
        self.channel
            .send(request, stream.map(AsFd::as_fd).as_slice())
            .await
    }
}

async fn relay_messages(
    mut process: Process,
    settings: Settings,
    mut queue: mpsc::UnboundedReceiver<LauncherMessage>,
) {
    while let Some(message) = queue.recv().await {
        match message {
            LauncherMessage::Send(request, stream) => {
                let Err(error) = process.send(&request, stream.as_ref()).await else {
                    continue;
                };
                if !matches!(
                    error.kind(),
                    io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset
                ) {
                    tracing::error!("can't reach the launcher: {error}");
                    continue;
                }
                tracing::warn!("the launcher has died; starting another");
                let _ = process.child.wait().await;
                match Process::spawn(&settings) {
                    Ok(fresh) => process = fresh,
                    Err(error) => tracing::error!("can't start the launcher: {error}"),
                }
                let _ = process.send(&request, stream.as_ref()).await;
            }
            LauncherMessage::Stop(done) => {
                drop(process.channel);
                let _ = process.child.wait().await;
                let _ = done.send(());
                return;
            }
        }
    }
}

/// The launcher's main function. Its standard input is the channel to the server.
pub fn serve_launcher() -> io::Result<()> {
    // A signal that is meant for the whole service must leave the launcher alive to clean up.
    SigSet::from_iter([
        Signal::SIGCHLD,
        Signal::SIGINT,
        Signal::SIGTERM,
        Signal::SIGHUP,
    ])
    .thread_block()?;
    let exits = SignalFd::with_flags(&Signal::SIGCHLD.into(), SfdFlags::SFD_CLOEXEC)?;
    nix::sys::prctl::set_name(c"cordon-launcher")?;
    let server = Channel(io::stdin().as_fd().try_clone_to_owned()?.into());
    let (
        Settings {
            cgroups,
            open_files,
        },
        _,
    ) = server.receive()?;
    // What an earlier launcher left when it was killed.
    cgroups.iter().for_each(Cgroups::sweep);
    // Compiled once here, so that each init inherits it.
    let _ = Filter::get(false);

    let mut leased = HashMap::new();
    // Taking a sandbox down takes the kernel milliseconds, in which the next can be launched.
    let mut dying = Vec::new();
    loop {
        let mut sources =
            [server.as_fd(), exits.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        poll(&mut sources, PollTimeout::NONE)?;
        let [requested, exited] = sources.map(|source| source.any() != Some(false));
        if exited {
            exits.read_signal()?;
        }
        match requested.then(|| server.receive()) {
            Some(Ok((Request::Launch(id, limits), mut descriptors))) => {
                let channel = Channel(descriptors.pop().ok_or(io::ErrorKind::InvalidData)?.into());
                match Child::spawn(cgroups.as_ref(), Some(&limits), Some(open_files), &channel) {
                    Ok(child) => drop(leased.insert(id, child)),
                    Err(error) => drop(channel.send(&Event::Failed(error), &[])),
                }
            }
            Some(Ok((Request::Release(id), _))) => match leased.remove(&id) {
                Some(child) => {
                    child.kill();
                    dying.push(child);
                }
                // An earlier launcher made it, and died before it could clean up.
                None => cgroups.iter().for_each(Cgroups::sweep),
            },
            // The server is gone. Dropping the children waits for them and removes their cgroups.
            Some(Err(_)) => {
                leased.values().for_each(Child::kill);
                return Ok(());
            }
            None => {}
        }
        dying.retain_mut(|child| !child.try_reap());
    }
}
