//! A view while runs are on it. That is one run at a time, unless a service has opened it to
//! others.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use cordon_policy::planner::ViewLayers;
use parking_lot::Mutex;

use super::set::ViewSet;
use crate::api::JobId;
use crate::blocking::unblock;
use crate::run::SharedView;

/// It keeps the view locked until the last of its runs has let go.
pub struct ViewInUse {
    pub(in crate::review) view: ViewSet,
    pub(in crate::review) layers: ViewLayers,
    /// If it is shared.
    pub(in crate::review) mount: Option<Arc<SharedView>>,
}

/// The views that this process's services are on.
#[derive(Default)]
pub struct ViewsInUse(Mutex<HashMap<JobId, Weak<ViewInUse>>>);

impl ViewsInUse {
    pub(in crate::review) fn begin(
        &self,
        view: ViewSet,
        layers: ViewLayers,
        mount: Option<Arc<SharedView>>,
        is_service: bool,
    ) -> Arc<ViewInUse> {
        let in_use = Arc::new(ViewInUse {
            view,
            layers,
            mount,
        });
        if is_service {
            let mut shared = self.0.lock();
            shared.retain(|_, other| other.strong_count() > 0);
            shared.insert(in_use.view.id, Arc::downgrade(&in_use));
        }
        in_use
    }

    /// The view `id`, for another run, if a service is on it.
    pub(in crate::review) fn shared(&self, id: JobId) -> Option<Arc<ViewInUse>> {
        self.0.lock().get(&id)?.upgrade()
    }
}

impl ViewInUse {
    /// Gives the view back, if no other run is on it.
    pub(in crate::review) async fn leave(self: Arc<Self>) -> Option<ViewSet> {
        let Self { view, mount, .. } = Arc::into_inner(self)?;
        // The next run mounts an overlay of its own.
        if let Some(mount) = mount {
            unblock(move || mount.unmount()).await;
        }
        Some(view)
    }
}
