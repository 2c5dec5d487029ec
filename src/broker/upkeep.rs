//! Looks after the state: keeps it within its bounds, and notices when it has been deleted.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use nix::sys::signal::Signal;

use super::{Broker, Role, lock};
use crate::store::Holds;
use crate::wire::{Code, Result, Review};

/// How often the state is looked at while a job runs. A call looks anyway.
const STATE_CHECK_INTERVAL: Duration = Duration::from_secs(1);

impl Broker {
    /// Tells every other process what this one's config keeps.
    pub(super) fn claim_retention(&self) {
        if self.role != Role::Visitor
            && let Err(error) = self.store.claim_retention(&self.settings().config)
        {
            tracing::warn!("{error}");
        }
    }

    pub(super) async fn keep_pruned(self: Arc<Self>) {
        loop {
            self.prune().await;
            let keep = self.settings().config.jobs.keep.unless_zero().unwrap_or(Duration::MAX);
            let interval = (keep / 4).clamp(Duration::from_millis(250), Duration::from_secs(3600));
            let _ = tokio::time::timeout(interval, self.prune_now.notified()).await;
            self.claim_retention();
        }
    }

    pub(super) async fn prune(self: &Arc<Self>) {
        if let Err(error) = self.try_to_prune().await {
            tracing::warn!("{error}");
        }
    }

    async fn try_to_prune(self: &Arc<Self>) -> Result<()> {
        let pass = || {
            let broker = Arc::clone(self);
            let work = tokio::task::spawn_blocking(move || {
                let settings = broker.settings();
                Holds::sweep(&settings.account.state_folder);
                broker.store.prune(&settings.config)
            });
            async { work.await.map_err(|error| Code::Internal.because(error))? }
        };
        // A view says `pending` until stock is taken, which a crash can have prevented.
        let mut any_is_free = false;
        for id in pass().await? {
            if lock(&self.checked_views).insert(id) && self.open_view(id).await.is_ok() {
                any_is_free |= self.store.review(id) != Review::Pending;
            }
        }
        if any_is_free {
            pass().await?;
        }
        Ok(())
    }

    /// Pruning reads every record, so it waits until there is a sixteenth of the allowance to gain.
    pub(super) fn note_growth(&self, bytes: u64) {
        if self.growth.fetch_add(bytes, Ordering::Relaxed) + bytes > self.settings().config.jobs.max_bytes.0 / 16 {
            self.growth.store(0, Ordering::Relaxed);
            self.prune_now.notify_one();
        }
    }

    /// Without this, a job would outlast its token until the next call came.
    pub(super) async fn watch_state(self: Arc<Self>) {
        loop {
            self.job_added.notified().await;
            loop {
                tokio::time::sleep(STATE_CHECK_INTERVAL).await;
                if self.jobs.ids().is_empty() {
                    break;
                }
                if let Err(error) = self.store.check() {
                    tracing::debug!("{error}");
                }
            }
        }
    }

    /// The database is another one now. Its tokens count, and a job that it does not know could never be ended.
    pub(super) fn start_over(&self) {
        tracing::warn!("the state has been deleted or replaced; going on with what is there now");
        self.claim_retention();
        self.logins.end_revoked(&self.store);
        for id in self.jobs.ids() {
            if !self.store.job(id).is_ok_and(|job| job.is_some_and(|job| job.server == Some(self.id))) {
                self.jobs.signal(id, Signal::SIGTERM as i32);
            }
        }
    }
}
