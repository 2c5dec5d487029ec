//! A subscription's tokens, which stay with the broker.
//!
//! A refresh token can be used only once. So whoever needs a refresh takes the login's lock, among
//! all of cordon's processes, and first looks whether another has done it.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use cordon_policy::config::{Host, Origin, Provider, Target};
use http::header::AUTHORIZATION;
use http::{HeaderValue, Method, Request, StatusCode};
use http_body_util::{BodyExt, Limited};
use parking_lot::Mutex;
use tokio_util::task::TaskTracker;

use super::mask::Mask;
use super::providers::LoginData;
use super::upstream;
use crate::api::{Code, Error, Result};
use crate::blocking::unblock;
use crate::net::forward::{self, Background, Body, Reply};
use crate::net::rules::gate::Gate;
use crate::store::Logins;

/// A token is refreshed this long before it expires.
const MARGIN: Duration = Duration::from_secs(120);
const REFRESH_TIMEOUT: Duration = Duration::from_secs(30);
/// A run whose requests are refused for another reason must not cause a refresh with each.
const REFRESH_INTERVAL: Duration = Duration::from_secs(10);
/// A request is held in memory, so that it can be sent again with a new token.
const MAX_REQUEST_BYTES: usize = 64 << 20;
const MAX_ANSWER_BYTES: usize = 1 << 20;
const PARALLEL_REQUESTS: usize = 8;

#[derive(Clone)]
pub struct Subscription {
    agent: String,
    provider: Provider,
    logins: Logins,
    refreshes: TaskTracker,
    last_refresh: Arc<Mutex<Option<Instant>>>,
    places: Arc<tokio::sync::Semaphore>,
}

#[derive(Debug, thiserror::Error)]
pub(in crate::net) enum Failure {
    #[error("{0}")]
    LoggedOut(String),
    #[error(transparent)]
    Unreachable(#[from] io::Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::LoggedOut(error.message)
    }
}

impl Subscription {
    pub fn new(agent: &str, provider: Provider, logins: Logins) -> Self {
        Self {
            agent: agent.to_owned(),
            provider,
            logins,
            refreshes: TaskTracker::new(),
            last_refresh: Arc::default(),
            places: tokio::sync::Semaphore::new(PARALLEL_REQUESTS).into(),
        }
    }

    /// The login file that a run gets.
    pub fn placeholders(&self) -> Result<String> {
        Ok(self.load()?.placeholders().to_string())
    }

    pub(in crate::net) fn api(&self) -> Origin {
        origin(self.provider.api_host())
    }

    pub(in crate::net) async fn send(
        &self,
        request: Request<Body>,
        gate: &Arc<Gate>,
        background: &Background,
    ) -> Result<Reply, Failure> {
        let _place = self.places.acquire().await;
        let (head, body) = request.into_parts();
        let body = collect(body, MAX_REQUEST_BYTES).await?;
        let send = async |login: &LoginData| {
            let mut request = Request::from_parts(head.clone(), forward::body(body.clone()));
            let bearer = format!("Bearer {}", login.access_token());
            let own = [(AUTHORIZATION.as_str(), &*bearer)];
            for (name, value) in own.into_iter().chain(login.account_headers()) {
                let name = http::HeaderName::try_from(name).map_err(io::Error::other)?;
                request.headers_mut().insert(
                    name,
                    HeaderValue::try_from(value).map_err(io::Error::other)?,
                );
            }
            let mask = Mask::new([login.access_token()]);
            upstream::relay(&self.api(), request, mask, gate, background).await
        };

        let this = self.clone();
        let mut login = unblock(move || this.load()).await?;
        if login
            .expires()
            .is_some_and(|time| time < SystemTime::now() + MARGIN)
        {
            match self.refresh(&login, gate).await {
                Ok(renewed) => login = renewed,
                // It is good for a little longer.
                Err(_) if login.expires() > Some(SystemTime::now()) => {}
                Err(failure) => return Err(failure),
            }
        }
        let reply = send(&login).await?;
        if reply.status() != StatusCode::UNAUTHORIZED || head.method != Method::POST {
            return Ok(reply);
        }
        Ok(send(&self.refresh(&login, gate).await?).await?)
    }

