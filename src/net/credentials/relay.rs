//! Carries an agent's requests to its API, and adds the key that the sandbox never holds.
//!
//! The agent finds the relay at a port of its own loopback, or under the API's real name.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use cordon_policy::config::{Origin, Target};
use http::header::{AUTHORIZATION, RETRY_AFTER, UPGRADE};
use http::{HeaderName, HeaderValue, Method, Request, StatusCode};
use secrecy::{ExposeSecret, SecretString};

use super::budget::Budget;
use super::mask::Mask;
use super::subscription::{Failure, Subscription};
use super::upstream;
use crate::api::{Code, Result};
use crate::net::forward;
use crate::net::forward::{Background, Body, Reply, Stream, plain};
use crate::net::rules::gate::Gate;
use crate::net::rules::health::Finding;

const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(24 * 3600);
/// A shorter key is a word that a local server wants, such as `none`. A model may well say it.
const SHORTEST_MASKED_KEY: usize = 10;

pub struct Relay {
    upstream: Origin,
    /// The host that it answers for. Without one, it has a port.
    pub name: Option<Target>,
    key: Key,
    /// It gets one when its run becomes a job.
    pub budget: OnceLock<Arc<Budget>>,
}

enum Key {
    Fixed {
        /// Its name, for the message when it is refused.
        secret: String,
        header: HeaderName,
        value: HeaderValue,
        mask: Mask,
    },
    Subscription(Subscription),
}

impl Relay {
    /// `secret` is the name of `key`.
    pub fn new(
        upstream: Origin,
        header: Option<&str>,
        secret: &str,
        key: &SecretString,
    ) -> Result<Self> {
        let header = header.map_or(Ok(AUTHORIZATION), |name| {
            let invalid = |_| {
                Code::InvalidArgument
                    .because(format_args!("{name:?} is not the name of an HTTP header"))
            };
            HeaderName::try_from(name.trim()).map_err(invalid)
        })?;
        let scheme = if header == AUTHORIZATION {
            "Bearer "
        } else {
            ""
        };
        let mut value =
            HeaderValue::try_from(format!("{scheme}{}", key.expose_secret())).map_err(|_| {
                Code::InvalidArgument
                    .because("the API key holds a line break or a control character")
            })?;
        value.set_sensitive(true);
        Ok(Self {
            upstream,
            name: None,
            budget: OnceLock::new(),
            key: Key::Fixed {
                secret: secret.to_owned(),
                header,
                value,
                mask: Mask::new(
                    Some(key.expose_secret()).filter(|key| key.len() >= SHORTEST_MASKED_KEY),
                ),
            },
        })
    }

    pub fn of_subscription(subscription: Subscription) -> Self {
        let upstream = subscription.api();
        Self {
            name: Some(upstream.target.clone()),
            upstream,
            key: Key::Subscription(subscription),
            budget: OnceLock::new(),
        }
    }

    /// Waits for what must not be cut short when the run ends.
    pub(in crate::net) async fn settle(&self) {
        if let Key::Subscription(subscription) = &self.key {
            subscription.settle().await;
        }
    }

    pub(in crate::net) async fn serve(&self, inside: impl Stream, gate: &Arc<Gate>) {
        let background = Background::default();
        forward::serve_http(inside, |request| self.answer(request, gate, &background)).await;
    }

    async fn answer(
        &self,
        mut request: Request<Body>,
        gate: &Arc<Gate>,
        background: &Background,
    ) -> Reply {
        // TRACE asks a server to repeat the request, key included.
        if [Method::TRACE, Method::CONNECT].contains(request.method()) {
            return plain(
                StatusCode::METHOD_NOT_ALLOWED,
                "the relay carries only API requests",
            );
        }
        // Codex tries a WebSocket first, and on this answer falls back at once.
        if request.headers().contains_key(UPGRADE) {
            return plain(
                StatusCode::UPGRADE_REQUIRED,
                "the relay carries no WebSocket",
            );
        }
        if matches!(self.key, Key::Subscription(_)) {
            gate.health.trust_address();
        }
        // Agents also probe paths that say little about the key, either way.
        let is_work = request.method() == Method::POST;
        for before_request in gate.before_request.iter().filter(|_| is_work) {
            before_request().await;
        }
        let mut charge = None;
        if let Some(budget) = self.budget.get().filter(|_| !request.method().is_safe()) {
            match budget.admit(&mut request, &gate.traffic).await {
                Ok(admitted) => charge = Some(admitted),
                Err(refusal) => return *refusal,
            }
        }
        let attempt = gate.health.begin();
        forward::strip_hop_by_hop(request.headers_mut());
        request.headers_mut().remove(AUTHORIZATION);

        let upstream = &self.upstream;
        let (outcome, key) = match &self.key {
            Key::Fixed {
                secret,
                header,
                value,
                mask,
            } => {
                request.headers_mut().insert(header, value.clone());
                let outcome =
                    upstream::relay(upstream, request, mask.clone(), gate, background).await;
                (outcome.map_err(Failure::from), secret.as_str())
            }
            Key::Subscription(subscription) => (
                subscription.send(request, gate, background).await,
                "the login",
            ),
        };
        let has_arrived = match &outcome {
            Ok(_) => true,
            // Only once the connection is there can hyper fail.
            Err(Failure::Unreachable(error)) => {
                error.get_ref().is_some_and(|it| it.is::<hyper::Error>())
            }
            Err(Failure::LoggedOut(_)) => false,
        };
        if let Some(charge) = charge.take_if(|_| !has_arrived) {
            charge.waive();
        }
        let reply = match outcome {
            Ok(reply) => match charge {
                Some(charge) => charge.count(reply),
                None => reply,
            },
            Err(Failure::LoggedOut(cause)) => {
                attempt.end(Finding::Refused(cause.clone()));
                return plain(StatusCode::UNAUTHORIZED, cause);
            }
            Err(Failure::Unreachable(error)) => {
                let cause = format!("can't reach {upstream}: {error}");
                attempt.end(Finding::Unreachable(cause.clone()));
                return plain(StatusCode::BAD_GATEWAY, cause);
            }
        };
        let status = reply.status().as_u16();
        let refusal = || format!("{upstream} refused {key} (HTTP {status})");
        match status {
            401 | 403 if is_work => attempt.end(Finding::Refused(refusal())),
            401 => attempt.end(Finding::Doubtful(refusal())),
            502..=504 => {
                let cause = format!("{upstream} is unavailable (HTTP {status})");
                attempt.end(Finding::Unavailable(cause, retry_after(&reply)));
            }
            _ if is_work || gate.health.is_unreachable() || gate.health.trouble().is_none() => {
                attempt.end(Finding::Success)
            }
            _ => {}
        }
        reply
    }
}

fn retry_after(reply: &Reply) -> Option<Duration> {
    let text = reply.headers().get(RETRY_AFTER)?.to_str().ok()?.trim();
    let until_date = || {
        httpdate::parse_http_date(text)
            .ok()?
            .duration_since(SystemTime::now())
            .ok()
    };
    let delay = text
        .parse()
        .ok()
        .map(Duration::from_secs)
        .or_else(until_date)?;
    Some(delay.min(LONGEST_RETRY_AFTER))
}
