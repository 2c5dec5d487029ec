//! The launcher: a process with one thread, an empty environment and no secrets.
//!
//! A server can't fork sandboxes itself, since each would start as a copy of its threads' locks
//! and of its keys. The launcher sees neither plans nor commands: those go straight to init.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use serde::{Deserialize, Serialize};

use crate::channel::{Channel, Event};
use crate::keeper::Report;
use crate::plan::Limits;
use crate::readable;
use crate::seccomp::Filter;
use crate::{Builtin, Cgroups, Child};

/// The first message to a launcher.
#[derive(Serialize, Deserialize)]
pub struct Settings {
    pub cgroups: Option<Cgroups>,
    /// The soft limit that the server started with, which commands get back.
    pub open_files: u64,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Comes with init's end of the sandbox's channel.
    Launch(u64, Limits),
    /// Comes with the keeper's end of its channel.
    Keep(u64),
    /// The supervisor is done with this sandbox, its cgroup's counters included.
    Release(u64),
}

/// The launcher's main function. Its standard input is the channel to the server.
pub fn serve(builtin: Builtin) -> io::Result<()> {
    // A signal that is meant for the whole service must leave the launcher alive to clean up.
    SigSet::from_iter([
        Signal::SIGCHLD,
        Signal::SIGINT,
        Signal::SIGTERM,
        Signal::SIGHUP,
    ])
    .thread_block()?;
    let exits = SignalFd::with_flags(&Signal::SIGCHLD.into(), SfdFlags::SFD_CLOEXEC)?;
    rustix::thread::set_name(c"cordon-launcher")?;
    let server = Channel(io::stdin().as_fd().try_clone_to_owned()?.into());
    let (
        Settings {
            cgroups,
            open_files,
        },
        _,
    ) = server.receive()?;
    // What an earlier launcher left when it was killed.
    cgroups.iter().for_each(Cgroups::sweep);
    // Compiled once here, so that each init inherits it.
    let _ = Filter::get(false);

    let mut leased = HashMap::new();
    // Taking a sandbox down takes the kernel milliseconds, in which the next can be launched.
    let mut dying = Vec::new();
    loop {
        let [requested, exited] = readable([Some(server.as_fd()), Some(exits.as_fd())], None)?;
        if exited {
            exits.read_signal()?;
        }
        match requested.then(|| server.receive()) {
            Some(Ok((Request::Launch(id, limits), mut descriptors))) => {
                let channel = Channel(descriptors.pop().ok_or(io::ErrorKind::InvalidData)?.into());
                match Child::spawn(
                    cgroups.as_ref(),
                    Some(&limits),
                    Some(open_files),
                    &channel,
                    builtin,
                ) {
                    Ok(child) => drop(leased.insert(id, child)),
                    Err(error) => drop(channel.send(&Event::Failed(error), &[])),
                }
            }
            Some(Ok((Request::Keep(id), mut descriptors))) => {
                let channel = Channel(descriptors.pop().ok_or(io::ErrorKind::InvalidData)?.into());
                match Child::keeper(&channel) {
                    Ok(child) => drop(leased.insert(id, child)),
                    Err(error) => drop(channel.send(&Report::Err(error), &[])),
                }
            }
            Some(Ok((Request::Release(id), _))) => match leased.remove(&id) {
                Some(child) => {
                    child.kill();
                    dying.push(child);
                }
                // An earlier launcher made it, and died before it could clean up.
                None => cgroups.iter().for_each(Cgroups::sweep),
            },
            // The server is gone. Dropping the children waits for them and removes their cgroups.
            Some(Err(_)) => {
                leased.values().for_each(Child::kill);
                return Ok(());
            }
            None => {}
        }
        dying.retain_mut(|child| !child.try_reap());
    }
}
