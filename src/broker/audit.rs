//! A call's audit record: what it shows of the arguments, and when it is written.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde_json::{Map, Value};

use crate::api::text::abridged;
use crate::api::{AuditDetail, Error, Result};
use crate::jobs::Jobs;
use crate::redact::{MARGIN_BYTES, Redactor};
use crate::store::{AuditId, NewAudit};

/// How long an answer waits for its record to be completed. After that, the record follows.
const COMPLETION_TIMEOUT: Duration = Duration::from_millis(500);
/// How often a record is tried before it is given up, as on a disk that stays full.
const ATTEMPTS: usize = 30;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// The record of a call that is under way.
pub enum Entry {
    Stored(AuditId),
    /// A way out does not wait for its record.
    Queued(BoxFuture<'static, Result<AuditId>>, NewAudit),
}

impl Entry {
    pub async fn open(jobs: &Jobs, record: NewAudit, is_way_out: bool) -> Result<Self> {
        let server = jobs.server;
        let own = record.clone();
        let opened = jobs
            .writer
            .submit(move |store| store.open_audit(server, &own));
        if is_way_out {
            return Ok(Self::Queued(opened.boxed(), record));
        }
        let refusal = |error: Error| {
            error.code.because(format_args!(
                "nothing was done, because the call can't be audited: {error}"
            ))
        };
        opened.await.map(Self::Stored).map_err(refusal)
    }

    pub async fn complete(self, jobs: &Arc<Jobs>, detail: AuditDetail) {
        let own = Arc::clone(jobs);
        let write = jobs.tasks.spawn(async move {
            let opened = match self {
                Self::Stored(id) => Ok(id),
                Self::Queued(opened, record) => opened.await.map_err(|_| record),
            };
            for _ in 0..ATTEMPTS {
                let opened = opened.clone();
                let detail = detail.clone();
                let stored = own.writer.submit(move |store| match opened {
                    Ok(id) => store.close_audit(id, &detail),
                    Err(record) => store.add_audit(&record, &detail),
                });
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
