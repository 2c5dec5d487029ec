//! Takes in a request's body, which must keep coming and stay within the limits on a message.

use std::time::Duration;

use axum::body::Body;
use futures_util::StreamExt;
use http::StatusCode;
use tokio::time::{Instant, timeout_at};

use crate::mcp::bounds::{self, MAX_MESSAGE_BYTES};
use crate::wire::{Code, Error};

/// A body gets this long, and as much more as its bytes earn at the slowest pace.
const HEAD_START: Duration = Duration::from_secs(10);
const SLOWEST_BYTES_A_SECOND: usize = 8 << 10;

pub async fn receive(body: Body) -> Result<Vec<u8>, (StatusCode, Error)> {
    let (mut chunks, mut bytes, began) = (body.into_data_stream(), Vec::new(), Instant::now());
    while bytes.len() <= MAX_MESSAGE_BYTES {
        let earned = Duration::from_secs((bytes.len() / SLOWEST_BYTES_A_SECOND) as u64);
        match timeout_at(began + HEAD_START + earned, chunks.next()).await {
            Ok(Some(Ok(chunk))) => bytes.extend_from_slice(&chunk),
            Ok(None) => break,
            Ok(Some(Err(error))) => {
                let error = Code::InvalidArgument.because(format_args!("the request broke off: {error}"));
                return Err((StatusCode::BAD_REQUEST, error));
            }
            Err(_) => {
                let error = Code::Unavailable.because("the request came more slowly than 8 KiB a second");
                return Err((StatusCode::REQUEST_TIMEOUT, error));
            }
        }
    }
    bounds::check(&bytes).map(|()| bytes).map_err(|error| (StatusCode::PAYLOAD_TOO_LARGE, error))
}
