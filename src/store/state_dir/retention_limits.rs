//! What each config that uses this state wants kept. A process removes only what none of them
//! keeps.
//!
//! `retention/BOUND.HASH` holds one config's path and amount. These are plain files, so that
//! `cordon run` needs no database for them, and so that they outlive a damaged one.

use std::fs;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use cordon_policy::config::file::Config;
use cordon_policy::paths::Resolved;
use cordon_sandbox::any_path;
use serde::{Deserialize, Serialize};

use crate::api::text::{name_for, name_of};
use crate::api::{Code, Result, Span};
use crate::store::write_atomically;

/// A claim lapses when nothing has renewed it for this long, and its config file does not exist.
const LAPSE: Duration = Duration::from_secs(30 * 24 * 3600);

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Bound {
    JobAge,
    JobBytes,
    AuditAge,
    CacheBytes,
    CheckpointAge,
    CheckpointBytes,
}

/// One config's value for one bound.
pub struct Claim {
    bound: Bound,
    stored: Stored,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    #[serde(with = "any_path")]
    config: PathBuf,
    /// In bytes or milliseconds. `u64::MAX` is for ever.
    amount: u64,
}

impl Claim {
    pub fn new(bound: Bound, config: &Config) -> Self {
        let age = |keep: Span| {
            keep.unless_zero()
                .map_or(u64::MAX, |keep| keep.as_millis() as u64)
        };
        let amount = match bound {
            Bound::JobAge => age(config.jobs.keep),
            Bound::JobBytes => config.jobs.max_bytes.0,
            Bound::AuditAge => age(config.audit.keep),
            Bound::CacheBytes => config.cache.max_bytes.0,
            Bound::CheckpointAge => age(config.checkpoints.keep),
            Bound::CheckpointBytes => config.checkpoints.max_bytes.0,
        };
        Self {
            bound,
            stored: Stored {
                config: config.document.path.clone(),
                amount,
            },
        }
    }

    /// Takes the place of what the same config file has claimed before.
    pub fn register(&self, state_folder: &Path) -> Result<()> {
        let name = format!(
            "{}.{}",
            name_of(self.bound),
            name_for(&Resolved::new(&self.stored.config).path)
        );
        let path = state_folder.join("retention").join(name);
        let text =
            serde_json::to_string(&self.stored).map_err(|error| Code::Internal.because(error))?;
        let renew = || File::open(&path)?.set_modified(SystemTime::now());
        if fs::read_to_string(&path).is_ok_and(|present| present == text) && renew().is_ok() {
            return Ok(());
        }
        write_atomically(&path, &text, 0o600)
    }

    /// The largest among this amount and all that are registered.
    pub fn widest(&self, state_folder: &Path) -> u64 {
        let mut widest = self.stored.amount;
        for entry in fs::read_dir(state_folder.join("retention"))
            .into_iter()
            .flatten()
            .flatten()
        {
            let path = entry.path();
            if path
                .file_stem()
                .is_none_or(|stem| *stem != *name_of(self.bound))
            {
                continue;
            }
            let stored: Option<Stored> = fs::read(&path)
                .ok()
                .and_then(|text| serde_json::from_slice(&text).ok());
            let age = entry
                .metadata()
                .and_then(|file| file.modified())
                .ok()
                .and_then(|time| time.elapsed().ok());
            if age > Some(LAPSE) && stored.as_ref().is_none_or(|stored| !stored.config.exists()) {
                let _ = fs::remove_file(path);
            } else {
                // One that can't be read might keep anything.
                widest = widest.max(stored.map_or(u64::MAX, |stored| stored.amount));
            }
        }
        widest
    }
}
