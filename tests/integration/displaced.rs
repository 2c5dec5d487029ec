//! A guard that the user's own save has displaced is put back while the run goes on.

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::{Client, Host, eventually};

/// How programs save a file. `$1` is its path.
const SAVES: [&str; 4] = [
    "sed -i s/old/new/ $1",
    "mv $1 $1~; echo new > $1; rm $1~",
    "rm $1; echo new > $1",
    "d=$(dirname $1); cp -r $d $d.next; echo new > $d.next/$(basename $1); mv $d $d.last; mv $d.next $d; rm -r $d.last",
];

fn guarded() -> Host {
    let host = Host::new();
    let rules = "files.hide = ['$workspace/**/.env', '$workspace/keys']\n\
                 files.protect = ['$workspace/**/deploy.sh']";
    host.profile("base", &format!("extends = 'base'\n{rules}"));
    for file in ["app/.env", "app/deploy.sh", "app/plain"] {
        host.write(file, "old\n");
    }
    host
}

/// A command that waits for a mount on `path`, and does not touch that.
pub fn covered(path: &str) -> String {
    format!("until grep -qF \" $PWD/{path} \" /proc/self/mountinfo; do sleep 0.01; done")
}

/// Lets the host act, and then the run, before cordon can do anything about either.
fn while_stopped(host: &Host, client: &Client, script: &str) {
    client.server.signal(Signal::SIGSTOP);
    let threads = format!(
        "grep -h ^State /proc/{}/task/*/status",
        client.server.0.id()
    );
    eventually("cordon has stopped", || {
        host.outside(&threads)
            .stdout
            .lines()
            .all(|state| state.contains("stopped"))
    });
    host.outside(script).succeeds();
    host.write(".git/go", "");
    eventually("the run has acted", || host.exists("acted"));
    client.server.signal(Signal::SIGCONT);
}

fn set_aside_in_state(host: &Host, run: &Value) -> String {
    let note = run["notes"][0]
        .as_str()
        .unwrap_or_else(|| panic!("{run:#}"));
    let place = note.rsplit(' ').next().unwrap();
    assert!(
        place.starts_with(&host.path("~/.local/state/cordon/")),
        "{note}"
    );
    std::fs::read_to_string(place).unwrap()
}

#[test]
fn a_saved_file_stays_hidden_or_protected() {
    for save in SAVES {
        for (file, attempt, outcome) in [
            ("app/.env", "cat app/.env", "Permission denied"),
            ("app/deploy.sh", "echo run > app/deploy.sh", "Read-only"),
        ] {
            let host = guarded();
            let mut client = host.serve();
            let after = format!("{}; echo run > app/plain; {attempt}", covered(file));
            let call = client.begin_paused(&host, "true", &after);
            host.outside(&format!("set -e {file}; {save}")).succeeds();
            let run = client.resume(&host, call);
            assert!(
                run["stderr"].as_str().unwrap().contains(outcome),
                "{save}: {run:#}"
            );
            assert!(run["notes"].is_null(), "{save}: {run:#}");
            assert_eq!(
                [host.read(file), host.read("app/plain")],
                ["new\n", "run\n"]
            );
        }
    }
}

#[test]
fn a_file_that_newly_matches_a_rule_is_covered() {
    let host = guarded();
    let mut client = host.serve();
    let waits = [".env", "new/deep/.env", "new/deploy.sh", "keys"]
        .map(covered)
        .join("; ");
    let attempts = "cat .env new/deep/.env keys/id new/plain; echo run > new/deploy.sh";
    let call = client.begin_paused(&host, "true", &format!("{waits}; {attempts}"));
    host.outside(
        "mkdir -p new/deep keys; echo secret | tee .env new/deep/.env keys/id new/deploy.sh; echo plain > new/plain",
    )
    .succeeds();
    assert_eq!(client.resume(&host, call)["stdout"], "plain\n");
    assert_eq!(host.read("new/deploy.sh"), "secret\n");
}

#[test]
fn the_git_config_is_covered_again_and_keeps_the_changes_of_both() {
    let host = Host::new();
    host.outside("git commit -qm one --allow-empty; git init -q --bare ../remote.git")
        .succeeds();
    let mut client = host.serve();
    let after = format!(
        "{}; git config core.fsmonitor 'touch ran'",
        covered(".git/config")
    );
    let call = client.begin_paused(&host, "git remote add run https://example.com/run", &after);
    host.outside(
        "set -e; git config core.pager less; git remote add origin ../remote.git; git push -qu origin main",
    )
    .succeeds();
    let run = client.resume(&host, call);
    assert!(
        run["notes"].to_string().contains("not carried back"),
        "{run:#}"
    );
    host.outside(
        "git status -s; git remote; git config core.pager; git rev-parse --abbrev-ref @{u}",
    )
    .succeeds_with("origin\nrun\nless\norigin/main");
}

#[test]
fn a_command_that_the_user_sets_stays() {
    let host = Host::new();
    let mut client = host.serve();
    let call = client.begin_paused(&host, "true", &covered(".git/config"));
    host.outside("git config core.pager mine").succeeds();
    assert!(client.resume(&host, call)["notes"].is_null());
    host.outside("git config core.pager").succeeds_with("mine");
}

#[test]
fn a_key_that_the_run_has_set_in_the_gap_is_taken_out() {
    for write in [
        "git config core.fsmonitor 'touch ran'",
        "printf '[core]\\nfsmonitor = touch ran\\n' >> .git/config",
    ] {
        let host = Host::new();
        host.outside("git config core.pager mine").succeeds();
        let mut client = host.serve();
        let call = client.begin_paused(&host, "true", &format!("{write}; touch acted"));
        while_stopped(&host, &client, "git config user.name Host");
        let run = client.finish(call).ok();
        assert!(
            set_aside_in_state(&host, &run).contains("touch ran"),
            "{write}"
        );
        host.outside("git status -s; git config user.name; git config core.pager")
            .succeeds_with("?? acted\nHost\nmine");
    }
}

#[test]
fn what_the_run_has_written_to_a_protected_file_in_the_gap_is_set_aside() {
    let host = guarded();
    let mut client = host.serve();
    let after = "echo run >> app/deploy.sh; sleep 0.1; touch acted";
    let call = client.begin_paused(&host, "true", after);
    while_stopped(&host, &client, "sed -i s/old/new/ app/deploy.sh");
    let run = client.finish(call).ok();
    assert_eq!(set_aside_in_state(&host, &run), "new\nrun\n");
    assert_eq!(host.read("app/deploy.sh"), "old\n");
}

#[test]
fn a_run_that_holds_the_displaced_file_open_is_ended() {
    for (file, open, is_ended) in [
        ("app/.env", "exec 3< app/.env", true),
        ("app/deploy.sh", "exec 3>> app/deploy.sh", true),
        ("app/deploy.sh", "exec 3< app/deploy.sh", false),
    ] {
        let host = guarded();
        let mut client = host.serve();
        let end = if is_ended {
            "sleep 60".into()
        } else {
            covered(file)
        };
        let call = client.begin_paused(&host, "true", &format!("{open}; touch acted; {end}"));
        while_stopped(&host, &client, &format!("sed -i s/old/new/ {file}"));
        let run = client.finish(call).ok();
        let said = run["notes"].to_string();
        assert_eq!(
            said.contains("the run was ended, since it opened"),
            is_ended,
            "{run:#}"
        );
        assert_eq!(run["exit_code"] == 0, !is_ended, "{run:#}");
        assert_eq!(host.read(file), "new\n");
    }
}
