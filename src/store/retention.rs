//! Removing what is too old, or too much.

use rusqlite::params;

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

        // The latest job is spared the size limit, or its output could go before anyone has read it.
        let sql = "
            SELECT id, view FROM (
                SELECT id, view, ended, sum(bytes) OVER newest_first AS total, row_number() OVER newest_first AS rank
                FROM jobs WHERE ended IS NOT NULL WINDOW newest_first AS (ORDER BY ended DESC, serial DESC)
            ) WHERE ended < ? OR (total > ? AND rank > 1)";
        let oldest = config.jobs.keep.unless_zero().map_or(Timestamp(0), Timestamp::ago);
        // This scan is long, so it has a connection of its own.
        let expired: Vec<(JobId, Option<JobId>)> = super::connect(&self.folder)
            .and_then(|db| {
                db.prepare(sql)?
                    .query_map(params![oldest, config.jobs.max_bytes.0 as i64], |row| row.try_into())?
                    .collect()
            })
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
