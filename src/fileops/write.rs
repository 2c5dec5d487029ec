//! Writing. A failure at any point leaves the file as it was.

use std::ffi::OsStr;
use std::fs::{File, Permissions};
use std::io;
use std::io::Read;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use cordon_policy::paths::lock_folder;
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;

use super::{Inherit, open, require_regular};
use crate::api::files::WriteMode;
use crate::api::{Code, Context, Result};

/// It takes no lock, which would keep other writes out of the folder for as long as the upload
/// lasts.
pub fn receive(path: &Path, data: impl Read, inherit: Inherit<'_>) -> Result<()> {
    let pieces = Pieces { data, left: 0 };
    let content = io::BufReader::with_capacity(256 << 10, pieces);
    Folder::open(path, true, inherit)?.store(content, WriteMode::Overwrite, None)
}

/// Reads what [`FileAction::Receive`](crate::api::files::FileAction::Receive) is sent. It fails
/// if that ends before its empty piece.
struct Pieces<R> {
    data: R,
    /// Of the current piece.
    left: usize,
}

impl<R: Read> Read for Pieces<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left == 0 {
            let mut length = [0; size_of::<u32>()];
            self.data.read_exact(&mut length)?;
            self.left = u32::from_be_bytes(length) as usize;
        }
        let length = self.left.min(buffer.len());
        self.data.read_exact(&mut buffer[..length])?;
        self.left -= length;
        Ok(length)
    }
}

/// The folder that holds the file at `path`.
pub struct Folder<'a> {
    handle: File,
    path: &'a Path,
    name: &'a OsStr,
    inherit: Inherit<'a>,
}

impl<'a> Folder<'a> {
    fn open(path: &'a Path, make: bool, inherit: Inherit<'a>) -> Result<Self> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return Err(Code::InvalidArgument.because("/ is not a file"));
        };
        let handle = open_folder(parent, make).cannot(format_args!("write {}", path.display()))?;
        Ok(Self {
            handle,
            path,
            name,
            inherit,
        })
    }

    /// Locked, so that parallel calls can't lose each other's work.
    pub fn lock(path: &'a Path, make: bool, inherit: Inherit<'a>) -> Result<Self> {
        let this = Self::open(path, make, inherit)?;
        lock_folder(&this.handle, path.parent().unwrap_or(path))?;
        Ok(this)
    }

    pub fn store(
        &self,
        mut content: impl Read,
        mode: WriteMode,
        permissions: Option<u32>,
    ) -> Result<()> {
        let step = format_args!("write {}", self.path.display());
        let existing = match open(self.path, OFlags::PATH) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            other => Some(require_regular(&other.cannot(step)?, self.path)?),
        };
        let Some(metadata) = existing else {
            let mode = if permissions.is_some() { 0o600 } else { 0o666 };
            return self.replace(content, mode, |new| finish(new, permissions).cannot(step));
        };
        // A rename would get round the file's own permissions, so it is opened in either mode.
        let mut file = open(self.path, OFlags::WRONLY | OFlags::APPEND).cannot(step)?;
        match mode {
            WriteMode::Overwrite => self.replace(content, 0o600, |new| {
                let mode = permissions.unwrap_or(metadata.mode() & 0o777);
                (self.inherit)(&file, new, mode).map_err(|error| {
                    let kept = format!("{} is left as it is: {error}", self.path.display());
                    error.code.because(kept).fix("write into it with exec")
                })?;
                new.sync_all().cannot(step)
            }),
            WriteMode::Append => io::copy(&mut content, &mut file)
                .and_then(|_| finish(&file, permissions))
                .inspect_err(|_| drop(file.set_len(metadata.len())))
                .cannot(step),
        }
    }

    /// The new file starts with `mode`, and gets its name once `complete` has had it.
    fn replace(
        &self,
        mut content: impl Read,
        mode: u32,
        complete: impl FnOnce(&File) -> Result<()>,
    ) -> Result<()> {
        let step = format_args!("write {}", self.path.display());
        let temporary = format!(".cordon-{:016x}", getrandom::u64().cannot(step)?);
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
        let file = rustix::fs::openat(&self.handle, &temporary, flags, Mode::from(mode));
        let mut file = File::from(file.cannot(step)?);
        let fill = || {
            io::copy(&mut content, &mut file).cannot(step)?;
            complete(&file)?;
            rustix::fs::renameat(&self.handle, &temporary, &self.handle, self.name).cannot(step)
        };
        fill().inspect_err(|_| {
            let _ = rustix::fs::unlinkat(&self.handle, &temporary, AtFlags::empty());
        })
    }
}

fn finish(file: &File, permissions: Option<u32>) -> io::Result<()> {
    permissions
        .map(|mode| file.set_permissions(Permissions::from_mode(mode)))
        .transpose()?;
    file.sync_data()
}

fn open_folder(path: &Path, make: bool) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY;
    match (open(path, flags), path.parent(), path.file_name()) {
        (Err(error), Some(parent), Some(name))
            if make && error.kind() == io::ErrorKind::NotFound =>
        {
            match rustix::fs::mkdirat(open_folder(parent, make)?, name, Mode::from(0o777)) {
                Ok(()) | Err(Errno::EXIST) => open(path, flags),
                Err(error) => Err(error.into()),
            }
        }
        (opened, ..) => opened,
    }
}
