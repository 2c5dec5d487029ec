//! Holds a run to `disk` under `[limits]`. No quota can be had without privilege, so its folders
//! are measured.

use std::collections::HashSet;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cordon_sandbox::plan::{MountKind, Plan};
use walkdir::WalkDir;
use walkdir::os::unix::MetadataExt;

use crate::blocking::unblock;

const LEAST_INTERVAL: Duration = Duration::from_millis(100);
/// The pause after a measurement is at least this many times as long as that took.
const PAUSE_FACTOR: u32 = 3;

#[derive(Clone)]
pub struct DiskLimit {
    limit_bytes: u64,
    /// The upper layers of the run's view and caches.
    folders: Arc<[PathBuf]>,
    /// What they held before: the caches and a resumed view are not empty.
    used_before: u64,
    free_before: u64,
}

struct Measurement {
    bytes: u64,
    is_complete: bool,
}

impl DiskLimit {
    /// `None` if the plan sets no such limit. Call it before the command starts.
    pub fn new(plan: &Plan, caches: &[PathBuf]) -> Option<Self> {
        let limit_bytes = plan.limits.disk_bytes?;
        let of_view = plan.mounts.iter().filter_map(|mount| match &mount.kind {
            MountKind::Overlay(layers) => Some(&layers.upper.as_ref()?.0.path),
            _ => None,
        });
        let folders: Arc<[_]> = of_view.chain(caches).cloned().collect();
        Some(Self {
            limit_bytes,
            used_before: measure(&folders).bytes,
            free_before: free_bytes(&folders),
            folders,
        })
    }

    /// Returns when the run has outgrown its limit. Without one, it never does.
    pub async fn outgrown(limit: Option<&Self>) {
        let Some(limit) = limit else {
            return std::future::pending().await;
        };
        let mut pause = LEAST_INTERVAL;
        loop {
            tokio::time::sleep(pause).await;
            let began = Instant::now();
            if limit.is_outgrown().await {
                return;
            }
            pause = LEAST_INTERVAL.max(began.elapsed() * PAUSE_FACTOR);
        }
    }

    pub async fn is_outgrown(&self) -> bool {
        let this = self.clone();
        unblock(move || this.added_bytes() > this.limit_bytes).await
    }

    fn added_bytes(&self) -> u64 {
        let now = measure(&self.folders);
        let added = now.bytes.saturating_sub(self.used_before);
        if now.is_complete {
            return added;
        }
        // A run can write in a folder that can't be listed. All that the disk has lost then counts
        // as the run's.
        added.max(self.free_before.saturating_sub(free_bytes(&self.folders)))
    }
}

/// Counts blocks, and those of a file with several names once.
fn measure(folders: &[PathBuf]) -> Measurement {
    let mut measurement = Measurement {
        bytes: 0,
        is_complete: true,
    };
    let mut linked = HashSet::new();
    for entry in folders
        .iter()
        .flat_map(|folder| WalkDir::new(folder).min_depth(1))
    {
        match entry.and_then(|entry| entry.metadata()) {
            Ok(file) if file.is_dir() || file.nlink() == 1 || linked.insert(file.ino()) => {
                measurement.bytes += file.blocks() * 512;
            }
            Ok(_) => {}
            Err(error)
                if error
                    .io_error()
                    .is_some_and(|cause| cause.kind() == io::ErrorKind::NotFound) => {}
            Err(_) => measurement.is_complete = false,
        }
    }
    measurement
}

fn free_bytes(folders: &[PathBuf]) -> u64 {
    let disk = folders
        .first()
        .and_then(|folder| rustix::fs::statvfs(folder).ok());
    disk.map_or(0, |disk| disk.f_bfree * disk.f_frsize)
}
