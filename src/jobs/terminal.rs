//! The outer side of a job's terminal: it types what callers send, and takes in what is shown.

use std::collections::VecDeque;
use std::io;
use std::num::NonZeroU16;
use std::os::fd::OwnedFd;

use bstr::ByteSlice;
use cordon_sandbox::plan::TERMINAL_SIZE;
use rustix::termios::{self, LocalModes, Winsize};
use tokio::io::Interest;

use tokio::net::UnixStream;
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio::time::{Instant, sleep_until};

use super::attachments::{Attachments, Gesture};
use super::capture::{Capture, PAUSE};
use super::input::{Deliveries, Delivery, Input};
use super::line::TypedLine;
use super::screen::{FRAME, Screen};
use crate::sandbox::Watched;

/// A program that asks its terminal without end, and never reads, gets no more answers.
const MAX_WAITING_REPLIES: usize = 64;
/// How often those who have attached are sent the screen.
const LIVE_FRAME: std::time::Duration = std::time::Duration::from_millis(15);
/// In rows or columns, for the emulator's sake.
const MAX_SIZE: NonZeroU16 = NonZeroU16::new(1000).unwrap();
const CTRL_D: &str = "\x04";

pub struct Terminal {
    master: Watched,
    screen: Screen,
    /// What is still to be typed, each with its place in the job's queue.
    keys: VecDeque<(Vec<u8>, Option<OwnedSemaphorePermit>)>,
    line: TypedLine,
    /// Whether the output ends in a carriage return, which may be half of a line's end.
    is_returned: bool,
}

impl Terminal {
    /// `first` is typed at once, and leaves `line` begun.
    pub fn new(
        master: OwnedFd,
        screen: Screen,
        first: Option<String>,
        line: TypedLine,
    ) -> io::Result<Self> {
        Ok(Self {
            master: Watched::new(master)?,
            screen,
            keys: first
                .map(|text| {
                    (
                        keys_for(
                            Input {
                                text,
                                ..Input::default()
                            },
                            false,
                        ),
                        None,
                    )
                })
                .into_iter()
                .collect(),
            line,
            is_returned: false,
        })
    }

    /// Returns when the terminal has closed. `watch` sees the output once it is redacted.
    pub async fn run(
        mut self,
        mut deliveries: Deliveries,
        visitors: mpsc::Receiver<UnixStream>,
        capture: &mut Capture,
        mut watch: impl FnMut(&[u8]),
    ) {
        let mut buffer = [0; 4096];
        let mut pause = None;
        let mut frame = None;
        let mut live_frame = None;
        let mut attached = Attachments::new(visitors, self.screen.now());
        loop {
            let replies = self.screen.take_replies();
            if !replies.is_empty() && self.keys.len() < MAX_WAITING_REPLIES {
                self.keys.push_back((replies.into_bytes(), None));
            }
            let next_keys = self.keys.front().map_or(&[][..], |(keys, _)| keys);
            let read = when_ready(&self.master, Interest::READABLE, |master| {
                rustix::io::read(master, &mut buffer)
            });
            let write = when_ready(&self.master, Interest::WRITABLE, |master| {
                rustix::io::write(master, next_keys)
            });
            let due = |time: Option<Instant>| sleep_until(time.unwrap_or_else(Instant::now));
            tokio::select! {
                read = read => {
                    // Once no process has the other side open, a read fails.
                    let Ok(length @ 1..) = read else { break };
                    watch(&self.show(&buffer[..length], capture));
                    pause = Some(Instant::now() + PAUSE);
                    frame.get_or_insert(Instant::now() + FRAME);
                    live_frame = live_frame.or((!attached.is_empty()).then(|| Instant::now() + LIVE_FRAME));
                }
                written = write, if !self.keys.is_empty() => self.typed(written.unwrap_or(usize::MAX)),
                Some(delivery) = deliveries.recv() => self.take(delivery),
                gesture = attached.next(), if self.keys.len() < MAX_WAITING_REPLIES => match gesture {
                    Gesture::Keys(keys) => {
                        self.line = TypedLine::default();
                        self.keys.push_back((keys, None));
                    }
                    Gesture::Size(size) => {
                        self.resize(size.map(|length| length.min(MAX_SIZE)));
                        attached.show(self.screen.now());
                    }
                    Gesture::Left if attached.is_empty() => self.resize(TERMINAL_SIZE),
                    Gesture::Left => {}
                },
                () = due(live_frame), if live_frame.is_some() => {
                    attached.show(self.screen.now());
                    live_frame = None;
                }
                () = due(pause), if pause.is_some() => {
                    watch(&capture.pause());
                    self.screen.pause();
                    self.store_screen(capture);
                    attached.show(self.screen.now());
                    pause = None;
                }
                () = due(frame), if frame.is_some() => {
                    self.store_screen(capture);
                    frame = None;
                }
            }
        }
        watch(&capture.finish());
        self.screen.pause();
        self.store_screen(capture);
    }

