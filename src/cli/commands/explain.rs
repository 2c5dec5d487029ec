//! `cordon explain`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;

use cordon_policy::config::{Overrides, Scope, Settings, Target};
use cordon_policy::planner::{Explanation, PlanContext};
use cordon_sandbox::plan::Access;

use crate::api::Result;
use crate::cli::absolute;
use crate::cli::output::print;

#[derive(clap::Args)]
#[command(after_help = "Exits with 0 if it is allowed, 1 if it is denied, and 2 for an error.")]
pub struct Args {
    /// The sandbox profile
    #[arg(long, global = true, default_value = "command", value_name = "P")]
    profile: String,
    /// Answer for a run that starts here
    #[arg(long, global = true, value_name = "DIR", value_parser = absolute)]
    cwd: Option<PathBuf>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    question: Question,
}

#[derive(clap::Subcommand)]
enum Question {
    /// Could `cordon run` read this?
    Read {
        /// A file or a folder
        path: PathBuf,
    },
    /// Could it write this?
    Write {
        /// A file or a folder, which need not exist
        path: PathBuf,
    },
    /// Could it reach this host, on port 443 unless given?
    Connect {
        /// A name or an address. The default port is 443
        #[arg(value_name = "HOST[:PORT]", value_parser = |text: &str| Target::parse(text.trim(), 443))]
        target: Target,
    },
}

impl Args {
    pub fn run(self, config: Option<&Path>) -> Result<ExitCode> {
        let cwd = self.cwd.map_or_else(|| absolute("."), Ok)?;
        let overrides = Overrides {
            config: config.map(Path::to_owned),
            around: Some(cwd.clone()),
            ..Overrides::default()
        };
        let settings = Settings::load(
            &overrides,
            Scope::OneProfile {
                name: &self.profile,
                with_secrets: false,
            },
        )?;
        let context = PlanContext::in_folder(
            &settings,
            Arc::clone(settings.profile(&self.profile)?),
            settings.roots.clone(),
            &cwd,
        )?;
        let of_path = |path, access| {
            let path = settings.account.absolute(path, &context.workspace.cwd);
            cordon_policy::planner::plan(&context)
                .map(|planned| context.explain_path(&planned, &path, access))
        };
        let (verb, explanation) = match &self.question {
            Question::Read { path } => ("read", of_path(path, Access::Read)?),
            Question::Write { path } => ("write", of_path(path, Access::Write)?),
            Question::Connect { target } => ("connect", context.explain_connection(target)),
        };
        let Explanation {
            allowed,
            target,
            rule,
            source,
        } = &explanation;
        if self.json {
            print::json(&explanation);
        } else {
            let verdict = if *allowed { "allowed" } else { "denied" };
            print::line(format_args!(
                "{verdict}: {verb} {target}\n  profile {}: {rule}",
                context.profile.name
            ));
            if let Some(source) = source.as_ref().filter(|source| !rule.ends_with(*source)) {
                print::line(format_args!("  from {source}"));
            }
        }
        Ok(ExitCode::from(u8::from(!allowed)))
    }
}
