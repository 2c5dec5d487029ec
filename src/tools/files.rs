//! The file tools.

use std::num::NonZeroU64;
use std::path::Path;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;

use super::target::{Target, Use};
use super::{Effect, Tool};
use crate::blocking::unblock;
use crate::broker::Call;
use crate::config::AccessLevel;
use crate::planner::Flags;
use crate::redact::MARKER;
use crate::wire::files::{Entry, FileAction, Listing, Page, WriteMode};
use crate::wire::text::{KEYWORD, PAGE, abridged};
use crate::wire::{Cause, Code, Result};

const DEFAULT_LINES: u64 = 2000;
/// How much of what is to be written a person is shown.
const SHOWN_BYTES: usize = 4000;

/// Reads lines of a file within the roots, at most 256 KiB a call. A longer line is cut there.
///
/// Content that is not UTF-8 comes as base64, and a PNG or JPEG as an image. Secrets are shown as
/// [REDACTED].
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
            (Some(offset @ 1..), ..) | (Some(offset), None, None) => {
                FileAction::ReadBytes { offset }
            }
            (_, offset, limit) => FileAction::Read {
                offset: offset.unwrap_or(0),
                limit: limit.map_or(DEFAULT_LINES, NonZeroU64::get),
            },
        };
        let first_line = match action {
            FileAction::Read { offset, .. } => Some(offset),
            _ => None,
        };
        let target = Target::new(call, &self.path, Use::Read, String::new).await?;
        let page: Page = target.operate(call, action).await?;

        let bytes = call
            .settings
            .redactor
            .part(&page.window, page.lines.clone());
        let redacted = bytes != page.window[page.lines];
        let size = (first_line.is_none() || page.line_cut).then_some(page.size);
        let (content, encoding) = match String::from_utf8(bytes) {
            Ok(text) => (text, None),
            Err(binary) => (
                BASE64_STANDARD.encode(binary.as_bytes()),
                Some("base64".to_owned()),
            ),
        };
        Ok(FileContent {
            content,
            encoding,
            media_type: page.image,
            total_lines: page.total_lines,
            offset: first_line.unwrap_or(0),
            returned_lines: page.returned_lines,
            truncated: page.truncated,
            line_cut: page.line_cut,
            size,
            next_byte_offset: size.and(page.truncated.then_some(page.end)),
            redacted,
        })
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
        let target =
            Target::new(call, &self.path.unwrap_or_default(), Use::Read, String::new).await?;
        target
            .operate(
                call,
                FileAction::List {
                    offset: self.offset.unwrap_or(0),
                },
            )
            .await
    }
}

/// Gives the type, size, mode and modification time of a path within the roots. A link is not
/// followed.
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
        let target = Target::new(call, &self.path, Use::Inspect, String::new).await?;
        target.operate(call, FileAction::Stat).await
    }
}

