//! Ends TLS to a host that has a credential, so that its requests can get the secret.
//!
//! The run is shown a certificate of the broker's. The broker then makes a connection of its own,
//! through the gate, and verifies the real one.

use std::io;
use std::sync::Arc;

use cordon_policy::config::Target;
use cordon_policy::tls::Authority;
use http::header::{CONNECTION, SET_COOKIE, UPGRADE};
use http::{HeaderMap, HeaderValue, Request, StatusCode};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use rustls::server::Acceptor;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::LazyConfigAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::sync::CancellationToken;

use super::mask::Mask;
use super::onward::{HTTP_1, Onward};
use super::relay::Relay;
use crate::api::{Denial, DenialKind};
use crate::net::connections::{LastWork, reset, splice};
use crate::net::dialer::Payload;
use crate::net::forward::{self, Background, Body, Reply, Stream, plain};
use crate::net::http2::PROTOCOL as HTTP_2;
use crate::net::rules::gate::{DialError, Gate};

/// Where a run's connections to other hosts go: through the gate, or to its agent's relay.
#[derive(Clone)]
pub struct Exits {
    pub gate: Arc<Gate>,
    pub relay: Option<Arc<Relay>>,
}

impl Exits {
    /// No other host's TLS is decrypted.
    pub fn decrypts(&self, target: &Target) -> bool {
        self.relay_for(target).is_some() || self.gate.credentials.cover(target)
    }

    fn relay_for(&self, target: &Target) -> Option<&Relay> {
        self.relay
            .as_deref()
            .filter(|relay| relay.name.as_ref() == Some(target))
    }
}

/// Joins `client` to `target`. Unless that has a credential, the bytes pass as they are.
pub async fn or_pass(client: TcpStream, target: Target, exits: Exits, sending: LastWork) {
    if exits.decrypts(&target) {
        drop(sending);
        // Boxed, or every connection would carry the room for a TLS session.
        return Box::pin(serve(client, target, exits)).await;
    }
    let gate = exits.gate;
    match gate.dial(&target, Payload::Bytes).await {
        Ok(server) => return splice(client, server, Some(sending)).await,
        Err(DialError::Unreachable(cause)) => gate.note_unreachable(&target, cause),
        Err(DialError::Refused(_)) => {}
    }
    reset(client);
}

pub async fn serve(client: impl Stream, target: Target, exits: Exits) {
    let gate = &exits.gate;
    let relay = exits.relay_for(&target);
    let mut onward = Onward::new(target.clone(), Arc::clone(gate));
    let end = CancellationToken::new();
    let _ends = end.drop_guard_ref();
    let client = match accept(client, &mut onward, relay.is_none().then_some(&end)).await {
        Ok(client) => client,
        // It only wanted to see whether the port is open, or the server is down.
        Err(error) if error.kind() != io::ErrorKind::InvalidData => return,
        Err(error) => {
            let hint = format!(
                "{target} has a credential, so cordon answers for it, and the program did not \
                 complete TLS with cordon ({error}); it must speak HTTP over TLS, and trust the \
                 file in $SSL_CERT_FILE"
            );
            return gate.note_refusal(Denial::new(DenialKind::Credential, target, hint));
        }
    };
    if let Some(relay) = relay {
        relay.serve(client, gate).await;
    } else if let Some(outside) = onward.http2.clone() {
        let onward = Arc::new(onward);
        let answer = |request| {
            let onward = Arc::clone(&onward);
            async move { answer(request, &onward).await }
        };
        outside.serve(client, answer).await;
    } else {
        forward::serve_http(client, |request| answer(request, &onward)).await;
        onward.finish().await;
    }
}

