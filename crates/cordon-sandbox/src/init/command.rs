//! How init starts the command: in its own process group and Landlock domain, perhaps on a
//! terminal.

use std::ffi::{CString, OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use ::landlock::RulesetCreated;
use nix::errno::Errno;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd;
use nix::unistd::Pid;
use rustix::pty::OpenptFlags;
use rustix::termios;
use rustix::termios::OptionalActions;

use super::{landlock, sys};
use crate::error::{Context, Result};
use crate::plan::{Attach, Program, TERMINAL_SIZE};

/// The command's pid and its terminal's master side, or what `execve` said.
type Spawned = Result<(Pid, Option<OwnedFd>), Errno>;

/// All that can be made ready before the command is known.
pub struct Starter {
    null: OwnedFd,
    domain: Option<RulesetCreated>,
}

impl Starter {
    pub fn new(landlock_abi: u32) -> Result<Self> {
        Ok(Self {
            null: File::options()
                .read(true)
                .write(true)
                .open("/dev/null")
                .cannot("open /dev/null")?
                .into(),
            domain: landlock::command_domain(landlock_abi)?,
        })
    }

    pub fn spawn(mut self, program: Program, mut streams: [OwnedFd; 3]) -> Result<Spawned> {
        rustix::process::chdir(&program.cwd).cannot(format_args!(
            "enter {} in the sandbox",
            program.cwd.display()
        ))?;
        for (stream, _) in streams
            .iter_mut()
            .zip(program.streams)
            .filter(|(_, attach)| *attach == Attach::Null)
        {
            *stream = self.null.try_clone().cannot("open /dev/null")?;
        }
        let (master, slave) = replace_terminal(&mut streams, program.streams)
            .cannot("open a terminal in the sandbox")?
            .unzip();
        // Made here, so that the child, which borrows init's memory, has little to do.
        let image = Image::new(program).cannot("pass the command its arguments")?;

        let mut failure = None;
        let child = || {
            failure = Some(
                prepare(&streams, slave.as_ref(), self.domain.take()).map(|()| image.execute()),
            );
            1
        };
        // SAFETY: init has one thread, and has given every signal its default action. `child`
        // neither panics nor recurses.
        let pid = unsafe { sys::vfork(child) };
        match failure
            .transpose()
            .cannot("give the command its streams and Landlock domain")?
        {
            Some(errno) => Ok(Err(errno)),
            None => Ok(Ok((pid.cannot("start the command")?, master))),
        }
    }
}

fn prepare(
    [stdin, stdout, stderr]: &[OwnedFd; 3],
    terminal: Option<&OwnedFd>,
    domain: Option<RulesetCreated>,
) -> io::Result<()> {
    rustix::stdio::dup2_stdin(stdin)?;
    rustix::stdio::dup2_stdout(stdout)?;
    rustix::stdio::dup2_stderr(stderr)?;
    // In a group of its own, it can be signalled as a terminal would, without init.
    rustix::process::setpgid(None, None)?;
    if let Some(terminal) = terminal {
        // A background process that takes the terminal is stopped, unless it blocks this signal.
        SigSet::from(Signal::SIGTTOU).thread_block()?;
        rustix::termios::tcsetpgrp(terminal, rustix::process::getpid())?;
    }
    domain
        .map(RulesetCreated::restrict_self)
        .transpose()
        .map_err(io::Error::other)?;
    // Last: the mask outlasts `execve`, and the steps above have needed theirs.
    Ok(SigSet::empty().thread_set_mask()?)
}

/// A program as `execve` takes it. libc's own search would use init's `PATH` instead of the
/// command's.
struct Image {
    candidates: Vec<CString>,
    argv: Vec<CString>,
    env: Vec<CString>,
}

impl Image {
    fn new(
        Program {
            name, args, env, ..
        }: Program,
    ) -> io::Result<Self> {
        let path = env
            .iter()
            .find(|(key, _)| key == "PATH")
            .map_or(OsStr::new(""), |(_, path)| path);
        let candidates = match name.is_empty() || name.as_bytes().contains(&b'/') {
            true => vec![name.clone()],
            false => std::env::split_paths(path)
                .map(|folder| folder.join(&name).into())
                .collect(),
        };
        let env = env
            .iter()
            .map(|(key, value)| [key.as_os_str(), value].join(OsStr::new("=")))
            .collect();
        let terminated = |texts: Vec<OsString>| {
            texts
                .into_iter()
                .map(|text| CString::new(text.into_vec()))
                .collect::<Result<_, _>>()
        };
        Ok(Self {
            candidates: terminated(candidates)?,
            argv: terminated([vec![name], args].concat())?,
            env: terminated(env)?,
        })
    }

    /// Returns only if there is nothing to execute.
    fn execute(&self) -> Errno {
        let mut outcome = Errno::ENOENT;
        for candidate in &self.candidates {
            match unistd::execve(candidate, &self.argv, &self.env) {
                Err(Errno::ENOENT | Errno::ENOTDIR) => {}
                Err(Errno::EACCES) => outcome = Errno::EACCES,
                // Shells take such a file for a script without a `#!` line.
                Err(Errno::ENOEXEC) => {
                    let argv: Vec<_> = [c"/bin/sh", candidate]
                        .into_iter()
                        .chain(self.argv[1..].iter().map(CString::as_c_str))
                        .collect();
                    let _ = unistd::execve(argv[0], &argv, &self.env);
                    return Errno::ENOEXEC;
                }
                Err(other) => return other,
            }
        }
        outcome
    }
}

/// Puts a new terminal in the place of each stream that is to be one.
///
/// Init leads the new terminal's session. That keeps the command's group from being orphaned,
/// which would make the kernel discard Ctrl-Z. Returns the master and the slave.
fn replace_terminal(
    streams: &mut [OwnedFd; 3],
    attached: [Attach; 3],
) -> io::Result<Option<(OwnedFd, OwnedFd)>> {
    let wanted = attached.map(Attach::is_terminal);
    let Some(first) = wanted.iter().position(|&wanted| wanted) else {
        return Ok(None);
    };
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&master)?;
    let slave = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
    rustix::process::ioctl_tiocsctty(&slave)?;

    let is_callers = attached[first] == Attach::Terminal;
    let mut settings = termios::tcgetattr(if is_callers { &streams[first] } else { &slave })?;
    let size = if is_callers {
        termios::tcgetwinsize(&streams[first])?
    } else {
        settings.input_modes |= termios::InputModes::IUTF8;
        let [ws_row, ws_col] = TERMINAL_SIZE.map(u16::from);
        termios::Winsize {
            ws_row,
            ws_col,
            ws_xpixel: 0,
            ws_ypixel: 0,
        }
    };
    if !(wanted[0] && wanted[1]) {
        // Only part of a pipeline is on the caller's terminal. That one stays cooked, and does
        // these itself.
        settings.local_modes -= termios::LocalModes::ECHO;
        settings.output_modes -= termios::OutputModes::OPOST;
    }
    termios::tcsetattr(&slave, OptionalActions::Now, &settings)?;
    termios::tcsetwinsize(&slave, size)?;

    for (stream, _) in streams.iter_mut().zip(wanted).filter(|(_, wanted)| *wanted) {
        *stream = slave.try_clone()?;
    }
    Ok(Some((master, slave)))
}
