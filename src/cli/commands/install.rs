//! `cordon install`.

use std::path::{Path, PathBuf};

use cordon_policy::config::file::Config;
use cordon_policy::config::{Account, Roots, read_certificates};
use serde_json::json;

use crate::admin::{Client, ClientTransport, needed_variables};
use crate::api::text::name_of;
use crate::api::{Code, Context, Result};
use crate::cli::absolute;
use crate::cli::output::print;
use crate::mcp::bridge::Url;

const CA_ELSEWHERE: &str = "/path/to/ca.pem";

#[derive(clap::Args)]
pub struct Args {
    /// The client to set up. For any other, use generic with --print
    #[arg(ignore_case = true)]
    client: Client,
    /// Use the server at this address, instead of starting one
    #[arg(long)]
    url: Option<Url>,
    /// The server's tls/ca.pem, as the client finds it
    #[arg(long, value_name = "FILE", requires = "url", value_parser = absolute)]
    ca: Option<PathBuf>,
    /// Write this folder's settings, instead of the user's
    #[arg(long)]
    project: bool,
    /// Only print the settings. With --url, the client then needs no cordon
    #[arg(long)]
    print: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self, config: Option<&Path>) -> Result<()> {
        let account = Account::current()?;
        let client = self.client;
        let file = (!self.print)
            .then(|| settings_file(client, self.project, &account))
            .transpose()?;
        let way = self.way(config, &account)?;
        let entry = client.entry(&way);
        let mut notes = client.advice(&way);
        match &way {
            ClientTransport::Dial { ca: Some(ca), .. } if ca == CA_ELSEWHERE => notes.insert(
                0,
                format!("copy the server's tls/ca.pem to the client, and put its path for {ca}"),
            ),
            ClientTransport::Dial { url, ca: None, .. } if url.origin.tls => notes.push(
                "if `cordon setup` made the server's certificate, run this again with --ca".into(),
            ),
            _ => {}
        }
        let changed = file
            .as_ref()
            .map_or(Ok(false), |file| client.install(file, &entry))?;

        if self.json {
            let file = file.as_deref().map(Path::to_string_lossy);
            print::json(
                &json!({ "client": client, "file": file, "changed": changed, "entry": entry, "notes": notes }),
            );
            return Ok(());
        }
        match file {
            Some(file) if changed => {
                print::line(format_args!("added cordon to {}", file.display()))
            }
            Some(file) => print::line(format_args!("cordon is already in {}", file.display())),
            None => {
                let own = client
                    .project_file()
                    .filter(|_| self.project)
                    .and_then(Path::to_str);
                print::remark(format_args!(
                    "add this to {}",
                    own.unwrap_or(client.usual_file())
                ));
                print::line(client.snippet(&entry)?.trim());
            }
        }
        notes.iter().for_each(print::remark);
        Ok(())
    }

    fn way(&self, explicit: Option<&Path>, account: &Account) -> Result<ClientTransport> {
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let program = text(&std::env::current_exe().cannot("find cordon's own path")?);
        if let Some(url) = self.url.clone() {
            if let Some(ca) = self.ca.as_deref().filter(|_| !self.print) {
                read_certificates(ca)?;
            }
            let ca = self
                .ca
                .as_deref()
                .map(text)
                .or((self.print && url.origin.tls).then(|| CA_ELSEWHERE.into()));
            return Ok(ClientTransport::Dial {
                url,
                ca,
                bridge: (!self.print).then_some(program),
            });
        }
        let config = Config::load(explicit, account)?;
        let mut args = vec!["serve".to_owned()];
        // Clients start their servers with few variables, so XDG_CONFIG_HOME would be lost.
        if explicit.is_some()
            || (config.document.path.exists()
                && !config
                    .document
                    .path
                    .starts_with(account.home.path.join(".config")))
        {
            args.extend(["--config".to_owned(), text(&config.document.path)]);
        }
        if config.roots.is_empty() && !self.client.starts_in_project() {
            args.extend([
                "--root".to_owned(),
                text(Roots::new(&[absolute(".")?], account)?.first()),
            ]);
        }
        Ok(ClientTransport::Start {
            command: program,
            args,
            variables: needed_variables(&config),
        })
    }
}

pub fn settings_file(client: Client, of_project: bool, account: &Account) -> Result<PathBuf> {
    let Some(users) = client.user_file(account) else {
        return Err(Code::InvalidArgument
            .because("cordon does not know where this client keeps its settings")
            .fix("add or remove the entry yourself; `cordon install generic --print` shows it"));
    };
    match client.project_file() {
        _ if !of_project => Ok(users),
        Some(file) => Ok(absolute(".")?.join(file).components().collect()),
        None => Err(Code::InvalidArgument
            .because(format_args!(
                "{} has no settings for a project",
                name_of(client)
            ))
            .fix("leave --project out")),
    }
}
