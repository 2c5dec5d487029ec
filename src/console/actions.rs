//! What the operator does in the console. Each is audited under the name of the command that does
//! the same.
//!
//! Each names what the page showed, and is refused if that is no longer there. So one that is sent
//! twice is done once.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use cordon_policy::config::{HostRule, Target};
use futures_util::FutureExt;
use nix::sys::signal::Signal;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::block_in_place;

use super::reply::Reply;
use crate::api::{self, CheckpointId, Code, DenialKind, JobId, RequestId, Result};
use crate::broker::{Broker, Call, Caller};
use crate::operator::{self, Extent, allow, requests, scope_of_job};
use crate::review::{Fingerprint, LISTED_CHANGES, ViewSet};
use crate::store::ControlMessage;
use crate::tools::{Landing, Selection, apply, restore, undo};

/// Held from finding a request until it is closed, so that a second answer finds none.
static ANSWERING: Mutex<()> = Mutex::new(());

#[derive(Deserialize)]
#[serde(tag = "action", deny_unknown_fields)]
enum Action {
    #[serde(rename = "job kill")]
    Kill { job_id: JobId },
    #[serde(rename = "request allow")]
    Allow {
        request_id: RequestId,
        target: String,
        /// Where the host is to be kept, if anywhere.
        always: Option<Extent>,
    },
    #[serde(rename = "request deny")]
    Deny {
        request_id: RequestId,
        target: String,
    },
    #[serde(rename = "allow")]
    AllowDenied {
        job_id: JobId,
        target: String,
        always: Extent,
    },
    #[serde(rename = "job apply")]
    Apply {
        job_id: JobId,
        shown: Fingerprint,
        paths: Option<Vec<String>>,
        #[serde(default)]
        merge: bool,
        branch: Option<String>,
    },
    #[serde(rename = "job undo")]
    Undo {
        job_id: JobId,
        shown: Fingerprint,
        #[serde(default)]
        paths: Vec<String>,
    },
    #[serde(rename = "checkpoint restore")]
    Restore {
        id: CheckpointId,
        shown: Fingerprint,
        paths: Vec<String>,
    },
    #[serde(rename = "job discard")]
    Discard { job_id: JobId, shown: Fingerprint },
    #[serde(rename = "token revoke")]
    Revoke { name: String, owner: String },
}

pub async fn act(State(broker): State<Arc<Broker>>, Json(mut arguments): Json<Value>) -> Reply {
    Reply::to_the_end(async move {
        let action = Action::deserialize(&arguments)
            .map_err(|error| Code::InvalidArgument.because(error))?;
        let name = arguments
            .as_object_mut()
            .and_then(|fields| fields.shift_remove("action"))
            .unwrap_or_default();
        let name = name.as_str().unwrap_or_default();
        operator::call(
            &broker,
            Caller::console(),
            &operator::action(name),
            &arguments,
            |call| action.perform(call).boxed(),
        )
        .await
    })
    .await
}

impl Action {
    async fn perform(self, call: &mut Call) -> Result<Value> {
        let history = call.history()?;
        let (store, settings) = (&Arc::clone(call.broker.store()), Arc::clone(&call.settings));
        let config = &settings.config;
        let mut find = |id, target: &str| {
            let open = requests::find(store, id)?;
            call.detail.job_id = Some(open.job_id);
            // The record has the target, and must tell the truth.
            Some(open)
                .filter(|open| open.request.target == target)
                .ok_or_else(|| Code::Conflict.because("that request is for another host"))
        };
        match self {
            Self::Kill { job_id } => match history.kill(job_id, Signal::SIGTERM).await?.state {
                api::State::Running => Err(Code::Busy
                    .because(format_args!(
                        "{job_id} has been told to end, but is still running"
                    ))
                    .fix("its server may be suspended; it ends when that goes on")),
                state => Ok(json!(state)),
            },
            Self::Allow {
                request_id,
                target,
                always,
            } => block_in_place(|| {
                let _turn = ANSWERING.lock();
                let open = find(request_id, &target)?;
                match always {
                    Some(extent) => open
                        .allow_always(extent, config, store)
                        .map(|_| Value::Null),
                    None => open.answer(store, ControlMessage::Allow).map(Value::from),
                }
            }),
            Self::Deny { request_id, target } => block_in_place(|| {
                let _turn = ANSWERING.lock();
                find(request_id, &target)?
                    .answer(store, ControlMessage::Deny)
                    .map(Value::from)
            }),
            Self::AllowDenied {
                job_id,
                target,
                always,
            } => block_in_place(|| {
                let job = history.record(job_id)?;
                let denial = job
                    .run
                    .denials
                    .iter()
                    .find(|it| it.kind == DenialKind::Network && it.target == target);
                let host = denial.and_then(|denial| Target::parse(&denial.target, 443).ok());
                let host = host.ok_or_else(|| {
                    Code::NotFound.because(format_args!("{job_id} was not refused that host"))
                })?;
                allow(
                    config,
                    store,
                    &scope_of_job(config, &job)?,
                    always,
                    &[HostRule::Exactly(host)],
                )
                .map(|_| Value::Null)
            }),
            Self::Apply {
                job_id,
                shown,
                paths,
                merge,
                branch,
            } => Ok(json!(
                apply(
                    call,
                    job_id,
                    Landing::new(paths, merge, branch, false)?,
                    Some(shown)
                )
                .await?
            )),
            Self::Undo {
                job_id,
                shown,
                paths,
            } => Ok(json!(undo(call, job_id, as_shown(shown, paths)).await?)),
            Self::Restore { id, shown, paths } => {
                Ok(json!(restore(call, id, as_shown(shown, paths))?))
            }
            Self::Discard { job_id, shown } => block_in_place(|| {
                Ok(json!(ViewSet::discard(
                    store,
                    history.view(job_id)?,
                    Some(&shown),
                    LISTED_CHANGES
                )?))
            }),
            Self::Revoke { name, owner } => {
                block_in_place(|| store.revoke_token(&name, Some(&owner)).map(Value::from))
            }
        }
    }
}

fn as_shown(shown: Fingerprint, paths: Vec<String>) -> Selection {
    Selection {
        paths,
        is_dry_run: false,
        shown: Some(shown),
    }
}
