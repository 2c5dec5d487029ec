//! The jobs that this process is running.

use std::collections::HashMap;
use std::sync::Arc;

use nix::sys::signal::Signal;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::input::{Inbox, Input, has_ended, takes_none};
use super::slots::Slots;
use crate::run::Controller;
use crate::store::{ServerId, Store, Writer};
use crate::wire::{JobId, Result, Run};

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
}

/// How others reach a running job. None of it goes through the database.
#[derive(Clone)]
pub struct Handle {
    pub owner: String,
    pub controller: Controller,
    /// If it takes input.
    pub inbox: Option<Inbox>,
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
            stored_bytes: watch::Sender::new(0),
            running: Mutex::default(),
        }))
    }

    pub fn get(&self, id: JobId) -> Option<Handle> {
        self.running.lock().get(&id).cloned()
    }

    pub fn ids(&self) -> Vec<JobId> {
        self.running.lock().keys().copied().collect()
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

    pub(super) fn insert(&self, id: JobId, handle: Handle) {
        self.running.lock().insert(id, handle);
        self.added.notify_one();
    }

    pub(super) fn remove(&self, id: JobId) {
        self.running.lock().remove(&id);
    }
}
