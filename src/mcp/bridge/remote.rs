//! One HTTP request to a remote server. Each has its own connection, so that dropping it cancels
//! its call.

use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use cordon_policy::config::{Origin, read_certificates};
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HOST};
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use rustls::RootCertStore;
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::task::AbortOnDropHandle;

use crate::api::text::abridged;
use crate::api::{Code, Error, Result};
use crate::mcp::outline::MAX_MESSAGE_BYTES;
use crate::net::secure;
use crate::net::{Dialer, tune};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
const SESSION_ID: &str = "mcp-session-id";

/// Where a server's MCP endpoint is. The path is `/mcp` unless given.
#[derive(Clone)]
pub struct Url {
    pub origin: Origin,
    path: String,
}

pub struct Remote {
    url: Url,
    token: SecretString,
    dialer: Dialer,
    authorities: Arc<RootCertStore>,
}

/// Both are absent since 2026-07-28.
#[derive(Clone, Default)]
pub(super) struct Session {
    pub id: Option<String>,
    pub version: Option<String>,
}

pub(super) struct Reply {
    pub response: Response<Incoming>,
    /// What has come of its body, and is no whole message.
    pub unread: Vec<u8>,
    _connection: AbortOnDropHandle<()>,
}

impl Remote {
    /// With `ca`, no other authority is trusted.
    pub fn new(url: Url, token: SecretString, dialer: Dialer, ca: Option<&Path>) -> Result<Self> {
        let authorities = match ca {
            Some(file) => {
                let mut authorities = RootCertStore::empty();
                authorities.add_parsable_certificates(read_certificates(file)?);
                authorities.into()
            }
            None => dialer.trust.store(),
        };
        Ok(Self {
            url,
            token,
            dialer,
            authorities,
        })
    }

    pub(super) async fn post(&self, message: &Value, session: &Session) -> Result<Reply> {
        self.request(Method::POST, message, session).await
    }

    /// Opens the stream of what the server has to say outside any call.
    pub(super) async fn listen(&self, session: &Session) -> Result<Reply> {
        self.request(Method::GET, &Value::Null, session).await
    }

    async fn request(&self, method: Method, message: &Value, session: &Session) -> Result<Reply> {
        let origin = &self.url.origin;
        let params = &message["params"];
        let version = params["_meta"]["io.modelcontextprotocol/protocolVersion"]
            .as_str()
            .or(session.version.as_deref());
        let optional = [
            (SESSION_ID, session.id.as_deref()),
            ("mcp-protocol-version", version),
            ("mcp-method", message["method"].as_str()),
            (
                "mcp-name",
                params["name"].as_str().or(params["uri"].as_str()),
            ),
        ];
        let request = Request::builder()
            .method(method)
            .uri(&self.url.path)
            .header(HOST, origin.authority())
            .header(
                AUTHORIZATION,
                format!("Bearer {}", self.token.expose_secret()),
            )
            .header(ACCEPT, "application/json, text/event-stream")
            .header(CONTENT_TYPE, "application/json");
        let request = optional
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)))
            .fold(request, |request, (name, value)| {
                request.header(name, value)
            });
        let request = request
            .body(Full::from(if message.is_null() {
                String::new()
            } else {
                message.to_string()
            }))
            .map_err(|error| Code::InvalidArgument.because(error))?;

        let exchange = async {
            let stream = self.dialer.dial(&origin.target).await?;
            tune(&stream)?;
            if !origin.tls {
                return send(stream, request).await;
            }
            send(
                tokio::time::timeout(
                    CONNECT_TIMEOUT,
                    secure(
                        origin.target.host.to_string(),
                        stream,
                        Arc::clone(&self.authorities),
                        &[],
                    ),
                )
                .await??,
                request,
            )
            .await
        };
        exchange.await.map_err(|error| {
            let failure = Code::Unavailable
                .because(Error::from_io(&error, format_args!("reach {}", self.url)));
            match error.kind() {
                io::ErrorKind::InvalidData => failure.fix(
                    "pass the server's tls/ca.pem with --ca, and use a name that `cordon setup` \
                     was given",
                ),
                _ => failure,
            }
        })
    }

    pub(super) fn refusal(&self, status: StatusCode, body: &[u8]) -> Error {
        let message = serde_json::from_slice::<Value>(body)
            .ok()
            .and_then(|body| Some(body["error"]["message"].as_str()?.to_owned()));
        let message = message.unwrap_or_else(|| String::from_utf8_lossy(body).into_owned());
        let error = Code::Unavailable.because(format_args!(
            "{} answered {status}: {}",
            self.url,
            abridged(&message, 500)
        ));
        if status == StatusCode::UNAUTHORIZED {
            error.fix("set CORDON_TOKEN to one of that server's tokens")
        } else {
            error
        }
    }
}

impl Reply {
    /// `None` at the end of the body.
    pub async fn next_message(&mut self) -> Result<Option<Value>> {
        let parse = |bytes: &[u8]| {
            serde_json::from_slice::<Value>(bytes)
                .ok()
                .filter(|it| it["jsonrpc"] == "2.0")
        };
        let is_events = self.is_events();
        loop {
            while let Some(end) = memchr::memchr(b'\n', &self.unread).filter(|_| is_events) {
                let line: Vec<_> = self.unread.drain(..=end).collect();
                if let Some(message) = line.strip_prefix(b"data:").and_then(parse) {
                    return Ok(Some(message));
                }
            }
            if self.unread.len() > MAX_MESSAGE_BYTES {
                return Err(Code::TooLarge
                    .because("the server's answer is larger than the limit of 16 MiB"));
            }
            let Some(Ok(frame)) = self.response.body_mut().frame().await else {
                return Ok(parse(&self.unread).inspect(|_| self.unread.clear()));
            };
            self.unread
                .extend_from_slice(frame.data_ref().map_or(&[][..], |data| data));
        }
    }

    pub fn session_id(&self) -> Option<String> {
        Some(
            self.response
                .headers()
                .get(SESSION_ID)?
                .to_str()
                .ok()?
                .to_owned(),
        )
    }

    fn is_events(&self) -> bool {
        self.response
            .headers()
            .get(CONTENT_TYPE)
            .is_some_and(|kind| kind.as_bytes().starts_with(b"text/event-stream"))
    }
}

async fn send(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    request: Request<Full<bytes::Bytes>>,
) -> io::Result<Reply> {
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream))
        .await
        .map_err(io::Error::other)?;
    let connection = AbortOnDropHandle::new(tokio::spawn(async { drop(connection.await) }));
    Ok(Reply {
        response: sender
            .send_request(request)
            .await
            .map_err(io::Error::other)?,
        unread: Vec::new(),
        _connection: connection,
    })
}

impl FromStr for Url {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = || format!("{text:?} is not a URL like https://vm.example.com:8911/mcp");
        let uri: http::Uri = text.trim().parse().map_err(|_| invalid())?;
        let (scheme, authority) = uri.scheme().zip(uri.authority()).ok_or_else(invalid)?;
        let path = Some(uri.path().trim_end_matches('/'))
            .filter(|path| !path.is_empty())
            .unwrap_or("/mcp");
        Ok(Self {
            origin: format!("{scheme}://{authority}").parse()?,
            path: path.to_owned(),
        })
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.origin, self.path)
    }
}
