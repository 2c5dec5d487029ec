//! The one path of a call: record it, admit it, let the tool act, redact the result, complete the record.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde_json::{Map, Value};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::{Broker, Caller, History, Settings};
use crate::fileops::MARGIN_BYTES;
use crate::policy::{AccessLevel, Profile, Roots};
use crate::redact::{Redacted, Redactor};
use crate::store::{AuditId, AuditQuery, NewAudit, Visible};
use crate::wire::text::{abridged, name_of, printable};
use crate::wire::{AuditDetail, AuditRecord, Code, Error, Result, Span};

const AUDITED_STRING_BYTES: usize = 2000;
const AUDITED_BYTES: usize = 8000;

/// What the broker needs to know of a tool.
#[derive(Clone, Debug)]
pub struct ToolSpec {
    pub name: String,
    pub level: AccessLevel,
    /// The default profile, if the tool uses a sandbox.
    pub profile: Option<String>,
    /// What the client calls it, if that is a drop-in's name. Settings go by `name` even so.
    pub alias: Option<String>,
    /// Whether it ends work or frees space. Such a call goes on even if it can't be recorded first.
    pub is_way_out: bool,
}

/// The other end of a call, whatever the transport.
pub struct Client {
    pub caller: Arc<Caller>,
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

/// A call that has been recorded and admitted.
pub struct Call {
    pub(super) broker: Arc<Broker>,
    pub settings: Arc<Settings>,
    pub(super) client: Client,
    pub(super) tool: ToolSpec,
    pub(super) detail: AuditDetail,
    pub(super) audit: AuditId,
    /// A job has taken the audit record over, and completes it when it ends.
    pub(super) audit_delegated: bool,
    /// The tool that the person has agreed to.
    confirmed: Option<String>,
}

impl ToolSpec {
    pub fn new(name: &str, level: AccessLevel, profile: Option<&str>) -> Self {
        Self { name: name.to_owned(), level, profile: profile.map(String::from), alias: None, is_way_out: false }
    }
}

impl Client {
    /// One that never cancels, wants no progress and has nobody to ask.
    pub fn unattended(caller: Arc<Caller>) -> Self {
        let ask = Box::new(|_, _| std::future::ready(Answer::CannotAsk).boxed());
        Self { caller, cancel: CancellationToken::new(), progress: mpsc::channel(1).0, ask }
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
        let _in_progress = self.work.token();
        let settings = self.settings();
        let redactor = Arc::clone(&settings.redactor);
        let Caller { owner, name, .. } = &*client.caller;
        // Past the rate limit a record has no arguments, or a flood of refused calls could fill the disk.
        let within_rate = self.rates.admit(owner, &tool.name, &settings.config);
        let shown = if within_rate.is_ok() { for_audit(&arguments, &redactor) } else { Map::new().into() };
        let (owner, name) = (owner.clone(), name.clone());
        let called = tool.alias.as_ref().unwrap_or(&tool.name);
        let record = NewAudit { owner: &owner, client: &name, tool: called, arguments: &shown };
        let audit = match self.store.open_audit(self.id, &record) {
            Ok(audit) => audit,
            Err(_) if tool.is_way_out => AuditId::UNRECORDED,
            Err(error) => {
                return Err(error
                    .code
                    .because(format_args!("nothing was done, because the call can't be audited: {error}")));
            }
        };
        if audit.is_milestone() {
            self.checkpoint_now.notify_one();
        }

        let (broker, tool, detail) = (Arc::clone(self), tool.clone(), AuditDetail::default());
        let mut call = Call { broker, settings, client, tool, detail, audit, audit_delegated: false, confirmed: None };
        let mut outcome = without_panic(async {
            within_rate?;
            call.admit(&arguments).await?;
            act(&mut call, arguments).await
        })
        .await;

        if let Err(error) = &mut outcome {
            error.message = shorten(&error.message, &redactor);
        }
        call.complete_audit(&record, outcome.as_ref().err());
        outcome.map(Redacted::into_json)
    }
}

impl Call {
    async fn admit(&mut self, arguments: &Map<String, Value>) -> Result<()> {
        self.client.caller.may_use(&self.tool, &self.settings)?;
        if self.tool.profile.is_none() {
            let redactor = Arc::clone(&self.settings.redactor);
            self.confirm(|| format!("Arguments: {}", for_audit(arguments, &redactor))).await?;
        }
        Ok(())
    }

    /// Goes on as another tool, if the caller may use that. A drop-in's tool can take several of cordon's.
    pub async fn become_tool(&mut self, tool: &ToolSpec, arguments: &Map<String, Value>) -> Result<()> {
        self.tool = tool.clone();
        self.admit(arguments).await
    }

    /// Has the record say that the call was refused, though its result is no error.
    pub fn note_refusal(&mut self, error: &Error) {
        self.detail.outcome = name_of(error.code);
        self.detail.message = Some(shorten(&error.message, &self.settings.redactor));
    }

    fn complete_audit(mut self, record: &NewAudit<'_>, error: Option<&Error>) {
        if self.audit_delegated {
            return;
        }
        if self.detail.outcome.is_empty() {
            self.detail.outcome = error.map_or_else(|| "ok".into(), |error| name_of(error.code));
            self.detail.message = error.map(|error| error.message.clone());
        }
        let stored = match self.audit {
            AuditId::UNRECORDED => self.broker.store.add_audit(record, &self.detail),
            audit => self.broker.store.close_audit(audit, &self.detail),
        };
        if let Err(error) = stored {
            tracing::error!("{error}");
        }
    }

