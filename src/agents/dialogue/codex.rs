//! Codex's app server.

use serde_json::{Value, json};

use super::{Break, Dialogue, Heard, Peer, answered, result_of};
use crate::agents::transcript::Findings;
use crate::api::StepKind;

pub async fn talk(peer: &mut Peer<'_, '_>, task: Dialogue) -> Result<(), Break> {
    let client = json!({ "name": "cordon", "version": env!("CARGO_PKG_VERSION") });
    peer.call("initialize", json!({ "clientInfo": client }))
        .await?;
    peer.send(&json!({ "method": "initialized" }));

    // Its own sandbox can't start inside cordon's.
    let mut settings =
        json!({ "model": task.model, "approvalPolicy": "never", "sandbox": "danger-full-access" });
    let mut method = "thread/start";
    if let Some(session) = task.session {
        method = "thread/resume";
        settings["threadId"] = session.into();
        settings["excludeTurns"] = true.into();
    }
    let thread = peer.call(method, settings).await?["thread"]["id"].take();
    peer.findings().set_session(thread.as_str());

    let mut messages = vec![task.prompt];
    while !messages.is_empty() {
        messages = turn(peer, &thread, &messages).await?;
    }
    Ok(())
}

/// Returns the callers' messages that came too late for this turn.
async fn turn(
    peer: &mut Peer<'_, '_>,
    thread: &Value,
    messages: &[String],
) -> Result<Vec<String>, Break> {
    let input = |texts: &[String]| {
        Vec::from_iter(
            texts
                .iter()
                .map(|text| json!({ "type": "text", "text": text })),
        )
    };
    let start = peer.request(
        "turn/start",
        json!({ "threadId": thread, "input": input(messages) }),
    );
    let mut turn = Value::Null;
    let mut unseen = Vec::new();
    loop {
        let event = match peer.hear(!turn.is_null()).await? {
            Heard::Caller(message) => {
                unseen.push(message);
                let input = input(&unseen[unseen.len() - 1..]);
                peer.request(
                    "turn/steer",
                    json!({ "threadId": thread, "expectedTurnId": turn, "input": input }),
                );
                continue;
            }
            Heard::Agent(answer) if answered(&answer) == Some(start) => {
                turn = result_of(answer)?["turn"]["id"].take();
                continue;
            }
            Heard::Agent(event) => event,
        };
        peer.decline(&event);
        let params = &event["params"];
        // Its helpers have threads of their own.
        if params["threadId"] != *thread {
            continue;
        }
        let item = &params["item"];
        match event["method"].as_str().unwrap_or_default() {
            "item/completed" if item["type"] == "userMessage" => {
                let seen = unseen
                    .iter()
                    .position(|message| item["content"][0]["text"] == *message);
                seen.map(|position| unseen.remove(position));
            }
            "turn/completed" if params["turn"]["status"] == "completed" => return Ok(unseen),
            "turn/completed" => {
                let cause = params["turn"]["error"]["message"].as_str();
                return Err(Break::Refused(
                    cause.unwrap_or("its turn was interrupted").to_owned(),
                ));
            }
            method => note(peer.findings(), method, params),
        }
    }
}

fn note(findings: &mut Findings, method: &str, params: &Value) {
    let item = &params["item"];
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    match (method, item["type"].as_str().unwrap_or_default()) {
        ("item/completed", "agentMessage") => findings.say(text(&item["text"])),
        ("item/started", "commandExecution") => {
            findings.step(StepKind::Command, text(&item["command"]))
        }
        ("item/started", "fileChange") => findings.edits(&item["changes"]),
        ("item/started", "imageView") => findings.step(StepKind::Read, text(&item["path"])),
        ("item/started", "webSearch") => findings.step(
            StepKind::Tool,
            format!("web search {}", text(&item["query"])),
        ),
        ("item/started", _) => findings.step(StepKind::Tool, text(&item["tool"])),
        ("thread/tokenUsage/updated", _) => {
            let total = &params["tokenUsage"]["total"];
            findings.report.input_tokens = total["inputTokens"].as_u64();
            findings.report.output_tokens = total["outputTokens"].as_u64();
        }
        ("error", _) => findings.complain(text(&params["error"]["message"])),
        _ => {}
    }
}
