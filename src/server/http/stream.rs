//! Ties a call to its response, and gets that response started.
//!
//! Under a session, rmcp lets a call run on after its connection has dropped. Without one, it sends
//! no headers until the handler's first message, and clients give up on that after a minute.

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{FutureExt, Stream, StreamExt, stream};
use http::header::{CACHE_CONTROL, CONTENT_TYPE};

use crate::mcp::{Exchange, HEARTBEAT, QUICK_CALL};

const EVENT_STREAM: &str = "text/event-stream";

pub async fn respond(
    inner: impl Future<Output = Response> + Send + 'static,
    exchange: &Exchange,
) -> Response {
    let tie = exchange.closed.clone().drop_guard();
    let mut inner = Box::pin(inner);
    let slow = exchange
        .begun
        .notified()
        .then(|()| tokio::time::sleep(QUICK_CALL));
    let response = tokio::select! {
        response = &mut inner => response,
        () = slow => ([(CONTENT_TYPE, EVENT_STREAM), (CACHE_CONTROL, "no-cache")], Body::from_stream(late_events(inner))).into_response(),
    };
    // The body owns the tie, so dropping the one drops the other.
    let hold = move |frame| {
        let _ = &tie;
        frame
    };
    response.map(|body| Body::new(http_body_util::BodyExt::map_frame(body, hold)))
}

/// Comments to keep the stream alive, and then the events of the real response.
fn late_events(
    inner: impl Future<Output = Response> + Send + Unpin + 'static,
) -> impl Stream<Item = Result<Bytes, axum::Error>> {
    let text = |text: &'static str| stream::iter([Ok(Bytes::from(text))]);
    let steps = stream::unfold(Some(inner), move |inner| async move {
        let mut inner = inner?;
        let Ok(response) = tokio::time::timeout(HEARTBEAT, &mut inner).await else {
            return Some((text(":\n\n").boxed(), Some(inner)));
        };
        let is_events = response
            .headers()
            .get(CONTENT_TYPE)
            .is_some_and(|kind| kind == EVENT_STREAM);
        let data = response.into_body().into_data_stream();
        Some((
            if is_events {
                data.boxed()
            } else {
                text("data: ").chain(data).chain(text("\n\n")).boxed()
            },
            None,
        ))
    });
    text(":\n\n").chain(steps.flatten())
}
