//! `cordon serve`: the MCP server.

use std::io::IsTerminal;
use std::path::PathBuf;

use cordon_policy::config::compat::Compat;
use cordon_policy::config::file::Listen;
use cordon_policy::config::{AccessLevel, HostRule, Overrides, Settings};

use crate::api::Result;
use crate::cli::absolute;
use crate::cli::output::{log, print};
use crate::server::{Serve, Transport};

#[derive(clap::Args)]
pub struct Args {
    /// Serve HTTP instead of stdio, at ADDR or the config's address (default 127.0.0.1:8911)
    #[arg(long, value_name = "ADDR")]
    http: Option<Option<Listen>>,
    /// Offer this folder, instead of the config's roots or the current folder
    #[arg(long, value_name = "DIR", value_parser = absolute)]
    root: Vec<PathBuf>,
    /// The most that a client may do: none, observe, manage or exec
    #[arg(long, value_name = "LEVEL", default_value = "exec")]
    access: AccessLevel,
    /// Let every run reach this host, on port 443 unless given
    #[arg(long, value_name = "HOST[:PORT]")]
    allow_host: Vec<HostRule>,
    /// Refuse every run if there is no cgroup to limit it
    #[arg(long)]
    require_limits: bool,
    /// Stand in for this server, with its tools and settings
    #[arg(long, value_name = "NAME", ignore_case = true)]
    pub compat: Option<Compat>,
}

impl Args {
    pub fn run(self, config: Option<PathBuf>) -> Result<()> {
        let Self {
            http,
            root: roots,
            access,
            allow_host: allow_hosts,
            require_limits,
            compat,
        } = self;
        let transport = match http {
            Some(address) => Transport::Http(address),
            None if compat == Some(Compat::Omarchy) => Transport::Http(None),
            None => Transport::Stdio,
        };
        let overrides = Overrides {
            config,
            roots,
            around: None,
            also: Vec::new(),
            allow_hosts,
            require_limits,
            access: Some(access),
            compat,
            secrets: None,
        };
        Serve {
            overrides,
            transport,
            on_settings: |settings| log::redact_with(&settings.redactor),
            on_ready: greet,
        }
        .run()
    }
}

/// Someone who has started a server by hand is told what comes next.
fn greet(settings: &Settings, url: Option<&str>) {
    match url {
        Some(url) if std::io::stderr().is_terminal() => print::remark(format_args!(
            "a client needs that URL and a token; for example:\n\n  cordon install claude-code \
             --url {url}\n"
        )),
        None if std::io::stdin().is_terminal() => explain_stdio(settings),
        _ => {}
    }
}

fn explain_stdio(settings: &Settings) {
    let root = settings.roots.first().to_string_lossy();
    let root = shlex::try_quote(&root).unwrap_or_default();
    print::remark(format_args!(
        "this is an MCP server, waiting for a client on standard input. Ctrl-C ends it.\n\n\
         A client on this machine starts it itself. For example:\n\n  \
         cordon install claude-code      # or codex, hermes, cursor, vscode, claude-desktop\n  \
         claude mcp add cordon -- cordon serve --root {root}\n\n\
         For a client on another machine:\n\n  \
         cordon setup --name THIS_HOST && cordon serve --http\n"
    ));
}
