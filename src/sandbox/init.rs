//! PID 1 of a sandbox. It lives only as long as its channel to the supervisor.

use std::fs::File;
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::thread::Scope;
use std::{io, thread};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, UsageWho, getrlimit, getrusage, setrlimit};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::time::TimeValLike;
use nix::unistd;
use nix::unistd::Pid;
use rustix::process::{PidfdFlags, WaitOptions};

use super::builder::{Builder, Tree};
use super::cgroup::{Cgroup, WayOut};
use super::channel::{Channel, Event, Exit, Order, Whom, out_of_turn};
use super::door::Keeper;
use super::namespaces::Caller;
use super::{capabilities, namespaces, network, seccomp, sys};
use crate::fileops;
use crate::plan::Command;
use crate::wire::{Context, Result};

const EVERYONE: Pid = Pid::from_raw(-1);

/// The process that clones init.
#[derive(Clone, Copy)]
pub enum Parent {
    Supervisor,
    /// It has raised its limit on open files from this.
    Launcher {
        open_files: u64,
    },
}

struct Confined {
    listeners: Vec<TcpListener>,
    door: Option<(Keeper, Vec<OwnedFd>)>,
    way_out: Option<WayOut>,
    tree: Tree,
}

pub fn main(channel: &Channel, caller: Caller, cgroup: Option<&Cgroup>, parent: Parent) {
    let last_word = serve(channel, caller, cgroup, parent).unwrap_or_else(Event::Failed);
    let _ = channel.send(&last_word, &[]);
    // Taking the sandbox down keeps a core busy for a millisecond, so that waits until the answer is out.
    while matches!(last_word, Event::Ended { .. }) && channel.receive::<Order>().is_ok() {}
}

fn serve(channel: &Channel, caller: Caller, cgroup: Option<&Cgroup>, parent: Parent) -> Result<Event> {
    let report = |event, descriptors: &[_]| channel.send(&event, descriptors).cannot("reach the supervisor");
    let next_order = || channel.receive().cannot("reach the supervisor");

    let pidfd = leave_parent().cannot("start init")?;
    report(Event::Born(cgroup.cloned()), &[pidfd.as_fd()])?;
    namespaces::enter(caller)?;
    let Confined { listeners, door, way_out, tree } = thread::scope(|scope| confine(scope, channel, cgroup, parent))?;
    let Tree { rules, starter, cache_trouble } = tree;
    let (keeper, door) = door.unzip();
    let landlock_abi = rules.abi();
    rules.enforce()?;
    capabilities::make_untraceable()?;
    let descriptors: Vec<_> = listeners.iter().map(AsFd::as_fd).chain(door.iter().flatten().map(AsFd::as_fd)).collect();
    channel.send(&Event::Confined { landlock_abi, cache_trouble }, &descriptors).cannot("reach the supervisor")?;
    drop((listeners, door));
    // Not sooner: the kernel also holds descriptors in flight, all the user's together, to this limit.
    if let Parent::Launcher { open_files } = parent {
        limit_open_files(open_files).cannot("restore the limit on open files")?;
    }
    let children = SignalFd::with_flags(&Signal::SIGCHLD.into(), SfdFlags::SFD_CLOEXEC).cannot("watch for exits")?;

    let (Order::Run(command), streams) = next_order()? else { return Err(out_of_turn()) };
    let streams: [OwnedFd; 3] = streams.try_into().map_err(|_| out_of_turn())?;
    let exit = match command {
        Command::File(op) => {
            report(Event::Running, &[])?;
            let [_, output, _] = streams;
            fileops::run(&op, File::from(output)).cannot("hand back the result")?;
            Exit::Code(0)
        }
        Command::Program(program) => match starter.ok_or_else(out_of_turn)?.spawn(program, streams)? {
            Ok((pid, terminal)) => {
                let descriptors: Vec<_> = terminal.iter().map(AsFd::as_fd).collect();
                channel.send(&Event::Running, &descriptors).cannot("reach the supervisor")?;
                drop(terminal);
                attend(channel, &children, keeper, pid).cannot("wait for the command")?
            }
            Err(errno) => return Ok(Event::CannotExecute(errno as i32)),
        },
    };
    let ended = clear_out(exit);
    way_out.into_iter().for_each(WayOut::take);
    ended
}

