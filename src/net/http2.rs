//! Both ends of HTTP/2, for the hosts whose TLS is decrypted.

use std::convert::Infallible;
use std::io;

use http::Request;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http2::SendRequest;
use hyper::rt::Executor;
use hyper_util::rt::TokioIo;
use tokio_util::sync::CancellationToken;

use super::forward::{BUFFER_BYTES, Body, Reply, Stream};

/// Its name in TLS.
pub const PROTOCOL: &[u8] = b"h2";
const MAX_STREAMS: u32 = 100;

/// Runs the task of each stream, until the token is cancelled.
#[derive(Clone, Default)]
pub struct Tasks(pub CancellationToken);

impl<F: Future<Output: Send> + Send + 'static> Executor<F> for Tasks {
    fn execute(&self, task: F) {
        tokio::spawn(self.0.clone().run_until_cancelled_owned(task));
    }
}

impl Tasks {
    /// Answers each request that comes from inside with `answer`.
    pub async fn serve<F: Future<Output = Reply> + Send + 'static>(
        &self,
        inside: impl Stream,
        answer: impl Fn(Request<Body>) -> F,
    ) {
        let service = hyper::service::service_fn(|request: Request<Incoming>| {
            let reply = answer(request.map(BodyExt::boxed_unsync));
            async { Ok::<_, Infallible>(reply.await) }
        });
        let mut server = hyper::server::conn::http2::Builder::new(self.clone());
        server
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(BUFFER_BYTES as u32)
            .max_send_buf_size(BUFFER_BYTES);
        // The sandbox sees for itself that its connection broke.
        let _ = server.serve_connection(TokioIo::new(inside), service).await;
    }

    pub async fn handshake(&self, outside: impl Stream) -> io::Result<SendRequest<Body>> {
        let mut client = hyper::client::conn::http2::Builder::new(self.clone());
        client
            .max_header_list_size(BUFFER_BYTES as u32)
            .max_send_buf_size(BUFFER_BYTES);
        let handshake = client.handshake(TokioIo::new(outside));
        let (sender, connection) = handshake.await.map_err(io::Error::other)?;
        self.execute(connection);
        Ok(sender)
    }
}
