//! Jobs that outlast a call, and their records. tests/clients covers control through the official
//! SDK.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::{Client, Host, Outcome, eventually};

const WAITS_FOR_GO: &str = "echo first; until test -e go; do sleep 0.05; done; echo second";

#[test]
fn a_second_process_can_follow_and_end_a_job() {
    let host = Host::new();
    let mut first = host.serve();
    let mut second = host.serve();
    let waiting = first.background(WAITS_FOR_GO);
    let sleeping = first.background("sleep 100");
    eventually("the output shows", || {
        host.cli(["job", "output", &waiting]).succeeds() == "first"
    });
    assert_eq!(
        host.cli(["job", "wait", &waiting, "--wait", "0.1", "--json"])
            .exits(124)
            .json()["stdout"],
        "first\n"
    );

    let call = second.begin("job_wait", json!({ "job_id": waiting }));
    host.write("go", "");
    assert_eq!(second.finish(call).ok()["stdout"], "first\nsecond\n");
    host.cli(["job", "output", "--follow", &waiting])
        .succeeds_with("first\nsecond");
    assert!(
        host.cli(["job", "show", &waiting])
            .succeeds()
            .contains("exited 0")
    );

    let killed = host.cli(["job", "kill", &sleeping, "--json"]).json();
    assert_eq!([&killed["state"], &killed["signal"]], ["killed", "SIGTERM"]);
    host.cli(["job", "show", "j-00000000"])
        .fails_with("there is no job");
}

#[test]
fn another_signal_is_only_passed_on() {
    let host = Host::new();
    let mut client = host.serve();
    let job_id = client.background("trap 'touch got' USR1; touch up; while :; do sleep 0.05; done");
    eventually("it is up", || host.exists("up"));
    assert_eq!(
        client
            .call("job_kill", json!({ "job_id": job_id, "signal": "usr1" }))
            .ok()["state"],
        "running"
    );
    eventually("it has the signal", || host.exists("got"));
    client
        .call("job_kill", json!({ "job_id": job_id, "signal": "NOPE" }))
        .refused("invalid_argument", "not a signal");
    assert_eq!(
        client
            .call("job_kill", json!({ "job_id": job_id, "signal": "SIGKILL" }))
            .ok()["signal"],
        "SIGKILL"
    );
}

#[test]
fn output_is_paged_without_splitting_a_character() {
    let host = Host::new();
    let text = "aé€".repeat(5000);
    host.write("text", &text);
    let mut client = host.serve();
    let job_id = client.exec("cat text >&2")["job_id"].take();
    let mut joined = String::new();
    let mut page = json!({ "next_offset": 0, "truncated": true });
    while page["truncated"] == true {
        page = client
            .call(
                "job_output",
                json!({ "job_id": job_id, "stream": "stderr", "offset": page["next_offset"], "max_bytes": 1001 }),
            )
            .ok();
        joined += page["content"].as_str().unwrap();
    }
    assert_eq!((joined, &page["size"]), (text, &json!(30_000)));
}

#[test]
fn past_the_output_limit_the_start_and_the_end_are_kept() {
    let host = Host::new();
    host.profile("command", "extends = 'command'\nlimits.output = '4K'");
    let mut client = host.serve();
    let job_id = client.exec("seq 100000")["job_id"].take();
    let start = client.call("job_output", json!({ "job_id": job_id })).ok();
    let end = client
        .call(
            "job_output",
            json!({ "job_id": job_id, "offset": start["next_offset"] }),
        )
        .ok();
    assert!(
        start["content"].as_str().unwrap().starts_with("1\n2\n") && start["next_offset"] == 2048
    );
    assert!(
        end["content"].as_str().unwrap().ends_with("\n100000\n")
            && end["skipped_bytes"].as_u64() > Some(580_000),
        "{end}"
    );
}

