//! Notices when an agent's API keeps refusing it or can't be reached. Some agents would retry for
//! hours.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

/// How long an address that has never answered is tried. It is most likely wrong.
const NEVER_REACHED_TIMEOUT: Duration = Duration::from_secs(15);
/// How long any other failures may go on. After two minutes, an agent's next try may be a minute
/// off.
const OUTAGE_TIMEOUT: Duration = Duration::from_secs(200);
/// How long after the time that the API has named an agent may take to try again.
const RETRY_GRACE: Duration = Duration::from_secs(60);
/// A key that is refused this often in a row won't be accepted later.
const MAX_REFUSALS: u32 = 3;

#[derive(Default)]
pub struct Health(watch::Sender<Condition>);

#[derive(Clone, Default)]
struct Condition {
    /// It has answered, or is that of the agent's maker.
    is_right_address: bool,
    in_flight: usize,
    trouble: Option<Trouble>,
}

/// What has gone wrong since the last success.
#[derive(Clone)]
struct Trouble {
    since: Instant,
    failures: u32,
    refusals: u32,
    retry_at: Option<Instant>,
    cause: String,
}

/// How a request has gone. Each failure has its cause.
pub(in crate::net) enum Finding {
    Success,
    Unreachable(String),
    /// With its `Retry-After`.
    Unavailable(String, Option<Duration>),
    Refused(String),
    /// Explains a failure if the agent then gives up, but is no reason to stop it.
    Doubtful(String),
}

/// A request in flight. The run is not given up while there is one.
pub(in crate::net) struct Attempt<'a> {
    health: &'a Health,
    began: Instant,
}

impl Attempt<'_> {
    pub fn end(self, finding: Finding) {
        self.health.0.send_modify(|condition| {
            condition.is_right_address |= !matches!(finding, Finding::Unreachable(_));
            let (cause, failures, refusals, delay) = match finding {
                Finding::Success => return condition.trouble = None,
                Finding::Unreachable(cause) => (cause, 1, 0, None),
                Finding::Unavailable(cause, delay) => (cause, 1, 0, delay),
                Finding::Refused(cause) => (cause, 1, 1, None),
                Finding::Doubtful(cause) => (cause, 0, 0, None),
            };
            let trouble = condition.trouble.get_or_insert(Trouble {
                since: self.began,
                failures: 0,
                refusals: 0,
                retry_at: None,
                cause: String::new(),
            });
            if trouble.failures == 0 {
                trouble.since = self.began;
            }
            trouble.failures += failures;
            trouble.refusals += refusals;
            trouble.retry_at = trouble
                .retry_at
                .max(delay.map(|delay| Instant::now() + delay));
            trouble.cause = cause;
        });
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        self.health
            .0
            .send_modify(|condition| condition.in_flight -= 1);
    }
}

impl Health {
    pub(in crate::net) fn begin(&self) -> Attempt<'_> {
        self.0.send_modify(|condition| condition.in_flight += 1);
        Attempt {
            health: self,
            began: Instant::now(),
        }
    }

    /// From now on, failing to reach the API counts as an outage, and not as a mistake.
    pub(in crate::net) fn trust_address(&self) {
        self.0
            .send_modify(|condition| condition.is_right_address = true);
    }

    pub(in crate::net) fn is_unreachable(&self) -> bool {
        let trouble = &self.0.borrow().trouble;
        trouble
            .as_ref()
            .is_some_and(|trouble| trouble.failures > 0 && trouble.refusals == 0)
    }

    /// What went wrong with the latest request, if anything.
    pub fn trouble(&self) -> Option<String> {
        Some(self.0.borrow().trouble.as_ref()?.cause.clone())
    }

    /// Returns when it is time to give up.
    pub async fn lost(&self) {
        let mut changes = self.0.subscribe();
        loop {
            let deadline = changes.borrow_and_update().deadline();
            match deadline {
                Some(deadline) if deadline <= Instant::now() => return,
                Some(deadline) => drop(tokio::time::timeout_at(deadline, changes.changed()).await),
                None => drop(changes.changed().await),
            }
        }
    }
}

impl Condition {
    fn deadline(&self) -> Option<Instant> {
        let trouble = self.trouble.as_ref()?;
        if trouble.refusals >= MAX_REFUSALS {
            return Some(trouble.since);
        }
        // One failure alone never is a reason.
        if trouble.failures < 2 || self.in_flight > 0 {
            return None;
        }
        let timeout = if self.is_right_address {
            OUTAGE_TIMEOUT
        } else {
            NEVER_REACHED_TIMEOUT
        };
        Some(trouble.since + timeout).max(trouble.retry_at.map(|time| time + RETRY_GRACE))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After how many seconds the run is given up, if that is within an hour.
    async fn lost_after(health: &Health) -> Option<u64> {
        let began = Instant::now();
        let lost = tokio::time::timeout(Duration::from_secs(3600), health.lost()).await;
        lost.ok().map(|()| began.elapsed().as_secs())
    }

    fn after(findings: impl IntoIterator<Item = Finding>) -> Health {
        let health = Health::default();
        findings
            .into_iter()
            .for_each(|finding| health.begin().end(finding));
        health
    }

    #[tokio::test(start_paused = true)]
    async fn a_wrong_address_fails_quickly_and_an_outage_does_not() {
        let down = || Finding::Unreachable(String::new());
        let busy = |delay: Option<u64>| {
            Finding::Unavailable(String::new(), delay.map(Duration::from_secs))
        };
        let refused = || Finding::Refused(String::new());
        assert_eq!(lost_after(&after([down(), down()])).await, Some(15));
        assert_eq!(
            lost_after(&after([Finding::Success, down(), down()])).await,
            Some(200)
        );
        assert_eq!(
            lost_after(&after([busy(None), busy(None)])).await,
            Some(200)
        );
        assert_eq!(
            lost_after(&after([busy(Some(600)), busy(None)])).await,
            Some(660)
        );
        assert_eq!(
            lost_after(&after([down(), down(), Finding::Success, down()])).await,
            None
        );
        assert_eq!(
            lost_after(&after([refused(), refused(), refused()])).await,
            Some(0)
        );

        let health = after([down(), down()]);
        let retry = health.begin();
        assert_eq!(lost_after(&health).await, None);
        retry.end(down());
        assert_eq!(lost_after(&health).await, Some(0));
    }
}
