//! Calls that are passed to another cordon. A real sshd and Slurm are in tests/clients.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::support::{Host, eventually};

/// Makes `far` the host of that name. `extra` goes on from its table.
pub fn link(near: &Host, far: &Host, extra: &str) {
    let start = format!(
        "echo $$ >> ~/starts; exec $CORDON serve --root {}",
        far.root
    );
    let command = json!(["env", format!("HOME={}", far.home), "sh", "-c", start]);
    near.write(
        "~/.config/cordon/hosts.toml",
        format!("[hosts.Far]\ncommand = {command}\n{extra}"),
    );
}

fn far_jobs(far: &Host) -> Value {
    far.cli(["job", "list", "--json"]).json()["jobs"].take()
}

#[test]
fn tools_work_there_under_its_own_profiles_on_one_kept_connection() {
    let near = Host::new();
    let far = Host::new();
    assert!(
        !near
            .serve()
            .request("tools/list", json!({}))
            .to_string()
            .contains("host_list")
    );
    link(
        &near,
        &far,
        "[hosts.dead]\ncommand = ['sleep', '20']\n[hosts.bare]\ncommand = ['sh', '-c', 'cordon-is-absent serve']",
    );
    far.profile("command", "extends = 'command'\nenv.set.WHERE = 'far'");
    far.write("picture", b"\x89PNG\r\n\x1a\n\xff");
    let mut client = near.serve();
    client.begin("status", json!({ "host": "dead" }));

    let run = client
        .call(
            "exec",
            json!({ "host": " FAR ", "script": "echo $WHERE | tee made", "cwd": "project" }),
        )
        .ok();
    assert_eq!(
        (&run["stdout"], far.read("made"), near.exists("made")),
        (&json!("far\n"), "far\n".into(), false)
    );
    assert_eq!(
        client
            .call(
                "job_status",
                json!({ "host": "far", "job_id": run["job_id"] })
            )
            .ok(),
        run
    );
    client
        .on_job("job_status", &run)
        .refused("not_found", "no job");
    assert_eq!(
        client
            .call(
                "file_read",
                json!({ "host": "far", "path": "project/picture" })
            )
            .0["content"][1]["type"],
        "image"
    );
    client
        .call(
            "file_read",
            json!({ "host": "far", "path": near.path("x") }),
        )
        .refused("access_denied", "outside the roots");
    assert_eq!(
        client
            .call("exec", json!({ "host": "local", "script": "echo $WHERE" }))
            .ok()["stdout"],
        "\n"
    );
    assert_eq!(far.read("~/starts").lines().count(), 1);

    client
        .call("status", json!({ "host": "bare" }))
        .refused("unavailable", "has no cordon");
    client
        .call("status", json!({ "host": "fra" }))
        .refused("not_found", "the nearest is `far`");
    let hosts = client.call("host_list", json!({})).ok()["hosts"].take();
    assert_eq!(
        (
            hosts[2]["name"].as_str(),
            &hosts[2]["connected"],
            &hosts[0]["connected"]
        ),
        (Some("far"), &json!(true), &json!(false))
    );
    assert!(
        near.cli(["audit"]).succeeds().contains(r#""host":" FAR ""#)
            && far.cli(["audit"]).succeeds().contains("stdio:stdio exec")
    );
}

#[test]
fn a_link_that_breaks_or_falls_silent_is_reopened_and_nothing_is_sent_twice() {
    let near = Host::new();
    let far = Host::new();
    link(&near, &far, "link_timeout = 4");
    let mut client = near.serve();
    for (round, (signal, cause)) in [
        (Signal::SIGKILL, "SIGKILL"),
        (Signal::SIGSTOP, "nothing came back"),
    ]
    .into_iter()
    .enumerate()
    {
        let call = client.begin(
            "exec",
            json!({ "host": "far", "script": "echo >> ran; sleep 60", "cwd": "project" }),
        );
        eventually("it has started", || {
            far.exists("ran") && far.read("ran").len() > round
        });
        kill(
            Pid::from_raw(
                far.read("~/starts")
                    .lines()
                    .last()
                    .unwrap()
                    .parse()
                    .unwrap(),
            ),
            signal,
        )
        .unwrap();
        client.finish(call).refused("unavailable", cause);
        assert_eq!(
            client.call("job_list", json!({ "host": "far" })).ok()["jobs"][0]["state"],
            "interrupted"
        );
        assert_eq!(far.read("ran").len(), round + 1);
    }

    // The far side ends its work by itself when this one falls silent.
    client
        .call(
            "exec",
            json!({ "host": "far", "script": "sleep 60", "wait": 0 }),
        )
        .ok();
    client.server.signal(Signal::SIGSTOP);
    eventually("it is ended", || {
        far_jobs(&far)[0]["state"] == "interrupted"
    });
}

#[test]
fn a_tokens_hosts_level_and_own_jobs_hold_there_too() {
    let near = Host::new();
    let far = Host::new();
    link(&near, &far, "");
    let server = near.serve_http();
    let token = |name, flags: &[&str]| {
        format!(
            "Bearer {}",
            near.cli([&["token", "add", name], flags].concat())
                .succeeds()
        )
    };
    let call = |token: &str, tool, arguments| {
        server
            .call_modern(&[("Authorization", token)], tool, arguments)
            .result()["structuredContent"]
            .take()
    };
    let only_far = token("a", &["--access", "exec", "--host", "far"]);
    let other = token("b", &["--access", "exec"]);
    let only_local = token("c", &["--access", "exec", "--host", "local"]);
    let rooted = token("d", &["--access", "exec", "--root", "."]);
    let observer = token("e", &[]);

    let script = |host| json!({ "host": host, "script": "sleep 60", "wait": 0 });
    for (token, host) in [
        (&only_far, "local"),
        (&only_local, "far"),
        (&rooted, "far"),
        (&observer, "far"),
    ] {
        assert_eq!(
            call(token, "exec", script(host))["error"]["code"],
            "access_denied",
            "{host}"
        );
    }
    assert_eq!(
        call(&observer, "file_list", json!({ "host": "far" }))["count"],
        1
    );
    assert_eq!(
        call(&only_far, "host_list", json!({}))["hosts"]
            .as_array()
            .unwrap()
            .len(),
        1
    );

    let run = call(&only_far, "exec", script("far"));
    let _others = call(&other, "exec", script("far"));
    assert_eq!(
        call(
            &other,
            "job_kill",
            json!({ "host": "far", "job_id": run["job_id"] })
        )["error"]["code"],
        "not_found"
    );
    near.cli(["token", "revoke", "a"]).succeeds();
    eventually("its job is ended", || {
        far_jobs(&far)[1]["state"] == "interrupted"
    });
    assert_eq!(far_jobs(&far)[0]["state"], "running");
}

#[test]
fn per_call_starts_anew_and_waits_to_the_end() {
    let near = Host::new();
    let far = Host::new();
    link(&near, &far, "per_call = true");
    let mut client = near.serve();
    for _ in 0..2 {
        assert_eq!(
            client
                .call(
                    "exec",
                    json!({ "host": "far", "script": "sleep 0.2", "wait": 0.01 })
                )
                .ok()["exit_code"],
            0
        );
    }
    assert_eq!(far.read("~/starts").lines().count(), 2);
    eventually("both have ended", || {
        far.read("~/starts")
            .lines()
            .all(|pid| kill(Pid::from_raw(pid.parse().unwrap()), None).is_err())
    });
    client
        .call(
            "exec",
            json!({ "host": "far", "script": "true", "wait": 0 }),
        )
        .refused("invalid_argument", "outlasts");
}

#[test]
fn a_mistake_in_the_file_is_named_with_its_line() {
    let host = Host::new();
    for (entry, reason) in [
        ("[hosts.a]\nsshh = 'x'", "hosts.toml:2: unknown key `sshh`"),
        ("[hosts.a]", "either `ssh` or `command`"),
        ("[hosts.a]\nssh = '-oProxyCommand=x'", "one word"),
        ("[hosts.a]\ncommand = ['x']\nport = 22", "go with `ssh`"),
        ("[hosts.local]\nssh = 'x'", "is this machine"),
        (
            "[hosts.a]\nssh = 'x'\n[hosts.A]\nssh = 'x'",
            "another host of this name",
        ),
    ] {
        host.write("~/.config/cordon/hosts.toml", entry);
        host.cli(["serve"]).fails_with(reason);
    }
}
