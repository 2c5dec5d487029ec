//! Removing what is too old, or too much, for every config that uses this state.

use std::time::Duration;

use cordon_policy::config::file::Config;
use rusqlite::{Connection, OptionalExtension, params};

use super::Store;
use super::state_dir::retention_limits::{Bound, Claim};
use crate::api::{JobId, Result, Review, Timestamp};

/// Rows removed in one transaction, so that calls get their turn in between.
const BATCH: u32 = 500;

/// The records from before any config had registered what it keeps. They are spared until all have
/// had time to.
#[derive(Clone, Copy, Default)]
struct Inherited {
    last_job: i64,
    last_audit: i64,
}

impl Store {
    pub fn claim_retention(&self, config: &Config) -> Result<()> {
        let bounds = [
            Bound::JobAge,
            Bound::JobBytes,
            Bound::AuditAge,
            Bound::CacheBytes,
            Bound::CheckpointAge,
            Bound::CheckpointBytes,
        ];
        bounds
            .into_iter()
            .try_for_each(|bound| Claim::new(bound, config).register(&self.folder))
    }

    /// The time of the oldest checkpoint that some config keeps, and the most bytes.
    pub fn checkpoint_bounds(&self, config: &Config) -> (Timestamp, u64) {
        let widest = |bound| Claim::new(bound, config).widest(&self.folder);
        (
            oldest(widest(Bound::CheckpointAge)),
            widest(Bound::CheckpointBytes),
        )
    }

    /// Returns the views that are kept only because they are pending.
    pub fn prune(&self, config: &Config) -> Result<Vec<JobId>> {
        self.settle_dead_servers()?;
        for server in self.announced().filter(|server| self.is_dead(*server)) {
            self.withdraw(server);
        }
        self.remove_abandoned_staging();
        self.adopt_strays()?;

        let widest = |bound| Claim::new(bound, config).widest(&self.folder);
        let inherited = self.read(inherited)?;
        let (oldest_job, max_bytes) = (oldest(widest(Bound::JobAge)), widest(Bound::JobBytes));
        let expired = self.on(&self.maintenance, |db| {
            expired_jobs(db, oldest_job, max_bytes, inherited)
        })?;
        let mut pending = Vec::new();
        for (id, view) in expired {
            if let Some(view) = view.filter(|view| self.review(*view) == Review::Pending) {
                pending.push(view);
            } else if !self.logins().is_awaiting(&self.job_folder(id))
                && let Err(error) = self.remove_job(id)
            {
                tracing::warn!("{error}");
            }
        }
        self.remove_unused_views()?;

        let oldest = oldest(widest(Bound::AuditAge));
        let sql =
            "DELETE FROM audit WHERE id IN (SELECT id FROM audit WHERE id > ? ORDER BY id LIMIT ?)
            AND time < ? AND server IS NULL";
        while self.with(|db| db.execute(sql, params![inherited.last_audit, BATCH, oldest]))? > 0 {}
        Ok(pending)
    }
}

fn oldest(age_ms: u64) -> Timestamp {
    match age_ms {
        u64::MAX => Timestamp(i64::MIN),
        age => Timestamp::ago(Duration::from_millis(age)),
    }
}

fn inherited(db: &Connection) -> rusqlite::Result<Inherited> {
    let sql = "SELECT last_job, last_audit FROM inherited WHERE until > ?";
    let row = db.query_row(sql, [Timestamp::now()], |row| {
        Ok(Inherited {
            last_job: row.get(0)?,
            last_audit: row.get(1)?,
        })
    });
    Ok(row.optional()?.unwrap_or_default())
}

/// The finished jobs that are too old or past the size limit, each with its view.
fn expired_jobs(
    db: &Connection,
    oldest: Timestamp,
    max_bytes: u64,
    inherited: Inherited,
) -> rusqlite::Result<Vec<(JobId, Option<JobId>)>> {
    // This is an index's order, so the rows stream by. Sorting them would take memory for each.
    let sql = "SELECT serial, id, view, ended, bytes FROM jobs WHERE ended IS NOT NULL ORDER BY ended DESC, serial DESC";
    let mut total = 0;
    let mut expired = Vec::new();
    for (rank, row) in db
        .prepare(sql)?
        .query_map([], |row| row.try_into())?
        .enumerate()
    {
        let (serial, id, view, ended, bytes): (i64, _, _, Timestamp, i64) = row?;
        total += bytes.unsigned_abs();
        // The latest job is spared the size limit, or its output could go before anyone has read
        // it.
        if serial > inherited.last_job && (ended < oldest || (total > max_bytes && rank > 0)) {
            expired.push((id, view));
        }
    }
    Ok(expired)
}
