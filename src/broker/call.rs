//! The one path of a call: record it, admit it, let the tool act, redact the result, complete the
//! record.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use cordon_policy::config::{AccessLevel, Profile, Roots, Settings, file};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde_json::{Map, Value};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::audit::{self, Entry, Trail, for_audit, shorten};
use super::caller::{CallerKind, ToolSpec, switched_off};
use super::{Broker, Caller, Route};
use crate::api::text::name_of;
use crate::api::{AuditDetail, Code, Error, JobId, Redacted, Result, Span};
use crate::jobs::History;
use crate::store::{AuditId, CallRecord, NewAudit, Visible};

/// The other end of a call, whatever the transport.
pub struct Client {
    pub caller: Arc<Caller>,
    /// Absent on stdio.
    pub route: Option<Route>,
    /// Fires when the client cancels or goes away.
    pub cancel: CancellationToken,
    /// Takes a line about each step of the work.
    pub progress: mpsc::Sender<String>,
    /// Puts a question to the person behind the client, who has this long to answer.
    pub ask: Box<dyn Fn(String, Duration) -> BoxFuture<'static, Answer> + Send + Sync>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Answer {
    Yes,
    No,
    Silence,
    CannotAsk,
    /// The answer was given to another question, or has been used.
    Stale,
    /// The question goes back as the call's result, and the answer comes with a new call.
    Later,
}

/// A call that has been admitted.
pub struct Call {
    pub broker: Arc<Broker>,
    pub settings: Arc<Settings>,
    pub client: Client,
    pub(super) tool: ToolSpec,
    /// The tools whose work it does, and whose settings hold too.
    obeyed: Vec<String>,
    /// What its audit record is to say.
    pub detail: AuditDetail,
    /// The call's record, unless a job has taken that over to complete it when it ends.
    pub audit: Option<CallRecord>,
    /// The tool that the person has agreed to.
    pub(super) confirmed: Option<String>,
}

impl Client {
    /// One that never cancels, wants no progress and has nobody to ask.
    pub fn unattended(caller: Arc<Caller>) -> Self {
        let ask = Box::new(|_, _| std::future::ready(Answer::CannotAsk).boxed());
        Self {
            caller,
            route: None,
            cancel: CancellationToken::new(),
            progress: mpsc::channel(1).0,
            ask,
        }
    }
}

impl Broker {
    pub async fn call<F>(
        self: &Arc<Self>,
        client: Client,
        tool: &ToolSpec,
        arguments: Map<String, Value>,
        act: F,
    ) -> Result<Value>
    where
        F: for<'a> FnOnce(&'a mut Call, Map<String, Value>) -> BoxFuture<'a, Result<Redacted>>,
    {
        let _in_progress = self.jobs.tasks.token();
        let settings = self.settings();
        let redactor = Arc::clone(&settings.redactor);
        let caller = &client.caller;

        // Past the rate limit a record has no arguments, or a flood of refused calls could fill the
        // disk.
        let within_rate = self
            .rates
            .admit(&caller.owner, &tool.name, &settings.config);
        let record = NewAudit {
            owner: caller.owner.clone(),
            client: caller.name.clone(),
            tool: tool.alias.as_ref().unwrap_or(&tool.name).clone(),
            arguments: if within_rate.is_ok() {
                for_audit(&arguments, &redactor)
            } else {
                Map::new().into()
            },
        };
        let (queued, audit) = match tool.is_way_out {
            true => (
                Some(Entry::Queued(
                    audit::open(&self.jobs, record.clone()).boxed(),
                    record,
                )),
                None,
            ),
            false => (None, Some(CallRecord::Unwritten(record))),
        };

        let mut call = Call {
            broker: Arc::clone(self),
            settings,
            client,
            tool: tool.clone(),
            obeyed: Vec::new(),
            detail: AuditDetail::default(),
            audit,
            confirmed: None,
        };
        if !tool.is_recorded_with_job {
            call.record().await?;
        }
        let mut outcome = without_panic(async {
            within_rate?;
            call.admit(&arguments).await?;
            act(&mut call, arguments).await
        })
        .await;

        if let Err(error) = &mut outcome {
            error.message = shorten(&error.message, &redactor);
        }
        if let Some(entry) = queued.or(call.audit.map(Entry::Complete)) {
            let mut detail = call.detail;
            if detail.outcome.is_empty() {
                detail.outcome = outcome
                    .as_ref()
                    .map_or_else(|error| name_of(error.code), |_| "ok".into());
                let cause = outcome.as_ref().err().map(|error| error.message.clone());
                detail.message = cause.or(detail.message);
            }
            entry.complete(&self.jobs, detail).await;
        }
        outcome.map(Redacted::into_json)
    }
}

