//! The codes and tokens of OAuth grants. Only their hashes are kept.
//!
//! A grant is a row in `tokens` whose own secret nobody has. Its access tokens stand for that row,
//! so it is listed and revoked like any token, and its jobs stay its own.
//!
//! A replay takes every secret from a grant, but leaves that row: jobs end when their owner has none.

use std::time::Duration;

use rusqlite::{Connection, OptionalExtension, TransactionBehavior, params};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::tokens::{Grant, OWNER, OWNER_BYTES, TokenHash, as_secret, random_bytes};
use crate::api::text::name_of;
use crate::api::{Code, Result, Timestamp};
use crate::store::{Store, json_column, to_json};

pub const ACCESS_LIFETIME: Duration = Duration::from_secs(15 * 60);
const CODE_LIFETIME: Duration = Duration::from_secs(120);
const REFRESH_LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);
/// A client whose answer was lost tries again. That is no reuse.
const RETRY_TIME: Duration = Duration::from_secs(30);
/// More than a month's refreshes. A client that never stops loses its oldest.
const ROWS_A_GRANT: u32 = 4000;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum SecretKind {
    Code,
    Refresh,
    Access,
}

/// What the operator has agreed to.
#[derive(Serialize, Deserialize)]
pub struct Approval {
    /// How the token's name begins.
    pub label: String,
    /// A digest of the client's id, which can be long.
    pub client: String,
    pub redirect_uri: String,
    pub challenge: String,
    pub resource: String,
    pub grant: Grant,
    /// The name of a replayed grant, whose jobs pass to this one.
    pub takes_over: Option<String>,
}

pub enum Redemption {
    Tokens {
        name: String,
        access: String,
        refresh: String,
    },
    /// So the token of this name has been revoked.
    Reused(String),
    Refused,
}

struct Secret {
    token: [u8; 32],
    used: Option<Timestamp>,
    salt: [u8; 32],
    approval: Approval,
}

impl Store {
    /// Returns the authorization code.
    pub fn approve(&self, approval: Approval) -> Result<String> {
        let code = as_secret(&random_bytes()?);
        let mut token = random_bytes()?;
        if let Some(name) = &approval.takes_over {
            let mut tokens = self.tokens()?.into_iter();
            let earlier = tokens
                .find(|token| token.replayed && token.name == *name)
                .ok_or_else(|| {
                    Code::NotFound.because(format_args!("{name} has no jobs to pass on"))
                })?;
            // The rest differs, so that the earlier grant's transfer URLs stay dead.
            token[..OWNER_BYTES].copy_from_slice(&earlier.hash.0[..OWNER_BYTES]);
        }
        let row = Secret {
            token,
            used: None,
            salt: random_bytes()?,
            approval,
        };
        self.durably(|db| row.insert(db, &code, SecretKind::Code, CODE_LIFETIME))?;
        Ok(code)
    }

    /// The hash of the token that an access token stands for, if that is good for `resource`.
    pub fn behind_access_token(
        &self,
        hash: &TokenHash,
        resource: &str,
    ) -> Result<Option<TokenHash>> {
        let found = self.read(|db| Secret::find(db, hash, SecretKind::Access))?;
        Ok(found
            .filter(|row| row.approval.resource == resource)
            .map(|row| TokenHash(row.token)))
    }

    /// Trades a code or a refresh token, if the request `fits` what was approved.
    pub fn redeem(
        &self,
        secret: &str,
        kind: SecretKind,
        fits: impl Fn(&Approval) -> bool,
    ) -> Result<Redemption> {
        let hash = TokenHash::of(secret);
        // So a stranger's guess writes nothing.
        if !self
            .read(|db| Secret::find(db, &hash, kind))?
            .is_some_and(|row| fits(&row.approval))
        {
            return Ok(Redemption::Refused);
        }
        let next_salt = random_bytes()?;
        self.durably(|db| {
            let transaction = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let redemption = match Secret::find(&transaction, &hash, kind)? {
                Some(row) => row.redeem(&transaction, secret, kind, next_salt)?,
                None => Redemption::Refused,
            };
            transaction.commit().map(|()| redemption)
        })
    }
}

