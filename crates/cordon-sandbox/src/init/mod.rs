//! PID 1 of a sandbox. It lives only as long as its channel to the supervisor.
//!
//! [`confine`] has the steps in their order. Each needs a right that a later one takes away.

mod capabilities;
#[allow(unsafe_code)]
mod command;
pub mod covers;
pub mod keeper;
mod landlock;
mod mounts;
pub mod namespaces;
mod network;
mod reaper;
mod root;
pub mod seccomp;
mod sockets;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use command::Starter;
pub use mounts::open_without_links;
use namespaces::User;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use root::Root;
pub use root::relative;
use rustix::process::{PidfdFlags, Resource, Rlimit, getrlimit, setrlimit};
use sockets::SocketSource;

use super::cgroup::Cgroup;
use super::channel::{
    Channel, Enforced, Event, Exit, InitRequest, Layer, NetworkPart, SetUp, SharedPath, out_of_turn,
};
use crate::builtin::{Builtin, Supervisor};
use crate::error::{Context, Result};
use crate::plan::Command;
use crate::sys;

/// What is left of setting up when init is confined.
struct Confined {
    enforced: Enforced,
    /// For the supervisor: the plan's listeners, its set-up folder, the way in for covers, and one
    /// for each of `parts`.
    descriptors: Vec<OwnedFd>,
    parts: Vec<NetworkPart>,
    sockets: Option<SocketSource>,
    starter: Option<Starter>,
}

/// `open_files` is the soft limit that the command gets back, if the launcher has raised its own.
pub fn main(
    channel: &Channel,
    user: User,
    cgroup: Option<&Cgroup>,
    open_files: Option<u64>,
    builtin: Builtin,
) {
    let last_event =
        serve(channel, user, cgroup, open_files, builtin).unwrap_or_else(Event::Failed);
    let _ = channel.send(&last_event, &[]);
    // Taking the sandbox down keeps a core busy for a millisecond, so that waits until the answer
    // is out.
    while matches!(last_event, Event::Ended { .. }) && channel.receive::<InitRequest>().is_ok() {}
}

fn serve(
    channel: &Channel,
    user: User,
    cgroup: Option<&Cgroup>,
    open_files: Option<u64>,
    builtin: Builtin,
) -> Result<Event> {
    let report = |event, descriptors: &[OwnedFd]| {
        let descriptors: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
        channel
            .send(&event, &descriptors)
            .cannot("reach the supervisor")
    };
    // First of all, so that the supervisor can kill a set-up that hangs.
    report(
        Event::Born(cgroup.cloned()),
        &[leave_parent().cannot("start init")?],
    )?;

    // What no plan affects is done while the supervisor is still making one.
    namespaces::enter(user)?;
    let root = Root::with_devices()?;
    let routes = network::enter()?;
    seccomp::Filter::get(false)?;
    let (InitRequest::Confine(set_up), descriptors) =
        channel.receive().cannot("reach the supervisor")?
    else {
        return Err(out_of_turn());
    };
    let confined = confine(root, routes, set_up, descriptors, cgroup)?;
    report(
        Event::Confined(confined.enforced, confined.parts),
        &confined.descriptors,
    )?;
    // The command must not find the listeners here, or keep them open after the supervisor has
    // closed them.
    drop(confined.descriptors);
    // Not sooner: the kernel also holds descriptors in flight, all the user's together, to this
    // limit.
    if let Some(open_files) = open_files {
        limit_open_files(open_files).cannot("restore the limit on open files")?;
    }
    let children = SignalFd::with_flags(&Signal::SIGCHLD.into(), SfdFlags::SFD_CLOEXEC)
        .cannot("watch for exits")?;

    // A warm sandbox waits here. The ports of services are opened before the command starts.
    if let Some(sockets) = &confined.sockets {
        sockets
            .answer_until(channel)
            .cannot("reach the supervisor")?;
    }
    let (InitRequest::Run(command), streams) = channel.receive().cannot("reach the supervisor")?
    else {
        return Err(out_of_turn());
    };
    let streams: [OwnedFd; 3] = streams.try_into().map_err(|_| out_of_turn())?;
    let exit = match command {
        Command::Builtin(request) => {
            report(Event::Running, &[])?;
            builtin(&request, streams.map(File::from), &Supervisor(channel))
                .cannot("hand back the result")?;
            Exit::Code(0)
        }
        Command::Program(program) => {
            let is_service = program.is_service;
            let starter = confined.starter.ok_or_else(out_of_turn)?;
            let (pid, terminal) = match starter.spawn(program, streams)? {
                Ok(spawned) => spawned,
                Err(errno) => return Ok(Event::CannotExecute(errno as i32)),
            };
            report(Event::Running, &Vec::from_iter(terminal))?;
            let command = reaper::Command { pid, is_service };
            reaper::attend(channel, &children, confined.sockets, command)
                .cannot("wait for the command")?
        }
    };
    reaper::clear_out(exit)
}

