//! cordon's state: tokens, jobs and the audit log in SQLite, and each job's files beside it.
//!
//! Any number of cordon processes can share it.

mod audit;
mod caches;
mod drafts;
mod files;
mod jobs;
mod logins;
mod output;
mod presence;
mod retention;
mod schema;
mod tokens;
mod views;

use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use rusqlite::types::{Assign, FromSql, FromSqlResult, Type, ValueRef};
use rusqlite::{Connection, ErrorCode, Row, ToSql};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use audit::{AuditId, AuditQuery, NewAudit};
pub use caches::{CacheLease, CacheSummary, Caches};
pub use drafts::Draft;
pub use files::{Lock, disk_usage, remove_tree, write_atomically};
pub use jobs::{JobRecord, Visible};
pub use logins::{Logins, Turn};
pub use output::{OutputReader, OutputWriter};
pub use presence::{Notice, Presence, Receipt, ServerId};
pub use tokens::{Grant, Token, TokenHash};

use crate::wire::{Code, Context, Error, JobId, Result, Timestamp};

const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Store {
    folder: PathBuf,
    connection: Mutex<Connection>,
}

impl Store {
    pub fn open(folder: &Path) -> Result<Self> {
        let step = format_args!("prepare the state folder {}", folder.display());
        for part in ["drafts", "jobs", "logins", "servers", "views"] {
            DirBuilder::new().recursive(true).mode(0o700).create(folder.join(part)).cannot(step)?;
        }
        fs::set_permissions(folder, Permissions::from_mode(0o700)).cannot(step)?;

        // What a sandbox has written is opened without following links, so none may be on the way here.
        let folder = &folder.canonicalize().cannot(step)?;

        // Switching a new database to WAL does not wait for others as a transaction would.
        let _turn = Lock::take(folder).cannot(step)?;
        let mut connection = connect(folder).map_err(|error| failure(folder, &error))?;
        schema::migrate(&mut connection, schema::MIGRATIONS, folder)?;
        Ok(Self { folder: folder.to_owned(), connection: Mutex::new(connection) })
    }

    /// Holds the job's output, and whatever else goes when the job does.
    pub fn job_folder(&self, id: JobId) -> PathBuf {
        self.folder.join("jobs").join(id.to_string())
    }

    /// The private state of the agent that a job ran.
    pub fn agent_folder(&self, id: JobId) -> PathBuf {
        self.job_folder(id).join("agent")
    }

    /// Moves the write-ahead log into the database, beside whatever else goes on.
    pub fn checkpoint(&self) -> Result<()> {
        // The second pass takes what was written during the first, so that the log can start over.
        let passes = "PRAGMA wal_checkpoint(PASSIVE); PRAGMA wal_checkpoint(PASSIVE)";
        connect(&self.folder).and_then(|db| db.execute_batch(passes)).map_err(|error| failure(&self.folder, &error))
    }

    fn with<T>(&self, work: impl FnOnce(&mut Connection) -> rusqlite::Result<T>) -> Result<T> {
        let mut connection = self.connection.lock().unwrap_or_else(PoisonError::into_inner);
        work(&mut connection).map_err(|error| failure(&self.folder, &error))
    }
}

fn connect(folder: &Path) -> rusqlite::Result<Connection> {
    let connection = Connection::open(folder.join("cordon.db"))?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    connection.set_prepared_statement_cache_capacity(32);
    // A commit writes each page that it touches, and records are small.
    connection.execute_batch("PRAGMA page_size = 1024; PRAGMA cache_size = 512")?;
    // A commit then survives any crash of cordon, but is not synced: a power cut can lose the latest.
    connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA temp_store = MEMORY")?;
    // Only for a log that never gets to start over. A server checkpoints long before that.
    connection.pragma_update(None, "wal_autocheckpoint", 16_000)?;
    Ok(connection)
}

fn failure(folder: &Path, error: &rusqlite::Error) -> Error {
    let failure = Code::Unavailable.because(format_args!("can't use the database in {}: {error}", folder.display()));
    match error.sqlite_error_code() {
        Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure) => {
            failure.fix("free some space on that disk, if it is full")
        }
        Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt) => {
            failure.fix("move cordon.db away, then add the tokens again")
        }
        _ => failure,
    }
}

fn to_json(value: &impl Serialize) -> rusqlite::Result<String> {
    serde_json::to_string(value).map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))
}

fn json_column<T: DeserializeOwned>(row: &Row<'_>, name: &str) -> rusqlite::Result<T> {
    let text: String = row.get(name)?;
    serde_json::from_str(&text).map_err(|error| rusqlite::Error::FromSqlConversionFailure(0, Type::Text, error.into()))
}

/// Stores a newtype as the number inside it.
macro_rules! stored_as_number {
    ($($type:ident),*) => {$(
        impl ToSql for $type {
            fn to_sql(&self, target: Assign) -> rusqlite::Result<()> {
                self.0.to_sql(target)
            }
        }

        impl FromSql for $type {
            fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
                FromSql::column_result(value).map(Self)
            }
        }
    )*};
}
stored_as_number!(JobId, Timestamp, ServerId, AuditId);
