//! Removing what is too old, or too much.

use rusqlite::{Connection, params};

use super::Store;
use crate::policy::Config;
use crate::wire::{JobId, Result, Review, Timestamp};

/// Rows removed in one transaction, so that calls get their turn in between.
const BATCH: usize = 500;

impl Store {
    pub fn prune(&self, config: &Config) -> Result<()> {
        self.settle_dead_servers()?;
        for server in self.announced().filter(|server| self.is_dead(*server)) {
            self.withdraw(server);
        }
        self.remove_abandoned_drafts();

        // This scan is long, so it has a connection of its own.
        let expired = super::connect(&self.folder)
            .and_then(|db| expired_jobs(&db, config))
            .map_err(|error| super::failure(&self.folder, &error))?;
        for (id, view) in expired {
            let is_pending = view.and_then(|view| self.review(view)) == Some(Review::Pending);
            if is_pending || self.logins().is_awaiting(&self.job_folder(id)) {
                continue;
            }
            if let Err(error) = self.remove_job(id) {
                tracing::warn!("{error}");
            }
        }

        self.remove_unused_views()?;

        let Some(oldest) = config.audit.keep.unless_zero().map(Timestamp::ago) else { return Ok(()) };
        let sql =
            "DELETE FROM audit WHERE id IN (SELECT id FROM audit ORDER BY id LIMIT ?) AND time < ? AND server IS NULL";
        while self.with(|db| db.execute(sql, params![BATCH as u32, oldest]))? > 0 {}
        Ok(())
    }
}

/// The finished jobs that are too old or past the size limit, each with its view.
fn expired_jobs(db: &Connection, config: &Config) -> rusqlite::Result<Vec<(JobId, Option<JobId>)>> {
    let oldest = config.jobs.keep.unless_zero().map_or(Timestamp(0), Timestamp::ago);
    // This is an index's order, so the rows stream by. Sorting them would take memory for each.
    let sql = "SELECT id, view, ended, bytes FROM jobs WHERE ended IS NOT NULL ORDER BY ended DESC, serial DESC";
    let (mut total, mut expired) = (0, Vec::new());
    for (rank, row) in db.prepare(sql)?.query_map([], |row| row.try_into())?.enumerate() {
        let (id, view, ended, bytes): (_, _, Timestamp, i64) = row?;
        total += bytes.unsigned_abs();
        // The latest job is spared the size limit, or its output could go before anyone has read it.
        if ended < oldest || (total > config.jobs.max_bytes.0 && rank > 0) {
            expired.push((id, view));
        }
    }
    Ok(expired)
}