impl Call {
    pub fn tool(&self) -> &ToolSpec {
        &self.tool
    }

    /// Makes sure that its record is stored. That comes before it acts, or waits for anything.
    pub async fn record(&mut self) -> Result<()> {
        if let Some(CallRecord::Unwritten(record)) = &self.audit {
            let opened = audit::open(&self.broker.jobs, record.clone()).await;
            self.audit = Some(CallRecord::Stored(opened.map_err(Self::unaudited)?));
        }
        Ok(())
    }

    /// Adds a record of something that it has done for `job`, and that counts by itself.
    pub async fn record_step(&self, name: &str, job: JobId, arguments: &Value) -> Result<()> {
        let trail = self.trail(job);
        let step = trail.open(name, arguments).await.map_err(Self::unaudited)?;
        trail.close(step, AuditDetail::with_outcome("ok")).await;
        Ok(())
    }

    /// For what is done on behalf of this call's job, while that runs.
    pub fn trail(&self, job: JobId) -> Trail {
        let caller = &self.client.caller;
        Trail {
            jobs: Arc::clone(&self.broker.jobs),
            redactor: Arc::clone(&self.settings.redactor),
            owner: caller.owner.clone(),
            client: caller.name.clone(),
            job,
        }
    }

    /// Goes on with a call that another process has recorded, and has had confirmed.
    pub fn take_over(&mut self, audit: AuditId) {
        self.audit = Some(CallRecord::Stored(audit));
        self.confirmed = Some(self.tool.name.clone());
    }

    pub fn unaudited(cause: Error) -> Error {
        cause.code.because(format_args!(
            "nothing was done, because the call can't be audited: {cause}"
        ))
    }

    /// The jobs that this caller may see.
    pub fn history(&self) -> Result<History> {
        let caller = &self.client.caller;
        let roots = caller.grant.all_jobs.then(|| self.roots()).transpose()?;
        let visible = Visible {
            owner: (caller.kind == CallerKind::Client).then(|| caller.owner.clone()),
            roots: roots
                .iter()
                .flat_map(Roots::iter)
                .map(|root| root.path.clone())
                .collect(),
        };
        Ok(History::of_client(
            &self.broker.jobs,
            visible,
            Arc::clone(&self.settings.redactor),
        ))
    }

    /// `text` as a record may hold it: redacted, and cut short if it is long.
    pub fn for_record(&self, text: &str) -> String {
        shorten(text, &self.settings.redactor)
    }

    async fn admit(&mut self, arguments: &Map<String, Value>) -> Result<()> {
        self.client.caller.may_use(&self.tool, &self.settings)?;
        // Other tools ask later, when they can show where and how they will run.
        if self.tool.profile.is_none() && self.tool.stands_for.is_empty() {
            let redactor = Arc::clone(&self.settings.redactor);
            self.confirm(|| format!("Arguments: {}", for_audit(arguments, &redactor)))
                .await?;
        }
        Ok(())
    }

    /// Goes on as another tool, if the caller may use that. A drop-in's tool can take several of
    /// cordon's.
    pub async fn become_tool(
        &mut self,
        tool: &ToolSpec,
        arguments: &Map<String, Value>,
    ) -> Result<()> {
        self.tool = tool.clone();
        self.admit(arguments).await
    }

