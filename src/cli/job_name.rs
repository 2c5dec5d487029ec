//! How a person names a job: by its id, by the start of that, or as `last`.

use std::str::FromStr;

use cordon_policy::config::Account;

use super::absolute;
use crate::api::text::listed;
use crate::api::{Code, JobId, Result};
use crate::broker::Caller;
use crate::store::{JobFilter, Store, Visible};

#[derive(Clone)]
pub enum JobName {
    Id(JobId),
    /// Fewer than eight digits.
    Start(String),
    /// This project's latest job that was started from the command line.
    Last,
}

impl FromStr for JobName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_ascii_lowercase();
        let digits = lower.strip_prefix("j-").unwrap_or(&lower);
        match digits.len() {
            _ if lower == "last" => Ok(Self::Last),
            1..8 if digits.bytes().all(|byte| byte.is_ascii_hexdigit()) => {
                Ok(Self::Start(digits.into()))
            }
            _ => format!("j-{digits}")
                .parse()
                .or_else(|_| text.parse())
                .map(Self::Id),
        }
    }
}

impl JobName {
    pub fn find(&self, store: &Store) -> Result<JobId> {
        let missing = |what: String| Code::NotFound.because(what).fix("see `cordon job list`");
        match self {
            Self::Id(id) => Ok(*id),
            Self::Start(digits) => match &store.jobs_starting_with(digits)?[..] {
                [] => Err(missing(format!("no job's id starts with j-{digits}"))),
                [only] => Ok(*only),
                several => Err(Code::InvalidArgument
                    .because(format_args!("j-{digits} could be {}", listed(several)))
                    .fix("give more of the id")),
            },
            Self::Last => {
                let here = cordon_policy::paths::Resolved::new(&absolute(".")?).path;
                let project = Account::current()?.project_of(&here);
                let own = Visible {
                    owner: Some(Caller::operator().owner),
                    roots: Vec::new(),
                };
                let filter = JobFilter {
                    folder: Some(project.clone()),
                    ..JobFilter::default()
                };
                let latest = store.jobs(&own, &filter, 0, 1)?.pop().map(|job| job.id);
                latest.ok_or_else(|| {
                    missing(format!(
                        "no job was started from the command line in {}",
                        project.display()
                    ))
                })
            }
        }
    }
}
