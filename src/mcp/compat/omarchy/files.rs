//! omarchy-mcp's file tools.

use std::path::Path;

use cordon_policy::paths::Resolved;
use serde_json::{Value, json};

use super::{ROOM, absolute, fitting, number};
use crate::api::files::{Entry, EntryKind, FileAction, Listing};
use crate::api::{Cause, Code, Error, Result};
use crate::broker::Call;
use crate::mcp::compat::adapter;
use crate::mcp::compat::native::{NativeTools, content};
use crate::mcp::compat::python::{self, dumps};
use crate::tools::{Target, Use, VERBATIM};

const MAX_ENTRIES: usize = 100_000;

adapter! {
    /// Reads lines of a file within the roots. offset counts from 0.
    Read { path: String, #[serde(default)] offset: i64, #[serde(default = "number::<2000>")] limit: i64 }
    Reads, |call| -> String {
        let known = [(libc::ENOENT, "File not found"), (libc::EISDIR, "Path is a directory")];
        let file = absolute(call, Some(&path));
        answer(read(call, &file, offset, limit).await, &path, &file, &known)
    }
}

adapter! {
    /// Writes a file within the roots, and makes its folders. mode is overwrite or append.
    Write { path: String, content: String, #[serde(default = "overwrite")] #[schemars(extend("format" = VERBATIM))] mode: String }
    Changes, |call| -> String {
        let file = absolute(call, Some(&path));
        match write(call, &file, &content, &mode).await {
            Err(error) if error.cause == Cause::Os(libc::ENOTDIR) => Err(in_the_way(&file, error)),
            outcome => answer(outcome, &path, &file, &[]),
        }
    }
}

adapter! {
    /// Lists a folder within the roots, by default the home folder.
    List { path: Option<String> }
    Reads, |call| -> String {
        let known = [(libc::ENOENT, "Directory not found"), (libc::ENOTDIR, "Not a directory")];
        let folder = absolute(call, path.as_deref());
        answer(list(call, &folder).await, path.as_ref().unwrap_or(&folder), &folder, &known)
    }
}

fn overwrite() -> String {
    "overwrite".into()
}

async fn read(call: &mut Call, file: &str, offset: i64, limit: i64) -> Result<Value> {
    let target = Target::new(call, file, Use::Read, String::new).await?;
    let bytes: Vec<u8> = match target.operate(call, FileAction::Load).await {
        Err(error) if error.code == Code::TooLarge => {
            return read_large(call, file, offset, limit).await;
        }
        other => other?,
    };
    let total = line_ends(&bytes).count();
    let end = offset.saturating_add(limit);
    let wanted = python::slice(total, offset, end);
    let start_of = |line| [0].into_iter().chain(line_ends(&bytes)).nth(line);
    let part = start_of(wanted.start).unwrap_or(0)..start_of(wanted.end).unwrap_or(0);
    let text = call.settings.redactor.part(&bytes, part);
    let text = String::from_utf8_lossy(&text)
        .replace("\r\n", "\n")
        .replace('\r', "\n");

    let page = fitting(&text, ROOM);
    let is_cut = page.len() < text.len();
    let (page, returned) = match page.rfind('\n') {
        _ if !is_cut => (page, wanted.len()),
        Some(last) => (&page[..=last], page.matches('\n').count()),
        None => (page, 1),
    };
    Ok(json!({
        "content": page,
        "total_lines": total,
        "offset": offset,
        "returned_lines": returned,
        "truncated": is_cut || end < total as i64,
    }))
}

/// For Python, a line ends with LF, CRLF or CR.
fn line_ends(bytes: &[u8]) -> impl Iterator<Item = usize> {
    (1..=bytes.len()).filter(|&end| match (bytes[end - 1], bytes.get(end)) {
        (b'\r', Some(b'\n')) => false,
        (b'\r' | b'\n', _) | (_, None) => true,
        _ => false,
    })
}

/// The original holds any file in memory. One that is too large for that is read in cordon's pages.
async fn read_large(call: &mut Call, file: &str, offset: i64, limit: i64) -> Result<Value> {
    let arguments = json!({ "path": file, "offset": offset.max(0), "limit": limit.max(1), "max_bytes": ROOM / 7 });
    let page: Value = NativeTools::here(call).tool("file_read", arguments).await?;
    Ok(json!({
        "content": String::from_utf8_lossy(&content(&page)).replace("\r\n", "\n"),
        "total_lines": page["total_lines"],
        "offset": page["offset"],
        "returned_lines": page["returned_lines"],
        "truncated": page["truncated"],
    }))
}

async fn write(call: &mut Call, file: &str, content: &str, mode: &str) -> Result<Value> {
    let arguments =
        json!({ "path": file, "content": content, "mode": (mode == "append").then_some(mode) });
    let written: Value = NativeTools::here(call)
        .tool("file_write", arguments)
        .await?;
    Ok(
        json!({ "ok": true, "path": written["path"], "mode": mode, "bytes": content.chars().count() }),
    )
}

/// What `os.makedirs` says of a file on the way to `file`.
fn in_the_way(file: &str, error: Error) -> Error {
    let file = Resolved::new(Path::new(file)).path;
    let folder = file.parent().unwrap_or(&file);
    let beneath_file = |path: &&Path| path.parent().is_some_and(Path::exists);
    let (errno, path) = match folder.ancestors().find(beneath_file) {
        Some(path) if !path.exists() => (libc::ENOTDIR, path),
        _ => (libc::EEXIST, folder),
    };
    let message = python::os_error(errno, &path.to_string_lossy());
    error.code.because(message).caused_by(Cause::Reworded)
}

async fn list(call: &mut Call, folder: &str) -> Result<Value> {
    let target = Target::new(call, folder, Use::Read, String::new).await?;
    let mut entries = Vec::new();
    loop {
        let offset = entries.len();
        let page: Listing = target.operate(call, FileAction::List { offset }).await?;
        for entry in page.entries {
            let name = call.settings.redactor.text(&entry.name).into_owned();
            entries.push(match follow(call, folder, entry).await {
                Ok(Entry {
                    kind, size, mtime, ..
                }) => {
                    let kind = if kind == EntryKind::Dir {
                        "dir"
                    } else {
                        "file"
                    };
                    json!({ "name": name, "type": kind, "size": size, "mtime": mtime.as_f64() })
                }
                Err(_) => json!({ "name": name, "type": "unknown", "size": 0, "mtime": 0 }),
            });
        }
        if !page.truncated || entries.len() >= MAX_ENTRIES {
            return Ok(json!({ "entries": entries, "count": entries.len() }));
        }
    }
}

/// What a link leads to, if the sandbox shows that.
async fn follow(call: &mut Call, folder: &str, entry: Entry) -> Result<Entry> {
    if entry.kind != EntryKind::Symlink {
        return Ok(entry);
    }
    let link = format!("{folder}/{}", entry.name);
    let target = Target::new(call, &link, Use::Read, String::new).await?;
    let found: Entry = target.operate(call, FileAction::Stat).await?;
    match found.kind {
        EntryKind::Symlink => Err(Code::NotFound.because("the link leads in a circle")),
        _ => Ok(found),
    }
}

/// `known` has the errors for which the tool has words of its own.
fn answer(
    outcome: Result<Value>,
    given: &str,
    absolute: &str,
    known: &[(i32, &str)],
) -> Result<String> {
    let reword = |error: Error| {
        let message = match error.cause {
            Cause::OutsideRoots => "path must be under allowed roots".to_owned(),
            Cause::Os(errno) => match known.iter().find(|(own, _)| *own == errno) {
                Some((_, words)) => format!("{words}: {given}"),
                None => {
                    let path = Resolved::new(Path::new(absolute)).path;
                    python::os_error(errno, &path.to_string_lossy())
                }
            },
            _ if given.contains('\0') => format!("cannot resolve path: {given}"),
            _ => error.summary().to_owned(),
        };
        error.code.because(message).caused_by(Cause::Reworded)
    };
    outcome.map(|answer| dumps(&answer)).map_err(reword)
}
