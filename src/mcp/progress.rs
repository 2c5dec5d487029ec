//! Keeps a client informed during a long call. Some give up on one that stays quiet.

use std::convert::Infallible;
use std::time::Duration;

use cordon_policy::redact::Redactor;
use rmcp::RoleServer;
use rmcp::model::ProgressNotificationParam;
use rmcp::service::RequestContext;
use tokio::sync::mpsc;
use tokio::time::{Instant, interval_at};

use crate::api::text::printable;

/// A call that is over by then needs no progress.
pub const QUICK_CALL: Duration = Duration::from_millis(50);
pub const HEARTBEAT: Duration = Duration::from_secs(10);

/// Sends the work's `steps`, and a heartbeat. It never ends: the caller drops it with the call.
pub async fn report(
    context: &RequestContext<RoleServer>,
    mut steps: mpsc::Receiver<String>,
    redactor: &Redactor,
) -> Infallible {
    if let Some(token) = context.meta.get_progress_token() {
        let started = Instant::now();
        let mut heartbeat = interval_at(started + QUICK_CALL, HEARTBEAT);
        for count in 1_u32.. {
            let message = tokio::select! {
                _ = heartbeat.tick() => format!("running for {} s", started.elapsed().as_secs()),
                Some(step) = steps.recv() => printable(&redactor.text(&step), false),
            };
            let progress =
                ProgressNotificationParam::new(token.clone(), count.into()).with_message(message);
            if context.peer.notify_progress(progress).await.is_err() {
                break;
            }
        }
    }
    std::future::pending().await
}
