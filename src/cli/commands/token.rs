//! `cordon token`.

use std::path::PathBuf;

use cordon_policy::config::file::Config;
use cordon_policy::config::{AccessLevel, Account, Machines, Roots};
use secrecy::ExposeSecret;
use serde_json::json;

use crate::api::{Code, Result, Span, Timestamp};
use crate::broker::Caller;
use crate::cli::output::print;
use crate::cli::{absolute, open_store};
use crate::operator::record;
use crate::store::{Grant, Token};
use crate::tools::Toolbox;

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
    /// Make a token and print it. It is stored only as a hash
    Add(Add),
    /// List the tokens
    List,
    /// Remove a token, and end its jobs
    Revoke {
        /// The token's name, as `cordon token list` shows it
        name: String,
    },
}

#[derive(clap::Args)]
struct Add {
    /// What to call the token in lists and in the audit log, such as laptop
    name: String,
    /// none, observe, manage or exec
    #[arg(long, value_name = "LEVEL", default_value = "observe")]
    access: AccessLevel,
    /// Hold it to this folder within the server's roots
    #[arg(long, value_name = "DIR", value_parser = absolute)]
    root: Vec<PathBuf>,
    /// Hold it to this tool
    #[arg(long, value_name = "NAME")]
    tool: Vec<String>,
    /// Hold it to this host of hosts.toml, or to local
    #[arg(long, value_name = "NAME")]
    host: Vec<String>,
    /// Let it read other clients' jobs within its roots
    #[arg(long)]
    all_jobs: bool,
    /// Make it stop working after this long, as in 12h or 30d
    #[arg(long, value_name = "AGE")]
    expires: Option<Span>,
}

impl Args {
    pub fn run(self, config: Option<PathBuf>) -> Result<()> {
        match self.action {
            Action::Add(add) => {
                let grant = add.grant(config)?;
                let store = open_store()?;
                let outcome = store.add_token(
                    &add.name,
                    &grant,
                    add.expires.map(|Span(age)| Timestamp::after(age)),
                );
                record(
                    &store,
                    "token add",
                    &json!({ "name": add.name, "grant": grant }),
                    &outcome,
                );
                let token = outcome?;
                let token = token.expose_secret();
                if self.json {
                    print::json(&json!({ "name": add.name, "token": token }))
                } else {
                    print::line(token)
                }
            }
            Action::List if self.json => print::json(&json!({ "tokens": open_store()?.tokens()? })),
            Action::List => print::table(
                ["NAME", "ACCESS", "CREATED", "EXPIRES", "LIMITS"],
                open_store()?.tokens()?.iter().map(row),
            ),
            Action::Revoke { name } => {
                let store = open_store()?;
                let outcome = store.revoke_token(&name, None);
                record(&store, "token revoke", &json!({ "name": name }), &outcome);
                outcome?
            }
        }
        Ok(())
    }
}

impl Add {
    fn grant(&self, config: Option<PathBuf>) -> Result<Grant> {
        let is_plain =
            |character: char| character.is_ascii_alphanumeric() || "._-@".contains(character);
        if !(1..=64).contains(&self.name.len())
            || !self.name.chars().all(is_plain)
            || Caller::RESERVED_NAMES.contains(&&*self.name)
        {
            let error = Code::InvalidArgument
                .because(format_args!("{:?} can't be a token's name", self.name));
            return Err(error.fix(format_args!(
                "use up to 64 letters, digits and . _ - @, but not {}",
                Caller::RESERVED_NAMES.join(", ")
            )));
        }
        let account = Account::current()?;
        let roots = match &self.root[..] {
            [] => Vec::new(),
            roots => Roots::new(roots, &account)?
                .iter()
                .map(|root| root.path.clone())
                .collect(),
        };
        let config = Config::load(config.as_deref(), &account)?;
        let catalog = config.catalog()?;
        let machines = Machines::load(&config, &account)?;
        let hosts = self
            .host
            .iter()
            .map(|name| Ok(machines.get(name)?.name.clone()))
            .collect::<Result<_>>()?;
        let profiles = catalog
            .names()
            .into_iter()
            .map(|name| catalog.get(name))
            .collect::<Result<Vec<_>>>()?;
        let toolbox =
            Toolbox::with_agents(profiles.iter().filter(|profile| profile.agent.is_some()));
        for name in &self.tool {
            let level = toolbox.check_name(name)?.spec.level;
            if level > self.access {
                let error =
                    Code::InvalidArgument.because(format_args!("{name} needs the level {level}"));
                return Err(error.fix(format_args!("add --access {level}")));
            }
        }
        Ok(Grant {
            access: self.access,
            roots,
            tools: self.tool.clone(),
            hosts,
            all_jobs: self.all_jobs,
        })
    }
}

fn row(token: &Token) -> [String; 5] {
    let Grant {
        access,
        roots,
        tools,
        hosts,
        all_jobs,
    } = &token.grant;
    let roots = roots
        .iter()
        .map(|root| format!("--root {}", root.display()));
    let limits: Vec<_> = roots
        .chain(tools.iter().map(|tool| format!("--tool {tool}")))
        .chain(hosts.iter().map(|host| format!("--host {host}")))
        .chain(all_jobs.then(|| "--all-jobs".into()))
        .collect();
    let expires = match token.expires {
        _ if token.replayed => "revoked by a replay".to_owned(),
        Some(_) if token.has_expired() => "expired".to_owned(),
        Some(expires) => expires.to_string(),
        None => "never".to_owned(),
    };
    [
        token.name.clone(),
        access.to_string(),
        token.created.to_string(),
        expires,
        limits.join(" "),
    ]
}
