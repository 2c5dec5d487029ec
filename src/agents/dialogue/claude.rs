//! Claude Code's `stream-json` input. It takes a message into the running turn, or else begins
//! another.

use serde_json::{Value, json};

use super::{Break, Heard, Peer};

pub async fn talk(peer: &mut Peer<'_, '_>, prompt: &str) -> Result<(), Break> {
    peer.send(&from_user(prompt));
    loop {
        match peer.hear(true).await? {
            Heard::Caller(message) => peer.send(&from_user(&message)),
            Heard::Agent(event) => {
                peer.findings().claude(&event);
                if event["type"] == "result" {
                    peer.streams.end_input();
                }
            }
        }
    }
}

fn from_user(text: &str) -> Value {
    json!({ "type": "user", "message": { "role": "user", "content": text } })
}
