//! What a call may cost, in system calls, mounts and commits. A feature that needs more must raise a
//! budget here, where that is seen.

use std::fs;
use std::process::Command;

use serde_json::json;
use syscalls::Sysno;

use crate::support::{Client, Host, Outcome, binary};

/// How often these are made depends on timing.
const WAITS: [Sysno; 5] = [
    Sysno::futex,
    Sysno::epoll_pwait,
    Sysno::ppoll,
    Sysno::sched_yield,
    Sysno::clock_gettime,
];
/// As root, each listed entry of /etc has a mount, and machines differ in how many they have.
const CALLS_A_MOUNT_IN_ETC: u64 = 14;

/// For each system call: how often cordon's own process has made it, and then all others.
struct Counts(Vec<u64>);

impl Counts {
    fn read(host: &Host) -> Self {
        let bytes = fs::read(host.path("~/counts")).unwrap();
        Self(
            bytes
                .as_chunks()
                .0
                .iter()
                .map(|count| u64::from_ne_bytes(*count))
                .collect(),
        )
    }

    fn since(&self, before: &Self) -> Self {
        Self(
            self.0
                .iter()
                .zip(&before.0)
                .map(|(now, then)| now - then)
                .collect(),
        )
    }

    fn own(&self) -> u64 {
        Self::work(&self.0[..512])
    }

    fn others(&self) -> u64 {
        Self::work(&self.0[512..])
    }

    fn work(counts: &[u64]) -> u64 {
        let is_wait = |number: usize| {
            Sysno::new(number)
                .is_some_and(|call| WAITS.contains(&call) || call.name() == "epoll_wait")
        };
        let all = counts.iter().enumerate();
        all.filter(|(number, _)| !is_wait(*number))
            .map(|(_, count)| count)
            .sum()
    }

    fn of(&self, call: Sysno) -> u64 {
        self.0[call as usize] + self.0[512 + call as usize]
    }
}

/// With dot files, seven caches and folders of programs, and a repository of 50 folders.
fn lived_in() -> Host {
    let host = crate::review::repository().with_probe();
    host.config("rate.per_second = 0");
    host.outside(
        "for n in $(seq 50); do mkdir d$n; touch d$n/file; done; cd
        for folder in .local/lib .bun/bin .cargo/bin .cargo/registry .npm/_cacache .cache/pip; do mkdir -p $folder; done
        echo registry=https://npm.example.com/ > .npmrc",
    )
    .succeeds();
    // The first run makes the caches' folders.
    host.inside("true").succeeds();
    host
}

fn counted(host: &Host, arguments: &[&str]) -> Command {
    let mut command = host.command("probe");
    command
        .args(["count-calls", &host.path("~/counts")])
        .arg(binary())
        .args(arguments);
    command.env_remove("CORDON_CHECK_PLANS").env("USER", "user");
    command
}

/// Those that a run sees outside /etc, and those in it.
fn mounts(host: &Host) -> (u64, u64) {
    let places = host.inside("cut -d ' ' -f 5 /proc/self/mountinfo").stdout;
    let is_hosts = |place: &&str| ["/usr/", "/opt/"].iter().any(|top| place.starts_with(top));
    let (in_etc, others): (Vec<_>, Vec<_>) = places
        .lines()
        .filter(|place| !is_hosts(place))
        .partition(|place| place.starts_with("/etc/"));
    (others.len() as u64, in_etc.len() as u64)
}

#[track_caller]
fn assert_within(costs: &[(&str, u64, u64)]) {
    assert!(
        costs
            .iter()
            .all(|(_, cost, budget)| (1..=*budget).contains(cost)),
        "cost and budget: {costs:#?}"
    );
}

/// Starts a server with `flags`, and returns what each of some rounds of calls has cost.
fn rounds(host: &Host, flags: &[&str], cwds: &[&str]) -> Vec<Counts> {
    let mut client = Client::start(&mut counted(host, &[&["serve"], flags].concat()));
    let round = |_| {
        let before = Counts::read(host);
        for cwd in cwds {
            let run = client
                .call("exec", json!({ "argv": ["true"], "cwd": cwd }))
                .ok();
            assert_eq!(run["exit_code"], 0);
        }
        Counts::read(host).since(&before)
    };
    let rounds = (0..6).map(round).collect();
    // A signal would end the tracer, and leave the launcher no time to clean up.
    drop(client.server.0.stdin.take());
    assert_eq!(client.server.exit_code(), Some(0));
    rounds
}

