//! Carries an agent's requests to its one API, and adds the key that the sandbox never holds.

use std::sync::Arc;

use http::header::{AUTHORIZATION, UPGRADE};
use http::{HeaderName, HeaderValue, Method, Request, StatusCode};
use secrecy::{ExposeSecret, SecretString};
use tokio::net::TcpStream;
use tokio::time::Instant;

use super::forward::{Background, Body, Reply, plain};
use super::gate::Gate;
use super::{forward, upstream};
use crate::config::Origin;
use crate::wire::{Code, Result};

pub struct Relay {
    upstream: Origin,
    header: HeaderName,
    secret: String,
    credential: HeaderValue,
}

impl Relay {
    /// `secret` is the name of `key`, for the message when it is refused.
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
        let mut credential = HeaderValue::try_from(format!("{scheme}{}", key.expose_secret()))
            .map_err(|_| {
                Code::InvalidArgument
                    .because("the API key holds a line break or a control character")
            })?;
        credential.set_sensitive(true);
        Ok(Self {
            upstream,
            header,
            secret: secret.to_owned(),
            credential,
        })
    }

    pub(super) async fn serve(self: Arc<Self>, inside: TcpStream, gate: Arc<Gate>) {
        let background = Background::default();
        forward::serve_http(inside, |request| self.answer(request, &gate, &background)).await;
    }

    async fn answer(
        &self,
        mut request: Request<Body>,
        gate: &Gate,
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
        let began = Instant::now();
        let is_work = request.method() == Method::POST;
        let headers = request.headers_mut();
        forward::strip_hop_by_hop(headers);
        headers.remove(AUTHORIZATION);
        headers.insert(&self.header, self.credential.clone());

        match upstream::exchange(&self.upstream, request, gate, background).await {
            Ok(reply) => {
                let refusal =
                    |status| format!("{} refused {} (HTTP {status})", self.upstream, self.secret);
                match reply.status().as_u16() {
                    status @ (401 | 403) if is_work => {
                        gate.health.note_refusal(began, refusal(status))
                    }
                    status @ 502..=504 => gate.health.note_failure(
                        began,
                        format!("{} is unavailable (HTTP {status})", self.upstream),
                    ),
                    // Agents also probe paths that say little about the key, either way.
                    401 => gate.health.note_doubt(began, refusal(401)),
                    _ if is_work || gate.health.is_unreachable() => gate.health.note_success(),
                    _ => {}
                }
                reply
            }
            Err(error) => {
                let cause = format!("can't reach {}: {error}", self.upstream);
                gate.health.note_failure(began, cause.clone());
                plain(StatusCode::BAD_GATEWAY, cause)
            }
        }
    }
}
