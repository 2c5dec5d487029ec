//! `cordon audit`.

use std::time::Duration;

use crate::api::text::printable;
use crate::api::{AuditDetail, AuditRecord, Result, Span, Timestamp};
use crate::cli::open_store;
use crate::cli::output::print;
use crate::store::AuditQuery;

const BATCH: u32 = 500;
const FOLLOW_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Args {
    /// Leave out what is older than this, as in 30m or 2d
    #[arg(long, value_name = "AGE")]
    since: Option<Span>,
    /// Go on printing. A call that was still running is printed again when it ends
    #[arg(long, short)]
    follow: bool,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let store = open_store()?;
        let since = self
            .since
            .map_or(Timestamp(0), |Span(age)| Timestamp::ago(age));
        let is_running = |record: &AuditRecord| record.detail.is_running();
        let mut id = 0;
        let mut running = Vec::new();
        loop {
            let records = store.audit(AuditQuery::After { id, since }, BATCH)?;
            records.iter().for_each(|record| self.print(record));
            running.extend(
                records
                    .iter()
                    .filter(|record| is_running(record))
                    .map(|record| record.id),
            );
            if let Some(last) = records.last() {
                id = last.id;
                continue;
            }
            if !self.follow {
                return Ok(());
            }
            std::thread::sleep(FOLLOW_INTERVAL);
            for id in std::mem::take(&mut running) {
                for record in store.audit(AuditQuery::One { id }, 1)? {
                    if is_running(&record) {
                        running.push(id)
                    } else {
                        self.print(&record)
                    }
                }
            }
        }
    }

    fn print(&self, record: &AuditRecord) {
        if self.json {
            return print::json(record);
        }
        let AuditRecord {
            time,
            client,
            tool,
            arguments,
            detail,
            ..
        } = record;
        let AuditDetail {
            outcome,
            message,
            profile,
            job_id,
            exit_code,
            hosts_reached,
            hosts_refused,
        } = detail;
        let hosts = |label, hosts: &[String]| {
            (!hosts.is_empty()).then(|| format!("{label}={}", hosts.join(",")))
        };
        let parts = [
            Some(format!(
                "{time} {} {tool} {outcome}",
                if client.is_empty() { "-" } else { client }
            )),
            exit_code.map(|code| format!("exit={code}")),
            job_id.map(|id| format!("job={id}")),
            profile.as_ref().map(|name| format!("profile={name}")),
            hosts("reached", hosts_reached),
            hosts("refused", hosts_refused),
            Some(arguments.to_string()),
            message
                .as_ref()
                .map(|message| format!("({})", message.lines().next().unwrap_or_default())),
        ];
        print::line(printable(
            &parts.into_iter().flatten().collect::<Vec<_>>().join(" "),
            false,
        ));
    }
}
