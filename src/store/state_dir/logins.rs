//! What `cordon login` stores for each agent: a long-lived token, or a credential file.

use std::ffi::OsStr;
use std::fs::{File, TryLockError};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use crate::api::{Context, Result};
use crate::store::{Store, write_atomically};

const RETRY_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Logins(PathBuf);

/// The sole right to use an agent's credential file, among all cordon processes.
///
/// The lock file names the copy that is in use. So after a crash, the next holder finds a refresh
/// that was never written back.
pub struct LoginLock(File);

impl Store {
    pub fn logins(&self) -> Logins {
        Logins(self.folder.join("logins"))
    }
}

impl Logins {
    pub fn token(&self, agent: &str) -> Result<Option<String>> {
        self.read(&format!("{agent}.token"))
    }

    pub fn file(&self, agent: &str) -> Result<Option<String>> {
        self.read(&format!("{agent}.json"))
    }

    pub fn store_token(&self, agent: &str, token: &str) -> Result<()> {
        write_atomically(&self.0.join(format!("{agent}.token")), token, 0o600)
    }

    pub fn store_file(&self, agent: &str, content: &str, _turn: &LoginLock) -> Result<()> {
        write_atomically(&self.0.join(format!("{agent}.json")), content, 0o600)
    }

    /// Calls `waiting` once if someone else has the turn.
    pub async fn take_turn(&self, agent: &str, waiting: impl FnOnce()) -> Result<LoginLock> {
        let path = self.0.join(format!("{agent}.lock"));
        let mut waiting = Some(waiting);
        let opened = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(&path);
        let lock = opened.cannot(format_args!("open {}", path.display()))?;
        loop {
            match lock.try_lock() {
                Err(TryLockError::WouldBlock) => waiting.take().map_or((), |waiting| waiting()),
                other => {
                    return other
                        .map(|()| LoginLock(lock))
                        .cannot(format_args!("lock {}", path.display()));
                }
            }
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }

    /// Whether a run has the agent's file, or had it when it crashed.
    pub fn is_lent(&self, agent: &str) -> bool {
        self.0
            .join(format!("{agent}.lock"))
            .metadata()
            .is_ok_and(|lock| lock.len() > 0)
    }

    /// Whether a copy beneath `folder` is on loan.
    pub(in crate::store) fn is_awaiting(&self, folder: &Path) -> bool {
        let paths = fs::read_dir(&self.0)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path());
        let locks = paths.filter(|path| {
            path.extension()
                .is_some_and(|extension| extension == "lock")
        });
        locks.flat_map(File::open).any(|lock| {
            LoginLock(lock)
                .on_loan()
                .is_some_and(|copy| copy.starts_with(folder))
        })
    }

    fn read(&self, name: &str) -> Result<Option<String>> {
        match fs::read_to_string(self.0.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            other => other
                .map(Some)
                .cannot(format_args!("read {}", self.0.join(name).display())),
        }
    }
}

impl LoginLock {
    pub fn on_loan(&self) -> Option<PathBuf> {
        let mut bytes = [0; libc::PATH_MAX as usize];
        let length = self
            .0
            .read_at(&mut bytes, 0)
            .ok()
            .filter(|length| *length > 0)?;
        Some(OsStr::from_bytes(&bytes[..length]).into())
    }

    pub fn set_on_loan(&self, copy: Option<&Path>) -> Result<()> {
        let bytes = copy.map_or(&[][..], |path| path.as_os_str().as_bytes());
        self.0
            .set_len(0)
            .and_then(|()| self.0.write_all_at(bytes, 0))
            .cannot("note where the login is in use")
    }
}
