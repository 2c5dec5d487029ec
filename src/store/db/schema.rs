//! The database's layout. Its version is the number of migrations that it has had.

use std::path::Path;

use rusqlite::{Connection, TransactionBehavior};

use crate::api::{Code, Result};

/// A released entry never changes. A change of layout is a new entry.
pub const MIGRATIONS: &[&str] = &[
    "
    CREATE TABLE tokens (
        name    TEXT PRIMARY KEY,
        hash    BLOB NOT NULL,      -- SHA-256 of the token
        created INTEGER NOT NULL,   -- every time is in milliseconds since 1970
        expires INTEGER,
        grant   TEXT NOT NULL       -- JSON: access, roots, tools, hosts, all_jobs
    ) STRICT;

    CREATE TABLE jobs (
        serial  INTEGER PRIMARY KEY,
        id      INTEGER NOT NULL UNIQUE,
        owner   TEXT NOT NULL,
        client  TEXT NOT NULL,
        tool    TEXT NOT NULL,
        command TEXT NOT NULL,
        cwd     TEXT NOT NULL,
        view    INTEGER,            -- for a review run, the id of the job that made its view
        server  INTEGER,            -- the process that runs it; NULL once it has ended
        started INTEGER NOT NULL,
        ended   INTEGER,
        bytes   INTEGER NOT NULL DEFAULT 0,
        run     TEXT NOT NULL       -- JSON: a Run
    ) STRICT;
    CREATE INDEX jobs_by_owner ON jobs (owner);
    CREATE INDEX jobs_by_view ON jobs (view) WHERE view IS NOT NULL;
    CREATE INDEX jobs_by_end ON jobs (ended) WHERE ended IS NOT NULL;
    CREATE INDEX jobs_running ON jobs (server) WHERE server IS NOT NULL;

    CREATE TABLE audit (
        id        INTEGER PRIMARY KEY,
        time      INTEGER NOT NULL,
        owner     TEXT NOT NULL,
        client    TEXT NOT NULL,
        tool      TEXT NOT NULL,
        arguments TEXT NOT NULL,    -- JSON
        server    INTEGER,          -- NULL once the record is complete
        detail    TEXT NOT NULL     -- JSON: outcome, profile, hosts
    ) STRICT;
    CREATE INDEX audit_by_owner ON audit (owner);
    CREATE INDEX audit_open ON audit (server) WHERE server IS NOT NULL;
",
    "
    -- Format 2 has retention/ and holds/ beside the database. Format 1 did not record which \
     config kept its
    -- records, so they are spared for 14 days, in which each server is restarted and says what it \
     keeps.
    CREATE TABLE inherited (
        until      INTEGER NOT NULL,
        last_job   INTEGER NOT NULL,    -- a serial
        last_audit INTEGER NOT NULL
    ) STRICT;
    INSERT INTO inherited VALUES (
        unixepoch('now', '+14 days') * 1000,
        (SELECT coalesce(max(serial), 0) FROM jobs),
        (SELECT coalesce(max(id), 0) FROM audit)
    );
",
    "
    CREATE TABLE sign_ins (
        hash    BLOB PRIMARY KEY,
        is_link INTEGER NOT NULL,   -- it works once, and gives a sign-in
        expires INTEGER NOT NULL,
        server  INTEGER             -- the only process that takes it, if there is one
    ) STRICT;

    CREATE TABLE oauth (
        hash     BLOB PRIMARY KEY,
        kind     TEXT NOT NULL,     -- code, refresh or access
        token    BLOB NOT NULL,     -- the hash of the grant's row in tokens
        expires  INTEGER NOT NULL,
        used     INTEGER,
        salt     BLOB NOT NULL,     -- with the secret itself, gives its successors
        approval TEXT NOT NULL      -- JSON: an Approval
    ) STRICT;
    CREATE INDEX oauth_by_token ON oauth (token);
",
    "
    -- The views of format 4 rest on objects/, which no earlier release knows. So do these.
    CREATE TABLE checkpoints (
        id         INTEGER PRIMARY KEY AUTOINCREMENT,
        workspace  TEXT NOT NULL,
        time       INTEGER NOT NULL,
        ended      INTEGER,             -- NULL while the job that it comes before is running
        job        INTEGER,
        step       INTEGER NOT NULL,    -- the agent's request to its model; 0 is before the job
        owner      TEXT NOT NULL,
        profile    TEXT NOT NULL,
        summary    TEXT NOT NULL,
        is_service INTEGER NOT NULL,
        root       TEXT NOT NULL,       -- the hash of the state's root listing
        after      TEXT                 -- the same for the state when the job had ended
    ) STRICT;
    CREATE INDEX checkpoints_by_job ON checkpoints (job) WHERE job IS NOT NULL;

    CREATE TABLE spending (
        agent  TEXT NOT NULL,
        day    TEXT NOT NULL,           -- by UTC, as in 2026-01-31
        tokens INTEGER NOT NULL,
        PRIMARY KEY (agent, day)
    ) STRICT;
",
];

pub fn version(connection: &Connection, folder: &Path) -> Result<u32> {
    let version = connection.pragma_query_value(None, "user_version", |row| row.get(0));
    version.map_err(|error| crate::store::failure(folder, &error))
}

/// Applies the migrations that the database lacks: all of them, or none. Returns the version that
/// it had.
pub fn migrate(connection: &mut Connection, migrations: &[&str], folder: &Path) -> Result<u32> {
    let failure = |error| crate::store::failure(folder, &error);
    let version = version(connection, folder)?;
    let Some(missing) = migrations.get(version as usize..) else {
        let error = format!(
            "the state in {} has format {version}, from a newer cordon",
            folder.display()
        );
        return Err(Code::Unavailable.because(error).fix("upgrade cordon"));
    };
    if missing.is_empty() {
        return Ok(version);
    }
    let transaction = connection
        .transaction_with_behavior(TransactionBehavior::Immediate)
        .map_err(failure)?;
    missing
        .iter()
        .try_for_each(|migration| transaction.execute_batch(migration))
        .map_err(failure)?;
    transaction
        .pragma_update(None, "user_version", migrations.len() as u32)
        .map_err(failure)?;
    transaction.commit().map(|()| version).map_err(failure)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn migrations_keep_the_data_and_happen_whole_or_not_at_all() {
        let mut database = Connection::open_in_memory().unwrap();
        let mut apply = |extra: &[&str]| {
            migrate(
                &mut database,
                &[MIGRATIONS, extra].concat(),
                Path::new("state"),
            )
        };
        let fill = "INSERT INTO tokens VALUES ('a', x'00', 1, NULL, '{}')";
        let widen = "ALTER TABLE tokens ADD note TEXT DEFAULT 'n'";

        apply(&[fill]).unwrap();
        assert!(apply(&[fill, "DELETE FROM tokens", "NONSENSE"]).is_err());
        apply(&[fill, widen]).unwrap();
        assert!(apply(&[]).unwrap_err().message.contains("newer cordon"));

        let row: String = database
            .query_row("SELECT name || note FROM tokens", [], |row| row.get(0))
            .unwrap();
        assert_eq!(row, "an");
    }
}
