//! Removing what is too old, or too much.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rusqlite::params;
use walkdir::WalkDir;

use super::Store;
use crate::policy::Config;
use crate::wire::{JobId, Result, Timestamp};

/// Rows removed in one transaction, so that calls get their turn in between.
const BATCH: usize = 500;

impl Store {
    pub fn prune(&self, config: &Config) -> Result<()> {
        self.settle_dead_servers()?;
        for server in self.announced().filter(|server| self.is_dead(*server)) {
            self.withdraw(server);
        }

        // The latest job is spared the size limit, or its output could go before anyone has read it.
        let sql = "
            SELECT id FROM (
                SELECT id, ended, sum(bytes) OVER newest_first AS total, row_number() OVER newest_first AS rank
                FROM jobs WHERE ended IS NOT NULL WINDOW newest_first AS (ORDER BY ended DESC, serial DESC)
            ) WHERE ended < ? OR (total > ? AND rank > 1)";
        let oldest = config.jobs.keep.unless_zero().map_or(Timestamp(0), Timestamp::ago);
        // This scan is long, so it has a connection of its own.
        let expired: Vec<JobId> = super::connect(&self.folder)
            .and_then(|db| {
                db.prepare(sql)?.query_map(params![oldest, config.jobs.max_bytes.0 as i64], |row| row.get(0))?.collect()
            })
            .map_err(|error| super::failure(&self.folder, &error))?;
        for id in expired {
            if let Err(error) = self.remove_job(id) {
                tracing::warn!("{error}");
            }
        }

        let Some(oldest) = config.audit.keep.unless_zero().map(Timestamp::ago) else { return Ok(()) };
        let sql =
            "DELETE FROM audit WHERE id IN (SELECT id FROM audit ORDER BY id LIMIT ?) AND time < ? AND server IS NULL";
        while self.with(|db| db.execute(sql, params![BATCH as u32, oldest]))? > 0 {}
        Ok(())
    }
}

pub fn disk_usage(folder: &Path) -> u64 {
    let files = WalkDir::new(folder).into_iter().flatten().filter(|entry| entry.file_type().is_file());
    files.filter_map(|file| file.metadata().ok()).map(|metadata| metadata.len()).sum()
}

/// Removes a tree that a sandbox had its way with, and no longer uses. It follows no link.
pub fn remove_tree(folder: &Path) -> io::Result<()> {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            let mut pending = vec![folder.to_owned()];
            while let Some(folder) = pending.pop() {
                fs::set_permissions(&folder, Permissions::from_mode(0o700))?;
                let entries = fs::read_dir(folder)?.flatten();
                pending.extend(
                    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path()),
                );
            }
            fs::remove_dir_all(folder)
        }
        other => other,
    }
}
