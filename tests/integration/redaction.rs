//! Redaction takes secrets out of text, and changes nothing else.

use serde_json::{Value, json};

use crate::review::repository;
use crate::support::{Client, Host};

fn serve_with(host: &Host, secrets: &[&str], flags: &[&str]) -> Client {
    let source =
        |(number, secret)| format!("secrets.S{number} = {{ command = ['echo', '{secret}'] }}\n");
    host.config(&secrets.iter().enumerate().map(source).collect::<String>());
    Client::start(host.cordon(["serve", "--root", &host.root]).args(flags))
}

#[test]
fn a_secret_that_is_a_common_word_changes_no_key_and_no_enum_value() {
    let host = repository();
    host.write("binary", b"\xff exited");
    let words = [
        "state", "exited", "stdout", "content", "pending", "modified", "command", "exec", "base64",
        "file", "landlock",
    ];
    let mut client = serve_with(&host, &words, &[]);
    let run = client.review("echo exited state | tee a");
    for run in [client.on_job("job_status", &run).ok(), run.clone()] {
        assert_eq!(
            [
                &run["state"],
                &run["stdout"],
                &run["review"],
                &run["changes"][0]["kind"],
                &run["sandbox"]["profile"]
            ],
            [
                "exited",
                "[REDACTED] [REDACTED]\n",
                "pending",
                "modified",
                "command"
            ]
        );
        assert_eq!(run["sandbox"]["enforced"][1], "landlock");
    }
    let listed = client.call("job_list", json!({})).ok()["jobs"][0].take();
    assert_eq!(
        [&listed["tool"], &listed["command"]],
        ["exec", "set -e; echo [REDACTED] [REDACTED] | tee a"]
    );
    let read = client
        .call("file_read", json!({ "path": "project/binary" }))
        .ok();
    assert_eq!(
        [&read["encoding"], &read["content"]],
        ["base64", "/yBbUkVEQUNURURd"]
    );
    assert_eq!(
        client
            .call("file_stat", json!({ "path": "project/a" }))
            .ok()["type"],
        "file"
    );
    let record: Value = host
        .cli(["audit", "--json"])
        .stdout
        .lines()
        .next()
        .unwrap()
        .parse()
        .unwrap();
    assert_eq!([&record["tool"], &record["outcome"]], ["exec", "exited"]);

    let mut client = serve_with(&host, &words, &["--compat", "stoat"]);
    let run = client
        .call("exec", json!({ "vm": "local", "argv": ["echo", "stdout"] }))
        .ok();
    assert_eq!(run["stdout"], "[REDACTED]\n");
}

#[test]
fn a_diff_says_when_it_is_redacted() {
    let host = repository();
    let mut client = serve_with(&host, &["made-up-key"], &[]);
    let view = client.review("echo made-up-key > a; echo plain > b");
    let mut diff = |path| {
        client
            .call(
                "job_diff",
                json!({ "job_id": view["job_id"], "path": path }),
            )
            .ok()
    };
    let page = diff("a");
    assert!(
        page["redacted"] == true && page["diff"].as_str().unwrap().contains("+[REDACTED]"),
        "{page}"
    );
    assert_eq!(diff("b")["redacted"], Value::Null);
}

#[test]
fn writing_the_marker_gets_a_note() {
    let host = Host::new();
    let mut client = host.serve();
    let mut notes = |tool, arguments| client.call(tool, arguments).ok()["notes"].to_string();
    assert_eq!(
        notes("file_write", json!({ "path": "plain", "content": "KEY=1" })),
        "null"
    );
    assert!(
        notes(
            "file_write",
            json!({ "path": "new", "content": "KEY=[REDACTED]" })
        )
        .contains("as plain text")
    );
    assert!(
        notes(
            "file_edit",
            json!({ "path": "plain", "old": "1", "new": "[REDACTED]" })
        )
        .contains("as plain text")
    );
}

#[test]
fn output_that_ends_like_the_start_of_a_key_is_shown_while_the_command_waits() {
    let host = Host::new();
    let mut client = serve_with(&host, &["made-up-secret"], &[]);
    for (stream, descriptor) in [("stdout", 1), ("stderr", 2)] {
        for text in ["Waiting for changes", "Loading hf_hub", "Ask the ma"] {
            let id = client.background(&format!("printf '{text}' >&{descriptor}; sleep 600"));
            let run = client
                .call(
                    "job_wait",
                    json!({ "job_id": id, "until": text, "wait": 600 }),
                )
                .ok();
            assert_eq!([&run["state"], &run[stream]], ["running", text]);
            client.on_job("job_kill", &run).ok();
        }
    }
    let split = client.exec("printf made-u; sleep 0.3; printf p-secret");
    assert_eq!(split["stdout"], "[REDACTED]");
}
