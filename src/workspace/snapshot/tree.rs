//! A folder that runs can write, and what is in it. No link is followed, so nothing leads out.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use cordon_sandbox::open_no_follow;
use rustix::fs::{AtFlags, CWD, Dir, DirEntry, FileType, Mode, OFlags, RenameFlags, ResolveFlags};

use super::node::{Content, Hash, Node, Stat};
use crate::api::Name;
use crate::attributes::Attributes;
use crate::store::remove_at;

pub struct Tree(pub File);

impl Tree {
    pub fn open(path: &Path) -> io::Result<Self> {
        open_no_follow(CWD, path, OFlags::RDONLY | OFlags::DIRECTORY).map(Self)
    }

    /// For a folder of cordon's own.
    pub fn open_or_create(path: &Path) -> io::Result<Self> {
        std::fs::create_dir_all(path)?;
        Self::open(path)
    }

    fn open_inside(&self, path: &Path, flags: OFlags, mode: u32) -> io::Result<File> {
        let path = if path.as_os_str().is_empty() {
            Path::new(".")
        } else {
            path
        };
        let flags = flags | OFlags::CLOEXEC;
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        Ok(rustix::fs::openat2(&self.0, path, flags, Mode::from(mode), resolve)?.into())
    }

    pub fn folder(&self, path: &Path) -> io::Result<Self> {
        self.open_inside(path, OFlags::RDONLY | OFlags::DIRECTORY, 0)
            .map(Self)
    }

    pub fn file(&self, path: &Path) -> io::Result<File> {
        let file = self.open_inside(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY, 0)?;
        match file.metadata()?.is_file() {
            true => Ok(file),
            false => Err(io::Error::new(
                io::ErrorKind::NotFound,
                "it is no longer a file",
            )),
        }
    }

    pub fn create(&self, path: &Path) -> io::Result<File> {
        self.open_inside(path, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL, 0o600)
    }

    /// Makes the folders that are missing, down to `path`.
    pub fn make_folders(&self, path: &Path) -> io::Result<()> {
        let missing = path
            .ancestors()
            .take_while(|folder| self.folder(folder).is_err());
        for folder in Vec::from_iter(missing).into_iter().rev() {
            let (parent, name) = self.parent(folder)?;
            rustix::fs::mkdirat(parent.0, name, Mode::from(0o755))?;
        }
        Ok(())
    }

    pub fn make_link(&self, path: &Path, target: &Name) -> io::Result<()> {
        let (parent, name) = self.parent(path)?;
        Ok(rustix::fs::symlinkat(&target.0, parent.0, name)?)
    }

    /// `path` must be no link, and nobody may be able to make it one.
    pub fn set_mode(&self, path: &Path, mode: u32) -> io::Result<()> {
        match path.as_os_str().is_empty() {
            true => Ok(rustix::fs::fchmod(&self.0, Mode::from(mode))?),
            false => Ok(rustix::fs::chmodat(
                &self.0,
                path,
                Mode::from(mode),
                AtFlags::empty(),
            )?),
        }
    }

    /// With all that is beneath it.
    pub fn remove(&self, path: &Path) -> io::Result<()> {
        let parent = unless_absent(self.parent(path))?;
        parent.map_or(Ok(()), |(parent, name)| remove_at(&parent.0, name))
    }

    /// The descriptor is good only for its metadata.
    pub fn find(&self, path: &Path) -> io::Result<Option<File>> {
        unless_absent(self.open_inside(path, OFlags::PATH | OFlags::NOFOLLOW, 0))
    }

    pub fn stat(&self, path: &Path) -> io::Result<Option<Stat>> {
        let stat = self.find(path)?.map(rustix::fs::fstat).transpose()?;
        Ok(stat.map(Stat::from))
    }

    /// For what is directly in this folder.
    pub fn stat_entry(&self, name: &OsStr) -> io::Result<Stat> {
        Ok(rustix::fs::statat(&self.0, name, AtFlags::SYMLINK_NOFOLLOW)?.into())
    }

    pub fn is_folder(&self, path: &Path) -> io::Result<bool> {
        Ok(self.stat(path)?.is_some_and(|stat| stat.is_folder()))
    }

    /// What is directly in this folder, by its name.
    pub fn entries(&self) -> io::Result<Vec<(OsString, DirEntry)>> {
        let mut entries = Vec::new();
        for entry in Dir::read_from(&self.0)? {
            let entry = entry?;
            match entry.file_name().to_bytes() {
                b"." | b".." => {}
                name => entries.push((OsStr::from_bytes(name).to_owned(), entry)),
            }
        }
        Ok(entries)
    }

