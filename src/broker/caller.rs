//! Who is calling, and what that client may do.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use secrecy::ExposeSecret;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::{Broker, Settings, ToolSpec, lock};
use crate::fleet::Principal;
use crate::policy::{AccessLevel, Roots};
use crate::store::{Grant, NewAudit, Store, TokenHash};
use crate::wire::text::abridged;
use crate::wire::{AuditDetail, Code, Result};

const OPERATOR: &str = "cli";

#[derive(Clone, Debug)]
pub struct Caller {
    /// Whom its jobs and records belong to.
    pub owner: String,
    pub name: String,
    pub grant: Grant,
    pub revoked: CancellationToken,
}

/// The tokens that have been used here, each with the switch that ends its work.
#[derive(Default)]
pub struct Logins {
    seen: Mutex<HashMap<String, CancellationToken>>,
    unrecorded_failures: AtomicU64,
}

impl Caller {
    /// The names of the callers that have no stored token. No token may take one.
    pub const RESERVED_NAMES: [&str; 3] = ["stdio", OPERATOR, "environment"];

    /// stdio servers with the same roots are one owner, so jobs are found again after a restart.
    pub fn stdio(settings: &Settings) -> Self {
        let roots: Vec<_> = settings.roots.iter().map(|root| root.path.to_string_lossy()).collect();
        Self { owner: format!("stdio:{}", roots.join(":")), ..Self::without_token("stdio") }
    }

    /// This stdio client, when it is another cordon that calls for one of its own clients.
    pub fn acting_for(&self, principal: &Principal) -> Self {
        let grant = Grant { access: self.grant.access.min(principal.access), ..self.grant.clone() };
        Self {
            owner: format!("{}#{}", self.owner, principal.owner),
            name: format!("{}:{}", self.name, abridged(&principal.name, 64)),
            grant,
            ..self.clone()
        }
    }

    /// Whoever runs cordon's own commands.
    pub fn operator() -> Self {
        Self::without_token(OPERATOR)
    }

    pub fn is_operator(&self) -> bool {
        self.owner == OPERATOR
    }

    fn without_token(name: &str) -> Self {
        Self {
            owner: name.to_owned(),
            name: name.to_owned(),
            grant: Grant::whole(AccessLevel::Exec),
            revoked: CancellationToken::new(),
        }
    }

    pub fn may_use(&self, tool: &ToolSpec, settings: &Settings) -> Result<()> {
        let (name, tools, access) = (&tool.name, &self.grant.tools, self.grant.access.min(settings.max_access));
        if self.revoked.is_cancelled() {
            Err(Code::AccessDenied.because("this token has been revoked"))
        } else if !settings.config.tool(name).enabled {
            Err(Code::NotAllowed.because(format_args!("the operator has switched {name} off")).fix("use another tool"))
        } else if access < tool.level {
            let error = format!("{name} needs the level {}, and this client has {access}", tool.level);
            Err(Code::AccessDenied.because(error).fix(format_args!("ask the operator for `--access {}`", tool.level)))
        } else if !tools.is_empty() && !tools.contains(name) {
            let error = format!("this token may use only {}", tools.join(", "));
            Err(Code::AccessDenied.because(error).fix(format_args!("ask the operator for one with `--tool {name}`")))
        } else {
            Ok(())
        }
    }

    pub fn roots(&self, settings: &Settings) -> Result<Roots> {
        if self.grant.roots.is_empty() {
            return Ok(settings.roots.clone());
        }
        settings.roots.narrowed(&self.grant.roots, &settings.account).ok_or_else(|| {
            Code::AccessDenied
                .because("none of this token's roots is a folder within the server's")
                .fix("ask the operator for a new token")
        })
    }
}

impl Broker {
    /// Finds whose token this is. A failure is audited, and its code is `access_denied`.
    pub fn authenticate(&self, presented: Option<&str>, peer: IpAddr) -> Result<Caller> {
        let (client, reason) = match presented.map(|token| self.identify(&TokenHash::of(token))).transpose()? {
            Some(Ok(caller)) => return Ok(caller),
            Some(Err(Some(name))) => (name, "the token has expired"),
            Some(Err(None)) => (String::new(), "the token is not known"),
            None => (String::new(), "the request has no bearer token"),
        };
        self.audit_failed_login(&client, reason, peer);
        Err(Code::AccessDenied.because(reason))
    }

    /// The inner error holds the token's name if it is one that has expired.
    fn identify(&self, hash: &TokenHash) -> Result<Result<Caller, Option<String>>> {
        if self.settings().serve_token.as_ref().is_some_and(|token| TokenHash::of(token.expose_secret()).matches(hash))
        {
            return Ok(Ok(Caller::without_token("environment")));
        }
        // Held from the look-up on, so that a revocation finds either no login or this one.
        let mut seen = lock(&self.logins.seen);
        Ok(match self.store.tokens()?.into_iter().find(|token| token.hash.matches(hash)) {
            Some(token) if token.has_expired() => Err(Some(token.name)),
            Some(token) => {
                let revoked = seen.entry(token.owner()).or_default().clone();
                Ok(Caller { owner: token.owner(), name: token.name, grant: token.grant, revoked })
            }
            None => Err(None),
        })
    }

    /// Anyone can fail to log in, so a flood is recorded as a count and can't fill the disk.
    pub fn audit_failed_login(&self, client: &str, reason: &str, peer: IpAddr) {
        let unrecorded = &self.logins.unrecorded_failures;
        if !self.rates.admit_failed_login() {
            unrecorded.fetch_add(1, Ordering::Relaxed);
            return;
        }
        tracing::warn!("refused a login from {peer}: {reason}");
        let mut arguments = json!({ "peer": peer });
        if let count @ 1.. = unrecorded.swap(0, Ordering::Relaxed) {
            arguments["earlier_unrecorded"] = count.into();
        }
        let detail =
            AuditDetail { outcome: "access_denied".into(), message: Some(reason.into()), ..AuditDetail::default() };
        if let Err(error) =
            self.store.add_audit(&NewAudit { owner: "", client, tool: "login", arguments: &arguments }, &detail)
        {
            tracing::error!("{error}");
        }
    }
}

impl Logins {
    pub fn end_revoked(&self, store: &Store) {
        let mut seen = lock(&self.seen);
        match store.tokens() {
            Ok(tokens) => {
                let revoked = seen.extract_if(|owner, _| tokens.iter().all(|token| token.owner() != *owner));
                revoked.for_each(|(_, switch)| switch.cancel());
            }
            Err(error) => tracing::error!("{error}"),
        }
    }
}
