//! The broker's own connection to a host that has a credential. It is made again when the server has
//! closed it.

use std::io;
use std::sync::Arc;

use cordon_policy::config::{Origin, Target};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::header::{HOST, TE};
use http::{HeaderValue, Request, Response, Version};
use hyper::body::Incoming;
use hyper::client::conn::{TrySendError, http1, http2};
use tokio::sync::Mutex;

use crate::api::{Denial, DenialKind};
use crate::net::dialer::Payload;
use crate::net::expect;
use crate::net::forward::{self, Background, Body, Reply};
use crate::net::http2::{PROTOCOL as HTTP_2, Tasks};
use crate::net::rules::gate::{DialError, Gate};

pub const HTTP_1: &[u8] = b"http/1.1";

pub struct Onward {
    pub target: Target,
    pub gate: Arc<Gate>,
    pub background: Background,
    pub tasks: Tasks,
    sender: Mutex<Option<Sender>>,
}

enum Sender {
    One(http1::SendRequest<Body>),
    Two(http2::SendRequest<Body>),
}

/// A request that could not be sent comes back.
type Sent = BoxFuture<'static, Result<Response<Incoming>, TrySendError<Request<Body>>>>;

impl Onward {
    pub fn new(target: Target, gate: Arc<Gate>) -> Self {
        Self {
            target,
            gate,
            background: Background::default(),
            tasks: Tasks::default(),
            sender: Mutex::default(),
        }
    }

    /// Whether the server chooses HTTP/2. If it can't be reached, the first request says why.
    pub async fn prefers_http2(&self) -> bool {
        let mut sender = self.sender.lock().await;
        *sender = self.connect(&[HTTP_2, HTTP_1]).await.ok();
        matches!(*sender, Some(Sender::Two(_)))
    }

    pub async fn finish(self) {
        drop(self.sender);
        self.background.finish().await;
    }

    /// In the version of HTTP that it came in.
    pub async fn send(&self, mut request: Request<Body>) -> Result<Reply, DialError> {
        let origin = Origin {
            tls: true,
            target: self.target.clone(),
        };
        forward::address_to(&mut request, &origin)?;
        if request.version() == Version::HTTP_2 {
            *request.uri_mut() = format!("{origin}{}", request.uri())
                .parse()
                .map_err(io::Error::other)?;
            request.headers_mut().remove(HOST);
            // gRPC insists on it.
            request
                .headers_mut()
                .insert(TE, HeaderValue::from_static("trailers"));
        } else {
            expect::hold_back(&mut request);
        }
        let mut outcome = self.begin(request, false).await?.await;
        // The server has closed the connection while it was idle.
        if let Some(unsent) = outcome.as_mut().err().and_then(TrySendError::take_message) {
            outcome = self.begin(unsent, true).await?.await;
        }
        let response = outcome.map_err(|error| io::Error::other(error.into_error()))?;
        Ok(forward::pass_on(response))
    }

    async fn begin(&self, request: Request<Body>, is_repeated: bool) -> Result<Sent, DialError> {
        let is_http2 = request.version() == Version::HTTP_2;
        let mut kept = self.sender.lock().await;
        let is_usable = |sender: &Sender| match sender {
            Sender::One(sender) => !is_http2 && !sender.is_closed(),
            Sender::Two(sender) => is_http2 && !sender.is_closed(),
        };
        let sender = match kept.take().filter(|it| !is_repeated && is_usable(it)) {
            Some(sender) => sender,
            None => self.connect(if is_http2 { &[HTTP_2] } else { &[] }).await?,
        };
        match kept.insert(sender) {
            Sender::One(_) if is_http2 => Err(io::Error::other("it does not speak HTTP/2").into()),
            Sender::One(sender) => {
                // If this fails, so does the request, and comes back unsent.
                let _ = sender.ready().await;
                Ok(sender.try_send_request(request).boxed())
            }
            Sender::Two(sender) => Ok(sender.try_send_request(request).boxed()),
        }
    }

    async fn connect(&self, protocols: &[&[u8]]) -> Result<Sender, DialError> {
        let Self { gate, target, .. } = self;
        let server = gate.dial(target, Payload::Bytes).await?;
        let server = gate
            .dialer
            .secure(target, server, protocols)
            .await
            .inspect_err(|error| {
                let hint = format!(
                    "{target} gets no request, since TLS to it has failed ({error}); if its \
                     certificate is from a company's own authority, the operator can set \
                     `ca_file` under [network] in the config"
                );
                gate.note_refusal(Denial::new(DenialKind::Credential, target, hint));
            })?;
        Ok(match server.get_ref().1.alpn_protocol() {
            Some(HTTP_2) => Sender::Two(self.tasks.handshake(server).await?),
            _ => Sender::One(forward::handshake(server, &self.background).await?),
        })
    }
}
