//! A repository's index, and the mark in it that has git leave a file alone.
//!
//! Git fails on a tracked file that it can't read. With the mark `skip-worktree`, it takes the
//! index's word for it.

use std::ffi::OsStr;
use std::fs::{File, Metadata, Permissions};
use std::io;
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use gix_index::entry::Flags;
use gix_index::hash::Kind;
use gix_index::write::Extensions;
use gix_index::{State, decode, write};

use super::read_up_to;
use crate::paths::open_plain_file;

/// Enough for two million files.
const MAX_BYTES: u64 = 256 << 20;

pub struct Index {
    file: gix_index::File,
    /// A copy must keep the time: by it git tells which entries were changed too soon to be
    /// trusted.
    pub metadata: Metadata,
}

impl Index {
    /// `path` starts at `folder`, and must hold no links.
    pub fn read(folder: impl AsFd, path: &Path) -> io::Result<Self> {
        let (mut state, metadata) = decode(&folder, path)?;
        if let Some(link) = state.link() {
            let name = format!("sharedindex.{}", link.shared_index_checksum);
            let (shared, _) = decode(&folder, &path.with_file_name(name))?;
            state = join(shared, &state).ok_or_else(|| io::Error::other("its index is damaged"))?;
        }
        Ok(Self {
            file: gix_index::File::from_state(state, path),
            metadata,
        })
    }

    /// The tracked files at `path` and beneath it. All of these start at the top of the work tree.
    pub fn tracked(&self, path: &Path) -> impl Iterator<Item = &Path> {
        let entries = self
            .file
            .prefixed_entries(path.as_os_str().as_bytes().into())
            .unwrap_or_default();
        let files = entries
            .iter()
            .map(|entry| Path::new(OsStr::from_bytes(entry.path(&self.file))));
        files.filter(move |file| file.starts_with(path))
    }

    /// Sets or clears the mark of each of `files`. Returns those for which that is a change.
    pub fn set_skipped(&mut self, files: &[PathBuf], skipped: bool) -> Vec<PathBuf> {
        let mut changed = Vec::new();
        for file in files {
            let name = file.as_os_str().as_bytes().into();
            let Some(entry) = self
                .file
                .entry_mut_by_path_and_stage(name, gix_index::entry::Stage::Unconflicted)
            else {
                continue;
            };
            if entry.flags.contains(Flags::SKIP_WORKTREE) != skipped {
                entry.flags.set(Flags::SKIP_WORKTREE, skipped);
                entry.flags.set(
                    Flags::EXTENDED,
                    skipped || entry.flags.contains(Flags::INTENT_TO_ADD),
                );
                changed.push(file.clone());
            }
        }
        changed
    }

    /// Gives `file` its content, mode and time.
    pub fn write_to(&self, mut file: &File) -> io::Result<()> {
        file.write_all(&self.to_bytes()?)?;
        file.set_permissions(Permissions::from_mode(
            self.metadata.permissions().mode() & 0o666,
        ))?;
        file.set_modified(self.metadata.modified()?)?;
        file.sync_data()
    }

    pub fn to_bytes(&self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        let extensions = Extensions::Given {
            tree_cache: true,
            untracked_cache: false,
            end_of_index_entry: false,
        };
        self.file
            .write_to(
                &mut bytes,
                write::Options {
                    extensions,
                    skip_hash: false,
                },
            )
            .map_err(io::Error::other)?;
        Ok(bytes)
    }
}

fn decode(folder: impl AsFd, path: &Path) -> io::Result<(State, Metadata)> {
    let file = open_plain_file(folder, path)?;
    let metadata = file.metadata()?;
    let bytes = read_up_to(&file, metadata.len().min(MAX_BYTES))?;
    let options = decode::Options {
        thread_limit: Some(1),
        alloc_limit_bytes: Some(MAX_BYTES as usize),
        ..decode::Options::default()
    };
    let time = SystemTime::UNIX_EPOCH.into();
    let (state, _) =
        State::from_bytes(&bytes, time, hash_kind(&bytes)?, options).map_err(io::Error::other)?;
    Ok((state, metadata))
}

/// A split index holds only the changes to a shared one. gix joins the two only in files that it
/// opens itself, which a run could make FIFOs.
fn join(mut shared: State, changes: &State) -> Option<State> {
    let mut entries = changes.entries().iter();
    if let Some(bitmaps) = &changes.link()?.bitmaps {
        bitmaps.replace.for_each_set_bit(|position| {
            let new = entries.next()?;
            let old = shared.entries_mut().get_mut(position)?;
            (old.stat, old.id, old.flags, old.mode) = (new.stat, new.id, new.flags, new.mode);
            Some(())
        })?;
        bitmaps.delete.for_each_set_bit(|position| {
            shared.entries_mut().get_mut(position)?.flags |= Flags::REMOVE;
            Some(())
        })?;
    }
    shared.remove_entries(|_, _, entry| entry.flags.contains(Flags::REMOVE));
    for new in entries {
        shared.dangerously_push_entry(new.stat, new.id, new.flags, new.mode, new.path(changes));
    }
    shared.sort_entries();
    Some(shared)
}

/// An index does not name its hash function, but ends in a checksum by it, or in as many zeroes.
fn hash_kind(bytes: &[u8]) -> io::Result<Kind> {
    use sha1::Digest;

    let ends_in = |length: usize, digest: &dyn Fn(&[u8]) -> Vec<u8>| {
        bytes
            .len()
            .checked_sub(length)
            .is_some_and(|end| digest(&bytes[..end]) == bytes[end..])
    };
    if ends_in(20, &|body| sha1::Sha1::digest(body).to_vec()) {
        Ok(Kind::Sha1)
    } else if ends_in(32, &|body| sha2::Sha256::digest(body).to_vec()) {
        Ok(Kind::Sha256)
    } else if bytes.ends_with(&[0; 20]) {
        Ok(Kind::Sha1)
    } else {
        Err(io::Error::other("its index is damaged"))
    }
}
