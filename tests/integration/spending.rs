//! Tokens are counted at the relay, and no request passes beyond a limit.

use serde_json::{Value, json};

use crate::agents::obedient;
use crate::support::{Client, Host, Outcome, WebServer, eventually};

const ASK: &str =
    r"printf 'POST /v1/messages HTTP/1.0\r\n\r\n' | probe talk ${URL##*:} > /dev/null";
const REPLY: &str = r#"{"usage": {"input_tokens": 100, "output_tokens": 20}}"#;

fn agent_of(web: &WebServer) -> Host {
    let api = format!(
        "resume_args = ['again']\n[agent.api]\nupstream = 'http://{}'\nurl_env = 'URL'\nkeys = [{{ secret = 'KEY' }}]",
        web.address
    );
    obedient(&api).with_probe()
}

fn serve(host: &Host) -> Client {
    Client::start(host.cordon(["serve"]).env("KEY", "made-up-key"))
}

fn ask(client: &mut Client, tool: &str, times: u32, mut arguments: Value) -> Value {
    arguments["prompt"] = format!("for n in $(seq {times}); do {ASK}; done").into();
    client.call(tool, arguments).ok()
}

#[track_caller]
fn assert_at_limit(run: &Value, setting: &str) {
    let denial = &run["denials"][0];
    assert_eq!(
        [&denial["kind"], &denial["target"]],
        ["limit", "tokens"],
        "{run:#}"
    );
    assert!(
        run["agent"]["answer"].as_str().unwrap().contains(setting),
        "{run:#}"
    );
}

#[test]
fn a_job_ends_at_the_lower_of_its_limits_and_can_be_resumed() {
    let web = WebServer::answering(|_| (200, REPLY.into()));
    let host = agent_of(&web);
    host.profile("thrifty", "extends = 'mine'\nlimits.tokens = 360");
    let mut client = serve(&host);
    let within = ask(&mut client, "thrifty_execute", 3, json!({}));
    assert_eq!(within["agent"]["failed"], false, "{within:#}");
    assert_eq!(
        [
            &within["agent"]["input_tokens"],
            &within["agent"]["output_tokens"]
        ],
        [300, 60]
    );

    for (max_tokens, passed, setting) in [(9000, 3, "`tokens` under"), (200, 2, "`max_tokens`")] {
        let before = web.requests().len();
        let run = ask(
            &mut client,
            "thrifty_execute",
            50,
            json!({ "max_tokens": max_tokens }),
        );
        assert_at_limit(&run, setting);
        assert_eq!(web.requests().len() - before, passed);
        let resumed = ask(
            &mut client,
            "thrifty_execute",
            1,
            json!({ "resume": run["job_id"] }),
        );
        assert_eq!(resumed["agent"]["failed"], false);
    }
}

#[test]
fn a_reply_without_a_count_is_no_way_round_and_a_refusal_costs_nothing() {
    for (status, passed) in [(200, 2), (500, 5)] {
        let web = WebServer::answering(move |_| (status, "data: words\n".repeat(40)));
        let host = agent_of(&web);
        ask(
            &mut serve(&host),
            "mine_execute",
            5,
            json!({ "max_tokens": 200 }),
        );
        assert_eq!(web.requests().len(), passed);
    }
}

#[test]
fn the_days_count_holds_across_servers_and_for_the_profiles_that_extend_an_agent() {
    let web = WebServer::answering(|_| (200, REPLY.into()));
    let host = agent_of(&web);
    host.profile("other", "extends = 'mine'");
    host.config("agents.mine.tokens_per_day = 450");
    host.cli(["job", "list"]).succeeds();
    let yesterday = "INSERT INTO spending VALUES ('mine', date('now', '-1 day'), 9000)";
    host.database().execute(yesterday, []).unwrap();
    ask(&mut serve(&host), "other_execute", 3, json!({}));
    let mut client = serve(&host);
    assert_at_limit(
        &ask(&mut client, "mine_execute", 9, json!({})),
        "`tokens_per_day`",
    );
    assert_eq!(web.requests().len(), 4);
    let agents = &client.call("status", json!({})).ok()["agents"];
    assert_eq!(
        [
            &agents["mine"]["tokens_today"],
            &agents["other"]["tokens_today"]
        ],
        [480, 360]
    );
}

#[test]
fn a_running_jobs_tokens_are_shown() {
    let web = WebServer::answering(|_| (200, REPLY.into()));
    let host = agent_of(&web);
    let prompt = format!("{ASK}; sleep 600");
    let mut client = serve(&host);
    let run = client
        .call("mine_execute", json!({ "prompt": prompt, "wait": 0 }))
        .ok();
    eventually("they are listed", || {
        host.cli(["job", "list"]).stdout.contains(" 120 ")
    });
    let shown = host.cli(["job", "show", run["job_id"].as_str().unwrap()]);
    assert!(shown.stdout.contains("100 tokens in, 20 out"), "{shown:?}");

    let mut command = host.cordon(["agent", "mine", "--max-tokens", "1", "--json"]);
    let run = Outcome::of(
        command
            .arg(format!("{ASK}; {ASK}; sleep 600"))
            .env("KEY", "made-up-key"),
    );
    assert_at_limit(
        &serde_json::from_str(&run.exits(1).stdout).unwrap(),
        "limit is 1;",
    );
}

#[test]
fn a_limit_that_cordon_could_not_hold_is_refused() {
    let arguments = json!({ "prompt": "true", "cwd": "project", "max_tokens": 5 });
    obedient("")
        .serve()
        .call("mine_execute", arguments)
        .refused("not_allowed", "does not see its requests");
}

#[test]
fn what_an_agent_asks_for_as_it_starts_is_no_denial_until_it_has_run_commands() {
    let web = WebServer::answering(|_| (200, REPLY.into()));
    let host = agent_of(&web);
    let profile = host.read("~/.config/cordon/profiles/mine.toml");
    host.profile(
        "mine",
        &profile.replace("[agent]", "[agent]\ndoes_without = ['example.com']"),
    );
    let connect =
        r"printf 'CONNECT example.com:443 HTTP/1.0\r\n\r\n' | probe talk ${HTTP_PROXY##*:}";
    for (first, target) in [(":", Value::Null), (ASK, json!("example.com:443"))] {
        let run = serve(&host)
            .call(
                "mine_execute",
                json!({ "prompt": format!("{first}; {connect}") }),
            )
            .ok();
        assert!(
            run["agent"]["answer"].as_str().unwrap().contains("403"),
            "{run:#}"
        );
        assert_eq!(run["denials"][0]["target"], target);
    }
}

#[test]
fn whatever_reaches_the_api_is_counted() {
    let counted = |web: WebServer, request: &str| {
        let prompt = format!(
            "for n in 1 2 3; do {}; done",
            ASK.replace("POST /v1/messages", request)
        );
        let arguments = json!({ "prompt": prompt, "max_tokens": 1 });
        let run = serve(&agent_of(&web)).call("mine_execute", arguments).ok();
        assert_eq!(
            run["state"] == "killed",
            web.requests().len() == 1,
            "{run:#}"
        );
        web.requests().len() == 1
    };
    let with_usage = || WebServer::answering(|_| (200, REPLY.into()));
    assert!(counted(with_usage(), "PUT /"));
    assert!(counted(with_usage(), "POST /x:countTokens"));
    assert!(!counted(WebServer::start(), "POST /x:countTokens"));
    for header in ["Content-Encoding: gzip", "no header at all"] {
        assert!(counted(
            WebServer::with_header(header, |_| (200, REPLY.into())),
            "POST /"
        ));
    }
}
