//! Starts this binary again as the [launcher](cordon_sandbox::launcher), and sends it requests.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::sync::atomic::{AtomicU64, Ordering};

use cordon_sandbox::Cgroups;
use cordon_sandbox::launcher::{Request, Settings};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::{mpsc, oneshot};

use super::channel::AsyncChannel;
use super::file_operation;
use crate::api::{Context, Result};

/// The argument that makes this binary a launcher.
pub const LAUNCHER_ARGUMENT: &str = "--internal-launcher";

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
        let open_files = raise_open_files().cannot("raise the limit on open files")?;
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

    /// Returns the supervisor's end of the new process's channel.
    pub(super) fn launch(
        &self,
        request: impl FnOnce(u64) -> Request,
    ) -> Result<(UnixStream, Lease)> {
        let (ours, theirs) = UnixStream::pair().cannot("make a channel to the sandbox")?;
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        // If this is never delivered, `theirs` closes and the sandbox fails to start.
        let _ = self
            .messages
            .send(LauncherMessage::Send(request(id), Some(theirs)));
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

/// Raises this process's limit to the most that it may have. Returns what that was.
pub fn raise_open_files() -> io::Result<u64> {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    )?;
    Ok(current.unwrap_or(u64::MAX))
}

pub fn serve_launcher() -> io::Result<()> {
    cordon_sandbox::launcher::serve(file_operation::run)
}
