//! Makes the two layers of an overlay show a snapshot: a real copy above, and its bulk below.
//!
//! The layers may have served another snapshot, and any run. Only what differs is written.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use cordon_policy::git::{FileStat, Index};
use rustix::fs::{AtFlags, Mode};

use super::node::{Node, Stamp, Stat, is_folder};
use super::tree::Tree;
use super::{Entry, Kind, Objects, Progress, Snapshot, bulk};

pub struct Checkout<'a> {
    pub host: &'a Tree,
    pub upper: &'a Tree,
    pub lower: &'a Tree,
    pub objects: &'a Objects,
    pub progress: &'a Progress,
    /// As it was taken, with the host's stamps.
    pub wanted: &'a Snapshot,
}

impl Checkout<'_> {
    /// Returns false if git has removed objects meanwhile.
    pub fn link_bulk(&self) -> io::Result<bool> {
        bulk::mirror(self.host, self.lower, self.wanted, self.progress)
    }

    /// `had` is what this has returned for the same layer before: the snapshot with the stamps of
    /// the copies.
    pub fn copy(&self, had: &Snapshot) -> io::Result<Snapshot> {
        let kept = self.clear(had)?;
        let mut result = self.wanted.clone();
        let mut files = Vec::new();
        for (path, entry) in &mut result.entries {
            let path = Path::new(path);
            entry.is_settled = true;
            match (&entry.kind, kept.contains(path.as_os_str())) {
                (Kind::Bulk, _) | (Kind::Node(Node::Folder { .. }), true) => {}
                (_, true) => entry.stamp = had.get(path).map(|it| it.stamp).unwrap_or_default(),
                (Kind::Node(Node::Folder { .. }) | Kind::Hidden { is_folder: true }, _) => {
                    self.upper.make_folders(path)?
                }
                _ => files.push((path, entry)),
            }
        }
        self.progress.for_each(&mut files, |(path, entry)| {
            entry.stamp = self.write(path, entry)?;
            Ok(())
        })?;
        Ok(result)
    }

    /// Gives the folders their modes and times, which each write in them would change.
    pub fn finish(&self, copied: &mut Snapshot) -> io::Result<()> {
        for (path, wanted) in self.wanted.iter() {
            let Kind::Node(Node::Folder { mode }) = wanted.kind else {
                continue;
            };
            let Tree(folder) = self.upper.folder(path)?;
            let mut stat = stat_of(&folder)?;
            if (stat.mode, stat.stamp.modified) != (mode, wanted.stamp.modified) {
                rustix::fs::fchmod(&folder, Mode::from(mode))?;
                rustix::fs::futimens(&folder, &wanted.stamp.times())?;
                stat = stat_of(&folder)?;
            }
            if let Some(entry) = copied.entries.get_mut(path.as_os_str()) {
                entry.stamp = stat.stamp;
            }
        }
        Ok(())
    }

    /// Has an index vouch for the copies of the files that it vouched for on the host. Git would
    /// otherwise read them all, since their inodes are new.
    ///
    /// `index` is its path in this layer. The files start at `top`, in `originals` and in `copies`.
    pub fn adapt_index(
        &self,
        index: &Path,
        top: &Path,
        originals: &Snapshot,
        copies: &Snapshot,
    ) -> io::Result<()> {
        let (Some(entry), Ok(mut parsed)) =
            (self.wanted.get(index), Index::read(&self.upper.0, index))
        else {
            return Ok(());
        };
        parsed.move_to_copies(entry.stamp.modified.0, |inner| {
            let path = top.join(inner);
            let [original, copy] = [originals.get(&path)?, copies.get(&path)?];
            // What stands in for a hidden file follows the index.
            matches!(original.kind, Kind::Node(_))
                .then(|| [original, copy].map(|it| file_stat(it.stamp)))
        });
        self.upper.remove(index)?;
        let file = self.upper.create(index)?;
        rustix::fs::fchmod(&file, Mode::from(0o644))?;
        parsed.write(file)
    }

    /// Removes all that is not as it should be. Returns the paths of the rest.
    fn clear(&self, had: &Snapshot) -> io::Result<HashSet<OsString>> {
        let mut kept = HashSet::with_capacity(had.entries.len());
        let top = stat_of(&self.upper.0)?;
        let mut pending = vec![(PathBuf::new(), top)];
        while let Some((path, stat)) = pending.pop() {
            let untouched = had.get(&path).filter(|had| had.stamp == stat.stamp);
            if stat.is_folder() && is_folder(self.wanted.node(&path)) {
                if untouched.is_none() {
                    self.reset_folder(&path)?;
                }
                match self.upper.list(&path) {
                    Err(error) if error.kind() == io::ErrorKind::InvalidFilename => {}
                    children => {
                        pending.extend(children?);
                        kept.insert(path.into());
                        continue;
                    }
                }
            }
            let is_current = untouched
                .zip(self.wanted.get(&path))
                .is_some_and(|(had, wanted)| {
                    had.kind == wanted.kind && stat.stamp.modified == wanted.stamp.modified
                });
            if is_current && !stat.is_folder() {
                kept.insert(path.into());
            } else {
                self.upper.remove(&path)?;
            }
        }
        Ok(kept)
    }

    /// A run may have closed it or given it attributes, and so may the overlay.
    fn reset_folder(&self, path: &Path) -> io::Result<()> {
        self.upper.set_mode(path, 0o700)?;
        let Tree(folder) = self.upper.folder(path)?;
        let mut names = vec![0; 64 << 10];
        let length = rustix::fs::flistxattr(&folder, &mut names[..])?;
        for name in names[..length].split(|byte| *byte == 0) {
            if name.starts_with(b"user.") || name.starts_with(b"system.posix_acl") {
                rustix::fs::fremovexattr(&folder, name)?;
            }
        }
        Ok(())
    }

    fn write(&self, path: &Path, entry: &Entry) -> io::Result<Stamp> {
        let times = entry.stamp.times();
        let file = match &entry.kind {
            Kind::Node(Node::Link { target }) => {
                self.upper.make_link(path, target)?;
                let (parent, name) = self.upper.parent(path)?;
                rustix::fs::utimensat(parent.0, name, &times, AtFlags::SYMLINK_NOFOLLOW)?;
                return Ok(self
                    .upper
                    .stat(path)?
                    .map(|it| it.stamp)
                    .unwrap_or_default());
            }
            Kind::Node(node @ Node::File { mode, .. }) => {
                let hash = node.hash().ok_or(io::ErrorKind::InvalidData)?;
                self.objects.check_out(hash, *mode, self.upper, path)?
            }
            // Only a place for the mask.
            _ => self.upper.create(path)?,
        };
        rustix::fs::futimens(&file, &times)?;
        Ok(stat_of(&file)?.stamp)
    }
}

fn stat_of(file: &File) -> io::Result<Stat> {
    Ok(rustix::fs::fstat(file)?.into())
}

/// An index keeps the low 32 bits of each.
fn file_stat(stamp: Stamp) -> FileStat {
    let time = |(secs, nsecs)| gix_index::entry::stat::Time {
        secs: secs as u32,
        nsecs: nsecs as u32,
    };
    FileStat {
        mtime: time(stamp.modified),
        ctime: time(stamp.changed),
        ino: stamp.inode as u32,
        size: stamp.size as u32,
        ..FileStat::default()
    }
}
