//! A call's audit record: what it shows of the arguments, and when it is written.

use std::sync::Arc;
use std::time::Duration;

use cordon_policy::redact::{MARGIN_BYTES, Redactor};
use futures_util::future::BoxFuture;
use serde_json::{Map, Value};

use crate::api::text::abridged;
use crate::api::{AuditDetail, JobId, Result};
use crate::jobs::Jobs;
use crate::store::{AuditId, CallRecord, NewAudit};

/// How long an answer waits for its record to be completed. After that, the record follows.
const COMPLETION_TIMEOUT: Duration = Duration::from_millis(500);
/// How often a record is tried before it is given up, as on a disk that stays full.
const ATTEMPTS: usize = 30;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// What is left to do for a call's record.
pub enum Entry {
    Complete(CallRecord),
    /// A way out does not wait for its record.
    Queued(BoxFuture<'static, Result<AuditId>>, NewAudit),
}

/// Hands the record in at once.
pub fn open(jobs: &Jobs, record: NewAudit) -> impl Future<Output = Result<AuditId>> + use<> {
    let server = jobs.server;
    jobs.writer
        .submit(move |store| store.open_audit(server, &record))
}

/// Records the steps that are taken for one job, such as its calls to MCP servers.
pub struct Trail {
    pub(super) jobs: Arc<Jobs>,
    pub(super) redactor: Arc<Redactor>,
    pub(super) owner: String,
    pub(super) client: String,
    pub(super) job: JobId,
}

impl Trail {
    /// Comes before the step. `arguments` is an object.
    pub async fn open(&self, name: &str, arguments: &Value) -> Result<AuditId> {
        let arguments = arguments.as_object().cloned().unwrap_or_default();
        let record = NewAudit {
            owner: self.owner.clone(),
            client: self.client.clone(),
            tool: name.into(),
            arguments: for_audit(&arguments, &self.redactor),
        };
        open(&self.jobs, record).await
    }

    /// The record is completed even if this is not awaited.
    pub fn close(
        &self,
        step: AuditId,
        mut detail: AuditDetail,
    ) -> impl Future<Output = ()> + use<> {
        detail.job_id = Some(self.job);
        detail.message = detail.message.map(|text| shorten(&text, &self.redactor));
        let record = CallRecord::Stored(step);
        let stored = self
            .jobs
            .writer
            .submit(move |store| store.close_audit(&record, &detail));
        async {
            stored
                .await
                .unwrap_or_else(|error| tracing::error!("{error}"))
        }
    }
}

impl Entry {
    pub async fn complete(self, jobs: &Arc<Jobs>, detail: AuditDetail) {
        let own = Arc::clone(jobs);
        let write = jobs.tasks.spawn(async move {
            let opened = match self {
                Self::Complete(record) => record,
                Self::Queued(opened, record) => opened
                    .await
                    .map_or(CallRecord::Unwritten(record), CallRecord::Stored),
            };
            for _ in 0..ATTEMPTS {
                let opened = opened.clone();
                let detail = detail.clone();
                let stored = own
                    .writer
                    .submit(move |store| store.close_audit(&opened, &detail));
                let Err(error) = stored.await else { return };
                tracing::error!("{error}");
                if own
                    .stopping
                    .run_until_cancelled(tokio::time::sleep(RETRY_INTERVAL))
                    .await
                    .is_none()
                {
                    return;
                }
            }
        });
        let _ = tokio::time::timeout(COMPLETION_TIMEOUT, write).await;
    }
}

const AUDITED_STRING_BYTES: usize = 2000;

const AUDITED_BYTES: usize = 8000;

pub(super) fn for_audit(arguments: &Map<String, Value>, redactor: &Redactor) -> Value {
    fn bounded(value: &Value, redactor: &Redactor) -> Value {
        match value {
            Value::String(text) => shorten(text, redactor).into(),
            Value::Array(items) => items.iter().map(|item| bounded(item, redactor)).collect(),
            Value::Object(fields) => fields
                .iter()
                .map(|(key, field)| (shorten(key, redactor), bounded(field, redactor)))
                .collect(),
            other => other.clone(),
        }
    }
    let argument = |(name, value): (&String, &Value)| {
        let value = bounded(value, redactor);
        let json = value.to_string();
        (
            shorten(name, redactor),
            if json.len() > AUDITED_BYTES {
                abridged(&json, AUDITED_BYTES).into()
            } else {
                value
            },
        )
    };
    arguments.iter().take(16).map(argument).collect()
}

/// The start of `text`, redacted before it is cut: half a secret would no longer be recognised.
pub(super) fn shorten(text: &str, redactor: &Redactor) -> String {
    let end = text.floor_char_boundary(AUDITED_STRING_BYTES);
    let window = &text.as_bytes()[..text.len().min(end + MARGIN_BYTES)];
    let start = String::from_utf8_lossy(&redactor.part(window, 0..end)).into_owned();
    if end == text.len() {
        start
    } else {
        format!("{start}… ({} bytes)", text.len())
    }
}
