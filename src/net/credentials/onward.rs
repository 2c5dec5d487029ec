//! The broker's own connection to a host that has a credential.

use std::io;
use std::sync::Arc;

use cordon_policy::config::{Origin, Target};
use http::Request;
use hyper::client::conn::http1::SendRequest;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio_rustls::client::TlsStream;
use tokio_util::sync::CancellationToken;

use crate::api::{Denial, DenialKind};
use crate::net::dialer::Payload;
use crate::net::forward::{self, Background, Body, Reply};
use crate::net::rules::gate::{DialError, Gate};
use crate::net::{expect, http2};

pub const HTTP_1: &[u8] = b"http/1.1";

pub struct Onward {
    pub target: Target,
    pub gate: Arc<Gate>,
    pub background: Background,
    /// With one, all requests go there.
    pub http2: Option<http2::Outside>,
    /// A connection of HTTP/1.1, while no request is using it.
    idle: Mutex<Option<SendRequest<Body>>>,
}

impl Onward {
    pub fn new(target: Target, gate: Arc<Gate>) -> Self {
        Self {
            target,
            gate,
            background: Background::default(),
            http2: None,
            idle: Mutex::default(),
        }
    }

    /// Connects now, and lets the server choose the version. HTTP/2 is served until `end`.
    pub async fn offer_http2(&mut self, end: &CancellationToken) -> Result<(), DialError> {
        let server = self.connect(&[http2::PROTOCOL, HTTP_1]).await?;
        if is_http2(&server) {
            self.http2 = Some(http2::Outside::new(server, end.clone()).await?);
        } else {
            self.idle = Some(forward::handshake(server, &self.background).await?).into();
        }
        Ok(())
    }

    pub async fn finish(self) {
        drop(self.idle);
        self.background.finish().await;
    }

    pub async fn send(&self, mut request: Request<Body>) -> Result<Reply, DialError> {
        let origin = Origin {
            tls: true,
            target: self.target.clone(),
        };
        forward::address_to(&mut request, &origin)?;
        if let Some(outside) = &self.http2 {
            let reconnect = async { self.connect(&[http2::PROTOCOL]).await.ok().filter(is_http2) };
            return Ok(outside.send(request, reconnect).await?);
        }
        expect::hold_back(&mut request);
        let mut idle = self.idle.lock().take();
        loop {
            let is_reused = idle.is_some();
            let mut sender = match idle.take() {
                Some(sender) => sender,
                None => forward::handshake(self.connect(&[]).await?, &self.background).await?,
            };
            // If this fails, so does the request, and comes back unsent.
            let _ = sender.ready().await;
            match sender.try_send_request(request).await {
                Ok(response) => {
                    *self.idle.lock() = Some(sender);
                    return Ok(forward::pass_on(response));
                }
                // The server has closed the connection while it was idle.
                Err(mut error) => match error.take_message().filter(|_| is_reused) {
                    Some(unsent) => request = unsent,
                    None => return Err(io::Error::other(error.into_error()).into()),
                },
            }
        }
    }

    async fn connect(&self, protocols: &[&[u8]]) -> Result<TlsStream<TcpStream>, DialError> {
        let Self { gate, target, .. } = self;
        let server = gate.dial(target, Payload::Bytes).await?;
        let secured = gate.dialer.secure(target, server, protocols).await;
        Ok(secured.inspect_err(|error| {
            let hint = format!(
                "{target} gets no request, since TLS to it has failed ({error}); if its \
                 certificate is from a company's own authority, the operator can set `ca_file` \
                 under [network] in the config"
            );
            gate.note_refusal(Denial::new(DenialKind::Credential, target, hint));
        })?)
    }
}

fn is_http2(server: &TlsStream<TcpStream>) -> bool {
    server.get_ref().1.alpn_protocol() == Some(http2::PROTOCOL)
}
