//! An agent's conversation: on a terminal, resumed, and after a crash.

use serde_json::json;

use crate::agents::{STATE, obedient, prompt};
use crate::support::Terminal;

#[test]
fn on_a_terminal_steps_show_live_and_without_a_prompt_the_agent_is_interactive() {
    let host = obedient(&format!("interactive_args = ['chatty']\n{STATE}"));
    let terminal = Terminal::new(&host);
    terminal.press(
        "$CORDON agent mine 'echo step-$((1 + 1)); until test -e go; do sleep 0.05; done'\n",
    );
    terminal.expect("step-2\x1b");
    host.write("go", "");
    terminal.expect("prompt> ");

    terminal.press("$CORDON agent mine; echo code-$?\n");
    crate::support::eventually("the terminal is raw", || terminal.is_raw());
    terminal.press("echo $1-$MINE_HOME-$(tty); exit 5\r");
    terminal.expect("chatty-/run/agent-/dev/pts/0");
    terminal.expect("code-5");
    host.outside("ls ~/.local/state/cordon/drafts")
        .succeeds_with("");
}

#[test]
fn an_interactive_conversation_is_audited_and_goes_on_with_or_without_a_prompt() {
    let host = obedient(&format!(
        "resume_args = ['{{session}}']\n{STATE}\nsession = '^(.*)\\.chat\\n'\nseed.trusted = '{{cwd}}'"
    ));
    host.cli(["agent", "mine", "--continue"])
        .fails_with("has had no conversation");
    host.profile("base", "extends = 'base'\ncheckpoint = false");
    let converse = |flags: &str, keys: &str| {
        host.outside(&format!("echo '{keys}' | $CORDON agent mine {flags}"))
    };
    let first = converse(
        "--review",
        "cat $MINE_HOME/trusted; echo said > $MINE_HOME/one.chat; touch viewed",
    );
    assert_eq!(first.succeeds(), format!("\"{}\"", host.project));
    assert!(
        first.stderr.contains("cordon agent mine --resume j-"),
        "{first:?}"
    );
    converse("", "true").succeeds();

    let recall = "ls viewed; cat $MINE_HOME/$1.chat";
    converse("--continue", recall).succeeds_with("viewed\nsaid");
    host.cli(["agent", "mine", "--continue", recall])
        .succeeds_with("viewed\nsaid");
    assert!(!host.exists("viewed"));
    assert_eq!(
        host.cli(["audit", "--json"])
            .stdout
            .matches("\"tool\":\"agent\"")
            .count(),
        3
    );
}

#[test]
fn after_a_crash_the_steps_stand_for_the_transcript_and_every_argument_is_described() {
    let host = obedient("output = 'codex'");
    let mut client = host.serve();
    let event =
        json!({ "type": "item.completed", "item": { "type": "agent_message", "text": "at work" } });
    let run = prompt(
        &mut client,
        json!({ "prompt": format!("echo '{event}'; sleep 600"), "wait": 0 }),
    );
    crate::support::eventually("it has a step", || {
        client.on_job("job_status", &run).ok()["agent"]["steps"].is_array()
    });
    client.server.signal(nix::sys::signal::Signal::SIGKILL);
    client.server.exit_code();
    let mut client = host.serve();
    let status = client.on_job("job_status", &run).ok();
    assert_eq!(
        [&status["stdout"], &status["agent"]["steps"][0]["text"]],
        ["", "at work"]
    );

    let listed = client.request("tools/list", json!({}));
    let mut tools = listed["result"]["tools"].as_array().unwrap().iter();
    let tool = tools.find(|tool| tool["name"] == "mine_execute").unwrap();
    let mut arguments = tool["inputSchema"]["properties"]
        .as_object()
        .unwrap()
        .values();
    assert!(
        arguments.all(|it| it["description"].is_string()),
        "{tool:#}"
    );
}

#[test]
fn a_tokens_conversation_is_not_the_one_to_continue() {
    let host = obedient(&format!("resume_args = ['again']\n{STATE}"));
    host.cli(["agent", "mine", "echo own > $MINE_HOME/said"])
        .succeeds();
    let server = host.serve_http();
    let token = host
        .cli(["token", "add", "guest", "--access", "exec", "--json"])
        .json();
    let arguments = json!({ "prompt": "echo guest > $MINE_HOME/said", "cwd": host.project });
    server
        .call_as(token["token"].as_str().unwrap(), "mine_execute", arguments)
        .ok();
    host.cli(["agent", "mine", "--continue", "cat $MINE_HOME/said"])
        .succeeds_with("own");
}
