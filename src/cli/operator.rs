//! A broker for one command of the operator's. Its calls take the same path as a client's, and are
//! audited.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde_json::Value;
use tokio::runtime::Runtime;
use tokio::sync::oneshot;

use super::print;
use crate::broker::{Broker, Call, Caller, Client, ToolSpec};
use crate::config::{AccessLevel, Settings};
use crate::redact::Redacted;
use crate::sandbox::Cgroups;
use crate::server::{Instance, Role};
use crate::store::{NewAudit, Store};
use crate::wire::text::name_of;
use crate::wire::{AuditDetail, Code, Context, Result};

/// Dropping it ends its jobs.
pub struct Operator {
    instance: Arc<Instance>,
    runtime: Option<Runtime>,
}

impl Operator {
    pub fn start(settings: Arc<Settings>, cgroups: Result<Cgroups>, role: Role) -> Result<Self> {
        let runtime = Runtime::new().cannot("start the event loop")?;
        let instance = runtime.block_on(async { Instance::start(settings, cgroups, role) })?;
        Ok(Self {
            instance,
            runtime: Some(runtime),
        })
    }

    pub fn broker(&self) -> &Arc<Broker> {
        &self.instance.broker
    }

    pub fn block_on<T>(&self, work: impl Future<Output = T>) -> T {
        self.runtime
            .as_ref()
            .expect("only the drop takes it")
            .block_on(work)
    }

    /// `name` is what the audit log calls it. The outcome is not redacted.
    pub fn call<T, F>(&self, name: &str, arguments: Value, act: F) -> Result<T>
    where
        T: Send + 'static,
        F: for<'a> FnOnce(&'a mut Call) -> BoxFuture<'a, Result<T>>,
    {
        let spec = ToolSpec::new(name, AccessLevel::Exec, None);
        let client = Client::unattended(Caller::operator().into());
        let arguments = arguments.as_object().cloned().unwrap_or_default();
        let (sender, mut outcome) = oneshot::channel();
        self.block_on(self.broker().call(client, &spec, arguments, |call, _| {
            act(call)
                .map(|outcome| Redacted::reshaped(&sender.send(outcome?).is_ok()))
                .boxed()
        }))?;
        outcome
            .try_recv()
            .map_err(|error| Code::Internal.because(error))
    }
}

impl Drop for Operator {
    fn drop(&mut self) {
        self.block_on(self.instance.shut_down());
        // A name look-up that hangs must not hold up the exit.
        self.runtime
            .take()
            .into_iter()
            .for_each(Runtime::shutdown_background);
    }
}

/// Audits a command that has acted without a broker.
pub fn record<T>(store: &Store, name: &str, arguments: &Value, outcome: &Result<T>) {
    let caller = Caller::operator();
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
        print::remark(format_args!("this is not in the audit log: {error}"));
    }
}
