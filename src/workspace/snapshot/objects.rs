//! The content of files, each stored once under its hash.
//!
//! Copies go from file to file, so the kernel makes reflinks where it can. No object shares an inode
//! with another file. Objects are not synced one by one, so each is checked when it is used.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::AtFlags;

use super::node::{Content, Hash, Node};
use super::tree::{Tree, unless_absent};

const REMOVALS: &str = "removals";

/// While one is open, no object is removed. So keep it until what you have added is recorded.
pub struct Objects {
    folder: PathBuf,
    /// The folder, with a shared lock on it.
    top: File,
}

impl Objects {
    pub fn open(folder: PathBuf) -> io::Result<Self> {
        let lock = File::open(&folder)?;
        lock.lock_shared()?;
        Ok(Self { folder, top: lock })
    }

    /// Removes all but the objects that `needed` returns, unless someone is using them. Returns
    /// whether it has.
    pub fn sweep(
        folder: &Path,
        needed: impl FnOnce() -> io::Result<HashSet<Hash>>,
    ) -> io::Result<bool> {
        let top = Tree::open(folder)?;
        if top.0.try_lock().is_err() {
            return Ok(false);
        }
        // First, so that a job which starts meanwhile either waits for the lock, or is seen by
        // `needed`.
        announce_removal(folder)?;
        let needed = needed()?;
        for (shard, _) in top.entries()? {
            if shard == REMOVALS {
                continue;
            }
            let is_needed = |name: &PathBuf| {
                let hash = name
                    .file_name()
                    .and_then(|name| Hash::parse(name.as_encoded_bytes()));
                hash.is_some_and(|hash| needed.contains(&hash))
            };
            // Anything but a folder is a draft that a crash has left.
            let inner = unless_absent(top.children(shard.as_ref()))?.unwrap_or_default();
            if !inner.iter().any(is_needed) {
                top.remove(shard.as_ref())?;
                continue;
            }
            for path in inner.iter().filter(|path| !is_needed(path)) {
                top.remove(path)?;
            }
        }
        Ok(true)
    }

    /// A copy is not atomic, so it is the copy that is hashed.
    pub fn add(&self, mut source: impl Read) -> io::Result<Hash> {
        let mut draft = tempfile::NamedTempFile::new_in(&self.folder)?;
        io::copy(&mut source, draft.as_file_mut())?;
        draft.rewind()?;
        let hash = Hash::of(draft.as_file())?;
        let path = self.path(hash);
        let draft = draft.into_temp_path();
        // It takes the place of an equal object, which may be damaged.
        match draft.persist(&path) {
            Err(failed) if failed.error.kind() == io::ErrorKind::NotFound => {
                fs::create_dir_all(path.parent().unwrap_or(&path))?;
                failed.path.persist(&path)?;
            }
            other => other?,
        }
        Ok(hash)
    }

    /// The same for what is in memory, and often there already.
    pub fn add_bytes(&self, bytes: &[u8]) -> io::Result<Hash> {
        let hash = Hash::of(bytes)?;
        match self.has(hash, bytes.len() as u64) {
            true => Ok(hash),
            false => self.add(bytes),
        }
    }

    /// A power cut leaves an object short, so the size says much, and costs little.
    pub fn has(&self, hash: Hash, size: u64) -> bool {
        let path = Self::path_in(Path::new(""), hash);
        rustix::fs::statat(&self.top, path, AtFlags::empty())
            .is_ok_and(|it| it.st_size as u64 == size)
    }

    /// A missing or damaged object is `InvalidData`.
    pub fn read(&self, hash: Hash) -> io::Result<Vec<u8>> {
        let bytes = unless_absent(fs::read(self.path(hash)))?;
        let is_intact = |bytes: &Vec<u8>| Hash::of(&bytes[..]).is_ok_and(|found| found == hash);
        bytes.filter(is_intact).ok_or_else(|| self.discard(hash))
    }

    /// Removes a damaged object, so that the next snapshot that needs it stores it anew.
    fn discard(&self, hash: Hash) -> io::Error {
        let _ = fs::remove_file(self.path(hash));
        let _ = announce_removal(&self.folder);
        let cause = "cordon's copy is damaged, perhaps by a power cut";
        io::Error::new(io::ErrorKind::InvalidData, cause)
    }

    /// How many bytes can be added and still leave the disk some room.
    pub fn room(folder: &Path) -> u64 {
        rustix::fs::statvfs(folder).map_or(u64::MAX, |disk| {
            let [free, all] = [disk.f_bavail, disk.f_blocks].map(|blocks| blocks * disk.f_frsize);
            free.saturating_sub((all / 10).min(2 << 30))
        })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The folder to watch in order to learn that objects have been removed.
    pub(super) fn removals(&self) -> io::Result<PathBuf> {
        let folder = self.folder.join(REMOVALS);
        fs::create_dir_all(&folder).map(|()| folder)
    }

    /// What `tree` has at `path`. If that is a file, its content is added.
    pub fn keep(&self, tree: &Tree, path: &Path) -> io::Result<Option<Node>> {
        match tree.node(path)? {
            Some(Node::File { mode, .. }) => {
                let content = Content::Sha256(self.add(tree.file(path)?)?);
                Ok(Some(Node::File { mode, content }))
            }
            other => Ok(other),
        }
    }

    /// Its content is not checked.
    pub fn file(&self, hash: Hash) -> io::Result<File> {
        File::open(self.path(hash))
    }

    pub fn has_intact(&self, hash: Hash) -> bool {
        self.file(hash)
            .and_then(Hash::of)
            .is_ok_and(|found| found == hash)
    }

    /// `copy` must be empty, and open for reading too. A missing or damaged object is `InvalidData`.
    pub fn copy(&self, hash: Hash, mut copy: &File) -> io::Result<()> {
        if let Some(mut object) = unless_absent(self.file(hash))? {
            io::copy(&mut object, &mut copy)?;
            copy.rewind()?;
            if Hash::of(copy)? == hash {
                return Ok(());
            }
        }
        Err(self.discard(hash))
    }

    /// Makes a file of `tree`, in a folder that is there.
    pub fn check_out(&self, hash: Hash, mode: u32, tree: &Tree, path: &Path) -> io::Result<File> {
        let file = tree.create(path)?;
        self.copy(hash, &file)?;
        file.set_permissions(fs::Permissions::from_mode(mode))?;
        Ok(file)
    }

    /// With `each`, only those objects, and otherwise all on that file system.
    pub fn sync(&self, each: Option<&[Hash]>) -> io::Result<()> {
        let top = File::open(&self.folder)?;
        let Some(each) = each else {
            return Ok(rustix::fs::syncfs(top)?);
        };
        for path in each.iter().map(|hash| self.path(*hash)) {
            File::open(&path)?.sync_all()?;
            File::open(path.parent().unwrap_or(&path))?.sync_all()?;
        }
        top.sync_all()
    }

    fn path(&self, hash: Hash) -> PathBuf {
        Self::path_in(&self.folder, hash)
    }

    pub(super) fn path_in(folder: &Path, hash: Hash) -> PathBuf {
        let name = hash.to_string();
        folder.join(&name[..2]).join(name)
    }
}

/// By an event alone, so it needs no space.
fn announce_removal(objects: &Path) -> io::Result<()> {
    let folder = unless_absent(File::open(objects.join(REMOVALS)))?;
    folder.map_or(Ok(()), |it| {
        it.set_permissions(fs::Permissions::from_mode(0o700))
    })
}
