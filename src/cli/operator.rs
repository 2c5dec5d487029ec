//! A broker for one command of the operator's. Its calls take the same path as a client's, and are audited.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use nix::sys::signal::{Signal, raise};
use serde_json::Value;
use tokio::runtime::Runtime;
use tokio::sync::oneshot;

use crate::broker::{Broker, Call, Caller, Client, Job, Role, Settings, ToolSpec};
use crate::policy::{AccessLevel, Planned, Profile};
use crate::redact::Redacted;
use crate::sandbox::{Cgroups, Child, Exit, StartError};
use crate::wire::{Code, Context, JobId, Result, Run, State};

/// Dropping it ends its jobs.
pub struct Operator {
    pub broker: Arc<Broker>,
    runtime: Option<Runtime>,
}

/// A review job whose sandbox this process launches and attends itself.
pub struct Attended {
    operator: Operator,
    job: Job,
}

impl Operator {
    pub fn start(settings: Arc<Settings>, cgroups: Result<Cgroups>, role: Role) -> Result<Self> {
        let runtime = Runtime::new().cannot("start the event loop")?;
        let broker = runtime.block_on(async { Broker::start(settings, cgroups, role) })?;
        Ok(Self { broker, runtime: Some(runtime) })
    }

    pub fn block_on<T>(&self, work: impl Future<Output = T>) -> T {
        self.runtime.as_ref().expect("only the drop takes it").block_on(work)
    }

    /// `name` is what the audit log calls it. The outcome is not redacted.
    pub fn call<T, F>(&self, name: &str, arguments: Value, act: F) -> Result<T>
    where
        T: Send + 'static,
        F: for<'a> FnOnce(&'a mut Call) -> BoxFuture<'a, Result<T>>,
    {
        let spec = ToolSpec::new(name, AccessLevel::Exec, None);
        let (arguments, (sender, mut outcome)) =
            (arguments.as_object().cloned().unwrap_or_default(), oneshot::channel());
        self.block_on(self.broker.call(Client::unattended(Caller::operator().into()), &spec, arguments, |call, _| {
            act(call).map(|outcome| Redacted::reshaped(&sender.send(outcome?).is_ok())).boxed()
        }))?;
        outcome.try_recv().map_err(|error| Code::Internal.because(error))
    }

    /// Puts `planned` on a view: that of job `view`, or a new one.
    pub fn review(
        self,
        name: &str,
        summary: String,
        planned: Planned,
        profile: &Profile,
        view: Option<JobId>,
    ) -> Result<(Planned, Attended)> {
        let (arguments, profile) = (serde_json::json!({ "command": summary, "review": true }), profile.clone());
        let (planned, job) = self.call(name, arguments, |call| {
            async move { call.attend(planned, &profile, &summary, view).await }.boxed()
        })?;
        Ok((planned, Attended { operator: self, job }))
    }
}

impl Drop for Operator {
    fn drop(&mut self) {
        self.block_on(self.broker.shut_down());
        // A name look-up that hangs must not hold up the exit.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl Attended {
    /// Does `work`, which runs the command in `child`, and records how that went.
    pub fn run(
        self,
        child: &mut Child,
        work: impl AsyncFnOnce(&Child) -> Result<(Run, Exit), StartError>,
    ) -> Result<(Run, Exit), StartError> {
        let Self { operator, mut job } = self;
        operator.block_on(async {
            // `cordon job kill` has the effect of a signal to this process.
            let relay = async {
                while let Some(signal) = job.next_signal().await {
                    let _ = raise(if signal == Signal::SIGKILL { Signal::SIGTERM } else { signal });
                }
                std::future::pending().await
            };
            let outcome = tokio::select! { outcome = work(child) => outcome, never = relay => never };
            child.destroy();
            match outcome {
                Ok((run, exit)) => Ok((job.finish(run).await, exit)),
                Err(error) => {
                    job.finish(Run {
                        state: State::Killed,
                        notes: vec![format!("it did not start: {error}")],
                        ..Run::default()
                    })
                    .await;
                    Err(error)
                }
            }
        })
    }
}
