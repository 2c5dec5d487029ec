//! The hosts that one run waits for the operator to allow.

use std::collections::BTreeSet;
use std::time::Duration;

use cordon_policy::config::Target;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::api::{HostRequest, RequestId};

pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(300);
pub const MAX_OPEN: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Allowed,
    Denied,
    Unanswered,
    /// Too many questions were open for this one to be asked.
    NotAsked,
}

#[derive(Default)]
pub struct Questions {
    /// The oldest first.
    open: Vec<Question>,
    /// A program that retries must not wear the operator down.
    denied: BTreeSet<Target>,
    pub has_run_ended: bool,
}

/// One stands for all connections to its host and port. It stays open if they give up, so that the
/// next attempt finds it answered.
pub struct Question {
    pub id: RequestId,
    pub target: Target,
    pub expires: Instant,
    verdict: watch::Sender<Verdict>,
}

impl Questions {
    /// Returns what changes when the answer comes, or the verdict if there is nothing to wait for.
    pub fn ask(&mut self, target: &Target) -> Result<watch::Receiver<Verdict>, Verdict> {
        if let Some(question) = self.open.iter().find(|question| question.target == *target) {
            return Ok(question.verdict.subscribe());
        }
        if self.denied.contains(target) {
            return Err(Verdict::Denied);
        }
        if self.has_run_ended {
            return Err(Verdict::Unanswered);
        }
        let id = getrandom::u32().ok().filter(|_| self.open.len() < MAX_OPEN);
        let (verdict, answer) = watch::channel(Verdict::Unanswered);
        self.open.push(Question {
            id: RequestId(id.ok_or(Verdict::NotAsked)?),
            target: target.clone(),
            expires: Instant::now() + ANSWER_TIMEOUT,
            verdict,
        });
        Ok(answer)
    }

    /// Closes the `chosen` questions. Their connections go on once `act` has had their targets.
    pub fn settle(
        &mut self,
        chosen: impl Fn(&Question) -> bool,
        verdict: Verdict,
        mut act: impl FnMut(&Target),
    ) {
        for question in self.open.extract_if(.., |question| chosen(question)) {
            act(&question.target);
            question.verdict.send_replace(verdict);
            if verdict == Verdict::Denied {
                self.denied.insert(question.target);
            }
        }
    }

    /// No question expires sooner, not even one that is still to be asked.
    pub fn next_expiry(&self) -> Instant {
        self.open
            .first()
            .map_or(Instant::now() + ANSWER_TIMEOUT, |question| question.expires)
    }

    pub fn requests(&self) -> Vec<HostRequest> {
        let request = |question: &Question| HostRequest {
            request_id: question.id,
            target: question.target.to_string(),
        };
        self.open.iter().map(request).collect()
    }
}
