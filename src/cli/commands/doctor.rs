//! `cordon doctor`.

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use cordon_policy::config::file::Config;
use cordon_policy::config::{Account, Overrides, Scope, Settings};
use cordon_sandbox::Cgroups;
use futures_util::FutureExt;
use serde_json::json;

use crate::admin::doctor::{Check, Status};
use crate::admin::{doctor, needed_variables, search_path};
use crate::api::Result;
use crate::api::text::name_of;
use crate::cli::operator::Operator;
use crate::cli::output::print;
use crate::server::Role;
use crate::tools::Toolbox;

#[derive(clap::Args)]
#[command(after_help = "Exits with 1 if a check fails. A warning is no failure.")]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self, config: Option<PathBuf>) -> Result<ExitCode> {
        let account = Account::current()?;
        let variables =
            Config::load(config.as_deref(), &account).map(|config| needed_variables(&config));
        let mut checks = examine(config, &account);
        checks.extend(doctor::clients(&account, &variables.unwrap_or_default()));
        let failed = checks.iter().any(|check| check.status == Status::Fail);
        if self.json {
            print::json(&json!({ "ok": !failed, "checks": checks }));
        } else {
            for Check {
                name,
                status,
                detail,
                fix,
            } in &checks
            {
                print::line(format_args!("{:5} {name}: {detail}", name_of(status)));
                // Further lines are meant to be pasted as they are.
                fix.iter()
                    .for_each(|fix| print::line(format_args!("      fix: {fix}")));
            }
        }
        Ok(ExitCode::from(u8::from(failed)))
    }
}

fn examine(config: Option<PathBuf>, account: &Account) -> Vec<Check> {
    let file = config
        .clone()
        .unwrap_or_else(|| account.config_folder.join("config.toml"));
    let load = || {
        // Without roots in the config a server offers the folder that it starts in, which need not
        // be this one.
        let has_roots = !Config::load(config.as_deref(), account)?.roots.is_empty();
        let roots = if has_roots {
            Vec::new()
        } else {
            vec![account.home.path.clone()]
        };
        let settings = Settings::load(
            &Overrides {
                config,
                roots,
                ..Overrides::default()
            },
            Scope::Everything,
        )?;
        Toolbox::new(&settings).map(|_| settings)
    };
    let settings = match load() {
        Ok(settings) => settings,
        Err(error) => return vec![Check::of_config(&error, &file)],
    };
    let file = &settings.config.document.path;
    let source = if file.exists() {
        format!("{} is valid", file.display())
    } else {
        "none, and none is needed".into()
    };
    let mut checks = vec![Check::ok(
        "config",
        format_args!("{source}; {} profiles", settings.profiles.len()),
    )];
    checks.extend(doctor::certificates(&settings));
    checks.push(search_path::check(&settings));
    checks.push(doctor::proxy(&settings));
    checks.extend(doctor::projects(&settings));
    checks.extend(doctor::mcp_servers(&settings));

    let with_broker = || {
        let operator = Operator::start(
            Arc::clone(&settings),
            Cgroups::discover(),
            Role::OtherCommand,
        )?;
        let mut checks = operator.block_on(doctor::sandbox(operator.broker()));
        let agents = operator.call("doctor", json!({}), |call| {
            call.broker.agents.check_all(&call.settings).map(Ok).boxed()
        })?;
        checks.extend(doctor::agents(agents, &settings));
        checks.extend(doctor::checkpoints(&settings, operator.broker().store()));
        checks.extend(doctor::notices(&settings));
        Result::<_>::Ok(checks)
    };
    let state = account.state_folder.to_string_lossy();
    let look = format!(
        "ls -ld {0}; df -h {0}",
        shlex::try_quote(&state).unwrap_or_default()
    );
    checks.extend(
        with_broker()
            .unwrap_or_else(|error| vec![Check::of_error(Status::Fail, "state", &error, &look)]),
    );
    checks
}
