//! What one line of each agent's output says. Each reader returns the step that the line tells of.

use serde_json::Value;

use super::{Findings, MAX_ANSWER_BYTES, without_middle};
use crate::config::OutputFormat;

impl Findings {
    pub fn read(&mut self, format: OutputFormat, line: &str) -> Option<String> {
        match (format, serde_json::from_str::<Value>(line)) {
            (OutputFormat::Text, _) => {
                self.report.answer.push_str(line);
                if self.report.answer.len() > MAX_ANSWER_BYTES {
                    self.report.answer = without_middle(&self.report.answer);
                }
                Some(line.to_owned())
            }
            (OutputFormat::Claude, Ok(event)) => self.claude(&event),
            (OutputFormat::Codex, Ok(event)) => self.codex(&event),
            (OutputFormat::Hermes, Ok(session)) if session["messages"].is_array() => {
                self.hermes_export(&session)
            }
            (OutputFormat::Hermes, _) => self.hermes_screen(line.trim()),
            (_, Err(_)) => None,
        }
    }

    fn claude(&mut self, event: &Value) -> Option<String> {
        self.report.session_id = text(&event["session_id"]).or(self.report.session_id.take());
        match event["type"].as_str()? {
            "assistant" => {
                let block = event["message"]["content"].as_array()?.last()?;
                let input = &block["input"];
                let subject = ["command", "file_path", "path", "pattern"]
                    .into_iter()
                    .find_map(|key| input[key].as_str());
                text(&block["text"]).or_else(|| {
                    Some(format!(
                        "{} {}",
                        block["name"].as_str()?,
                        subject.unwrap_or_default()
                    ))
                })
            }
            "result" => {
                // `subtype` says "success" even when the API refused.
                self.finish(event["is_error"] != false, &event["usage"]);
                self.report.answer = text(&event["result"])
                    .or_else(|| text(&event["errors"][0]))
                    .unwrap_or_default();
                self.report.cost_usd = cost(&event["total_cost_usd"]);
                None
            }
            _ => None,
        }
    }

    fn codex(&mut self, event: &Value) -> Option<String> {
        let item = &event["item"];
        match (event["type"].as_str()?, item["type"].as_str()) {
            ("thread.started", _) => self.report.session_id = text(&event["thread_id"]),
            ("item.started", Some(kind)) => {
                return text(&item["command"]).or_else(|| Some(kind.replace('_', " ")));
            }
            ("item.completed", Some("agent_message")) => {
                self.report.answer = text(&item["text"])?;
                return Some(self.report.answer.clone());
            }
            ("turn.completed", _) => self.finish(false, &event["usage"]),
            ("turn.failed", _) => {
                self.finish(true, &event["usage"]);
                self.report.answer = text(&event["error"]["message"])?;
            }
            // It goes on retrying after one of these.
            ("error", _) => {
                self.complaint = text(&event["message"]);
                return self.complaint.clone();
            }
            _ => {}
        }
        None
    }

    fn hermes_screen(&mut self, line: &str) -> Option<String> {
        if let Some(id) = line.strip_prefix("Session:") {
            self.report.session_id = Some(id.trim().to_owned());
        } else if line.contains("Error") {
            self.complaint = Some(line.to_owned());
        }
        line.strip_prefix('┊').map(String::from)
    }

    /// The export also holds the sessions of any helpers that it started.
    fn hermes_export(&mut self, session: &Value) -> Option<String> {
        let id = text(&session["id"])?;
        if *self.report.session_id.get_or_insert(id.clone()) == id {
            let last = session["messages"]
                .as_array()?
                .last()
                .filter(|last| last["role"] == "assistant" && last["tool_calls"].is_null());
            self.finish(last.is_none(), session);
            self.report.answer = last
                .and_then(|last| text(&last["content"]))
                .unwrap_or_default();
            self.report.cost_usd =
                cost(&session["actual_cost_usd"]).or_else(|| cost(&session["estimated_cost_usd"]));
        }
        None
    }

    fn finish(&mut self, failed: bool, usage: &Value) {
        self.complete = true;
        self.report.failed = failed;
        self.report.input_tokens = usage["input_tokens"].as_u64();
        self.report.output_tokens = usage["output_tokens"].as_u64();
    }
}

fn text(value: &Value) -> Option<String> {
    value.as_str().map(String::from)
}

/// Agents write 0 when they don't know the price.
fn cost(value: &Value) -> Option<f64> {
    value.as_f64().filter(|cost| *cost > 0.0)
}
