//! What Rust would do before and after `main`. See `main.rs`.

use std::io;
use std::os::fd::{AsFd, IntoRawFd};

use rustix::fs::{Mode, OFlags};

use crate::sandbox::ignore_broken_pipes;

/// Unlike the standard library's, it can be handed to `exit`.
#[derive(Clone, Copy)]
pub struct ExitCode(pub u8);

impl ExitCode {
    pub const SUCCESS: Self = Self(0);
    const PANIC: Self = Self(101);
}

pub fn run(main: fn() -> ExitCode) -> ! {
    // A closed stream's number would go to the next file, and the stream's output with it.
    for stream in [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()] {
        if rustix::io::fcntl_getfd(stream).is_err() {
            let null = rustix::fs::open("/dev/null", OFlags::RDWR, Mode::empty());
            let _ = null.unwrap_or_else(|_| std::process::abort()).into_raw_fd();
        }
    }
    ignore_broken_pipes();
    let ExitCode(code) = std::panic::catch_unwind(main).unwrap_or(ExitCode::PANIC);
    std::process::exit(code.into())
}
