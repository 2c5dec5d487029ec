//! Holds the number of running jobs to `max_running`, with as many calls waiting.
//!
//! A semaphore would do, but that a reload can change the limit.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::sync::Notify;

use crate::api::{Code, Result};

#[derive(Default)]
pub struct Slots {
    running: AtomicUsize,
    /// Those that have processes of their own.
    detached: AtomicUsize,
    /// So that an older count can't take the place of a newer one.
    counting: parking_lot::Mutex<()>,
    waiting: AtomicUsize,
    freed: Notify,
}

pub struct Slot(Arc<Slots>);

struct Place<'a>(&'a AtomicUsize);

impl Slots {
    pub async fn acquire(self: &Arc<Self>, limit: usize, timeout: Duration) -> Result<Slot> {
        let join = |count: &AtomicUsize, others: usize| {
            count
                .fetch_update(Ordering::SeqCst, Ordering::SeqCst, |n| {
                    (n + others < limit).then_some(n + 1)
                })
                .is_ok()
        };
        let busy = |what| {
            let error = Code::Busy.because(format_args!(
                "{limit} jobs are running, which is max_running, and {what}"
            ));
            error.fix("wait for one to end, or end one with job_kill")
        };
        if !join(&self.running, self.detached()) {
            let _place = join(&self.waiting, 0)
                .then(|| Place(&self.waiting))
                .ok_or_else(|| busy("as many calls are waiting"))?;
            let turn = async {
                while !join(&self.running, self.detached()) {
                    self.freed.notified().await;
                }
            };
            tokio::time::timeout(timeout, turn)
                .await
                .map_err(|_| busy("none ended in time"))?;
            // Wake-ups that nobody was waiting for count as one, so this one is passed on.
            self.freed.notify_one();
        }
        Ok(Slot(Arc::clone(self)))
    }

    pub(super) fn count_detached(&self, count: impl FnOnce() -> usize) {
        let _turn = self.counting.lock();
        self.detached.store(count(), Ordering::SeqCst);
        self.freed.notify_one();
    }

    pub fn detached(&self) -> usize {
        self.detached.load(Ordering::SeqCst)
    }

    /// In this process.
    pub fn running(&self) -> usize {
        self.running.load(Ordering::SeqCst)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.running.fetch_sub(1, Ordering::SeqCst);
        self.0.freed.notify_one();
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::SeqCst);
    }
}
