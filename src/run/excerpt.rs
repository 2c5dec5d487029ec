//! The start and the end of a command's output, which is what a result holds of it.

use std::io;
use std::os::fd::OwnedFd;

use cordon_policy::redact::AnsiStripper;
use tokio::net::unix::pipe;

use crate::api::Run;
use crate::store::OutputReader;

/// Ends the line that stands for the middle.
const GAP: &str = " bytes left out …]\n";

/// For both streams together. Codex shows its model no more than about 12 KB of a result.
const INLINE_BYTES: usize = 10_000;

const CHUNK_BYTES: usize = 64 << 10;

/// So much is read from each end of stored output. A progress bar can shrink it to a line.
const SCANNED_BYTES: usize = 4 << 20;

/// The start and the end of a stream.
#[derive(Default)]
pub struct Excerpt {
    whole: Ends,
    /// The complete lines, each as it was last drawn.
    settled: Ends,
    line: Ends,
    /// Whether `line` has had a carriage return, so that more text replaces it.
    is_returned: bool,
}

#[derive(Clone, Default)]
struct Ends {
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

    pub async fn of_receiver(pipe: pipe::Receiver) -> Self {
        let mut excerpt = Self::default();
        let mut stripper = AnsiStripper::default();
        drain(pipe, |chunk| excerpt.push(&stripper.push(chunk))).await;
        excerpt
    }

    pub fn text(&self) -> String {
        self.shown(self.whole.size > INLINE_BYTES as u64)
            .render(INLINE_BYTES)
            .0
    }

    /// What follows the gap in `text`, if that is an excerpt with one.
    pub fn end_of(text: &str) -> Option<&str> {
        text.rsplit_once(GAP).map(|(_, end)| end)
    }

    /// Of what has been stored from the byte at `offset` on.
    pub fn of_stored(stored: &OutputReader, mut offset: u64, end: u64) -> io::Result<Self> {
        let mut this = Self::default();
        while offset < end {
            let last_part = end.saturating_sub(SCANNED_BYTES as u64);
            let wanted = if this.whole.size == 0 {
                offset
            } else {
                offset.max(last_part)
            };
            let (start, mut bytes) = stored.read(wanted, SCANNED_BYTES)?;
            bytes.truncate(end.saturating_sub(start).min(SCANNED_BYTES as u64) as usize);
            if bytes.is_empty() {
                break;
            }
            this.whole.skip(start - offset);
            this.line.skip(start - offset);
            this.push(&bytes);
            offset = start + bytes.len() as u64;
        }
        Ok(this)
    }

    pub fn size(&self) -> u64 {
        self.whole.size
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.whole.push(bytes);
        let mut start = 0;
        for at in memchr::memchr_iter(b'\r', bytes).filter(|at| bytes.get(at + 1) != Some(&b'\n')) {
            self.draw(&bytes[start..at]);
            self.is_returned = true;
            start = at + 1;
        }
        self.draw(&bytes[start..]);
    }

    /// A carriage return in `text` is part of a line's end.
    fn draw(&mut self, text: &[u8]) {
        let Some(first) = text.first() else { return };
        if std::mem::take(&mut self.is_returned) && !b"\r\n".contains(first) {
            self.line = Ends::default();
        }
        let complete = memchr::memrchr(b'\n', text).map_or(0, |end| end + 1);
        if complete > 0 {
            self.settled.append(&std::mem::take(&mut self.line));
            self.settled.push(&text[..complete]);
        }
        self.line.push(&text[complete..]);
    }

    /// Where room is short, a progress bar must not crowd out the error.
    fn shown(&self, is_too_long: bool) -> Ends {
        if !is_too_long {
            return self.whole.clone();
        }
        let mut drawn = self.settled.clone();
        drawn.append(&self.line);
        drawn
    }

    /// Puts both streams into `run`. What one does not need of its half, the other gets.
    pub fn fill(run: &mut Run, stdout: &Self, stderr: &Self) {
        let is_too_long = stdout.size() + stderr.size() > INLINE_BYTES as u64;
        let [stdout, stderr] = [stdout, stderr].map(|stream| stream.shown(is_too_long));
        let room_beside =
            |other: &Ends| INLINE_BYTES - other.size.min(INLINE_BYTES as u64 / 2) as usize;
        let out = stdout.render(room_beside(&stderr));
        let err = stderr.render(room_beside(&stdout));
        run.stdout = out.0;
        run.stderr = err.0;
        run.truncated = is_too_long || out.1 || err.1;
    }
}

impl Ends {
    fn push(&mut self, bytes: &[u8]) {
        if self.size == self.start.len() as u64 {
            self.start
                .extend_from_slice(&bytes[..bytes.len().min(INLINE_BYTES - self.start.len())]);
        }
        self.size += bytes.len() as u64;
        self.end
            .extend_from_slice(&bytes[bytes.len().saturating_sub(INLINE_BYTES)..]);
        self.end
            .drain(..self.end.len().saturating_sub(INLINE_BYTES));
    }

    /// Passes over bytes that are not known.
    fn skip(&mut self, count: u64) {
        if count > 0 {
            self.size += count;
            self.end.clear();
        }
    }

    fn append(&mut self, other: &Self) {
        self.push(&other.start);
        if let rest @ 1.. = other.size - other.start.len() as u64 {
            self.size += rest;
            self.end.clone_from(&other.end);
        }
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
async fn drain(pipe: pipe::Receiver, mut take: impl FnMut(&[u8])) {
    while let Some(chunk) = read_chunk(&pipe).await {
        take(&chunk);
    }
}

/// `None` at the end. Safe to cancel.
pub async fn read_chunk(pipe: &pipe::Receiver) -> Option<Vec<u8>> {
    // A command that never stops writing must not keep its own time-out from being noticed.
    tokio::task::coop::consume_budget().await;
    loop {
        pipe.readable().await.ok()?;
        // Allocated only now, so that a thousand silent jobs hold no buffers.
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        match pipe.try_read_buf(&mut chunk) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Ok(0) | Err(_) => return None,
            Ok(_) => return Some(chunk),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_progress_bar_shrinks_only_if_room_is_short() {
        let bar = |steps| {
            (1..=steps)
                .map(|step| format!("\rstep {step}"))
                .collect::<String>()
        };
        let long = format!("{}\r\nerror\n{}\r", bar(5000), bar(4000));
        for size in [1, 7, 4096, long.len()] {
            let mut excerpt = Excerpt::default();
            long.as_bytes()
                .chunks(size)
                .for_each(|chunk| excerpt.push(chunk));
            assert_eq!(
                excerpt.text().replace('\r', ""),
                "step 5000\nerror\nstep 4000"
            );
        }
        let mut excerpt = Excerpt::default();
        excerpt.push(bar(3).as_bytes());
        assert_eq!(excerpt.text(), bar(3));
    }
}
