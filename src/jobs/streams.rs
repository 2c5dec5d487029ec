//! A running command's standard input and output, for an extension that talks with it.

use std::collections::VecDeque;
use std::future::pending;

use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;

use super::capture::{Capture, Piece};
use super::input::{Deliveries, Delivery};
use crate::api::{AgentReport, Step};
use crate::run::Controller;

/// A program that asks and never reads gets no more answers. Any prompt fits, even in JSON.
const MAX_UNSENT_BYTES: usize = 16 << 20;

pub struct Streams<'a> {
    pub controller: Controller,
    /// Takes an agent's new steps, and its report so far.
    pub tell: &'a (dyn Fn(&[Step], &AgentReport) + Sync),
    pub(super) stdin: Option<pipe::Sender>,
    pub(super) unsent: VecDeque<u8>,
    /// Gone once nothing is to follow what is unsent.
    pub(super) deliveries: Option<Deliveries>,
    pub(super) stdout: Option<pipe::Receiver>,
    pub(super) capture: &'a mut Capture,
}

pub enum Arrival {
    /// `clean` is stripped and redacted, and so may lag behind `raw`.
    Output {
        raw: Vec<u8>,
        clean: Vec<u8>,
    },
    Input(Delivery),
}

impl Streams<'_> {
    pub fn send(&mut self, bytes: &[u8]) {
        if self.unsent.len() < MAX_UNSENT_BYTES {
            self.unsent.extend(bytes);
        }
    }

    /// Refuses callers' input from now on, and closes the command's once all has been sent.
    pub fn end_input(&mut self) {
        self.deliveries = None;
    }

    /// Writes what is unsent, until something arrives. `None` once the output has ended. Safe to
    /// cancel.
    pub async fn next(&mut self, takes_input: bool) -> Option<Arrival> {
        loop {
            let is_sent = self.unsent.is_empty();
            self.stdin.take_if(|_| is_sent && self.deliveries.is_none());
            let stdout = self.stdout.as_ref()?;
            let write = async {
                match &mut self.stdin {
                    Some(stdin) if !is_sent => stdin.write(self.unsent.as_slices().0).await,
                    _ => pending().await,
                }
            };
            let receive = async { self.deliveries.as_mut()?.recv().await };
            tokio::select! {
                biased;
                // A command need not read its input, and a broken pipe is how that shows.
                written = write => drop(self.unsent.drain(..written.unwrap_or(self.unsent.len()))),
                // A caller that has given up has been told that it was not sent.
                Some(delivery) = receive, if takes_input && is_sent => if !delivery.verdict.is_closed() {
                    return Some(Arrival::Input(delivery));
                },
                Piece { raw, clean, is_last } = self.capture.read(stdout) => {
                    self.stdout.take_if(|_| is_last);
                    return Some(Arrival::Output { raw, clean });
                }
            }
        }
    }

    /// Does what is left when nobody has more to say.
    pub async fn pass(mut self) {
        self.end_input();
        while self.next(false).await.is_some() {}
        if let Some(mut stdin) = self.stdin {
            let _ = stdin.write_all(self.unsent.make_contiguous()).await;
        }
    }
}
