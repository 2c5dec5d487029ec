//! When something is broken, full or gone, the user can still get their work back and their tokens
//! revoked.

use std::fs;

use serde_json::json;

use crate::review::repository;
use crate::support::{Client, Host, eventually};

const STATE: &str = "~/.local/state/cordon";

#[test]
fn following_the_advice_for_a_damaged_database_loses_no_view_and_strands_no_folder() {
    let host = repository();
    let mut client = host.serve();
    let first = client.review("echo 2 > a");
    let second = client
        .call(
            "exec",
            json!({ "script": "echo 3 > b", "resume": first["job_id"] }),
        )
        .ok();
    let plain = client.exec("echo output")["job_id"]
        .as_str()
        .unwrap()
        .to_owned();
    drop(client);
    host.outside(&format!(
        "cd {STATE}; rm -f cordon.db-*; yes | head -c 9000 > cordon.db"
    ))
    .succeeds();
    host.cli(["job", "list"]).fails_with("move cordon.db away");
    host.outside(&format!("mv {STATE}/cordon.db ~/damaged"))
        .succeeds();

    host.cli(["job", "output", &plain]).succeeds_with("output");
    host.config("jobs.keep = 0.001");
    let mut client = host.serve();
    eventually("retention removes the folder", || {
        !host.exists(&format!("{STATE}/jobs/{plain}"))
    });
    client.on_job("job_apply", &second).ok();
    assert_eq!(host.read("a") + &host.read("b"), "2\n3\n");
}

#[test]
fn a_view_is_applied_and_undone_whatever_else_is_broken() {
    for (file, text) in [
        ("profiles/other.toml", "nonsense"),
        ("profiles/base.toml", "files.hid = 1"),
        ("config.toml", "secrets.KEY = { file = 'absent' }"),
        ("config.toml", "secrets.KEY = { command = ['false'] }"),
        ("config.toml", "[jobs"),
        ("hosts.toml", "[hosts.x]"),
    ] {
        let host = repository();
        let view = host.serve().review("echo 2 > a; git commit -qam two");
        let id = view["job_id"].as_str().unwrap();
        host.write(&format!("~/.config/cordon/{file}"), text);
        host.cli(["serve"]).exits(1);
        host.cli(["job", "diff", "--json", id]).succeeds();
        assert!(
            host.cli(["job", "apply", "--json", id]).json()["ref"].is_string(),
            "{text}"
        );
        assert_eq!(host.read("a"), "2\n");
        host.cli(["job", "undo", id]).succeeds();
        host.cli(["job", "discard", id]).succeeds();
        assert_eq!(host.read("a"), "one\n");
    }
}

#[test]
fn a_damaged_view_can_be_discarded() {
    let host = repository();
    let mut client = host.serve();
    for (number, damage) in [
        "echo '{' > manifest.json",
        "rm manifest.json",
        "rm -r tree/upper base review",
        "touch staging; echo x > journal.json",
    ]
    .into_iter()
    .enumerate()
    {
        let view = client.review("echo 2 > a");
        let id = view["job_id"].as_str().unwrap();
        host.outside(&format!("cd {STATE}/views/{id} && {damage}"))
            .succeeds();
        if number % 2 == 0 {
            client.on_job("job_discard", &view).ok();
        } else {
            host.cli(["job", "discard", id]).succeeds();
        }
        assert_eq!(
            client.on_job("job_status", &view).ok()["review"],
            "discarded"
        );
        assert!(
            !host.exists(&format!("{STATE}/views/{id}/tree/upper/a")),
            "{damage}"
        );
    }
}

/// Its state is on a small disk, in a mount namespace of its own.
fn with_small_disk(host: &Host) -> std::process::Command {
    let disk = host
        .write("/disk/mount-point", "")
        .replace("/mount-point", "");
    let mut command = host.command(host.path("~/.local/bin/probe"));
    command
        .args(["with-disk", &disk])
        .env("XDG_STATE_HOME", disk);
    command
}

#[test]
fn a_view_is_discarded_on_a_full_disk() {
    let host = repository().with_probe();
    let script = r#"set -e; $CORDON run --review -- rm a; $CORDON run --review -- sh -c 'head -c 900000 /dev/zero > big'
        for view in $(ls $XDG_STATE_HOME/cordon/views); do
            ! cat /dev/zero >> $XDG_STATE_HOME/filler
            $CORDON job discard $view
        done
        rm $XDG_STATE_HOME/filler; $CORDON job list | grep -c discarded"#;
    let outcome = crate::support::Outcome::of(with_small_disk(&host).args(["sh", "-c", script]));
    assert!(outcome.succeeds().ends_with("discarded\n2"), "{outcome:?}");

    let mut client = Client::start(with_small_disk(&host).args([
        "sh",
        "-c",
        "exec $CORDON serve --root ~/Work",
    ]));
    let view = client.review("head -c 900000 /dev/zero > big");
    let filler = format!(
        "/proc/{}/root{}",
        client.server.0.id(),
        host.path("/disk/filler")
    );
    assert!(fs::write(filler, vec![0; 3 << 20]).is_err());
    eventually("calls are refused", || {
        client.call("job_list", json!({})).0["isError"] == true
    });
    assert_eq!(
        client.on_job("job_discard", &view).ok()["review"],
        "discarded"
    );
    client.call("job_list", json!({})).ok();
    assert!(
        client
            .request("resources/read", json!({ "uri": "audit://log" }))
            .to_string()
            .contains("job_discard")
    );
}

#[test]
fn deleting_the_state_ends_its_tokens_and_new_ones_can_be_revoked() {
    let host = Host::new().with_probe();
    let server = host.serve_http();
    let start = |token: &str, name: &str| {
        let script = format!("trap 'touch {name}-ended; exit' TERM; touch {name}; sleep 60 & wait");
        server
            .call_as(
                token,
                "exec",
                json!({ "script": script, "cwd": "project", "wait": 0 }),
            )
            .ok();
        eventually("it has started", || host.exists(name));
    };
    start(&server.token, "old");
    fs::rename(host.path(STATE), host.path("/deleted")).unwrap();
    fs::remove_dir_all(host.path("/deleted")).unwrap();
    eventually("its job ends", || host.exists("old-ended"));
    assert_eq!(server.call_modern(&[], "status", json!({})).status, 401);

    let token = host
        .cli(["token", "add", "new", "--access", "exec"])
        .succeeds()
        .to_owned();
    start(&token, "new");
    host.cli(["token", "revoke", "new"]).succeeds();
    eventually("its job ends", || host.exists("new-ended"));
}

#[test]
fn status_names_a_root_that_has_gone() {
    let host = Host::new();
    let token = host
        .cli(["token", "add", "narrow", "--root", &host.project])
        .succeeds()
        .to_owned();
    let server = host.serve_http();
    fs::remove_dir_all(&host.root).unwrap();
    for token in [&server.token, &token] {
        let status = server.call_as(token, "status", json!({})).ok();
        assert!(
            status["roots"] == json!([]) && status["problem"].as_str().unwrap().contains("root"),
            "{status}"
        );
    }
}

#[test]
#[ignore = "takes 30 seconds"]
fn a_secrets_command_that_hangs_is_ended() {
    let host = Host::new();
    host.config("secrets.KEY = { command = ['sh', '-c', 'sleep 200; echo late'] }");
    host.cli(["serve"])
        .fails_with("the secret KEY: can't run sh: it gave no answer within 30 s");
}
