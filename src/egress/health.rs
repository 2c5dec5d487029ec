//! Notices when an agent's API keeps refusing it or can't be reached. Some agents would retry for
//! hours.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

/// How long failures may go on, with no success in between.
const TIMEOUT: Duration = Duration::from_secs(15);
/// A key that is refused this often in a row won't be accepted later.
const MAX_REFUSALS: u32 = 3;

#[derive(Default)]
pub struct Health(watch::Sender<Option<Trouble>>);

#[derive(Clone)]
struct Trouble {
    since: Instant,
    failures: u32,
    refusals: u32,
    cause: String,
}

impl Health {
    pub(super) fn note_success(&self) {
        self.0.send_if_modified(|trouble| trouble.take().is_some());
    }

    /// `began` is when the attempt started.
    pub(super) fn note_failure(&self, began: Instant, cause: String) {
        self.note(began, cause, 1, 0);
    }

    pub(super) fn note_refusal(&self, began: Instant, cause: String) {
        self.note(began, cause, 1, 1);
    }

    /// Explains a failure if the agent then gives up, but is no reason to stop it.
    pub(super) fn note_doubt(&self, began: Instant, cause: String) {
        self.note(began, cause, 0, 0);
    }

    fn note(&self, since: Instant, cause: String, failures: u32, refusals: u32) {
        self.0.send_modify(|trouble| {
            let earlier = trouble.take().unwrap_or(Trouble {
                since,
                failures: 0,
                refusals: 0,
                cause: String::new(),
            });
            *trouble = Some(Trouble {
                failures: earlier.failures + failures,
                refusals: earlier.refusals + refusals,
                cause,
                ..earlier
            });
        });
    }

    pub(super) fn is_unreachable(&self) -> bool {
        self.0
            .borrow()
            .as_ref()
            .is_some_and(|trouble| trouble.failures > 0 && trouble.refusals == 0)
    }

    /// What went wrong with the latest request, if anything.
    pub fn trouble(&self) -> Option<String> {
        self.0
            .borrow()
            .as_ref()
            .map(|trouble| trouble.cause.clone())
    }

    /// Returns when it is time to give up. One failure alone never is.
    pub async fn lost(&self) {
        let mut changes = self.0.subscribe();
        loop {
            let trouble = changes.borrow_and_update().clone();
            match trouble {
                Some(Trouble {
                    refusals: MAX_REFUSALS..,
                    ..
                }) => return,
                Some(Trouble {
                    failures: 2..,
                    since,
                    ..
                }) => {
                    if tokio::time::timeout_at(since + TIMEOUT, changes.changed())
                        .await
                        .is_err()
                    {
                        return;
                    }
                }
                _ => drop(changes.changed().await),
            }
        }
    }
}
