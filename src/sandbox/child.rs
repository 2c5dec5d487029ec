//! A sandbox as its parent sees it: one init process and one cgroup.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use super::cgroup::{Cgroup, Cgroups};
use super::channel::Channel;
use super::handle::Unconfined;
use super::init::Parent;
use super::{init, namespaces, sys};
use crate::plan::Limits;
use crate::wire::{Context, Result};

/// Dropping it ends every process of the sandbox, waits for that, and removes the cgroup.
pub struct Child {
    /// `None` once reaped. Until then the kernel can't give the number to another process.
    init: Option<Pid>,
    cgroup: Option<Cgroup>,
    /// Keeps init from taking the sandbox down, which would slow this process's own exit.
    _tie: Option<UnixStream>,
}

impl Child {
    /// Launches a sandbox from this very process, which must not have started a thread yet.
    pub fn launch(cgroups: Option<&Cgroups>) -> Result<(Self, Unconfined)> {
        let (ours, theirs) = UnixStream::pair().cannot("make a channel to the sandbox")?;
        let mut child = Self::spawn(cgroups, None, Parent::Supervisor, &Channel(theirs))?;

        child._tie = ours.try_clone().ok();
        Ok((child, Unconfined { stream: ours, lease: None }))
    }

    pub(super) fn limit(&self, limits: &Limits) -> Result<()> {
        self.cgroup.iter().try_for_each(|cgroup| cgroup.limit(limits))
    }

    pub(super) fn spawn(
        cgroups: Option<&Cgroups>,
        limits: Option<&Limits>,
        parent: Parent,
        channel: &Channel,
    ) -> Result<Self> {
        let mut child = Self { init: None, cgroup: cgroups.map(Cgroups::reserve).transpose()?, _tie: None };
        limits.map(|limits| child.limit(limits)).transpose()?;
        let cgroup = child.cgroup.as_ref();
        let entrance = cgroup.map(Cgroup::entrance).transpose()?.flatten();
        let caller = namespaces::Caller::current();

        let init = || init::main(channel, caller, cgroup, parent);
        let pid = sys::clone(namespaces::AT_CLONE, entrance.as_ref().map(AsFd::as_fd), channel.as_fd(), init);
        child.init = Some(pid.cannot("create a user namespace").map_err(namespaces::explain)?);
        Ok(child)
    }

    /// Returns when every process and mount of the sandbox has gone.
    pub fn destroy(&mut self) {
        self.kill();
        while self.init.is_some_and(|init| waitpid(init, None) == Err(Errno::EINTR)) {}
        self.init = None;
    }

    /// When PID 1 dies, the kernel kills everything else in its namespace.
    pub(super) fn kill(&self) {
        if let Some(init) = self.init {
            let _ = kill(init, Signal::SIGKILL);
        }
    }

    /// Whether init is gone, so that dropping this won't block.
    pub(super) fn try_reap(&mut self) -> bool {
        self.init.take_if(|init| waitpid(*init, Some(WaitPidFlag::WNOHANG)) != Ok(WaitStatus::StillAlive));
        self.init.is_none()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.destroy();
        if let Some(cgroup) = &self.cgroup {
            cgroup.remove();
        }
    }
}
