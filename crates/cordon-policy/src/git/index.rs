//! Reads a repository's index. cordon writes only the private one of a view, and one that an undo
//! has merged.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use bstr::{BStr, BString, ByteSlice};
use gix_index::entry::{Flags, Mode, Stat};
use gix_index::hash::{Kind, ObjectId};
use gix_index::{State, decode, write};
use globset::Glob;
use rustix::fs::CWD;

use super::read_up_to;
use crate::host;
use crate::paths::open_plain_file;

/// Enough for two million files.
const MAX_BYTES: u64 = 256 << 20;

pub struct Index(State);

/// A tracked file, as git last saw it.
pub struct Recorded<'a> {
    /// It starts at the top of the work tree.
    pub path: &'a Path,
    pub stat: Stat,
    pub is_executable: bool,
    /// Git has set its size to 0, so that it must read the file to tell whether it has changed.
    pub must_be_read: bool,
}

impl Index {
    /// `path` starts at `folder`, and must hold no links.
    pub fn read(folder: impl AsFd, path: &Path) -> io::Result<Self> {
        Self::read_with(path, |path| read_whole(&open_plain_file(&folder, path)?))
    }

    /// The same, with the files' content from `content`.
    pub fn read_with(
        path: &Path,
        content: impl Fn(&Path) -> io::Result<Vec<u8>>,
    ) -> io::Result<Self> {
        let read = |path: &Path| decode(&content(path)?);
        let state = read(path)?;
        let Some(link) = state.link() else {
            return Ok(Self(state));
        };
        let name = format!("sharedindex.{}", link.shared_index_checksum);
        let joined = join(read(&path.with_file_name(name))?, &state);
        joined
            .map(Self)
            .ok_or_else(|| io::Error::other("its index is damaged"))
    }

    /// The places of the repositories that the index in `git_folder` names.
    pub fn gitlinks(git_folder: &Path) -> io::Result<Vec<PathBuf>> {
        let path = git_folder.join("index");
        let bytes = match open_plain_file(CWD, &path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            file => read_whole(&file?)?,
        };
        // Most have none, and a search for the mode is far quicker than decoding.
        let shared = host::Names::matching(Vec::from_iter(Glob::new("sharedindex.*").ok()));
        if !bytes.contains_str(Mode::COMMIT.bits().to_be_bytes())
            && !host::list(git_folder, &shared)?
                .iter()
                .any(|(name, _)| shared.has(name))
        {
            return Ok(Vec::new());
        }
        let Self(state) = Self::read(CWD, &path)?;
        let links = state
            .entries()
            .iter()
            .filter(|entry| entry.mode.is_submodule());
        let paths = links.map(|entry| PathBuf::from(OsStr::from_bytes(entry.path(&state))));
        Ok(paths.filter(|path| stays_inside(path)).collect())
    }

    /// Whether it tracks a file at `path` or beneath it.
    pub fn has(&self, path: &Path) -> bool {
        let Self(state) = self;
        let path = path.as_os_str().as_bytes().into();
        state.entry_range(path).is_some() || state.path_is_directory(path)
    }

    /// Has it describe copies of its files. `stats` gives those of a file and of its copy, and
    /// `written` is the second in which the index was written.
    pub fn move_to_copies(&mut self, written: i64, stats: impl Fn(&Path) -> Option<[Stat; 2]>) {
        let (uid, gid) = (
            rustix::process::geteuid().as_raw(),
            rustix::process::getegid().as_raw(),
        );
        for (entry, path) in self.0.entries_mut_with_paths() {
            let Some([original, copy]) = stats(Path::new(OsStr::from_bytes(path))) else {
                continue;
            };
            let known = entry.stat;
            let is_clean = i64::from(known.mtime.secs) < written
                && (known.mtime, known.ctime, known.ino, known.size)
                    == (original.mtime, original.ctime, original.ino, original.size);
            // With another time, git compares the content.
            entry.stat = match is_clean {
                true => Stat { uid, gid, ..copy },
                false => Stat {
                    mtime: Default::default(),
                    ..known
                },
            };
        }
    }

