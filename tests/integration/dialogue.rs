//! Watching, steering and resuming agents, with shell scripts for agents.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::{Client, Host, eventually};

/// Speaks the Agent Client Protocol. It keeps all that it is sent, and ends a turn when `go`
/// exists.
const ACP: &str = r#"
    test "$1" = --version && exit
    answer() { id=${line#*'"id":'}; echo "{\"jsonrpc\":\"2.0\",\"id\":${id%%,*},\"result\":$1}"; }
    update() { echo "{\"jsonrpc\":\"2.0\",\"method\":\"session/update\",\"params\":{\"sessionId\":\"s1\",\"update\":$1}}"; }
    while read -r line; do
        echo "$line" >> heard
        case $line in
        *'"initialize"'*) answer '{"protocolVersion":1,"agentCapabilities":{"loadSession":true}}' ;;
        *session/new*) answer '{"sessionId":"s1"}' ;;
        *session/load*) answer '{}' ;;
        *session/prompt*)
            echo '{"jsonrpc":"2.0","id":"f","method":"fs/read_text_file","params":{"sessionId":"s1","path":"/etc/hostname"}}'
            update '{"sessionUpdate":"tool_call","toolCallId":"t","title":"x","kind":"execute","status":"in_progress","rawInput":{"command":"make"}}'
            until test -e go; do sleep 0.02; done
            update '{"sessionUpdate":"agent_message_chunk","content":{"type":"text","text":"done"}}'
            answer '{"stopReason":"end_turn"}' ;;
        esac
    done"#;

fn host_with(more: &str) -> Host {
    let host = Host::new();
    host.script("~/.local/bin/mine", ACP);
    host.profile("mine", &format!("files.write = ['$workspace']\n[agent]\nprogram = 'mine'\noutput = 'acp'\nstate.folder = '.mine'\n{more}"));
    host
}

/// Returns once it has taken a step.
fn start(client: &mut Client) -> Value {
    let mut run = client
        .call(
            "mine_execute",
            json!({ "prompt": "first", "cwd": "project", "wait": 0 }),
        )
        .ok();
    eventually("it has taken a step", || {
        run = client.on_job("job_status", &run).ok();
        run["agent"]["steps"].is_array()
    });
    run
}

fn send(run: &Value, text: &str) -> Value {
    json!({ "job_id": run["job_id"], "text": text, "wait": 0 })
}

#[test]
fn steps_come_once_and_the_broker_does_no_file_work() {
    let host = host_with("");
    let mut client = host.serve();
    let run = start(&mut client);
    assert_eq!(
        run["agent"]["steps"],
        json!([{ "kind": "command", "text": "make" }])
    );
    assert_eq!(run["agent"]["steerable"], false);
    client
        .call("job_input", send(&run, "stop"))
        .refused("invalid_argument", "resume");
    let since = json!({ "job_id": run["job_id"], "since": run["cursor"] });
    let nothing = client.call("job_status", since.clone()).ok();
    assert!(
        nothing["agent"]["steps"].is_null() && nothing["stdout"] == "",
        "{nothing}"
    );

    host.write("go", "");
    let ended = client.call("job_wait", since).ok();
    assert_eq!(
        ended["agent"]["steps"],
        json!([{ "kind": "message", "text": "done" }])
    );
    assert_eq!(
        (&ended["agent"]["answer"], &ended["agent"]["failed"]),
        (&json!("done"), &json!(false))
    );
    assert!(host.read("heard").contains(r#""id":"f","error""#));
}

#[test]
fn a_message_that_races_with_the_end_is_delivered_or_refused() {
    let host = host_with("steer = 'prompt'");
    let mut client = host.serve();
    for round in 0..12 {
        host.outside("rm -f go heard").succeeds();
        let run = start(&mut client);
        let text = format!("message-{round}");
        if round == 0 {
            host.cli([
                "job",
                "input",
                run["job_id"].as_str().unwrap(),
                "from-the-shell",
            ])
            .succeeds();
        }
        host.write("go", "");
        std::thread::sleep(std::time::Duration::from_millis(3 * round));
        let is_taken = client.call("job_input", send(&run, &text)).0["isError"] != true;
        assert_eq!(
            client.on_job("job_wait", &run).ok()["agent"]["failed"],
            false
        );
        assert_eq!(host.read("heard").contains(&text), is_taken);
        assert_eq!(host.read("heard").contains("from-the-shell"), round == 0);
        client
            .call("job_input", send(&run, "late"))
            .refused("conflict", "");
    }
}

#[test]
fn a_turn_that_grok_begins_for_a_late_message_is_awaited_to_its_end_and_no_longer() {
    let late = r#"
        *session/prompt*)
            prompt=$line
            update '{"sessionUpdate":"tool_call","toolCallId":"t","title":"x","status":"in_progress"}' ;;
        *interject*)
            say() { echo "{\"jsonrpc\":\"2.0\",\"method\":\"_x.ai/$1\",\"params\":{\"sessionId\":\"s1\",$2}}"; }
            answer '{}'
            line=$prompt
            answer '{"stopReason":"end_turn"}'
            say queue/changed '"entries":[],"runningPromptId":"own"'
            say session_notification '"update":{"sessionUpdate":"turn_completed","prompt_id":"earlier"}'
            sleep 1.5
            update '{"sessionUpdate":"agent_message_chunk","content":{"type":"text","text":"late"}}'
            say session_notification '"update":{"sessionUpdate":"turn_completed","prompt_id":"own"}' ;;"#;
    let host = host_with("steer = 'interject'");
    let script = ACP.replace("case $line in", &format!("case $line in{late}"));
    host.script("~/.local/bin/mine", &script);
    let mut client = host.serve();
    let run = start(&mut client);
    client.call("job_input", send(&run, "more")).ok();
    let ended = client
        .call("job_wait", json!({ "job_id": run["job_id"], "wait": 20 }))
        .ok();
    assert_eq!(
        [&ended["state"], &ended["agent"]["answer"]],
        ["exited", "late"]
    );
}

#[test]
fn an_answer_with_half_a_surrogate_pair_is_not_lost() {
    let script = r#"printf '%s\n' '{"type":"result","is_error":false,"result":"cut \ud83d"}'"#;
    for steer in ["", "steer = 'claude'"] {
        let host = Host::new();
        host.script("~/.local/bin/mine", script);
        host.profile(
            "mine",
            &format!("[agent]\nprogram = 'mine'\noutput = 'claude'\n{steer}"),
        );
        host.cli(["agent", "mine", "work"])
            .succeeds_with("cut \u{fffd}");
    }
}

#[test]
fn a_conversation_is_resumed_after_its_server_was_killed() {
    let host = host_with("");
    let mut client = host.serve();
    let run = start(&mut client);
    eventually("its session is stored", || {
        host.cli(["job", "show", run["job_id"].as_str().unwrap(), "--json"])
            .json()["agent"]["session_id"]
            == "s1"
    });
    client.server.signal(Signal::SIGKILL);
    client.server.exit_code();
    host.write("go", "");
    host.cli([
        "agent",
        "mine",
        "second",
        "--resume",
        run["job_id"].as_str().unwrap(),
    ])
    .succeeds_with("done");
    assert!(host.read("heard").contains("session/load"));
}

#[test]
fn an_optional_agent_is_listed_only_where_it_is_installed() {
    let host = Host::new();
    let is_listed = || {
        host.serve()
            .request("tools/list", json!({}))
            .to_string()
            .contains("\"gemini_execute\"")
    };
    assert!(!is_listed());
    host.script("~/.local/bin/gemini", "true");
    assert!(is_listed());
}
