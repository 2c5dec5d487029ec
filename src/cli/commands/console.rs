//! `cordon console`.

use std::path::PathBuf;
use std::sync::Arc;

use cordon_policy::config::{Account, Config, Overrides, Scope, Settings};
use cordon_sandbox::Cgroups;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use crate::api::{Context, Result};
use crate::cli::open_store;
use crate::cli::operator::Operator;
use crate::cli::output::print;
use crate::operator::record;
use crate::server::Role;
use crate::server::http::Endpoint;
use crate::store::{ServerId, Store};

#[derive(clap::Args)]
#[command(
    after_help = "The link works once, for ten minutes. Where no HTTP server runs, this command \
                  serves the console itself, until Ctrl-C."
)]
pub struct Args {
    /// End every sign-in, in every browser
    #[arg(long)]
    sign_out: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self, config: Option<PathBuf>) -> Result<()> {
        let store = open_store()?;
        if self.sign_out {
            let outcome = store.sign_out();
            record(&store, "console", &json!({ "sign_out": true }), &outcome);
            outcome?;
            match self.json {
                true => print::json(&json!({ "signed_out": true })),
                false => print::line("every browser is signed out"),
            }
            return Ok(());
        }
        let running = store.http_servers().next();
        match running {
            Some((_, origin)) => self.print_link(&store, &origin, None),
            None => self.serve(config),
        }
    }

    fn print_link(&self, store: &Store, origin: &str, only_at: Option<ServerId>) -> Result<()> {
        let outcome = store.add_link(only_at);
        record(store, "console", &json!({ "origin": origin }), &outcome);
        // A browser sends no fragment, so no log has the secret.
        let url = format!("{origin}/console#{}", outcome?);
        match self.json {
            true => print::json(&json!({ "url": url })),
            false => print::line(url),
        }
        Ok(())
    }

    fn serve(&self, config: Option<PathBuf>) -> Result<()> {
        let account = Account::current()?;
        let has_roots =
            Config::load(config.as_deref(), &account).is_ok_and(|config| !config.roots.is_empty());
        let overrides = Overrides {
            config,
            roots: Vec::from_iter((!has_roots).then_some(account.home.path)),
            ..Overrides::default()
        };
        let settings = Settings::load(
            &overrides,
            Scope::WhatWorks {
                // For a follow-up to an agent.
                with_secrets: true,
            },
        )?;
        let operator = Operator::start(settings, Cgroups::discover(), Role::OtherCommand)?;
        let broker = operator.broker();
        operator.block_on(async {
            let mut interrupt = signal(SignalKind::interrupt()).cannot("handle signals")?;
            let mut terminate = signal(SignalKind::terminate()).cannot("handle signals")?;
            let endpoint =
                Endpoint::for_console(Arc::clone(broker), Arc::clone(&operator.instance().logins))
                    .await?;
            self.print_link(
                broker.store(),
                &endpoint.origin().to_string(),
                Some(broker.jobs.server),
            )?;
            print::remark(
                "no HTTP server runs, so this command serves the console; Ctrl-C ends it",
            );
            tokio::select! {
                _ = interrupt.recv() => Ok(()),
                _ = terminate.recv() => Ok(()),
            }
        })
    }
}
