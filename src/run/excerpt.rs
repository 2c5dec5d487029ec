//! The start and the end of a command's output, which is what a result holds of it.

use std::io;
use std::os::fd::OwnedFd;

use tokio::net::unix::pipe;

use crate::redact::AnsiStripper;
use crate::store::OutputReader;
use crate::wire::Run;

/// Ends the line that stands for the middle.
const GAP: &str = " bytes left out …]\n";

/// For both streams together. Codex shows its model no more than about 12 KB of a result.
const INLINE_BYTES: usize = 10_000;

const CHUNK_BYTES: usize = 64 << 10;

/// The start and the end of a stream.
#[derive(Default)]
pub struct Excerpt {
    start: Vec<u8>,
    /// The last bytes, whether or not they are in `start` too.
    end: Vec<u8>,
    size: u64,
}

impl Excerpt {
    /// Reads a pipe to its end, without storing or redacting anything.
    pub async fn of_pipe(pipe: OwnedFd) -> io::Result<Self> {
        Ok(Self::of_receiver(pipe::Receiver::from_owned_fd(pipe)?).await)
    }

    pub(super) async fn of_receiver(pipe: pipe::Receiver) -> Self {
        let mut excerpt = Self::default();
        let mut stripper = AnsiStripper::default();
        drain(pipe, |chunk| excerpt.push(&stripper.push(chunk))).await;
        excerpt
    }

    pub fn text(&self) -> String {
        self.render(INLINE_BYTES).0
    }

    /// What follows the gap in `text`, if that is an excerpt with one.
    pub fn end_of(text: &str) -> Option<&str> {
        text.rsplit_once(GAP).map(|(_, end)| end)
    }

    pub fn of_stored(stored: &OutputReader) -> io::Result<Self> {
        let size = stored.size();
        let mut end = (size.saturating_sub(INLINE_BYTES as u64), Vec::new());
        while end.0 + (end.1.len() as u64) < size {
            // A small output limit leaves a gap this close to the end. What lies before it is
            // dropped.
            end = stored.read(end.0 + end.1.len() as u64, INLINE_BYTES)?;
            if end.1.is_empty() {
                break;
            }
        }
        Ok(Self {
            start: stored.read(0, INLINE_BYTES)?.1,
            end: end.1,
            size,
        })
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.size += bytes.len() as u64;
        self.start
            .extend_from_slice(&bytes[..bytes.len().min(INLINE_BYTES - self.start.len())]);
        self.end
            .extend_from_slice(&bytes[bytes.len().saturating_sub(INLINE_BYTES)..]);
        self.end
            .drain(..self.end.len().saturating_sub(INLINE_BYTES));
    }

    /// Puts both streams into `run`. What one does not need of its half, the other gets.
    pub fn fill(run: &mut Run, stdout: &Self, stderr: &Self) {
        let room_beside =
            |other: &Self| INLINE_BYTES - other.size.min(INLINE_BYTES as u64 / 2) as usize;
        let out = stdout.render(room_beside(stderr));
        let err = stderr.render(room_beside(stdout));
        run.stdout = out.0;
        run.stderr = err.0;
        run.truncated = out.1 || err.1;
    }

    fn render(&self, room: usize) -> (String, bool) {
        if self.size <= room.min(self.start.len()) as u64 {
            return (String::from_utf8_lossy(&self.start).into_owned(), false);
        }
        let start = &self.start[..self.start.len().min(room / 2)];
        let end = &self.end[self.end.len().saturating_sub(room / 2)..];
        let left_out = self.size.saturating_sub((start.len() + end.len()) as u64);
        let start = String::from_utf8_lossy(start);
        let end = String::from_utf8_lossy(end);
        // The cuts may have split a character.
        let start = start.trim_end_matches(char::REPLACEMENT_CHARACTER);
        let end = end.trim_start_matches(char::REPLACEMENT_CHARACTER);
        (format!("{start}\n[… {left_out}{GAP}{end}"), true)
    }
}

/// Shows `take` each chunk, up to the end of the pipe.
pub async fn drain(pipe: pipe::Receiver, mut take: impl FnMut(&[u8])) {
    while pipe.readable().await.is_ok() {
        // Allocated only now, so that a thousand silent jobs hold no buffers.
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        match pipe.try_read_buf(&mut chunk) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Ok(0) | Err(_) => return,
            Ok(_) => take(&chunk),
        }
        // A command that never stops writing must not keep its own time-out from being noticed.
        tokio::task::coop::consume_budget().await;
    }
}
