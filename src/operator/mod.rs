//! What only the operator can do, at the shell or in the console. No MCP tool leads here.

mod allow;
pub mod edit;
pub mod requests;

use std::sync::Arc;

pub use allow::{Extent, allow, scope_of, scope_of_job};
use cordon_policy::config::AccessLevel;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde_json::Value;
use tokio::sync::oneshot;

use crate::api::text::name_of;
use crate::api::{AuditDetail, Code, Redacted, Result};
use crate::broker::{Answer, Broker, Call, Caller, Client, ToolSpec};
use crate::store::{NewAudit, Store};

/// What is no tool of a client's. `name` is what the audit log calls it.
pub fn action(name: &str) -> ToolSpec {
    // A server's `--access` limits its clients, and not its operator.
    ToolSpec::new(name, AccessLevel::None, None)
}

/// Takes the same path as a client's call, but asks for no consent. The outcome is not redacted.
pub async fn call<T, F>(
    broker: &Arc<Broker>,
    caller: Caller,
    spec: &ToolSpec,
    arguments: &Value,
    act: F,
) -> Result<T>
where
    T: Send + 'static,
    F: for<'a> FnOnce(&'a mut Call) -> BoxFuture<'a, Result<T>>,
{
    let arguments = arguments.as_object().cloned().unwrap_or_default();
    let (sender, mut outcome) = oneshot::channel();
    let client = Client {
        ask: Box::new(|_, _| std::future::ready(Answer::Yes).boxed()),
        ..Client::unattended(caller.into())
    };
    broker
        .call(client, spec, arguments, |call, _| {
            act(call)
                .map(|outcome| Redacted::reshaped(&sender.send(outcome?).is_ok()))
                .boxed()
        })
        .await?;
    outcome
        .try_recv()
        .map_err(|error| Code::Internal.because(error))
}

/// Audits a command that has acted without a broker.
pub fn record<T>(store: &Store, name: &str, arguments: &Value, outcome: &Result<T>) {
    record_as(Caller::operator(), store, name, arguments, outcome);
}

pub fn record_as<T>(
    caller: Caller,
    store: &Store,
    name: &str,
    arguments: &Value,
    outcome: &Result<T>,
) {
    let record = NewAudit {
        owner: caller.owner,
        client: caller.name,
        tool: name.into(),
        arguments: arguments.clone(),
    };
    let detail = AuditDetail {
        outcome: outcome
            .as_ref()
            .map_or_else(|error| name_of(error.code), |_| "ok".into()),
        message: outcome.as_ref().err().map(|error| error.message.clone()),
        ..AuditDetail::default()
    };
    if let Err(error) = store.add_audit(&record, &detail) {
        tracing::warn!("this is not in the audit log: {error}");
    }
}
