//! A sandbox that was built ahead acts exactly like one that is built for the call.

use std::time::Instant;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::support::{Client, Host, children_of, eventually, has_cgroup, status_of};

/// Runs `script`, and waits for the warm sandbox that follows. Returns the run, and the warm
/// sandbox's init.
pub fn warm_up(client: &mut Client, script: &str) -> (Value, i32) {
    let launcher = client.server.children()[0];
    let before = children_of(launcher);
    let run = client.exec(script);
    let mut warm = None;
    eventually("a warm sandbox is ready", || {
        warm = children_of(launcher)
            .into_iter()
            .find(|init| !before.contains(init) && is_warm(*init, launcher));
        warm.is_some()
    });
    (run, warm.unwrap())
}

/// Whether `init` is confined, has said so, and has run no command.
fn is_warm(init: i32, launcher: i32) -> bool {
    let filters = |pid| status_of(pid, "Seccomp_filters");
    let is_confined = filters(init) > filters(launcher) && status_of(init, "Threads") == Some(1);
    // Read last: once it is confined, it sleeps only to wait for an order.
    let stat = std::fs::read_to_string(format!("/proc/{init}/stat")).unwrap_or_default();
    let fields: Vec<_> = stat
        .rsplit(") ")
        .next()
        .unwrap_or_default()
        .split(' ')
        .collect();
    let state = fields.first();
    let faults_of_reaped_children = fields.get(8);
    is_confined && state == Some(&"S") && faults_of_reaped_children == Some(&"0")
}

/// Whether `init` is the one that runs the next call.
fn serves_next_call(client: &mut Client, init: i32) -> bool {
    let job_id = client.background("sleep 60");
    let is_used = !children_of(init).is_empty();
    client.call("job_kill", json!({ "job_id": job_id })).ok();
    is_used
}

#[test]
fn a_warm_sandbox_serves_one_call_and_passes_nothing_on() {
    let host = Host::new();
    let mut client = host.serve();
    let script = "ls /tmp/mark ~/mark /dev/shm/mark; echo $$; touch /tmp/mark ~/mark /dev/shm/mark; sleep 60 &";
    let (cold, mut warm) = warm_up(&mut client, script);
    assert_eq!(
        cold["stderr"]
            .as_str()
            .unwrap()
            .matches("No such file")
            .count(),
        3
    );
    assert!(serves_next_call(&mut client, warm));
    for _ in 0..5 {
        eventually("the last one has gone", || status_of(warm, "Pid").is_none());
        let run = client.exec(script);
        assert_eq!(
            [&run["stdout"], &run["stderr"], &run["sandbox"]],
            [&cold["stdout"], &cold["stderr"], &cold["sandbox"]]
        );
        warm = warm_up(&mut client, script).1;
        client.exec(script);
    }
}

#[test]
fn whatever_the_host_changes_a_call_sees_what_a_new_server_would() {
    let look = "cat file .env ~/data/file ~/.cache/pip/file; git config a.b; git config own.key 1; touch .git/hooks/x; \
        touch ~/.cache/uv/new && rm ~/.cache/uv/new";
    for change in [
        "echo two > file",
        "cd ..; mv project old; cp -r old project; echo two > project/file",
        "echo secret > .env",
        "mkdir ~/data; echo data > ~/data/file",
        "git config a.b c",
        // The same inode comes back, but its mount has fallen off.
        "ln .git/config same; rm .git/config; mv same .git/config",
        "rm -r .git/hooks; mkdir .git/hooks",
        "$CORDON run -- sh -c 'echo cached > ~/.cache/pip/file'",
        "rm -r ~/.local/state/cordon/caches",
    ] {
        let host = Host::new();
        host.profile(
            "command",
            "extends = 'command'\nfiles = { read = ['~/data'], hide = ['$workspace/.env'] }",
        );
        host.write("file", "one\n");
        let mut client = host.serve();
        let (_, warm) = warm_up(&mut client, look);
        assert!(
            serves_next_call(&mut client, warm),
            "the control: without a change, it is used"
        );
        warm_up(&mut client, look);
        host.outside(change).succeeds();
        let warm = client.exec(look);
        let cold = host.serve().exec(look);
        assert_eq!(
            [&warm["stdout"], &warm["stderr"]],
            [&cold["stdout"], &cold["stderr"]],
            "{change}"
        );
        let has_leaked = host.read(".git/config").contains("own") || host.exists(".git/hooks/x");
        assert!(!has_leaked, "{change}: {warm}");
    }
}