    /// Whether both stage the same. Git also rewrites an index only to renew its files' times.
    pub fn stages_the_same(one: Option<&Self>, other: Option<&Self>) -> bool {
        staged(one) == staged(other)
    }

    /// Takes back what was staged between `before` and `after`, for each path that it still has as
    /// `after` does.
    pub fn take_back(&mut self, before: Option<&Self>, after: Option<&Self>) {
        let (old, new, now) = (staged(before), staged(after), staged(Some(self)));
        let is_due =
            |path: &&&BStr| old.get(*path) != new.get(*path) && now.get(*path) == new.get(*path);
        let due: HashSet<BString> = old
            .keys()
            .chain(new.keys())
            .filter(is_due)
            .map(|&it| it.into())
            .collect();
        self.0.remove_entries(|_, path, _| due.contains(path));
        for Self(state) in before.into_iter() {
            for entry in state
                .entries()
                .iter()
                .filter(|it| due.contains(it.path(state)))
            {
                let path = entry.path(state);
                // Without times, git compares the content.
                self.0.dangerously_push_entry(
                    Stat::default(),
                    entry.id,
                    entry.flags,
                    entry.mode,
                    path,
                );
            }
        }
        self.0.sort_entries();
        self.0.remove_tree();
    }

    pub fn write(self, file: impl io::Write) -> io::Result<()> {
        let extensions = write::Extensions::Given {
            tree_cache: true,
            untracked_cache: false,
            end_of_index_entry: false,
        };
        let options = write::Options {
            extensions,
            skip_hash: false,
        };
        let mut out = io::BufWriter::new(file);
        let index = gix_index::File::from_state(self.0, "index");
        index
            .write_to(&mut out, options)
            .map_err(io::Error::other)?;
        io::Write::flush(&mut out)
    }

    /// The tracked files at `path` and beneath it. It starts at the top of the work tree.
    pub fn tracked(&self, path: &Path) -> impl Iterator<Item = Recorded<'_>> {
        let Self(state) = self;
        let entries = state.prefixed_entries(path.as_os_str().as_bytes().into());
        let files = entries.unwrap_or_default().iter().map(|entry| Recorded {
            path: Path::new(OsStr::from_bytes(entry.path(state))),
            stat: entry.stat,
            is_executable: entry.mode == Mode::FILE_EXECUTABLE,
            must_be_read: entry.stat.size == 0
                && entry.id != ObjectId::empty_blob(state.object_hash()),
        });
        files.filter(move |file| file.path.starts_with(path) && stays_inside(file.path))
    }
}

/// What each path has in each of its stages.
fn staged(index: Option<&Index>) -> HashMap<&BStr, Vec<(ObjectId, Mode, Flags)>> {
    let meant =
        Flags::STAGE_MASK | Flags::INTENT_TO_ADD | Flags::SKIP_WORKTREE | Flags::ASSUME_VALID;
    let mut paths = HashMap::<_, Vec<_>>::new();
    for Index(state) in index.into_iter() {
        for entry in state.entries() {
            let stages = paths.entry(entry.path(state)).or_default();
            stages.push((entry.id, entry.mode, entry.flags & meant));
        }
    }
    paths
}

/// A run can write an index that names any path.
fn stays_inside(path: &Path) -> bool {
    path.components()
        .all(|part| matches!(part, Component::Normal(_)))
}

fn read_whole(file: &File) -> io::Result<Vec<u8>> {
    read_up_to(file, file.metadata()?.len().min(MAX_BYTES))
}

fn decode(bytes: &[u8]) -> io::Result<State> {
    let options = decode::Options {
        thread_limit: Some(1),
        alloc_limit_bytes: Some(MAX_BYTES as usize),
        ..decode::Options::default()
    };
    let time = SystemTime::UNIX_EPOCH.into();
    let decoded = State::from_bytes(bytes, time, hash_kind(bytes)?, options);
    Ok(decoded.map_err(io::Error::other)?.0)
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
    shared.remove_tree();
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
