//! Reads an agent's output as it comes: its steps, and in the end its answer.
//!
//! Failure is read from the output too, since several agents exit with 0 when their API has refused
//! them.

mod formats;

use std::sync::Arc;
use std::time::Duration;

use cordon_policy::config::OutputFormat;
use cordon_policy::redact::Redactor;
use nix::sys::signal::Signal;

pub use formats::subject_of;

use super::state::is_session_id;
use crate::api::{AgentReport, Run, State, Step, StepKind};
use crate::jobs::Streams;
use crate::run::Stop;

/// How long an agent that has finished gets to exit by itself.
pub const EXIT_TIMEOUT: Duration = Duration::from_secs(5);
/// A longer event is passed over. It is still in the stored output.
const MAX_LINE_BYTES: usize = 16 << 20;
const MAX_ANSWER_BYTES: usize = 40_000;
const MAX_STEP_BYTES: usize = 300;

pub struct Transcript {
    format: OutputFormat,
    lines: Lines,
    redactor: Arc<Redactor>,
    pub(super) findings: Findings,
}

/// Puts lines together from the pieces in which they come.
#[derive(Default)]
pub struct Lines(Vec<u8>);

#[derive(Default)]
pub struct Findings {
    pub report: AgentReport,
    /// The agent has said how it ended.
    pub complete: bool,
    /// It had finished, and was ended because it did not exit.
    was_dismissed: bool,
    /// For Claude's events: what it has at work.
    is_in_a_turn: bool,
    has_helpers: bool,
    pub has_background_commands: bool,
    /// How many messages callers have sent it.
    pub messages: usize,
    /// The latest error that it mentioned on the way.
    complaint: Option<String>,
    /// Those that nobody has been told of, at their full length.
    steps: Vec<Step>,
    /// For Claude's events: the message that was counted last, and the tokens of the finished
    /// turns.
    counted_message: Option<String>,
    settled_tokens: (Option<u64>, Option<u64>),
}

impl Lines {
    /// Returns the lines that `bytes` completes.
    pub fn push(&mut self, bytes: &[u8]) -> Vec<String> {
        let mut lines = Vec::new();
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            if self.0.len() < MAX_LINE_BYTES {
                self.0.extend_from_slice(piece);
            }
            if piece.ends_with(b"\n") {
                lines.push(String::from_utf8_lossy(&std::mem::take(&mut self.0)).into_owned());
            }
        }
        lines
    }
}

impl Findings {
    /// A helper agent's report causes another turn.
    pub fn has_final_answer(&self) -> bool {
        self.complete && !self.is_in_a_turn && !self.has_helpers
    }

    pub fn step(&mut self, kind: StepKind, text: String) {
        if !text.trim().is_empty() {
            self.steps.push(Step { kind, text });
        }
    }

    /// Its last message is its answer.
    pub fn say(&mut self, message: String) {
        if !message.trim().is_empty() {
            self.report.answer.clone_from(&message);
            self.step(StepKind::Message, message);
        }
    }

    pub fn complain(&mut self, complaint: String) {
        if !is_about_websocket(&complaint) {
            self.complaint = Some(complaint.clone());
            self.step(StepKind::Message, complaint);
        }
    }

    pub fn fail(&mut self, cause: String) {
        self.complete = true;
        self.report.failed = true;
        self.report.answer = cause;
    }

    pub fn add_tokens(&mut self, input: Option<u64>, output: Option<u64>) {
        let report = &mut self.report;
        for (total, more) in [
            (&mut report.input_tokens, input),
            (&mut report.output_tokens, output),
        ] {
            *total = more
                .map(|more| more.saturating_add(total.unwrap_or(0)))
                .or(*total);
        }
    }

    pub fn set_session(&mut self, id: Option<&str>) {
        if let Some(id) = id.filter(|id| is_session_id(id)) {
            self.report.session_id = Some(id.to_owned());
        }
    }
}

impl Transcript {
    /// `so_far` is what is known before the agent starts.
    pub fn new(format: OutputFormat, so_far: AgentReport, redactor: Arc<Redactor>) -> Self {
        Self {
            format,
            lines: Lines::default(),
            redactor,
            findings: Findings {
                report: so_far,
                ..Findings::default()
            },
        }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        for line in self.lines.push(bytes) {
            self.findings.read(self.format, &line);
        }
    }

    /// The steps since the last call, each as one short line.
    pub fn take_steps(&mut self) -> Vec<Step> {
        let shorten = |Step { kind, text }| {
            // Redacted first: half a secret would no longer be recognised.
            let text = self.redactor.text(&text);
            let words = text
                .split_whitespace()
                .take(MAX_STEP_BYTES)
                .collect::<Vec<_>>()
                .join(" ");
            let text = words[..words.floor_char_boundary(MAX_STEP_BYTES)].to_owned();
            Step { kind, text }
        };
        self.findings.steps.drain(..).map(shorten).collect()
    }

