//! Reads an agent's output as it comes: its steps, and in the end its answer.

use serde_json::Value;

use crate::policy::OutputFormat;
use crate::wire::text::abridged;
use crate::wire::{AgentReport, Run};

/// A longer event is passed over. It is still in the stored output.
const MAX_LINE_BYTES: usize = 4 << 20;
const MAX_ANSWER_BYTES: usize = 40_000;
const MAX_STEP_BYTES: usize = 160;

pub struct Transcript {
    format: OutputFormat,
    line: Vec<u8>,
    report: AgentReport,
    /// The agent has said how it ended.
    complete: bool,
}

impl Transcript {
    pub fn new(format: OutputFormat) -> Self {
        Self { format, line: Vec::new(), report: AgentReport::default(), complete: false }
    }

    /// Returns a line about each step that `bytes` completes.
    pub fn push(&mut self, bytes: &[u8]) -> Vec<String> {
        let mut steps = Vec::new();
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            if self.line.len() < MAX_LINE_BYTES {
                self.line.extend_from_slice(piece);
            }
            if piece.ends_with(b"\n") {
                let line = std::mem::take(&mut self.line);
                if let (OutputFormat::Claude, Ok(event)) = (self.format, serde_json::from_slice(&line)) {
                    steps.extend(self.claude(&event).map(|step| abridged(&step, MAX_STEP_BYTES).into_owned()));
                }
            }
        }
        steps
    }

    fn claude(&mut self, event: &Value) -> Option<String> {
        let report = &mut self.report;
        report.session_id = event["session_id"].as_str().map(String::from).or(report.session_id.take());
        if event["type"] == "result" {
            self.complete = true;
            report.answer = event["result"].as_str().unwrap_or_default().to_owned();
            // `subtype` says "success" even when the API refused.
            report.failed = event["is_error"] != false;
            report.input_tokens = event["usage"]["input_tokens"].as_u64();
            report.output_tokens = event["usage"]["output_tokens"].as_u64();
            report.cost_usd = event["total_cost_usd"].as_f64();
        }
        let block = &event["message"]["content"][0];
        (event["type"] == "assistant").then(|| block["text"].as_str().or(block["name"].as_str()).map(String::from))?
    }

    pub fn conclude(mut self, run: &mut Run) {
        self.push(b"\n");
        let mut report = self.report;
        if self.complete {
            // The events are of no use inline, and would crowd out the answer.
            (run.stdout, run.truncated) = (String::new(), true);
        } else if self.format == OutputFormat::Text {
            report.answer = run.stdout.trim().to_owned();
        } else {
            (report.answer, report.failed) = (run.stderr.trim().to_owned(), true);
        }
        report.failed |= run.exit_code != Some(0);
        report.answer = abridged(&report.answer, MAX_ANSWER_BYTES).into_owned();
        run.agent = Some(report);
    }
}
