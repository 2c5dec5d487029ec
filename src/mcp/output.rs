//! Standard output, as the way to a client that may stop reading.
//!
//! Answers that it does not take would pile up in memory. So further requests are left unread
//! meanwhile.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use rmcp::transport::io::StdioWriter;
use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

/// With this much waiting to be written, no request is taken.
const MAX_UNWRITTEN_BYTES: usize = 4 << 20;
/// A burst of requests could all be taken before the first answer shows that nobody reads. So only
/// this many recent ones may be unanswered.
const MAX_RECENT_REQUESTS: usize = 16;
/// After this long a request no longer counts, so that calls that wait for a job keep no other out.
const RECENT: Duration = Duration::from_millis(50);

pub struct Output {
    writer: Mutex<StdioWriter>,
    load: watch::Sender<Load>,
    /// Fires when a write has failed, because the client has gone.
    pub broken: CancellationToken,
}

#[derive(Default)]
struct Load {
    unwritten_bytes: usize,
    /// The ids of unanswered requests, each with the end of its time as a recent one.
    recent: VecDeque<(Value, Instant)>,
}

/// Counts bytes as unwritten until it is dropped.
struct Unwritten<'a>(&'a watch::Sender<Load>, usize);

impl Output {
    pub fn new(writer: StdioWriter) -> Self {
        Self {
            writer: writer.into(),
            load: watch::Sender::default(),
            broken: CancellationToken::new(),
        }
    }

    /// Returns when there is room for the request with this id.
    pub async fn admit(&self, id: Value) {
        let mut changes = self.load.subscribe();
        loop {
            let (has_backlog, next_place) = {
                let load = changes.borrow_and_update();
                let blocker = load.recent.iter().rev().nth(MAX_RECENT_REQUESTS - 1);
                (
                    load.unwritten_bytes > MAX_UNWRITTEN_BYTES,
                    blocker.map(|(_, until)| *until),
                )
            };
            match next_place.filter(|until| *until > Instant::now()) {
                _ if has_backlog => drop(changes.changed().await),
                Some(until) => drop(timeout_at(until, changes.changed()).await),
                None => break,
            }
        }
        self.load.send_modify(|load| {
            let now = Instant::now();
            load.recent.retain(|(_, until)| *until > now);
            load.recent.push_back((id, now + RECENT));
        });
    }

    /// Writes one message. `answers` is the id of its request, if it is an answer.
    pub async fn write(&self, mut line: Vec<u8>, answers: Option<Value>) -> io::Result<()> {
        line.push(b'\n');
        let _unwritten = Unwritten(&self.load, line.len());
        self.load.send_modify(|load| {
            load.unwritten_bytes += line.len();
            load.recent.retain(|(id, _)| Some(id) != answers.as_ref());
        });
        let mut writer = self.writer.lock().await;
        let written = async {
            writer.write_all(&line).await?;
            writer.flush().await
        };
        written.await.inspect_err(|_| self.broken.cancel())
    }
}

impl Drop for Unwritten<'_> {
    fn drop(&mut self) {
        self.0.send_modify(|load| load.unwritten_bytes -= self.1);
    }
}
