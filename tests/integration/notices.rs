//! The operator is told when a job needs them.

use serde_json::json;

use crate::agents::obedient;
use crate::support::{Host, Outcome, eventually};

const RECORD: &str = "printf '%s\\n' \"$#\" \"$@\" > ~/new; cat ~/new >> ~/told";

fn told(host: &Host, text: &str) -> String {
    eventually("the operator is told", || {
        host.exists("~/told") && host.read("~/told").contains(text)
    });
    host.read("~/told")
}

#[test]
fn a_desktop_is_told_of_an_agents_end_in_plain_redacted_text() {
    let host = obedient("");
    host.script("~/.local/bin/notify-send", RECORD);
    host.script("bin/notify-send", "touch ~/planted");
    let path = format!(
        "{}:{}:/usr/bin:/bin",
        host.path("bin"),
        host.path("~/.local/bin")
    );
    let mut command = host.cordon([
        "agent",
        "mine",
        r"printf '%s\n' '--icon=<b>&\074' made-up-model-key",
    ]);
    command
        .env("PATH", path)
        .env("DISPLAY", ":0")
        .env("ANTHROPIC_API_KEY", "made-up-model-key");
    Outcome::of(&mut command).succeeds();
    let told = told(&host, "says");
    assert!(
        told.starts_with("2\ncordon: an agent has finished\nj-"),
        "{told}"
    );
    assert!(
        told.contains("(mine in project) says: --icon=‹b›＆∖074 ") && !told.contains("made-up"),
        "{told}"
    );

    host.outside("rm ~/told").succeeds();
    host.config("notify.command = []");
    Outcome::of(&mut command).succeeds();
    host.outside("sleep 0.3; test ! -e ~/told && test ! -e ~/planted")
        .succeeds();
}

#[test]
fn a_request_ends_one_wait_is_listed_and_is_told() {
    let host = Host::new().with_probe();
    host.profile("command", "extends = 'command'\nnetwork.ask = true");
    host.config(&format!(
        "notify.command = ['{}']",
        host.script("~/tell", RECORD)
    ));
    let mut client = host.serve();
    let connect = r"printf 'CONNECT example.com:443 HTTP/1.1\r\n\r\n' | probe talk ${HTTP_PROXY##*:}; sleep 600";
    let job = client.background(connect);
    for client in [&mut client, &mut host.serve()] {
        let run = client
            .call("job_wait", json!({ "job_id": job, "wait": 600 }))
            .ok();
        assert_eq!(run["requests"][0]["target"], "example.com:443");
        let before = run["duration_ms"].as_u64().unwrap();
        let again = client
            .call("job_wait", json!({ "job_id": job, "wait": 2.5 }))
            .ok();
        assert!(again["duration_ms"].as_u64().unwrap() >= before + 2499);
    }
    assert!(
        host.cli(["job", "list"])
            .stdout
            .contains("running, waiting for example.com:443")
    );
    told(
        &host,
        "waits to reach example.com:443: cordon request allow r-",
    );
}

#[test]
fn a_flood_is_one_message_and_a_command_that_hangs_delays_nothing() {
    let host = Host::new();
    let hang = format!("{RECORD}; timeout 60 sh -c 'while test -e ~/told; do sleep 0.1; done'");
    host.config(&format!(
        "notify.command = ['{}']",
        host.script("~/tell", &hang)
    ));
    let mut client = host.serve();
    let mut time_out = || {
        let run = client
            .call("exec", json!({ "argv": ["sleep", "60"], "timeout": 0.01 }))
            .ok();
        assert_eq!(run["state"], "timed_out");
    };
    time_out();
    told(&host, "has reached its limit on time");
    (0..8).for_each(|_| time_out());
    client.exec("false");
    drop(client.server.0.stdin.take());
    assert_eq!(client.server.exit_code(), Some(0));
    let told = told(&host, "and 3 more");
    assert!(
        told.contains("cordon: 8 notices") && told.matches("cordon: ").count() == 2,
        "{told}"
    );
}

#[test]
fn detached_jobs_that_end_together_share_a_message_and_doctor_names_a_missing_command() {
    let host = obedient("");
    host.config(&format!(
        "notify.command = ['{}']",
        host.script("~/tell", RECORD)
    ));
    let wait = "timeout 120 sh -c 'until test -e go; do sleep 0.02; done'";
    let detach =
        format!("flock ~/lock $CORDON agent mine --detach \"{wait}\" && flock -n ~/lock true");
    (0..4).for_each(|_| drop(host.outside(&detach).succeeds().to_owned()));
    host.write("go", "");
    eventually("all are told", || {
        host.exists("~/told") && host.read("~/told").matches("says").count() == 4
    });
    assert!(host.read("~/told").matches("cordon: ").count() <= 2);

    host.config("notify.command = ['absent']");
    assert!(
        host.cli(["doctor"])
            .stdout
            .contains("there is no program absent")
    );
}
