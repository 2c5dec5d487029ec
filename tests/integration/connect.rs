//! `cordon connect` gives a stdio client a remote server, over TLS.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::json;

use crate::support::{Client, Host, Outcome, Process, eventually, modern_meta};

pub fn serve(host: &Host, address: &str) -> (Process, String) {
    let mut server = Process::spawn(
        host.cordon(["serve", "--http", address])
            .stderr(Stdio::piped()),
    );
    let mut log = BufReader::new(server.0.stderr.take().unwrap())
        .lines()
        .map(Result::unwrap);
    let url = log
        .find_map(|line| Some(line.split_once("listening on ")?.1.to_owned()))
        .unwrap();
    std::thread::spawn(move || log.count());
    (server, url)
}

pub fn bridge(host: &Host, url: &str, token: &str) -> Command {
    let mut command = host.cordon([
        "connect",
        url,
        "--ca",
        &host.path("~/.config/cordon/tls/ca.pem"),
    ]);
    command.env("CORDON_TOKEN", token);
    command
}

#[test]
fn calls_and_cancels_get_through_in_both_eras_and_after_a_restart() {
    let host = Host::new();
    let token = host.cli(["setup", "--json"]).json()["token"]
        .as_str()
        .unwrap()
        .to_owned();
    let (server, url) = serve(&host, "127.0.0.1:0");
    let mut legacy = Client::start(&mut bridge(&host, &url, &token));
    let mut modern = Client::uninitialized(&mut bridge(&host, &url, &token));

    for (client, meta) in [(&mut legacy, json!({})), (&mut modern, modern_meta())] {
        let call = |client: &mut Client, name, arguments| {
            client.send(
                "tools/call",
                json!({ "name": name, "arguments": arguments, "_meta": meta }),
            )
        };
        let slow = call(
            client,
            "exec",
            json!({ "script": "touch started; sleep 60", "cwd": "project" }),
        );
        eventually("it has started", || {
            std::fs::remove_file(host.path("started")).is_ok()
        });
        let quick = call(client, "exec", json!({ "script": "echo é" }));
        assert_eq!(client.finish(quick).ok()["stdout"], "é\n");
        client.notify("notifications/cancelled", json!({ "requestId": slow }));
        eventually("it is cancelled", || {
            host.cli(["job", "list", "--json"]).json()["jobs"][1]["state"] == "cancelled"
        });
    }

    drop(server);
    let lost = legacy.request("tools/list", json!({}));
    assert!(
        lost["error"]["message"]
            .as_str()
            .unwrap()
            .contains("Connection refused"),
        "{lost}"
    );
    let _server = serve(&host, url.split('/').nth(2).unwrap());
    assert_eq!(legacy.exec("echo again")["stdout"], "again\n");

    legacy.begin(
        "exec",
        json!({ "script": "touch started; sleep 60", "cwd": "project" }),
    );
    eventually("it has started", || host.exists("started"));
    drop(legacy.server.0.stdin.take());
    assert_eq!(legacy.server.exit_code(), Some(0));
    eventually("it is cancelled", || {
        host.cli(["job", "list", "--json"]).json()["jobs"][0]["state"] == "cancelled"
    });
}

#[test]
fn a_wrong_token_or_authority_is_an_error_with_its_fix() {
    let host = Host::new();
    host.cli(["setup"]).succeeds();
    let (_server, url) = serve(&host, "127.0.0.1:0");
    let error = |command: &mut Command| {
        Client::uninitialized(command).request("ping", json!({}))["error"]["message"].to_string()
    };
    assert!(error(&mut bridge(&host, &url, "wrong")).contains("set CORDON_TOKEN"));
    assert!(
        error(host.cordon(["connect", &url]).env("CORDON_TOKEN", "wrong")).contains("with --ca")
    );
    Outcome::of(&mut host.cordon(["connect", &url])).fails_with("CORDON_TOKEN is not set");
}
