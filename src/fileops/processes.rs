//! Lists the host's processes from its `/proc`.

use std::collections::HashMap;
use std::fs;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use nix::unistd::{SysconfVar, sysconf};

use crate::wire::host::{Process, ProcessList};
use crate::wire::{Context, Result};

const MAX_PROCESSES: usize = 2000;
const COMMAND_BYTES: u64 = 300;

/// The arguments of any cordon and its descendants are left out, since they can hold another client's prompt.
pub fn list(proc: &Path, broker: u32) -> Result<ProcessList> {
    let uptime = nix::sys::sysinfo::sysinfo().cannot("read the uptime")?.uptime().as_secs();
    let entries = fs::read_dir(proc).cannot("list the processes")?.flatten();
    // A process can end at any moment, and is then passed over.
    let all = entries.filter_map(|entry| describe(proc, entry.file_name().to_str()?.parse().ok()?, uptime));
    let all: HashMap<_, _> = all.map(|process| (process.pid, process)).collect();

    let is_stranger = |pid| {
        let line = std::iter::successors(all.get(&pid), |process| all.get(&process.ppid)).take(all.len());
        let mut unrelated = line.take_while(|process| process.pid != broker && !process.command.starts_with("cordon"));
        // A line that breaks off before the top may have led to cordon.
        unrelated.any(|process| process.ppid == 0)
    };
    let strangers: HashMap<_, _> =
        all.keys().filter(|pid| is_stranger(**pid)).filter_map(|pid| Some((*pid, arguments(proc, *pid)?))).collect();

    let mut processes: Vec<_> = all.into_values().collect();
    processes.sort_by_key(|process| (std::cmp::Reverse(process.memory_bytes), process.pid));
    let truncated = processes.len() > MAX_PROCESSES;
    processes.truncate(MAX_PROCESSES);
    for process in &mut processes {
        process.command = strangers.get(&process.pid).cloned().unwrap_or_else(|| format!("[{}]", process.command));
    }
    Ok(ProcessList { processes, truncated })
}

/// With only its name for a command.
fn describe(proc: &Path, pid: u32, uptime: u64) -> Option<Process> {
    let stat = fs::read(proc.join(format!("{pid}/stat"))).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    // The name may itself hold brackets and spaces.
    let (name, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
    let fields: Vec<_> = rest.split_whitespace().collect();
    // As proc_pid_stat(5) numbers them.
    let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
    let [ticks, page] = [SysconfVar::CLK_TCK, SysconfVar::PAGE_SIZE].map(|name| Some(sysconf(name).ok()?? as u64));
    Some(Process {
        pid,
        ppid: field(4)? as u32,
        user: String::new(),
        state: (*fields.first()?).to_owned(),
        elapsed_s: uptime.saturating_sub(field(22)? / ticks?),
        cpu_s: (field(14)? + field(15)?) / ticks?,
        memory_bytes: field(24)? * page?,
        command: name.to_owned(),
    })
}

/// Only whole arguments, since half a secret would not be redacted.
fn arguments(proc: &Path, pid: u32) -> Option<String> {
    let mut bytes = Vec::new();
    File::open(proc.join(format!("{pid}/cmdline"))).ok()?.take(COMMAND_BYTES).read_to_end(&mut bytes).ok()?;
    let text = String::from_utf8_lossy(&bytes).replace('\0', " ");
    let text = if bytes.len() as u64 == COMMAND_BYTES { format!("{} …", text.rsplit_once(' ')?.0) } else { text };
    Some(text.trim_end().to_owned()).filter(|text| !text.is_empty())
}
