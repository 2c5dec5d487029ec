//! Which servers are alive, and how another process gets word to one.
//!
//! Each server holds a FIFO open under `servers/`. Opening it to write succeeds for exactly as long
//! as that server lives, whatever ends it, and a line written there arrives whole.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, io};

use rustix::fs::{CWD, Mode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::net::unix::pipe;
use tokio::sync::mpsc;

use crate::api::{Context, JobId, RequestId, Result};
use crate::store::{Announcer, Store};

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ServerId(pub(in crate::store) i64);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum ControlMessage {
    Signal(JobId, i32),
    /// The operator's answers to a request.
    Allow(RequestId),
    Deny(RequestId),
    TokensChanged,
    /// With the number of a [request](Store::request) that has a job and its input.
    Input(u64),
    /// The same, with a job and the number of a socket that waits for its terminal.
    Attach(u64),
    /// A detached job's process has come or gone.
    DetachedChanged,
    /// These two hold the number of a receipt.
    Reload(u64),
    DropSpares(u64),
    Drain(DrainRequest),
    /// From this process itself: the state folder or its database is another one now.
    #[serde(skip)]
    StateReplaced,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct DrainRequest {
    pub(in crate::store) number: u64,
    /// Whether stdio servers are meant too.
    pub all: bool,
}

impl std::fmt::Display for ServerId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

pub struct ControlChannel {
    pub id: ServerId,
    messages: Lines<BufReader<pipe::Receiver>>,
    /// Brings the new FIFO when the state has been replaced.
    successors: mpsc::UnboundedReceiver<File>,
}

/// A file that tells the sender of a message, by going away, that it has been acted on.
pub struct Acknowledgement(PathBuf);

impl Drop for Acknowledgement {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

impl ControlChannel {
    pub async fn next_message(&mut self) -> io::Result<ControlMessage> {
        loop {
            let line = tokio::select! {
                line = self.messages.next_line() => line?.ok_or(io::ErrorKind::UnexpectedEof)?,
                Some(fifo) = self.successors.recv() => {
                    self.messages = lines(fifo)?;
                    return Ok(ControlMessage::StateReplaced);
                }
            };
            // A newer cordon may send what this one does not know.
            if let Ok(message) = serde_json::from_str(&line) {
                return Ok(message);
            }
        }
    }
}

impl Store {
    pub fn announce(&self) -> Result<ControlChannel> {
        let announce = || -> io::Result<ControlChannel> {
            let id = ServerId((getrandom::u64()? >> 1) as i64);
            let (sender, successors) = mpsc::unbounded_channel();
            let messages = lines(self.make_fifo(id)?)?;
            let _ = self.announcer.set(Announcer {
                id,
                successors: sender,
            });
            Ok(ControlChannel {
                id,
                messages,
                successors,
            })
        };
        announce().cannot(format_args!(
            "register this server in {}",
            self.folder.display()
        ))
    }

    pub fn own_server(&self) -> Option<ServerId> {
        self.announcer.get().map(|announcer| announcer.id)
    }

    pub(in crate::store) fn announce_again(&self) -> Result<()> {
        if let Some(Announcer { id, successors }) = self.announcer.get() {
            let fifo = self.make_fifo(*id).cannot(format_args!(
                "register this server in {}",
                self.folder.display()
            ))?;
            let _ = successors.send(fifo);
        }
        Ok(())
    }

    fn make_fifo(&self, id: ServerId) -> io::Result<File> {
        // Under its real name it must never be seen without a reader.
        let temporary = self.fifo(id).with_extension("new");
        rustix::fs::mkfifoat(CWD, &temporary, Mode::RUSR | Mode::WUSR)?;
        let fifo = File::options().read(true).write(true).open(&temporary)?;
        fs::rename(temporary, self.fifo(id)).map(|()| fifo)
    }

    pub fn withdraw(&self, server: ServerId) {
        let _ = fs::remove_file(self.fifo(server).with_extension("url"));
        let _ = fs::remove_file(self.fifo(server));
        self.withdraw_detached(server);
    }

    pub fn withdraw_detached(&self, server: ServerId) {
        if fs::remove_file(self.fifo(server).with_extension("detached")).is_ok() {
            self.notify_all(ControlMessage::DetachedChanged);
        }
    }

    /// Says that `server` is the process of a detached job.
    pub fn announce_detached(&self, server: ServerId) -> Result<()> {
        File::create(self.fifo(server).with_extension("detached")).cannot("register the job")?;
        self.notify_all(ControlMessage::DetachedChanged);
        Ok(())
    }

    pub fn detached_servers(&self) -> impl Iterator<Item = ServerId> {
        self.announced().filter(|server| {
            self.fifo(*server).with_extension("detached").exists() && !self.is_dead(*server)
        })
    }

    /// Says that this process serves HTTP, and at which origin a browser finds it.
    pub fn announce_origin(&self, origin: &str) -> Result<()> {
        let file = self
            .own_server()
            .map(|server| self.fifo(server).with_extension("url"));
        file.map_or(Ok(()), |file| {
            crate::store::write_atomically(&file, origin, 0o600)
        })
    }

    /// The HTTP servers that are running, each with its origin.
    pub fn http_servers(&self) -> impl Iterator<Item = (ServerId, String)> {
        let alive = self.announced().filter(|server| !self.is_dead(*server));
        alive.filter_map(|server| {
            Some((
                server,
                fs::read_to_string(self.fifo(server).with_extension("url")).ok()?,
            ))
        })
    }

    pub fn notify(&self, server: ServerId, message: ControlMessage) -> io::Result<()> {
        let line = serde_json::to_string(&message)? + "\n";
        self.open_fifo(server)?.write_all(line.as_bytes())
    }

    /// Returns how many servers have not acted on the message in time.
    pub fn ask_servers(&self, message: fn(u64) -> ControlMessage) -> usize {
        let ask = |server| {
            let number = getrandom::u64().ok()?;
            let receipt = self.receipt(number);
            fs::write(&receipt.0, "")
                .and_then(|()| self.notify(server, message(number)))
                .ok()
                .map(|()| receipt)
        };
        let (mut waiting, deadline): (Vec<_>, _) = (
            self.announced().filter_map(ask).collect(),
            Instant::now() + TIMEOUT,
        );
        while !waiting.is_empty() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
            waiting.retain(|receipt| receipt.0.exists());
        }
        waiting.len()
    }

    /// Has `server` act on what is too long for its FIFO. That waits in a file, and so does the
    /// answer.
    pub fn request(
        &self,
        server: ServerId,
        message: fn(u64) -> ControlMessage,
        body: &impl Serialize,
    ) -> Result<()> {
        let ask = || -> io::Result<Result<()>> {
            let number = getrandom::u64()?;
            let request = self.receipt(number);
            let answer = Acknowledgement(request.0.with_extension("answer"));
            fs::write(&request.0, serde_json::to_vec(body)?)?;
            self.notify(server, message(number))?;
            let deadline = Instant::now() + TIMEOUT;
            while request.0.exists() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(5));
            }
            let answer = fs::read(&answer.0).map_err(|_| {
                io::Error::other("it does not answer, and may be older than this cordon")
            })?;
            Ok(serde_json::from_slice(&answer)?)
        };
        ask().cannot("reach the job's server")?
    }

    /// The other side of [`Self::request`].
    pub async fn answer<T: DeserializeOwned>(
        &self,
        number: u64,
        act: impl AsyncFnOnce(T) -> Result<()>,
    ) -> io::Result<()> {
        let request = self.receipt(number);
        let outcome = act(serde_json::from_slice(&tokio::fs::read(&request.0).await?)?).await;
        tokio::fs::write(
            request.0.with_extension("answer"),
            serde_json::to_vec(&outcome)?,
        )
        .await
    }

    pub fn receipt(&self, number: u64) -> Acknowledgement {
        Acknowledgement(self.folder.join(format!("servers/receipt-{number}")))
    }

    pub(in crate::store) fn notify_all(&self, message: ControlMessage) {
        for server in self.announced() {
            // One that is dead has no need to know.
            let _ = self.notify(server, message);
        }
    }

    pub(in crate::store) fn is_dead(&self, server: ServerId) -> bool {
        self.open_fifo(server)
            .is_err_and(|error| matches!(error.raw_os_error(), Some(libc::ENXIO | libc::ENOENT)))
    }

    pub(in crate::store) fn announced(&self) -> impl Iterator<Item = ServerId> {
        let entries = fs::read_dir(self.folder.join("servers"))
            .into_iter()
            .flatten()
            .flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(ServerId))
    }

    fn open_fifo(&self, server: ServerId) -> io::Result<File> {
        File::options()
            .write(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(self.fifo(server))
    }

    pub(in crate::store) fn fifo(&self, server: ServerId) -> PathBuf {
        self.folder.join("servers").join(server.0.to_string())
    }
}

fn lines(fifo: File) -> io::Result<Lines<BufReader<pipe::Receiver>>> {
    Ok(BufReader::new(pipe::Receiver::from_file(fifo)?).lines())
}
