//! A service's ports are reached by the same client's other runs, and by nobody else.

use serde_json::{Value, json};

use crate::support::{Client, Host, eventually};

const TALK: &str = "probe talk 5432";

/// `more` holds further arguments.
fn exec(client: &mut Client, script: &str, mut more: Value) -> Value {
    more["script"] = script.into();
    if more.get("resume").is_none() && more.get("cwd").is_none() {
        more["cwd"] = "project".into();
    }
    client.call("exec", more).ok()
}

fn service(client: &mut Client, script: &str) -> Value {
    exec(client, script, json!({ "service": true }))
}

#[test]
fn later_runs_in_the_workspace_reach_a_service_and_no_others_do() {
    let host = Host::new().with_probe();
    host.write("../other/file", "");
    host.config("tools.exec.profiles = ['readonly']");
    let mut client = host.serve();
    let run = service(&mut client, "sleep 0.1; probe serve 5432");
    assert_eq!(
        [&run["state"], &run["listening"]],
        [&json!("running"), &json!([5432])]
    );

    for name in ["127.0.0.1", "::1", "localhost", "0.0.0.0"] {
        assert_eq!(
            client.exec(&format!("{TALK} {name}"))["stdout"],
            "served\n",
            "{name}"
        );
    }
    for elsewhere in [
        json!({ "cwd": "other" }),
        json!({ "profile": "readonly" }),
        json!({ "review": true }),
    ] {
        let run = exec(&mut client, TALK, elsewhere);
        assert_eq!(run["stdout"], "ECONNREFUSED\n");
        assert!(
            run["denials"][0]["hint"]
                .as_str()
                .unwrap()
                .contains("service"),
            "{run:#}"
        );
    }
    assert_eq!(host.serve().exec(TALK)["stdout"], "ECONNREFUSED\n");

    assert_eq!(client.on_job("job_kill", &run).ok().get("listening"), None);
    assert_eq!(client.exec(TALK)["stdout"], "ECONNREFUSED\n");
}

#[test]
fn the_host_does_not_see_a_service() {
    let host = Host::new().with_probe();
    let mut client = Client::start(&mut host.networked(["serve", "--root", &host.root]));
    service(&mut client, "probe serve 4000");
    assert_eq!(client.exec("probe talk 4000")["stdout"], "served\n");
    let listeners =
        std::fs::read_to_string(format!("/proc/{}/net/tcp", client.server.0.id())).unwrap();
    assert!(
        listeners.contains(":1538 ") && !listeners.contains(":0FA0 "),
        "{listeners}"
    );
}

#[test]
fn a_service_lasts_while_any_of_its_processes_does() {
    let host = Host::new().with_probe();
    let mut client = host.serve();
    let daemon = "setsid probe serve 5432 >/dev/null 2>&1 &";
    let run = service(&mut client, daemon);
    assert_eq!(run["listening"], json!([5432]));
    assert_eq!(client.exec(TALK)["stdout"], "served\n");
    assert_eq!(client.on_job("job_kill", &run).ok()["state"], "killed");

    let ordinary = client.exec(daemon);
    assert!(
        ordinary["notes"].to_string().contains("service"),
        "{ordinary:#}"
    );
    assert_eq!(client.exec("true").get("notes"), None);

    let failed = service(&mut client, "echo no >&2; exit 3");
    assert_eq!(
        [&failed["state"], &failed["exit_code"]],
        [&json!("exited"), &json!(3)]
    );
}

#[test]
fn a_service_uses_an_earlier_one_also_after_that_is_restarted() {
    let host = Host::new().with_probe();
    let mut client = host.serve();
    let first = service(&mut client, "probe serve 5432 first");
    let script = format!("probe serve 8000 & while sleep 0.02; do {TALK} > new; mv new seen; done");
    assert_eq!(service(&mut client, &script)["listening"], json!([8000]));
    eventually("it reaches the first", || {
        host.exists("seen") && host.read("seen") == "first\n"
    });
    client.on_job("job_kill", &first).ok();
    service(&mut client, "probe serve 5432 second");
    eventually("it reaches the second", || host.read("seen") == "second\n");

    let late = client.exec("probe serve 5432");
    assert!(
        late["denials"][0]["hint"]
            .as_str()
            .unwrap()
            .contains("job_kill"),
        "{late:#}"
    );
}

#[test]
fn each_view_has_its_own_ports_and_shares_its_files_with_its_service() {
    let host = Host::new().with_probe();
    let mut client = host.serve();
    let views = ["one", "two"].map(|word| {
        let script = format!(
            "echo {word} > made; (until cp asked answered; do sleep 0.02; done) 2>&- & probe serve 5432 {word}"
        );
        (word, exec(&mut client, &script, json!({ "service": true, "review": true })))
    });
    for (word, run) in &views {
        let script =
            format!("{TALK}; cat made; touch asked; until test -e answered; do sleep 0.02; done");
        let later = exec(&mut client, &script, json!({ "resume": run["job_id"] }));
        assert_eq!(later["stdout"], format!("{word}\n{word}\n"));
    }
    assert_eq!(client.exec(TALK)["stdout"], "ECONNREFUSED\n");

    let (_, run) = &views[0];
    for tool in ["job_apply", "job_undo", "job_discard"] {
        client.on_job(tool, run).refused("busy", "");
    }
    assert!(
        client.on_job("job_diff", run).ok()["diff"]
            .as_str()
            .unwrap()
            .contains("+one")
    );
    client.on_job("job_kill", run).ok();
    assert!(!host.exists("made"));
    client.on_job("job_apply", run).ok();
    assert!(host.read("made") == "one\n" && host.exists("answered"));
}

#[test]
fn a_run_that_tries_the_port_of_an_ordinary_job_is_told_about_services() {
    let host = Host::new().with_probe();
    let mut client = host.serve();
    client.background(&format!(
        "probe serve 5432 & until {TALK}; do sleep 0.01; done; touch up; wait"
    ));
    eventually("it listens", || host.exists("up"));
    let run = client.exec(&format!(
        "{TALK} >/dev/null; echo 'connect ECONNREFUSED 127.0.0.1:5432' >&2; false"
    ));
    let denials = run["denials"].to_string();
    assert!(
        denials.contains("service: true") && !denials.contains("cordon allow"),
        "{run:#}"
    );
}

#[test]
fn a_service_whose_port_leads_to_the_host_is_told_so() {
    let host = Host::new().with_probe();
    host.profile(
        "command",
        "extends = 'command'\nnetwork.allow = ['127.0.0.1:5432']",
    );
    let run = service(&mut host.serve(), "probe serve 5432");
    assert!(
        run["denials"].to_string().contains("leads to the host"),
        "{run:#}"
    );
}
