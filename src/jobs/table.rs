//! The jobs that this process is running.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::sys::signal::Signal;
use parking_lot::Mutex;
use tokio::net::UnixStream;
use tokio::sync::{Notify, mpsc, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::input::{Inbox, Input, has_ended, takes_none};
use super::slots::Slots;
use crate::api::{Code, Context, JobId, RequestId, Result, Run};
use crate::run::Controller;
use crate::store::{ServerId, Store, Writer};

const DRAIN_INTERVAL: std::time::Duration = std::time::Duration::from_millis(20);
const MAX_REPORTED: usize = 1024;

pub struct Jobs {
    pub store: Arc<Store>,
    pub writer: Writer,
    /// This process, as the records name it.
    pub server: ServerId,
    pub slots: Arc<Slots>,
    /// Calls and jobs, which a shutdown waits for.
    pub tasks: TaskTracker,
    /// Fires when the process is to end.
    pub stopping: CancellationToken,
    pub added: Notify,
    /// How much finished jobs have stored, all together.
    pub stored_bytes: watch::Sender<u64>,
    running: Mutex<HashMap<JobId, Handle>>,
    /// Ids that no stored job has, looked up ahead.
    pub(super) fresh_ids: Mutex<Vec<JobId>>,
    /// How many `cordon drain` commands wait for this process.
    drains: AtomicUsize,
    /// The latest requests that have ended a wait.
    reported: Mutex<VecDeque<RequestId>>,
    removed: Notify,
    /// Fires when there are detached jobs, whose processes may die without a word.
    pub has_detached: Notify,
}

/// How others reach a running job. None of it goes through the database.
#[derive(Clone)]
pub struct Handle {
    pub owner: String,
    pub controller: Controller,
    pub is_service: bool,
    /// If it takes input.
    pub inbox: Option<Inbox>,
    /// If it has a terminal, this takes the socket of whoever attaches.
    pub door: Option<mpsc::Sender<UnixStream>>,
    /// Its result so far, and in the end its result.
    pub status: watch::Receiver<Run>,
}

impl Jobs {
    pub fn new(store: Arc<Store>, server: ServerId) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            writer: Writer::start(Arc::clone(&store))?,
            store,
            server,
            slots: Arc::default(),
            tasks: TaskTracker::new(),
            stopping: CancellationToken::new(),
            added: Notify::new(),
            fresh_ids: Mutex::default(),
            stored_bytes: watch::Sender::new(0),
            running: Mutex::default(),
            drains: AtomicUsize::new(0),
            reported: Mutex::default(),
            removed: Notify::new(),
            has_detached: Notify::new(),
        }))
    }

    /// An id that no stored job has.
    pub async fn fresh_id(&self) -> Result<JobId> {
        if let Some(id) = self.fresh_ids.lock().pop() {
            return Ok(id);
        }
        let store = Arc::clone(&self.store);
        crate::blocking::unblock(move || store.fresh_job_id()).await
    }

    pub fn get(&self, id: JobId) -> Option<Handle> {
        self.running.lock().get(&id).cloned()
    }

    pub fn ids(&self) -> Vec<JobId> {
        self.running.lock().keys().copied().collect()
    }

    /// Call it with a slot in hand, so that a drain either sees the job or is seen by it.
    pub fn admit(&self) -> Result<()> {
        if self.drains.load(Ordering::SeqCst) == 0 {
            return Ok(());
        }
        let error = Code::Unavailable.because("this server is draining, so it starts no new job");
        Err(error
            .fix("try again once it has been restarted; its running jobs can still be followed"))
    }

    /// Refuses new jobs until `is_wanted` says no, or only services are left. Returns whether it
    /// came to that.
    pub async fn drain(&self, awaits_detached: bool, is_wanted: impl Fn() -> bool) -> bool {
        self.drains.fetch_add(1, Ordering::SeqCst);
        while is_wanted() {
            let services = self
                .running
                .lock()
                .values()
                .filter(|job| job.is_service)
                .count();
            if self.slots.running() <= services && !(awaits_detached && self.slots.detached() > 0) {
                return true;
            }
            tokio::time::sleep(DRAIN_INTERVAL).await;
        }
        self.drains.fetch_sub(1, Ordering::SeqCst);
        false
    }

    pub fn signal(&self, id: JobId, signal: Signal) {
        self.get(id).inspect(|job| job.controller.signal(signal));
    }

    pub async fn deliver(&self, id: JobId, input: Input) -> Result<()> {
        let job = self.get(id).ok_or_else(|| has_ended(id))?;
        let is_agent = job.status.borrow().agent.is_some();
        job.inbox
            .ok_or_else(|| takes_none(id, is_agent))?
            .deliver(id, input)
            .await
    }

    /// Connects a job's terminal to the socket with that number.
    pub async fn attach(&self, id: JobId, socket: u64) -> Result<()> {
        let door = self.get(id).ok_or_else(|| has_ended(id))?.door;
        let door = door.ok_or_else(|| Code::InvalidArgument.because("it has no terminal"))?;
        let socket = self.store.connect_terminal(socket).cannot("attach")?;
        door.send(socket).await.map_err(|_| has_ended(id))
    }

    /// Has the detached jobs of other processes count towards `max_running`. It can block.
    pub fn count_detached(&self) {
        self.slots.count_detached(|| {
            let others = self
                .store
                .detached_servers()
                .filter(|it| *it != self.server);
            others.count()
        });
        if self.slots.detached() > 0 {
            self.has_detached.notify_one();
        }
    }

    pub async fn await_none(&self) {
        while !self.running.lock().is_empty() {
            self.removed.notified().await;
        }
    }

    /// Whether `run` has a request that has ended no wait yet. Each ends only one.
    pub(super) fn has_news(&self, run: &Run) -> bool {
        let mut reported = self.reported.lock();
        let ids = run.requests.iter().map(|request| request.request_id);
        let new = Vec::from_iter(ids.filter(|id| !reported.contains(id)));
        reported.extend(&new);
        let excess = reported.len().saturating_sub(MAX_REPORTED);
        reported.drain(..excess);
        !new.is_empty()
    }

    pub(super) fn insert(&self, id: JobId, handle: Handle) {
        self.running.lock().insert(id, handle);
        self.added.notify_one();
    }

    pub(super) fn remove(&self, id: JobId) {
        self.running.lock().remove(&id);
        self.removed.notify_one();
    }
}
