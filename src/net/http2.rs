//! Joins a run's HTTP/2 connection to one of the broker's. Each lasts as long as the other, and a
//! stream that the server resets is reset inside too. So the program retries as it would outside.

use std::error::Error;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use h2::Reason;
use http::header::{HOST, TE};
use http::{HeaderValue, Request, StatusCode};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Frame, Incoming, SizeHint};
use hyper::client::conn::http2::SendRequest;
use hyper::rt::Executor;
use hyper_util::rt::TokioIo;
use tokio_util::sync::CancellationToken;

use super::forward::{self, BUFFER_BYTES, Body, Reply, Stream};

/// Its name in TLS.
pub const PROTOCOL: &[u8] = b"h2";
const MAX_STREAMS: u32 = 256;
/// For a program to notice that its upload has been answered early.
const LINGER: Duration = Duration::from_secs(2);

/// The broker's connection to the server.
#[derive(Clone)]
pub struct Outside {
    sender: SendRequest<Body>,
    closed: CancellationToken,
    tasks: Tasks,
}

/// Runs the task of each stream, until the token is cancelled.
#[derive(Clone)]
struct Tasks(CancellationToken);

/// Marks a reply in whose place the stream is reset.
#[derive(Clone, Copy)]
struct Reset(Reason);

impl<F: Future<Output: Send> + Send + 'static> Executor<F> for Tasks {
    fn execute(&self, task: F) {
        tokio::spawn(self.0.clone().run_until_cancelled_owned(task));
    }
}

impl Outside {
    /// All that is done for it stops when `end` is cancelled.
    pub async fn new(server: impl Stream, end: CancellationToken) -> io::Result<Self> {
        let tasks = Tasks(end);
        let mut client = hyper::client::conn::http2::Builder::new(tasks.clone());
        client
            .max_header_list_size(BUFFER_BYTES as u32)
            .max_send_buf_size(BUFFER_BYTES);
        let handshake = client.handshake(TokioIo::new(server));
        let (sender, connection) = handshake.await.map_err(io::Error::other)?;
        let closed = CancellationToken::new();
        let closes = closed.clone().drop_guard();
        tasks.execute(async { drop((connection.await, closes)) });
        Ok(Self {
            sender,
            closed,
            tasks,
        })
    }

    /// `request` is addressed as for HTTP/1.1. `reconnect` is for when the server is going away.
    pub async fn send(
        &self,
        mut request: Request<Body>,
        reconnect: impl Future<Output = Option<impl Stream>>,
    ) -> io::Result<Reply> {
        let host = request.headers_mut().remove(HOST);
        let host = host.as_ref().map_or(&[][..], HeaderValue::as_bytes);
        let address = [b"https://", host, request.uri().to_string().as_bytes()].concat();
        *request.uri_mut() = address.try_into().map_err(io::Error::other)?;
        // gRPC insists on it.
        request
            .headers_mut()
            .insert(TE, HeaderValue::from_static("trailers"));
        let (head, body) = request.into_parts();
        let copy = body
            .is_end_stream()
            .then(|| Request::from_parts(head.clone(), Body::default()));
        let mut error = match self
            .sender
            .clone()
            .try_send_request(Request::from_parts(head, body))
            .await
        {
            Ok(response) => return Ok(forward::pass_on(response)),
            Err(error) => error,
        };
        let unsent = error.take_message();
        let error = error.into_error();
        if unsent.is_none() && !was_not_begun(&error) {
            return Ok(reset(reason_for(&error)));
        }
        // The program could not know yet that the connection is closing.
        if let Some(request) = unsent.or(copy)
            && let Some(server) = reconnect.await
        {
            let mut again = Self::new(server, self.tasks.0.clone()).await?;
            let outcome = again.sender.send_request(request).await;
            return Ok(outcome.map_or_else(|error| reset(reason_for(&error)), forward::pass_on));
        }
        Ok(reset(Reason::REFUSED_STREAM))
    }

    /// Answers each request that comes from inside with `answer`.
    pub async fn serve<F: Future<Output = Reply> + Send + 'static>(
        &self,
        inside: impl Stream,
        answer: impl Fn(Request<Body>) -> F,
    ) {
        let service = hyper::service::service_fn(|request: Request<Incoming>| {
            let upload = |body: Incoming| Upload(body.boxed_unsync(), self.tasks.clone());
            let reply = answer(request.map(|body| upload(body).boxed_unsync()));
            async {
                let reply = reply.await;
                match reply.extensions().get() {
                    Some(Reset(reason)) => Err(h2::Error::from(*reason)),
                    None => Ok(reply),
                }
            }
        });
        let mut server = hyper::server::conn::http2::Builder::new(self.tasks.clone());
        server
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(BUFFER_BYTES as u32)
            .max_send_buf_size(BUFFER_BYTES);
        let mut connection = std::pin::pin!(server.serve_connection(TokioIo::new(inside), service));
        // The sandbox sees for itself that its connection broke.
        if self
            .closed
            .run_until_cancelled(&mut connection)
            .await
            .is_none()
        {
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
        }
    }
}

fn reset(reason: Reason) -> Reply {
    let mut reply = forward::plain(StatusCode::BAD_GATEWAY, reason);
    reply.extensions_mut().insert(Reset(reason));
    reply
}

fn cause_of(error: &hyper::Error) -> Option<&h2::Error> {
    error.source()?.downcast_ref()
}

fn reason_for(error: &hyper::Error) -> Reason {
    cause_of(error)
        .and_then(h2::Error::reason)
        .unwrap_or(Reason::INTERNAL_ERROR)
}

/// A server that is going away says which requests it has begun.
fn was_not_begun(error: &hyper::Error) -> bool {
    cause_of(error).is_some_and(|it| {
        it.is_go_away() && it.is_remote() && it.reason() == Some(Reason::NO_ERROR)
    })
}

/// A request's body, which is read on when the server wants no more. Otherwise its stream would be
/// reset right behind the reply, and curl then drops the reply.
struct Upload(Body, Tasks);

impl hyper::body::Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        Pin::new(&mut self.0).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        let mut rest = std::mem::take(&mut self.0);
        let drain = async move { while let Some(Ok(_)) = rest.frame().await {} };
        self.1.execute(tokio::time::timeout(LINGER, drain));
    }
}
