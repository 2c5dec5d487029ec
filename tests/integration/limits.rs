//! Memory, process and CPU limits. Where the machine gives no cgroup, the refusal is what is
//! tested.

use serde_json::json;

use crate::support::{Client, Host, has_cgroup};

const REFUSAL: &str = "limit needs a cgroup, and there is none";

#[test]
fn a_command_is_killed_at_its_memory_limit() {
    let host = Host::new().with_probe();
    let run = |megabytes| {
        host.run([
            "--json",
            "--memory",
            "64M",
            "probe",
            "touch-megabytes",
            megabytes,
        ])
    };
    if !has_cgroup() {
        run("8").fails_with(REFUSAL).exits(125);
        return;
    }
    assert_eq!(run("8").exits(0).json()["stdout"], "ok\n");
    let killed = run("256").exits(137).json();
    assert_eq!(
        [&killed["state"], &killed["denials"][0]["target"]],
        ["out_of_memory", "memory"]
    );
    assert!(
        (32 << 20..=64 << 20).contains(&killed["usage"]["peak_memory_bytes"].as_u64().unwrap()),
        "{killed}"
    );
    // Runtimes such as V8 reserve far more addresses than they use.
    host.run(["--memory", "64M", "probe", "reserve-gigabytes", "64"])
        .succeeds_with("ok");
}

#[test]
fn forks_are_refused_at_the_process_limit() {
    let host = Host::new().with_probe();
    let run = |children| host.run(["--json", "--pids", "8", "probe", "fork", children]);
    if !has_cgroup() {
        run("7").fails_with(REFUSAL).exits(125);
        return;
    }
    assert_eq!(run("7").exits(0).json().get("denials"), None);
    let refused = run("20").exits(1).json();
    assert_eq!(
        [&refused["stdout"], &refused["denials"][0]["target"]],
        ["7 EAGAIN\n", "pids"]
    );
}

#[test]
fn cpu_time_is_rationed() {
    let outcome =
        Host::new()
            .with_probe()
            .run(["--cpus", "0.2", "probe", "spin-milliseconds", "300"]);
    if !has_cgroup() {
        outcome.fails_with(REFUSAL).exits(125);
        return;
    }
    // Unlimited it takes 300 ms, and at a fifth 1500. A busy machine can only make it longer.
    assert!(
        outcome.succeeds().parse::<u64>().unwrap() > 1200,
        "{outcome:?}"
    );
}

#[test]
fn scratch_folders_have_a_size() {
    let host = Host::new();
    host.profile("small", "extends = 'command'\nlimits.tmp = '1M'");
    host.run([
        "--profile",
        "small",
        "sh",
        "-c",
        "head -c 500000 /dev/zero > /tmp/f",
    ])
    .succeeds();
    host.run([
        "--profile",
        "small",
        "sh",
        "-c",
        "head -c 2000000 /dev/zero > /tmp/f",
    ])
    .fails_with("No space left");
}

#[test]
fn without_a_cgroup_the_defaults_warn_and_a_requirement_refuses() {
    let host = Host::new();
    assert_eq!(
        host.inside("true")
            .exits(0)
            .stderr
            .contains("memory and CPU are not limited"),
        !has_cgroup()
    );
    let mut client = Client::start(&mut host.cordon(["serve", "--require-limits"]));
    let reply = client.call("exec", json!({ "argv": ["true"] }));
    if has_cgroup() {
        assert_eq!(reply.ok()["sandbox"]["enforced"][3], "cgroup");
    } else {
        reply.refused("unavailable", "--require-limits needs a cgroup");
    }
}

