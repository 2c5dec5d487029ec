//! `Expect: 100-continue`, from end to end.
//!
//! hyper tells a client to go on as soon as its body is read. A server that refuses early would then
//! close on an upload in full flow, and its answer could be lost.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt};
use http::header::EXPECT;
use http::{Request, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::Body as _;
use tokio::sync::Notify;

/// Some servers never say that they want the body. Clients wait about as long.
const PATIENCE: Duration = Duration::from_secs(1);

/// Leaves the body of such a `request` unread until the server has asked for it.
pub fn hold_back(request: &mut Request<UnsyncBoxBody<Bytes, hyper::Error>>) {
    if !request.headers().contains_key(EXPECT) || request.body().is_end_stream() {
        return;
    }
    let asked = Arc::new(Notify::new());
    let ask = Arc::clone(&asked);
    hyper::ext::on_informational(request, move |reply| {
        if reply.status() == StatusCode::CONTINUE {
            ask.notify_one();
        }
    });
    let body = std::mem::take(request.body_mut());
    let wait = async move { tokio::time::timeout(PATIENCE, asked.notified()).await };
    let frames = wait.map(|_| BodyStream::new(body)).into_stream().flatten();
    *request.body_mut() = BodyExt::boxed_unsync(StreamBody::new(frames));
}
