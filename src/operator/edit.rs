//! Changes a file that a person keeps, and leaves the rest of it as it was.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use toml_edit::{Array, DocumentMut, Item, Table, value};

use crate::config::Document;
use crate::store::write_atomically;
use crate::wire::{Code, Context, Result};

/// `change` gets the text with plain line ends, or nothing if there is no file. Returns whether it
/// changed anything.
pub fn rewrite(path: &Path, change: impl FnOnce(&str) -> Result<String>) -> Result<bool> {
    let (bytes, mode) = match fs::metadata(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => (Vec::new(), 0o600),
        found => found
            .and_then(|found| Ok((fs::read(path)?, found.permissions().mode() & 0o777)))
            .cannot(format_args!("read {}", path.display()))?,
    };
    let untouched = |error: crate::wire::Error| {
        error
            .code
            .because(format_args!("{} is left as it is: {error}", path.display()))
    };
    let before = Document::decode(&bytes)
        .ok_or_else(|| untouched(Code::InvalidArgument.because("it is not UTF-8 text")))?;
    let after = change(&before).map_err(untouched)?;
    if after == before {
        return Ok(false);
    }
    let mark = if bytes.starts_with("\u{feff}".as_bytes()) {
        "\u{feff}"
    } else {
        ""
    };
    let after = if bytes.windows(2).any(|pair| pair == b"\r\n") {
        after.replace('\n', "\r\n")
    } else {
        after
    };
    write_atomically(path, &format!("{mark}{after}"), mode).map(|()| true)
}

pub fn parse_toml(text: &str) -> Result<DocumentMut> {
    text.parse()
        .map_err(|error| Code::InvalidArgument.because(error))
}

pub fn table<'a>(document: &'a mut DocumentMut, name: &str) -> &'a mut Item {
    document.entry(name).or_insert(Item::Table(Table::new()))
}

/// In a list that has an entry a line, the new one gets its own.
pub fn append(list: &mut Item, text: &str) {
    let Some(list) = list.or_insert(value(Array::new())).as_array_mut() else {
        return;
    };
    // Without a final comma, what follows the last entry counts as its own.
    if let Some(last) = list.iter_mut().last().map(toml_edit::Value::decor_mut)
        && let Some(suffix) = last
            .suffix()
            .and_then(|suffix| suffix.as_str())
            .filter(|it| it.contains('\n'))
            .map(String::from)
    {
        last.set_suffix("");
        list.set_trailing(suffix);
        list.set_trailing_comma(true);
    }
    let prefix = list
        .iter()
        .last()
        .and_then(|last| last.decor().prefix()?.as_str())
        .and_then(|prefix| prefix.rsplit_once('\n'));
    let trailing = list
        .trailing()
        .as_str()
        .and_then(|trailing| trailing.rsplit_once('\n'));
    match prefix
        .zip(trailing)
        .map(|((_, indent), (comments, end))| (format!("{comments}\n{indent}"), format!("\n{end}")))
    {
        Some((prefix, trailing)) => {
            list.push_formatted(toml_edit::Value::from(text).decorated(prefix, ""));
            list.set_trailing(trailing);
        }
        None => list.push(text),
    }
}