/// The program gets the version of HTTP that it would have agreed on with the server. Without
/// `end_of_http2`, that is not offered.
async fn accept<S: Stream>(
    client: S,
    onward: &mut Onward,
    end_of_http2: Option<&CancellationToken>,
) -> io::Result<TlsStream<S>> {
    let begun = LazyConfigAcceptor::new(Acceptor::default(), client).await?;
    let [offers_one, offers_two] = [HTTP_1, HTTP_2].map(|name| {
        let mut offered = begun.client_hello().alpn().into_iter().flatten();
        offered.any(|it| it == name)
    });
    if let Some(end) = end_of_http2.filter(|_| offers_two)
        && let Err(error) = onward.offer_http2(end).await
        // With HTTP/1.1, the first request tries again, and its answer says why.
        && !offers_one
    {
        if let DialError::Unreachable(cause) = error {
            onward.gate.note_unreachable(&onward.target, cause);
        }
        return Err(io::ErrorKind::ConnectionAborted.into());
    }
    let protocol = onward.http2.as_ref().map_or(HTTP_1, |_| HTTP_2);
    let config = Authority::of_process()
        .and_then(|authority| authority.server_for(onward.target.host.to_string(), protocol));
    begun
        .into_stream(Arc::new(config.map_err(io::Error::other)?))
        .await
}

/// Does what `serve` does for one request that has come without TLS, and is to go on with it.
pub async fn one_request(
    request: Request<Body>,
    target: &Target,
    gate: &Arc<Gate>,
    background: &Background,
) -> Reply {
    let onward = Onward::new(target.clone(), Arc::clone(gate));
    let reply = answer(request, &onward).await;
    background.spawn(onward.finish());
    reply
}

async fn answer(mut request: Request<Body>, onward: &Onward) -> Reply {
    let Onward { gate, target, .. } = onward;
    let is_websocket = request
        .headers()
        .get(UPGRADE)
        .is_some_and(|to| to.as_bytes().eq_ignore_ascii_case(b"websocket"));
    forward::strip_hop_by_hop(request.headers_mut());
    let sent = match gate.credentials.fill(&mut request, target) {
        Ok(sent) => sent,
        Err(denial) => {
            gate.note_refusal(denial.clone());
            return plain(StatusCode::FORBIDDEN, denial.hint);
        }
    };
    let has_secret = !sent.is_empty();
    // Also without one: any reply may repeat a secret that the server has stored.
    Mask::prepare(request.headers_mut());
    let client_upgrade = is_websocket.then(|| {
        upgrade_to_websocket(request.headers_mut());
        hyper::upgrade::on(&mut request)
    });

    let mut reply = match onward.send(request).await {
        Ok(reply) => reply,
        Err(error) => return forward::failure(target, error),
    };

    let mask = Mask::new(sent.into_iter().chain(gate.credentials.secrets_for(target)));
    if has_secret {
        // A session would open more than the credential's paths do.
        reply.headers_mut().remove(SET_COOKIE);
    }
    let mut reply = mask.clone().reply(reply, target, gate);
    if let Some(client) =
        client_upgrade.filter(|_| reply.status() == StatusCode::SWITCHING_PROTOCOLS)
    {
        upgrade_to_websocket(reply.headers_mut());
        let relay = relay_frames(client, hyper::upgrade::on(&mut reply), mask);
        onward.background.spawn(async { drop(relay.await) });
    }
    reply
}

fn upgrade_to_websocket(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

/// A server's frames carry their payload as it is, so it can be masked like a body.
async fn relay_frames(client: OnUpgrade, server: OnUpgrade, mut mask: Mask) -> io::Result<()> {
    let (client, server) = tokio::try_join!(client, server).map_err(io::Error::other)?;
    let (mut from_client, mut to_client) = tokio::io::split(TokioIo::new(client));
    let (mut from_server, mut to_server) = tokio::io::split(TokioIo::new(server));
    let outwards = async {
        tokio::io::copy(&mut from_client, &mut to_server).await?;
        to_server.shutdown().await
    };
    let inwards = async {
        let mut buffer = vec![0; 16 << 10];
        while let Ok(length @ 1..) = from_server.read(&mut buffer).await {
            to_client.write_all(&mask.push(&buffer[..length])).await?;
            to_client.flush().await?;
        }
        to_client.write_all(&mask.finish()).await?;
        to_client.shutdown().await
    };
    tokio::try_join!(outwards, inwards).map(drop)
}
