//! A model reads each thing once, and little of it.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::{Host, modern_meta};

#[test]
fn since_gives_only_what_is_new_and_until_waits_for_it() {
    let host = Host::new();
    let mut client = host.serve();
    let script = r"printf 'rea'; sleep 0.2; printf 'dy\n\303'; until test -e go; do sleep 0.02; done
        printf '\251\n'; echo ready >&2; until test -e end; do sleep 0.02; done; echo last";
    let id = client.background(script);
    let mut wait = |since: &Value, until| {
        client
            .call(
                "job_wait",
                json!({ "job_id": id, "since": since, "until": until }),
            )
            .ok()
    };
    let first = wait(&Value::Null, "ready");
    assert_eq!([&first["state"], &first["stdout"]], ["running", "ready\n"]);
    host.write("go", "");
    let second = wait(&first["cursor"], "ready");
    assert_eq!([&second["stdout"], &second["stderr"]], ["é\n", "ready\n"]);
    host.write("end", "");
    let third = wait(&second["cursor"], "ready");
    assert_eq!(
        [&third["state"], &third["stdout"], &third["stderr"]],
        ["exited", "last\n", ""]
    );

    let status = |id: &Value| json!({ "job_id": id, "since": third["cursor"] });
    assert_eq!(
        client.call("job_status", status(&json!(id))).ok()["stdout"],
        ""
    );
    let other = client.exec("true");
    client
        .call("job_status", status(&other["job_id"]))
        .refused("invalid_argument", "no cursor of");
}

#[test]
fn a_progress_bar_does_not_crowd_out_the_error() {
    let host = Host::new();
    let mut client = host.serve();
    let bar = r"seq 9000 | tr '\n' '\r'; echo";
    let id = client.background(&format!(
        "{bar}; echo the error; {bar}; echo over; sleep 60"
    ));
    let running = client
        .call("job_wait", json!({ "job_id": id, "until": "over" }))
        .ok();
    for run in [client.on_job("job_kill", &running).ok(), running] {
        assert_eq!(
            run["stdout"].as_str().unwrap().replace('\r', ""),
            "9000\nthe error\n9000\nover\n"
        );
        assert_eq!(run["truncated"], true);
    }
    let page = client
        .call("job_output", json!({ "job_id": id, "max_bytes": 6 }))
        .ok();
    assert_eq!(page["content"], "1\r2\r3\r");
}

#[test]
fn jobs_are_filtered_and_a_read_is_bounded() {
    let host = Host::new();
    host.write("../project2/file", "one\ntwo\nthree\n");
    let mut client = host.serve();
    let ended = client.exec("true")["job_id"].clone();
    let running = json!(client.background("sleep 60"));
    let other = client
        .call("exec", json!({ "script": "true", "cwd": "project2" }))
        .ok()["job_id"]
        .clone();
    for (filter, wanted) in [
        (json!({ "state": "running" }), vec![&running]),
        (json!({ "cwd": "project" }), vec![&running, &ended]),
        (json!({ "state": "exited", "limit": 1 }), vec![&other]),
        (json!({ "state": "exited", "offset": 1 }), vec![&ended]),
    ] {
        let list = client.call("job_list", filter).ok();
        assert_eq!(
            Vec::from_iter(
                list["jobs"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|job| &job["job_id"])
            ),
            wanted
        );
    }
    let page = client
        .call(
            "file_read",
            json!({ "path": "project2/file", "max_bytes": 10 }),
        )
        .ok();
    assert_eq!(
        (&page["content"], &page["truncated"]),
        (&json!("one\ntwo\n"), &json!(true))
    );
}

#[test]
fn the_list_of_all_tools_stays_under_20_kb() {
    let host = Host::new();
    // With another host, every tool is listed.
    host.write(
        "~/.config/cordon/hosts.toml",
        "[hosts.far]\nssh = 'far.example.com'",
    );
    let server = host.serve_http();
    let headers = [
        ("MCP-Protocol-Version", "2026-07-28"),
        ("Mcp-Method", "tools/list"),
    ];
    let request = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/list", "params": { "_meta": modern_meta() } });
    let list = server.send("POST", &headers, &request.to_string()).result();
    let read = |tool: &Value| json!({ "name": tool["name"], "description": tool["description"], "inputSchema": tool["inputSchema"] });
    let read = json!(Vec::from_iter(
        list["tools"].as_array().unwrap().iter().map(read)
    ))
    .to_string();
    assert!(read.contains("file_transfer") && read.contains("pkg_install"));
    assert!(read.len() < 20_000, "{}", read.len());
}

#[test]
fn a_client_hears_when_a_reload_changes_its_tools() {
    let host = Host::new();
    let mut client = host.serve();
    let is_change = |message: &Value| message["method"] == "notifications/tools/list_changed";
    let mut names = || client.request("tools/list", json!({})).to_string();
    assert!(names().contains(r#""name":"file_search""#) && !names().contains("file_transfer"));
    host.config("tools.file_read.enabled = false");
    client.server.signal(Signal::SIGHUP);
    client.receive(is_change);
    assert!(
        !client
            .request("tools/list", json!({}))
            .to_string()
            .contains(r#""name":"file_search""#)
    );
}
