//! Warm sandboxes: built ahead, so that the next call like the last has only its command to start.
//!
//! A call gets a warm sandbox only if that was built from the very same plan, which names each host
//! file by its inode, and if nothing that a plan leaves out has changed either.

use std::ffi::CString;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use cordon_policy::host::MountTable;
use cordon_sandbox::plan::{Inode, Mount, MountKind, Plan};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::build::{Builder, IdleSandbox, SandboxSpec};
use crate::blocking::unblock;
use crate::sandbox::Sandbox;
use crate::workspace::caches::{Layer, is_empty};

const MAX_WARM: usize = 16;
/// A warm sandbox keeps the host's file systems busy, so it does not wait for ever.
const LIFETIME: Duration = Duration::from_secs(120);
/// Lets the answer to the last call go out first.
const HEAD_START: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct WarmPool {
    /// The oldest first.
    entries: Mutex<Vec<PoolEntry>>,
    added: Notify,
}

struct PoolEntry {
    spec: SandboxSpec,
    expires: Instant,
    wanted: Arc<Notify>,
    building: AbortOnDropHandle<Option<WarmSandbox>>,
}

pub(super) struct WarmSandbox(IdleSandbox, HostState);

/// What a plan leaves out, as it was before a sandbox was built.
struct HostState {
    mount_table: MountTable,
    hostname: CString,
    /// The times of change of the files that are mounted within a tree of the host's. Removing one
    /// detaches its mount, even if another link then brings the inode back, or a new file gets its
    /// number.
    nested_files: Vec<Option<(i64, i64)>>,
}

impl WarmPool {
    /// Whether a sandbox with this plan has nothing that is one run's alone.
    pub fn suits(plan: &Plan) -> bool {
        let is_private =
            |mount: &Mount| matches!(mount.kind, MountKind::Private(_) | MountKind::Overlay(_));
        !plan.mounts.iter().any(is_private)
    }

    /// Taking one removes it, so none is ever used twice. One that is still being built is waited
    /// for.
    ///
    /// It may have been killed while it waited, which only starting its command tells for sure.
    pub(super) async fn take(&self, spec: &SandboxSpec) -> Option<WarmSandbox> {
        loop {
            let entry = {
                let mut entries = self.entries.lock();
                let position = entries.iter().position(|entry| entry.spec == *spec)?;
                entries.remove(position)
            };
            entry.wanted.notify_one();
            if let Ok(Some(warm)) = entry.building.await {
                return Some(warm);
            }
        }
    }

    /// Takes a used sandbox down, and builds another like it. Its `layer` stays mounted for that.
    pub(super) fn replace(
        &self,
        used: Sandbox,
        layer: Option<Arc<Layer>>,
        spec: SandboxSpec,
        builder: Arc<Builder>,
    ) {
        let wanted = Arc::new(Notify::new());
        let hurry = Arc::clone(&wanted);
        let own = spec.clone();
        let building = AbortOnDropHandle::new(tokio::spawn(async move {
            let _ = timeout(HEAD_START, hurry.notified()).await;
            drop(used);
            let plan = Arc::clone(&own.plan);
            let state = unblock(move || HostState::now(&plan)).await.ok()?;
            let idle = builder.build(&own, None, &[]).await.ok()?;
            drop(layer);
            // One that lacks its caches is dropped: the call may fare better.
            (idle.layer.is_some() == own.caches.is_some()).then_some(WarmSandbox(idle, state))
        }));
        let mut entries = self.entries.lock();
        if entries.len() == MAX_WARM {
            entries.remove(0);
        }
        entries.push(PoolEntry {
            spec,
            expires: Instant::now() + LIFETIME,
            wanted,
            building,
        });
        self.added.notify_one();
    }

    pub fn clear(&self) {
        self.entries.lock().clear();
    }

    /// Returns when they have let go of all that they held.
    pub async fn clear_and_wait(&self) {
        let entries = std::mem::take(&mut *self.entries.lock());
        for entry in entries {
            entry.building.abort();
            let _ = entry.building.await;
        }
    }

    /// It never returns, and costs nothing while the pool is empty.
    pub async fn expire(&self) {
        loop {
            let next = self.entries.lock().first().map(|entry| entry.expires);
            match next {
                Some(moment) => tokio::time::sleep_until(moment).await,
                None => self.added.notified().await,
            }
            self.entries
                .lock()
                .retain(|entry| entry.expires > Instant::now());
        }
    }
}

impl WarmSandbox {
    /// It blocks.
    pub fn if_current(self, plan: &Plan) -> Option<IdleSandbox> {
        let Self(idle, then) = self;
        let is_current = then.is_current(plan)
            && idle.left_out.iter().all(|folder| is_empty(folder))
            && idle.layer.iter().all(|layer| layer.refresh());
        is_current.then_some(idle)
    }
}

impl HostState {
    fn now(plan: &Plan) -> io::Result<Self> {
        Ok(Self {
            mount_table: MountTable::now()?,
            hostname: rustix::system::uname().nodename().to_owned(),
            nested_files: nested_files(plan),
        })
    }

    fn is_current(&self, plan: &Plan) -> bool {
        self.mount_table.is_current()
            && *self.hostname == *rustix::system::uname().nodename()
            && self.nested_files == nested_files(plan)
    }
}

fn nested_files(plan: &Plan) -> Vec<Option<(i64, i64)>> {
    let is_nested = |mount: &&Mount| {
        matches!(
            mount.kind,
            MountKind::Host(Inode { folder: false, .. }, _)
                | MountKind::Mask { .. }
                | MountKind::File(_)
                | MountKind::Redirect(_)
                | MountKind::TempOverlay { .. }
        ) && mount
            .path
            .parent()
            .is_some_and(|parent| plan.access(parent).is_some())
    };
    let changed = |mount: &Mount| {
        mount
            .path
            .symlink_metadata()
            .ok()
            .map(|file| (file.ctime(), file.ctime_nsec()))
    };
    plan.mounts.iter().filter(is_nested).map(changed).collect()
}