/// Shuts this process in.
fn confine(
    mut root: Root,
    routes: socket2::Socket,
    SetUp {
        plan,
        caches,
        shared,
    }: SetUp,
    descriptors: Vec<OwnedFd>,
    cgroup: Option<&Cgroup>,
) -> Result<Confined> {
    let mut descriptors = descriptors.into_iter();
    root.shared = shared
        .into_iter()
        .map(|SharedPath(path)| path)
        .zip(&mut descriptors)
        .collect();
    root.caches = caches.into_iter();
    let streams = descriptors.collect();

    // Each mount gets its Landlock rule as it is made, by the same descriptor.
    let mut rules = landlock::Rules::new(streams)?;
    let mut root = root.build(&plan, cgroup, |kind, tree| rules.allow(kind, tree))?;
    let cache_trouble = root.cache_trouble.take();
    let setup = root.setup.take();
    // Opened before the pivot: the host's /proc and the cgroup's files can't be reached afterwards.
    let process = network::OwnProcess::open()?;
    let membership = cgroup
        .map(|cgroup| cgroup.membership(&plan.limits))
        .transpose()?;
    root.pivot()?;
    let way_in = plan.has_network.then(namespaces::way_in).transpose();
    let way_in = way_in.cannot("open the sandbox's namespaces")?;
    // After the pivot, so that it opens the sandbox's /dev/null and not the host's.
    let starter = plan
        .is_for_program
        .then(|| Starter::new(rules.abi()))
        .transpose()?;
    let rules = rules.completed()?;

    // Before the cgroup is joined, so that the kernel's memory for the network does not count
    // against the run.
    let mut network = network::set_up(&plan, routes, process)?;
    let cgroup_layer = match membership {
        Some(membership) => membership.take().map(|()| Some(Layer::Cgroup))?,
        None => limit_processes(plan.limits.pids)
            .map(|()| None)
            .cannot("limit the number of processes")?,
    };
    // The last namespace, since its root is the cgroup that init is in by now.
    namespaces::enter_cgroup()?;
    let mut layers = vec![Layer::Namespaces];

    // Nothing that follows needs a capability. This also sets `no_new_privs`, without which no
    // filter is taken.
    capabilities::drop_all()?;
    layers.push(seccomp::Filter::get(plan.allow_ptrace)?.install()?);
    if plan.forbid_setuid {
        seccomp::forbid_setuid()?;
    }
    let landlock_abi = rules.abi();
    layers.push(rules.enforce()?);
    layers.extend(cgroup_layer);
    // Results list them in one order, whichever came first here.
    layers.sort();
    // Last, because it gives init's own files in /proc to root.
    capabilities::make_untraceable()?;

    let (sockets, lent) = plan
        .has_network
        .then(SocketSource::new)
        .transpose()
        .cannot("make a way to the sandbox's ports")?
        .unzip();
    network
        .parts
        .extend(lent.map(|lent| (NetworkPart::SocketSource, lent)));
    let (parts, of_parts): (_, Vec<_>) = network.parts.into_iter().unzip();
    Ok(Confined {
        enforced: Enforced {
            layers,
            landlock_abi,
            cache_trouble,
        },
        descriptors: network
            .listeners
            .into_iter()
            .map(OwnedFd::from)
            .chain(setup)
            .chain(way_in.into_iter().flatten())
            .chain(of_parts)
            .collect(),
        parts,
        sockets,
        starter,
    })
}

/// Sheds the parent's terminal, streams and signal settings. Returns a pidfd for this process.
fn leave_parent() -> io::Result<OwnedFd> {
    // A second tie beside the channel, which init does not watch during built-in work.
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    // With no controlling terminal, nothing inside can open the caller's as /dev/tty.
    rustix::process::setsid()?;
    // The parent's streams may be its MCP connection or its log.
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    rustix::stdio::dup2_stderr(&null)?;
    // The kernel drops any signal from inside for which PID 1 has the default action.
    sys::reset_signal_actions();
    // Blocked, so that an exit waits to be read from the signalfd.
    SigSet::from(Signal::SIGCHLD).thread_set_mask()?;
    Ok(rustix::process::pidfd_open(
        rustix::process::getpid(),
        PidfdFlags::empty(),
    )?)
}

/// Stands in for a missing cgroup. The kernel counts per user namespace, but exempts root.
fn limit_processes(pids: u32) -> io::Result<()> {
    let most = getrlimit(Resource::Nproc).maximum.unwrap_or(u64::MAX);
    let limit = Some(most.min(u64::from(pids) + 1));
    Ok(setrlimit(
        Resource::Nproc,
        Rlimit {
            current: limit,
            maximum: limit,
        },
    )?)
}

fn limit_open_files(soft: u64) -> io::Result<()> {
    Ok(setrlimit(
        Resource::Nofile,
        Rlimit {
            current: Some(soft),
            ..getrlimit(Resource::Nofile)
        },
    )?)
}
