//! Bearer tokens. Only their hashes are kept.

use std::path::PathBuf;

use cordon_policy::config::AccessLevel;
use cordon_policy::redact::TOKEN_PREFIX;
use rusqlite::params;
use secrecy::SecretString;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::api::{Code, Context, Result, Timestamp};
use crate::store::ipc::control::ControlMessage;
use crate::store::{Store, json_column, to_json};

/// How many bytes of a token's hash say whom its jobs belong to.
pub(in crate::store) const OWNER_BYTES: usize = 8;
/// [`Token::owner`], in SQL.
pub(in crate::store) const OWNER: &str = "'token:' || lower(hex(substr(tokens.hash, 1, 8)))";

/// What a client may do. An empty list does not narrow.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Grant {
    pub access: AccessLevel,
    pub roots: Vec<PathBuf>,
    pub tools: Vec<String>,
    pub hosts: Vec<String>,
    pub all_jobs: bool,
}

#[derive(Debug, Serialize)]
pub struct Token {
    pub name: String,
    #[serde(skip)]
    pub hash: TokenHash,
    #[serde(flatten)]
    pub grant: Grant,
    pub created: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires: Option<Timestamp>,
    /// It is an OAuth grant that a replay has revoked, and `expires` says when. It stays for its
    /// jobs' sake.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub replayed: bool,
}

/// A token is 256 random bits, so a plain hash is as good as a slow one.
#[derive(Clone, Copy, Debug)]
pub struct TokenHash(pub(in crate::store) [u8; 32]);

pub(in crate::store) fn random_bytes() -> Result<[u8; 32]> {
    let mut random = [0; 32];
    getrandom::fill(&mut random)
        .cannot("get random bytes")
        .map(|()| random)
}

/// Every secret that cordon makes has this shape, by which redaction knows it.
pub(in crate::store) fn as_secret(bytes: &[u8]) -> String {
    format!("{TOKEN_PREFIX}{}", hex::encode(bytes))
}

impl Grant {
    pub fn whole(access: AccessLevel) -> Self {
        Self {
            access,
            roots: Vec::new(),
            tools: Vec::new(),
            hosts: Vec::new(),
            all_jobs: false,
        }
    }
}

impl TokenHash {
    pub fn of(token: &str) -> Self {
        Self(Sha256::digest(token).into())
    }

    pub fn matches(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}

impl Token {
    /// Whom its jobs belong to. A later token of the same name is someone else, and a grant that
    /// has taken over its jobs is the same one.
    pub fn owner(&self) -> String {
        format!("token:{}", hex::encode(&self.hash.0[..OWNER_BYTES]))
    }

    pub fn is_owner(owner: &str) -> bool {
        owner.starts_with("token:")
    }

    pub fn has_expired(&self) -> bool {
        self.expires
            .is_some_and(|expires| expires <= Timestamp::now())
    }
}

impl Store {
    /// Returns the token itself, which can't be had again.
    pub fn add_token(
        &self,
        name: &str,
        grant: &Grant,
        expires: Option<Timestamp>,
    ) -> Result<SecretString> {
        let token = as_secret(&random_bytes()?);
        let added = self.durably(|db| {
            let values = params![
                name,
                TokenHash::of(&token).0,
                Timestamp::now(),
                expires,
                to_json(grant)?
            ];
            db.execute(
                "INSERT INTO tokens VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
                values,
            )
        })?;
        if added == 0 {
            let error =
                Code::Conflict.because(format_args!("there is a token named {name} already"));
            return Err(error.fix(format_args!(
                "choose another name, or first run `cordon token revoke {name}`"
            )));
        }
        Ok(token.into())
    }

    /// With an `owner`, a later token of the same name is left alone.
    pub fn revoke_token(&self, name: &str, owner: Option<&str>) -> Result<()> {
        let sql = format!("DELETE FROM tokens WHERE name = ?1 AND (?2 IS NULL OR ?2 = {OWNER})");
        if self.durably(|db| db.execute(&sql, params![name, owner]))? == 0 {
            return Err(Code::NotFound
                .because(format_args!("there is no token named {name}"))
                .fix("see `cordon token list`"));
        }
        self.notify_all(ControlMessage::TokensChanged);
        Ok(())
    }

    pub fn tokens(&self) -> Result<Vec<Token>> {
        self.read(|db| {
            let sql =
                "SELECT *, grant ->> 'replayed' IS TRUE AS replayed FROM tokens ORDER BY name";
            let mut query = db.prepare_cached(sql)?;
            let tokens = query.query_map([], |row| {
                Ok(Token {
                    name: row.get("name")?,
                    hash: TokenHash(row.get("hash")?),
                    grant: json_column(row, "grant")?,
                    created: row.get("created")?,
                    expires: row.get("expires")?,
                    replayed: row.get("replayed")?,
                })
            });
            tokens?.collect()
        })
    }

    /// A power cut must not bring a revoked token back.
    pub(in crate::store) fn durably<T>(
        &self,
        change: impl FnOnce(&mut rusqlite::Connection) -> rusqlite::Result<T>,
    ) -> Result<T> {
        self.with(|db| {
            db.pragma_update(None, "synchronous", "FULL")?;
            let outcome = change(db);
            db.pragma_update(None, "synchronous", "NORMAL").and(outcome)
        })
    }
}
