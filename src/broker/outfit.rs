//! What a run gets besides its plan: caches, published ports, git remotes, and an agent's way to its model.

use crate::egress::{Port, Remotes, Uplink};
use crate::plan::{Access, MountKind};
use crate::policy::{Account, Config, Planned, Profile, Secrets};
use crate::store::{CacheLease, Caches};

pub struct Outfit<'a> {
    pub planned: Planned,
    pub profile: &'a Profile,
    pub uplink: Option<Uplink>,
    pub remotes: Remotes,
    pub ports: Vec<Port>,
    pub downloads: Option<Downloads>,
    pub notes: Vec<String>,
}

pub struct Downloads {
    pub lease: CacheLease,
    /// `None` for a run that can't write its workspace, and so must not reach later runs through the cache.
    pub max_bytes: Option<u64>,
}

impl<'a> Outfit<'a> {
    pub fn new(
        mut planned: Planned,
        profile: &'a Profile,
        account: &Account,
        config: &Config,
        secrets: &Secrets,
    ) -> Self {
        let (mut downloads, mut notes) = (None, Vec::new());
        if !planned.caches.is_empty() {
            let workspace = &planned.workspace.path;
            // Of a home folder, only the entries can be written.
            let writes = planned.plan.access(workspace) == Some(Access::Write)
                || (*workspace == account.home.path && planned.writes_host());
            let max_bytes = writes.then_some(config.cache.max_bytes.0);
            match mount_caches(&mut planned, account) {
                Ok(lease) => downloads = Some(Downloads { lease, max_bytes }),
                Err(error) => notes.push(format!(
                    "this run has no caches, as {} can't be used: {error}",
                    account.state_folder.display()
                )),
            }
        }
        let ports = Port::reserve(&mut planned, profile, &account.state_folder);
        let remotes = Remotes::new(profile, secrets, planned.view.is_none());
        Self { planned, profile, uplink: None, remotes, ports, downloads, notes }
    }
}

fn mount_caches(planned: &mut Planned, account: &Account) -> std::io::Result<CacheLease> {
    let mut lease = Caches::new(&account.state_folder).lease(&planned.workspace.path, planned.view.as_deref())?;
    let caches = std::mem::take(&mut planned.caches);
    let overlays = caches.iter().map(|cache| lease.overlay(cache)).collect::<Result<Vec<_>, _>>()?;
    for (cache, overlay) in caches.iter().zip(overlays) {
        planned.mount(&cache.inside, MountKind::Cache(overlay));
    }
    Ok(lease)
}
