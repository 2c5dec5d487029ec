//! Programs that know no proxy, on a network that each test has to itself.

use serde_json::{Value, json};

use crate::support::{Client, Host, Outcome};

fn run(host: &Host, allowed: &[&str], script: &str) -> Value {
    let flags = allowed.iter().flat_map(|rule| ["--allow-host", rule]);
    let command = ["run", "--json"].into_iter().chain(flags);
    Outcome::of(&mut host.networked(command.chain(["sh", "-c", script]))).json()
}

fn refused(run: &Value) -> Vec<&str> {
    let denials = run["denials"].as_array().into_iter().flatten();
    denials
        .map(|denial| denial["target"].as_str().unwrap())
        .collect()
}

#[test]
fn an_allowed_host_is_reached_by_name_or_by_address() {
    let host = Host::new().with_probe();
    for (rule, name) in [
        ("db.example.com:5432", "db.example.com"),
        ("db.example.com:5432", "DB.Example.COM."),
        ("*.example.com:5432", "cache.example.com"),
        ("*:5432", "db.example.com"),
        ("*:5432", "203.0.113.7"),
        ("203.0.113.7:5432", "203.0.113.7"),
        ("203.0.113.7:5432", "::ffff:203.0.113.7"),
    ] {
        let run = run(&host, &[rule], &format!("probe talk 5432 {name}"));
        assert_eq!(run["stdout"], "far away\n", "{rule} {name}: {run:#}");
        assert_eq!(refused(&run), [""; 0]);
    }
}

#[test]
fn what_is_not_listed_is_refused_and_named_though_the_program_says_nothing() {
    let host = Host::new().with_probe();
    for allowed in [&[][..], &["db.example.com:5432"]] {
        for (port, name, target) in [
            (5432, "cache.example.com", "cache.example.com:5432"),
            (22, "db.example.com", "db.example.com:22"),
            (5432, "203.0.113.7", "203.0.113.7:5432"),
        ] {
            let script = format!("probe talk {port} {name} | grep -q ECONNREFUSED");
            let run = run(&host, allowed, &script);
            assert_eq!(run["exit_code"], 0, "{run:#}");
            assert_eq!(refused(&run), [target]);
            let hint = run["denials"][0]["hint"].as_str().unwrap();
            assert!(hint.contains(&format!("cordon allow {target}")), "{hint}");
        }
    }
}

#[test]
fn a_name_that_leads_to_a_private_address_is_refused() {
    let host = Host::new().with_probe();
    let script = "probe talk 5432 inner.example.com; probe talk 5432 db.example.com";
    let run = run(&host, &["*.example.com:5432"], script);
    assert!(run["stdout"].as_str().unwrap().ends_with("far away\n"));
    let hint = run["denials"][0]["hint"].as_str().unwrap();
    assert!(hint.contains("must itself be listed"), "{run:#}");
}

#[test]
fn a_run_can_listen_on_a_port_that_it_also_reaches_outside() {
    let host = Host::new().with_probe();
    let script = "probe serve 5432 & until probe talk 5432 | grep served; do sleep 0.01; done
        probe talk 5432 db.example.com; kill $!";
    let run = run(&host, &["db.example.com:5432"], script);
    assert_eq!(run["stdout"], "served\nfar away\n");
}

#[test]
fn an_allowed_host_that_is_down_gets_a_note_and_no_denial() {
    let host = Host::new().with_probe();
    let run = run(
        &host,
        &["db.example.com:81"],
        "probe talk 81 db.example.com",
    );
    assert_eq!(refused(&run), [""; 0]);
    let notes = run["notes"].to_string();
    assert!(
        notes.contains("db.example.com:81 is allowed, but"),
        "{run:#}"
    );
}

#[test]
fn the_audit_record_has_what_was_reached_and_refused() {
    let host = Host::new().with_probe();
    let serve = ["serve", "--allow-host", "db.example.com:5432"];
    let mut client = Client::start(&mut host.networked(serve));
    let script = "probe talk 5432 db.example.com; probe talk 5432 cache.example.com";
    client.call("exec", json!({ "script": script })).ok();
    let audit = host.cli(["audit", "--json"]).json();
    assert_eq!(
        audit["hosts_reached"],
        json!(["db.example.com:5432"]),
        "{audit:#}"
    );
    assert_eq!(audit["hosts_refused"], json!(["cache.example.com:5432"]));
}
