//! Shows a job's terminal on the caller's own, and passes it their keys and their size.

use std::io::{self, Read};
use std::num::NonZeroU16;
use std::os::unix::net::UnixStream as StdStream;

use cordon_sandbox::plan::TERMINAL_SIZE;
use rustix::stdio::stdin;
use rustix::termios::{self, OptionalActions, Termios};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use crate::cli::output::print;
use crate::jobs::Gesture;

/// Ctrl-].
const LEAVE: u8 = 0x1d;
const ALTERNATE_SCREEN: &[u8] = b"\x1b[?1049h";
/// Also switches off the modes that the job may have set: keypad, cursor keys, paste and mouse.
const AS_IT_WAS: &[u8] =
    b"\x1b[m\x1b>\x1b[?1l\x1b[?2004l\x1b[?9;1000;1002;1003;1005;1006l\x1b[?25h\x1b[?1049l";

/// Dropping it gives the terminal back.
struct Raw(Termios);

/// Returns whether the job's terminal has closed. Otherwise the caller has left it.
pub async fn attach(socket: StdStream) -> io::Result<bool> {
    socket.set_nonblocking(true)?;
    let (mut from_job, mut to_job) = UnixStream::from_std(socket)?.into_split();
    let mut resized = signal(SignalKind::window_change())?;
    let mut terminated = signal(SignalKind::terminate())?;
    let _raw = Raw::enter()?;
    let mut keys = read_keys()?;
    let pass_gestures = async {
        let mut gesture = size();
        loop {
            let line = serde_json::to_string(&gesture)? + "\n";
            if to_job.write_all(line.as_bytes()).await.is_err() {
                return Ok(true);
            }
            gesture = tokio::select! {
                _ = resized.recv() => size(),
                typed = keys.recv() => match typed {
                    Some(typed) => Gesture::Keys(typed),
                    None => return Ok(false),
                },
            };
        }
    };
    let draw = async {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(length @ 1..) = from_job.read(&mut buffer).await {
            print::bytes(&buffer[..length]);
        }
    };
    tokio::select! {
        has_closed = pass_gestures => has_closed,
        () = draw => Ok(true),
        _ = terminated.recv() => Ok(false),
    }
}

fn size() -> Gesture {
    let size = termios::tcgetwinsize(stdin()).ok();
    let size = size.and_then(|it| Some([NonZeroU16::new(it.ws_row)?, NonZeroU16::new(it.ws_col)?]));
    Gesture::Size(size.unwrap_or(TERMINAL_SIZE))
}

/// The channel closes at the key to leave. A read of a terminal can't be cancelled, so it has a thread.
fn read_keys() -> io::Result<mpsc::Receiver<Vec<u8>>> {
    let (sender, keys) = mpsc::channel(1);
    let read = move || {
        let mut buffer = [0; 4096];
        while let Ok(length @ 1..) = io::stdin().read(&mut buffer) {
            let end = buffer[..length].iter().position(|key| *key == LEAVE);
            let typed = buffer[..end.unwrap_or(length)].to_vec();
            if sender.blocking_send(typed).is_err() || end.is_some() {
                break;
            }
        }
    };
    std::thread::Builder::new().spawn(read).map(|_| keys)
}

impl Raw {
    fn enter() -> io::Result<Self> {
        let saved = termios::tcgetattr(stdin())?;
        let mut raw = saved.clone();
        raw.make_raw();
        termios::tcsetattr(stdin(), OptionalActions::Drain, &raw)?;
        print::bytes(ALTERNATE_SCREEN);
        Ok(Self(saved))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        print::bytes(AS_IT_WAS);
        let _ = termios::tcsetattr(stdin(), OptionalActions::Drain, &self.0);
    }
}