#[test]
fn after_a_crash_finished_jobs_are_whole_and_the_rest_say_interrupted() {
    let host = Host::new();
    let mut client = host.serve();
    let finished = client.exec("seq 5000");
    let unfinished = client.background(WAITS_FOR_GO);
    eventually("the output shows", || {
        client
            .call("job_output", json!({ "job_id": unfinished }))
            .ok()["content"]
            == "first\n"
    });
    client.server.signal(Signal::SIGKILL);
    client.server.exit_code();

    let mut client = host.serve();
    assert_eq!(
        client
            .call("job_status", json!({ "job_id": finished["job_id"] }))
            .ok(),
        finished
    );
    let run = client
        .call("job_status", json!({ "job_id": unfinished }))
        .ok();
    assert_eq!([&run["state"], &run["stdout"]], ["interrupted", "first\n"]);
}

#[test]
fn past_max_running_calls_wait_and_then_are_refused() {
    let host = Host::new();
    host.config("jobs.max_running = 1");
    let mut client = host.serve();
    client.background(WAITS_FOR_GO);
    let calls = [(); 2].map(|()| client.begin("exec", json!({ "argv": ["echo", "queued"] })));
    let refused = client.receive(|message| message["result"]["isError"] == true);
    assert_eq!(
        refused["result"]["structuredContent"]["error"]["code"],
        "busy"
    );
    client.call("file_list", json!({})).ok();
    host.write("go", "");
    assert_eq!(
        client
            .finish(calls.into_iter().find(|id| refused["id"] != *id).unwrap())
            .ok()["stdout"],
        "queued\n"
    );
}

#[test]
fn retention_removes_old_and_excess_jobs_but_no_running_one() {
    let ids = |list: Value| {
        list["jobs"]
            .as_array()
            .unwrap()
            .iter()
            .map(|job| job["job_id"].clone())
            .collect::<Vec<_>>()
    };
    for (config, keeps_latest) in [("jobs.max_bytes = '150K'", true), ("jobs.keep = 1", false)] {
        let host = Host::new();
        host.config(config);
        let mut client = host.serve();
        let running = json!(client.background("sleep 100"));
        let [old, latest] = [(); 2].map(|()| client.exec("seq 20000")["job_id"].take());
        let kept = if keeps_latest {
            vec![latest, running]
        } else {
            vec![running]
        };
        eventually("the right jobs are left", || {
            ids(host.cli(["job", "list", "--json"]).json()) == kept
        });
        assert!(!host.exists(&format!(
            "~/.local/state/cordon/jobs/{}",
            old.as_str().unwrap()
        )));
    }
}

#[test]
fn a_stdio_server_with_other_roots_is_another_client() {
    let host = Host::new();
    let job = json!({ "job_id": host.serve().exec("true")["job_id"] });
    host.serve().call("job_status", job.clone()).ok();
    Client::start(&mut host.cordon(["serve"]))
        .call("job_status", job)
        .refused("not_found", "there is no job");
}

#[test]
fn a_secret_that_is_configured_later_is_redacted_from_earlier_output() {
    let host = Host::new();
    let job_id = host.serve().exec("echo one made-up-key two")["job_id"].take();
    let mut client = Client::start(
        host.cordon(["serve", "--root", &host.root])
            .env("XAI_API_KEY", "made-up-key"),
    );
    assert_eq!(
        client
            .call("job_output", json!({ "job_id": job_id, "offset": 6 }))
            .ok()["content"],
        "[REDACTED] two\n"
    );

    host.profile("leaky", "env.pass = ['XAI_API_KEY']");
    Outcome::of(host.cordon(["serve"]).env("XAI_API_KEY", "made-up-key"))
        .fails_with("one of cordon's secrets");
}

#[test]
fn a_refused_host_is_on_record_while_the_job_runs() {
    let host = Host::new().with_probe();
    let mut client = host.serve();
    let job_id = client.background(
        r"printf 'CONNECT 127.0.0.1:9 HTTP/1.0\r\n\r\n' | probe talk ${HTTP_PROXY##*:}; sleep 100",
    );
    eventually("it shows", || {
        client.call("job_status", json!({ "job_id": job_id })).ok()["denials"][0]["target"]
            == "127.0.0.1:9"
    });
    assert!(
        host.cli(["audit"])
            .succeeds()
            .contains("refused=127.0.0.1:9")
    );
}