    /// The name of this call's profile: the tool's, or one that the config lets a caller ask for.
    pub(super) fn choose_profile<'a>(
        &mut self,
        settings: &'a Settings,
        requested: Option<&str>,
    ) -> Result<&'a Profile> {
        let own = settings.config.tool(&self.tool.name);
        let default = own.profile.as_ref().or(self.tool.profile.as_ref());
        let mut offered = default.into_iter().chain(&own.profiles).map(|name| name.trim());
        let chosen =
            offered.clone().find(|name| requested.is_none_or(|requested| name.eq_ignore_ascii_case(requested.trim())));
        let Some(name) = chosen else {
            let (requested, offered) = (requested.unwrap_or_default(), offered.by_ref().collect::<Vec<_>>().join(", "));
            let error = Code::NotAllowed
                .because(format_args!("the profile {requested:?} is not on offer; there is only: {offered}"));
            return Err(
                error.fix(format_args!("the operator can add it to `profiles` under [tools.{}]", self.tool.name))
            );
        };
        let profile = settings.profile(name)?;
        self.detail.profile = Some(profile.name.clone());
        Ok(profile)
    }

    /// Where the config says so, goes on only if the person agrees to what `describe` shows.
    pub(super) async fn confirm(&mut self, describe: impl FnOnce() -> String) -> Result<()> {
        let own = self.settings.config.tool(&self.tool.name);
        if !own.asks() || self.confirmed.as_ref() == Some(&self.tool.name) {
            return Ok(());
        }
        let profile = self.detail.profile.as_ref().map(|name| format!("Profile: {name}\n")).unwrap_or_default();
        let question = format!("Allow this call of {}?\n{profile}{}", self.tool.name, describe());
        // It is not redacted: it holds only what the client sent, and the person must see all of that.
        let question = printable(&question, true);
        let reason = match self.unless_cancelled((self.client.ask)(question, own.confirm_timeout.0)).await? {
            Answer::Yes => {
                self.confirmed = Some(self.tool.name.clone());
                return Ok(());
            }
            Answer::No => "the person said no".to_owned(),
            Answer::Silence => format!("no answer came within {}", own.confirm_timeout),
            Answer::CannotAsk => "this client can't ask (it lacks MCP elicitation)".to_owned(),
            Answer::Stale => "the answer that came with it was for another call".to_owned(),
            Answer::Later => {
                self.detail.outcome = "asked".into();
                "the answer is still to come".to_owned()
            }
        };
        Err(Code::Declined
            .because(format_args!("{} needs a person's consent, and {reason}; nothing was done", self.tool.name)))
    }

    /// Gives up on `work` when the client cancels or loses its token, or the server stops.
    pub(super) async fn unless_cancelled<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
        biased;
        error = self.cancellation() => Err(error),
        output = work => Ok(output),
        }
    }

    pub(super) async fn cancellation(&self) -> Error {
        tokio::select! {
        biased;
        () = self.client.cancel.cancelled() => Code::Unavailable.because("the call was cancelled"),
        () = self.client.caller.revoked.cancelled() => Code::AccessDenied.because("this token has been revoked"),
        () = self.broker.stopping.cancelled() => Code::Unavailable.because("the server is stopping"),
        }
    }

    pub(super) fn roots(&self) -> Result<Roots> {
        self.client.caller.roots(&self.settings)
    }

    /// How long the call waits for a job: `requested`, or the config's default.
    pub fn patience(&self, requested: Option<Span>) -> Duration {
        requested.unwrap_or(self.settings.config.jobs.wait).0
    }

    /// The jobs that this caller may see.
    pub fn history(&self) -> Result<History<'_>> {
        let caller = &self.client.caller;
        let roots = caller.grant.all_jobs.then(|| self.roots()).transpose()?;
        let roots = roots.iter().flat_map(Roots::iter).map(|root| root.path.clone()).collect();
        Ok(History::of_call(self, Visible { owner: (!caller.is_operator()).then_some(&caller.owner), roots }))
    }

    pub fn own_audit_records(&self, limit: u32) -> Result<Vec<AuditRecord>> {
        self.broker.store.audit(AuditQuery::Latest { owner: &self.client.caller.owner }, limit)
    }
}

/// rmcp would leave a call whose handler panics without any reply.
async fn without_panic<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    AssertUnwindSafe(work).catch_unwind().await.unwrap_or_else(|_| {
        Err(Code::Internal
            .because("cordon hit a bug in this call, and goes on serving")
            .fix("report it with the server's log"))
    })
}

fn for_audit(arguments: &Map<String, Value>, redactor: &Redactor) -> Value {
    fn bounded(value: &Value, redactor: &Redactor) -> Value {
        match value {
            Value::String(text) => shorten(text, redactor).into(),
            Value::Array(items) => items.iter().map(|item| bounded(item, redactor)).collect(),
            Value::Object(fields) => {
                fields.iter().map(|(key, field)| (shorten(key, redactor), bounded(field, redactor))).collect()
            }
            other => other.clone(),
        }
    }
    let argument = |(name, value): (&String, &Value)| {
        let value = bounded(value, redactor);
        let json = value.to_string();
        (
            shorten(name, redactor),
            if json.len() > AUDITED_BYTES { abridged(&json, AUDITED_BYTES).into() } else { value },
        )
    };
    arguments.iter().take(16).map(argument).collect()
}

/// The start of `text`, redacted before it is cut: half a secret would no longer be recognised.
pub(super) fn shorten(text: &str, redactor: &Redactor) -> String {
    let end = text.floor_char_boundary(AUDITED_STRING_BYTES);
    let window = &text.as_bytes()[..text.len().min(end + MARGIN_BYTES)];
    let start = String::from_utf8_lossy(&redactor.part(window, 0..end)).into_owned();
    if end == text.len() { start } else { format!("{start}… ({} bytes)", text.len()) }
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
