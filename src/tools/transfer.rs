//! `file_transfer`, and what happens when its URL is used.
//!
//! A file operation reads or writes the file in its sandbox. The broker is at the other end of its
//! data channel, and looks for secrets there.

use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use cordon_policy::config::AccessLevel;
use cordon_policy::redact::{MARKER, StreamRedactor, has_marker};
use futures_util::{Stream, StreamExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use super::files::{Written, notes_on_write, refuse_if_secret};
use super::target::{Target, Use};
use super::{Effect, Tool, hosts};
use crate::api::files::{Entry, EntryKind, FileAction};
use crate::api::name::shown;
use crate::api::text::KEYWORD;
use crate::api::{ByteSize, Code, Context, Error, Result, Timestamp};
use crate::broker::{Call, Direction, Ticket};

pub const NAME: &str = "file_transfer";
pub const ROUTE: &str = "/transfer/";
pub const MAX_BYTES: u64 = 16 << 30;
const CHUNK_BYTES: usize = 256 << 10;
/// An upload that brings nothing for this long is given up.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

/// Gives a URL for a large or binary file, so that it need not pass through you. It works once,
/// within 10 minutes: `curl -o FILE URL` to download, `curl -T FILE URL` to upload.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Transfer {
    path: String,
    direction: Direction,
}

#[derive(Serialize, JsonSchema)]
pub struct Link {
    #[schemars(extend("format" = KEYWORD))]
    url: String,
    expires_at: Timestamp,
}

/// A file that has been read once, and had no secret.
pub struct Download {
    target: Target,
    pub size: u64,
}

impl Tool for Transfer {
    type Output = Link;
    const STANDS_FOR: &[&str] = &["file_read", "file_write"];
    const LEVEL: AccessLevel = AccessLevel::Observe;
    const EFFECT: Effect = Effect::Changes;

    async fn act(self, call: &mut Call) -> Result<Link> {
        let Self { path, direction } = self;
        let route = call.client.route.clone().ok_or_else(|| {
            Code::Unavailable
                .because("file_transfer works only over HTTP, for the server's own files")
                .fix("use file_read or file_write")
        })?;
        let mut target = admit(call, &path, direction).await?;
        // What would be refused later is refused now, where the model sees it.
        if direction == Direction::Download {
            target = Download::check(call, target).await?.target;
        } else {
            let is_folder = match target.operate::<Entry>(call, FileAction::Stat).await {
                Err(error) if error.code == Code::NotFound => false,
                entry => entry?.kind == EntryKind::Dir,
            };
            if is_folder || path.ends_with('/') {
                return Err(Code::InvalidArgument
                    .because(format_args!("{path} names a folder"))
                    .fix("name a file in it"));
            }
        }
        let ticket = Ticket {
            path: target.path,
            direction,
            token: route.token,
        };
        let (secret, expires_at) = call
            .broker
            .transfers
            .issue(&call.client.caller.owner, ticket)?;
        Ok(Link {
            url: format!("{}{ROUTE}{secret}", route.origin),
            expires_at,
        })
    }
}

async fn admit(call: &mut Call, path: &str, direction: Direction) -> Result<Target> {
    let (tool, level, usage, words) = match direction {
        Direction::Download => (
            "file_read",
            AccessLevel::Observe,
            Use::Read,
            "Download all of it",
        ),
        Direction::Upload => (
            "file_write",
            AccessLevel::Manage,
            Use::Write,
            "Replace it with an upload",
        ),
    };
    call.require(level)?;
    call.obey(tool)?;
    Target::new(call, path, usage, || words.into()).await
}

/// The settings and the files may have changed since the URL was given out.
async fn admit_again(call: &mut Call, ticket: &Ticket) -> Result<Target> {
    hosts::admit(call, None)?;
    let path = shown(&ticket.path);
    let target = admit(call, &path, ticket.direction).await?;
    if target.path != ticket.path {
        return Err(Code::Conflict.because(format_args!("{path} leads to another file now")));
    }
    Ok(target)
}

pub fn too_large() -> Error {
    Code::TooLarge
        .because(format_args!(
            "a transfer's limit is {}",
            ByteSize(MAX_BYTES)
        ))
        .fix("split the file")
}

