//! A view's overlays, mounted once for several sandboxes by a keeper. See `init/keeper.rs` in
//! [`cordon_sandbox`].

use std::os::fd::OwnedFd;
use std::path::PathBuf;

use cordon_sandbox::channel::{Event, InitRequest};
use cordon_sandbox::plan::Overlay;
use tokio::sync::Mutex;

use super::handle::{Init, Unconfined};
use crate::api::{Context, Result};

pub struct SharedOverlays {
    /// Takes one request at a time.
    keeper: Mutex<Init>,
    paths: Vec<PathBuf>,
}

impl SharedOverlays {
    /// Each overlay comes with the host's folder that it covers.
    pub async fn mount(init: Unconfined, overlays: Vec<(PathBuf, Overlay)>) -> Result<Self> {
        let (paths, overlays) = overlays.into_iter().unzip();
        let keeper = init.send_first(&InitRequest::Keep(overlays), &[]).await?;
        match keeper.channel.receive().await {
            Ok((Event::Running, _)) => Ok(Self {
                keeper: Mutex::new(keeper),
                paths,
            }),
            other => Err(keeper.failure(other)),
        }
    }

    /// For one sandbox. Safe to cancel, since any answer fits any request.
    pub async fn copies(&self) -> Result<Vec<(PathBuf, OwnedFd)>> {
        let keeper = self.keeper.lock().await;
        keeper
            .channel
            .send(&(), &[])
            .await
            .cannot("reach the view's mount")?;
        match keeper.channel.receive().await {
            Ok((Event::Mounts, trees)) => Ok(self.paths.iter().cloned().zip(trees).collect()),
            other => Err(keeper.failure(other)),
        }
    }

    /// Returns when the keeper's own mounts have gone.
    pub async fn unmount(&self) {
        self.keeper.lock().await.destroy().await;
    }
}
