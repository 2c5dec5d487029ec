//! `job_input`.

use cordon_policy::config::AccessLevel;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{Effect, Tool};
use crate::api::{Code, JobId, Result, Run, Span};
use crate::broker::Call;
use crate::jobs::{Input, Key};

/// Types into a job that was started with tty, or sends a steerable agent a message. Returns the
/// output from then on, once that goes quiet or has until. A full-screen program is in screen.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct JobInput {
    job_id: JobId,
    /// End a line with \n.
    text: Option<String>,
    /// Pressed after text, like Down, Enter, Ctrl-C.
    #[schemars(with = "Option<Vec<String>>")]
    keys: Option<Vec<Key>>,
    /// Then press Ctrl-D.
    eof: Option<bool>,
    /// Seconds at most. Default 50.
    wait: Option<Span>,
    /// Text to wait for.
    until: Option<String>,
}

impl Tool for JobInput {
    type Output = Run;
    const STANDS_FOR: &[&str] = &["exec"];
    const LEVEL: AccessLevel = AccessLevel::Exec;
    const EFFECT: Effect = Effect::Runs;

    async fn act(self, call: &mut Call) -> Result<Run> {
        let id = self.job_id;
        let input = Input {
            text: self.text.unwrap_or_default(),
            keys: self.keys.unwrap_or_default(),
            eof: self.eof.unwrap_or(false),
        };
        if input.text.is_empty() && input.keys.is_empty() && !input.eof {
            return Err(Code::InvalidArgument
                .because("give `text`, `keys` or `eof`")
                .fix("to only read, use job_wait"));
        }
        let history = call.history()?;
        let job = history.read(move |history| history.own_record(id)).await?;
        call.obey(&job.tool)?;
        call.detail.job_id = Some(id);
        call.detail.profile = Some(job.run.sandbox.profile);
        call.confirm(|| {
            let eof = if input.eof { ", and then its end" } else { "" };
            let keys = String::from_iter(
                input
                    .keys
                    .iter()
                    .map(|key| format!(" {:?}", key.to_string())),
            );
            format!(
                "Job: {id}, which runs {}\nInput: {:?}{keys}{eof}",
                job.command, input.text
            )
        })
        .await?;
        call.unless_cancelled(history.send(id, input, self.until, call.wait_time(self.wait)))
            .await?
    }
}
