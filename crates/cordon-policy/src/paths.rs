//! Paths as the file system has them. The planner decides by these, since a link can lead anywhere.

use std::ffi::OsStr;
use std::fs::{File, TryLockError};
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, Instant};

use cordon_sandbox::open_no_follow;
use cordon_sandbox::plan::{Inode, MAX_LINKS};
use rustix::fs::{CWD, Mode, OFlags};

use crate::api::name::{looks_like, unquoted};
use crate::api::{Code, Result};
use crate::host;

const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

/// A path with every link followed, and the links that it took to get there.
#[derive(Clone, Debug, PartialEq)]
pub struct Resolved {
    pub path: PathBuf,
    /// Each link's own place, and its target as written.
    pub links: Vec<(PathBuf, PathBuf)>,
    /// `None` if nothing is there, or nothing that this user can reach.
    pub inode: Option<Inode>,
}

impl Resolved {
    /// Resolves an absolute path. Whatever part of it does not exist is taken as written.
    pub fn new(path: &Path) -> Self {
        Self::beneath(Path::new("/"), path)
    }

    /// Resolves `rest` from `folder`, which holds no links.
    pub fn beneath(folder: &Path, rest: &Path) -> Self {
        let mut resolved = Self {
            path: folder.to_owned(),
            links: Vec::new(),
            inode: None,
        };
        if resolved.walk(rest) && resolved.inode.is_none() {
            resolved.inode = inode(&resolved.path);
        }
        resolved
    }

    /// The same as `new`, but quicker for a path beneath `folder`, which holds no links.
    pub fn near(folder: &Path, path: &Path) -> Self {
        path.strip_prefix(folder)
            .map_or_else(|_| Self::new(path), |rest| Self::beneath(folder, rest))
    }

    /// Returns false if the end is known not to exist.
    fn walk(&mut self, path: &Path) -> bool {
        let mut exists = true;
        for component in path.components() {
            self.inode = None;
            match component {
                Component::ParentDir => exists = self.path.pop() || exists,
                Component::RootDir => self.path = PathBuf::from("/"),
                Component::Normal(name) => {
                    self.path.push(name);
                    exists = exists && self.follow();
                }
                Component::CurDir | Component::Prefix(_) => {}
            }
        }
        exists
    }

    fn follow(&mut self) -> bool {
        let Ok(metadata) = host::entry(&self.path) else {
            return false;
        };
        if !metadata.is_symlink() {
            self.inode = Some(Inode::from(&metadata));
        } else if self.links.len() < MAX_LINKS
            && let Ok(target) = host::read_link(&self.path)
        {
            self.links.push((self.path.clone(), target.clone()));
            self.path.pop();
            return self.walk(&target);
        }
        true
    }

    pub fn is_folder(&self) -> bool {
        self.inode.is_some_and(|inode| inode.folder)
    }
}

/// What a caller means by an absolute path that it has from a tool, or has typed. Each name that
/// does not exist gives way to the one entry that is printed so, or that looks the same.
pub fn as_meant(path: &Path) -> PathBuf {
    let exists = |path: &Path| host::entry(path).is_ok();
    let mut meant = PathBuf::new();
    let is_plain = |byte: &u8| byte.is_ascii() && *byte != b'"';
    if path.as_os_str().as_encoded_bytes().iter().all(is_plain) || exists(path) {
        return path.to_owned();
    }
    for name in path {
        let other = || unquoted_name(name).or_else(|| only_lookalike(&meant, name));
        let other = (!exists(&meant.join(name))).then(other).flatten();
        meant.push(other.as_deref().unwrap_or(Path::new(name)));
    }
    meant
}

/// The path that `text` stands for, if it is quoted for not being UTF-8.
pub fn unquoted_name(text: &OsStr) -> Option<PathBuf> {
    unquoted(text.to_str()?).filter(|name| name.to_str().is_none())
}

fn only_lookalike(folder: &Path, name: &OsStr) -> Option<PathBuf> {
    let entries = host::list(folder, &host::Names::All).ok()?;
    let mut fitting = entries
        .iter()
        .map(|(entry, _)| entry)
        .filter(|entry| looks_like(entry, name));
    fitting
        .next()
        .filter(|_| fitting.next().is_none())
        .map(PathBuf::from)
}

/// The file at `path`, unless that is a link.
pub fn inode(path: &Path) -> Option<Inode> {
    host::entry(path)
        .ok()
        .filter(|metadata| !metadata.is_symlink())
        .as_ref()
        .map(Inode::from)
}

/// Takes each `..` out of an absolute path, as if there were no links.
pub fn without_dots(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for component in path.components() {
        match component {
            Component::ParentDir => drop(plain.pop()),
            other => plain.push(other),
        }
    }
    plain
}

/// Opens a regular file to read it. It follows no link and can't block, whoever has made `path`.
pub fn open_plain_file(folder: impl AsFd, path: &Path) -> io::Result<File> {
    host::depend_on_content(path);
    let file = host::vetted(open_no_follow(folder, path, OFlags::RDONLY))?;
    if file.metadata()?.is_file() {
        Ok(file)
    } else {
        Err(io::Error::other("it is not a regular file"))
    }
}

/// Reads such a file whole, unless it has more than `most` bytes.
pub fn read_plain_file(folder: impl AsFd, path: &Path, most: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(4096);
    open_plain_file(folder, path)?
        .take(most + 1)
        .read_to_end(&mut bytes)?;
    if bytes.len() as u64 > most {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    Ok(bytes)
}

/// Keeps cordon's other edits out of `folder` until that is closed, so that none loses another's
/// work. A lock on the file itself would be gone when the file is replaced.
pub fn lock_folder(folder: &File, name: &Path) -> Result<()> {
    let deadline = Instant::now() + LOCK_TIMEOUT;
    // Any other error is a file system that can't lock a folder. A write is still atomic there.
    while let Err(TryLockError::WouldBlock) = folder.try_lock() {
        if Instant::now() > deadline {
            let error = format!("another program keeps {} locked", name.display());
            return Err(Code::Busy.because(error).fix("try again"));
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}

/// The folder that holds `path`, and its name there. No link is followed on the way, whoever has
/// made it.
pub fn open_parent(path: &Path) -> io::Result<(File, &OsStr)> {
    let (parent, name) = path
        .parent()
        .zip(path.file_name())
        .ok_or(io::ErrorKind::InvalidInput)?;
    Ok((
        open_no_follow(CWD, parent, OFlags::PATH | OFlags::DIRECTORY)?,
        name,
    ))
}

pub fn make_folder(path: &Path) -> io::Result<()> {
    let (parent, name) = open_parent(path)?;
    Ok(rustix::fs::mkdirat(parent, name, Mode::from(0o777))?)
}
