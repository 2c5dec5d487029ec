//! Each kind of hint fits its reader, and the command succeeds once the hint is followed.

use serde_json::{Value, json};

use crate::support::{Client, Host, eventually, has_cgroup};

/// The first denial of a client's call.
#[track_caller]
fn denial(run: &Value, kind: &str) -> String {
    assert_eq!(run["denials"][0]["kind"], kind, "{run:#}");
    let hint = run["denials"][0]["hint"].as_str().unwrap();
    assert!(
        !hint.contains("pass --"),
        "a model can pass no flag: {hint}"
    );
    hint.to_owned()
}

/// Puts the setting that `hint` quotes under the table that it names.
fn follow(host: &Host, hint: &str) {
    let (before, after) = hint.split_once("` under ").unwrap();
    let setting = before.rsplit('`').next().unwrap();
    let table = after.split(' ').next().unwrap();
    host.profile(
        "command",
        &format!("extends = 'command'\n{table}\n{setting}"),
    );
}

#[test]
fn a_hint_to_change_the_profile_works() {
    let separate = "rm -rf .git; git init -q --separate-git-dir ~/.store";
    let shared = "git init -q ~/.lent; git -C ~/.lent commit -qm one --allow-empty; rm -rf .git; git clone -qs ~/.lent .";
    for (set_up, script, kind) in [
        ("echo text > ~/.data", "cat ~/.data", "read"),
        ("mkdir ../other", "touch ../other/new", "write"),
        ("mkdir -p ~/.nvm/alias", "touch ~/.nvm/alias/new", "write"),
        (separate, "git commit -qm one --allow-empty", "read"),
        (shared, "git log", "read"),
        (
            ":",
            "probe ptrace || { echo 'ptrace: Operation not permitted.' >&2; false; }",
            "syscall",
        ),
    ] {
        let host = Host::new().with_probe();
        host.outside(set_up).succeeds();
        follow(&host, &denial(&host.serve().exec(script), kind));
        let run = host.serve().exec(script);
        assert!(
            run["exit_code"] == 0 && run["denials"].is_null(),
            "{script}: {run:#}"
        );
    }
}

#[test]
fn a_hint_about_a_limit_works() {
    let mut cases = vec![(
        "disk = '1M'",
        "head -c 1500000 /dev/zero > ~/.cache/pip/file",
    )];
    if has_cgroup() {
        cases.extend([
            ("memory = '48M'", "probe touch-megabytes 64"),
            ("pids = 8", "exec probe fork 10"),
        ]);
    }
    for (limit, script) in cases {
        let host = Host::new().with_probe();
        host.profile("command", &format!("extends = 'command'\nlimits.{limit}"));
        follow(&host, &denial(&host.serve().exec(script), "limit"));
        let run = host.serve().exec(script);
        assert!(
            run["exit_code"] == 0 && run["denials"].is_null(),
            "{script}: {run:#}"
        );
    }
}

#[test]
fn a_hint_at_the_shell_names_a_flag_that_works() {
    let host = Host::new();
    host.outside("echo text > ~/.data; rm -rf .git; git init -q --separate-git-dir ../app.git")
        .succeeds();
    for (cwd, script) in [
        (".", "git commit -qm one --allow-empty"),
        ("~", "cat ~/.data"),
    ] {
        let refused = host
            .run(["--json", "--cwd", cwd, "sh", "-c", script])
            .json();
        let (_, flag) = refused["denials"][0]["hint"]
            .as_str()
            .unwrap()
            .split_once("pass ")
            .unwrap();
        host.run(flag.split(' ').chain(["--cwd", cwd, "sh", "-c", script]))
            .succeeds();
    }
    host.inside("git -C / ls-remote https://example.com/a")
        .fails_with("or pass --allow-host example.com:443");
}

#[test]
fn no_hint_names_what_can_not_be_granted() {
    let host = Host::new();
    host.config("");
    let mut client = Client::start(&mut host.cordon(["serve", "--root", &host.home]));
    let mut run = |script: &str| client.call("exec", json!({ "script": script })).ok();
    let own = denial(&run("cat ~/.config/cordon/config.toml"), "read");
    assert!(own.contains("no run can be given it"), "{own}");

    let script = format!("echo text > {}/new", host.home);
    let hint = denial(&run(&script), "write");
    assert!(hint.contains("Once it exists on the host"), "{hint}");
    host.write("~/new", "");
    follow(&host, &hint);
    host.inside(&script).succeeds();
    assert_eq!(host.read("~/new"), "text\n");
}

#[test]
fn a_running_job_shows_its_denials_at_once_and_in_progress() {
    let host = Host::new();
    let mut client = host.serve();
    let script = "git ls-remote https://example.com/a; cat /srv/file; sleep 60";
    let mut begin = |tool: &str, arguments: Value| {
        let params =
            json!({ "name": tool, "arguments": arguments, "_meta": { "progressToken": tool } });
        client.send("tools/call", params);
        for target in ["example.com:443", "/srv/file"] {
            client.receive(|message| {
                let params = &message["params"];
                params["progressToken"] == tool
                    && params["message"]
                        .to_string()
                        .contains(&format!("denied: {target}"))
            });
        }
    };
    begin("exec", json!({ "script": script, "cwd": "project" }));
    let job = json!({ "job_id": host.jobs()[0] });
    begin("job_wait", job.clone());
    eventually("another process sees them", || {
        let run = host
            .cli(["job", "show", job["job_id"].as_str().unwrap(), "--json"])
            .json();
        run["state"] == "running"
            && run["denials"]
                .as_array()
                .is_some_and(|denials| denials.len() == 2)
    });
    assert_eq!(
        client.call("job_kill", job).ok()["denials"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
}
