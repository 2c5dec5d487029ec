//! `cordon setup`.

use std::path::PathBuf;

use super::{absolute, print};
use crate::admin::{Prepared, Setup};
use crate::policy::config::Listen;
use crate::wire::Result;

#[derive(clap::Args)]
pub struct Args {
    /// The folder to offer (default ~/Work)
    #[arg(long, value_name = "DIR", value_parser = absolute)]
    root: Option<PathBuf>,
    /// A name or address by which clients reach this machine
    #[arg(long, value_name = "HOST")]
    name: Vec<String>,
    /// Where to listen (default 127.0.0.1:8911, or 0.0.0.0:8911 with --name)
    #[arg(long, value_name = "ADDR")]
    listen: Option<Listen>,
    /// Print the outcome as JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self, config: Option<PathBuf>) -> Result<()> {
        let names = self.name.iter().map(|name| name.trim().to_owned()).collect();
        let prepared = Setup { config, root: self.root, names, listen: self.listen }.run()?;
        if self.json {
            print::json(&prepared);
            return Ok(());
        }
        let Prepared { config, ca, listen, url, token } = prepared;
        print::line(format_args!("Config:   {}\nListens:  {listen}\nURL:      {url}", config.display()));
        ca.iter().for_each(|ca| print::line(format_args!("CA:       {}", ca.display())));
        match token {
            Some(token) => {
                print::line(format_args!("Token:    {token}\n          (level exec; it is not shown again)"))
            }
            None => print::line("Token:    kept; `cordon token add NAME --access exec` makes another"),
        }
        print::line("\nStart the server:\n\n  cordon serve --http\n\nThen, on the client, with a copy of ca.pem:\n");
        print::line(format_args!(
            "  export CORDON_TOKEN=… NODE_EXTRA_CA_CERTS=$PWD/ca.pem\n  {}",
            claude_command(&url)
        ));
        Ok(())
    }
}

pub fn claude_command(url: &str) -> String {
    format!("claude mcp add --transport http cordon {url} --header 'Authorization: Bearer ${{CORDON_TOKEN}}'")
}
