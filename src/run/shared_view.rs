//! A view's overlays, mounted once for a service and the runs that join it.

use std::os::fd::OwnedFd;
use std::path::PathBuf;

use cordon_sandbox::Holding;
use cordon_sandbox::plan::{MountKind, Plan};
use parking_lot::Mutex;

use crate::api::{Code, Result};
use crate::sandbox::{IdleKeeper, OwnedKeeper};

/// The first run on the view mounts it. Each method blocks.
#[derive(Default)]
pub struct SharedView(Mutex<Option<OwnedKeeper>>);

impl SharedView {
    /// Of each overlay in `plan`, by its place.
    pub(super) fn copies(
        &self,
        plan: &Plan,
        keeper: impl FnOnce() -> Result<IdleKeeper>,
    ) -> Result<Vec<(PathBuf, OwnedFd)>> {
        let overlays = plan.mounts.iter().filter_map(|mount| match &mount.kind {
            MountKind::Overlay(layers) => Some((format!("{:?}", mount.path), &mount.path, layers)),
            _ => None,
        });
        let mut slot = self.0.lock();
        let owned = match &mut *slot {
            Some(owned) => owned,
            empty => {
                let holdings = overlays
                    .clone()
                    .map(|(name, _, layers)| (name, Holding::New(layers.clone())));
                let owned = keeper()?.hold(holdings.collect(), None)?;
                if let Some(failure) = owned.keeper.failures.first() {
                    return Err(
                        Code::Unavailable.because(format_args!("can't mount the view: {failure}"))
                    );
                }
                empty.insert(owned)
            }
        };
        let mut copies = owned.keeper.copies()?;
        Ok(overlays
            .filter_map(|(name, place, _)| Some((place.clone(), copies.remove(name.as_str())?)))
            .collect())
    }

    /// Returns when the keeper's own mounts have gone.
    pub fn unmount(&self) {
        if let Some(owned) = self.0.lock().take() {
            owned.keeper.end();
        }
    }
}
