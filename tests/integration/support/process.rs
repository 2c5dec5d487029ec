//! The processes that a test starts, and what /proc says of them.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use nix::sys::signal::{SigHandler, Signal, kill, signal};
use nix::unistd::Pid;

/// A child that does not outlive its test.
pub struct Process(pub Child);

impl Process {
    /// Tests that were started in the background or under `nohup` would pass on the signals that
    /// they ignore.
    #[allow(unsafe_code)]
    pub fn spawn(command: &mut Command) -> Self {
        // SAFETY: the default action is no handler.
        let reset = |name| Ok(unsafe { signal(name, SigHandler::SigDfl) }.map(drop)?);
        let reset_all = move || {
            [Signal::SIGINT, Signal::SIGQUIT, Signal::SIGHUP]
                .into_iter()
                .try_for_each(reset)
        };
        // SAFETY: `signal` is safe to call between `fork` and `exec`.
        Self(unsafe { command.pre_exec(reset_all) }.spawn().unwrap())
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.0.id() as i32), signal).unwrap();
    }

    #[track_caller]
    pub fn exit_code(&mut self) -> Option<i32> {
        super::eventually("the process exits", || self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap().code()
    }

    pub fn children(&self) -> Vec<i32> {
        children_of(self.0.id() as i32)
    }

    pub fn peak_memory_bytes(&self) -> u64 {
        status_of(self.0.id() as i32, "VmHWM").unwrap() << 10
    }
}

/// Empty for a process that has gone.
pub fn children_of(pid: i32) -> Vec<i32> {
    let threads = fs::read_dir(format!("/proc/{pid}/task"))
        .into_iter()
        .flatten()
        .flatten();
    let lists: String = threads
        .flat_map(|thread| fs::read_to_string(thread.path().join("children")))
        .collect();
    lists
        .split_whitespace()
        .map(|pid| pid.parse().unwrap())
        .collect()
}

/// A number from `/proc/PID/status`.
pub fn status_of(pid: i32, name: &str) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| {
        line.strip_prefix(name)?
            .strip_prefix(':')?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    })
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.0.try_wait().is_ok_and(|status| status.is_none()) {
            self.signal(Signal::SIGTERM);
            self.signal(Signal::SIGCONT);
            let _ = self.0.wait();
        }
    }
}
