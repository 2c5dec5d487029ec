//! `cordon uninstall`.

use cordon_policy::config::Account;
use serde_json::json;

use super::install::settings_file;
use crate::admin::Client;
use crate::api::Result;
use crate::cli::output::print;

#[derive(clap::Args)]
pub struct Args {
    /// The client whose settings are to lose cordon's entry
    #[arg(ignore_case = true)]
    client: Client,
    /// Change this folder's settings, instead of the user's
    #[arg(long)]
    project: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let file = settings_file(self.client, self.project, &Account::current()?)?;
        let changed = self.client.uninstall(&file)?;
        match changed {
            _ if self.json => print::json(
                &json!({ "client": self.client, "file": file.to_string_lossy(), "changed": changed }),
            ),
            true => print::line(format_args!("removed cordon from {}", file.display())),
            false => print::line(format_args!("cordon is not in {}", file.display())),
        }
        Ok(())
    }
}
