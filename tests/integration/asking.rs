//! With `ask`, a connection to an unlisted host waits for the operator.

use serde_json::{Value, json};

use crate::support::{Client, Host, Terminal, eventually};

const TALK: &str = "probe talk 5432 db.example.com";

fn asking() -> (Host, Client) {
    let host = Host::new().with_probe();
    host.profile("command", "extends = 'command'\nnetwork.ask = true");
    let client = Client::start(&mut host.networked(["serve", "--root", &host.root]));
    (host, client)
}

/// Starts a job, and returns its status once it has that many requests.
fn asked(client: &mut Client, script: &str, count: usize) -> Value {
    let mut run = json!({ "job_id": client.background(script) });
    eventually("it asks", || {
        run = client.on_job("job_status", &run).ok();
        run["requests"].as_array().map(Vec::len) == Some(count)
    });
    run
}

fn first_id(run: &Value) -> &str {
    run["requests"][0]["request_id"].as_str().unwrap()
}

#[test]
fn an_allowed_request_holds_for_that_job_alone_unless_always() {
    let (host, mut client) = asking();
    let twice = format!("{TALK}; {TALK}");
    for flags in [&[][..], &["--always"]] {
        let run = asked(&mut client, &twice, 1);
        assert_eq!(run["requests"][0]["target"], "db.example.com:5432");
        let listed = host.cli(["request", "list"]);
        assert!(listed.succeeds().contains(first_id(&run)), "{listed:?}");
        host.cli([&["request", "allow", first_id(&run)], flags].concat())
            .succeeds();
        let ended = client.on_job("job_wait", &run).ok();
        assert_eq!(ended["stdout"], "far away\nfar away\n");
        assert_eq!(ended.get("requests").or(ended.get("denials")), None);
        host.cli(["request", "deny", first_id(&run)])
            .fails_with("no job waits for");
    }
    assert_eq!(client.exec(TALK)["stdout"], "far away\n");
    let audit = host.cli(["audit"]);
    assert_eq!(audit.succeeds().matches("request allow").count(), 2);
}

#[test]
fn a_denied_host_is_not_asked_about_again() {
    let (host, mut client) = asking();
    let through_proxy =
        r"printf 'CONNECT db.example.com:5432 HTTP/1.0\r\n\r\n' | probe talk ${HTTP_PROXY##*:}";
    let run = asked(&mut client, &format!("{through_proxy}; {TALK}"), 1);
    host.cli(["request", "deny", first_id(&run)]).succeeds();
    let ended = client.on_job("job_wait", &run).ok();
    let output = ended["stdout"].as_str().unwrap();
    assert!(
        output.contains(" 403 ") && !output.contains("far away"),
        "{output}"
    );
    let hint = ended["denials"][0]["hint"].as_str().unwrap();
    assert!(hint.contains("was denied"), "{ended:#}");
}

#[test]
fn a_job_has_at_most_sixteen_questions_open() {
    let (host, mut client) = asking();
    let script = "for port in $(seq 6001 6017); do probe talk $port db.example.com & done; wait";
    let mut run = asked(&mut client, script, 16);
    eventually("the last is refused", || {
        run = client.on_job("job_status", &run).ok();
        run["denials"].to_string().contains("16 requests were open")
    });
    assert_eq!(client.on_job("job_kill", &run).ok().get("requests"), None);
    assert_eq!(
        host.cli(["request", "list", "--json"]).json()["requests"],
        json!([])
    );
}

#[test]
fn progress_shows_a_request() {
    let (host, mut client) = asking();
    let arguments = json!({ "script": TALK, "cwd": "project" });
    let params = json!({ "name": "exec", "arguments": arguments, "_meta": { "progressToken": 1 } });
    let call = client.send("tools/call", params);
    client.receive(|message| {
        message["params"]
            .to_string()
            .contains("db.example.com:5432")
    });
    // Listing the host answers the question too.
    host.cli(["allow", "db.example.com:5432"]).succeeds();
    assert_eq!(client.finish(call).ok()["stdout"], "far away\n");
}

#[test]
fn allow_reaches_a_job_that_is_running() {
    let host = Host::new().with_probe();
    let mut client = Client::start(&mut host.networked(["serve", "--root", &host.root]));
    let script = format!("until {TALK} | grep far; do touch refused; sleep 0.02; done");
    let run = json!({ "job_id": client.background(&script) });
    eventually("it is refused", || host.exists("refused"));
    host.cli(["allow", "db.example.com:5432"]).succeeds();
    assert_eq!(client.on_job("job_wait", &run).ok()["stdout"], "far away\n");
}

#[test]
fn a_terminal_is_asked() {
    let (host, _) = asking();
    let terminal = Terminal::new(&host);
    let start = format!(
        "probe with-network {} $CORDON run -- sh -c '{TALK} </dev/null'\n",
        host.path("/hosts")
    );
    for (answer, outcome) in [
        ("\r", "was denied"),
        ("y\r", "far away"),
        ("a\r", "far away"),
    ] {
        terminal.press(&start);
        terminal.expect("wants to reach db.example.com:5432");
        terminal.press(answer);
        terminal.expect(outcome);
        terminal.expect("prompt> ");
    }
    terminal.press(&start);
    terminal.expect("far away");
}
