//! Sign-ins to the console, and the links that give them. Only their hashes are kept.

use std::time::Duration;

use rusqlite::params;

use super::tokens::{TokenHash, as_secret, random_bytes};
use crate::api::{Result, Timestamp};
use crate::store::Store;
use crate::store::ipc::control::ServerId;

const LINK_LIFETIME: Duration = Duration::from_secs(600);
const LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);
const IS_GOOD: &str = "hash = ? AND is_link = ? AND expires > ? AND server IS ?";

/// Each takes `only_at`: the process with which it ends, or `None` for all HTTP servers.
impl Store {
    /// Returns the link's secret.
    pub fn add_link(&self, only_at: Option<ServerId>) -> Result<String> {
        self.add_sign_in(true, LINK_LIFETIME, only_at)
    }

    /// Returns a sign-in's secret, if `link` is good. It is then used up.
    pub fn redeem_link(&self, link: &str, only_at: Option<ServerId>) -> Result<Option<String>> {
        // So a stranger's guess writes nothing.
        if !self.has_sign_in(link, true, only_at)? {
            return Ok(None);
        }
        let removed = self.durably(|db| {
            db.execute(
                "DELETE FROM sign_ins WHERE hash = ?",
                [TokenHash::of(link).0],
            )
        })?;
        (removed == 1)
            .then(|| self.add_sign_in(false, LIFETIME, only_at))
            .transpose()
    }

    pub fn is_signed_in(&self, secret: &str, only_at: Option<ServerId>) -> Result<bool> {
        self.has_sign_in(secret, false, only_at)
    }

    /// Ends every sign-in and every link.
    pub fn sign_out(&self) -> Result<()> {
        self.durably(|db| db.execute("DELETE FROM sign_ins", []).map(drop))
    }

    pub fn end_sign_in(&self, secret: &str) -> Result<()> {
        let hash = TokenHash::of(secret).0;
        self.durably(|db| {
            db.execute("DELETE FROM sign_ins WHERE hash = ?", [hash])
                .map(drop)
        })
    }

    fn has_sign_in(&self, secret: &str, is_link: bool, only_at: Option<ServerId>) -> Result<bool> {
        let values = params![TokenHash::of(secret).0, is_link, Timestamp::now(), only_at];
        self.read(|db| {
            db.prepare_cached(&format!("SELECT 1 FROM sign_ins WHERE {IS_GOOD}"))?
                .exists(values)
        })
    }

    fn add_sign_in(
        &self,
        is_link: bool,
        lifetime: Duration,
        only_at: Option<ServerId>,
    ) -> Result<String> {
        let secret = as_secret(&random_bytes()?);
        self.durably(|db| {
            db.execute(
                "DELETE FROM sign_ins WHERE expires <= ?",
                [Timestamp::now()],
            )?;
            let values = params![
                TokenHash::of(&secret).0,
                is_link,
                Timestamp::after(lifetime),
                only_at
            ];
            db.execute("INSERT INTO sign_ins VALUES (?, ?, ?, ?)", values)
        })?;
        Ok(secret)
    }
}
