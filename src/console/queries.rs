//! What the console reads. A page asks again every second, so none of this is audited.

use std::sync::Arc;

use axum::extract::{Path, Query, State};
use cordon_policy::config::Config;
use serde::Deserialize;
use serde_json::{Value, json};

use super::follow_up::conversation;
use super::reply::Reply;
use crate::api;
use crate::api::{CheckpointId, Cursor, JobId, Name, Result, Review, Stream};
use crate::blocking::unblock;
use crate::broker::Broker;
use crate::jobs::{History, PAGE_JOBS};
use crate::operator::requests::{self, OpenRequest};
use crate::operator::scope_of_job;
use crate::review::{Comparison, Part, ViewSet};
use crate::store::{AuditQuery, JobFilter, Token, Visible};
use crate::tools::{Viewer, find_checkpoint};

const PAGE_ROWS: usize = 50;
const PAGE_FILES: usize = 25;
const OUTPUT_BYTES: usize = 32 << 10;

/// The query in a page's address. Each page takes what it has a use for.
#[derive(Deserialize)]
pub struct Address {
    /// Text to search for.
    q: Option<String>,
    state: Option<api::State>,
    /// Paging: the last job or record of the page before, and the first file.
    before: Option<JobId>,
    below: Option<i64>,
    offset: Option<usize>,
    /// Where to start in a job's output. Default: near its end.
    stdout: Option<u64>,
    stderr: Option<u64>,
    file: Option<String>,
    line: Option<usize>,
    workspace: Option<String>,
    older: Option<CheckpointId>,
}

impl Address {
    fn part(&self) -> Part<'_> {
        match &self.file {
            Some(path) => Part::File {
                path,
                line: self.line.unwrap_or(0),
            },
            None => Part::Files {
                offset: self.offset.unwrap_or(0),
                count: PAGE_FILES,
            },
        }
    }
}

async fn read(
    broker: &Broker,
    read: impl FnOnce(&History) -> Result<Value> + Send + 'static,
) -> Reply {
    let redactor = Arc::clone(&broker.settings().redactor);
    Reply(
        History::of_client(&broker.jobs, Visible::default(), redactor)
            .read(read)
            .await,
    )
}

pub async fn requests(State(broker): State<Arc<Broker>>) -> Reply {
    let settings = broker.settings();
    read(&broker, move |history| {
        open_requests(history, &settings.config)
    })
    .await
}

fn open_requests(history: &History, config: &Config) -> Result<Value> {
    let with_scope = |open: &OpenRequest| {
        let mut fields = json!(open);
        fields["scope"] = json!(open.scope(config, &history.store).ok());
        fields
    };
    Ok(requests::list(&history.store)?
        .iter()
        .map(with_scope)
        .collect())
}

pub async fn jobs(State(broker): State<Arc<Broker>>, Query(address): Query<Address>) -> Reply {
    read(&broker, move |history| {
        let filter = JobFilter {
            state: address.state,
            text: address.q.map(|text| text.trim().to_owned()),
            before: address.before,
            ..JobFilter::default()
        };
        Ok(json!(history.list(&filter, 0, PAGE_ROWS)?))
    })
    .await
}

/// What is running, and what waits for the operator.
pub async fn current(State(broker): State<Arc<Broker>>) -> Reply {
    let settings = broker.settings();
    read(&broker, move |history| {
        let running = JobFilter {
            state: Some(api::State::Running),
            ..JobFilter::default()
        };
        let mut to_review = Vec::new();
        for view in history.store.views().filter(|view| history.store.review(*view) == Review::Pending) {
            let on_it = JobFilter {
                view: Some(view),
                ..JobFilter::default()
            };
            to_review.extend(history.list(&on_it, 0, 1)?.jobs);
        }
        to_review.retain(|job| job.state != api::State::Running);
        to_review.sort_by_key(|job| std::cmp::Reverse(job.started));
        Ok(json!({
            "running": history.list(&running, 0, PAGE_JOBS)?,
            "to_review": { "truncated": to_review.len() > PAGE_JOBS, "jobs": to_review[..to_review.len().min(PAGE_JOBS)] },
            "requests": open_requests(history, &settings.config)?,
        }))
    })
    .await
}