impl Download {
    pub async fn begin(call: &mut Call, ticket: &Ticket) -> Result<Self> {
        let target = admit_again(call, ticket).await?;
        Self::check(call, target).await
    }

    async fn check(call: &Call, target: Target) -> Result<Self> {
        let entry: Entry = target.operate(call, FileAction::Stat).await?;
        if entry.size > MAX_BYTES {
            return Err(too_large());
        }
        let this = Self {
            target,
            size: entry.size,
        };
        this.send(call, None).await.map(|()| this)
    }

    /// It looks for secrets again, since the file may have changed. The last piece goes out only
    /// when all is well.
    pub async fn send(&self, call: &Call, receiver: Option<mpsc::Sender<Bytes>>) -> Result<()> {
        let redactor = &call.settings.redactor;
        let path = self.target.path.display();
        let pass_on = async |piece: Vec<u8>| match &receiver {
            Some(receiver) => receiver
                .send(piece.into())
                .await
                .map_err(|_| Code::Unavailable.because("the download broke off")),
            None => Ok(()),
        };
        let pump = async |mut data: UnixStream| {
            let mut stream = StreamRedactor::default();
            let mut buffer = vec![0; CHUNK_BYTES];
            let mut last = Vec::new();
            let mut total = 0;
            loop {
                let length = data
                    .read(&mut buffer)
                    .await
                    .cannot("read from the sandbox")?;
                total += length as u64;
                let piece = if length == 0 {
                    stream.finish(redactor)
                } else {
                    stream.push(redactor, &buffer[..length])
                };
                if stream.has_found {
                    let error = Code::NotAllowed.because(format_args!(
                        "{path} holds a secret, so it can't be downloaded"
                    ));
                    return Err(error.fix("read it with file_read, which leaves that out"));
                }
                if length == 0 || total > self.size {
                    return Ok((total, [last, piece].concat()));
                }
                if !piece.is_empty() {
                    pass_on(std::mem::replace(&mut last, piece)).await?;
                }
            }
        };
        let (sent, pumped) = self.target.stream(call, FileAction::Send, pump).await?;
        let (total, last) = pumped?;
        if total <= self.size {
            sent?;
        }
        if total != self.size {
            return Err(Code::Conflict
                .because(format_args!("{path} has changed while it was read"))
                .fix("try again"));
        }
        pass_on(last).await
    }
}

pub async fn upload(
    call: &mut Call,
    ticket: &Ticket,
    body: impl Stream<Item = Result<Bytes>>,
) -> Result<Written> {
    let target = admit_again(call, ticket).await?;
    let mut bytes = 0;
    let mut adds_marker = false;
    // If the sandbox has stopped reading, its own answer says why.
    let pump = async |mut data: UnixStream| {
        let mut body = pin!(body);
        let mut recent = Vec::new();
        let stalled = |_| Code::Unavailable.because("the upload has stalled");
        while let Some(chunk) = tokio::time::timeout(STALL_TIMEOUT, body.next())
            .await
            .map_err(stalled)?
        {
            let chunk = chunk?;
            bytes += chunk.len();
            if bytes as u64 > MAX_BYTES {
                return Err(too_large());
            }
            // The marker may lie across two chunks, and be in UTF-16.
            recent.drain(..recent.len().saturating_sub(2 * MARKER.len()));
            recent.extend_from_slice(&chunk);
            adds_marker |= has_marker(&recent);
            if !chunk.is_empty() && write_piece(&mut data, &chunk).await.is_err() {
                return Ok(());
            }
        }
        if adds_marker {
            refuse_if_secret(call, &target).await?;
        }
        write_piece(&mut data, &[]).await.or(Ok(()))
    };
    let (stored, pumped) = target.stream(call, FileAction::Receive, pump).await?;
    pumped.and(stored)?;
    Ok(Written {
        path: shown(&target.path),
        bytes,
        checkpoint: target.checkpoint(),
        notes: notes_on_write(call, &target, adds_marker).await,
    })
}

async fn write_piece(data: &mut UnixStream, piece: &[u8]) -> std::io::Result<()> {
    data.write_u32(piece.len() as u32).await?;
    data.write_all(piece).await
}
