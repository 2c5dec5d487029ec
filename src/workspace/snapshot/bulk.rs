//! Mirrors a workspace's bulk in a folder of its own, as hard links where it can.
//!
//! The mirror is only ever an overlay's lower layer, so no run writes these files. What the host
//! adds, removes or replaces does not show there. A write in place does.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::{AtFlags, DirEntry, FileType, Mode};

use super::node::Node;
use super::tree::{Tree, unless_absent};
use super::{Kind, Progress, Role, Snapshot};

struct Mirror<'a> {
    host: &'a Tree,
    lower: &'a Tree,
    snapshot: &'a Snapshot,
    progress: &'a Progress,
    /// Only then does an equal inode number mean the same file.
    is_on_same_device: bool,
    is_whole: AtomicBool,
}

/// Makes `lower` hold the bulk that `snapshot` names, and nothing else. Returns false if git has
/// removed a pack meanwhile, whose objects may then be missing.
pub fn mirror(
    host: &Tree,
    lower: &Tree,
    snapshot: &Snapshot,
    progress: &Progress,
) -> io::Result<bool> {
    // The folders above the bulk, each with those of its entries that lead there.
    let mut ways = BTreeMap::<&Path, Vec<&OsStr>>::new();
    ways.entry(Path::new("")).or_default();
    for (path, _) in snapshot
        .iter()
        .filter(|(_, entry)| entry.kind == Kind::Bulk)
    {
        for (parent, name) in path
            .ancestors()
            .filter_map(|step| step.parent().zip(step.file_name()))
        {
            ways.entry(parent).or_default().push(name);
        }
    }
    let mirror = Mirror {
        host,
        lower,
        snapshot,
        progress,
        is_on_same_device: host.0.metadata()?.dev() == lower.0.metadata()?.dev(),
        is_whole: true.into(),
    };
    let mut pending = vec![PathBuf::new()];
    let mut packs = Vec::new();
    while !pending.is_empty() {
        let mut level = Vec::from_iter(pending.drain(..).map(|folder| (folder, Vec::new())));
        progress.for_each(&mut level, |(folder, inner)| {
            *inner = mirror.folder(folder, ways.get(&**folder).map(Vec::as_slice))?;
            Ok(())
        })?;
        pending.extend(level.into_iter().flat_map(|(_, inner)| inner));
        // Git packs a loose object before it removes that. So the packs must come last.
        packs.extend(pending.extract_if(.., |folder| mirror.is_pack_folder(folder)));
        if pending.is_empty() {
            pending.append(&mut packs);
        }
    }
    Ok(mirror.is_whole.into_inner())
}

impl Mirror<'_> {
    /// Mirrors the entries of one folder, or `only` those. Returns the folders among them.
    fn folder(&self, path: &Path, only: Option<&[&OsStr]>) -> io::Result<Vec<PathBuf>> {
        let target = self.lower.folder(path)?;
        let mut present: HashMap<_, _> = target.entries()?.into_iter().collect();
        let mut folders = Vec::new();
        let source = unless_unreadable(self.host.folder(path))?;
        if let Some(source) = &source {
            let mut wanted = unless_unreadable(source.entries())?.unwrap_or_default();
            wanted.retain(|(name, _)| only.is_none_or(|only| only.contains(&&**name)));
            for (name, entry) in wanted {
                let child = path.join(&name);
                let is_usable = child.as_os_str().len() < libc::PATH_MAX as usize;
                if !is_usable || self.snapshot.hidden.contains(child.as_os_str()) {
                    continue;
                }
                let had = present.remove(&name);
                match unless_unreadable(self.entry(source, &target, &name, &entry, had))? {
                    Some(true) => folders.push(child),
                    Some(false) => {}
                    None => {
                        _ = self
                            .is_whole
                            .fetch_and(!self.is_pack_folder(path), Ordering::Relaxed)
                    }
                }
            }
        }
        for name in present.keys() {
            target.remove(name.as_ref())?;
        }
        let [wanted, had] =
            [source.as_ref().unwrap_or(&target), &target].map(|it| it.stat(Path::new("")));
        if let (Some(wanted), Some(had)) = (wanted?, had?)
            && (wanted.mode | 0o700, wanted.stamp.modified) != (had.mode, had.stamp.modified)
        {
            rustix::fs::fchmod(&target.0, Mode::from(wanted.mode | 0o700))?;
            rustix::fs::futimens(&target.0, &wanted.stamp.times())?;
        }
        Ok(folders)
    }

    /// Returns whether it is a folder.
    fn entry(
        &self,
        source: &Tree,
        target: &Tree,
        name: &OsString,
        wanted: &DirEntry,
        had: Option<DirEntry>,
    ) -> io::Result<bool> {
        let name = Path::new(name);
        if self.is_on_same_device && had.as_ref().is_some_and(|had| had.ino() == wanted.ino()) {
            return Ok(false);
        }
        let is_folder = match wanted.file_type() {
            FileType::Directory => true,
            FileType::RegularFile | FileType::Symlink => false,
            _ if source.is_folder(name)? => true,
            _ if source.node(name)? == Some(Node::Special) => {
                return target.remove(name).map(|()| false);
            }
            _ => false,
        };
        if let Some(had) = had {
            let was_folder = had.file_type() == FileType::Directory;
            // A copy is known by its size and time. Where a link can be had, that is not enough.
            let can_link = self.is_on_same_device && is_own(source, name);
            let is_current_copy =
                !is_folder && !can_link && source.node(name)? == target.node(name)?;
            if (is_folder && was_folder) || is_current_copy {
                return Ok(is_folder);
            }
            target.remove(name)?;
        }
        if is_folder {
            rustix::fs::mkdirat(&target.0, name, Mode::RWXU)?;
        } else {
            self.progress.step()?;
            // It fails on another file system, and for another user's file.
            if rustix::fs::linkat(&source.0, name, &target.0, name, AtFlags::empty()).is_err() {
                copy(source, target, name)?;
            }
        }
        Ok(is_folder)
    }

    fn is_pack_folder(&self, path: &Path) -> bool {
        let objects = path.parent().and_then(|parent| self.snapshot.get(parent));
        path.ends_with("pack") && objects.is_some_and(|entry| entry.role == Role::Git)
    }
}

fn is_own(folder: &Tree, name: &Path) -> bool {
    let stat = rustix::fs::statat(&folder.0, name, AtFlags::SYMLINK_NOFOLLOW);
    stat.is_ok_and(|stat| stat.st_uid == rustix::process::geteuid().as_raw())
}

fn copy(source: &Tree, target: &Tree, name: &Path) -> io::Result<()> {
    let stat = source.stat(name)?.ok_or(io::ErrorKind::NotFound)?;
    if let Node::Link { target: text } = source.node_of(name, &stat)? {
        return target.make_link(name, &text);
    }
    let mut original = source.file(name)?;
    let mut copy = target.create(name)?;
    io::copy(&mut original, &mut copy)?;
    rustix::fs::fchmod(&copy, Mode::from(stat.mode))?;
    Ok(rustix::fs::futimens(copy, &stat.stamp.times())?)
}

fn unless_unreadable<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(None),
        other => unless_absent(other),
    }
}
