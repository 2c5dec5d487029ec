//! Init's work while the command runs: relaying signals, reaping, and ending what is left behind.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{Signal, kill};
use nix::sys::signalfd::SignalFd;
use nix::sys::time::TimeValLike;
use nix::unistd::Pid;
use rustix::process::WaitOptions;

use super::sockets::SocketSource;
use crate::channel::{Channel, Event, Exit, InitRequest, SignalTarget};
use crate::error::{Context, Result};
use crate::readable;

const EVERYONE: Pid = Pid::from_raw(-1);
/// A script often ends just after it has sent TERM to its server, which is then not left behind.
const LAST_MOMENT: Duration = Duration::from_millis(50);

pub struct Command {
    pub pid: Pid,
    pub is_service: bool,
}

/// Reaps orphans and relays signals until `command` ends, or for a service until everyone has.
///
/// Once everyone has been told to end, it waits for everyone: a shell dies at once, but its
/// children may have tidying to do. The supervisor's KILL bounds that.
pub fn attend(
    channel: &Channel,
    children: &SignalFd,
    mut sockets: Option<SocketSource>,
    command: Command,
) -> io::Result<Exit> {
    let mut waits_for_everyone = command.is_service;
    let mut exit = None;
    loop {
        let source = sockets.as_ref().map(|sockets| sockets.0.as_fd());
        let sources = [Some(channel.as_fd()), Some(children.as_fd()), source];
        let [ordered, child_changed, knocked] = readable(sources, None)?;

        // Once the supervisor has closed that channel, it would poll as ready for ever.
        sockets.take_if(|sockets| knocked && sockets.answer().is_err());
        if ordered && let (InitRequest::Signal(signal, target), _) = channel.receive()? {
            let target = match target {
                SignalTarget::Command if exit.is_none() => Pid::from_raw(-command.pid.as_raw()),
                // A service's daemons stand in for the command that has started them.
                SignalTarget::Command | SignalTarget::Everyone => EVERYONE,
            };
            waits_for_everyone |=
                target == EVERYONE && ![libc::SIGSTOP, libc::SIGCONT].contains(&signal);
            let _ = kill(target, Signal::try_from(signal)?);
        }
        if !child_changed {
            continue;
        }
        children.read_signal()?;
        // One SIGCHLD can stand for any number of children, and orphans are init's to reap too.
        let anyone_left = loop {
            match rustix::process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
                Ok(Some((pid, status)))
                    if pid.as_raw_pid() == command.pid.as_raw() && exit.is_none() =>
                {
                    exit = status
                        .exit_status()
                        .map(Exit::Code)
                        .or(status.terminating_signal().map(Exit::Signal));
                    if exit.is_none() {
                        channel.send(&Event::Suspended, &[])?;
                    }
                }
                Ok(Some(_)) => {}
                other => break other.is_ok(),
            }
        };
        if let Some(exit) = exit.filter(|_| !(waits_for_everyone && anyone_left)) {
            return Ok(exit);
        }
    }
}

/// Ends what the command left behind. Init's own exit would too, but the answer need not wait for
/// that.
pub fn clear_out(exit: Exit) -> Result<Event> {
    let left_processes = is_anyone_left();
    let _ = kill(EVERYONE, Signal::SIGKILL);
    // Their usage counts only once they are reaped. `__WALL` includes children that send no
    // SIGCHLD.
    while rustix::process::wait(WaitOptions::from_bits_retain(libc::__WALL as u32)).is_ok() {}
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN).cannot("read the command's usage")?;
    Ok(Event::Ended {
        exit,
        left_processes,
        cpu_ms: (usage.user_time() + usage.system_time()).num_milliseconds() as u64,
        largest_process_bytes: usage.max_rss() as u64 * 1024,
    })
}

fn is_anyone_left() -> bool {
    let began = Instant::now();
    while began.elapsed() < LAST_MOMENT {
        match rustix::process::wait(WaitOptions::NOHANG) {
            Ok(Some(_)) => {}
            Ok(None) => std::thread::sleep(Duration::from_millis(1)),
            Err(_) => return false,
        }
    }
    true
}
