//! Nothing slow delays a ping, a cancel, a kill or a time-out, and a job can be ended at every
//! stage.
//!
//! No test here measures time. Each keeps the obstacle in place until the effect has been seen.

use std::fs::File;
use std::io::Write;
use std::net::TcpStream;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::support::{Client, Host, Response, children_of, eventually};
use crate::warm::warm_up;

/// Shows that it runs, and that it has been told to end.
fn reports_its_end(name: &str) -> String {
    format!(
        "trap 'touch {name}.ended; exit' TERM; touch {name}.began; while :; do sleep 0.05; done"
    )
}

fn start(client: &mut Client, script: &str) -> Value {
    client
        .call(
            "exec",
            json!({ "script": script, "cwd": "project", "wait": 0 }),
        )
        .ok()
}

fn final_state(client: &mut Client, run: &Value) -> Value {
    client.on_job("job_wait", run).ok()["state"].take()
}

/// Stops a process until this is dropped.
struct Stopped(Pid);

impl Stopped {
    fn new(pid: i32) -> Self {
        kill(Pid::from_raw(pid), Signal::SIGSTOP).unwrap();
        Self(Pid::from_raw(pid))
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        let _ = kill(self.0, Signal::SIGCONT);
    }
}

#[test]
fn with_the_database_locked_jobs_are_ended_first_and_recorded_afterwards() {
    let host = Host::new();
    let mut client = host.serve();
    let killed = start(&mut client, &reports_its_end("killed"));
    let cancelled = client.begin(
        "exec",
        json!({ "script": reports_its_end("cancelled"), "cwd": "project" }),
    );
    let late = json!({ "script": reports_its_end("late"), "cwd": "project", "timeout": 4 });
    let late = client.begin("exec", late);
    let names = ["killed", "cancelled", "late"];
    eventually("all have begun", || {
        names
            .iter()
            .all(|name| host.exists(&format!("{name}.began")))
    });

    let database = host.database();
    database.execute_batch("BEGIN IMMEDIATE").unwrap();
    let blocked =
        [(); 8].map(|()| client.begin("exec", json!({ "script": "touch ran", "cwd": "project" })));
    assert_eq!(client.request("ping", json!({}))["result"], json!({}));
    let killing = client.begin("job_kill", json!({ "job_id": killed["job_id"] }));
    client.notify("notifications/cancelled", json!({ "requestId": cancelled }));
    eventually("all have ended", || {
        names
            .iter()
            .all(|name| host.exists(&format!("{name}.ended")))
    });
    assert!(
        !host.exists("ran"),
        "nothing starts without its audit record"
    );

    database.execute_batch("COMMIT").unwrap();
    client.finish(killing).ok();
    assert_eq!(final_state(&mut client, &killed), "killed");
    assert_eq!(client.finish(late).ok()["state"], "timed_out");
    for call in blocked {
        assert_eq!(client.finish(call).ok()["exit_code"], 0);
    }
    assert!(
        host.cli(["audit", "--json"])
            .succeeds()
            .contains("job_kill")
    );
}

