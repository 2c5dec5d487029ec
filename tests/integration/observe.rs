//! The tools that show the host. Those that need systemd are tested in the guest.

use std::os::unix::net::UnixListener;
use std::path::Path;

use serde_json::json;

use crate::support::{Client, Host, Process, eventually};

#[test]
fn ps_shows_the_host_but_no_arguments_of_any_cordons_runs() {
    let host = Host::new();
    let outside = Process::spawn(host.command("sleep").arg("61.5"));
    let mut client = host.serve();
    let mut other = host.serve();
    client.background("touch one; sleep 62.5; : own-prompt");
    other.background("touch two; sleep 63.5; : other-prompt");
    eventually("both have started", || {
        host.exists("one") && host.exists("two")
    });

    let list = client.call("ps", json!({})).ok();
    let processes = list["processes"].as_array().unwrap();
    let seen = processes
        .iter()
        .find(|process| process["pid"] == outside.0.id())
        .unwrap();
    assert_eq!(
        (&seen["command"], &seen["ppid"]),
        (&json!("sleep 61.5"), &json!(std::process::id()))
    );
    assert_eq!(seen["user"], host.outside("id -un").succeeds());
    assert!(
        processes
            .iter()
            .any(|process| process["command"] == "[bash]")
    );
    assert!(
        ["62.5", "63.5", "own-prompt", "other-prompt"]
            .iter()
            .all(|text| !list.to_string().contains(text))
    );
}

#[test]
fn tail_log_reads_the_end_of_a_file_in_the_roots_and_nothing_outside() {
    let host = Host::new();
    let secret = format!("ghp_{}", "a1".repeat(18));
    host.outside(&format!("seq 200000 > log; printf '\\033[1m{secret}\\n' >> log; ln -s ~/.gitconfig link; head -c 300000 /dev/zero | tr '\\0' x > long")).succeeds();
    host.write("private/log", "");
    host.profile(
        "files",
        "extends = 'files'\nfiles.hide = ['~/Work/project/private']",
    );
    let mut client = host.serve();
    let mut tail = |arguments| client.call("tail_log", arguments);
    assert_eq!(
        tail(json!({ "path": "project/log", "lines": 3 })).ok()["content"],
        "199999\n200000\n[REDACTED]\n"
    );
    assert_eq!(
        tail(json!({ "path": "project/log", "lines": 99999 })).ok()["returned_lines"],
        2000
    );
    let long = tail(json!({ "path": "project/long" })).ok();
    assert_eq!(
        (long["content"].as_str().unwrap().len(), &long["truncated"]),
        (256 << 10, &json!(true))
    );
    for path in [
        "project/link",
        "/etc/passwd",
        "/proc/1/cmdline",
        "/var/log/../../etc/passwd",
    ] {
        tail(json!({ "path": path })).refused("access_denied", "outside the roots");
    }
    tail(json!({ "path": "project/private/log" })).refused("access_denied", "hidden");
    tail(json!({ "path": "/var/log/cordon-nonesuch" })).refused("not_found", "No such file");
}

/// From ABI 9 on, this takes a Landlock right of its own, which the guest's kernel does not know.
#[test]
#[ignore = "needs systemctl"]
fn the_system_bus_is_reached_only_from_a_profile_that_names_it() {
    let host = Host::new().with_probe();
    host.outside("mkdir -p ~/../run/systemd/system ~/../run/dbus")
        .succeeds();
    let bus = UnixListener::bind(host.path("/run/dbus/system_bus_socket")).unwrap();
    bus.set_nonblocking(true).unwrap();
    let serve = || {
        Client::start(
            host.command("sh")
                .args(["-c", "exec probe with-run ~/../run $CORDON serve"]),
        )
    };

    let mut client = serve();
    client.begin("svc_status", json!({ "name": "any" }));
    eventually("systemctl connects", || bus.accept().is_ok());

    host.profile("observe", "extends = 'observe'\nhost.bus = false");
    serve()
        .call("svc_status", json!({ "name": "any" }))
        .refused("unavailable", "No such file");
}

#[test]
fn no_caller_runs_a_program_where_the_host_is_on_show() {
    let host = Host::new();
    host.run(["--profile", "observe", "true"])
        .exits(125)
        .fails_with("only cordon's fixed programs");
    for setting in ["profiles = ['observe']", "profile = 'manage'"] {
        host.config(&format!("[tools.exec]\n{setting}"));
        host.cli(["serve"])
            .fails_with("only cordon's fixed programs");
    }
    host.config("");

    let mut client = Client::start(&mut host.cordon(["serve"]));
    let listed = client.request("tools/list", json!({}))["result"]["tools"].to_string();
    assert_eq!(
        listed.contains("\"svc_status\""),
        Path::new("/run/systemd/system").exists()
    );
    client
        .call("svc", json!({ "name": "--root=/x", "action": "stop" }))
        .refused("invalid_argument", "not the name of a unit");
    client
        .call("pkg_install", json!({ "packages": ["a", "-U"] }))
        .refused("invalid_argument", "not the name of a package");
}
