//! Describing a file, or a page of a folder's entries.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{AtFlags, Dir, FileType, OFlags, Stat};

use super::open;
use crate::api::files::{Entry, EntryKind, FileTime, Listing};
use crate::api::name::shown;
use crate::api::{Context, Result};

const PAGE_ENTRIES: usize = 2000;

pub fn folder(path: &Path, offset: usize) -> Result<Listing> {
    let list = || -> io::Result<Listing> {
        let folder = open(path, OFlags::RDONLY | OFlags::DIRECTORY)?;
        let mut names = Vec::new();
        for entry in Dir::read_from(&folder)? {
            names.push(entry?.file_name().to_owned());
        }
        names.retain(|name| !matches!(name.to_bytes(), b"." | b".."));
        names.sort_unstable();

        let mut entries = Vec::new();
        for name in names.iter().skip(offset).take(PAGE_ENTRIES) {
            match rustix::fs::statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW) {
                Ok(stat) => entries.push(describe(OsStr::from_bytes(name.to_bytes()), &stat)),
                Err(rustix::io::Errno::NOENT) => {} // Removed since the folder was read.
                Err(error) => return Err(error.into()),
            }
        }
        let truncated = names.len().saturating_sub(offset) > PAGE_ENTRIES;
        Ok(Listing {
            count: entries.len(),
            entries,
            truncated,
        })
    };
    list().cannot(format_args!("list {}", path.display()))
}

pub fn stat(path: &Path) -> Result<Entry> {
    let stat = open(path, OFlags::PATH | OFlags::NOFOLLOW)
        .and_then(|file| Ok(rustix::fs::fstat(file)?))
        .cannot(format_args!("inspect {}", path.display()))?;
    Ok(describe(path.file_name().unwrap_or_default(), &stat))
}

fn describe(name: &OsStr, stat: &Stat) -> Entry {
    Entry {
        name: shown(name),
        kind: match FileType::from_raw_mode(stat.st_mode) {
            FileType::RegularFile => EntryKind::File,
            FileType::Directory => EntryKind::Dir,
            FileType::Symlink => EntryKind::Symlink,
            _ => EntryKind::Other,
        },
        size: stat.st_size as u64,
        mode: format!("{:04o}", stat.st_mode & 0o7777),
        mtime: FileTime {
            seconds: stat.st_mtime,
            nanoseconds: stat.st_mtime_nsec as u32,
        },
    }
}
