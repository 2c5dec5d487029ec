//! `cordon request`.

use std::path::Path;

use serde_json::json;

use super::operator::record;
use super::{open_store, print};
use crate::admin::requests::OpenRequest;
use crate::admin::{allow, requests};
use crate::config::{Account, Config};
use crate::store::{ControlMessage, Store};
use crate::wire::{Code, RequestId, Result};

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the hosts that jobs wait for
    List,
    /// Let the job reach that host
    Allow {
        id: RequestId,
        /// Also add the host to the job's profile
        #[arg(long)]
        always: bool,
    },
    /// Refuse that host for the rest of the job
    Deny { id: RequestId },
}

impl Args {
    pub fn run(self, config: Option<&Path>) -> Result<()> {
        let store = open_store()?;
        let (id, is_allowed, always) = match self.action {
            Action::List => return self.list(&store),
            Action::Allow { id, always } => (id, true, always),
            Action::Deny { id } => (id, false, false),
        };
        let open = requests::find(&store, id)?;
        let OpenRequest {
            request,
            job_id,
            profile,
            ..
        } = &open;
        let target = &request.target;
        let answer = || {
            let mut file = None;
            // First, so that the request stays open if the profile can't be changed.
            if always {
                let config = Config::load(config, &Account::current()?)?;
                let host = target
                    .parse()
                    .map_err(|error| Code::InvalidArgument.because(error))?;
                file = Some(
                    allow(&config, &store, profile, &[host])?
                        .0
                        .to_string_lossy()
                        .into_owned(),
                );
            }
            open.answer(
                &store,
                if is_allowed {
                    ControlMessage::Allow
                } else {
                    ControlMessage::Deny
                },
            )?;
            Ok(file)
        };
        let outcome = answer();
        let mut summary =
            json!({ "request_id": id, "target": target, "job_id": job_id, "always": always });
        record(
            &store,
            if is_allowed {
                "request allow"
            } else {
                "request deny"
            },
            &summary,
            &outcome,
        );

        match outcome? {
            file if self.json => {
                summary["allowed"] = is_allowed.into();
                summary["file"] = file.into();
                print::json(&summary);
            }
            Some(file) => print::line(format_args!(
                "{job_id} may reach {target}, which is now in {file}"
            )),
            None if is_allowed => print::line(format_args!("{job_id} may reach {target}")),
            None => print::line(format_args!("{job_id} is refused {target}")),
        }
        Ok(())
    }

    fn list(&self, store: &Store) -> Result<()> {
        let open = requests::list(store)?;
        if self.json {
            print::json(&json!({ "requests": open }));
            return Ok(());
        }
        let row = |open: OpenRequest| {
            let OpenRequest {
                request,
                job_id,
                client,
                command,
                ..
            } = open;
            [
                request.request_id.to_string(),
                request.target,
                job_id.to_string(),
                client,
                command,
            ]
        };
        print::table(
            ["REQUEST", "TARGET", "JOB", "CLIENT", "COMMAND"],
            open.into_iter().map(row),
        );
        Ok(())
    }
}