impl Secret {
    fn find(db: &Connection, hash: &TokenHash, kind: SecretKind) -> rusqlite::Result<Option<Self>> {
        let mut query =
            db.prepare_cached("SELECT * FROM oauth WHERE hash = ? AND kind = ? AND expires > ?")?;
        let found = query.query_row(params![hash.0, name_of(kind), Timestamp::now()], |row| {
            Ok(Self {
                token: row.get("token")?,
                used: row.get("used")?,
                salt: row.get("salt")?,
                approval: json_column(row, "approval")?,
            })
        });
        found.optional()
    }

    fn insert(
        &self,
        db: &Connection,
        secret: &str,
        kind: SecretKind,
        lifetime: Duration,
    ) -> rusqlite::Result<()> {
        let values = params![
            TokenHash::of(secret).0,
            name_of(kind),
            self.token,
            Timestamp::after(lifetime),
            self.salt,
            to_json(&self.approval)?
        ];
        db.execute("INSERT INTO oauth VALUES (?, ?, ?, ?, NULL, ?, ?)", values)
            .map(drop)
    }

    /// Its jobs go on, since a replay is as a rule only another window of the same client.
    fn revoke_grant(&self, db: &Connection) -> rusqlite::Result<()> {
        db.execute("DELETE FROM oauth WHERE token = ?", [self.token])?;
        db.execute(
            "UPDATE tokens SET expires = ?, grant = json_set(grant, '$.replayed', json('true'))
             WHERE hash = ?",
            params![Timestamp::now(), self.token],
        )?;
        // Not at once, since its jobs on other hosts have no record here.
        let forget = format!(
            "DELETE FROM tokens WHERE grant ->> 'replayed' AND expires < ?
             AND NOT EXISTS (SELECT 1 FROM jobs WHERE owner = {OWNER})"
        );
        db.execute(&forget, [Timestamp::ago(REFRESH_LIFETIME)])
            .map(drop)
    }

    fn redeem(
        self,
        db: &Connection,
        secret: &str,
        kind: SecretKind,
        next_salt: [u8; 32],
    ) -> rusqlite::Result<Redemption> {
        let now = Timestamp::now();
        let end = Timestamp::after(REFRESH_LIFETIME);
        let name = format!("{}-{}", self.approval.label, hex::encode(&self.token[28..]));
        if kind == SecretKind::Code && self.used.is_none() {
            // It may have been revoked since the approval, or have passed to another grant.
            let take = "DELETE FROM tokens WHERE name = ? AND grant ->> 'replayed'";
            if let Some(earlier) = &self.approval.takes_over
                && db.execute(take, [earlier])? == 0
            {
                return Ok(Redemption::Refused);
            }
            let values = params![name, self.token, now, end, to_json(&self.approval.grant)?];
            db.execute("INSERT INTO tokens VALUES (?, ?, ?, ?, ?)", values)?;
        }
        if !db
            .prepare("SELECT 1 FROM tokens WHERE hash = ?")?
            .exists([self.token])?
        {
            return Ok(Redemption::Refused);
        }

        // They follow from the secret, so a retry gets the same ones though none is stored.
        let successor = |purpose| {
            as_secret(
                &Sha256::new_with_prefix(self.salt)
                    .chain_update(purpose)
                    .chain_update(secret)
                    .finalize(),
            )
        };
        let access = successor("access");
        let refresh = successor("refresh");
        match self.used {
            Some(time) if kind == SecretKind::Refresh && time >= Timestamp::ago(RETRY_TIME) => {}
            Some(_) => {
                self.revoke_grant(db)?;
                return Ok(Redemption::Reused(name));
            }
            None => {
                // It is kept, so that a reuse is recognised.
                db.execute(
                    "UPDATE oauth SET used = ?, expires = ? WHERE hash = ?",
                    params![now, end, TokenHash::of(secret).0],
                )?;
                db.execute(
                    "UPDATE tokens SET expires = ? WHERE hash = ?",
                    params![end, self.token],
                )?;
                let next = Self {
                    salt: next_salt,
                    ..self
                };
                next.insert(db, &access, SecretKind::Access, ACCESS_LIFETIME)?;
                next.insert(db, &refresh, SecretKind::Refresh, REFRESH_LIFETIME)?;
                let surplus =
                    "SELECT rowid FROM oauth WHERE token = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?";
                db.execute(
                    &format!("DELETE FROM oauth WHERE expires <= ? OR rowid IN ({surplus})"),
                    params![now, next.token, ROWS_A_GRANT],
                )?;
            }
        }
        Ok(Redemption::Tokens {
            name,
            access,
            refresh,
        })
    }
}
