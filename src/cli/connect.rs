//! `cordon connect`.

use std::path::PathBuf;

use super::{absolute, small_runtime};
use crate::mcp::bridge;
use crate::mcp::bridge::{Remote, Url};
use crate::wire::{Code, Result};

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
    pub fn run(self) -> Result<()> {
        let token = std::env::var("CORDON_TOKEN")
            .ok()
            .filter(|token| !token.trim().is_empty())
            .ok_or_else(|| {
                Code::InvalidArgument
                    .because("CORDON_TOKEN is not set")
                    .fix("set it to a token from `cordon token add` on the server")
            })?;
        let remote = Remote::new(self.url, token.trim().into(), self.ca.as_deref())?;
        let runtime = small_runtime()?;
        let outcome = runtime.block_on(bridge::run(remote));
        runtime.shutdown_background();
        outcome
    }
}
