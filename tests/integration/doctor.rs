//! `cordon doctor` finds what is wrong, and its fix puts that right.

use serde_json::Value;

use crate::support::{Host, has_cgroup};

fn check(host: &Host, name: &str, code: i32) -> Value {
    let report = host.cli(["doctor", "--json"]).exits(code).json();
    report["checks"]
        .as_array()
        .unwrap()
        .iter()
        .find(|check| check["name"] == name)
        .unwrap()
        .clone()
}

fn paste_fix(host: &Host, check: &Value) {
    host.outside(&format!(
        "cordon() {{ $CORDON \"$@\"; }}; {}",
        check["fix"].as_str().unwrap()
    ))
    .succeeds();
}

#[test]
fn on_a_working_machine_each_layer_is_seen_in_a_real_sandbox() {
    let host = Host::new();
    let report = host.cli(["doctor"]);
    for name in [
        "config",
        "namespaces",
        "landlock",
        "seccomp",
        "capabilities",
        "overlay",
    ] {
        assert!(
            report.succeeds().contains(&format!("ok    {name}:")),
            "{report:?}"
        );
    }
    assert_eq!(report.stdout.contains("ok    cgroup:"), has_cgroup());
    assert!(
        report
            .stdout
            .contains("fix: npm install -g @anthropic-ai/claude-code")
    );

    // A sandbox is a machine on which no namespace can be made.
    host.outside("cp $CORDON ./copy").succeeds();
    host.run(["./copy", "doctor"])
        .exits(1)
        .fails_with("fail  sandbox: can't create a user namespace");
}

#[test]
fn a_bad_profile_a_lost_program_and_an_expired_certificate_are_failures_with_a_fix() {
    let host = Host::new();
    let file = host.profile("mine", "\n[files]\nraed = []");
    assert_eq!(
        check(&host, "config", 1)["fix"],
        format!("${{EDITOR:-vi}} +3 {file}")
    );
    host.profile("mine", "");

    host.write(
        "~/.codex/config.toml",
        "[mcp_servers.cordon]\ncommand = '/nowhere/cordon'",
    );
    paste_fix(&host, &check(&host, "client codex", 1));
    assert_eq!(check(&host, "client codex", 0)["status"], "ok");

    assert!(
        host.cli(["setup", "--name", "vm.example.com"])
            .succeeds()
            .contains("allow 8911/tcp")
    );
    let key = rcgen::KeyPair::from_pem(&host.read("~/.config/cordon/tls/server.key")).unwrap();
    let mut parameters = rcgen::CertificateParams::new(["vm.example.com".to_owned()]).unwrap();
    parameters.not_after = rcgen::date_time_ymd(2020, 1, 1);
    host.write(
        "~/.config/cordon/tls/server.pem",
        parameters.self_signed(&key).unwrap().pem(),
    );
    let expired = check(&host, "certificate", 1);
    let authority = host.read("~/.config/cordon/tls/ca.pem");
    assert!(
        expired["detail"]
            .as_str()
            .unwrap()
            .contains("expired on 2020-01-01")
    );
    paste_fix(&host, &expired);
    assert_eq!(
        (
            &check(&host, "certificate", 0)["status"],
            host.read("~/.config/cordon/tls/ca.pem")
        ),
        (&"ok".into(), authority)
    );
}
