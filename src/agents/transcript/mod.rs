//! Reads an agent's output as it comes: its steps, and in the end its answer.
//!
//! Failure is read from the output too, since several agents exit with 0 when their API has refused
//! them.

mod formats;

use crate::config::OutputFormat;
use crate::wire::text::abridged;
use crate::wire::{AgentReport, Run, State};

/// A longer event is passed over. It is still in the stored output.
const MAX_LINE_BYTES: usize = 16 << 20;
const MAX_ANSWER_BYTES: usize = 40_000;
const MAX_STEP_BYTES: usize = 160;
const MAX_SESSION_BYTES: usize = 128;

pub struct Transcript {
    format: OutputFormat,
    line: Vec<u8>,
    findings: Findings,
}

#[derive(Default)]
struct Findings {
    report: AgentReport,
    /// The agent has said how it ended.
    complete: bool,
    /// The latest error that it mentioned on the way.
    complaint: Option<String>,
}

impl Transcript {
    pub fn new(format: OutputFormat, model: Option<String>) -> Self {
        let findings = Findings {
            report: AgentReport {
                model,
                ..AgentReport::default()
            },
            ..Findings::default()
        };
        Self {
            format,
            line: Vec::new(),
            findings,
        }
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
                let step = self
                    .findings
                    .read(self.format, &String::from_utf8_lossy(&line))
                    .unwrap_or_default();
                let words = abridged(&step, 2 * MAX_STEP_BYTES)
                    .split_whitespace()
                    .collect::<Vec<_>>()
                    .join(" ");
                steps.extend(
                    (!words.is_empty())
                        .then(|| words[..words.floor_char_boundary(MAX_STEP_BYTES)].to_owned()),
                );
            }
        }
        steps
    }

    /// Fills in `run.agent`. `trouble` is what the broker saw go wrong with the agent's last
    /// request.
    pub fn conclude(mut self, run: &mut Run, trouble: Option<String>) {
        if !self.line.is_empty() {
            self.push(b"\n");
        }
        let Findings {
            mut report,
            complete,
            complaint,
        } = self.findings;
        // Plain text can't say that it is an error, but a last request that went wrong does.
        let unfinished = if self.format == OutputFormat::Text {
            trouble.is_some()
        } else {
            !complete
        };
        report.failed |= unfinished || run.state != State::Exited || run.exit_code != Some(0);
        if self.format != OutputFormat::Text && (complete || report.session_id.is_some()) {
            // The events are of no use inline, and would crowd out the answer.
            run.stdout = String::new();
            run.truncated = true;
        }
        if report.failed {
            let own = [
                report.answer,
                complaint.unwrap_or_default(),
                run.stderr.clone(),
            ]
            .into_iter()
            .find(|text| !text.trim().is_empty());
            report.answer = trouble
                .into_iter()
                .chain(own)
                .collect::<Vec<_>>()
                .join("\n");
        }
        report.answer = without_middle(report.answer.trim());
        // It comes from the sandbox, and will be an argument when the conversation is resumed.
        report.session_id = report.session_id.filter(|id| {
            let is_plain =
                |character: char| character.is_ascii_alphanumeric() || "-_".contains(character);
            (1..=MAX_SESSION_BYTES).contains(&id.len())
                && !id.starts_with('-')
                && id.chars().all(is_plain)
        });
        run.agent = Some(report);
    }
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
        let mut transcript = Transcript::new(format, None);
        let mut run = Run {
            state: State::Exited,
            exit_code: Some(0),
            ..Run::default()
        };
        output
            .as_bytes()
            .chunks(7)
            .for_each(|chunk| drop(transcript.push(chunk)));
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
