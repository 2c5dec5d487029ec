//! Passing bytes and HTTP messages on, as the proxy and the relay both do. Bodies are streamed.

use std::convert::Infallible;
use std::fmt::Display;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_TYPE, HOST};
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, Uri};
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

pub type Reply = Response<Either<Incoming, Full<Bytes>>>;

const BUFFER_BYTES: usize = 64 << 10;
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
    inside: TcpStream,
    answer: impl Fn(Request<Incoming>) -> F,
) {
    let service = hyper::service::service_fn(|request| {
        let reply = answer(request);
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

/// Sends `request` over `outside`, addressed to `host` whatever the sandbox claimed.
pub async fn send<S>(
    mut request: Request<Incoming>,
    outside: S,
    host: &str,
    background: &Background,
) -> io::Result<Reply>
where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    *request.uri_mut() = request
        .uri()
        .path_and_query()
        .cloned()
        .map_or_else(Uri::default, Uri::from);
    request
        .headers_mut()
        .insert(HOST, HeaderValue::try_from(host).map_err(io::Error::other)?);
    let mut client = hyper::client::conn::http1::Builder::new();
    let handshake = client
        .preserve_header_case(true)
        .handshake(TokioIo::new(outside));
    let (mut sender, connection) = handshake.await.map_err(io::Error::other)?;
    background.spawn(async { drop(connection.await) });
    let mut response = sender
        .send_request(request)
        .await
        .map_err(io::Error::other)?;
    strip_hop_by_hop(response.headers_mut());
    Ok(response.map(Either::Left))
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
    let mut reply = Response::new(Either::Right(format!("cordon: {message}\n").into()));
    *reply.status_mut() = status;
    reply
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    reply
}

pub async fn splice(inside: &mut (impl AsyncRead + AsyncWrite + Unpin), outside: &mut TcpStream) {
    let _ =
        tokio::io::copy_bidirectional_with_sizes(inside, outside, BUFFER_BYTES, BUFFER_BYTES).await;
}
