//! Writing. A failure at any point leaves the file as it was.

use std::ffi::OsStr;
use std::fs::{File, Metadata, Permissions, TryLockError};
use std::io;
use std::io::Read;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;

use super::{open, require_regular};
use crate::wire::files::WriteMode;
use crate::wire::{Code, Context, Result};

const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

pub fn store(path: &Path, content: &[u8], mode: WriteMode, permissions: Option<u32>) -> Result<()> {
    Folder::lock(path, true)?.store(content, mode, permissions)
}

/// It takes no lock, which would keep other writes out of the folder for as long as the upload
/// lasts.
pub fn receive(path: &Path, data: impl Read) -> Result<()> {
    let pieces = Pieces { data, left: 0 };
    let content = io::BufReader::with_capacity(256 << 10, pieces);
    Folder::open(path, true)?.store(content, WriteMode::Overwrite, None)
}

/// Reads what [`FileAction::Receive`](crate::wire::files::FileAction::Receive) is sent. It fails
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
}

impl<'a> Folder<'a> {
    fn open(path: &'a Path, make: bool) -> Result<Self> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return Err(Code::InvalidArgument.because("/ is not a file"));
        };
        let handle = open_folder(parent, make).cannot(format_args!("write {}", path.display()))?;
        Ok(Self { handle, path, name })
    }

    /// Locked, so that parallel calls can't lose each other's work.
    pub fn lock(path: &'a Path, make: bool) -> Result<Self> {
        let this = Self::open(path, make)?;
        // Any other error is a file system that can't lock a folder. The write is still atomic
        // there.
        let deadline = Instant::now() + LOCK_TIMEOUT;
        while let Err(TryLockError::WouldBlock) = this.handle.try_lock() {
            if Instant::now() > deadline {
                return Err(Code::Busy
                    .because(format_args!(
                        "another program keeps {} locked",
                        path.parent().unwrap_or(path).display()
                    ))
                    .fix("try again"));
            }
            std::thread::sleep(Duration::from_millis(2));
        }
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
            return self.replace(content, None, permissions).cannot(step);
        };
        // A rename would get round the file's own permissions, so it is opened in either mode.
        let mut file = open(self.path, OFlags::WRONLY | OFlags::APPEND).cannot(step)?;
        match mode {
            WriteMode::Overwrite => self.replace(
                content,
                Some(&metadata),
                permissions.or(Some(metadata.mode() & 0o777)),
            ),
            WriteMode::Append => io::copy(&mut content, &mut file)
                .and_then(|_| finish(&file, permissions))
                .inspect_err(|_| {
                    let _ = file.set_len(metadata.len());
                }),
        }
        .cannot(step)
    }

    fn replace(
        &self,
        mut content: impl Read,
        previous: Option<&Metadata>,
        permissions: Option<u32>,
    ) -> io::Result<()> {
        let temporary = format!(".cordon-{:016x}", getrandom::u64()?);
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
        let mode = Mode::from(if permissions.is_some() { 0o600 } else { 0o666 });
        let mut file = File::from(rustix::fs::openat(&self.handle, &temporary, flags, mode)?);
        let mut complete = || {
            io::copy(&mut content, &mut file)?;
            if let Some(previous) = previous {
                // Only the caller's own group is mapped into the sandbox, so another can't be kept.
                let _ = fchown(&file, None, Some(previous.gid()));
            }
            finish(&file, permissions)?;
            Ok(rustix::fs::renameat(
                &self.handle,
                &temporary,
                &self.handle,
                self.name,
            )?)
        };
        complete().inspect_err(|_| {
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
