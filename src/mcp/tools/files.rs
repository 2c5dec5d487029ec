//! The file tools.

use std::num::NonZeroU64;

use base64::prelude::{BASE64_STANDARD, Engine};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Effect, Tool};
use crate::broker::{Call, FileContent};
use crate::policy::AccessLevel;
use crate::wire::files::{Entry, FileAction, Listing, WriteMode};
use crate::wire::{Code, Result};

const DEFAULT_LINES: u64 = 2000;

/// Reads lines of a file within the roots, at most 256 KiB a call. A longer line is cut there.
///
/// Content that is not UTF-8 comes as base64, and a PNG or JPEG as an image. Secrets are shown as [REDACTED].
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Read {
    /// Absolute, or relative to the first root.
    path: String,
    /// The first line to read, counting from 0.
    offset: Option<u64>,
    /// How many lines at most. Default 2000.
    limit: Option<NonZeroU64>,
    /// Read a page from this byte on, instead of lines.
    byte_offset: Option<u64>,
}

impl Tool for Read {
    type Output = FileContent;
    const LEVEL: AccessLevel = AccessLevel::Observe;
    const EFFECT: Effect = Effect::Reads;

    async fn act(self, call: &mut Call) -> Result<FileContent> {
        // Some models fill in every argument, and give 0 for those that they don't mean.
        let action = match (self.byte_offset, self.offset, self.limit) {
            (Some(offset @ 1..), ..) | (Some(offset), None, None) => FileAction::ReadBytes { offset },
            (_, offset, limit) => {
                FileAction::Read { offset: offset.unwrap_or(0), limit: limit.map_or(DEFAULT_LINES, NonZeroU64::get) }
            }
        };
        call.read_file(&self.path, action).await
    }
}

/// Lists a folder within the roots, sorted by name, 2000 entries a call.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct List {
    /// Absolute, or relative to the first root. Default: the first root.
    path: Option<String>,
    /// How many entries to pass over.
    offset: Option<usize>,
}

impl Tool for List {
    type Output = Listing;
    const LEVEL: AccessLevel = AccessLevel::Observe;
    const EFFECT: Effect = Effect::Reads;

    async fn act(self, call: &mut Call) -> Result<Listing> {
        call.list_folder(&self.path.unwrap_or_default(), self.offset.unwrap_or(0)).await
    }
}

/// Gives the type, size, mode and modification time of a path within the roots. A link is not followed.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Stat {
    /// Absolute, or relative to the first root.
    path: String,
}

impl Tool for Stat {
    type Output = Entry;
    const LEVEL: AccessLevel = AccessLevel::Observe;
    const EFFECT: Effect = Effect::Reads;

    async fn act(self, call: &mut Call) -> Result<Entry> {
        call.stat_file(&self.path).await
    }
}

/// Writes a file within the roots, and makes its folders. The write is kept or fails: it never goes to scratch.
///
/// Overwriting is atomic and keeps the file's permissions. Nothing under .git can be written.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Write {
    /// Absolute, or relative to the first root.
    path: String,
    content: String,
    /// Default: overwrite.
    mode: Option<WriteMode>,
    /// How content is encoded. Default: utf-8.
    encoding: Option<Encoding>,
    /// In octal, such as 0755. Default: as the file has them.
    permissions: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
enum Encoding {
    #[serde(rename = "utf-8", alias = "utf8", alias = "UTF-8")]
    Utf8,
    #[serde(rename = "base64")]
    Base64,
}

#[derive(Serialize, JsonSchema)]
pub struct Written {
    path: String,
    bytes: usize,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    notes: Vec<String>,
}

impl Tool for Write {
    type Output = Written;
    const LEVEL: AccessLevel = AccessLevel::Manage;
    const EFFECT: Effect = Effect::Changes;

    async fn act(self, call: &mut Call) -> Result<Written> {
        let mut content = self.content.into_bytes();
        if let Some(Encoding::Base64) = self.encoding {
            content.retain(|byte| !byte.is_ascii_whitespace());
            let invalid = |error| Code::InvalidArgument.because(format_args!("`content` is not base64: {error}"));
            content = BASE64_STANDARD.decode(content).map_err(invalid)?;
        }
        let bytes = content.len();
        let permissions = self.permissions.filter(|text| !text.is_empty()).map(|text| {
            let mode = u32::from_str_radix(text.trim(), 8).ok().filter(|mode| *mode <= 0o777);
            mode.ok_or_else(|| {
                Code::InvalidArgument.because(format_args!("{text:?} is not three octal digits, such as 644"))
            })
        });
        let (path, notes) =
            call.write_file(&self.path, content, self.mode.unwrap_or_default(), permissions.transpose()?).await?;
        Ok(Written { path: path.to_string_lossy().into_owned(), bytes, notes })
    }
}

/// Replaces exact text in a UTF-8 file within the roots, atomically.
///
/// If old does not occur, or occurs more than once without all, nothing changes.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Edit {
    /// Absolute, or relative to the first root.
    path: String,
    /// The text to replace, with enough around it to be unique.
    old: String,
    new: String,
    /// Replace every occurrence.
    all: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
pub struct Edited {
    replacements: usize,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    notes: Vec<String>,
}

impl Tool for Edit {
    type Output = Edited;
    const LEVEL: AccessLevel = AccessLevel::Manage;
    const EFFECT: Effect = Effect::Changes;

    async fn act(self, call: &mut Call) -> Result<Edited> {
        if self.old.is_empty() {
            return Err(Code::InvalidArgument
                .because("`old` is empty")
                .fix("use file_write to create a file or append to one"));
        }
        let (replacements, notes) = call.edit_file(&self.path, self.old, self.new, self.all.unwrap_or(false)).await?;
        Ok(Edited { replacements, notes })
    }
}
