//! Reading an agent's output.

use cordon_policy::config::OutputFormat;

use super::{SEPARATOR, spell};
use crate::agents::Transcript;
use crate::api::{Run, State};

const FORMATS: [OutputFormat; 4] = [
    OutputFormat::Claude,
    OutputFormat::Codex,
    OutputFormat::Hermes,
    OutputFormat::Text,
];
const WORDS: &[&str] = &[
    "\n{\"type\":\"result\",\"is_error\":false,\"usage\":{\"input_tokens\":-1},\"result\":\"",
    "\n{\"type\":\"result\",\"total_cost_usd\":1e308,\"session_id\":\"",
    "\n{\"type\":\"assistant\",\"message\":{\"content\":[{\"text\":\"é\"}]},\"session_id\":\"",
    "\n{\"type\":\"thread.started\",\"thread_id\":\"",
    "\n{\"type\":\"turn.completed\",\"usage\":\"",
    "\n{\"type\":\"error\",\"message\":\"",
    "\n{\"messages\":[{\"role\":\"assistant\",\"content\":7}],\"id\":\"",
    "\"}\n",
    "\"}\n",
    "\"}\n",
    "\"}\n",
    "\nSession: ",
    "\n┊",
    "Error",
    "-",
    "a",
    " ",
    "\\n",
    "[[[[[[[[",
    "éééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééééé",
];

/// Whatever an agent prints and however it is cut, the report is the same, is bounded, and has a
/// session id that is safe as an argument. Output alone never turns a failure into a success.
/// Returns whether there was an id.
pub fn agent_output(input: &[u8]) -> bool {
    let size = 1 + usize::from(input.first().copied().unwrap_or(0));
    let output = spell(
        input.splitn(2, |byte| *byte == SEPARATOR).last().unwrap(),
        WORDS,
    );
    let has_session = |format| {
        let read = |size, exit_code| {
            let mut transcript = Transcript::new(
                format,
                Default::default(),
                cordon_policy::redact::Redactor::new([]).into(),
            );
            output.chunks(size).for_each(|chunk| transcript.push(chunk));
            let steps = transcript.take_steps();
            let mut run = Run {
                state: State::Exited,
                exit_code: Some(exit_code),
                ..Run::default()
            };
            transcript.conclude(&mut run, None);
            (steps, run.agent.unwrap())
        };
        let (steps, report) = read(size, 0);
        assert_eq!(
            format!("{:?}", (&steps, &report)),
            format!("{:?}", read(usize::MAX, 0))
        );
        assert!(read(size, 1).1.failed);
        assert!(
            steps
                .iter()
                .all(|step| (1..=300).contains(&step.text.len()) && !step.text.contains('\n'))
        );
        assert!(report.answer.len() <= 40_000);
        let is_safe = |id: &String| {
            id.starts_with(|first| first != '-') && shlex::try_quote(id).is_ok_and(|it| it == *id)
        };
        assert!(report.session_id.iter().all(is_safe), "{report:?}");
        report.session_id.is_some()
    };
    FORMATS.map(has_session).contains(&true)
}
