//! The one way in which this crate reads the host's files.
//!
//! Within [`record`], each function here also notes what its answer depends on. So a server can keep
//! a plan until one of those things changes, and nobody keeps the list of them by hand.
//!
//! ```text
//! mod.rs       reads, and notes that it has
//! memo.rs      values that are kept while what they have read is unchanged
//! memory.rs    each path that has been read, until an event names it
//! watcher.rs   the process's one inotify instance
//! ```

mod memo;
mod memory;
mod mounts;
pub mod watcher;

use std::ffi::OsString;
use std::fs::{self, FileType, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use memo::{Basis, Memo, is_recording, record, unrecorded};
use memo::{note, note_always};
use memory::{End, Entries};
pub use memory::{Names, start_remembering};
pub use mounts::MountTable;

/// What is at `path`, be it a link. Its size and times count as unread: see [`depend_on_content`].
pub fn entry(path: &Path) -> io::Result<Metadata> {
    note(|memory, marks| memory.find(path, End::Entry, marks));
    vetted(fs::symlink_metadata(path))
}

/// The same for what `path` leads to.
pub fn target(path: &Path) -> io::Result<Metadata> {
    note(|memory, marks| memory.find(path, End::Target, marks));
    vetted(fs::metadata(path))
}

pub fn exists(path: &Path) -> bool {
    target(path).is_ok()
}

pub fn is_program(path: &Path) -> bool {
    use std::os::unix::fs::PermissionsExt;

    target(path).is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
}

pub fn is_folder(path: &Path) -> bool {
    target(path).is_ok_and(|found| found.is_dir())
}

pub fn is_file(path: &Path) -> bool {
    target(path).is_ok_and(|found| found.is_file())
}

pub fn is_link(path: &Path) -> bool {
    entry(path).is_ok_and(|found| found.is_symlink())
}

pub fn read_link(path: &Path) -> io::Result<PathBuf> {
    note(|memory, marks| memory.find(path, End::Entry, marks));
    vetted(fs::read_link(path))
}

/// Call it before reading the content, size or times of the file that `path` leads to.
pub fn depend_on_content(path: &Path) {
    note(|memory, marks| memory.content(path, marks));
}

pub fn open(path: &Path, options: &fs::OpenOptions) -> io::Result<fs::File> {
    depend_on_content(path);
    vetted(options.open(path))
}

/// Passes on the outcome of a read. What is made despite a passing error, such as a lack of
/// descriptors, must not be kept.
pub fn vetted<T>(outcome: io::Result<T>) -> io::Result<T> {
    use libc::{EACCES, EINVAL, EISDIR, ELOOP, ENAMETOOLONG, ENOENT, ENOTDIR};

    let lasts = |number| {
        matches!(
            number,
            EACCES | EINVAL | EISDIR | ELOOP | ENAMETOOLONG | ENOENT | ENOTDIR
        )
    };
    if outcome
        .as_ref()
        .is_err_and(|error| !error.raw_os_error().is_some_and(lasts))
    {
        note(|_, _| None::<()>);
    }
    outcome
}

/// Only for a file that no run can have written.
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    depend_on_content(path);
    vetted(fs::read(path))
}

/// The folders in `folder`, and the other entries that have one of `names`, sorted by name.
pub fn list(folder: &Path, names: &Names) -> io::Result<Entries> {
    // A listing is worth keeping even if what is made from it is not.
    let slot = note_always(|memory, marks| memory.listing(folder, names, marks));
    if let Some(known) = slot.as_ref().and_then(|slot| slot.get()) {
        return Ok(Arc::clone(known));
    }
    let mut entries: Vec<(OsString, FileType)> = Vec::new();
    for entry in vetted(fs::read_dir(folder))? {
        let entry = vetted(entry)?;
        let name = entry.file_name();
        // One that has gone meanwhile has no type.
        let kind = entry.file_type().ok();
        if let Some(kind) = kind.filter(|kind| kind.is_dir() || names.has(&name)) {
            entries.push((name, kind));
        }
    }
    entries.sort_unstable_by(|one, other| one.0.cmp(&other.0));
    let entries = Entries::from(entries);
    slot.inspect(|slot| drop(slot.set(Arc::clone(&entries))));
    Ok(entries)
}

/// All that is in `folder`. Nothing, if it can't be listed.
pub fn entries(folder: &Path) -> Vec<PathBuf> {
    paths_in(folder, &Names::All)
}

/// The same without what is no folder, such as a link to one.
pub fn subfolders(folder: &Path) -> Vec<PathBuf> {
    paths_in(folder, &Names::None)
}

fn paths_in(folder: &Path, names: &Names) -> Vec<PathBuf> {
    let entries = list(folder, names).unwrap_or_default();
    entries.iter().map(|(name, _)| folder.join(name)).collect()
}

/// All that is beneath `top` and is no folder. No link in it is followed.
pub fn files_beneath(top: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let mut pending = vec![(top.to_owned(), true)];
    std::iter::from_fn(move || {
        loop {
            let (path, is_folder) = pending.pop()?;
            if !is_folder {
                return Some(path);
            }
            let entries = list(&path, &Names::All).unwrap_or_default();
            let inner = entries.iter().rev();
            pending.extend(inner.map(|(name, kind)| (path.join(name), kind.is_dir())));
        }
    })
}
