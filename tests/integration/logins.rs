//! Subscription logins, with a shell script for the agent and a mock that issues single-use refresh
//! tokens.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::{Host, Terminal, WebServer, eventually};

/// Logs in, or else refreshes its token and then runs its prompt as a script.
const AGENT: &str = r#"
    test "$1" = --version && exit
    save() { echo "{\"account\": \"me\", \"refresh\": \"$1\"}" > ~/.mine/draft && mv ~/.mine/draft ~/.mine/auth.json; }
    test "$1" = login && { test ! -e "$PROJECT/.git" && save a-long-single-use-token-0; exit; }
    reply=$(printf "GET http://127.0.0.1:$PORT/$(cut -d'"' -f8 ~/.mine/auth.json) HTTP/1.0\r\n\r\n" | probe talk ${HTTP_PROXY##*:} | tail -n 1)
    test "${reply%-*}" = a-long-single-use-token || { echo logged out; exit 1; }
    sleep 0.1; save "$reply"; exec sh"#;

fn logged_in() -> (Host, WebServer) {
    let mut serial = 0;
    let issuer = WebServer::answering(move |head| {
        if !head.starts_with(&format!("get /a-long-single-use-token-{serial} ")) {
            return (401, "used".into());
        }
        serial += 1;
        (200, format!("a-long-single-use-token-{serial}"))
    });
    let host = Host::new().with_probe();
    host.script("~/.local/bin/mine", AGENT);
    host.write("~/.mine/auth.json", "the user's own");
    let profile = format!(
        "files.write = ['$workspace']\nenv.set = {{ PORT = '{}', PROJECT = '{}' }}\n[agent]\nprogram = 'mine'\nstate.folder = '.mine'\n\
        [agent.login]\nargs = ['login']\nhosts = ['{}']\nfile = 'auth.json'\nunchanged = ['/account']",
        issuer.port, host.project, issuer.address,
    );
    host.profile("mine", &profile);
    host.cli(["agent", "mine", "true"])
        .fails_with("run `cordon login mine`");
    host.cli(["login", "mine"]).succeeds();
    (host, issuer)
}

#[test]
fn parallel_runs_of_two_servers_do_not_log_each_other_out() {
    let (host, issuer) = logged_in();
    let mut clients = [host.serve(), host.serve()];
    let calls = [0, 1, 0, 1].map(|which| {
        (
            which,
            clients[which].begin(
                "mine_execute",
                json!({ "prompt": "echo worked", "cwd": "project" }),
            ),
        )
    });
    for (which, id) in calls {
        assert_eq!(
            clients[which].finish(id).ok()["agent"],
            json!({ "answer": "worked", "failed": false })
        );
    }
    assert_eq!(
        (
            issuer.requests().len(),
            host.read("~/.mine/auth.json").as_str()
        ),
        (4, "the user's own")
    );
    host.outside("grep -rl single-use ~/.local/state/cordon | xargs stat -c '%n %a'")
        .succeeds_with(&host.path("~/.local/state/cordon/logins/mine.json 600"));

    // The control: a token that has been used is refused.
    host.write(
        "~/.local/state/cordon/logins/mine.json",
        r#"{"account": "me", "refresh": "a-long-single-use-token-3"}"#,
    );
    host.cli(["agent", "mine", "true"]).fails_with("logged out");
}

#[test]
fn a_profile_that_extends_an_agents_shares_its_login_unless_it_logs_in_differently() {
    let (host, _issuer) = logged_in();
    host.profile("careful", "extends = 'mine'");
    for profile in ["careful", "mine"] {
        host.cli(["agent", profile, "echo worked"])
            .succeeds_with("worked");
    }
    host.profile(
        "unlike",
        "extends = 'mine'\n[agent]\nprogram = 'mine'\nlogin = { args = [], file = 'auth.json' }",
    );
    host.cli(["agent", "unlike", "true"])
        .fails_with("run `cordon login unlike`");
}

#[test]
fn a_refresh_survives_a_crash_and_a_queued_run_can_be_ended() {
    let (host, _issuer) = logged_in();
    let mut client = host.serve();
    client
        .call(
            "mine_execute",
            json!({ "prompt": "touch up; sleep 100", "cwd": "project", "wait": 0 }),
        )
        .ok();
    eventually("it has refreshed", || host.exists("up"));
    let queued = client
        .call(
            "mine_execute",
            json!({ "prompt": "touch queued", "cwd": "project", "wait": 0 }),
        )
        .ok();
    assert_eq!(
        client
            .call("job_kill", json!({ "job_id": queued["job_id"] }))
            .ok()["state"],
        "killed"
    );
    client.server.signal(Signal::SIGKILL);
    client.server.exit_code();
    host.cli(["agent", "mine", "test ! -e queued && echo worked"])
        .succeeds_with("worked");
}

#[test]
fn only_a_sound_file_is_written_back() {
    let (host, _issuer) = logged_in();
    let stored = "~/.local/state/cordon/logins/mine.json";
    let secret = host.write("/outside/secret", r#"{"account": "me", "refresh": "x"}"#);
    for (serial, damage) in [
        "echo nonsense >",
        "echo {} >",
        "sed -i s/me/you/",
        &format!("ln -sf {secret}"),
        "rm",
    ]
    .into_iter()
    .enumerate()
    {
        let before =
            format!(r#"{{"account": "me", "refresh": "a-long-single-use-token-{serial}"}}"#);
        host.write(stored, &before);
        let outcome = host.cli(["agent", "mine", &format!("{damage} ~/.mine/auth.json")]);
        assert!(
            outcome.stderr.contains("the old one is kept") && host.read(stored) == before,
            "{damage}: {outcome:?}"
        );
    }
}

#[test]
fn a_long_lived_token_stays_with_the_broker() {
    let host = Host::new().with_probe();
    let api = WebServer::start();
    let token = format!("sk-ant-oat01-{}", "a".repeat(60));
    let login = format!(
        "printf 'Your token:\\n\\033[1m%.40s\\033[0m\\n%s\\n\\nStore it.\\n' {token} {}",
        &token[40..]
    );
    let work =
        r"env > seen; printf 'POST / HTTP/1.0\r\n\r\n' | probe talk ${ANTHROPIC_BASE_URL##*:}";
    host.script(
        "~/.local/bin/claude",
        &format!("test $1 = setup-token && {{ {login}; exit; }}\n{work}"),
    );
    host.config(&format!(
        "agents.claude.upstream = 'http://{}'",
        api.address
    ));
    let stored = "~/.local/state/cordon/logins/claude.token";

    host.cli(["login", "claude"]).succeeds();
    assert_eq!(host.read(stored), token);
    host.write(stored, "");
    let terminal = Terminal::new(&host);
    terminal.press("$CORDON login claude\n");
    terminal.expect("claude is logged in");

    host.cli(["agent", "claude", "work"]);
    assert!(api.requests()[0].contains(&format!("authorization: bearer {token}")));
    assert!(
        host.read("seen")
            .contains("CLAUDE_CODE_OAUTH_TOKEN=placeholder")
            && !host.read("seen").contains(&token)
    );
}
