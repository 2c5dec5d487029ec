//! What a run gets besides its plan: caches, published ports, git remotes, and an agent's way to its model.

use std::io;
use std::path::Path;

use crate::broker::disk::DiskLimit;
use crate::broker::watch::Safeguards;
use crate::egress::{Port, Remotes, Uplink};
use crate::plan::{Access, MountKind, Plan};
use crate::policy::{Account, Cache, Config, Planned, Profile, Secrets};
use crate::store::{Bound, CacheLease, Caches, Claim};
use crate::wire::Result;

pub struct Outfit<'a> {
    pub planned: Planned,
    pub profile: &'a Profile,
    pub uplink: Option<Uplink>,
    pub remotes: Remotes,
    pub ports: Vec<Port>,
    pub lease: Option<CacheLease>,
    /// The bound on all caches. `None` for a run that can't write its workspace, and so must not reach later
    /// runs through a cache either.
    pub cache_limit: Option<Claim>,
    pub safeguards: Safeguards,
    pub disk: Option<DiskLimit>,
    pub notes: Vec<String>,
}

impl<'a> Outfit<'a> {
    pub fn new(
        mut planned: Planned,
        profile: &'a Profile,
        account: &Account,
        config: &Config,
        secrets: &Secrets,
    ) -> Result<Self> {
        let workspace = &planned.workspace.path;
        let mut notes = planned.notes.clone();
        let safeguards = Safeguards::begin(&planned, account, &mut notes)?;
        // Of a home folder, only the entries can be written.
        let writes = planned.plan.access(workspace) == Some(Access::Write)
            || (*workspace == account.home.path && planned.writes_host());
        let lease = mount_caches(&mut planned.plan, &planned.caches, workspace, planned.view.as_deref(), account)
            .unwrap_or_else(|error| {
                notes.push(format!(
                    "this run has no caches, as {} can't be used: {error}",
                    account.state_folder.display()
                ));
                None
            });
        let ports = Port::reserve(&mut planned, profile, &account.state_folder);
        let remotes = Remotes::new(profile, secrets, planned.view.is_none());
        let cache_limit = writes.then(|| Claim::new(Bound::CacheBytes, config));
        let disk = profile.limits.disk.map(|limit| DiskLimit::new(limit, &planned.plan));
        Ok(Self { planned, profile, disk, uplink: None, remotes, ports, lease, cache_limit, safeguards, notes })
    }
}

pub fn mount_caches(
    plan: &mut Plan,
    caches: &[Cache],
    workspace: &Path,
    view: Option<&Path>,
    account: &Account,
) -> io::Result<Option<CacheLease>> {
    if caches.is_empty() {
        return Ok(None);
    }
    let mut lease = Caches::new(&account.state_folder).lease(workspace, view)?;
    let overlays = caches.iter().map(|cache| lease.overlay(cache)).collect::<Result<Vec<_>, _>>()?;
    for (cache, overlay) in caches.iter().zip(overlays) {
        plan.mount(&cache.inside, MountKind::Cache(overlay));
    }
    Ok(Some(lease))
}
