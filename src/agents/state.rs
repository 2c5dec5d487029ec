//! Files in a conversation's private state. A run has had its way with them, so no link is
//! followed.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::{fs, io};

use cordon_policy::config::SessionPattern;
use cordon_policy::paths::open_plain_file;
use rustix::fs::CWD;
use walkdir::WalkDir;

use crate::api::{ByteSize, Code, Context, Result};

const MAX_BYTES: u64 = 1 << 30;
const MAX_SESSION_BYTES: usize = 128;
const SEARCHED_BYTES: u64 = 4096;

/// Copies an earlier job's state, so that each job has its own and can be resumed any number of
/// times.
///
/// Only files and folders are copied. So the copy holds no link through which cordon could be made
/// to write.
pub fn copy(from: &Path, to: &Path) -> Result<()> {
    let mut room = MAX_BYTES;
    for entry in WalkDir::new(from).min_depth(1) {
        let entry = entry.cannot("copy the conversation's state")?;
        let destination = to.join(
            entry
                .path()
                .strip_prefix(from)
                .unwrap_or(entry.file_name().as_ref()),
        );
        let mut duplicate = || -> io::Result<()> {
            if entry.file_type().is_dir() {
                fs::create_dir(&destination)?;
            } else if entry.file_type().is_file() {
                let source = open_plain_file(CWD, entry.path())?;
                let mut copy = new_file(&destination, is_executable(&source))?;
                room -= io::copy(&mut source.take(room), &mut copy)?;
            }
            Ok(())
        };
        duplicate().cannot(format_args!("copy {}", entry.path().display()))?;
        if room == 0 {
            let error = format!(
                "the conversation's state is larger than {}",
                ByteSize(MAX_BYTES)
            );
            return Err(Code::TooLarge
                .because(error)
                .fix("start a new conversation"));
        }
    }
    Ok(())
}

/// The id in the newest file that has one.
pub fn find_session(state: &Path, pattern: &SessionPattern) -> Option<String> {
    let entries = WalkDir::new(state).into_iter().flatten();
    let mut files = Vec::from_iter(entries.filter(|entry| entry.file_type().is_file()));
    files.sort_by_cached_key(|file| file.metadata().ok().and_then(|it| it.modified().ok()));
    files.iter().rev().find_map(|file| {
        let name = file.path().strip_prefix(state).ok()?.to_str()?;
        let mut text = format!("{name}\n").into_bytes();
        let content = open_plain_file(CWD, file.path()).ok()?;
        content.take(SEARCHED_BYTES).read_to_end(&mut text).ok()?;
        let text = String::from_utf8_lossy(&text);
        pattern
            .find(&text)
            .filter(|id| is_session_id(id))
            .map(String::from)
    })
}

/// It comes from the sandbox, and may be an argument when the conversation is resumed.
pub fn is_session_id(id: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    (1..=MAX_SESSION_BYTES).contains(&id.len()) && !id.starts_with('-') && id.bytes().all(is_plain)
}

pub fn is_executable(file: &File) -> bool {
    file.metadata()
        .is_ok_and(|metadata| metadata.permissions().mode() & 0o100 != 0)
}

/// For a state folder that no run has used yet.
pub fn create_file(path: &Path, content: &[u8], executable: bool) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    new_file(path, executable)?.write_all(content)
}

fn new_file(path: &Path, executable: bool) -> io::Result<File> {
    File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(if executable { 0o700 } else { 0o600 })
        .open(path)
}
