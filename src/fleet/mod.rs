//! Connections to the `cordon serve` of other machines. Their own profiles apply there.
//!
//! Each client gets its own connection to a host. So the far side keeps clients' jobs apart, and
//! ending the connection ends exactly that client's work.

mod link;

use std::collections::HashMap;
use std::sync::Arc;

use cordon_policy::config::{AccessLevel, Machine, Machines};
pub use link::Link;
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;

use crate::api::{Result, Span};

/// The experimental client capability that carries a [`Principal`].
pub const CAPABILITY: &str = "cordon/principal";

/// On whose behalf one cordon calls another. It can only narrow what that stdio client may do.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Principal {
    pub owner: String,
    pub name: String,
    pub access: AccessLevel,
    /// After this long without a message, the link counts as lost. One that is cut may never be
    /// closed.
    pub link_timeout: Span,
}

/// One attempt to connect, which all the calls that are waiting for it share.
type Attempt = Arc<OnceCell<Result<Arc<Link>>>>;

#[derive(Default)]
pub struct Fleet(Mutex<HashMap<(Machine, Principal), Attempt>>);

impl Fleet {
    /// The kept connection, or else a new one. It is closed when `revoked` fires.
    pub async fn link(
        &self,
        machine: &Machine,
        principal: &Principal,
        revoked: &CancellationToken,
    ) -> Result<Arc<Link>> {
        let open = || async {
            Link::open(machine, principal, revoked.child_token())
                .await
                .map(Arc::new)
        };
        if machine.per_call {
            return open().await;
        }
        let attempt = {
            let mut attempts = self.attempts();
            attempts.retain(|_, attempt| attempt.get().is_none_or(is_open));
            Arc::clone(
                attempts
                    .entry((machine.clone(), principal.clone()))
                    .or_default(),
            )
        };
        attempt.get_or_init(open).await.clone()
    }

    pub fn is_connected(&self, machine: &Machine) -> bool {
        self.attempts()
            .iter()
            .any(|((linked, _), attempt)| linked == machine && attempt.get().is_some_and(is_open))
    }

    /// Closes the connections to hosts that are no longer listed, since no client could end its
    /// jobs there.
    pub fn keep_only(&self, machines: &Machines) {
        self.attempts()
            .retain(|(machine, _), _| machines.0.contains_key(&machine.name));
    }

    /// Returns when every connection has ended.
    pub async fn close(&self) {
        let attempts: Vec<_> = self
            .attempts()
            .drain()
            .map(|(_, attempt)| attempt)
            .collect();
        futures_util::future::join_all(
            attempts
                .iter()
                .filter_map(|attempt| attempt.get())
                .flatten()
                .map(|link| link.close()),
        )
        .await;
    }

    fn attempts(&self) -> MutexGuard<'_, HashMap<(Machine, Principal), Attempt>> {
        self.0.lock()
    }
}

fn is_open(outcome: &Result<Arc<Link>>) -> bool {
    outcome.as_ref().is_ok_and(|link| link.is_open())
}
