//! What has to be done before the database of an earlier format is migrated. Views and caches are
//! migrated when they are first used.

use std::fs;

use cordon_policy::paths::open_parent;
use rusqlite::Connection;
use rustix::fs::AtFlags;

use super::Store;
use super::db::schema::{MIGRATIONS, version};
use crate::api::{Code, Result};

impl Store {
    pub(super) fn prepare_migration(&self, connection: &Connection) -> Result<()> {
        let version = version(connection, &self.folder)? as usize;
        if version >= MIGRATIONS.len() {
            return Ok(());
        }
        // A server of this release has migrated the state before it announces itself. An older one
        // would go on writing in its own format. Version 0 is a new database, beside files of any format.
        let is_alive = |server| Some(server) != self.own_server() && !self.is_dead(server);
        if version > 0 && self.announced().any(is_alive) {
            let error = format!(
                "an earlier release of cordon is still running on the state in {}",
                self.folder.display()
            );
            return Err(Code::Busy
                .because(error)
                .fix("end it, or let it finish its jobs with `cordon drain --all`"));
        }
        // Up to format 2 Hermes held its login itself, and kept a second copy in each conversation.
        for job in fs::read_dir(self.folder.join("jobs"))
            .into_iter()
            .flatten()
            .flatten()
        {
            if let Ok((folder, name)) = open_parent(&job.path().join("agent/shared/nous_auth.json"))
            {
                let _ = rustix::fs::unlinkat(folder, name, AtFlags::empty());
            }
        }
        Ok(())
    }
}
