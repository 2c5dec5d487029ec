//! The job table, and the one path that every call takes: admit, record, plan, run, redact.
//!
//! A tool can act only through a [`Call`], and only [`Broker::call`] makes one.

mod agent;
mod call;
mod caller;
mod capture;
mod commands;
mod disk;
mod execution;
mod files;
mod git;
mod helper;
mod history;
mod host;
mod job;
mod launch;
mod outfit;
mod pipes;
mod rate;
mod remote;
mod review;
mod settings;
mod site;
mod slots;
mod spares;
mod status;
mod trial;
mod upkeep;
mod views;
mod watch;

use std::collections::HashSet;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

pub use agent::{AgentStatus, Prompt, Sequel};
pub use call::{Answer, Call, Client, ToolSpec};
pub use caller::Caller;
pub use capture::Excerpt;
pub use commands::{Exec, Work};
pub use execution::{Execution, admit_limits};
pub use files::FileContent;
pub use history::{History, parse_signal};
pub use job::Job;
pub use launch::Timing;
pub use outfit::Outfit;
pub use remote::{FOR_EVER, HostSummary};
pub use review::LISTED_CHANGES;
pub use settings::{Overrides, Settings};
pub use site::Site;
pub use status::Status;
use tokio::sync::{Notify, OnceCell, Semaphore, mpsc};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::fleet::Fleet;
use crate::review::View;
use crate::sandbox::{Cgroups, Launcher};
use crate::store::{Notice, Presence, Receipt, ServerId, Store};
use crate::wire::{Confinement, JobId, Result};

/// File operations are short, so they queue apart from jobs, which may hold their places for hours.
const PARALLEL_FILE_OPERATIONS: usize = 32;

/// What a process does with the state. That decides whether its config has a say in what is kept.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Server,
    /// A command that makes a job.
    Runner,
    /// A command that only looks at jobs, or applies their changes.
    Visitor,
}

pub struct Broker {
    settings: Mutex<Arc<Settings>>,
    store: Arc<Store>,
    id: ServerId,
    /// The reason, if there are none.
    cgroups: Result<Cgroups>,
    launcher: Launcher,
    spares: spares::Spares,
    fleet: Fleet,
    jobs: job::Table,
    slots: Arc<slots::Slots>,
    file_slots: Semaphore,
    rates: rate::Rates,
    logins: caller::Logins,
    /// What a trial sandbox enforced.
    probe: OnceCell<Confinement>,
    versions: agent::Versions,
    /// Bytes that jobs have stored since the last pruning.
    growth: AtomicU64,
    prune_now: Notify,
    job_added: Notify,
    /// The views past retention that have been looked at and are really pending.
    checked_views: Mutex<HashSet<JobId>>,
    role: Role,
    checkpoint_now: Notify,
    /// Takes requests for a reload, if this process reloads.
    reloads: OnceLock<mpsc::UnboundedSender<Receipt>>,
    /// Calls and jobs, which a shutdown waits for.
    work: TaskTracker,
    stopping: CancellationToken,
}

impl Broker {
    pub fn start(settings: Arc<Settings>, cgroups: Result<Cgroups>, role: Role) -> Result<Arc<Self>> {
        let store = Arc::new(Store::open(&settings.account.state_folder)?);
        View::recover_all(&store);
        let presence = store.announce()?;
        let broker = Arc::new(Self {
            settings: Mutex::new(settings),
            store,
            id: presence.id,
            launcher: Launcher::start(cgroups.clone().ok())?,
            cgroups,
            spares: spares::Spares::default(),
            fleet: Fleet::default(),
            jobs: job::Table::default(),
            slots: Arc::default(),
            file_slots: Semaphore::new(PARALLEL_FILE_OPERATIONS),
            rates: rate::Rates::default(),
            logins: caller::Logins::default(),
            probe: OnceCell::new(),
            versions: agent::Versions::default(),
            growth: AtomicU64::new(0),
            prune_now: Notify::new(),
            job_added: Notify::new(),
            checked_views: Mutex::default(),
            role,
            checkpoint_now: Notify::new(),
            reloads: OnceLock::new(),
            work: TaskTracker::new(),
            stopping: CancellationToken::new(),
        });
        tokio::spawn(Arc::clone(&broker).take_notices(presence));
        broker.claim_retention();
        tokio::spawn(Arc::clone(&broker).watch_state());
        if role == Role::Server {
            tokio::spawn(Arc::clone(&broker).keep_pruned());
        }
        let own = Arc::clone(&broker);
        tokio::spawn(async move { tokio::join!(own.spares.expire(), own.keep_checkpointed()) });
        Ok(broker)
    }

    pub fn settings(&self) -> Arc<Settings> {
        Arc::clone(&lock(&self.settings))
    }

    /// Running jobs keep the settings that they started with.
    pub fn reload(&self, settings: Settings) {
        self.fleet.keep_only(&settings.machines);
        *lock(&self.settings) = Arc::new(settings);
        self.claim_retention();
        self.spares.clear();
        self.prune_now.notify_one();
    }

    /// Other processes' requests for a reload. Each waits until its receipt is dropped.
    pub fn reload_requests(&self) -> mpsc::UnboundedReceiver<Receipt> {
        let (sender, requests) = mpsc::unbounded_channel();
        let _ = self.reloads.set(sender);
        requests
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Ends every job, and returns when nothing of them is left.
    pub async fn shut_down(self: &Arc<Self>) {
        self.stopping.cancel();
        self.work.close();
        self.work.wait().await;
        if self.role != Role::Server {
            self.prune().await;
        }
        self.spares.clear();
        tokio::join!(self.launcher.stop(), self.fleet.close());
        self.store.withdraw(self.id);
    }

    async fn take_notices(self: Arc<Self>, mut presence: Presence) {
        while let Ok(notice) = presence.next_notice().await {
            match notice {
                Notice::Signal(id, signal) => self.jobs.signal(id, signal),
                Notice::TokensChanged => self.logins.end_revoked(&self.store),
                Notice::StateReplaced => self.start_over(),
                Notice::DropSpares(number) => {
                    self.spares.clear_and_wait().await;
                    drop(self.store.receipt(number));
                }
                Notice::Reload(number) => {
                    let receipt = self.store.receipt(number);
                    let _ = self.reloads.get().map(|reloads| reloads.send(receipt));
                }
            }
        }
    }

    /// A checkpoint syncs the disk, and no call should wait for that.
    async fn keep_checkpointed(self: &Arc<Self>) {
        loop {
            self.checkpoint_now.notified().await;
            let broker = Arc::clone(self);
            if let Ok(Err(error)) = tokio::task::spawn_blocking(move || broker.store.checkpoint()).await {
                tracing::warn!("{error}");
            }
        }
    }
}

/// A panic in one call must not take the others down, and no lock here is held across a broken invariant.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Without a duration, for ever.
pub async fn sleep_for(duration: Option<Duration>) {
    match duration {
        Some(Duration::ZERO) => {}
        Some(duration) => tokio::time::sleep(duration).await,
        None => std::future::pending().await,
    }
}
