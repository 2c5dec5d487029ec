//! Finds whose a bearer token is, and ends the work of one that has been revoked.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use secrecy::ExposeSecret;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::api::text::name_of;
use crate::api::{AuditDetail, Code, Result};
use crate::blocking::unblock;
use crate::broker::{Broker, Caller, CallerKind};
use crate::store::{NewAudit, Store, Token, TokenHash};

/// How long a refusal waits for its record.
const AUDIT_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Logins {
    broker: Arc<Broker>,
    /// The tokens that have been used here, each with the switch that ends its work.
    seen: Mutex<HashMap<String, CancellationToken>>,
    unrecorded_failures: AtomicU64,
}

enum Holder {
    /// With the hash of its row in the tokens.
    Known(Caller, TokenHash),
    /// With the token's name.
    Expired(String),
    Unknown,
}

impl Logins {
    pub fn new(broker: Arc<Broker>) -> Arc<Self> {
        Arc::new(Self {
            broker,
            seen: Mutex::default(),
            unrecorded_failures: AtomicU64::new(0),
        })
    }

    /// A failure is audited, and its code is `access_denied`.
    pub async fn authenticate(
        self: &Arc<Self>,
        presented: Option<&str>,
        peer: IpAddr,
    ) -> Result<(Caller, TokenHash)> {
        let this = Arc::clone(self);
        let holder = match presented.map(TokenHash::of) {
            Some(hash) => Some(unblock(move || this.identify(&hash)).await?),
            None => None,
        };
        let (client, reason) = match holder {
            Some(Holder::Known(caller, hash)) => return Ok((caller, hash)),
            Some(Holder::Expired(name)) => (name, "the token has expired"),
            Some(Holder::Unknown) => (String::new(), "the token is not known"),
            None => (String::new(), "the request has no bearer token"),
        };
        self.audit_failure(&client, reason, peer).await;
        Err(Code::AccessDenied.because(reason))
    }

    /// Whose a token is, if it is still good.
    pub async fn holder_of(self: &Arc<Self>, hash: TokenHash) -> Result<Option<Caller>> {
        let this = Arc::clone(self);
        Ok(match unblock(move || this.identify(&hash)).await? {
            Holder::Known(caller, _) => Some(caller),
            Holder::Expired(_) | Holder::Unknown => None,
        })
    }

    fn identify(&self, hash: &TokenHash) -> Result<Holder> {
        let settings = self.broker.settings();
        if settings
            .serve_token
            .as_ref()
            .is_some_and(|token| TokenHash::of(token.expose_secret()).matches(hash))
        {
            return Ok(Holder::Known(Caller::of_environment(), *hash));
        }
        let granted = match settings.config.http.resource() {
            Some(resource) => self.broker.store().behind_access_token(hash, &resource)?,
            None => None,
        };
        let hash = granted.as_ref().unwrap_or(hash);
        // Held from the look-up on, so that a revocation finds either no login or this one.
        let mut seen = self.seen.lock();
        Ok(
            match self
                .broker
                .store()
                .tokens()?
                .into_iter()
                .find(|token| token.hash.matches(hash))
            {
                Some(token) if token.has_expired() => Holder::Expired(token.name),
                Some(token) => {
                    let owner = token.owner();
                    let revoked = seen.entry(owner.clone()).or_default().clone();
                    Holder::Known(
                        Caller {
                            kind: CallerKind::Client,
                            owner,
                            name: token.name,
                            grant: token.grant,
                            revoked,
                        },
                        *hash,
                    )
                }
                None => Holder::Unknown,
            },
        )
    }

    /// Anyone can fail to log in, so a flood is recorded as a count and can't fill the disk.
    pub async fn audit_failure(&self, client: &str, reason: &str, peer: IpAddr) {
        if !self.broker.rates.admit_failed_login() {
            self.unrecorded_failures.fetch_add(1, Ordering::Relaxed);
            return;
        }
        tracing::warn!("refused a login from {peer}: {reason}");
        let mut arguments = json!({ "peer": peer });
        if let count @ 1.. = self.unrecorded_failures.swap(0, Ordering::Relaxed) {
            arguments["earlier_unrecorded"] = count.into();
        }
        let record = NewAudit {
            owner: String::new(),
            client: client.into(),
            tool: "login".into(),
            arguments,
        };
        let detail = AuditDetail {
            outcome: name_of(Code::AccessDenied),
            message: Some(reason.into()),
            ..AuditDetail::default()
        };
        let write = move |store: &Store| {
            store
                .add_audit(&record, &detail)
                .inspect_err(|error| tracing::error!("{error}"))
        };
        let _ = tokio::time::timeout(AUDIT_TIMEOUT, self.broker.jobs.writer.submit(write)).await;
    }

    /// Ties a caller that has logged in elsewhere to its token. This and the next can block.
    pub fn follow(&self, caller: &mut Caller) {
        if Token::is_owner(&caller.owner) {
            caller.revoked = self
                .seen
                .lock()
                .entry(caller.owner.clone())
                .or_default()
                .clone();
            self.end_revoked();
        }
    }

    pub fn end_revoked(&self) {
        let mut seen = self.seen.lock();
        match self.broker.store().tokens() {
            Ok(tokens) => {
                let revoked =
                    seen.extract_if(|owner, _| tokens.iter().all(|token| token.owner() != *owner));
                revoked.for_each(|(_, switch)| switch.cancel());
            }
            Err(error) => tracing::error!("{error}"),
        }
    }
}
