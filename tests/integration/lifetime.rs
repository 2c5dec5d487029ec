//! However a call ends, nothing of it is left: not a process that left its session and ignores
//! TERM, not a cgroup and not a mount.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::support::{Host, Process, eventually, has_cgroup};

fn host() -> Host {
    Host::new().with_probe()
}

fn stubborn(host: &Host) -> Value {
    json!({ "argv": ["probe", "linger", host.path("lock")], "cwd": "project" })
}

/// What a running `probe linger` occupies.
struct Traces {
    lock: String,
    cgroups: Vec<PathBuf>,
}

impl Traces {
    fn once_running(host: &Host) -> Self {
        let lock = host.path("lock");
        eventually("the command is up", || {
            fs::read(&lock).is_ok_and(|content| content == b"up")
        });
        let command = format!("probe\0linger\0{lock}\0");
        let mut processes = fs::read_dir("/proc")
            .unwrap()
            .map(|entry| entry.unwrap().path());
        let process = processes.find(|process| {
            fs::read(process.join("cmdline")).is_ok_and(|line| line == command.as_bytes())
        });
        let table = fs::read_to_string(process.unwrap().join("cgroup")).unwrap();
        let folders = table.lines().map(|line| {
            PathBuf::from(format!(
                "/sys/fs/cgroup/{}",
                line.split_once(':').unwrap().1.replacen(':', "", 1)
            ))
        });
        let cgroups = folders
            .filter(|folder| {
                folder
                    .file_name()
                    .unwrap()
                    .to_string_lossy()
                    .starts_with("cordon-")
            })
            .collect();

        let traces = Self { lock, cgroups };
        assert!(traces.is_alive());
        assert_eq!(
            traces.cgroups.iter().any(|folder| folder.exists()),
            has_cgroup()
        );
        traces
    }

    fn is_alive(&self) -> bool {
        File::open(&self.lock).unwrap().try_lock().is_err()
    }

    #[track_caller]
    fn vanish(&self) {
        eventually("every process is gone", || !self.is_alive());
        eventually("the cgroup is gone", || {
            !self.cgroups.iter().any(|folder| folder.exists())
        });
        let top = self.lock.split("/home/Work").next().unwrap();
        assert!(
            !fs::read_to_string("/proc/self/mountinfo")
                .unwrap()
                .contains(top)
        );
    }
}

#[test]
fn a_run_ends_with_its_command_and_takes_the_children_along() {
    let host = host();
    host.outside("$CORDON run -- probe abandon lock | cat")
        .succeeds_with("lingering");
    File::open(host.path("lock")).unwrap().try_lock().unwrap();
    assert_eq!(
        host.serve().exec("probe abandon lock")["stdout"],
        "lingering\n"
    );
    File::open(host.path("lock")).unwrap().try_lock().unwrap();
}

#[test]
fn a_signal_to_cordon_run_ends_everything() {
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGKILL] {
        let host = host();
        let mut run = Process::spawn(
            host.cordon(["run", "probe", "linger", &host.path("lock")])
                .stdout(Stdio::null()),
        );
        let traces = Traces::once_running(&host);
        run.signal(signal);
        assert_eq!(run.exit_code(), (signal != Signal::SIGKILL).then_some(137));
        eventually("every process is gone", || !traces.is_alive());
        // After `kill -9` nobody is left to remove the cgroup, so a later start does.
        eventually("a later start sweeps", || {
            host.inside("true").code == Some(0)
                && !traces.cgroups.iter().any(|folder| folder.exists())
        });
        traces.vanish();
    }
}

#[test]
fn a_command_that_stops_itself_does_not_escape_its_time_out() {
    host()
        .run(["--timeout", "0.5", "sh", "-c", "kill -STOP $$"])
        .exits(124);
}

#[test]
fn term_comes_first_and_reaches_every_process() {
    let host = host();
    let mut client = host.serve();
    // The command itself dies at once. Its child takes a moment to tidy up.
    let script = "setsid sh -c 'trap \"sleep 0.2; echo tidy; exit\" TERM; touch up; sleep 30 & wait'; echo never";
    let job_id = client.background(script);
    eventually("the command is up", || host.exists("up"));
    let run = client.call("job_kill", json!({ "job_id": job_id })).ok();
    assert_eq!([&run["state"], &run["stdout"]], ["killed", "tidy\n"]);
}

#[test]
fn a_time_out_ends_everything_and_keeps_the_output() {
    let host = host();
    let mut client = host.serve();
    let mut arguments = stubborn(&host);
    arguments["timeout"] = 3.into();
    let id = client.begin("exec", arguments);
    let traces = Traces::once_running(&host);
    let run = client.finish(id).ok();
    assert!(!traces.is_alive());
    assert_eq!(
        [&run["state"], &run["signal"], &run["stdout"]],
        ["timed_out", "SIGKILL", "lingering\n"]
    );
    traces.vanish();
}

