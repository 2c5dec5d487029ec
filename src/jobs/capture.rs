//! Takes in a command's output, in constant memory: strips it, redacts it, stores it, and keeps an
//! excerpt.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use cordon_policy::redact::{AnsiStripper, Redactor, StreamRedactor};
use tokio::net::unix::pipe;

use crate::blocking::sleep_for;
use crate::run::{Excerpt, read_chunk};
use crate::store::OutputWriter;

/// Output that stops for this long may be a prompt.
pub const PAUSE: Duration = Duration::from_millis(50);

/// What has come of reading a pipe. `clean` is stripped and redacted, and so may lag behind `raw`.
pub struct Piece {
    pub raw: Vec<u8>,
    pub clean: Vec<u8>,
    pub is_last: bool,
}

/// One stream of a job.
pub struct Capture {
    pub excerpt: Excerpt,
    /// Becomes the error at the first failure. The job goes on, and the excerpt with it.
    pub stored: io::Result<OutputWriter>,
    redactor: Arc<Redactor>,
    pub stripper: AnsiStripper,
    pending: StreamRedactor,
    /// Whether no output has come since the last pause.
    is_paused: bool,
}

impl Capture {
    pub fn new(writer: OutputWriter, redactor: Arc<Redactor>) -> Self {
        Self {
            excerpt: Excerpt::default(),
            stored: Ok(writer),
            redactor,
            stripper: AnsiStripper::default(),
            pending: StreamRedactor::default(),
            is_paused: false,
        }
    }

    /// Reads `pipe` to its end, and shows `watch` each piece once it is redacted.
    pub async fn run(&mut self, pipe: pipe::Receiver, mut watch: impl FnMut(&[u8])) {
        loop {
            let piece = self.read(&pipe).await;
            watch(&piece.clean);
            if piece.is_last {
                return;
            }
        }
    }

    /// Waits for output, or for a pause that lets through what was held back. Safe to cancel.
    pub async fn read(&mut self, pipe: &pipe::Receiver) -> Piece {
        let may_pause = self.pending.holds_back() && !self.is_paused;
        let (raw, clean, is_last) = tokio::select! {
            biased;
            chunk = read_chunk(pipe) => match chunk {
                Some(raw) => {
                    let clean = self.push(&raw);
                    (raw, clean, false)
                }
                None => (Vec::new(), self.finish(), true),
            },
            () = sleep_for(may_pause.then_some(PAUSE)) => (Vec::new(), self.pause(), false),
        };
        Piece {
            raw,
            clean,
            is_last,
        }
    }

    /// This and the next two return what they have kept.
    pub fn push(&mut self, chunk: &[u8]) -> Vec<u8> {
        self.is_paused = false;
        let clean = self
            .pending
            .push(&self.redactor, &self.stripper.push(chunk));
        self.keep(clean)
    }

    pub fn pause(&mut self) -> Vec<u8> {
        self.is_paused = true;
        let clean = self.pending.pause(&self.redactor);
        self.keep(clean)
    }

    pub fn finish(&mut self) -> Vec<u8> {
        let clean = self.pending.finish(&self.redactor);
        self.keep(clean)
    }

    fn keep(&mut self, bytes: Vec<u8>) -> Vec<u8> {
        self.excerpt.push(&bytes);
        if let Ok(Err(error)) = self.stored.as_mut().map(|writer| writer.append(&bytes)) {
            self.stored = Err(error);
        }
        bytes
    }
}
