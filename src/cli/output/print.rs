//! Printing. Text that others wrote never reaches a terminal raw.

use std::fmt::Display;
use std::io::{IsTerminal, Write};
use std::process::ExitCode;
use std::{io, process};

use serde::Serialize;

use crate::api::text::{is_unprintable, name_of, printable};
use crate::api::{Change, Error, HostRequest, Review, Run, State};

/// Writes to standard output. A reader that has had enough, like `head`, ends the program quietly.
pub fn bytes(bytes: &[u8]) {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Ok(()) => {}
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => process::exit(0),
        Err(error) => {
            remark(Error::from_io(&error, "write to standard output"));
            process::exit(1)
        }
    }
}

pub fn line(text: impl Display) {
    bytes(format!("{}\n", printable(&text.to_string(), true)).as_bytes());
}

/// One line of JSON. serde leaves some control characters as they are; here all are escaped.
pub fn json(value: &impl Serialize) {
    let text = serde_json::to_string(value)
        .unwrap_or_else(|error| serde_json::json!({ "error": error.to_string() }).to_string());
    let escape = |character| {
        if is_unprintable(character) {
            format!("\\u{:04x}", character as u32)
        } else {
            String::from(character)
        }
    };
    line(text.chars().map(escape).collect::<String>());
}

pub fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let rows = rows
        .into_iter()
        .map(|row| row.map(|cell| printable(&cell, false)));
    let rows: Vec<_> = [headings.map(String::from)]
        .into_iter()
        .chain(rows)
        .collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
    });
    for row in &rows {
        let cells: Vec<_> = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}"))
            .collect();
        line(cells.join("  ").trim_end());
    }
}

/// Says something on standard error, in cordon's own name.
pub fn remark(text: impl Display) {
    let _ = writeln!(
        io::stderr(),
        "cordon: {}",
        printable(&text.to_string(), true)
    );
}

pub fn failure(error: &Error, code: u8) -> ExitCode {
    remark(error);
    ExitCode::from(code)
}

/// What the sandbox had to do with how a run went.
pub fn aftermath(run: &Run) {
    for denial in &run.denials {
        remark(format_args!(
            "{} denial: {}",
            name_of(denial.kind),
            denial.hint
        ));
    }
    run.requests.iter().for_each(request);
    for port in &run.listening {
        remark(format_args!("it is a service on port {port}"));
    }
    run.notes.iter().for_each(remark);
    if run.state == State::TimedOut {
        remark("the command was ended at its time-out");
    }
    if let (Some(id), Some(review), Some(changes)) = (run.job_id, run.review, &run.changes) {
        change_lines(changes, run.more_changes)
            .chain(crate::api::not_applied(
                run.ignored_changes,
                &run.ignored_paths,
            ))
            .for_each(remark);
        match review {
            Review::Clean => remark(format_args!("{id} has no changes to apply")),
            Review::Pending => remark(format_args!(
                "next: cordon job diff {id}, and then apply or discard"
            )),
            other => remark(format_args!("the changes of {id} are {}", name_of(other))),
        }
    } else if let (Some(id), Some(changes)) = (run.job_id, &run.changes) {
        change_lines(changes, run.more_changes).for_each(remark);
        if let Some(count) = run.ignored_changes {
            let paths = printable(&run.ignored_paths.join(", "), false);
            remark(format_args!("{count} changed that git ignores: {paths}"));
        }
        remark(format_args!(
            "see it with `cordon job diff {id}`; take it back with `cordon job undo {id}`"
        ));
    }
}

pub fn request(HostRequest { request_id, target }: &HostRequest) {
    remark(format_args!(
        "it waits to reach {target}; answer with `cordon request allow {request_id}`, or deny"
    ));
}

/// What an agent has cost, as the end of a line.
pub fn spending(run: &Run) -> String {
    let Some(agent) = &run.agent else {
        return String::new();
    };
    let tokens = agent.input_tokens.zip(agent.output_tokens);
    let tokens = tokens.map(|(input, output)| format!(", {input} tokens in, {output} out"));
    let cost = agent.cost_usd.map(|cost| format!(", ${cost:.4}"));
    tokens.into_iter().chain(cost).collect()
}

pub fn change_lines(changes: &[Change], more: Option<usize>) -> impl Iterator<Item = String> {
    let line = |Change {
                    path,
                    kind,
                    from,
                    runs_on_host,
                    conflict,
                }: &Change| {
        let flags = [
            (runs_on_host, "  (runs on the host)"),
            (conflict, "  (conflict)"),
        ];
        let flags: String = flags
            .iter()
            .filter(|(set, _)| **set)
            .map(|(_, flag)| *flag)
            .collect();
        let from = from
            .as_ref()
            .map(|from| format!("  (from {})", printable(from, false)));
        format!(
            "{:9}{}{}{flags}",
            name_of(kind),
            printable(path, false),
            from.unwrap_or_default()
        )
    };
    let more = more.map(|count| format!("and {count} more"));
    changes.iter().map(line).chain(more)
}

/// Rewrites one line of the terminal. With wrapping off, a long step can't spill onto the next.
pub fn step(step: &str) {
    if io::stderr().is_terminal() {
        let _ = write!(
            io::stderr(),
            "\r\x1b[K\x1b[?7l{}\x1b[?7h",
            printable(step, false)
        );
    }
}