    /// The report of an agent that is at work, which has neither answered nor failed.
    pub fn so_far(&self) -> AgentReport {
        AgentReport {
            answer: String::new(),
            failed: false,
            ..self.findings.report.clone()
        }
    }

    pub fn tell(&mut self, streams: &Streams<'_>) {
        (streams.tell)(&self.take_steps(), &self.so_far());
    }

    /// Ends an agent that has finished, with all that it has left running.
    pub fn dismiss(&mut self, streams: &Streams<'_>) {
        self.findings.was_dismissed = true;
        let stop = Stop::new(State::Exited, Signal::SIGTERM);
        streams.controller.stop(stop);
    }

    /// Fills in `run.agent`. `trouble` is what the broker saw go wrong with the agent's last
    /// request.
    pub fn conclude(mut self, run: &mut Run, trouble: Option<String>) {
        if !self.lines.0.is_empty() {
            self.push(b"\n");
        }
        let Findings {
            mut report,
            complete,
            complaint,
            was_dismissed,
            messages,
            ..
        } = self.findings;
        report.steerable = None;
        // Plain text can't say that it is an error, but a last request that went wrong does.
        let unfinished = if self.format == OutputFormat::Text {
            trouble.is_some()
        } else {
            !complete
        };
        report.failed |= unfinished
            || run.state != State::Exited
            || (run.exit_code != Some(0) && !was_dismissed);
        if report.failed && messages > 0 {
            run.notes.push(
                "it has ended early, so it may not have acted on what job_input sent; repeat that \
                 when you resume"
                    .into(),
            );
        }
        if self.format != OutputFormat::Text && (complete || report.session_id.is_some()) {
            // The events are of no use inline, and would crowd out the answer.
            run.stdout = String::new();
            run.truncated = true;
        }
        if report.failed {
            let own = [
                report.answer,
                complaint.unwrap_or_default(),
                run.stderr
                    .split_inclusive('\n')
                    .filter(|line| !is_about_websocket(line))
                    .collect(),
            ]
            .into_iter()
            .find(|text| !text.trim().is_empty());
            report.answer = trouble
                .into_iter()
                .chain(own)
                .collect::<Vec<_>>()
                .join("\n");
        }
        report.answer = without_middle(&self.redactor.text(report.answer.trim()));
        run.agent = Some(report);
    }
}

/// Codex reports that the relay carries no WebSocket, and then works without one.
fn is_about_websocket(complaint: &str) -> bool {
    complaint.to_ascii_lowercase().contains("websocket")
}

/// A talkative agent's conclusion comes last, so both ends are kept.
fn without_middle(answer: &str) -> String {
    if answer.len() <= MAX_ANSWER_BYTES {
        return answer.to_owned();
    }
    let start = answer.floor_char_boundary(MAX_ANSWER_BYTES / 4);
    let end = answer.ceil_char_boundary(answer.len() - MAX_ANSWER_BYTES / 2);
    format!(
        "{}\n[… job_output has what is left out here …]\n{}",
        &answer[..start],
        &answer[end..]
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report(format: OutputFormat, output: &str) -> AgentReport {
        let mut transcript =
            Transcript::new(format, AgentReport::default(), Redactor::new([]).into());
        let mut run = Run {
            state: State::Exited,
            exit_code: Some(0),
            ..Run::default()
        };
        output
            .as_bytes()
            .chunks(7)
            .for_each(|chunk| transcript.push(chunk));
        transcript.conclude(&mut run, None);
        run.agent.unwrap()
    }

    #[test]
    fn a_failure_is_seen_despite_an_exit_code_of_zero() {
        for (format, output) in [
            (
                OutputFormat::Claude,
                r#"{"subtype":"success","is_error":true,"result":"no","type":"result"}"#,
            ),
            (
                OutputFormat::Codex,
                r#"{"type":"turn.failed","error":{"message":"no"}}"#,
            ),
            (OutputFormat::Codex, r#"{"type":"error","message":"no"}"#),
            (
                OutputFormat::Hermes,
                "Error: no\n{\"id\":\"1\",\"messages\":[{\"role\":\"user\",\"content\":\"hi\"}]}",
            ),
        ] {
            let report = report(format, output);
            assert!(
                report.failed && report.answer.ends_with("no"),
                "{output}: {report:?}"
            );
        }
    }

    #[test]
    fn a_session_id_that_could_be_a_flag_is_dropped() {
        let session = |id: &str| {
            report(
                OutputFormat::Codex,
                &format!(r#"{{"type":"thread.started","thread_id":"{id}"}}"#),
            )
            .session_id
        };
        assert_eq!(
            (session("a-1"), session("--last"), session("a b")),
            (Some("a-1".into()), None, None)
        );
    }
}
