//! Shows a diff: in colour and through a pager on a terminal, and otherwise as the plain patch.

use std::io::{self, BufRead, IsTerminal, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use super::print;
use crate::api::text::printable;
use crate::api::{Changes, Context, Result, Review};
use crate::review::ViewSet;

/// `owner` is dropped before a person can leave the pager open for long.
pub fn show<T>(owner: T, view: fn(&T) -> &ViewSet, path: &Path, changes: &Changes) -> Result<()> {
    changes.notes.iter().for_each(print::remark);
    let shown = if io::stdout().is_terminal() {
        let mut patch = Vec::new();
        let written = view(&owner).write_diff(path, None, &mut patch);
        drop(owner);
        written.and_then(|()| page(changes, &patch))
    } else {
        view(&owner).write_diff(path, None, io::BufWriter::new(io::stdout().lock()))
    };
    match shown {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other.cannot("show the diff"),
    }
}

fn page(changes: &Changes, patch: &[u8]) -> io::Result<()> {
    let name = std::env::var("PAGER")
        .unwrap_or_else(|_| "command -v less >/dev/null && exec less || exec cat".into());
    let mut pager = Command::new("/bin/sh");
    pager
        .args(["-c", if name.trim().is_empty() { "cat" } else { &name }])
        .stdin(Stdio::piped());
    let mut pager = pager
        .env(
            "LESS",
            std::env::var_os("LESS").unwrap_or_else(|| "FRX".into()),
        )
        .spawn()?;
    let written = pager.stdin.take().map_or(Ok(()), |input| {
        colour(changes, patch, io::BufWriter::new(input))
    });
    pager.wait().and(written)
}

fn colour(changes: &Changes, patch: &[u8], mut out: impl Write) -> io::Result<()> {
    let lines = print::change_lines(&changes.changes, changes.more_changes);
    let ignored = match changes.review {
        Review::Applied => changes.ignored_changes.map(|count| {
            let paths = printable(&changes.ignored_paths.join(", "), false);
            format!("not shown: {count} that git ignores; to see them, name: {paths}")
        }),
        _ => changes.not_applied(),
    };
    lines
        .chain(ignored)
        .try_for_each(|line| writeln!(out, "{line}"))?;
    let plain = std::env::var_os("NO_COLOR").is_some_and(|set| !set.is_empty());
    let mut in_hunk = false;
    let mut in_binary = false;
    for line in BufRead::split(patch, b'\n') {
        let line = printable(String::from_utf8_lossy(&line?).trim_end_matches('\r'), true);
        if line.starts_with("diff --git ") {
            in_hunk = false;
            writeln!(out)?;
        } else if in_binary {
            continue;
        }
        in_hunk |= line.starts_with("@@");
        in_binary = line.starts_with("literal ");
        let style = match line.bytes().next() {
            _ if !in_hunk => "1",
            Some(b'+') => "32",
            Some(b'-') => "31",
            Some(b'@') => "36",
            _ => "0",
        };
        if plain {
            writeln!(out, "{line}")
        } else {
            writeln!(out, "\x1b[{style}m{line}\x1b[m")
        }?;
    }
    out.flush()
}
