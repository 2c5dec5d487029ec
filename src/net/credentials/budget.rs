//! Counts the tokens that an agent's job takes, and lets no request pass beyond a limit.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use cordon_policy::planner::PlanContext;
use http::{Request, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Frame;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use super::mask::Withheld;
use super::usage::Usage;
use crate::api::{Denial, DenialKind};
use crate::net::forward::{Body, Reply, plain};
use crate::net::traffic::{Tokens, Traffic};
use crate::store::Writer;

/// A reply is counted only when it comes, so this bounds how far a job can go beyond its limit.
const PARALLEL_UNDER_A_LIMIT: usize = 8;

pub struct Budget {
    /// For the job, with how to raise it.
    limit: Option<(u64, String)>,
    /// The agent and those that it extends, each with its limit for a day.
    agents: Vec<(String, Option<u64>)>,
    writer: Writer,
    places: Arc<Semaphore>,
}

/// One request. Dropping it counts what is left, also if no reply has come.
pub struct Charge {
    budget: Arc<Budget>,
    traffic: watch::Sender<Traffic>,
    request_bytes: Arc<AtomicU64>,
    /// Gone once all is counted.
    usage: Option<Usage>,
    /// It only asks how many tokens a text has, so its reply has no count.
    is_free: bool,
    charged: Tokens,
    _place: Option<OwnedSemaphorePermit>,
}

struct CountedBody(Body, Charge);

impl Budget {
    /// `max_tokens` is the caller's, and can only lower the profile's limit.
    pub fn new(context: &PlanContext, max_tokens: Option<u64>, writer: Writer) -> Self {
        let profile = &context.profile;
        let own = max_tokens.map(|most| {
            (
                most,
                "that was its `max_tokens`, so you can resume it".to_owned(),
            )
        });
        let how = format!(
            "resume it, or have the operator raise `tokens` under [limits] in the profile {}",
            profile.name
        );
        let of_profile = profile.limits.tokens.map(|most| (most.get(), how));
        let per_day = |name: &str| context.settings.config.agents.get(name)?.tokens_per_day;
        let agents = profile.agent_names(|_| true);
        Self {
            limit: of_profile.into_iter().chain(own).min_by_key(|it| it.0),
            agents: agents.map(|name| (name.into(), per_day(name))).collect(),
            writer,
            places: Semaphore::new(PARALLEL_UNDER_A_LIMIT).into(),
        }
    }

    pub fn has_limit(&self) -> bool {
        self.limit.is_some() || self.agents.iter().any(|(_, limit)| limit.is_some())
    }

    /// The error is the reply to a request that must not pass.
    pub(super) async fn admit(
        self: &Arc<Self>,
        request: &mut Request<Body>,
        traffic: &watch::Sender<Traffic>,
    ) -> Result<Charge, Box<Reply>> {
        let place = match self.has_limit() {
            true => Arc::clone(&self.places).acquire_owned().await.ok(),
            false => None,
        };
        let spent = traffic.borrow().tokens.total();
        let refusal = self.refusal(spent).await;
        if let Some(hint) =
            refusal.map_err(|error| plain(StatusCode::SERVICE_UNAVAILABLE, error))?
        {
            let denial = Denial::new(DenialKind::Limit, "tokens", &hint);
            traffic.send_modify(|traffic| traffic.out_of_tokens = Some(denial));
            return Err(plain(StatusCode::PAYMENT_REQUIRED, hint).into());
        }
        let request_bytes = Arc::<AtomicU64>::default();
        let sent = Arc::clone(&request_bytes);
        let count = move |frame: Frame<Bytes>| {
            sent.fetch_add(frame.data_ref().map_or(0, Bytes::len) as u64, Relaxed);
            frame
        };
        let path = request.uri().path();
        let is_free = path == "/v1/messages/count_tokens" || path.ends_with(":countTokens");
        let body = std::mem::take(request.body_mut());
        *request.body_mut() = body.map_frame(count).boxed_unsync();
        Ok(Charge {
            budget: Arc::clone(self),
            traffic: traffic.clone(),
            request_bytes,
            usage: Some(Usage::default()),
            is_free,
            charged: Tokens::default(),
            _place: place,
        })
    }

    async fn refusal(&self, spent: u64) -> crate::api::Result<Option<String>> {
        if let Some((limit, how)) = self.limit.as_ref().filter(|(limit, _)| spent >= *limit) {
            return Ok(Some(format!(
                "the job has taken {spent} tokens, and its limit is {limit}; {how}"
            )));
        }
        for (agent, limit) in &self.agents {
            let (Some(limit), name) = (limit, agent.clone()) else {
                continue;
            };
            // In the same queue, it comes after all that this process has counted.
            let today = self.writer.submit(move |store| store.tokens_today(&name));
            let today = today.await?;
            if today >= *limit {
                return Ok(Some(format!(
                    "{agent} has taken {today} tokens today, and its limit is {limit}; resume the job \
                     after midnight UTC, or have the operator raise `tokens_per_day` under [agents.{agent}]"
                )));
            }
        }
        Ok(None)
    }
}

impl Charge {
    /// For a request that has not reached the API, or that it has refused.
    pub fn waive(mut self) {
        self.usage = None;
    }

    pub fn count(self, reply: Reply) -> Reply {
        let apis = reply.extensions().get::<Withheld>().map(|it| it.0);
        if !apis.unwrap_or(reply.status()).is_success() {
            self.waive();
            return reply;
        }
        reply.map(|body| CountedBody(body, self).boxed_unsync())
    }

    fn finish(&mut self) {
        if let Some(mut usage) = self.usage.take() {
            let estimated = usage.finish(self.request_bytes.load(Relaxed));
            self.raise_to(if self.is_free {
                usage.counted
            } else {
                estimated
            });
        }
    }

    fn raise_to(&mut self, now: Tokens) {
        let before = std::mem::replace(&mut self.charged, now);
        if now == before {
            return;
        }
        self.traffic.send_modify(|Traffic { tokens, .. }| {
            tokens.input = tokens.input.saturating_add(now.input - before.input);
            tokens.output = tokens.output.saturating_add(now.output - before.output);
        });
        let (budget, more) = (Arc::clone(&self.budget), now.total() - before.total());
        drop(self.budget.writer.submit(move |store| {
            let agents = budget.agents.iter().map(|(name, _)| name.as_str());
            let added = store.add_tokens(agents, more);
            added.inspect_err(|error| tracing::warn!("the day's tokens are not counted: {error}"))
        }));
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.finish();
    }
}

impl hyper::body::Body for CountedBody {
    type Data = Bytes;
    type Error = hyper::Error;

    /// Each part is counted before the agent has it, and so before its next request.
    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Self(body, charge) = &mut *self;
        let frame = ready!(Pin::new(&mut *body).poll_frame(context));
        if let (Some(Ok(frame)), Some(usage)) = (&frame, &mut charge.usage) {
            usage.push(frame.data_ref().map_or(&[], |bytes| bytes));
            let counted = usage.counted;
            charge.raise_to(counted);
        }
        if !matches!(frame, Some(Ok(_))) || body.is_end_stream() {
            charge.finish();
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }
}