#[test]
fn with_the_database_locked_the_health_check_and_a_ping_are_answered() {
    let host = Host::new();
    let server = host.serve_http();
    let session = server.initialize("2025-06-18");
    let database = host.database();
    database.execute_batch("BEGIN IMMEDIATE").unwrap();
    let blocked = [(); 8].map(|()| server.begin_modern(&[], "exec", json!({ "argv": ["true"] })));

    for id in 10..30 {
        let mut probe = TcpStream::connect(&server.address).unwrap();
        probe
            .write_all(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
            .unwrap();
        assert_eq!(Response::read(probe).status, 200);
        let ping = json!({ "jsonrpc": "2.0", "id": id, "method": "ping" }).to_string();
        assert_eq!(
            server
                .send("POST", &[("Mcp-Session-Id", &session)], &ping)
                .result(),
            json!({})
        );
    }

    // Had the server waited for the lock until it gave up, these would have failed by now.
    database.execute_batch("COMMIT").unwrap();
    for call in blocked {
        assert_eq!(
            Response::read(call).result()["structuredContent"]["exit_code"],
            0
        );
    }
}

#[test]
fn a_job_that_waits_for_a_locked_cache_can_be_killed_and_times_out() {
    let host = Host::new();
    host.inside("echo kept > ~/.cache/pip/file").succeeds();
    let caches = File::open(host.path("~/.local/state/cordon/caches")).unwrap();
    caches.lock().unwrap();
    let mut client = host.serve();
    let blocked = [(); 8].map(|()| {
        client.begin(
            "exec",
            json!({ "script": "cat ~/.cache/pip/file", "cwd": "project" }),
        )
    });

    assert_eq!(client.request("ping", json!({}))["result"], json!({}));
    let late = client
        .call(
            "exec",
            json!({ "script": "touch ran", "cwd": "project", "timeout": 1 }),
        )
        .ok();
    assert_eq!(late["state"], "timed_out");
    let killed = start(&mut client, "touch ran");
    assert_eq!(client.on_job("job_kill", &killed).ok()["state"], "killed");

    caches.unlock().unwrap();
    for call in blocked {
        assert_eq!(client.finish(call).ok()["stdout"], "kept\n");
    }
    assert!(!host.exists("ran"));
}

#[test]
fn a_run_is_planned_when_it_gets_its_place() {
    let host = Host::new();
    host.config("jobs.max_running = 1");
    host.profile(
        "command",
        "extends = 'command'\nfiles.hide = ['$workspace/.env']",
    );
    let mut client = host.serve();
    start(&mut client, "until test -e go; do sleep 0.05; done");
    let waiting = client.begin(
        "exec",
        json!({ "script": "cat .env plain", "cwd": "project" }),
    );
    eventually("it waits", || {
        host.cli(["audit", "--json"])
            .succeeds()
            .contains("cat .env")
    });

    host.write(".env", "hidden\n");
    host.write("plain", "shown\n");
    host.write("go", "");
    let run = client.finish(waiting).ok();
    assert_eq!(run["stdout"], "shown\n");
    assert!(
        run["stderr"]
            .as_str()
            .unwrap()
            .contains(".env: Permission denied"),
        "{run}"
    );
}

#[test]
fn a_job_whose_init_has_stalled_is_ended_with_its_init() {
    let host = Host::new();
    let mut client = host.serve();
    let launcher = client.server.children()[0];
    for (arguments, state) in [
        (json!({ "wait": 0 }), "killed"),
        (json!({ "timeout": 1 }), "timed_out"),
    ] {
        let (_, init) = warm_up(&mut client, "true");
        let _stalled = Stopped::new(init);
        let mut arguments = arguments;
        arguments["script"] = "touch ran".into();
        arguments["cwd"] = "project".into();
        let run = client.call("exec", arguments).ok();
        if state == "killed" {
            client.on_job("job_kill", &run).ok();
        }
        assert_eq!(final_state(&mut client, &run), state);
        eventually("its init has gone", || {
            !children_of(launcher).contains(&init)
        });
    }
    assert!(!host.exists("ran"));
}

#[test]
fn a_signal_to_a_job_that_has_not_started_has_its_default_effect() {
    let host = Host::new();
    let mut client = host.serve();
    let stalled = Stopped::new(client.server.children()[0]);
    let mut signalled = |signal: &str| {
        let run = start(&mut client, &format!("touch {signal}"));
        client
            .call(
                "job_kill",
                json!({ "job_id": run["job_id"], "signal": signal }),
            )
            .ok();
        run
    };
    let ended = ["TERM", "INT", "HUP", "KILL", "USR1"].map(|signal| (signal, signalled(signal)));
    let ignored = ["CONT", "WINCH"].map(|signal| (signal, signalled(signal)));
    for (signal, run) in &ended {
        assert_eq!(final_state(&mut client, run), "killed", "{signal}");
    }

    drop(stalled);
    for (signal, run) in &ignored {
        assert_eq!(final_state(&mut client, run), "exited", "{signal}");
        assert!(host.exists(signal));
    }
    assert!(ended.iter().all(|(signal, _)| !host.exists(signal)));
}
