//! A view's overlays, mounted once for all the runs that are on it at a time.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use cordon_sandbox::Holding;
use cordon_sandbox::plan::{MountKind, Overlay, Plan};
use parking_lot::Mutex;

use crate::api::{Code, Result};
use crate::sandbox::{IdleKeeper, OwnedKeeper};

/// Each method blocks.
pub struct SharedView(Mutex<Option<OwnedKeeper>>);

impl SharedView {
    pub(super) fn mount(keeper: IdleKeeper, overlays: &[(PathBuf, Overlay)]) -> Result<Self> {
        let holdings = overlays
            .iter()
            .map(|(place, layers)| (name_of(place), Holding::New(layers.clone())));
        let owned = keeper.hold(holdings.collect(), None)?;
        match owned.keeper.failures.first() {
            Some(failure) => {
                Err(Code::Unavailable.because(format_args!("can't mount the view: {failure}")))
            }
            None => Ok(Self(Some(owned).into())),
        }
    }

    /// Of each overlay in `plan`, by its place.
    pub(super) fn copies(&self, plan: &Plan) -> Result<Vec<(PathBuf, OwnedFd)>> {
        let mut owned = self.0.lock();
        let owned = owned
            .as_mut()
            .ok_or_else(|| Code::Unavailable.because("the view is closed"))?;
        let mut copies = owned.keeper.copies()?;
        let overlays = plan
            .mounts
            .iter()
            .filter(|it| matches!(it.kind, MountKind::Overlay(_)));
        let copy = |place: &PathBuf| Some((place.clone(), copies.remove(name_of(place).as_str())?));
        Ok(overlays.map(|it| &it.path).filter_map(copy).collect())
    }

    /// Returns when the keeper's own mounts have gone.
    pub fn unmount(&self) {
        if let Some(owned) = self.0.lock().take() {
            owned.keeper.end();
        }
    }
}

fn name_of(place: &Path) -> String {
    format!("{place:?}")
}
