//! `cordon request`.

use std::path::Path;

use cordon_policy::config::{Account, Config};
use serde_json::json;

use crate::api::{RequestId, Result};
use crate::cli::open_store;
use crate::cli::output::print;
use crate::operator::requests;
use crate::operator::requests::OpenRequest;
use crate::operator::{Extent, record};
use crate::store::{ControlMessage, Store};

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
        /// The request's id, from `cordon request list`
        id: RequestId,
        /// Also add the host to the job's profile
        #[arg(long)]
        always: bool,
        /// Also add the host to the rules of the job's project
        #[arg(long)]
        project: bool,
    },
    /// Refuse that host for the rest of the job
    Deny {
        /// The request's id, from `cordon request list`
        id: RequestId,
    },
}

impl Args {
    pub fn run(self, config: Option<&Path>) -> Result<()> {
        let store = open_store()?;
        let (id, is_allowed, extent) = match self.action {
            Action::List => return self.list(&store),
            Action::Allow {
                id, project: true, ..
            } => (id, true, Some(Extent::Project)),
            Action::Allow { id, always, .. } => (id, true, always.then_some(Extent::Profile)),
            Action::Deny { id } => (id, false, None),
        };
        let open = requests::find(&store, id)?;
        let job_id = open.job_id;
        let target = &open.request.target;
        let answer = || {
            if let Some(extent) = extent {
                let config = Config::load(config, &Account::current()?)?;
                let file = open.allow_always(extent, &config, &store)?;
                return Ok(Some(file.to_string_lossy().into_owned()));
            }
            let message = if is_allowed {
                ControlMessage::Allow
            } else {
                ControlMessage::Deny
            };
            open.answer(&store, message).map(|()| None)
        };
        let outcome = answer();
        let mut summary = json!({ "request_id": id, "target": target, "job_id": job_id, "always": extent.is_some() });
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
