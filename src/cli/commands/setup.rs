//! `cordon setup`.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use cordon_policy::config::Account;
use cordon_policy::config::file::Listen;

use crate::admin::{Prepared, Setup};
use crate::api::Result;
use crate::cli::absolute;
use crate::cli::output::print;

#[derive(clap::Args)]
pub struct Args {
    /// A folder to offer, beside any that the config has (default ~/Work)
    #[arg(long, value_name = "DIR", value_parser = absolute)]
    root: Option<PathBuf>,
    /// A name or address by which clients reach this machine
    #[arg(long, value_name = "HOST")]
    name: Vec<String>,
    /// Where to listen (default 127.0.0.1:8911, or with --name every IPv4 and IPv6 address)
    #[arg(long, value_name = "ADDR")]
    listen: Option<Listen>,
    /// Record this shell's PATH for the server's runs, in place of the one in the config
    #[arg(long)]
    path: bool,
    /// Print the outcome as JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self, config: Option<PathBuf>) -> Result<()> {
        let names = self
            .name
            .iter()
            .map(|name| name.trim().to_owned())
            .collect();
        let prepared = Setup {
            config,
            root: self.root,
            names,
            listen: self.listen,
            replaces_path: self.path,
        }
        .run()?;
        if self.json {
            print::json(&prepared);
            return Ok(());
        }
        let Prepared {
            config,
            ca,
            listen,
            url,
            token,
            roots,
            notes,
        } = prepared;
        notes.iter().for_each(print::remark);
        print::line(format_args!(
            "Config:   {}\nListens:  {listen}\nURL:      {url}",
            config.display()
        ));
        roots
            .iter()
            .for_each(|root| print::line(format_args!("Root:     {}", root.display())));
        ca.iter()
            .for_each(|ca| print::line(format_args!("CA:       {}", ca.display())));
        match token {
            Some(token) => print::line(format_args!(
                "Token:    {token}\n          (level exec; it is not shown again)"
            )),
            None => {
                print::line("Token:    kept; `cordon token add NAME --access exec` makes another")
            }
        }
        for (what, command) in next_steps(listen, &url) {
            print::line(format_args!("\n{what}:\n\n  {command}"));
        }
        Ok(())
    }
}

fn next_steps(listen: SocketAddr, url: &str) -> Vec<(&'static str, String)> {
    let is_there = |path: &str| Path::new(path).exists();
    let user = Account::current()
        .map(|account| account.name().to_string_lossy().into_owned())
        .unwrap_or_default();
    let unit = shlex::try_quote(&format!("cordon@{user}"))
        .unwrap_or_default()
        .into_owned();
    let mut steps = vec![match is_there("/usr/lib/systemd/system/cordon@.service") {
        true => (
            "Start the service (if it is running, reload it instead)",
            format!("sudo systemctl enable --now {unit}"),
        ),
        false => (
            "Start the server (the package has it as a service, cordon@USER)",
            "cordon serve --http".into(),
        ),
    }];
    if !listen.ip().is_loopback() {
        let port = listen.port();
        steps.push((
            "If there is a firewall, open the port",
            match is_there("/usr/bin/firewall-cmd") {
                true => format!(
                    "sudo firewall-cmd --permanent --add-port={port}/tcp && sudo firewall-cmd \
                     --reload"
                ),
                false => format!("sudo ufw allow {port}/tcp"),
            },
        ));
    }
    let clients = "Print the settings for a client (claude-code, claude-desktop, codex, hermes, \
                   cursor or vscode)";
    steps.push((
        clients,
        format!(
            "cordon install claude-code --url {} --print",
            shlex::try_quote(url).unwrap_or_default()
        ),
    ));
    steps
}
