//! A sandbox as its parent sees it: one init process and one cgroup.

use std::os::fd::AsFd;

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use crate::Builtin;
use crate::cgroup::{Cgroup, Cgroups};
use crate::channel::Channel;
use crate::error::{Context, Result};
use crate::init::namespaces;
use crate::plan::Limits;
use crate::{init, sys};

/// Dropping it ends every process of the sandbox, waits for that, and removes the cgroup.
pub struct Child {
    /// `None` once reaped. Until then the kernel can't give the number to another process.
    init: Option<Pid>,
    cgroup: Option<Cgroup>,
}

impl Child {
    pub fn limit(&self, limits: &Limits) -> Result<()> {
        self.cgroup
            .iter()
            .try_for_each(|cgroup| cgroup.limit(limits))
    }

    /// Clones init from this process, which must have one thread.
    ///
    /// Without `limits`, they must be set before init gets its plan. `open_files` is the limit for
    /// its command.
    pub fn spawn(
        cgroups: Option<&Cgroups>,
        limits: Option<&Limits>,
        open_files: Option<u64>,
        channel: &Channel,
        builtin: Builtin,
    ) -> Result<Self> {
        // Made first, so that dropping it removes the cgroup if a later step fails.
        let mut child = Self {
            init: None,
            cgroup: cgroups.map(Cgroups::reserve).transpose()?,
        };
        if let Some(limits) = limits {
            child.limit(limits)?;
        }
        let cgroup = child.cgroup.as_ref();
        let entrance = cgroup.map(Cgroup::entrance).transpose()?.flatten();
        let user = namespaces::User::current();
        let init = || init::main(channel, user, cgroup, open_files, builtin);
        let pid = sys::clone(
            namespaces::AT_CLONE,
            entrance.as_ref().map(AsFd::as_fd),
            channel.as_fd(),
            init,
        );
        child.init = Some(
            pid.cannot("create a user namespace")
                .map_err(namespaces::explain)?,
        );
        Ok(child)
    }

    /// Clones a [keeper](crate::Keeper) from this process, which must have one thread.
    pub fn keeper(channel: &Channel) -> Result<Self> {
        let user = namespaces::User::current();
        let keeper = || init::keeper::main(channel, user);
        let pid = sys::clone(namespaces::AT_CLONE, None, channel.as_fd(), keeper);
        Ok(Self {
            init: Some(
                pid.cannot("create a user namespace")
                    .map_err(namespaces::explain)?,
            ),
            cgroup: None,
        })
    }

    /// Returns when every process and mount of the sandbox has gone.
    fn destroy(&mut self) {
        self.kill();
        while self
            .init
            .is_some_and(|init| waitpid(init, None) == Err(Errno::EINTR))
        {}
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
        self.init.take_if(|init| {
            waitpid(*init, Some(WaitPidFlag::WNOHANG)) != Ok(WaitStatus::StillAlive)
        });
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
