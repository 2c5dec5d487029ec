//! cordon's state: tokens, jobs and the audit log in SQLite, and each job's files beside it.
//!
//! Any number of cordon processes can share it. Every method here can block: a server writes
//! through its [`Writer`], and reads on the blocking pool.

mod db;
mod ipc;
mod migration;
mod recovery;
mod retention;
mod state_dir;
mod views;

use std::fs::{DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;
use std::{fs, io};

use cordon_sandbox::plan::Inode;
pub use db::audit::{AuditId, AuditQuery, CallRecord, NewAudit, OPERATOR};
pub use db::checkpoints::CheckpointRecord;
pub use db::jobs::{JobFilter, JobRecord, Visible};
pub use db::oauth::{ACCESS_LIFETIME, Approval, Redemption, SecretKind};
pub use db::tokens::{Grant, Token, TokenHash};
pub use db::writer::Writer;
pub use ipc::control::{Acknowledgement, ControlChannel, ControlMessage, DrainRequest, ServerId};
use parking_lot::Mutex;
use rusqlite::types::{Assign, FromSql, FromSqlResult, Type, ValueRef};
use rusqlite::{Connection, ErrorCode, Row, ToSql};
use serde::Serialize;
use serde::de::DeserializeOwned;
pub use state_dir::files::{Lock, disk_usage, remove_at, remove_tree, write_atomically};
pub use state_dir::holds::Holds;
pub use state_dir::logins::{LoginLock, Logins};
pub use state_dir::notices::Notice;
pub use state_dir::output::{Log, OutputReader, OutputWriter};
pub use state_dir::retention_limits::{Bound, Claim};
pub use state_dir::staging::StagingDir;
use tokio::sync::Notify;

use crate::api::{CheckpointId, Code, Context, Error, JobId, Result, Timestamp};

const DATABASE: &str = "cordon.db";
const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Store {
    folder: PathBuf,
    /// Each is `None` until it is first needed. In WAL mode, reading never waits for a writer, so
    /// it has its own.
    writing: Mutex<Option<Database>>,
    reading: Mutex<Option<Database>>,
    /// For long work. It stays open: SQLite would keep the descriptor of one that is closed while
    /// another holds a lock.
    maintenance: Mutex<Option<Database>>,
    /// The database file that was opened last.
    latest: Mutex<Option<Inode>>,
    /// Set in a server, which must announce itself again if the folder is deleted.
    announcer: OnceLock<Announcer>,
    /// Fires when enough calls have been recorded to flush the log.
    pub flush_due: Notify,
}

struct Announcer {
    id: ServerId,
    /// Takes the new FIFO to the control channel.
    successors: tokio::sync::mpsc::UnboundedSender<fs::File>,
}

struct Database {
    connection: Connection,
    file: Inode,
}

impl Store {
    pub fn open(folder: &Path) -> Result<Self> {
        let store = Self::without_database(folder)?;
        store.check().map(|()| store)
    }

    /// Opens the database only when it is needed, which on a full disk can fail.
    pub fn without_database(folder: &Path) -> Result<Self> {
        let step = format_args!("prepare the state folder {}", folder.display());
        make_folders(folder).cannot(step)?;
        // What a sandbox has written is opened without following links, so none may be on the way
        // here.
        let folder = folder.canonicalize().cannot(step)?;
        Ok(Self {
            folder,
            writing: Mutex::new(None),
            reading: Mutex::new(None),
            maintenance: Mutex::new(None),
            latest: Mutex::new(None),
            announcer: OnceLock::new(),
            flush_due: Notify::new(),
        })
    }

    /// Opens the database, unless the one that is open is still in its place.
    pub fn check(&self) -> Result<()> {
        self.read(|_| Ok(()))
    }

    fn with<T>(&self, work: impl FnOnce(&mut Connection) -> rusqlite::Result<T>) -> Result<T> {
        self.on(&self.writing, work)
    }

    fn read<T>(&self, work: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T> {
        self.on(&self.reading, |connection| work(connection))
    }

    fn on<T>(
        &self,
        slot: &Mutex<Option<Database>>,
        work: impl FnOnce(&mut Connection) -> rusqlite::Result<T>,
    ) -> Result<T> {
        let mut slot = slot.lock();
        // A deleted database stays open, and would go on accepting tokens that nobody can revoke.
        let present = self
            .folder
            .join(DATABASE)
            .metadata()
            .ok()
            .map(|file| Inode::from(&file));
        let database = match &mut *slot {
            Some(database) if Some(database.file) == present => database,
            // The old one stays open meanwhile, so that the new one can't get its inode.
            stale => {
                let database = self.open_database()?;
                if self
                    .latest
                    .lock()
                    .replace(database.file)
                    .is_some_and(|before| before != database.file)
                {
                    self.announce_again()?;
                }
                stale.insert(database)
            }
        };
        work(&mut database.connection).map_err(|error| failure(&self.folder, &error))
    }

    /// Sets how long a write waits for another process's lock.
    fn wait_for_locks(&self, timeout: Duration) {
        if let Some(database) = &*self.writing.lock() {
            let _ = database.connection.busy_timeout(timeout);
        }
    }

    fn open_database(&self) -> Result<Database> {
        let folder = &self.folder;
        let step = format_args!("prepare the state folder {}", folder.display());
        make_folders(folder).cannot(step)?;
        // Switching a new database to WAL does not wait for others as a transaction would.
        let _turn = Lock::take(folder).cannot(step)?;
        let is_new = !folder.join(DATABASE).exists();
        if is_new {
            // These belong to a database that was moved away, and a server may still have them
            // open.
            for suffix in ["-wal", "-shm"] {
                let _ = fs::remove_file(folder.join(format!("{DATABASE}{suffix}")));
            }
        }
        let mut connection = connect(folder).map_err(|error| failure(folder, &error))?;
        self.prepare_migration(&connection)?;
        if db::schema::migrate(&mut connection, db::schema::MIGRATIONS, folder)? == 0 {
            self.adopt_all(&connection)
                .map_err(|error| failure(folder, &error))?;
        }
        let file = Inode::from(&folder.join(DATABASE).metadata().cannot(step)?);
        Ok(Database { connection, file })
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
    pub fn flush_log(&self) -> Result<()> {
        // The second pass takes what was written during the first, so that the log can start over.
        let passes = "PRAGMA wal_checkpoint(PASSIVE); PRAGMA wal_checkpoint(PASSIVE)";
        self.on(&self.maintenance, |db| db.execute_batch(passes))
    }
}

fn make_folders(folder: &Path) -> io::Result<()> {
    for part in [
        "drafts",
        "jobs",
        "logins",
        "objects",
        "servers",
        "stamps",
        "undos",
        "views",
        "workspaces",
    ] {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder.join(part))?;
    }
    fs::set_permissions(folder, Permissions::from_mode(0o700))
}

fn connect(folder: &Path) -> rusqlite::Result<Connection> {
    let connection = Connection::open(folder.join(DATABASE))?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    connection.set_prepared_statement_cache_capacity(32);
    // A commit writes each page that it touches, and records are small.
    connection.execute_batch("PRAGMA page_size = 1024; PRAGMA cache_size = 512")?;
    // A commit then survives any crash of cordon, but is not synced: a power cut can lose the
    // latest.
    connection.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA temp_store = MEMORY",
    )?;
    // Only for a log that never gets to start over. A server checkpoints long before that.
    connection.pragma_update(None, "wal_autocheckpoint", 16_000)?;
    Ok(connection)
}

fn failure(folder: &Path, error: &rusqlite::Error) -> Error {
    let failure = Code::Unavailable.because(format_args!(
        "can't use the database in {}: {error}",
        folder.display()
    ));
    match error.sqlite_error_code() {
        Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure) => {
            failure.fix("if that disk is full, free some space; discarding a view needs none")
        }
        Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt) => failure.fix(
            "move cordon.db away, and add the tokens again; views and the output of jobs are kept",
        ),
        _ => failure,
    }
}

fn to_json(value: &impl Serialize) -> rusqlite::Result<String> {
    serde_json::to_string(value)
        .map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))
}

fn json_column<T: DeserializeOwned>(row: &Row<'_>, name: &str) -> rusqlite::Result<T> {
    let text: String = row.get(name)?;
    serde_json::from_str(&text)
        .map_err(|error| rusqlite::Error::FromSqlConversionFailure(0, Type::Text, error.into()))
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
stored_as_number!(CheckpointId, JobId, Timestamp, ServerId);
