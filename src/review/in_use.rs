//! A view while runs are on it. That is one run at a time, unless a service has opened it to
//! others. Anyone may look at it meanwhile.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{OwnedMappedMutexGuard, OwnedMutexGuard};

use super::view::View;
use crate::planner::ViewLayers;
use crate::run::SharedMount;
use crate::wire::{JobId, Result};

/// Empty once the last run has left.
type Slot = tokio::sync::Mutex<Option<View>>;
pub(super) type Borrowed = OwnedMappedMutexGuard<Option<View>, View>;

/// It keeps the view locked until the last of its runs has let go.
pub struct ViewInUse {
    pub(super) id: JobId,
    pub(super) workspace: PathBuf,
    pub(super) layers: ViewLayers,
    slot: Arc<Slot>,
    /// If it is shared.
    pub(super) mount: Option<Arc<SharedMount>>,
}

/// The views that this process's runs are on.
#[derive(Default)]
pub struct ViewsInUse(Mutex<HashMap<JobId, Entry>>);

struct Entry {
    /// Apart from `shared`, so that a reader is not counted as a run.
    slot: Weak<Slot>,
    shared: Option<Weak<ViewInUse>>,
}

impl ViewsInUse {
    /// Makes `view` ready for a run.
    pub(super) fn begin(&self, mut view: View, is_service: bool) -> Result<Arc<ViewInUse>> {
        let in_use = Arc::new(ViewInUse {
            id: view.id,
            workspace: view.workspace().to_owned(),
            layers: view.begin_run()?,
            slot: Arc::new(Some(view).into()),
            mount: is_service.then(Arc::default),
        });
        let entry = Entry {
            slot: Arc::downgrade(&in_use.slot),
            shared: is_service.then(|| Arc::downgrade(&in_use)),
        };
        let mut entries = self.0.lock();
        entries.retain(|_, entry| entry.slot.strong_count() > 0);
        entries.insert(in_use.id, entry);
        Ok(in_use)
    }

    /// The view `id`, for another run, if a service is on it.
    pub(super) fn shared(&self, id: JobId) -> Option<Arc<ViewInUse>> {
        self.0.lock().get(&id)?.shared.as_ref()?.upgrade()
    }

    pub(super) async fn borrow(&self, id: JobId) -> Option<Borrowed> {
        let slot = self.0.lock().get(&id)?.slot.upgrade()?;
        OwnedMutexGuard::try_map(slot.lock_owned().await, Option::as_mut).ok()
    }
}

impl ViewInUse {
    /// Gives the view back, if no other run is on it.
    pub(super) async fn leave(self: Arc<Self>) -> Option<View> {
        let Self { slot, mount, .. } = Arc::into_inner(self)?;
        // The next run mounts an overlay of its own.
        if let Some(overlays) = mount.as_ref().and_then(|mount| mount.get()) {
            overlays.unmount().await;
        }
        slot.lock().await.take()
    }
}
