//! Takes in a request's body, which must keep coming and stay within the limits on a message.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use futures_util::StreamExt;
use http::StatusCode;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout_at};

use crate::api::{Code, Error};
use crate::mcp::outline::{MAX_MESSAGE_BYTES, Outline};

/// A body gets this long, and as much more as its bytes earn at the slowest pace.
const HEAD_START: Duration = Duration::from_secs(10);
const SLOWEST_BYTES_A_SECOND: usize = 8 << 10;
/// How many bodies of one client's may be on their way in at once, the small ones aside.
const LARGE_AT_ONCE: usize = 4;
const SMALL_BYTES: u64 = 64 << 10;

#[derive(Default)]
pub struct Bodies(Mutex<HashMap<String, Arc<Semaphore>>>);

impl Bodies {
    /// `outline` learns of all that has come, also if the body is refused.
    pub async fn receive(
        &self,
        owner: &str,
        body: Body,
        outline: &mut Outline,
    ) -> Result<Vec<u8>, (StatusCode, Error)> {
        if body
            .size_hint()
            .upper()
            .is_some_and(|bytes| bytes <= SMALL_BYTES)
        {
            return read(body, outline).await;
        }
        let turns = Arc::clone(
            self.0
                .lock()
                .entry(owner.to_owned())
                .or_insert(Semaphore::new(LARGE_AT_ONCE).into()),
        );
        let _turn = turns.acquire().await;
        read(body, outline).await
    }
}

async fn read(body: Body, outline: &mut Outline) -> Result<Vec<u8>, (StatusCode, Error)> {
    let mut chunks = body.into_data_stream();
    let mut bytes = Vec::new();
    let began = Instant::now();
    while bytes.len() <= MAX_MESSAGE_BYTES {
        let earned = Duration::from_secs((bytes.len() / SLOWEST_BYTES_A_SECOND) as u64);
        match timeout_at(began + HEAD_START + earned, chunks.next()).await {
            Ok(Some(Ok(chunk))) => {
                outline.push(&chunk);
                bytes.extend_from_slice(&chunk);
            }
            Ok(None) => break,
            Ok(Some(Err(error))) => {
                let error =
                    Code::InvalidArgument.because(format_args!("the request broke off: {error}"));
                return Err((StatusCode::BAD_REQUEST, error));
            }
            Err(_) => {
                let error =
                    Code::Unavailable.because("the request came more slowly than 8 KiB a second");
                return Err((StatusCode::REQUEST_TIMEOUT, error));
            }
        }
    }
    outline
        .check_limits()
        .map(|()| bytes)
        .map_err(|error| (StatusCode::PAYLOAD_TOO_LARGE, error))
}
