//! The transfer URLs that have been handed out, and not yet used.

use std::collections::{HashMap, VecDeque};
use std::path::PathBuf;
use std::time::Duration;

use cordon_policy::redact::TOKEN_PREFIX;
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;
use tokio::time::Instant;

use crate::api::{Context, Result, Timestamp};
use crate::store::TokenHash;

const LIFETIME: Duration = Duration::from_secs(600);
/// Past this, a client's new URL ends its oldest.
const MAX_PER_OWNER: usize = 256;
const PARALLEL_TRANSFERS: usize = 16;

pub struct Transfers {
    by_owner: Mutex<HashMap<String, VecDeque<Issued>>>,
    /// Apart from those of file operations, since a transfer can take hours.
    pub slots: Semaphore,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    Download,
    Upload,
}

/// How a client has reached the server over HTTP.
#[derive(Clone)]
pub struct Route {
    /// Such as `https://vm.example.com:8911`.
    pub origin: String,
    pub token: TokenHash,
}

#[derive(Clone)]
pub struct Ticket {
    /// With its links resolved.
    pub path: PathBuf,
    pub direction: Direction,
    /// It must still be good when the URL is used.
    pub token: TokenHash,
}

struct Issued {
    secret: TokenHash,
    expires: Instant,
    ticket: Ticket,
}

impl Transfers {
    pub(super) fn new() -> Self {
        Self {
            by_owner: Mutex::default(),
            slots: Semaphore::new(PARALLEL_TRANSFERS),
        }
    }

    /// Returns the secret part of a URL, and when that expires.
    pub fn issue(&self, owner: &str, ticket: Ticket) -> Result<(String, Timestamp)> {
        let mut random = [0; 32];
        getrandom::fill(&mut random).cannot("get random bytes")?;
        // In the shape of a token, it is redacted from every log and record.
        let secret = format!("{TOKEN_PREFIX}{}", hex::encode(random));
        let mut all = self.by_owner.lock();
        let own = all.entry(owner.to_owned()).or_default();
        own.drain(..own.len().saturating_sub(MAX_PER_OWNER - 1));
        own.push_back(Issued {
            secret: TokenHash::of(&secret),
            expires: Instant::now() + LIFETIME,
            ticket,
        });
        Ok((secret, Timestamp::after(LIFETIME)))
    }

    /// Uses the ticket up, if it is for `direction`.
    pub fn redeem(&self, secret: &str, direction: Option<Direction>) -> Option<Ticket> {
        let secret = TokenHash::of(secret);
        self.by_owner.lock().values_mut().find_map(|own| {
            own.retain(|issued| issued.expires > Instant::now());
            let position = own
                .iter()
                .position(|issued| issued.secret.matches(&secret))?;
            let ticket = own[position].ticket.clone();
            if direction == Some(ticket.direction) {
                own.remove(position);
            }
            Some(ticket)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_url_lasts_for_ten_minutes() {
        let transfers = Transfers::new();
        let ticket = Ticket {
            path: "/file".into(),
            direction: Direction::Upload,
            token: TokenHash::of("token"),
        };
        let (secret, _) = transfers.issue("owner", ticket).unwrap();
        tokio::time::sleep(Duration::from_secs(599)).await;
        assert!(transfers.redeem(&secret, None).is_some());
        tokio::time::sleep(Duration::from_secs(2)).await;
        assert!(transfers.redeem(&secret, None).is_none());
    }
}
