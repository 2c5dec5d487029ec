//! The operator's side of `ask`: finding what the jobs of any server wait for, and answering.

use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, Instant};

use cordon_policy::config::{AllowScope, Config, HostRule, Target};
use serde::Serialize;

use super::allow::{Extent, allow, scope_of_job};
use crate::api::{Code, Context, HostRequest, JobId, RequestId, Result};
use crate::store::{ControlMessage, ServerId, Store};

/// A job's record follows what its server knows within about this long.
const RECORD_LAG: Duration = Duration::from_millis(500);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Serialize)]
pub struct OpenRequest {
    #[serde(flatten)]
    pub request: HostRequest,
    pub job_id: JobId,
    pub client: String,
    pub profile: String,
    pub command: String,
    #[serde(skip)]
    server: Option<ServerId>,
}

/// The oldest job's first.
pub fn list(store: &Store) -> Result<Vec<OpenRequest>> {
    let mut open = Vec::new();
    for job in store.running_jobs()? {
        open.extend(job.run.requests.into_iter().map(|request| OpenRequest {
            request,
            job_id: job.id,
            client: job.client.clone(),
            profile: job.run.sandbox.profile.clone(),
            command: job.command.clone(),
            server: job.server,
        }));
    }
    Ok(open)
}

pub fn find(store: &Store, id: RequestId) -> Result<OpenRequest> {
    wait_for(store, id, RECORD_LAG, Option::is_some)?.ok_or_else(|| {
        Code::NotFound
            .because(format_args!(
                "no job waits for {id}; it may have been answered, or have expired"
            ))
            .fix("see `cordon request list`, or allow the host with `cordon allow`")
    })
}

impl OpenRequest {
    pub fn scope(&self, config: &Config, store: &Store) -> Result<AllowScope> {
        let job = store.job(self.job_id)?;
        scope_of_job(
            config,
            &job.ok_or_else(|| Code::NotFound.because("its job has gone"))?,
        )
    }

    /// Also adds the host to the job's projects or profile, and returns that file.
    pub fn allow_always(&self, extent: Extent, config: &Config, store: &Store) -> Result<PathBuf> {
        let target = Target::parse(&self.request.target, 443)
            .map_err(|error| Code::InvalidArgument.because(error))?;
        // First, so that the request stays open if the file can't be changed.
        let (file, _) = allow(
            config,
            store,
            &self.scope(config, store)?,
            extent,
            &[HostRule::Exactly(target)],
        )?;
        self.answer(store, ControlMessage::Allow).map(|()| file)
    }

    /// Returns when the job has the answer.
    pub fn answer(&self, store: &Store, message: fn(RequestId) -> ControlMessage) -> Result<()> {
        let id = self.request.request_id;
        let step = format_args!("reach the server that runs {}", self.job_id);
        if let Some(server) = self.server {
            store.notify(server, message(id)).cannot(step)?;
        }
        match wait_for(store, id, ANSWER_TIMEOUT, Option::is_none)? {
            None => Ok(()),
            Some(_) => {
                Err(Code::Unavailable.because(format_args!("can't {step}: it does not answer")))
            }
        }
    }
}

/// Looks for the request until what is found `is_final`, or `timeout` has passed.
fn wait_for(
    store: &Store,
    id: RequestId,
    timeout: Duration,
    is_final: fn(&Option<OpenRequest>) -> bool,
) -> Result<Option<OpenRequest>> {
    let began = Instant::now();
    loop {
        let found = list(store)?
            .into_iter()
            .find(|open| open.request.request_id == id);
        if is_final(&found) || began.elapsed() > timeout {
            return Ok(found);
        }
        sleep(POLL_INTERVAL);
    }
}