pub async fn job(
    State(broker): State<Arc<Broker>>,
    Path(id): Path<JobId>,
    Query(address): Query<Address>,
) -> Reply {
    let settings = broker.settings();
    read(&broker, move |history| {
        let record = history.record(id)?;
        // With a cursor, an agent that has ended has its steps too.
        let mut run =
            history.status_since(id, record.run.agent.as_ref().map(|_| Cursor::default()))?;
        run.stdout.clear();
        run.stderr.clear();
        let output = |stream, offset: Option<u64>| {
            let end = history.raw_output(id, stream)?.0.size();
            let offset = offset.unwrap_or(end.saturating_sub(OUTPUT_BYTES as u64));
            let page = history.output(id, stream, offset, OUTPUT_BYTES)?;
            let earlier = (offset > 0).then(|| offset.saturating_sub(OUTPUT_BYTES as u64));
            Result::<_>::Ok(json!({ "page": page, "earlier": earlier }))
        };
        let has_hosts = !run.denials.is_empty() || !run.requests.is_empty();
        Ok(json!({
            "scope": has_hosts.then(|| scope_of_job(&settings.config, &record).ok()),
            "run": run,
            "client": record.client,
            "tool": record.tool,
            "command": record.whole_command,
            "cwd": record.cwd.to_string_lossy(),
            "started": record.started,
            "has_changes": history.store.checkpoints_of(id)?.iter().any(|it| it.is_before_change()),
            "stdout": output(Stream::Stdout, address.stdout)?,
            "stderr": output(Stream::Stderr, address.stderr)?,
        }))
    })
    .await
}

pub async fn review(
    State(broker): State<Arc<Broker>>,
    Path(id): Path<JobId>,
    Query(address): Query<Address>,
) -> Reply {
    let sheet = async move {
        let store = Arc::clone(broker.store());
        let (conversation, job) = History::whole(&store)
            .read(move |history| {
                let job = history.record(id)?;
                Result::<_>::Ok((conversation(history, &job)?, job))
            })
            .await?;
        let view = job.require_view()?;
        broker.views().settle(view).await;
        let mut sheet =
            paged(&unblock(move || ViewSet::sheet(&store, view, address.part())).await?);
        sheet["command"] = job.command.into();
        sheet["conversation"] = json!(conversation);
        Ok(sheet)
    };
    Reply::to_the_end(sheet).await
}

/// What a plain job has changed.
pub async fn changes(
    State(broker): State<Arc<Broker>>,
    Path(id): Path<JobId>,
    Query(address): Query<Address>,
) -> Reply {
    Reply::to_the_end(unblock(move || {
        let history = History::whole(broker.store());
        let job = history.record(id)?;
        let comparison = Viewer::operator(&broker).compare_job(&job)?;
        let mut sheet = sheet_of(&comparison, &address, job.run.state == api::State::Running)?;
        sheet["conversation"] = json!(conversation(&history, &job)?);
        sheet["command"] = job.command.into();
        Ok(sheet)
    }))
    .await
}

pub async fn checkpoints(
    State(broker): State<Arc<Broker>>,
    Query(address): Query<Address>,
) -> Reply {
    read(&broker, move |history| {
        let workspace = address.workspace.map(|text| Name::from(text).0);
        let most = PAGE_ROWS as u32 + 1;
        let records = history
            .store
            .checkpoints(workspace.as_deref(), address.older, most)?;
        let page = Vec::from_iter(
            records
                .iter()
                .take(PAGE_ROWS)
                .map(|record| record.summary()),
        );
        Ok(json!({ "checkpoints": page, "truncated": records.len() > PAGE_ROWS }))
    })
    .await
}

/// What has changed since a checkpoint.
pub async fn checkpoint(
    State(broker): State<Arc<Broker>>,
    Path(id): Path<CheckpointId>,
    Query(address): Query<Address>,
) -> Reply {
    Reply::to_the_end(unblock(move || {
        let record = find_checkpoint(broker.store(), id)?;
        let mut sheet = sheet_of(
            &Viewer::operator(&broker).compare(&record, None)?,
            &address,
            false,
        )?;
        sheet["checkpoint"] = json!(record.summary());
        Ok(sheet)
    }))
    .await
}

fn sheet_of(comparison: &Comparison, address: &Address, is_running: bool) -> Result<Value> {
    let mut sheet = paged(&comparison.view.sheet_of(address.part(), is_running)?);
    sheet["notes"] = json!(comparison.notes);
    Ok(sheet)
}

fn paged(sheet: &impl serde::Serialize) -> Value {
    let mut sheet = json!(sheet);
    sheet["page_size"] = PAGE_FILES.into();
    sheet
}

pub async fn tokens(State(broker): State<Arc<Broker>>) -> Reply {
    read(&broker, |history| {
        let with_owner = |token: &Token| {
            let mut fields = json!(token);
            fields["owner"] = token.owner().into();
            fields
        };
        Ok(history.store.tokens()?.iter().map(with_owner).collect())
    })
    .await
}

pub async fn audit(State(broker): State<Arc<Broker>>, Query(address): Query<Address>) -> Reply {
    read(&broker, move |history| {
        let query = AuditQuery::Search {
            before: address.below.unwrap_or(i64::MAX),
            text: address.q.as_deref().unwrap_or_default().trim(),
        };
        let mut records = history.store.audit(query, PAGE_ROWS as u32 + 1)?;
        records.reverse();
        let truncated = records.len() > PAGE_ROWS;
        records.truncate(PAGE_ROWS);
        Ok(json!({ "records": records, "truncated": truncated }))
    })
    .await
}