#[test]
fn a_cancel_over_stdio_ends_everything() {
    let host = host();
    let mut client = host.serve();
    let id = client.begin("exec", stubborn(&host));
    let traces = Traces::once_running(&host);
    client.notify("notifications/cancelled", json!({ "requestId": id }));
    traces.vanish();
    eventually("the job says so", || {
        client.call("job_list", json!({})).ok()["jobs"][0]["state"] == "cancelled"
    });
}

#[test]
fn closing_stdin_ends_the_server_and_everything_else() {
    let host = host();
    let mut client = host.serve();
    client.begin("exec", stubborn(&host));
    let traces = Traces::once_running(&host);
    drop(client.server.0.stdin.take());
    assert_eq!(client.server.exit_code(), Some(0));
    assert!(!traces.is_alive());
    traces.vanish();
}

#[test]
fn a_signal_to_the_server_ends_everything() {
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGKILL] {
        let host = host();
        let mut client = host.serve();
        client.begin("exec", stubborn(&host));
        let traces = Traces::once_running(&host);
        client.server.signal(signal);
        assert_eq!(
            client.server.exit_code(),
            (signal != Signal::SIGKILL).then_some(0)
        );
        traces.vanish();
        assert_eq!(
            host.cli(["job", "list", "--json"]).json()["jobs"][0]["state"],
            "interrupted"
        );
    }
}

#[test]
fn a_killed_launcher_takes_its_sandboxes_along_and_is_replaced() {
    let host = host();
    let mut client = host.serve();
    let id = client.begin("exec", stubborn(&host));
    let traces = Traces::once_running(&host);
    let [launcher] = client.server.children()[..] else {
        panic!("the server has one child")
    };
    assert_eq!(fs::read(format!("/proc/{launcher}/environ")).unwrap(), b"");
    kill(Pid::from_raw(launcher), Signal::SIGKILL).unwrap();

    assert_eq!(
        client.finish(id).ok()["notes"][0],
        "the whole sandbox was killed from outside"
    );
    traces.vanish();
    assert_eq!(client.exec("echo again")["stdout"], "again\n");
}

#[test]
fn a_dropped_connection_ends_everything_without_a_session() {
    let host = host();
    let server = host.serve_http();
    // No progress token was sent, and yet the headers come while the command runs.
    let response = server.call_modern(&[], "exec", stubborn(&host));
    assert_eq!(
        (response.status, response.header("content-type")),
        (200, "text/event-stream")
    );
    let traces = Traces::once_running(&host);
    drop(response);
    traces.vanish();
}

#[test]
fn in_a_session_a_dropped_connection_a_cancel_and_a_delete_each_end_everything() {
    for way in ["drop", "cancel", "delete"] {
        let host = host();
        let server = host.serve_http();
        let session = server.initialize("2025-11-25");
        let response = server.call_in_session(&[], &session, "exec", stubborn(&host));
        let traces = Traces::once_running(&host);
        match way {
            "drop" => drop(response),
            "cancel" => server.notify(
                &session,
                "notifications/cancelled",
                json!({ "requestId": 1 }),
            ),
            _ => assert_eq!(
                server
                    .send("DELETE", &[("Mcp-Session-Id", &session)], "")
                    .status,
                202
            ),
        }
        traces.vanish();
    }
}

#[test]
fn revoking_a_token_ends_its_jobs() {
    let host = host();
    let server = host.serve_http();
    let mut arguments = stubborn(&host);
    arguments["wait"] = 0.into();
    server.call_modern(&[], "exec", arguments).result();
    let traces = Traces::once_running(&host);
    host.cli(["token", "revoke", "test"]).succeeds();
    assert_eq!(server.call_modern(&[], "status", json!({})).status, 401);
    traces.vanish();
}

#[test]
fn a_long_call_sends_progress_and_outlasts_idle_threads() {
    let host = host();
    let mut client = host.serve();
    let arguments =
        json!({ "script": "until test -e go; do sleep 0.1; done; echo done", "cwd": "project" });
    let id = client.send(
        "tools/call",
        json!({ "name": "exec", "arguments": arguments, "_meta": { "progressToken": "p" } }),
    );
    for count in [1.0, 2.0] {
        let progress = client.receive(|message| message["method"] == "notifications/progress");
        assert_eq!(
            (
                &progress["params"]["progressToken"],
                progress["params"]["progress"].as_f64()
            ),
            (&json!("p"), Some(count))
        );
    }
    host.write("go", "");
    assert_eq!(client.finish(id).ok()["stdout"], "done\n");
}
