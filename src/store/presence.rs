//! Which servers are alive, and how another process gets word to one.
//!
//! Each server holds a FIFO open under `servers/`. Opening it to write succeeds for exactly as long as
//! that server lives, whatever ends it, and a line written there arrives whole.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, io};

use nix::sys::stat::Mode;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::net::unix::pipe;
use tokio::sync::mpsc;

use super::Store;
use crate::wire::{Context, JobId, Result};

const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ServerId(pub(super) i64);

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Notice {
    Signal(JobId, i32),
    TokensChanged,
    /// These two hold the number of a receipt.
    Reload(u64),
    DropSpares(u64),
    /// From this process itself: the state folder or its database is another one now.
    #[serde(skip)]
    StateReplaced,
}

pub struct Presence {
    pub id: ServerId,
    notices: Lines<BufReader<pipe::Receiver>>,
    /// Brings the new FIFO when the state has been replaced.
    successors: mpsc::UnboundedReceiver<File>,
}

pub(super) struct Announcer {
    id: ServerId,
    successors: mpsc::UnboundedSender<File>,
}

/// A file that tells the sender of a notice, by going away, that it has been acted on.
pub struct Receipt(PathBuf);

impl Drop for Receipt {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

impl Presence {
    pub async fn next_notice(&mut self) -> io::Result<Notice> {
        loop {
            let line = tokio::select! {
                line = self.notices.next_line() => line?.ok_or(io::ErrorKind::UnexpectedEof)?,
                Some(fifo) = self.successors.recv() => {
                    self.notices = lines(fifo)?;
                    return Ok(Notice::StateReplaced);
                }
            };
            // A newer cordon may send what this one does not know.
            if let Ok(notice) = serde_json::from_str(&line) {
                return Ok(notice);
            }
        }
    }
}

impl Store {
    pub fn announce(&self) -> Result<Presence> {
        let announce = || -> io::Result<Presence> {
            let id = ServerId((getrandom::u64()? >> 1) as i64);
            let (sender, successors) = mpsc::unbounded_channel();
            let notices = lines(self.make_fifo(id)?)?;
            let _ = self.announcer.set(Announcer { id, successors: sender });
            Ok(Presence { id, notices, successors })
        };
        announce().cannot(format_args!("register this server in {}", self.folder.display()))
    }

    pub(super) fn announce_again(&self) -> Result<()> {
        if let Some(Announcer { id, successors }) = self.announcer.get() {
            let fifo = self.make_fifo(*id).cannot(format_args!("register this server in {}", self.folder.display()))?;
            let _ = successors.send(fifo);
        }
        Ok(())
    }

    fn make_fifo(&self, id: ServerId) -> io::Result<File> {
        // Under its real name it must never be seen without a reader.
        let draft = self.fifo(id).with_extension("new");
        nix::unistd::mkfifo(&draft, Mode::S_IRUSR | Mode::S_IWUSR)?;
        let fifo = File::options().read(true).write(true).open(&draft)?;
        fs::rename(draft, self.fifo(id)).map(|()| fifo)
    }

    pub fn withdraw(&self, server: ServerId) {
        let _ = fs::remove_file(self.fifo(server));
    }

    pub fn notify(&self, server: ServerId, notice: Notice) -> io::Result<()> {
        let line = serde_json::to_string(&notice)? + "\n";
        self.open_fifo(server)?.write_all(line.as_bytes())
    }

    /// Returns how many servers have not acted on the notice in time.
    pub fn ask_servers(&self, notice: fn(u64) -> Notice) -> usize {
        let ask = |server| {
            let number = getrandom::u64().ok()?;
            let receipt = self.receipt(number);
            fs::write(&receipt.0, "").and_then(|()| self.notify(server, notice(number))).ok().map(|()| receipt)
        };
        let (mut waiting, deadline): (Vec<_>, _) =
            (self.announced().filter_map(ask).collect(), Instant::now() + PATIENCE);
        while !waiting.is_empty() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
            waiting.retain(|receipt| receipt.0.exists());
        }
        waiting.len()
    }

    pub fn receipt(&self, number: u64) -> Receipt {
        Receipt(self.folder.join(format!("servers/receipt-{number}")))
    }

    pub(super) fn notify_all(&self, notice: Notice) {
        for server in self.announced() {
            // One that is dead has no need to know.
            let _ = self.notify(server, notice);
        }
    }

    pub(super) fn is_dead(&self, server: ServerId) -> bool {
        self.open_fifo(server).is_err_and(|error| matches!(error.raw_os_error(), Some(libc::ENXIO | libc::ENOENT)))
    }

    pub(super) fn announced(&self) -> impl Iterator<Item = ServerId> {
        let entries = fs::read_dir(self.folder.join("servers")).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(ServerId))
    }

    fn open_fifo(&self, server: ServerId) -> io::Result<File> {
        File::options().write(true).custom_flags(libc::O_NONBLOCK).open(self.fifo(server))
    }

    fn fifo(&self, server: ServerId) -> PathBuf {
        self.folder.join("servers").join(server.0.to_string())
    }
}

fn lines(fifo: File) -> io::Result<Lines<BufReader<pipe::Receiver>>> {
    Ok(BufReader::new(pipe::Receiver::from_file(fifo)?).lines())
}
