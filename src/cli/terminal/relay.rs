//! Copies between the caller's terminal and the sandbox's own.
//!
//! The command never holds the caller's terminal, so it can't type into it or read it after the
//! run.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;
use std::{io, thread};

use cordon_sandbox::plan::Attach;
use cordon_sandbox::readable;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::termios;
use rustix::termios::{OptionalActions, SpecialCodeIndex, Termios};

use super::Screen;
use super::questions::{Turn, is_foreground};

/// A shell tells a running job nothing when it brings it to the foreground.
const BACKGROUND_CHECK: Duration = Duration::from_millis(100);

/// Dropping it waits for the last output, and restores the terminal.
pub struct Relay {
    shared: Arc<Shared>,
    output: Option<JoinHandle<()>>,
}

struct Shared {
    outer: File,
    master: File,
    mode: Mutex<Mode>,
    turn: Turn,
}

enum Mode {
    /// Part of a pipeline, or finished: the caller's terminal is left as it is.
    Untouched,
    /// To be made raw when this process is in the foreground.
    Cooked,
    /// Holds the settings to go back to.
    Raw(Termios),
}

impl Relay {
    pub fn start(
        master: OwnedFd,
        attached: [Attach; 3],
        screen: Screen,
        turn: Turn,
    ) -> io::Result<Self> {
        let [input, output, errors] = attached.map(|attach| attach == Attach::Terminal);
        let outer = match (output, errors) {
            (true, _) => io::stdout().as_fd().try_clone_to_owned(),
            (_, true) => io::stderr().as_fd().try_clone_to_owned(),
            _ => io::stdin().as_fd().try_clone_to_owned(),
        };
        let mode = Mutex::new(if input && output {
            Mode::Cooked
        } else {
            Mode::Untouched
        });
        let shared = Arc::new(Shared {
            outer: outer?.into(),
            master: master.into(),
            mode,
            turn,
        });
        shared.refresh();

        if input {
            let shared = Arc::clone(&shared);
            thread::Builder::new().spawn(move || shared.copy_input())?;
        }
        let copier = Arc::clone(&shared);
        Ok(Self {
            output: Some(thread::Builder::new().spawn(move || copier.copy_output(screen))?),
            shared,
        })
    }

    /// Follows the caller's terminal in size, and takes it over if it is ours.
    pub fn refresh(&self) {
        self.shared.refresh();
    }

    pub fn restore(&self) {
        self.shared.restore(Mode::Cooked);
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.output.take().map(JoinHandle::join);
        // A question puts back the settings that it found, so it must have ended.
        let _turn = self.shared.turn.lock();
        self.shared.restore(Mode::Untouched);
    }
}

impl Shared {
    fn refresh(&self) {
        let _ = termios::tcgetwinsize(&self.outer)
            .and_then(|size| termios::tcsetwinsize(&self.master, size));
        let mut mode = self.mode.lock();
        if let (Mode::Cooked, true, Ok(saved)) = (
            &*mode,
            is_foreground(&self.outer),
            termios::tcgetattr(&self.outer),
        ) {
            let mut raw = saved.clone();
            raw.make_raw();
            if termios::tcsetattr(&self.outer, OptionalActions::Drain, &raw).is_ok() {
                *mode = Mode::Raw(saved);
            }
        }
    }

    fn restore(&self, next: Mode) {
        let mut mode = self.mode.lock();
        if let Mode::Raw(saved) = &*mode {
            let _ = termios::tcsetattr(&self.outer, OptionalActions::Drain, saved);
        }
        if !matches!(*mode, Mode::Untouched) {
            *mode = next;
        }
    }

    /// Ends when the sandbox has closed its side.
    fn copy_output(&self, screen: Screen) {
        let mut buffer = [0; 16 << 10];
        while let Ok(length @ 1..) = (&self.master).read(&mut buffer) {
            screen.push(&buffer[..length]);
            let _turn = self.turn.lock();
            // If the caller's terminal has gone, the command still must not block on a full buffer.
            let _ = (&self.outer).write_all(&buffer[..length]);
        }
    }

    fn copy_input(&self) -> io::Result<()> {
        let mut input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
        let mut buffer = [0; 4096];
        loop {
            // A read from the background would stop the whole job.
            while !is_foreground(&self.outer) {
                thread::sleep(BACKGROUND_CHECK);
                self.refresh();
            }
            let mut sources = [
                PollFd::new(&input, PollFlags::IN),
                PollFd::new(&self.master, PollFlags::empty()),
            ];
            let _ = poll(&mut sources, None);
            let [typed, sandbox_gone] = sources.map(|source| source.revents());
            if !sandbox_gone.is_empty() {
                return Ok(());
            }
            if typed.is_empty() || !is_foreground(&self.outer) {
                continue;
            }
            let turn = self.turn.lock();
            // A question may have taken what was typed.
            if readable([Some(input.as_fd())], Some(std::time::Duration::ZERO))? == [false] {
                continue;
            }
            let length = input.read(&mut buffer)?;
            drop(turn);
            match length {
                0 => (&self.master).write_all(&[
                    termios::tcgetattr(&self.master)?.special_codes[SpecialCodeIndex::VEOF]
                ])?,
                length => (&self.master).write_all(&buffer[..length])?,
            }
            if typed.contains(PollFlags::HUP) {
                return Ok(());
            }
        }
    }
}
