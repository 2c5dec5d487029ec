//! Finds denials in a job's error output while it runs. A program may retry what was refused until
//! its time-out, and the caller can act much sooner.

use std::convert::Infallible;
use std::time::Duration;

use cordon_policy::planner::DenialDetector;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, watch};

use crate::api::{Denial, HostRequest, Run, State};

/// Of a flood of output, only this much is read in each interval.
const MAX_UNREAD_BYTES: usize = 16 << 10;
const INTERVAL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct ErrorTail {
    unread: Mutex<Vec<u8>>,
    added: Notify,
}

impl ErrorTail {
    pub fn push(&self, bytes: &[u8]) {
        let mut unread = self.unread.lock();
        unread.extend(&bytes[bytes.len().saturating_sub(MAX_UNREAD_BYTES)..]);
        let excess = unread.len().saturating_sub(MAX_UNREAD_BYTES);
        unread.drain(..excess);
        self.added.notify_one();
    }

    pub async fn watch(
        &self,
        detector: DenialDetector,
        mut found: impl FnMut(Vec<Denial>),
    ) -> Infallible {
        loop {
            self.added.notified().await;
            // A short run has ended by then, and its output is read only once.
            tokio::time::sleep(INTERVAL).await;
            let lines: Vec<_> = {
                let mut unread = self.unread.lock();
                let end = memchr::memrchr(b'\n', &unread).map_or(0, |last| last + 1);
                unread.drain(..end).collect()
            };
            found(detector.denials(&String::from_utf8_lossy(&lines)));
        }
    }
}

/// Sends each denial and request of a running job to `progress`, once.
pub async fn report_denials(
    status: Option<watch::Receiver<Run>>,
    progress: &mpsc::Sender<String>,
) -> Infallible {
    let mut reported = Vec::new();
    if let Some(mut status) = status {
        status.mark_changed();
        while status.changed().await.is_ok() {
            let run = status.borrow_and_update();
            let denials = run
                .denials
                .iter()
                .map(|denial| format!("denied: {}", denial.hint));
            let requests = run
                .requests
                .iter()
                .map(|HostRequest { request_id, target }| {
                    format!(
                        "waiting to reach {target}; the operator can run `cordon request allow \
                         {request_id}`"
                    )
                });
            for line in denials
                .chain(requests)
                .filter(|_| run.state == State::Running)
            {
                if !reported.contains(&line) {
                    let _ = progress.try_send(line.clone());
                    reported.push(line);
                }
            }
        }
    }
    std::future::pending().await
}
