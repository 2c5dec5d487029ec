//! Takes in a command's output, in constant memory: strips it, redacts it, stores it, and keeps an
//! excerpt.

use std::io;
use std::sync::Arc;

use tokio::net::unix::pipe;

use crate::redact::{AnsiStripper, Redactor, StreamRedactor};
use crate::run::{Excerpt, drain};
use crate::store::OutputWriter;

/// One stream of a job.
pub struct Capture {
    pub excerpt: Excerpt,
    /// Becomes the error at the first failure. The job goes on, and the excerpt with it.
    pub stored: io::Result<OutputWriter>,
    redactor: Arc<Redactor>,
    pub stripper: AnsiStripper,
    pending: StreamRedactor,
}

impl Capture {
    pub fn new(writer: OutputWriter, redactor: Arc<Redactor>) -> Self {
        Self {
            excerpt: Excerpt::default(),
            stored: Ok(writer),
            redactor,
            stripper: AnsiStripper::default(),
            pending: StreamRedactor::default(),
        }
    }

    /// Reads `pipe` to its end, and shows `watch` each piece once it is redacted.
    pub async fn run(&mut self, pipe: pipe::Receiver, mut watch: impl FnMut(&[u8])) {
        drain(pipe, |chunk| watch(&self.push(chunk))).await;
        watch(&self.finish());
    }

    /// This and the next two return what they have kept.
    pub fn push(&mut self, chunk: &[u8]) -> Vec<u8> {
        let clean = self
            .pending
            .push(&self.redactor, &self.stripper.push(chunk));
        self.keep(clean)
    }

    pub fn pause(&mut self) -> Vec<u8> {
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