/// Before Landlock's ABI 9, cordon looks for the host's sockets, and machines differ in how many
/// they have.
fn calls_for_sockets(host: &Host) -> u64 {
    let abi = host.run(["--json", "true"]).json()["sandbox"]["landlock_abi"].as_u64();
    if abi >= Some(9) { 0 } else { 2000 }
}

#[test]
fn a_warm_call_keeps_to_its_budget() {
    let host = lived_in();
    let (mounts, in_etc) = mounts(&host);
    let for_sockets = calls_for_sockets(&host);
    // Several calls a round, since each is followed by the building of the next sandbox. The
    // cheapest round counts: others can include the first plan, or a prune.
    let rounds = rounds(&host, &["--root", &host.root], &["project"; 4]);
    let cost = |of: fn(&Counts) -> u64| rounds.iter().map(of).min().unwrap() / 4;
    assert_within(&[
        // 100 of them are for a run that lasts, as any can on a busy machine.
        ("the server's calls", cost(Counts::own), 580 + for_sockets),
        (
            "calls for the sandbox",
            cost(Counts::others),
            1400 + in_etc * CALLS_A_MOUNT_IN_ETC,
        ),
        (
            "path look-ups",
            cost(|counts| counts.of(Sysno::statx)),
            130 + for_sockets,
        ),
        (
            "new file systems",
            cost(|counts| counts.of(Sysno::fsopen)),
            11,
        ),
        ("mounts", mounts, 60),
    ]);
}

#[test]
fn a_cold_run_keeps_to_its_budget() {
    let host = lived_in();
    let (_, in_etc) = mounts(&host);
    Outcome::of(&mut counted(&host, &["run", "true"])).succeeds();
    let counts = Counts::read(&host);
    assert_within(&[
        (
            "cordon's own calls",
            counts.own(),
            2700 + calls_for_sockets(&host) + in_etc * CALLS_A_MOUNT_IN_ETC,
        ),
        (
            "calls for the sandbox",
            counts.others(),
            1750 + in_etc * CALLS_A_MOUNT_IN_ETC,
        ),
        ("new file systems", counts.of(Sysno::fsopen), 20),
    ]);
}

#[test]
fn many_roots_under_a_workspace_rule_are_walked_only_once() {
    let host = lived_in();
    host.profile(
        "command",
        "extends = 'command'\nfiles.hide = ['$workspace/**/.env']",
    );
    host.outside(
        "cd; for r in a b c d e f; do mkdir $r; (cd $r; git init -q; mkdir $(seq 50)); done",
    )
    .succeeds();
    let roots = ["a", "b", "c", "d", "e", "f"].map(|name| host.path(&format!("~/{name}")));
    let flags = Vec::from_iter(roots.iter().flat_map(|root| ["--root", root]));
    let rounds = rounds(&host, &flags, &roots.each_ref().map(String::as_str));
    let listings = rounds.iter().map(|round| round.of(Sysno::getdents64));
    // A walk of the roots takes over 600. A run that lasts has its own workspace searched again, for
    // what comes to match a rule.
    let later = listings.min().unwrap() / 6;
    assert!((1..300).contains(&later), "{later}");
}

#[test]
fn a_call_takes_two_commits_and_one_more_if_it_lasts() {
    let host = Host::new();
    host.config("rate.per_second = 0");
    let mut client = host.serve();
    // In the log, each page has a header, and that of a commit's last page has a second number.
    let commits = || {
        let log = fs::read(host.path("~/.local/state/cordon/cordon.db-wal")).unwrap();
        let (header, frames) = log.split_at(32);
        let page_bytes = u32::from_be_bytes(header[8..12].try_into().unwrap()) as usize;
        // Pages from before the log was started over have another salt.
        let is_commit = |frame: &&[u8]| frame[4..8] != [0; 4] && frame[8..16] == header[16..24];
        frames
            .chunks_exact(24 + page_bytes)
            .filter(is_commit)
            .count()
    };
    client.exec("true");
    let costs = (0..8).filter_map(|_| {
        let before = commits();
        let run = client.exec("true");
        let lasted = usize::from(run["duration_ms"].as_u64() >= Some(20));
        commits().checked_sub(before + lasted)
    });
    assert!(costs.filter(|cost| (1..=2).contains(cost)).count() > 4);
}
