//! `cordon allow`.

use std::io;
use std::io::Write;
use std::path::Path;

use cordon_policy::config::file::Config;
use cordon_policy::config::{Account, Host, HostRule, Target};
use serde_json::json;

use crate::api::text::printable;
use crate::api::{Code, Context, DenialKind, Result, Run};
use crate::cli::job_name::JobName;
use crate::cli::output::print;
use crate::cli::{absolute, open_store};
use crate::jobs::History;
use crate::operator::{Extent, allow, record, scope_of, scope_of_job};

#[derive(clap::Args)]
pub struct Args {
    /// On port 443 unless given
    #[arg(
        value_name = "HOST[:PORT]",
        required_unless_present = "from",
        conflicts_with = "from"
    )]
    hosts: Vec<HostRule>,
    /// Show what this job was refused, and ask about each host
    #[arg(long, value_name = "JOB")]
    from: Option<JobName>,
    /// The profile to add to (default: the job's, or command)
    #[arg(long, value_name = "P")]
    profile: Option<String>,
    /// Add it for this project alone, or the job's, with every profile that can write it
    #[arg(long, conflicts_with = "profile")]
    project: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self, config: Option<&Path>) -> Result<()> {
        let config = Config::load(config, &Account::current()?)?;
        let store = open_store()?;
        let job = self
            .from
            .map(|job| History::whole(&store).record(job.find(&store)?));
        let job = job.transpose()?;
        let scope = match (&self.profile, &job) {
            (None, Some(job)) => scope_of_job(&config, job)?,
            (profile, _) => {
                let here = self.project.then(|| absolute(".")).transpose()?;
                scope_of(
                    &config,
                    profile.as_deref().unwrap_or("command"),
                    here.as_slice(),
                )?
            }
        };
        let (extent, place, mut summary) = match self.project {
            true => (
                Extent::Project,
                scope.folders(),
                json!({ "projects": json!(scope)["projects"] }),
            ),
            false => (
                Extent::Profile,
                format!("the profile {}", scope.profile),
                json!({ "profile": scope.profile }),
            ),
        };
        let hosts = job.map_or(Ok(self.hosts), |job| choose(&job.run, &place))?;

        let outcome = allow(&config, &store, &scope, extent, &hosts);
        let mut arguments = summary.clone();
        arguments["hosts"] = json!(hosts);
        record(&store, "allow", &arguments, &outcome);
        let (file, added) = outcome?;
        if self.json {
            summary["file"] = json!(file.to_string_lossy());
            summary["added"] = json!(added);
            print::json(&summary);
            return Ok(());
        }
        for host in &hosts {
            match added.contains(host) {
                true if self.project => print::line(format_args!(
                    "added {host} to {}, for {place}",
                    file.display()
                )),
                true => print::line(format_args!("added {host} to {}", file.display())),
                false => print::line(format_args!("{place} has {host} already")),
            }
        }
        Ok(())
    }
}

/// A run chooses what it asks for, so each host gets its own question.
fn choose(run: &Run, place: &str) -> Result<Vec<HostRule>> {
    let (hosts, others): (Vec<_>, Vec<_>) = run
        .denials
        .iter()
        .partition(|denial| denial.kind == DenialKind::Network);
    others.iter().for_each(|denial| print::remark(&denial.hint));
    if hosts.is_empty() {
        return Err(Code::NotFound.because("that job was refused no host"));
    }
    let mut chosen = Vec::new();
    for denial in hosts {
        let Ok(target) = Target::parse(&denial.target, 443) else {
            continue;
        };
        // Another run's server may have been meant, and allowing the host's port would break that.
        if matches!(target.host, Host::Address(address) if address.is_loopback()) {
            print::remark(&denial.hint);
        }
        let question = format!("The job was refused {target}. Allow it in {place}? [y/N] ");
        let mut answer = String::new();
        let _ = io::stderr().write_all(printable(&question, false).as_bytes());
        io::stdin()
            .read_line(&mut answer)
            .cannot("read the answer")?;
        if matches!(answer.trim().to_lowercase().as_str(), "y" | "yes") {
            chosen.push(HostRule::Exactly(target));
        }
    }
    if chosen.is_empty() {
        Err(Code::Declined.because("nothing was added"))
    } else {
        Ok(chosen)
    }
}
