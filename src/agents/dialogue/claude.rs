//! Claude Code's `stream-json` input. It takes a message into the running turn, or else begins
//! another.
//!
//! A `result` ends only a turn: a helper agent or a late message can cause another. Its answer is
//! final when it reports that it is idle, which it does even while a background command runs.

use std::collections::{BTreeSet, VecDeque};

use serde_json::{Value, json};

use super::{Break, Dialogue, Heard, Peer};
use crate::agents::slash_commands::SlashCommands;

/// Has it report when it is idle.
pub const STATE_EVENTS: &str = "CLAUDE_CODE_EMIT_SESSION_STATE_EVENTS";

struct Messages {
    commands: SlashCommands,
    /// They wait for its list of commands, which has been asked for if there are any.
    held: VecDeque<String>,
    /// The ids of those that it has not finished with.
    open: BTreeSet<String>,
}

pub async fn talk(peer: &mut Peer<'_, '_>, task: Dialogue) -> Result<(), Break> {
    let mut messages = Messages {
        commands: task.commands,
        held: VecDeque::new(),
        open: BTreeSet::new(),
    };
    messages.pass(peer, task.prompt)?;
    let mut tells_state = false;
    let mut tells_progress = false;
    loop {
        let event = match peer.hear(true).await? {
            Heard::Caller(text) => {
                messages.pass(peer, text)?;
                continue;
            }
            Heard::Agent(event) => event,
        };
        peer.findings().claude(&event);
        match event["type"].as_str().unwrap_or_default() {
            "control_response" => messages.release(peer, &event["response"]["response"])?,
            "command_lifecycle" => {
                tells_progress = true;
                if event["state"] != "queued" && event["state"] != "started" {
                    messages.open.retain(|id| event["command_uuid"] != *id);
                }
            }
            "system" if event["subtype"] == "session_state_changed" => {
                tells_state = true;
                let has_work = !messages.open.is_empty() || !messages.held.is_empty();
                if event["state"] == "idle" && !has_work && peer.findings().complete {
                    // It would wait for them, and then begin a turn of its own.
                    if peer.findings().has_background_commands {
                        peer.dismiss();
                    }
                    return Ok(());
                }
            }
            // Without those reports, only its exit shows that it has acted on a late message.
            "result" if !(tells_state && tells_progress) && messages.held.is_empty() => {
                peer.streams.end_input();
                if peer.findings().messages == 0 && peer.findings().has_final_answer() {
                    return Ok(());
                }
            }
            _ => {}
        }
    }
}

impl Messages {
    fn pass(&mut self, peer: &mut Peer<'_, '_>, text: String) -> Result<(), Break> {
        if self.held.is_empty() {
            if !self.commands.needs_list(&text) {
                return self.send(peer, &text);
            }
            let request = json!({ "subtype": "initialize" });
            peer.send(&json!({ "type": "control_request", "request_id": "1", "request": request }));
        }
        self.held.push_back(text);
        Ok(())
    }

    fn release(&mut self, peer: &mut Peer<'_, '_>, greeting: &Value) -> Result<(), Break> {
        for command in greeting["commands"].as_array().into_iter().flatten() {
            let aliases = command["aliases"].as_array().into_iter().flatten();
            for name in aliases.chain([&command["name"]]).filter_map(Value::as_str) {
                self.commands
                    .listed
                    .get_or_insert_default()
                    .push(name.into());
                if command["builtin"] == true {
                    self.commands.builtin.push(name.into());
                }
            }
        }
        while let Some(text) = self.held.pop_front() {
            self.send(peer, &text)?;
        }
        Ok(())
    }

    fn send(&mut self, peer: &mut Peer<'_, '_>, text: &str) -> Result<(), Break> {
        // It drops a message whose id the conversation has had before.
        let number = getrandom::u64()
            .map_err(|error| Break::Refused(format!("can't get random bytes: {error}")))?;
        let id = format!("{:08x}-0000-4000-8000-{:012x}", number >> 32, number as u32);
        let message = json!({ "role": "user", "content": self.commands.escape(text) });
        peer.send(&json!({ "type": "user", "message": message, "uuid": id }));
        self.open.insert(id);
        Ok(())
    }
}