#[test]
fn a_file_tool_sees_a_folder_that_was_replaced() {
    let host = Host::new();
    let mut client = host.serve();
    for content in ["one", "two", "three"] {
        host.outside(&format!(
            "cd; mv Work before-{content}; mkdir -p Work/project"
        ))
        .succeeds();
        host.write("file", content);
        assert_eq!(
            client
                .call("file_read", json!({ "path": "project/file" }))
                .ok()["content"],
            content
        );
    }
}

#[test]
fn a_warm_sandbox_that_was_killed_or_has_an_old_profile_is_not_used() {
    let host = Host::new();
    let mut client = host.serve();
    let (_, warm) = warm_up(&mut client, "true");
    kill(Pid::from_raw(warm), Signal::SIGKILL).unwrap();
    eventually("it is dead", || status_of(warm, "VmRSS").is_none());
    let (run, warm) = warm_up(&mut client, "touch file");
    assert_eq!(run["exit_code"], 0);

    host.profile("command", "extends = 'readonly'");
    client.server.signal(Signal::SIGHUP);
    eventually("the reload has dropped it", || {
        status_of(warm, "Pid").is_none()
    });
    assert!(
        client.exec("touch file")["stderr"]
            .as_str()
            .unwrap()
            .contains("Read-only")
    );
}

#[test]
fn a_call_whose_warm_sandbox_dies_before_it_reads_the_command_runs_once_in_another_sandbox() {
    let host = Host::new();
    let mut client = host.serve();
    let (_, warm) = warm_up(&mut client, "true");
    let signal = |signal| kill(Pid::from_raw(warm), signal).unwrap();
    let jobs = |client: &mut Client| {
        client.call("job_list", json!({})).ok()["jobs"]
            .as_array()
            .unwrap()
            .len()
    };

    signal(Signal::SIGSTOP);
    let call = client.begin(
        "exec",
        json!({ "script": "cat >> file; cat file", "stdin": "ran\n", "cwd": "project" }),
    );
    eventually("the call has taken the warm sandbox", || {
        jobs(&mut client) == 2
    });
    host.outside("test ! -e file").succeeds();
    signal(Signal::SIGKILL);
    assert_eq!(client.finish(call).ok()["stdout"], "ran\n");
    assert_eq!(jobs(&mut client), 2);
}

#[test]
fn a_file_tool_whose_warm_sandbox_was_killed_builds_another_sandbox() {
    let host = Host::new();
    host.write("file", "content");
    let mut client = host.serve();
    let launcher = client.server.children()[0];
    // The call's own init looks like a warm sandbox for a moment, so one round might miss.
    for _ in 0..5 {
        assert_eq!(
            client
                .call("file_read", json!({ "path": "project/file" }))
                .ok()["content"],
            "content"
        );
        eventually("a warm sandbox is killed", || {
            match children_of(launcher)[..] {
                [init] => {
                    is_warm(init, launcher) && kill(Pid::from_raw(init), Signal::SIGKILL).is_ok()
                }
                _ => false,
            }
        });
    }
}

#[test]
fn a_warm_sandbox_counts_against_no_limit_of_the_job() {
    let host = Host::new().with_probe();
    host.config("jobs.max_running = 1");
    if has_cgroup() {
        host.profile(
            "command",
            "extends = 'command'\n[limits]\npids = 8\nmemory = '64M'",
        );
    }
    let mut client = host.serve();
    for script in ["exec probe fork 20", "exec probe touch-megabytes 56"] {
        let cold = host.serve().exec(script);
        let (_, warm) = warm_up(&mut client, "true");
        assert_eq!(client.call("status", json!({})).ok()["running_jobs"], 0);
        assert_eq!(client.exec(script)["stdout"], cold["stdout"], "{script}");
        eventually("it has taken the warm sandbox", || {
            status_of(warm, "Pid").is_none()
        });
    }

    // Its clock starts with the call, not with the warm sandbox.
    let (_, warm) = warm_up(&mut client, "true");
    std::thread::sleep(std::time::Duration::from_millis(600));
    let began = Instant::now();
    let run = client
        .call(
            "exec",
            json!({ "argv": ["sleep", "60"], "cwd": "project", "timeout": 0.5 }),
        )
        .ok();
    assert_eq!(run["state"], "timed_out");
    assert!(
        (500..=began.elapsed().as_millis() as u64).contains(&run["duration_ms"].as_u64().unwrap()),
        "{run}"
    );
    eventually("the warm sandbox has gone", || {
        status_of(warm, "Pid").is_none()
    });
}
