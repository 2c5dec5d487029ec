//! What one line of each agent's output says.

use cordon_policy::config::OutputFormat;
use serde_json::Value;

use super::{Findings, MAX_ANSWER_BYTES, without_middle};
use crate::api::StepKind;
use crate::api::json::parse_lossy;

impl Findings {
    pub(super) fn read(&mut self, format: OutputFormat, line: &str) {
        match (format, parse_lossy(line.as_bytes())) {
            (OutputFormat::Text, _) => {
                self.report.answer.push_str(line);
                if self.report.answer.len() > MAX_ANSWER_BYTES {
                    self.report.answer = without_middle(&self.report.answer);
                }
                self.step(StepKind::Message, line.to_owned());
            }
            (OutputFormat::Claude, Ok(event)) => self.claude(&event),
            (OutputFormat::Codex, Ok(event)) => self.codex(&event),
            (OutputFormat::Hermes, Ok(session)) if session["messages"].is_array() => {
                self.hermes_export(&session);
            }
            (OutputFormat::Hermes, _) => self.hermes_screen(line.trim()),
            (OutputFormat::Acp, _) | (_, Err(_)) => {}
        }
    }

    pub fn claude(&mut self, event: &Value) {
        self.set_session(event["session_id"].as_str());
        let message = &event["message"];
        let tokens = |usage: &Value| {
            (
                usage["input_tokens"].as_u64(),
                usage["output_tokens"].as_u64(),
            )
        };
        if event["subtype"] == "init" {
            self.is_in_a_turn = true;
        } else if event["subtype"] == "background_tasks_changed" {
            let tasks = || event["tasks"].as_array().into_iter().flatten();
            let is_helper = |task: &Value| {
                matches!(
                    task["task_type"].as_str(),
                    Some("local_agent" | "local_workflow")
                )
            };
            self.has_helpers = tasks().any(is_helper);
            self.has_background_commands = !tasks().all(is_helper);
        } else if event["type"] == "assistant" {
            for block in message["content"].as_array().into_iter().flatten() {
                match block["name"].as_str() {
                    Some(name) => {
                        self.use_tool(name, subject_of(&block["input"]).unwrap_or_default())
                    }
                    None => self.step(StepKind::Message, text(&block["text"]).unwrap_or_default()),
                }
            }
            // Each part of a message is an event, with the usage of the whole.
            if std::mem::replace(&mut self.counted_message, text(&message["id"]))
                != self.counted_message
            {
                let (input, output) = tokens(&message["usage"]);
                self.add_tokens(input, output);
            }
        } else if event["type"] == "result" {
            // A turn's own count takes the place of what its messages have said.
            (self.report.input_tokens, self.report.output_tokens) = self.settled_tokens;
            let (input, output) = tokens(&event["usage"]);
            self.add_tokens(input, output);
            self.settled_tokens = (self.report.input_tokens, self.report.output_tokens);
            self.complete = true;
            self.is_in_a_turn = false;
            // `subtype` says "success" even when the API refused.
            self.report.failed = event["is_error"] != false;
            self.report.answer = text(&event["result"])
                .or_else(|| text(&event["errors"][0]))
                .unwrap_or_default();
            self.report.cost_usd = cost(&event["total_cost_usd"]);
        }
    }

    /// `name` is what Claude, Grok or Hermes calls the tool.
    fn use_tool(&mut self, name: &str, subject: &str) {
        let kind = match &*name.to_ascii_lowercase() {
            "bash" | "run_terminal_command" | "$" | "exec" => StepKind::Command,
            "edit" | "write" | "notebookedit" | "search_replace" | "patch" => StepKind::Edit,
            "read" | "read_file" | "grep" | "glob" | "find" | "list_dir" => StepKind::Read,
            _ => return self.step(StepKind::Tool, format!("{name} {subject}")),
        };
        self.step(kind, subject.to_owned());
    }

    fn codex(&mut self, event: &Value) {
        let item = &event["item"];
        let text = |value| text(value).unwrap_or_default();
        match (
            event["type"].as_str().unwrap_or_default(),
            item["type"].as_str(),
        ) {
            ("thread.started", _) => self.set_session(event["thread_id"].as_str()),
            ("item.started", Some("command_execution")) => {
                self.step(StepKind::Command, text(&item["command"]))
            }
            ("item.completed", Some("file_change")) => self.edits(&item["changes"]),
            ("item.started", Some(kind)) if kind != "file_change" => {
                self.step(StepKind::Tool, kind.replace('_', " "))
            }
            ("item.completed", Some("agent_message")) => self.say(text(&item["text"])),
            ("turn.completed", _) => self.finish(false, &event["usage"]),
            ("turn.failed", _) => {
                self.finish(true, &event["usage"]);
                self.report.answer = text(&event["error"]["message"]);
            }
            // It goes on retrying after one of these.
            ("error", _) => self.complain(text(&event["message"])),
            _ => {}
        }
    }

    /// Takes Codex's list of changes.
    pub fn edits(&mut self, changes: &Value) {
        for change in changes.as_array().into_iter().flatten() {
            self.step(StepKind::Edit, text(&change["path"]).unwrap_or_default());
        }
    }

    fn hermes_screen(&mut self, line: &str) {
        self.set_session(line.strip_prefix("Session:").map(str::trim));
        if line.contains("Error") {
            self.complaint = Some(line.to_owned());
        }
        // A tool's line has a picture, its name and its subject.
        let mut words = line
            .strip_prefix('┊')
            .unwrap_or_default()
            .split_whitespace()
            .skip(1);
        if let Some(name) = words.next().filter(|name| *name != "preparing") {
            self.use_tool(name, &words.collect::<Vec<_>>().join(" "));
        }
    }

    /// The export also holds the sessions of any helpers that it started.
    fn hermes_export(&mut self, session: &Value) -> Option<()> {
        let id = session["id"].as_str()?;
        if self.report.session_id.as_ref().is_none_or(|own| own == id) {
            self.set_session(Some(id));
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
        Some(())
    }

    fn finish(&mut self, failed: bool, usage: &Value) {
        self.complete = true;
        self.report.failed = failed;
        self.report.input_tokens = usage["input_tokens"].as_u64();
        self.report.output_tokens = usage["output_tokens"].as_u64();
    }
}

/// What a tool is used on, by its input.
pub fn subject_of(input: &Value) -> Option<&str> {
    let keys = [
        "command",
        "file_path",
        "filePath",
        "target_file",
        "notebook_path",
        "pattern",
        "path",
        "url",
        "query",
        "description",
    ];
    keys.into_iter().find_map(|key| input[key].as_str())
}

fn text(value: &Value) -> Option<String> {
    value.as_str().map(String::from)
}

/// Agents write 0 when they don't know the price.
fn cost(value: &Value) -> Option<f64> {
    value.as_f64().filter(|cost| *cost > 0.0)
}
