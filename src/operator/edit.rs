//! Changes a file that a person keeps, and leaves the rest of it as it was.

use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use bstr::ByteSlice;
use cordon_policy::config::Document;
use cordon_policy::paths::{Resolved, lock_folder};
use toml_edit::{Array, DocumentMut, Item, Table, value};

use crate::api::{Code, Context, Error, Result};
use crate::store::write_atomically;

const MARK: &str = "\u{feff}";

/// While one exists, cordon's other edits of the file wait.
pub struct EditedFile<'a> {
    path: &'a Path,
    /// With plain line ends. It is empty if there is no file.
    pub text: String,
    bytes: Vec<u8>,
    _turn: File,
}

impl<'a> EditedFile<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        let turn = take_turn(path)?;
        let bytes = match fs::read(path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Vec::new(),
            read => read.cannot(format_args!("read {}", path.display()))?,
        };
        let text = Document::decode(&bytes).ok_or_else(|| {
            untouched(path, Code::InvalidArgument.because("it is not UTF-8 text"))
        })?;
        Ok(Self {
            path,
            text,
            bytes,
            _turn: turn,
        })
    }

    /// Keeps the file's byte-order mark and line ends. Returns whether `text` is a change.
    pub fn save(&self, text: &str) -> Result<bool> {
        if text == self.text {
            return Ok(false);
        }
        let mark = if self.bytes.starts_with(MARK.as_bytes()) {
            MARK
        } else {
            ""
        };
        let line_end = if self.bytes.contains_str("\r\n") {
            "\r\n"
        } else {
            "\n"
        };
        let text = format!("{mark}{}", text.replace('\n', line_end));
        write_atomically(self.path, &text, 0o600).map(|()| true)
    }
}

/// Returns whether `change` has changed anything.
pub fn rewrite(path: &Path, change: impl FnOnce(&str) -> Result<String>) -> Result<bool> {
    let file = EditedFile::open(path)?;
    file.save(&change(&file.text).map_err(|error| untouched(path, error))?)
}

fn untouched(path: &Path, error: Error) -> Error {
    error
        .code
        .because(format_args!("{} is left as it is: {error}", path.display()))
}

fn take_turn(path: &Path) -> Result<File> {
    let file = Resolved::new(path).path;
    let name = file.parent().unwrap_or(&file);
    let made = DirBuilder::new().recursive(true).mode(0o700).create(name);
    let folder = made
        .and_then(|()| File::open(name))
        .cannot(format_args!("open {}", name.display()))?;
    lock_folder(&folder, name).map(|()| folder)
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
