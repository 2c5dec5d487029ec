//! Lists the host's processes from its `/proc`.

use std::collections::HashMap;
use std::fs;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use procfs_core::FromRead;
use procfs_core::process::Stat;

use crate::api::host::{Process, ProcessList};
use crate::api::{Context, Result};

const MAX_PROCESSES: usize = 2000;
const COMMAND_BYTES: u64 = 300;

/// The arguments of any cordon and its descendants are left out, since they can hold another
/// client's prompt.
pub fn list(proc: &Path, broker: u32) -> Result<ProcessList> {
    let uptime = rustix::system::sysinfo().uptime.unsigned_abs();
    let entries = fs::read_dir(proc).cannot("list the processes")?.flatten();
    // A process can end at any moment, and is then passed over.
    let all = entries
        .filter_map(|entry| describe(proc, entry.file_name().to_str()?.parse().ok()?, uptime));
    let all: HashMap<_, _> = all.map(|process| (process.pid, process)).collect();

    let is_stranger = |pid| {
        let line =
            std::iter::successors(all.get(&pid), |process| all.get(&process.ppid)).take(all.len());
        let mut unrelated = line
            .take_while(|process| process.pid != broker && !process.command.starts_with("cordon"));
        // A line that breaks off before the top may have led to cordon.
        unrelated.any(|process| process.ppid == 0)
    };
    let strangers: HashMap<_, _> = all
        .keys()
        .filter(|pid| is_stranger(**pid))
        .filter_map(|pid| Some((*pid, arguments(proc, *pid)?)))
        .collect();

    let mut processes: Vec<_> = all.into_values().collect();
    processes.sort_by_key(|process| (std::cmp::Reverse(process.memory_bytes), process.pid));
    let truncated = processes.len() > MAX_PROCESSES;
    processes.truncate(MAX_PROCESSES);
    for process in &mut processes {
        process.command = strangers
            .get(&process.pid)
            .cloned()
            .unwrap_or_else(|| format!("[{}]", process.command));
    }
    Ok(ProcessList {
        processes,
        truncated,
    })
}

/// With only its name for a command.
fn describe(proc: &Path, pid: u32, uptime: u64) -> Option<Process> {
    let stat = Stat::from_file(proc.join(format!("{pid}/stat"))).ok()?;
    let ticks = rustix::param::clock_ticks_per_second();
    let page = rustix::param::page_size() as u64;
    Some(Process {
        pid,
        ppid: stat.ppid as u32,
        user: String::new(),
        state: stat.state.into(),
        elapsed_s: uptime.saturating_sub(stat.starttime / ticks),
        cpu_s: (stat.utime + stat.stime) / ticks,
        memory_bytes: stat.rss * page,
        command: stat.comm,
    })
}

/// Only whole arguments, since half a secret would not be redacted.
fn arguments(proc: &Path, pid: u32) -> Option<String> {
    let mut bytes = Vec::new();
    File::open(proc.join(format!("{pid}/cmdline")))
        .ok()?
        .take(COMMAND_BYTES)
        .read_to_end(&mut bytes)
        .ok()?;
    let text = String::from_utf8_lossy(&bytes).replace('\0', " ");
    let text = if bytes.len() as u64 == COMMAND_BYTES {
        format!("{} …", text.rsplit_once(' ')?.0)
    } else {
        text
    };
    Some(text.trim_end().to_owned()).filter(|text| !text.is_empty())
}
