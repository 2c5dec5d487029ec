//! `file_read`.

use std::num::{NonZeroU64, NonZeroUsize};

use base64::prelude::{BASE64_STANDARD, Engine};
use cordon_policy::config::AccessLevel;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::target::{Target, Use};
use super::{Effect, Tool};
use crate::api::JobId;
use crate::api::Result;
use crate::api::files::{FileAction, Page, Part, Reading};
use crate::api::text::{KEYWORD, PAGE};
use crate::broker::Call;

const DEFAULT_LINES: u64 = 2000;

/// Reads a file or an image. To find a place in it, use file_search first. In all file tools, a
/// relative path starts at the first root.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Read {
    path: String,
    /// The first line, from 0.
    offset: Option<u64>,
    /// Lines. Default 2000.
    limit: Option<NonZeroU64>,
    /// Read bytes from here, instead of lines.
    byte_offset: Option<u64>,
    /// Default and most: 262144.
    max_bytes: Option<NonZeroUsize>,
    /// Text instead of base64, for Latin-1 or UTF-16.
    text: Option<bool>,
    /// Use this review job's view.
    job_id: Option<JobId>,
}

impl Tool for Read {
    type Output = FileContent;
    const LEVEL: AccessLevel = AccessLevel::Observe;
    const EFFECT: Effect = Effect::Reads;

    async fn act(self, call: &mut Call) -> Result<FileContent> {
        // Some models fill in every argument, and give 0 for those that they don't mean.
        let part = match (self.byte_offset, self.offset, self.limit) {
            (Some(offset @ 1..), ..) | (Some(offset), None, None) => Part::Bytes { offset },
            (_, offset, limit) => Part::Lines {
                offset: offset.unwrap_or(0),
                limit: limit.map_or(DEFAULT_LINES, NonZeroU64::get),
            },
        };
        let first_line = match part {
            Part::Lines { offset, .. } => Some(offset),
            Part::Bytes { .. } => None,
        };
        let reading = Reading {
            part,
            max_bytes: self.max_bytes.map_or(usize::MAX, NonZeroUsize::get),
            as_text: self.text.unwrap_or(false),
        };
        let target = Target::of_job(call, self.job_id, &self.path, Use::Read, String::new).await?;
        let page: Page = target.operate(call, FileAction::Read(reading)).await?;

        let bytes = call
            .settings
            .redactor
            .part(&page.window, page.lines.clone());
        let redacted = bytes != page.window[page.lines];
        let size = (first_line.is_none() || page.line_cut).then_some(page.size);
        let is_text = reading.as_text || str::from_utf8(&bytes).is_ok();
        let advice = "this is base64, since it is not UTF-8; if it is text, pass `text: true`";
        Ok(FileContent {
            content: if is_text {
                String::from_utf8_lossy(&bytes).into_owned()
            } else {
                BASE64_STANDARD.encode(bytes)
            },
            encoding: (!is_text).then(|| "base64".into()),
            notes: Vec::from_iter((!is_text && page.image.is_none()).then(|| advice.into())),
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
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}
