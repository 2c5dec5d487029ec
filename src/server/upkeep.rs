//! Looks after the state in the background: keeps it within its bounds, and notices when it has
//! been deleted.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::api::{JobId, Review, Span};
use crate::blocking::unblock;
use crate::broker::Broker;
use crate::store::Holds;

/// How often the state is looked at while a job runs. A call looks anyway.
const STATE_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// What a process does with the state. That decides whether its config has a say in what is kept.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Server,
    /// The process of one job, which outlasts the server or command that has asked for it.
    DetachedJob,
    /// A command that makes a job.
    JobCommand,
    /// A command that only looks at jobs, or applies their changes.
    OtherCommand,
}

pub struct Upkeep {
    broker: Arc<Broker>,
    role: Role,
    prune_now: Notify,
    /// The views past retention that have been looked at, and are really pending.
    checked_views: Mutex<HashSet<JobId>>,
}

impl Upkeep {
    pub fn start(broker: Arc<Broker>, role: Role) -> Arc<Self> {
        let upkeep = Arc::new(Self {
            broker,
            role,
            prune_now: Notify::new(),
            checked_views: Mutex::default(),
        });
        // Before the first job, which another process could otherwise remove.
        upkeep.claim_retention();
        let this = Arc::clone(&upkeep);
        tokio::spawn(async move {
            tokio::join!(
                this.watch_state(),
                this.watch_detached(),
                this.keep_log_flushed(),
                this.broker.runner.pool.expire()
            )
        });
        if role == Role::Server {
            tokio::spawn(Arc::clone(&upkeep).keep_pruned());
        }
        upkeep
    }

    /// It can block.
    pub fn settings_have_changed(&self) {
        self.claim_retention();
        self.prune_now.notify_one();
    }

    /// A command prunes as it ends, so that the state stays bounded where no server ever runs.
    pub async fn finish(self: &Arc<Self>) {
        if self.role != Role::Server {
            self.prune().await;
        }
    }

    /// Tells every other process what this one's config keeps.
    fn claim_retention(&self) {
        if self.role != Role::OtherCommand
            && let Err(error) = self
                .broker
                .store()
                .claim_retention(&self.broker.settings().config)
        {
            tracing::warn!("{error}");
        }
    }

    async fn keep_pruned(self: Arc<Self>) {
        let mut stored = self.broker.jobs.stored_bytes.subscribe();
        loop {
            let before = *stored.borrow();
            self.prune().await;
            let settings = self.broker.settings();
            let limits = settings.config.jobs;
            let ages = [limits.keep, settings.config.checkpoints.keep].map(Span::unless_zero);
            let keep = ages.into_iter().flatten().min().unwrap_or(Duration::MAX);
            drop(settings);
            // Pruning reads every record, so it waits until there is a sixteenth of the allowance
            // to gain.
            let has_grown = async {
                drop(
                    stored
                        .wait_for(|total| total - before > limits.max_bytes.0 / 16)
                        .await,
                )
            };
            tokio::select! {
                () = sleep((keep / 4).clamp(Duration::from_millis(250), Duration::from_secs(3600))) => {}
                () = has_grown => {}
                () = self.prune_now.notified() => {}
            }
        }
    }

    async fn prune(self: &Arc<Self>) {
        // A view says `pending` until stock is taken, which a crash can have prevented.
        let mut any_is_free = false;
        for id in self.prune_once().await {
            let is_unchecked = self.checked_views.lock().insert(id);
            if is_unchecked && self.broker.views().open(id).await.is_ok() {
                any_is_free |= self.broker.store().review(id) != Review::Pending;
            }
        }
        if any_is_free {
            self.prune_once().await;
        }
    }

    /// Returns the views that are kept only because they are pending.
    async fn prune_once(self: &Arc<Self>) -> Vec<JobId> {
        let this = Arc::clone(self);
        let pruned = unblock(move || {
            let settings = this.broker.settings();
            this.claim_retention();
            Holds::sweep(&settings.account.state_folder);
            let pending = this.broker.store().prune(&settings.config);
            crate::review::sweep(this.broker.store(), Some(&settings.config));
            pending
        });
        pruned
            .await
            .inspect_err(|error| tracing::warn!("{error}"))
            .unwrap_or_default()
    }

    /// That syncs the disk, and no write should wait for that.
    async fn keep_log_flushed(&self) {
        loop {
            self.broker.store().flush_due.notified().await;
            let store = Arc::clone(self.broker.store());
            if let Err(error) = unblock(move || store.flush_log()).await {
                tracing::warn!("{error}");
            }
        }
    }

    async fn watch_detached(&self) {
        loop {
            let jobs = Arc::clone(&self.broker.jobs);
            jobs.has_detached.notified().await;
            sleep(STATE_CHECK_INTERVAL / 2).await;
            unblock(move || jobs.count_detached()).await;
        }
    }

    /// Without this, a job would outlast its token until the next call came.
    async fn watch_state(&self) {
        let jobs = &self.broker.jobs;
        loop {
            jobs.added.notified().await;
            sleep(STATE_CHECK_INTERVAL).await;
            while !jobs.ids().is_empty() {
                let store = Arc::clone(&jobs.store);
                if let Err(error) = unblock(move || store.check()).await {
                    tracing::debug!("{error}");
                }
                sleep(STATE_CHECK_INTERVAL).await;
            }
        }
    }
}
