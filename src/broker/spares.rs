//! Sandboxes that are built ahead, so that the next call like the last has only its command to start.
//!
//! Every call is still planned afresh. It gets a spare only if that was built from the very same plan, which names
//! each host file by its inode, and if nothing that a plan leaves out has changed either.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::outfit::mount_caches;
use super::pipes::Pipes;
use super::{Broker, lock};
use crate::plan::{Inode, MountKind, Plan};
use crate::policy::{Cache, Planned};
use crate::sandbox::{Loopback, Sandbox};
use crate::store::CacheLease;

const MAX_SPARES: usize = 16;
/// A spare keeps the host's file systems busy, so it does not wait for ever.
const LIFETIME: Duration = Duration::from_secs(120);
/// Lets the answer to the last call go out first.
const HEAD_START: Duration = Duration::from_millis(1);

/// All that a sandbox is built from.
#[derive(Clone, PartialEq)]
pub struct Recipe {
    plan: Plan,
    caches: Vec<Cache>,
    workspace: PathBuf,
}

pub struct Built {
    pub sandbox: Sandbox,
    pub loopback: Loopback,
    pub lease: Option<CacheLease>,
    pub pipes: Pipes,
    /// Polls as an exception once the host's mounts have changed.
    mount_table: File,
    stamp: Stamp,
}

/// The host's name, and the times of change of the files that are mounted within a tree of the host's.
/// Removing one detaches its mount, even if another link then brings the inode back.
type Stamp = (Option<OsString>, Vec<Option<(i64, i64)>>);

#[derive(Default)]
pub struct Spares {
    /// The oldest first.
    all: Mutex<Vec<Spare>>,
    added: Notify,
}

struct Spare {
    recipe: Arc<Recipe>,
    expires: Instant,
    wanted: Arc<Notify>,
    building: AbortOnDropHandle<Option<Built>>,
}

impl Recipe {
    /// `None` if the run has anything that is its alone.
    pub fn of(planned: &Planned) -> Option<Self> {
        let is_shared = !planned.plan.door
            && !planned
                .plan
                .mounts
                .iter()
                .any(|mount| matches!(mount.kind, MountKind::Private(_) | MountKind::Overlay(_)));
        is_shared.then(|| Self {
            plan: planned.plan.clone(),
            caches: planned.caches.clone(),
            workspace: planned.workspace.path.clone(),
        })
    }

    pub fn without_caches(plan: &Plan) -> Self {
        Self { plan: plan.clone(), caches: Vec::new(), workspace: PathBuf::new() }
    }

    fn stamp(&self) -> Stamp {
        let nested = self.plan.mounts.iter().filter(|mount| {
            matches!(
                mount.kind,
                MountKind::Host(Inode { folder: false, .. }, _) | MountKind::Mask { .. } | MountKind::File { .. }
            ) && mount.path.parent().is_some_and(|parent| self.plan.access(parent).is_some())
        });
        let changed =
            nested.map(|mount| mount.path.symlink_metadata().ok().map(|file| (file.ctime(), file.ctime_nsec())));
        (nix::unistd::gethostname().ok(), changed.collect())
    }
}

impl Spares {
    /// Taking one removes it, so none is ever used twice. One that is still being built is waited for.
    ///
    /// It may have been killed while it waited, which only [`Sandbox::offer`] tells for sure.
    pub async fn take(&self, recipe: &Recipe) -> Option<Built> {
        loop {
            let spare = {
                let mut all = lock(&self.all);
                all.iter().position(|spare| *spare.recipe == *recipe).map(|position| all.remove(position))?
            };
            spare.wanted.notify_one();
            let is_fresh = |built: &Built| {
                poll(&mut [PollFd::new(built.mount_table.as_fd(), PollFlags::POLLPRI)], PollTimeout::ZERO) == Ok(0)
                    && built.stamp == recipe.stamp()
                    && built.lease.as_ref().is_none_or(CacheLease::is_current)
            };
            if let Some(built) = spare.building.await.ok().flatten().filter(is_fresh) {
                return Some(built);
            }
        }
    }

    pub fn clear(&self) {
        lock(&self.all).clear();
    }

    /// Returns when they have let go of all that they held.
    pub async fn clear_and_wait(&self) {
        let all = std::mem::take(&mut *lock(&self.all));
        for spare in all {
            spare.building.abort();
            let _ = spare.building.await;
        }
    }

    /// It never returns, and costs nothing while there is no spare.
    pub async fn expire(&self) {
        loop {
            let next = lock(&self.all).first().map(|spare| spare.expires);
            match next {
                Some(moment) => tokio::time::sleep_until(moment).await,
                None => self.added.notified().await,
            }
            lock(&self.all).retain(|spare| spare.expires > Instant::now());
        }
    }
}

impl Broker {
    /// Takes a used sandbox down, and builds a spare from `recipe`.
    pub(super) fn replace(self: &Arc<Self>, used: Sandbox, recipe: Option<Recipe>) {
        let Some(recipe) = recipe else { return };
        let (recipe, wanted) = (Arc::new(recipe), Arc::new(Notify::new()));
        let (broker, own, hurry) = (Arc::clone(self), Arc::clone(&recipe), Arc::clone(&wanted));
        let building = AbortOnDropHandle::new(tokio::spawn(async move {
            let _ = timeout(HEAD_START, hurry.notified()).await;
            drop(used);
            let (mut plan, mount_table, stamp) = (own.plan.clone(), File::open("/proc/self/mounts").ok()?, own.stamp());
            let lease = mount_caches(&mut plan, &own.caches, &own.workspace, None, &broker.settings().account).ok()?;
            let (sandbox, loopback) = broker.launcher.launch(&plan.limits).ok()?.confine(&plan).await.ok()?;
            Some(Built { sandbox, loopback, lease, pipes: Pipes::new().ok()?, mount_table, stamp })
        }));
        let mut all = lock(&self.spares.all);
        if all.len() == MAX_SPARES {
            all.remove(0);
        }
        all.push(Spare { recipe, expires: Instant::now() + LIFETIME, wanted, building });
        self.spares.added.notify_one();
    }
}
