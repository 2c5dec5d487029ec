//! `cordon drain`.

use std::process::ExitCode;

use cordon_policy::config::Account;
use serde_json::json;

use crate::api::{Result, Span};
use crate::cli::output::print;
use crate::store::Store;

#[derive(clap::Args)]
#[command(
    after_help = "Services are ended last. It leaves the state as it is, so a newly installed cordon can drain an older server. Exits with 1 if a server does not answer."
)]
pub struct Args {
    /// Also drain the servers that clients have started over stdio
    #[arg(long)]
    all: bool,
    /// Give up after this many seconds, and exit with 124. Servers that still have jobs then take new ones again
    #[arg(long, value_name = "S")]
    timeout: Option<Span>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self) -> Result<ExitCode> {
        let store = Store::without_database(&Account::current()?.state_folder)?;
        let mut drain = store.drain(self.all)?;
        let mut unanswered = Vec::new();
        for &server in &drain.silent {
            let name = match drain.process_of(server) {
                // An older stdio server or command, which was not meant anyway.
                Some((_, command)) if !self.is_meant(&command) => continue,
                Some((pid, command)) => format!("process {pid} ({command})"),
                None => format!("server {server}"),
            };
            print::remark(format_args!(
                "{name} does not answer, and may be too old to drain; stop it when `cordon job list` of its own version shows no running job"
            ));
            unanswered.push(name);
        }
        let count = drain.draining.len();
        if count > 0 && !self.json {
            print::remark(format_args!(
                "waiting for the jobs of {count} server(s); Ctrl-C gives up"
            ));
        }
        let left = drain.wait(self.timeout.map(|Span(timeout)| timeout));
        match (count, left) {
            _ if self.json => print::json(
                &json!({ "drained": count - left, "running": left, "unanswered": unanswered }),
            ),
            (0, _) => print::line("no server was drained"),
            (_, 0) => print::line(format_args!("{count} server(s) drained")),
            _ => print::remark(format_args!(
                "{left} server(s) still have jobs, and take new ones again; {} had none, and exited",
                count - left
            )),
        }
        Ok(ExitCode::from(if left > 0 {
            124
        } else {
            u8::from(!unanswered.is_empty())
        }))
    }

    fn is_meant(&self, command: &str) -> bool {
        let has = |start| command.split(' ').any(|word| word.starts_with(start));
        has("serve") && (self.all || has("--http") || command.contains("omarchy"))
    }
}
