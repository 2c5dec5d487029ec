//! A folder that runs can write, and what is in it. No link is followed, so nothing leads out.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io;
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Dir, Mode, OFlags, RenameFlags, ResolveFlags};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::attributes::Attributes;
use crate::wire::Name;

pub struct Tree(pub File);

/// What is at a path, as far as review cares. A mode has no setuid, setgid or sticky bit.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Node {
    /// Its owner may always enter and change it, or it could be neither filled nor taken away
    /// again.
    Folder {
        mode: u32,
    },
    File {
        mode: u32,
        content: Content,
    },
    Link {
        target: Name,
    },
    /// A FIFO, socket or device. These are neither copied nor removed.
    Special,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    Sha256(String),
    /// Inode, size and time of change. It stands in where reading the file would cost too much.
    Stamp(String),
}

impl Tree {
    pub fn open(path: &Path) -> io::Result<Self> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(Self(
            rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?.into(),
        ))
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
        if file.metadata()?.is_file() {
            Ok(file)
        } else {
            Err(io::Error::other("it is no longer a file"))
        }
    }

    pub fn create(&self, path: &Path) -> io::Result<File> {
        self.open_inside(path, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL, 0o600)
    }

    /// `None` if nothing is there, or if a file or a link is in the way.
    fn find(&self, path: &Path) -> io::Result<Option<File>> {
        match self.open_inside(path, OFlags::PATH | OFlags::NOFOLLOW, 0) {
            Err(error)
                if matches!(
                    error.raw_os_error(),
                    Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP)
                ) =>
            {
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    pub fn metadata(&self, path: &Path) -> io::Result<Option<Metadata>> {
        self.find(path)?.map(|found| found.metadata()).transpose()
    }

    pub fn is_folder(&self, path: &Path) -> io::Result<bool> {
        Ok(self
            .metadata(path)?
            .is_some_and(|metadata| metadata.is_dir()))
    }

    /// The paths of what is directly in the folder at `path`.
    pub fn children(&self, path: &Path) -> io::Result<Vec<PathBuf>> {
        let mut children = Vec::new();
        for entry in Dir::new(self.folder(path)?.0)? {
            match entry?.file_name().to_bytes() {
                b"." | b".." => {}
                name => children.push(path.join(OsStr::from_bytes(name))),
            }
        }
        Ok(children)
    }

    /// A file is known only by its stamp.
    pub fn stat_node(&self, path: &Path) -> io::Result<Option<Node>> {
        let Some(found) = self.find(path)? else {
            return Ok(None);
        };
        let metadata = found.metadata()?;
        let mode = metadata.mode() & 0o777;
        Ok(Some(if metadata.is_dir() {
            Node::Folder { mode: mode | 0o700 }
        } else if metadata.is_file() {
            Node::File {
                mode,
                content: Content::Stamp(stamp(&metadata)),
            }
        } else if metadata.is_symlink() {
            let target = rustix::fs::readlinkat(found, "", Vec::new())?;
            Node::Link {
                target: Name(OsString::from(OsStr::from_bytes(target.as_bytes())).into()),
            }
        } else {
            Node::Special
        }))
    }

    /// A file is known by its digest. Its content also goes to `copy`.
    pub fn read(&self, path: &Path, copy: &mut impl Write) -> io::Result<Option<Node>> {
        match self.stat_node(path)? {
            Some(Node::File { mode, .. }) => Ok(Some(Node::File {
                mode,
                content: digest(self.file(path)?, copy)?,
            })),
            other => Ok(other),
        }
    }

    pub fn holds(&self, path: &Path, node: Option<&Node>) -> io::Result<bool> {
        let found = match node {
            Some(Node::File {
                content: Content::Sha256(_),
                ..
            }) => self.read(path, &mut io::sink())?,
            _ => self.stat_node(path)?,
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

    fn parent<'a>(&self, path: &'a Path) -> io::Result<(Self, &'a OsStr)> {
        let (parent, name) = path
            .parent()
            .zip(path.file_name())
            .ok_or(io::ErrorKind::InvalidInput)?;
        Ok((self.folder(parent)?, name))
    }
}

pub fn digest(mut source: impl Read, copy: &mut impl Write) -> io::Result<Content> {
    let mut hash = Sha256::new();
    let mut buffer = vec![0; 64 << 10];
    while let length @ 1.. = source.read(&mut buffer)? {
        hash.update(&buffer[..length]);
        copy.write_all(&buffer[..length])?;
    }
    Ok(Content::Sha256(hex::encode(hash.finalize())))
}

pub fn stamp(file: &Metadata) -> String {
    format!(
        "{}:{}:{}.{}",
        file.ino(),
        file.len(),
        file.ctime(),
        file.ctime_nsec()
    )
}

pub fn unless_absent<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub fn is_folder(node: Option<&Node>) -> bool {
    matches!(node, Some(Node::Folder { .. }))
}

/// Whether `path` is git's own. Some file systems ignore letter case.
pub fn is_git(path: &Path) -> bool {
    path.file_name()
        .is_some_and(|name| name.eq_ignore_ascii_case(".git"))
}

impl Node {
    pub fn digest(&self) -> Option<&str> {
        match self {
            Self::File {
                content: Content::Sha256(digest),
                ..
            } => Some(digest),
            _ => None,
        }
    }
}

impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Folder { mode }, Self::Folder { mode: other }) => mode == other,
            (
                Self::File { mode, content },
                Self::File {
                    mode: other_mode,
                    content: other,
                },
            ) => (mode, content) == (other_mode, other),
            // As paths, `a` and `a/` would be equal.
            (Self::Link { target }, Self::Link { target: other }) => {
                target.0.as_os_str() == other.0.as_os_str()
            }
            (Self::Special, Self::Special) => true,
            _ => false,
        }
    }
}
