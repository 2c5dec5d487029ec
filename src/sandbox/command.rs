//! How init starts the command: in its own process group and Landlock domain, perhaps on a terminal.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use landlock::RulesetCreated;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{self, Pid};
use rustix::pty::OpenptFlags;
use rustix::termios::{self, OptionalActions};

use super::sys;
use crate::plan::{Attach, Program};
use crate::wire::{Code, Context, Result};

/// Tells a failure of the last set-up steps from one of `execve`, which never gives this.
const SET_UP_FAILED: i32 = libc::ECANCELED;

/// The command's pid and its terminal's master side, or the `errno` of `execve`.
type Spawned = Result<(Pid, Option<OwnedFd>), i32>;

pub fn spawn(program: Program, mut streams: [OwnedFd; 3], landlock_abi: u32) -> Result<Spawned> {
    unistd::chdir(&program.cwd).cannot(format_args!("enter {} in the sandbox", program.cwd.display()))?;
    for (stream, _) in streams.iter_mut().zip(program.streams).filter(|(_, attach)| *attach == Attach::Null) {
        *stream = File::options().read(true).write(true).open("/dev/null").cannot("open /dev/null")?.into();
    }
    let wanted = program.streams.map(|attach| attach == Attach::Terminal);
    let terminal = replace_terminal(&mut streams, wanted).cannot("open a terminal in the sandbox")?;
    let (master, slave) = terminal.unzip();
    let mut domain = super::landlock::command_domain(landlock_abi)?;

    let [stdin, stdout, stderr] = streams;
    let mut command = Command::new(program.name);
    command.args(program.args).env_clear().envs(program.env);
    command.stdin(stdin).stdout(stdout).stderr(stderr).process_group(0);
    sys::before_exec(&mut command, move || {
        prepare(slave.as_ref(), domain.take()).map_err(|_| io::Error::from_raw_os_error(SET_UP_FAILED))
    });

    match command.spawn() {
        Ok(child) => Ok(Ok((Pid::from_raw(child.id() as i32), master))),
        Err(error) => match error.raw_os_error() {
            Some(SET_UP_FAILED) => {
                Err(Code::Unavailable.because("can't give the command its terminal and Landlock domain"))
            }
            Some(libc::EAGAIN | libc::ENOMEM) | None => Err(error).cannot("start the command"),
            Some(errno) => Ok(Err(errno)),
        },
    }
}

fn prepare(terminal: Option<&OwnedFd>, domain: Option<RulesetCreated>) -> io::Result<()> {
    if let Some(terminal) = terminal {
        // A background process that takes the terminal is stopped, unless it blocks this signal.
        SigSet::from(Signal::SIGTTOU).thread_block()?;
        unistd::tcsetpgrp(terminal, unistd::getpid())?;
    }
    domain.map(RulesetCreated::restrict_self).transpose().map_err(io::Error::other)?;
    Ok(SigSet::empty().thread_set_mask()?)
}

/// Swaps each stream that is the caller's terminal for a new one with the same settings.
///
/// Init leads the new terminal's session. That keeps the command's group from being orphaned,
/// which would make the kernel discard Ctrl-Z. Returns the master and the slave.
fn replace_terminal(streams: &mut [OwnedFd; 3], wanted: [bool; 3]) -> io::Result<Option<(OwnedFd, OwnedFd)>> {
    let Some(first) = wanted.iter().position(|&wanted| wanted) else {
        return Ok(None);
    };
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&master)?;
    let slave = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
    rustix::process::ioctl_tiocsctty(&slave)?;

    let mut settings = termios::tcgetattr(&streams[first])?;
    if !(wanted[0] && wanted[1]) {
        // Only part of a pipeline is on the caller's terminal. That one stays cooked, and does these itself.
        settings.local_modes -= termios::LocalModes::ECHO;
        settings.output_modes -= termios::OutputModes::OPOST;
    }
    termios::tcsetattr(&slave, OptionalActions::Now, &settings)?;
    termios::tcsetwinsize(&slave, termios::tcgetwinsize(&streams[first])?)?;

    for (stream, _) in streams.iter_mut().zip(wanted).filter(|(_, wanted)| *wanted) {
        *stream = slave.try_clone()?;
    }
    Ok(Some((master, slave)))
}
