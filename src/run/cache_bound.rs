//! Holds the caches to `max_bytes`, once a run that could write them has ended.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use cordon_policy::planner::PlanContext;

use super::runner::Runner;
use crate::blocking::unblock;
use crate::store::{Bound, Claim};
use crate::workspace::caches::Caches;

/// A server measures once for all the runs that end within this time.
const DELAY: Duration = Duration::from_millis(250);

impl Runner {
    /// In a server, the work is done behind the result.
    pub(super) async fn bound_caches(self: Arc<Self>, context: Arc<PlanContext>, took: Duration) {
        if !self.outlasts_runs() {
            return self.measure_caches(context, took).await;
        }
        let mut waiting = self.unmeasured.lock();
        if let Some(sum) = waiting.get_mut(&context.workspace.path) {
            return *sum += took;
        }
        waiting.insert(context.workspace.path.clone(), took);
        let this = Arc::clone(&self);
        tokio::spawn(async move {
            tokio::time::sleep(DELAY).await;
            let took = this.unmeasured.lock().remove(&context.workspace.path);
            this.measure_caches(context, took.unwrap_or_default()).await;
        });
    }

    async fn measure_caches(&self, context: Arc<PlanContext>, took: Duration) {
        let bound = async {
            let (caches, passed) = unblock(move || {
                let caches = Caches::new(&context.account().state_folder);
                let limit = Claim::new(Bound::CacheBytes, &context.settings.config);
                let passed = caches.account(&context.workspace.path, took, &limit)?;
                io::Result::Ok((caches, passed))
            })
            .await?;
            let Some(max_bytes) = passed else {
                return Ok(());
            };
            // Warm sandboxes keep their caches in use.
            self.pool.clear_and_wait().await;
            unblock(move || caches.shrink_to(max_bytes)).await
        };
        if let Err(error) = bound.await {
            tracing::warn!("can't keep the caches within their bound: {error}");
        }
    }
}