    pub(in crate::net) async fn settle(&self) {
        self.refreshes.close();
        let _ = tokio::time::timeout(REFRESH_TIMEOUT, self.refreshes.wait()).await;
    }

    /// It has a task of its own. If that ended with the request, the new tokens would be lost.
    async fn refresh(&self, stale: &LoginData, gate: &Arc<Gate>) -> Result<LoginData, Failure> {
        let this = self.clone();
        let stale = stale.access_token().to_owned();
        let gate = Arc::clone(gate);
        let task = self
            .refreshes
            .spawn(async move { this.refresh_in_turn(&stale, &gate).await });
        task.await.map_err(io::Error::other)?
    }

    async fn refresh_in_turn(self, stale: &str, gate: &Gate) -> Result<LoginData, Failure> {
        let turn = Arc::new(self.logins.take_turn(&self.agent, || ()).await?);
        let this = self.clone();
        let mut login = unblock(move || this.load()).await?;
        let is_recent = self
            .last_refresh
            .lock()
            .is_some_and(|time| time.elapsed() < REFRESH_INTERVAL);
        if login.access_token() != stale || is_recent {
            return Ok(login);
        }
        let store = |login: &LoginData| {
            let this = self.clone();
            let text = login.file.to_string();
            let turn = Arc::clone(&turn);
            unblock(move || this.logins.store_file(&this.agent, &text, &turn))
        };
        // If the answer could not be stored, the token had better not be spent.
        store(&login).await?;

        let (request, body) = login
            .refresh_request()
            .ok_or_else(|| self.logged_out("has expired"))?;
        let request = request
            .body(forward::body(body))
            .map_err(io::Error::other)?;
        let issuer = origin(self.provider.token_endpoint().0);
        let exchange = async {
            let background = Background::default();
            let reply = upstream::exchange(&issuer, request, gate, &background).await?;
            io::Result::Ok((
                reply.status(),
                collect(reply.into_body(), MAX_ANSWER_BYTES).await?,
            ))
        };
        let outcome = tokio::time::timeout(REFRESH_TIMEOUT, exchange)
            .await
            .map_err(io::Error::from)
            .flatten();
        let trouble = |cause: &dyn std::fmt::Display| {
            io::Error::other(format!("{issuer} does not refresh the login: {cause}"))
        };
        let (status, answer) = outcome.map_err(|error| trouble(&error))?;
        let answer: serde_json::Value = serde_json::from_slice(&answer).unwrap_or_default();
        match status.as_u16() {
            200 if answer["access_token"].is_string() => login.renew(&answer),
            400 | 401 => {
                return Err(self
                    .logged_out(format_args!(
                        "is refused by {issuer} (HTTP {})",
                        status.as_u16()
                    ))
                    .into());
            }
            _ => return Err(trouble(&status).into()),
        }
        *self.last_refresh.lock() = Some(Instant::now());
        store(&login).await?;
        Ok(login)
    }

    fn load(&self) -> Result<LoginData> {
        let text = self.logins.file(&self.agent)?.unwrap_or_default();
        LoginData::parse(self.provider, &text).ok_or_else(|| self.logged_out("has no token"))
    }

    fn logged_out(&self, why: impl std::fmt::Display) -> Error {
        let agent = &self.agent;
        Code::Unavailable
            .because(format_args!("{agent}'s login {why}"))
            .fix(format_args!("run `cordon login {agent}`"))
    }
}

fn origin(host: &str) -> Origin {
    Origin {
        tls: true,
        target: Target {
            host: Host::Name(host.to_owned()),
            port: 443,
        },
    }
}

async fn collect(body: Body, most: usize) -> io::Result<Bytes> {
    let collected = Limited::new(body, most).collect().await;
    Ok(collected.map_err(io::Error::other)?.to_bytes())
}
