//! Remembers the end of what a command prints, while passing it on.

use std::fs::File;
use std::io;
use std::io::{PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::thread::JoinHandle;

use cordon_policy::redact::AnsiStripper;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};

const KEPT_BYTES: usize = 64 << 10;

#[derive(Clone, Default)]
pub struct Screen(Arc<Mutex<Vec<u8>>>);

/// A pipe that leads to one of this process's streams by way of a screen.
pub struct Tee {
    pub pipe: PipeWriter,
    copier: JoinHandle<()>,
}

impl Screen {
    pub fn push(&self, bytes: &[u8]) {
        let mut kept = self.0.lock();
        let excess = (kept.len() + bytes.len())
            .saturating_sub(KEPT_BYTES)
            .min(kept.len());
        kept.drain(..excess);
        kept.extend_from_slice(bytes);
    }

    /// Without escape sequences.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&AnsiStripper::default().push(&self.0.lock())).into_owned()
    }

    pub fn tee(&self, stream: BorrowedFd<'_>) -> io::Result<Tee> {
        let (mut reader, pipe) = io::pipe()?;
        let screen = self.clone();
        let stream = File::from(stream.try_clone_to_owned()?);
        // When the stream breaks, so does the pipe, and the command learns of it as it would have.
        let copier = std::thread::Builder::new().spawn(move || {
            let mut buffer = vec![0; KEPT_BYTES];
            while let Ok(length @ 1..) = reader.read(&mut buffer) {
                screen.push(&buffer[..length]);
                if write_patiently(&stream, &buffer[..length]).is_err() {
                    break;
                }
            }
        })?;
        Ok(Tee { pipe, copier })
    }
}

impl Tee {
    /// Waits for the last of the output. The command must have ended.
    pub fn finish(self) {
        drop(self.pipe);
        let _ = self.copier.join();
    }
}

/// The caller may have made the stream non-blocking.
fn write_patiently(mut stream: &File, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match stream.write(bytes) {
            Ok(length) => bytes = &bytes[length..],
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                ) =>
            {
                let _ = poll(&mut [PollFd::new(&stream.as_fd(), PollFlags::OUT)], None);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