/// Shuts this thread in but for Landlock, beside the builder. Each step needs a right that a later one takes away.
fn confine<'scope>(
    scope: &'scope Scope<'scope, '_>,
    channel: &'scope Channel,
    cgroup: Option<&Cgroup>,
    parent: Parent,
) -> Result<Confined> {
    let (builder, plan, host_files) = Builder::start(scope, channel)?;
    let (Order::Join, _) = channel.receive().cannot("reach the supervisor")? else { return Err(out_of_turn()) };
    let way_in = cgroup.map(|cgroup| cgroup.way_in(&plan.limits)).transpose()?;
    let way_out = cgroup.filter(|_| matches!(parent, Parent::Supervisor)).map(|cgroup| cgroup.way_out(&plan.limits));
    // From here on, the root can change at any moment.
    drop(host_files);

    let listeners = network::enter(&plan.listen)?;
    match way_in {
        Some(way_in) => way_in.take()?,
        None => limit_processes(plan.limits.pids).cannot("limit the number of processes")?,
    }
    namespaces::enter_cgroup()?;
    capabilities::drop_all()?;
    seccomp::Filter::get(plan.allow_ptrace)?.install()?;

    let tree = builder.finish()?;
    let door = plan.door.then(Keeper::new).transpose().cannot("make a way to the sandbox's ports")?;
    Ok(Confined { listeners, door, way_out, tree })
}

/// Sheds the parent's terminal, streams and signal settings. Returns a pidfd for this process.
fn leave_parent() -> io::Result<OwnedFd> {
    // A second tie beside the channel, which init does not watch during a file operation.
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    unistd::setsid()?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    unistd::dup2_stdin(&null)?;
    unistd::dup2_stdout(&null)?;
    unistd::dup2_stderr(&null)?;
    // The kernel drops any signal from inside for which PID 1 has the default action.
    sys::reset_signal_actions();
    SigSet::from(Signal::SIGCHLD).thread_set_mask()?;
    Ok(rustix::process::pidfd_open(rustix::process::getpid(), PidfdFlags::empty())?)
}

/// Stands in for a missing cgroup. The kernel counts per user namespace, but exempts root.
fn limit_processes(pids: u32) -> nix::Result<()> {
    let limit = getrlimit(Resource::RLIMIT_NPROC)?.1.min(u64::from(pids) + 1);
    setrlimit(Resource::RLIMIT_NPROC, limit, limit)
}

fn limit_open_files(soft: u64) -> nix::Result<()> {
    setrlimit(Resource::RLIMIT_NOFILE, soft, getrlimit(Resource::RLIMIT_NOFILE)?.1)
}

/// Reaps orphans and relays signals until `command` ends.
///
/// Once everyone has been told to end, it waits for everyone: a shell dies at once, but its children
/// may have tidying to do. The supervisor's KILL bounds that.
fn attend(channel: &Channel, children: &SignalFd, mut keeper: Option<Keeper>, command: Pid) -> io::Result<Exit> {
    let (mut stopping, mut exit) = (false, None);
    loop {
        let sources =
            [channel.as_fd(), children.as_fd()].into_iter().chain(keeper.iter().map(|keeper| keeper.0.as_fd()));
        let mut sources: Vec<_> = sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        poll(&mut sources, PollTimeout::NONE)?;
        let [ordered, child_changed, knocked] =
            [0, 1, 2].map(|index| sources.get(index).is_some_and(|source| source.any() != Some(false)));

        keeper.take_if(|keeper| knocked && keeper.answer().is_err());
        if ordered && let (Order::Signal(signal, whom), _) = channel.receive()? {
            let target = match whom {
                Whom::Command => Pid::from_raw(-command.as_raw()),
                Whom::Everyone => EVERYONE,
            };
            stopping |= target == EVERYONE && ![libc::SIGSTOP, libc::SIGCONT].contains(&signal);
            let _ = kill(target, Signal::try_from(signal)?);
        }
        if !child_changed {
            continue;
        }
        children.read_signal()?;
        let anyone_left = loop {
            match rustix::process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
                Ok(Some((pid, status))) if pid.as_raw_pid() == command.as_raw() && exit.is_none() => {
                    exit = status.exit_status().map(Exit::Code).or(status.terminating_signal().map(Exit::Signal));
                    if exit.is_none() {
                        channel.send(&Event::Suspended, &[])?;
                    }
                }
                Ok(Some(_)) => {}
                other => break other.is_ok(),
            }
        };
        if let Some(exit) = exit.filter(|_| !(stopping && anyone_left)) {
            return Ok(exit);
        }
    }
}

/// Ends what the command left behind. Init's own exit would too, but the answer need not wait for that.
fn clear_out(exit: Exit) -> Result<Event> {
    let _ = kill(EVERYONE, Signal::SIGKILL);
    while rustix::process::wait(WaitOptions::from_bits_retain(libc::__WALL as u32)).is_ok() {}
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN).cannot("read the command's usage")?;
    Ok(Event::Ended {
        exit,
        cpu_ms: (usage.user_time() + usage.system_time()).num_milliseconds() as u64,
        largest_process_bytes: usage.max_rss() as u64 * 1024,
    })
}