    fn show(&mut self, bytes: &[u8], capture: &mut Capture) -> Vec<u8> {
        // The terminal has made "\r\n" of each "\n", even within a secret.
        let mut text = [if self.is_returned { &b"\r"[..] } else { b"" }, bytes].concat();
        self.is_returned = text.pop_if(|last| *last == b'\r').is_some();
        // A pager wraps a long line, and so perhaps a secret, with a space and a backspace.
        let clean = capture.push(&text.replace("\r\n", "\n").replace(" \x08", ""));

        let was_alternate = self.screen.is_alternate();
        self.screen.draw(bytes);
        if was_alternate && !self.screen.is_alternate() {
            capture.stripper.has_moved_cursor = false;
        }
        clean
    }

    fn resize(&mut self, size: [NonZeroU16; 2]) {
        self.screen.resize(size);
        let [ws_row, ws_col] = size.map(NonZeroU16::get);
        let size = Winsize {
            ws_row,
            ws_col,
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        let _ = termios::tcsetwinsize(&self.master, size);
    }

    fn store_screen(&mut self, capture: &Capture) {
        // On a full disk the output can't be stored either, and the result says that.
        let _ = self
            .screen
            .store(self.screen.is_alternate() || capture.stripper.has_moved_cursor);
    }

    fn take(
        &mut self,
        Delivery {
            input,
            verdict,
            room,
        }: Delivery,
    ) {
        let keys = keys_for(input, self.screen.now().application_cursor());
        // An earlier Enter may start a program that reads lines, before these keys arrive.
        let mut waiting = self.keys.iter();
        let reads_lines = waiting.any(|(keys, _)| keys.contains(&b'\r'))
            || termios::tcgetattr(&self.master)
                .is_ok_and(|modes| modes.local_modes.contains(LocalModes::ICANON));
        let checked = self.line.after(&keys, reads_lines).map(|line| {
            self.line = line;
            self.keys.push_back((keys, Some(room)));
        });
        let _ = verdict.send(checked);
    }

    fn typed(&mut self, count: usize) {
        if let Some((keys, _)) = self.keys.front_mut() {
            keys.drain(..count.min(keys.len()));
        }
        self.keys.pop_front_if(|(keys, _)| keys.is_empty());
    }
}

/// A terminal that has hung up stays ready for ever, though a call on it may still have to wait.
/// `async_io` would go round and round.
async fn when_ready(
    master: &Watched,
    interest: Interest,
    mut call: impl FnMut(&Watched) -> rustix::io::Result<usize>,
) -> io::Result<usize> {
    loop {
        tokio::task::coop::consume_budget().await;
        let ready = master.ready(interest).await?;
        match master.try_io(interest, || Ok(call(master)?)) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            outcome => return outcome,
        }
        if ready.is_read_closed() || ready.is_write_closed() {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
    }
}

fn keys_for(
    Input {
        text,
        keys: named,
        eof,
    }: Input,
    is_in_application_mode: bool,
) -> Vec<u8> {
    // The Enter key sends a carriage return.
    let mut keys = text.replace("\r\n", "\r").replace('\n', "\r");
    keys.extend(named.iter().map(|key| key.typed(is_in_application_mode)));
    if eof {
        // Within a line, the first one only hands that over.
        let is_within_line = !keys.is_empty() && !keys.ends_with('\r');
        keys += &CTRL_D.repeat(1 + usize::from(is_within_line));
    }
    keys.into_bytes()
}
