//! stoat's file tools.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use cordon_policy::config::AccessLevel::{Manage, Observe};
use cordon_policy::config::LOCAL;
use serde_json::{Value, json};

use super::{Cmd, enter};
use crate::api::files::{Entry, EntryKind};
use crate::api::{Code, Result};
use crate::mcp::compat::adapter;
use crate::mcp::compat::native::{Bytes, copy};

const MAX_BYTES: usize = 1 << 20;
const MAX_ENTRIES: usize = 2000;

adapter! {
    /// Reads a file within the machine's roots, at most 1 MiB from the byte at offset. What is not
    /// UTF-8 comes as base64.
    #[serde(deny_unknown_fields)]
    Read { vm: String, path: String, offset: Option<u64>, max_bytes: Option<usize> }
    Reads, |call| -> Value { enter(call, &vm, Observe)?.read(absolute(&path)?, offset.unwrap_or(0), capped(max_bytes)).await.map(content) }
}

adapter! {
    /// Writes a file within the machine's roots. Its folder must exist. mode is in octal, such as
    /// 0644.
    #[serde(deny_unknown_fields)]
    Write { vm: String, path: String, content: String, mode: Option<String>, append: Option<bool> }
    Runs, |call| -> Cmd {
        let mut own = enter(call, &vm, Manage)?;
        own.require_parent(absolute(&path)?).await?;
        let arguments = json!({ "path": path, "content": content, "permissions": mode, "mode": (append == Some(true)).then_some("append") });
        own.tool::<Value>("file_write", arguments).await.map(|_| Cmd::default())
    }
}

adapter! {
    /// Lists a folder within the machine's roots, at most 2000 entries.
    #[serde(deny_unknown_fields)]
    List { vm: String, path: String }
    Reads, |call| -> Value {
        let (entries, truncated) = enter(call, &vm, Observe)?.list(absolute(&path)?, MAX_ENTRIES).await?;
        let entries = entries.iter().map(|entry| describe(&Path::new(&path).join(&entry.name), entry));
        Ok(json!({ "entries": Vec::from_iter(entries), "truncated": truncated }))
    }
}

adapter! {
    /// Describes a path within the machine's roots.
    #[serde(deny_unknown_fields)]
    Stat { vm: String, path: String }
    Reads, |call| -> Value {
        let entry = enter(call, &vm, Observe)?.tool("file_stat", json!({ "path": absolute(&path)? })).await?;
        Ok(describe(Path::new(&path), &entry))
    }
}

adapter! {
    /// Copies a file from this server's roots to the machine's.
    #[serde(deny_unknown_fields)]
    CopyTo { vm: String, local: String, remote: String }
    Runs, |call| -> Value {
        copy(enter(call, &vm, Manage)?.call, (LOCAL, &local), (&vm, absolute(&remote)?)).await?;
        Ok(json!({ "vm": vm, "local": local, "remote": remote, "to_remote": true }))
    }
}

adapter! {
    /// Copies a file from the machine's roots to this server's.
    #[serde(deny_unknown_fields)]
    CopyFrom { vm: String, local: String, remote: String }
    Runs, |call| -> Value {
        copy(enter(call, &vm, Manage)?.call, (&vm, absolute(&remote)?), (LOCAL, &local)).await?;
        Ok(json!({ "vm": vm, "local": local, "remote": remote, "to_remote": false }))
    }
}

pub fn absolute(path: &str) -> Result<&str> {
    path.starts_with('/').then_some(path).ok_or_else(|| {
        Code::InvalidArgument.because(format_args!("the path {path:?} must be absolute"))
    })
}

pub fn capped(max_bytes: Option<usize>) -> usize {
    max_bytes
        .filter(|most| *most > 0)
        .unwrap_or(MAX_BYTES)
        .min(MAX_BYTES)
}

pub fn content(
    Bytes {
        bytes,
        size,
        truncated,
        ..
    }: Bytes,
) -> Value {
    match String::from_utf8(bytes) {
        Ok(text) => json!({ "content": text, "size": size, "truncated": truncated }),
        Err(binary) => {
            json!({ "content": BASE64_STANDARD.encode(binary.as_bytes()), "encoding": "base64", "size": size, "truncated": truncated })
        }
    }
}

/// In the words of stat(1).
fn describe(path: &Path, entry: &Entry) -> Value {
    let (kind, bits) = match entry.kind {
        EntryKind::File if entry.size == 0 => ("regular empty file", libc::S_IFREG),
        EntryKind::File => ("regular file", libc::S_IFREG),
        EntryKind::Dir => ("directory", libc::S_IFDIR),
        EntryKind::Symlink => ("symbolic link", libc::S_IFLNK),
        EntryKind::Other => ("special file", 0),
    };
    let mode = format!(
        "{:x}",
        bits | u32::from_str_radix(&entry.mode, 8).unwrap_or(0)
    );
    json!({ "name": path.to_string_lossy(), "type": kind, "size": entry.size, "mode": mode, "mtime": entry.mtime })
}
