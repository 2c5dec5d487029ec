//! The tools that list, write and edit files.

use std::path::Path;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use cordon_policy::config::AccessLevel;
use cordon_policy::planner::Flags;
use cordon_policy::redact::{MARKER, has_marker};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;

use super::arguments::OCTAL;
use super::target::{Target, Use};
use super::{Effect, Tool};
use crate::api::files::{Entry, FileAction, Listing, WriteMode};
use crate::api::name::shown;
use crate::api::text::abridged;
use crate::api::{Cause, CheckpointId, Code, JobId, Result};
use crate::blocking::unblock;
use crate::broker::Call;

/// How much of what is to be written a person is shown.
const SHOWN_BYTES: usize = 4000;

/// Lists one folder. For a whole tree, use file_search with a glob.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct List {
    /// Default: the first root.
    path: Option<String>,

    offset: Option<usize>,
    /// Use this review job's view.
    job_id: Option<JobId>,
}

impl Tool for List {
    type Output = Listing;
    const LEVEL: AccessLevel = AccessLevel::Observe;
    const EFFECT: Effect = Effect::Reads;

    async fn act(self, call: &mut Call) -> Result<Listing> {
        let target = Target::of_job(
            call,
            self.job_id,
            &self.path.unwrap_or_default(),
            Use::Read,
            String::new,
        )
        .await?;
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

/// Gives a path's type, size, mode and time, when you don't need its content.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Stat {
    path: String,
    /// Use this review job's view.
    job_id: Option<JobId>,
}

impl Tool for Stat {
    type Output = Entry;
    const LEVEL: AccessLevel = AccessLevel::Observe;
    const EFFECT: Effect = Effect::Reads;

    async fn act(self, call: &mut Call) -> Result<Entry> {
        let target =
            Target::of_job(call, self.job_id, &self.path, Use::Inspect, String::new).await?;
        target.operate(call, FileAction::Stat).await
    }
}

/// Creates or replaces a whole file, with its folders, but not under .git. To change a part, use
/// file_edit.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Write {
    path: String,
    content: String,

    mode: Option<WriteMode>,

    encoding: Option<Encoding>,
    /// Such as 0755. Default: unchanged.
    #[schemars(extend("format" = OCTAL))]
    permissions: Option<String>,
    /// Use this review job's view.
    job_id: Option<JobId>,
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
    pub path: String,
    pub bytes: usize,
    /// The workspace as it was before. The operator can restore it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<CheckpointId>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

impl Tool for Write {
    type Output = Written;
    const LEVEL: AccessLevel = AccessLevel::Manage;
    const EFFECT: Effect = Effect::Changes;

    async fn act(self, call: &mut Call) -> Result<Written> {
        let mut content = self.content.into_bytes();
        let is_text = !matches!(self.encoding, Some(Encoding::Base64));
        if !is_text {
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
                .caused_by(Cause::Os(libc::EISDIR)));
        }

        let describe = || {
            format!(
                "{mode:?} with: {:?}",
                abridged(&String::from_utf8_lossy(&content), SHOWN_BYTES)
            )
        };
        let target = Target::of_job(call, self.job_id, &self.path, Use::Write, describe).await?;
        let adds_marker = has_marker(&content);
        if adds_marker && mode == WriteMode::Overwrite {
            refuse_if_secret(call, &target).await?;
        }
        target
            .operate::<()>(
                call,
                FileAction::Write {
                    content,
                    is_text,
                    mode,
                    permissions,
                },
            )
            .await?;
        let notes = notes_on_write(call, &target, adds_marker).await;
        Ok(Written {
            path: shown(&target.path),
            bytes,
            checkpoint: target.checkpoint(),
            notes,
        })
    }
}

/// Replaces exact text in a file. Prefer it to file_write for changing a part.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Edit {
    path: String,
    /// It must occur once, unless all is set.
    old: String,
    new: String,

    all: Option<bool>,
    /// Use this review job's view.
    job_id: Option<JobId>,
}

#[derive(Serialize, JsonSchema)]
pub struct Edited {
    replacements: usize,
    /// The workspace as it was before. The operator can restore it.
    #[serde(skip_serializing_if = "Option::is_none")]
    checkpoint: Option<CheckpointId>,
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
            job_id,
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
        let target = Target::of_job(call, job_id, &path, Use::Write, describe).await?;
        if has_marker(new.as_bytes()) {
            refuse_if_secret(call, &target).await?;
        }
        let adds_marker = new.contains(MARKER) && !old.contains(MARKER);
        let replacements = target
            .operate(call, FileAction::Edit { old, new, all })
            .await?;
        Ok(Edited {
            replacements,
            checkpoint: target.checkpoint(),
            notes: notes_on_write(call, &target, adds_marker).await,
        })
    }
}

/// A client that read the file redacted must not write the marker back in a secret's place.
pub async fn refuse_if_secret(call: &Call, target: &Target) -> Result<()> {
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

pub async fn notes_on_write(call: &Call, target: &Target, adds_marker: bool) -> Vec<String> {
    let settings = Arc::clone(&call.settings);
    let path = target.path.clone();
    let is_flagged = unblock(move || {
        let root = settings
            .roots
            .holding(&path, &settings.account)
            .unwrap_or(Path::new("/"));
        Flags::new(root, &settings.account).runs_on_host(path.strip_prefix(root).unwrap_or(&path))
    });
    let mut notes = Vec::from_iter(target.note_on_checkpoint());
    if is_flagged.await && !target.is_in_view() {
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