#[test]
fn a_job_that_exceeds_a_limit_is_stopped_alone() {
    let host = Host::new().with_probe();
    host.profile(
        "command",
        "extends = 'command'\n[limits]\nmemory = '64M'\npids = 16",
    );
    let mut client = host.serve();
    if !has_cgroup() {
        client
            .call("exec", json!({ "argv": ["true"] }))
            .refused("unavailable", REFUSAL);
        return;
    }
    let neighbour = client.background("until test -e go; do sleep 0.1; done; echo survived");
    let hog = client.exec("probe touch-megabytes 256");
    let forker = client.exec("probe fork 40");
    assert_eq!(
        [&hog["state"], &hog["denials"][0]["target"]],
        ["out_of_memory", "memory"]
    );
    assert_eq!(
        [
            &forker["denials"][0]["kind"],
            &forker["denials"][0]["target"]
        ],
        ["limit", "pids"]
    );
    host.write("go", "");
    assert_eq!(
        client.call("job_wait", json!({ "job_id": neighbour })).ok()["stdout"],
        "survived\n"
    );
}

#[test]
fn a_run_that_outgrows_disk_is_ended() {
    let host = crate::review::repository();
    host.profile("command", "extends = 'command'\nlimits.disk = '1M'");
    let mut client = host.serve();
    let write = |file: &str, bytes: u32| format!("head -c {bytes} /dev/zero > {file}");
    for (script, review) in [
        (write("big", 3_000_000), true),
        (write("~/.cache/pip/big", 3_000_000), false),
        (
            format!(
                "{}; {}",
                write("half", 700_000),
                write("~/.cache/pip/half", 700_000)
            ),
            true,
        ),
        (
            format!(
                "mkdir -m 300 unlisted; {}",
                write("unlisted/big", 9_000_000)
            ),
            true,
        ),
    ] {
        let run = client
            .call(
                "exec",
                serde_json::json!({ "script": script.clone() + "; sleep 40", "cwd": "project", "review": review }),
            )
            .ok();
        assert_eq!(
            [
                &run["state"],
                &run["denials"][0]["kind"],
                &run["denials"][0]["target"]
            ],
            ["killed", "limit", "disk"],
            "{script}"
        );
    }
    host.inside(&write("~/.cache/pip/quick", 3_000_000))
        .stderr
        .find("limit denial")
        .unwrap();
    host.run([
        "--review",
        "sh",
        "-c",
        &(write("big", 3_000_000) + "; sleep 40"),
    ])
    .fails_with("limit denial");
    // What earlier runs have downloaded does not count.
    let after = client.exec("ls ~/.cache/pip; sleep 0.3");
    assert_eq!(after["stdout"], "big\nquick\n");
    assert_eq!(after["denials"], serde_json::Value::Null);

    // The controls: the real workspace does not count, nor a hole, nor what a view held before.
    assert_eq!(
        client.exec(&(write("big", 3_000_000) + "; sleep 0.3"))["denials"],
        serde_json::Value::Null
    );
    let view = client.review(&(write("one", 700_000) + "; truncate -s 20M sparse; sleep 0.3"));
    let more = serde_json::json!({ "script": write("two", 700_000) + "; sleep 0.3", "resume": view["job_id"] });
    assert_eq!(
        client.call("exec", more).ok()["denials"],
        serde_json::Value::Null
    );
}

#[test]
fn a_runtime_finds_its_limits_in_the_cgroup_folder_and_can_not_lift_them() {
    let host = Host::new();
    let limited = |script| host.run(["--memory", "512M", "--cpus", "0.5", "sh", "-c", script]);
    if !has_cgroup() {
        limited("true").fails_with("needs a cgroup");
        return;
    }
    let files = "cd /sys/fs/cgroup; memory=$(ls memory.max memory/memory.limit_in_bytes 2> /dev/null); \
        cpu=$(ls cpu.max cpu/cpu.cfs_quota_us 2> /dev/null)";
    let read = format!("{files}; cat $memory; cut -d' ' -f1 $cpu");
    limited(&read).succeeds_with("536870912\n50000");
    let lift = format!("{files}; echo 1G > $memory");
    limited(&lift).fails_with("Read-only");
    // Runtimes join the root of each mount to the path in /proc/self/cgroup.
    limited("grep ' - cgroup' /proc/self/mountinfo | cut -d' ' -f4 | sort -u; cut -d: -f3 /proc/self/cgroup | sort -u")
        .succeeds_with("/\n/");
}
