//! `cordon connect`.

use std::path::{Path, PathBuf};

use cordon_policy::config::{Account, Config};

use crate::api::{Code, Result};
use crate::cli::{absolute, small_runtime};
use crate::mcp::bridge;
use crate::mcp::bridge::{Remote, Url};
use crate::net::Dialer;

#[derive(clap::Args)]
#[command(after_help = "The token comes from CORDON_TOKEN.")]
pub struct Args {
    /// As in https://vm.example.com:8911/mcp
    url: Url,
    /// Trust this authority, instead of the system's
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    ca: Option<PathBuf>,
}

impl Args {
    pub fn run(self, config: Option<&Path>) -> Result<()> {
        let token = std::env::var("CORDON_TOKEN")
            .ok()
            .filter(|token| !token.trim().is_empty())
            .ok_or_else(|| {
                Code::InvalidArgument
                    .because("CORDON_TOKEN is not set")
                    .fix("set it to a token from `cordon token add` on the server")
            })?;
        // Only [network] is needed, so a mistake in a server's config must not lock its client out.
        let dialer = read_dialer(config).unwrap_or_else(|error| {
            tracing::warn!("going on without the config: {error}");
            Dialer::new(Default::default(), Default::default())
        });
        let remote = Remote::new(self.url, token.trim().into(), dialer, self.ca.as_deref())?;
        let runtime = small_runtime()?;
        let outcome = runtime.block_on(bridge::run(remote));
        runtime.shutdown_background();
        outcome
    }
}

fn read_dialer(config: Option<&Path>) -> Result<Dialer> {
    let account = Account::current()?;
    let config = Config::load(config, &account)?;
    let trust = config.trust(&account)?;
    Ok(Dialer::new(config.network, trust.into()))
}