/// Writes a file within the roots, and makes its folders. The write is kept or fails: it never goes
/// to scratch.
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
            let invalid = |error| {
                Code::InvalidArgument.because(format_args!("`content` is not base64: {error}"))
            };
            content = BASE64_STANDARD.decode(content).map_err(invalid)?;
        }
        let bytes = content.len();
        let permissions = self
            .permissions
            .filter(|text| !text.is_empty())
            .map(|text| {
                let mode = u32::from_str_radix(text.trim(), 8)
                    .ok()
                    .filter(|mode| *mode <= 0o777);
                mode.ok_or_else(|| {
                    Code::InvalidArgument.because(format_args!(
                        "{text:?} is not three octal digits, such as 644"
                    ))
                })
            });
        let permissions = permissions.transpose()?;
        let mode = self.mode.unwrap_or_default();
        if self.path.ends_with('/') {
            let error = Code::InvalidArgument.because(format_args!("{} names a folder", self.path));
            return Err(error
                .fix("write a file in it, which makes the folder too")
                .caused_by(Cause::WrongKindOfFile));
        }

        let describe = || {
            format!(
                "{mode:?} with: {:?}",
                abridged(&String::from_utf8_lossy(&content), SHOWN_BYTES)
            )
        };
        let target = Target::new(call, &self.path, Use::Write, describe).await?;
        let adds_marker = has_marker(&content);
        if adds_marker && mode == WriteMode::Overwrite {
            refuse_if_secret(call, &target).await?;
        }
        target
            .operate::<()>(
                call,
                FileAction::Write {
                    content,
                    mode,
                    permissions,
                },
            )
            .await?;
        let notes = notes_on_write(call, &target, adds_marker).await;
        Ok(Written {
            path: target.path.to_string_lossy().into_owned(),
            bytes,
            notes,
        })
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
        let Self {
            path,
            old,
            new,
            all,
        } = self;
        let all = all.unwrap_or(false);
        let which = if all { "every" } else { "one" };
        let describe = || {
            format!(
                "Replace {which}: {:?}\nWith: {:?}",
                abridged(&old, SHOWN_BYTES),
                abridged(&new, SHOWN_BYTES)
            )
        };
        let target = Target::new(call, &path, Use::Write, describe).await?;
        if new.contains(MARKER) {
            refuse_if_secret(call, &target).await?;
        }
        let adds_marker = new.contains(MARKER) && !old.contains(MARKER);
        let replacements = target
            .operate(call, FileAction::Edit { old, new, all })
            .await?;
        Ok(Edited {
            replacements,
            notes: notes_on_write(call, &target, adds_marker).await,
        })
    }
}
#[derive(Serialize, JsonSchema)]
pub struct FileContent {
    /// Absent for an image, which comes as an image block.
    #[schemars(extend("format" = PAGE))]
    pub content: String,
    /// "base64" if the content is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("format" = KEYWORD))]
    pub encoding: Option<String>,
    /// image/png or image/jpeg.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("format" = KEYWORD))]
    pub media_type: Option<String>,
    /// Absent for a file of more than 256 MiB.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total_lines: Option<u64>,
    pub offset: u64,
    pub returned_lines: u64,
    /// Whether more follows. Ask again with offset + returned_lines.
    pub truncated: bool,
    /// True if the line was too long for a page. next_byte_offset leads to the rest of it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub line_cut: bool,
    /// Of the whole file, in bytes. Only with byte_offset, or for a line that is cut.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<u64>,
    /// Likewise, where more follows: the byte_offset of that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_byte_offset: Option<u64>,
    /// True if a secret has been replaced in content.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub redacted: bool,
}

fn has_marker(content: &[u8]) -> bool {
    memchr::memmem::find(content, MARKER.as_bytes()).is_some()
}

/// A client that read the file redacted must not write the marker back in a secret's place.
async fn refuse_if_secret(call: &Call, target: &Target) -> Result<()> {
    match target.operate::<Vec<u8>>(call, FileAction::Load).await {
        Ok(present) if block_in_place(|| call.settings.redactor.finds_any(&present)) => {
            let path = target.path.display();
            let error = format!(
                "{path} holds a secret that was shown to you as {MARKER}, and writing that would \
                 destroy it"
            );
            Err(Code::Conflict
                .because(error)
                .fix("use file_edit, with `old` and `new` that leave the redacted part out"))
        }
        Err(error) if error.code != Code::NotFound => Err(error),
        _ => Ok(()),
    }
}

async fn notes_on_write(call: &Call, target: &Target, adds_marker: bool) -> Vec<String> {
    let settings = Arc::clone(&call.settings);
    let path = target.path.clone();
    let is_flagged = unblock(move || {
        let root = settings
            .roots
            .holding(&path, &settings.account)
            .unwrap_or(Path::new("/"));
        Flags::new(root, &settings.account).runs_on_host(path.strip_prefix(root).unwrap_or(&path))
    });
    let mut notes = Vec::new();
    if is_flagged.await {
        notes.push(format!(
            "a program on the host may run or obey {} without being asked",
            target.path.display()
        ));
    }
    if adds_marker {
        notes.push(format!(
            "what was written holds {MARKER} as plain text. If that stood for a secret, the file \
             lacks the secret; copy such a file with exec"
        ));
    }
    notes
}
