//! An interactive shell on a terminal that the test holds the other side of.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Stdio;
use std::sync::{Arc, Mutex};

use nix::sys::signal::Signal;
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, LocalModes, Winsize};

use super::{Host, Process, TIMEOUT};

pub struct Terminal {
    shell: Process,
    master: File,
    screen: Arc<Mutex<String>>,
}

impl Terminal {
    pub fn new(host: &Host) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(pty::openpt(flags).unwrap());
        pty::unlockpt(&master).unwrap();
        let slave = || Stdio::from(pty::ioctl_tiocgptpeer(&master, flags).unwrap());

        // Joining the test's group again lets setsid work without a fork.
        let mut command = host.command("setsid");
        std::os::unix::process::CommandExt::process_group(
            &mut command,
            nix::unistd::getpgrp().as_raw(),
        );
        command
            .args(["--ctty", "sh", "-i"])
            .env("PS1", "prompt> ")
            .stdin(slave())
            .stdout(slave())
            .stderr(slave());
        let terminal = Self {
            shell: Process::spawn(&mut command),
            master,
            screen: Arc::default(),
        };
        terminal.resize(24, 80);

        let mut master = terminal.master.try_clone().unwrap();
        let screen = Arc::clone(&terminal.screen);
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = master.read(&mut buffer) {
                screen
                    .lock()
                    .unwrap()
                    .push_str(&String::from_utf8_lossy(&buffer[..length]));
            }
        });
        terminal.expect("prompt> ");
        terminal
    }

    pub fn press(&self, keys: &str) {
        (&self.master).write_all(keys.as_bytes()).unwrap();
    }

    /// Waits for `text`, and forgets the screen up to its end.
    #[track_caller]
    pub fn expect(&self, text: &str) {
        let start = std::time::Instant::now();
        loop {
            let mut screen = self.screen.lock().unwrap();
            if let Some(position) = screen.find(text) {
                screen.drain(..position + text.len());
                return;
            }
            assert!(start.elapsed() < TIMEOUT, "no {text:?} in {screen:?}");
            drop(screen);
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
    }

    pub fn resize(&self, ws_row: u16, ws_col: u16) {
        termios::tcsetwinsize(
            &self.master,
            Winsize {
                ws_row,
                ws_col,
                ws_xpixel: 0,
                ws_ypixel: 0,
            },
        )
        .unwrap();
    }

    pub fn is_raw(&self) -> bool {
        !termios::tcgetattr(&self.master)
            .unwrap()
            .local_modes
            .contains(LocalModes::ISIG)
    }
}

impl Drop for Terminal {
    /// An interactive shell ignores TERM.
    fn drop(&mut self) {
        self.shell.signal(Signal::SIGKILL);
    }
}
