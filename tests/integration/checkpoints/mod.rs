//! Whatever a call changes in its workspace can be seen, and taken back.

mod databases;
mod faults;
mod files;
mod git;
mod limits;
mod noticing;
mod others;
mod requests;

use serde_json::{Value, json};

use crate::support::{Client, Host, Reply};

/// All that git knows, in a form that does not depend on how it is stored.
const GIT_STATE: &str = "git for-each-ref | grep -v refs/cordon/; git symbolic-ref -q HEAD || git rev-parse HEAD; \
    git stash list --format='%H %gs'; git ls-files --stage; git fsck --no-dangling --no-progress 2>&1";

/// A project in the middle of a day's work.
fn lived_in() -> Host {
    lived_in_after(":")
}

fn lived_in_after(set_up: &str) -> Host {
    let host = Host::new();
    host.outside(&format!(
        "set -e; {set_up}; mkdir -p src/deep docs data; seq 1 20 > src/a; echo b > src/deep/b; echo doc > docs/d; \
         printf '#!/bin/sh\n' > run.sh; chmod 755 run.sh; ln -s src/a link; \
         printf '.env\n*.db\ndata\nnode_modules\n' > .gitignore; git add .; git commit -qm one; git tag -am v1 v1; \
         git branch topic; git update-ref refs/remotes/origin/main HEAD; \
         echo stashed >> docs/d; git stash -q; echo staged >> src/deep/b; git add -u; \
         echo uncommitted >> src/a; echo new > untracked; echo KEY=1 > .env; chmod 600 .env; \
         printf 'db\\0' > local.db; echo row > data/rows; mkdir empty"
    ))
    .succeeds();
    host
}

fn state(
    host: &Host,
) -> (
    std::collections::BTreeMap<std::path::PathBuf, String>,
    String,
) {
    (host.snapshot("", false), host.outside(GIT_STATE).stdout)
}

/// The script must succeed.
#[track_caller]
fn change(client: &mut Client, script: &str) -> Value {
    let run = client.exec(&format!("set -e; {script}"));
    assert_eq!(run["exit_code"], 0, "{run:#}");
    run
}

fn undo_with(client: &mut Client, run: &Value, mut arguments: Value) -> Reply {
    arguments["job_id"] = run["job_id"].clone();
    client.call("job_undo", arguments)
}

#[track_caller]
fn undo(client: &mut Client, run: &Value) -> Value {
    undo_with(client, run, json!({})).ok()
}

/// Each change as its kind and its path.
fn listed(result: &Value) -> Vec<String> {
    let line = |it: &Value| {
        format!(
            "{} {}",
            it["kind"].as_str().unwrap(),
            it["path"].as_str().unwrap()
        )
    };
    result["changes"]
        .as_array()
        .into_iter()
        .flatten()
        .map(line)
        .collect()
}

#[track_caller]
fn assert_noted(result: &Value, text: &str) {
    assert!(
        result["notes"].to_string().contains(text),
        "{text:?} is not in {result:#}"
    );
}

fn checkpoints(host: &Host) -> Vec<Value> {
    let mut list = host.cli(["checkpoint", "list", "--json"]).json();
    serde_json::from_value(list["checkpoints"].take()).unwrap()
}

fn is_stored(host: &Host, text: &str) -> bool {
    let search = format!("grep -rqF '{text}' ~/.local/state/cordon/objects && echo yes");
    host.outside(&search).stdout.trim() == "yes"
}

const BULK: &str = "mkdir -p node_modules/lib/deep; (cd node_modules/lib/deep; seq 1 1100 | xargs touch; echo of-the-bulk > 1)";
