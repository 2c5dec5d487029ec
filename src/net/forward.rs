//! Passing HTTP messages on, as the proxy and the relays all do. Bodies are streamed.

use std::convert::Infallible;
use std::fmt::Display;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use cordon_policy::config::{Origin, Target};
use http::header::{CONNECTION, CONTENT_TYPE, HOST};
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, Uri};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http1::SendRequest;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::JoinSet;

use super::rules::gate::DialError;

pub type Body = UnsyncBoxBody<Bytes, hyper::Error>;
pub type Reply = Response<Body>;

/// A connection, with or without TLS.
pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for T {}

pub const BUFFER_BYTES: usize = 64 << 10;
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);
const HOP_BY_HOP: [&str; 7] = [
    "connection",
    "keep-alive",
    "proxy-connection",
    "proxy-authorization",
    "proxy-authenticate",
    "te",
    "upgrade",
];

/// The work that a request leaves running after its reply has begun. It ends with the sandbox.
#[derive(Default)]
pub struct Background(Mutex<JoinSet<()>>);

impl Background {
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        let mut tasks = self.0.lock();
        while tasks.try_join_next().is_some() {}
        tasks.spawn(work);
    }

    pub async fn finish(self) {
        self.0.into_inner().join_all().await;
    }
}

/// Answers each request that comes from inside with `answer`.
pub async fn serve_http<F: Future<Output = Reply>>(
    inside: impl Stream,
    answer: impl Fn(Request<Body>) -> F,
) {
    let service = hyper::service::service_fn(|request: Request<Incoming>| {
        let reply = answer(request.map(BodyExt::boxed_unsync));
        async { Ok::<_, Infallible>(reply.await) }
    });
    let mut server = hyper::server::conn::http1::Builder::new();
    server
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .max_buf_size(BUFFER_BYTES)
        .preserve_header_case(true);
    // The sandbox sees for itself that its connection broke.
    let _ = server
        .serve_connection(TokioIo::new(inside), service)
        .with_upgrades()
        .await;
}

/// Addresses `request` to `origin`, whatever the sandbox claimed.
pub fn address_to(request: &mut Request<Body>, origin: &Origin) -> io::Result<()> {
    let path = request.uri().path_and_query().cloned();
    *request.uri_mut() = path.map_or_else(Uri::default, Uri::from);
    let host = HeaderValue::try_from(origin.authority()).map_err(io::Error::other)?;
    request.headers_mut().insert(HOST, host);
    Ok(())
}

pub async fn handshake(
    outside: impl Stream,
    background: &Background,
) -> io::Result<SendRequest<Body>> {
    let mut client = hyper::client::conn::http1::Builder::new();
    let handshake = client
        .preserve_header_case(true)
        .handshake(TokioIo::new(outside));
    let (sender, connection) = handshake.await.map_err(io::Error::other)?;
    background.spawn(async { drop(connection.with_upgrades().await) });
    Ok(sender)
}

/// Sends one request over `outside`.
pub async fn send(
    mut request: Request<Body>,
    outside: impl Stream,
    background: &Background,
) -> io::Result<Reply> {
    super::expect::hold_back(&mut request);
    let mut sender = handshake(outside, background).await?;
    sender
        .send_request(request)
        .await
        .map(pass_on)
        .map_err(io::Error::other)
}

pub fn pass_on(mut response: Response<Incoming>) -> Reply {
    strip_hop_by_hop(response.headers_mut());
    response.map(BodyExt::boxed_unsync)
}

pub fn body(content: impl Into<Bytes>) -> Body {
    Full::new(content.into())
        .map_err(|never| match never {})
        .boxed_unsync()
}

pub fn strip_hop_by_hop(headers: &mut HeaderMap) {
    let named = headers
        .get_all(CONNECTION)
        .iter()
        .flat_map(HeaderValue::to_str)
        .flat_map(|names| names.split(','));
    let named: Vec<_> = named.map(|name| name.trim().to_owned()).collect();
    for name in named.iter().map(String::as_str).chain(HOP_BY_HOP) {
        headers.remove(name);
    }
}

pub fn plain(status: StatusCode, message: impl Display) -> Reply {
    let mut reply = Response::new(body(format!("cordon: {message}\n")));
    *reply.status_mut() = status;
    reply
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    reply
}

pub fn failure(target: &Target, error: DialError) -> Reply {
    match error {
        DialError::Refused(denial) => plain(StatusCode::FORBIDDEN, denial.hint),
        DialError::Unreachable(cause) => plain(
            StatusCode::BAD_GATEWAY,
            format_args!("can't reach {target}: {cause}"),
        ),
    }
}
