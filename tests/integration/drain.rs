//! `cordon drain` lets jobs finish, and then has the server exit.

use std::fs::File;
use std::process::Stdio;

use nix::sys::signal::Signal;
use nix::sys::stat::Mode;
use serde_json::{Value, json};

use crate::support::{Host, HttpServer, Process, Reply, eventually};

const UNTIL_GO: &str = "until [ -e go ]; do sleep 0.02; done";

fn exec(server: &HttpServer, script: &str, mut more: Value) -> Reply {
    more["script"] = script.into();
    more["cwd"] = "project".into();
    server.call_as(&server.token, "exec", more)
}

fn drain(host: &Host, server: &HttpServer) -> Process {
    let drain = Process::spawn(
        host.cordon(["drain"])
            .stdout(Stdio::null())
            .stderr(Stdio::null()),
    );
    eventually("it refuses jobs", || {
        exec(server, "true", json!({})).0["isError"] == true
    });
    drain
}

#[test]
fn jobs_finish_with_their_services_and_then_the_server_exits() {
    let host = Host::new().with_probe();
    host.config("rate.per_second = 0");
    let mut server = host.serve_http();
    exec(&server, "probe serve 5432", json!({ "service": true })).ok();
    let job = exec(
        &server,
        &format!("{UNTIL_GO}; probe talk 5432 > heard"),
        json!({ "wait": 0 }),
    )
    .ok();
    let mut drain = drain(&host, &server);
    exec(&server, "true", json!({})).refused("unavailable", "draining");
    let status = server
        .call_as(
            &server.token,
            "job_status",
            json!({ "job_id": job["job_id"] }),
        )
        .ok();
    assert_eq!(status["state"], "running");

    host.write("go", "");
    assert_eq!(drain.exit_code(), Some(0));
    assert_eq!(server.process.exit_code(), Some(0));
    assert_eq!(host.read("heard"), "served\n");
    assert!(host.jobs().iter().all(|job| job["state"] != "running"));
}

#[test]
fn after_a_time_out_or_a_killed_drain_the_server_takes_jobs_again() {
    let host = Host::new();
    host.config("rate.per_second = 0");
    let server = host.serve_http();
    exec(&server, UNTIL_GO, json!({ "wait": 0 })).ok();
    host.cli(["drain", "--timeout", "0.3"]).exits(124);
    exec(&server, "true", json!({})).ok();
    drain(&host, &server).signal(Signal::SIGKILL);
    eventually("it takes jobs", || {
        exec(&server, "true", json!({})).0["isError"] != true
    });
}

#[test]
fn a_drain_returns_only_when_an_idle_server_has_exited() {
    for flags in [&[][..], &["--timeout", "0"]] {
        let host = Host::new();
        let server = host.serve_http();
        host.cli([&["drain"], flags].concat()).succeeds();
        let files = std::fs::read_dir(format!("/proc/{}/fd", server.process.0.id()));
        assert_eq!(files.into_iter().flatten().count(), 0);
    }
}

#[test]
fn a_stdio_server_is_drained_only_with_all() {
    let host = Host::new();
    let mut client = host.serve();
    client.exec("true");
    assert_eq!(host.cli(["drain", "--json"]).json()["drained"], 0);
    client.exec("true");
    assert_eq!(host.cli(["drain", "--all", "--json"]).json()["drained"], 1);
}

#[test]
fn the_state_is_not_touched_and_a_server_that_does_not_answer_is_named() {
    let host = Host::new();
    host.serve().exec("true");
    let database = host.write("~/.local/state/cordon/cordon.db", "no database");
    host.cli(["drain"]).succeeds();

    // A released server reads its FIFO, and passes over what it does not know.
    let fifo = host.path("~/.local/state/cordon/servers/77");
    nix::unistd::mkfifo(&*fifo, Mode::S_IRWXU).unwrap();
    let fifo = File::options().read(true).write(true).open(fifo).unwrap();
    let old = Process::spawn(
        host.command("sh")
            .args(["-c", "while read line; do :; done", "serve", "--http"])
            .stdin(fifo),
    );
    host.cli(["drain"])
        .exits(1)
        .fails_with(&format!("process {} (", old.0.id()));
    assert_eq!(std::fs::read_to_string(database).unwrap(), "no database");
}