    /// Holds this call to the operator's settings for `tool` as well. So a new tool opens nothing
    /// that has been closed.
    pub fn obey(&mut self, tool: &str) -> Result<()> {
        let config = &self.settings.config;
        if !config.tool(tool).enabled {
            return Err(switched_off(tool));
        }
        self.obeyed.push(tool.to_owned());
        self.broker
            .rates
            .admit_again(&self.client.caller.owner, tool, config)
    }

    /// For a call that needs more than its tool always does.
    pub fn require(&mut self, level: AccessLevel) -> Result<()> {
        self.tool.level = level;
        self.client.caller.may_use(&self.tool, &self.settings)
    }

    pub(super) fn tool_settings(&self) -> file::Tool {
        let mut own = self.settings.config.tool(&self.tool.name);
        for obeyed in self
            .obeyed
            .iter()
            .map(|name| self.settings.config.tool(name))
        {
            if obeyed.asks() {
                own.confirm = obeyed.confirm;
                own.confirm_timeout = obeyed.confirm_timeout;
            }
            own.profile = own.profile.or(obeyed.profile);
        }
        own
    }

    /// Has the record say that the call was refused, though its result is no error.
    pub fn note_refusal(&mut self, error: &Error) {
        self.detail.outcome = name_of(error.code);
        self.detail.message = Some(shorten(&error.message, &self.settings.redactor));
    }

    /// This call's profile: the tool's, or one that the config lets a caller ask for.
    pub fn choose_profile(&mut self, requested: Option<&str>) -> Result<Arc<Profile>> {
        let settings = &self.settings;
        let own = self.tool_settings();
        let default = own.profile.as_ref().or(self.tool.profile.as_ref());
        let mut offered = default
            .into_iter()
            .chain(&own.profiles)
            .map(|name| name.trim());
        let chosen = offered.clone().find(|name| {
            requested.is_none_or(|requested| name.eq_ignore_ascii_case(requested.trim()))
        });
        let Some(name) = chosen else {
            let requested = requested.unwrap_or_default();
            let offered = offered.by_ref().collect::<Vec<_>>().join(", ");
            let error = Code::NotAllowed.because(format_args!(
                "the profile {requested:?} is not on offer; there is only: {offered}"
            ));
            return Err(error.fix(format_args!(
                "the operator can add it to `profiles` under [tools.{}]",
                self.tool.name
            )));
        };
        let profile = settings.profile(name)?;
        self.detail.profile = Some(profile.name.clone());
        Ok(Arc::clone(profile))
    }

    /// Gives up on `work` when the client cancels or loses its token, or the server stops.
    pub async fn unless_cancelled<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
        biased;
        error = self.cancellation() => Err(error),
        output = work => Ok(output),
        }
    }

    pub async fn cancellation(&self) -> Error {
        tokio::select! {
        biased;
        () = self.client.cancel.cancelled() => Code::Unavailable.because("the call was cancelled"),
        () = self.client.caller.revoked.cancelled() => Code::AccessDenied.because("this token has been revoked"),
        () = self.broker.jobs.stopping.cancelled() => Code::Unavailable.because("the server is stopping"),
        }
    }

    pub fn roots(&self) -> Result<Roots> {
        self.client.caller.roots(&self.settings)
    }

    /// How long the call waits for a job: `requested`, or the config's default.
    pub fn wait_time(&self, requested: Option<Span>) -> Duration {
        requested.unwrap_or(self.settings.config.jobs.wait).0
    }
}

/// rmcp would leave a call whose handler panics without any reply.
async fn without_panic<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    AssertUnwindSafe(work)
        .catch_unwind()
        .await
        .unwrap_or_else(|_| {
            Err(Code::Internal
                .because("cordon hit a bug in this call, and goes on serving")
                .fix("report it with the server's log"))
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_panic_in_a_tool_becomes_an_error() {
        let outcome: Result<()> = without_panic(async { panic!("a bug") }).await;
        assert_eq!(outcome.unwrap_err().code, Code::Internal);
    }
}
