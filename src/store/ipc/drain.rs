//! Asks servers to finish their jobs and exit. It needs no database, so it works on the state of
//! any release.
//!
//! A drain lasts for as long as its command holds a lock. So the servers go back to work however
//! that command ends. Each server in turn holds a lock on its answer, until its process has exited
//! or it takes jobs again.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::control::{ControlMessage, DrainRequest, ServerId};
use crate::api::{Context, Result};
use crate::store::{Lock, Store};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// A server that has not answered by then does not know the message.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);
/// For a server to end its services and exit, or to notice that the drain is over.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Drain<'a> {
    store: &'a Store,
    request: DrainRequest,
    lock: Option<Lock>,
    pub draining: Vec<ServerId>,
    /// Those that have not answered.
    pub silent: Vec<ServerId>,
}

impl Store {
    pub fn drain(&self, all: bool) -> Result<Drain<'_>> {
        let request = DrainRequest {
            number: getrandom::u64().cannot("get random bytes")?,
            all,
        };
        self.sweep_drains();
        let folder = self.drain_folder(request);
        let lock = fs::create_dir(&folder)
            .and_then(|()| Lock::take(&folder))
            .cannot("begin a drain")?;
        let is_told =
            |server: &ServerId| self.notify(*server, ControlMessage::Drain(request)).is_ok();
        let mut drain = Drain {
            store: self,
            request,
            lock: Some(lock),
            draining: Vec::new(),
            silent: self.announced().filter(is_told).collect(),
        };
        let deadline = Instant::now() + ANSWER_TIMEOUT;
        while !drain.silent.is_empty() && Instant::now() < deadline {
            std::thread::sleep(POLL_INTERVAL);
            drain.silent.retain(|server| {
                // Asked first: a server without jobs answers and is gone.
                let is_dead = self.is_dead(*server);
                let answer =
                    fs::read_to_string(folder.join(server.to_string())).unwrap_or_default();
                drain.draining.extend((answer == "true").then_some(*server));
                answer.is_empty() && !is_dead
            });
        }
        Ok(drain)
    }

    /// What a drain that was killed has left.
    fn sweep_drains(&self) {
        let entries = fs::read_dir(self.folder.join("servers"));
        for entry in entries.into_iter().flatten().flatten() {
            let modified = entry.metadata().and_then(|folder| folder.modified());
            // A new one may not be locked yet.
            let is_old =
                modified.is_ok_and(|time| time.elapsed().unwrap_or_default() > ANSWER_TIMEOUT);
            if entry.file_name().to_string_lossy().starts_with("drain-")
                && is_old
                && let Ok(Some(_lock)) = Lock::try_take(&entry.path())
            {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
    }

    /// Says whether this process takes part. If it does, the drain waits until the file is closed.
    pub fn answer_drain(
        &self,
        request: DrainRequest,
        server: ServerId,
        takes_part: bool,
    ) -> io::Result<File> {
        let mut file = File::create(self.drain_folder(request).join(server.to_string()))?;
        file.lock()?;
        file.write_all(takes_part.to_string().as_bytes())?;
        Ok(file)
    }

    pub fn is_drain_wanted(&self, request: DrainRequest) -> bool {
        matches!(Lock::try_take(&self.drain_folder(request)), Ok(None))
    }

    fn drain_folder(&self, request: DrainRequest) -> PathBuf {
        self.folder
            .join(format!("servers/drain-{}", request.number))
    }
}

impl Drain<'_> {
    /// Returns how many servers have not exited. After `timeout`, those take jobs again.
    pub fn wait(&mut self, timeout: Option<Duration>) -> usize {
        self.wait_for_answers(timeout);
        self.lock = None;
        self.wait_for_answers(Some(SETTLE_TIMEOUT));
        let is_alive = |server: &&ServerId| !self.store.is_dead(**server);
        self.draining.iter().filter(is_alive).count()
    }

    fn wait_for_answers(&self, timeout: Option<Duration>) {
        let began = Instant::now();
        let folder = self.store.drain_folder(self.request);
        let is_held = |server: &ServerId| {
            matches!(Lock::try_take(&folder.join(server.to_string())), Ok(None))
        };
        while self.draining.iter().any(is_held)
            && timeout.is_none_or(|timeout| began.elapsed() < timeout)
        {
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    /// The id and the command line of the process that is `server`, if it can be found.
    pub fn process_of(&self, server: ServerId) -> Option<(u32, String)> {
        let fifo = self.store.fifo(server);
        let pids = fs::read_dir("/proc")
            .ok()?
            .flatten()
            .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let holds_it = |pid: &u32| {
            let mut files = fs::read_dir(format!("/proc/{pid}/fd"))
                .into_iter()
                .flatten()
                .flatten();
            files.any(|file| fs::read_link(file.path()).is_ok_and(|target| target == fifo))
        };
        let pid = pids.into_iter().find(holds_it)?;
        let words = fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?;
        Some((pid, words.replace('\0', " ").trim().to_owned()))
    }
}

impl Drop for Drain<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(self.store.drain_folder(self.request));
    }
}