    /// The paths of what is directly in the folder at `path`.
    pub fn children(&self, path: &Path) -> io::Result<Vec<PathBuf>> {
        let entries = self.folder(path)?.entries()?.into_iter();
        Ok(entries.map(|(name, _)| path.join(name)).collect())
    }

    /// The same, each with what it is. It fails if one of them is too long to be used.
    pub fn list(&self, path: &Path) -> io::Result<Vec<(PathBuf, Stat)>> {
        let folder = self.folder(path)?;
        let mut listed = Vec::new();
        for (name, _) in folder.entries()? {
            let child = path.join(&name);
            if child.as_os_str().len() >= libc::PATH_MAX as usize {
                return Err(io::ErrorKind::InvalidFilename.into());
            }
            listed.extend(unless_absent(folder.stat_entry(&name))?.map(|stat| (child, stat)));
        }
        Ok(listed)
    }

    /// What `stat` has found at `path`. A file is not read.
    pub fn node_of(&self, path: &Path, stat: &Stat) -> io::Result<Node> {
        let Stat { mode, stamp, .. } = *stat;
        Ok(match stat.kind {
            FileType::Directory => Node::Folder { mode: mode | 0o700 },
            FileType::RegularFile => {
                let content = Content::Unread {
                    size: stamp.size,
                    modified: stamp.modified,
                };
                Node::File { mode, content }
            }
            FileType::Symlink => {
                let link = self.find(path)?.ok_or(io::ErrorKind::NotFound)?;
                let target = rustix::fs::readlinkat(link, "", Vec::new())?;
                Node::Link {
                    target: Name(OsString::from_vec(target.into_bytes()).into()),
                }
            }
            _ => Node::Special,
        })
    }

    /// A file is not read.
    pub fn node(&self, path: &Path) -> io::Result<Option<Node>> {
        self.stat(path)?
            .map(|stat| self.node_of(path, &stat))
            .transpose()
    }

    /// A file is known by its hash.
    pub fn read(&self, path: &Path) -> io::Result<Option<Node>> {
        match self.node(path)? {
            Some(Node::File { mode, .. }) => {
                let content = Content::Sha256(Hash::of(self.file(path)?)?);
                Ok(Some(Node::File { mode, content }))
            }
            other => Ok(other),
        }
    }

    pub fn holds(&self, path: &Path, node: Option<&Node>) -> io::Result<bool> {
        let found = match node.and_then(Node::hash) {
            Some(_) => self.read(path)?,
            None => self.node(path)?,
        };
        Ok(found.as_ref() == node)
    }

    /// Those of the file or folder at `path`, which is known as `node`.
    pub fn attributes(&self, path: &Path, node: Option<&Node>) -> io::Result<Option<Attributes>> {
        let opened = match node {
            Some(Node::File { .. }) => self.file(path),
            Some(Node::Folder { .. }) => self.folder(path).map(|Self(folder)| folder),
            _ => return Ok(None),
        };
        // If it has just gone, the swap finds the conflict.
        unless_absent(opened)?
            .as_ref()
            .map(Attributes::of)
            .transpose()
    }

    /// Whether this folder of an overlay's upper layer replaces the lower one, instead of being
    /// merged with it.
    pub fn is_opaque(&self) -> bool {
        let mut value = [0];
        rustix::fs::fgetxattr(&self.0, "user.overlay.opaque", &mut value).is_ok() && value == *b"y"
    }

    /// It fails rather than replace anything.
    pub fn rename(&self, path: &Path, other: &Self, to: &Path) -> io::Result<()> {
        let (folder, name) = self.parent(path)?;
        let (to_folder, to_name) = other.parent(to)?;
        Ok(rustix::fs::renameat_with(
            folder.0,
            name,
            to_folder.0,
            to_name,
            RenameFlags::NOREPLACE,
        )?)
    }

    pub fn parent<'a>(&self, path: &'a Path) -> io::Result<(Self, &'a OsStr)> {
        let (parent, name) = path
            .parent()
            .zip(path.file_name())
            .ok_or(io::ErrorKind::InvalidInput)?;
        Ok((self.folder(parent)?, name))
    }
}

/// `None` if nothing is there, or if a file or a link is in the way.
pub fn unless_absent<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    let is_absent = |error: &io::Error| {
        error.kind() == io::ErrorKind::NotFound
            || matches!(error.raw_os_error(), Some(libc::ENOTDIR | libc::ELOOP))
    };
    match outcome {
        Err(error) if is_absent(&error) => Ok(None),
        other => other.map(Some),
    }
}

/// Whether `path` is git's own. Some file systems ignore letter case.
pub fn is_git(path: &Path) -> bool {
    path.file_name()
        .is_some_and(|name| name.eq_ignore_ascii_case(".git"))
}
