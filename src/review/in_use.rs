//! A view while runs are on it. That is one run at a time, unless a service has opened it to
//! others.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::view::View;
use crate::planner::ViewLayers;
use crate::run::SharedMount;
use crate::wire::{JobId, Result};

/// It keeps the view locked until the last of its runs has let go.
pub struct ViewInUse {
    pub(super) id: JobId,
    pub(super) workspace: PathBuf,
    pub(super) layers: ViewLayers,
    pub(super) view: tokio::sync::Mutex<View>,
    /// If it is shared.
    pub(super) mount: Option<Arc<SharedMount>>,
}

/// The views that this process's services have opened.
#[derive(Default)]
pub struct SharedViews(Mutex<HashMap<JobId, Weak<ViewInUse>>>);

impl SharedViews {
    /// Makes `view` ready for a run.
    pub(super) fn begin(&self, mut view: View, is_service: bool) -> Result<Arc<ViewInUse>> {
        let in_use = Arc::new(ViewInUse {
            id: view.id,
            workspace: view.workspace().to_owned(),
            layers: view.begin_run()?,
            view: view.into(),
            mount: is_service.then(Arc::default),
        });
        if is_service {
            let mut shared = self.0.lock();
            shared.retain(|_, view| view.strong_count() > 0);
            shared.insert(in_use.id, Arc::downgrade(&in_use));
        }
        Ok(in_use)
    }

    pub(super) fn get(&self, id: JobId) -> Option<Arc<ViewInUse>> {
        self.0.lock().get(&id)?.upgrade()
    }
}

impl ViewInUse {
    /// Gives the view back, if no other run is on it.
    pub(super) async fn leave(self: Arc<Self>) -> Option<View> {
        let Self { view, mount, .. } = Arc::into_inner(self)?;
        // The next run mounts an overlay of its own.
        if let Some(overlays) = mount.as_ref().and_then(|mount| mount.get()) {
            overlays.unmount().await;
        }
        Some(view.into_inner())
    }
}
