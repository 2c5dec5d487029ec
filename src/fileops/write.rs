//! Writing and editing. A failure at any point leaves the file as it was.

use std::ffi::OsStr;
use std::fs::{File, Metadata, Permissions, TryLockError};
use std::io;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;

use super::{open, read, require_regular};
use crate::wire::files::WriteMode;
use crate::wire::{Code, Context, Result};

const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

pub fn store(path: &Path, content: &[u8], mode: WriteMode, permissions: Option<u32>) -> Result<()> {
    Folder::lock(path, true)?.store(content, mode, permissions)
}

pub fn edit(path: &Path, old: &str, new: &str, all: bool) -> Result<usize> {
    let name = path.display();
    let folder = Folder::lock(path, false)?;
    let text = String::from_utf8(read::whole(path)?).map_err(|_| {
        Code::InvalidArgument
            .because(format_args!("{name} is not UTF-8 text"))
            .fix("replace it with file_write")
    })?;

    // A model writes "\n" for the line ends of a file that was saved with CRLF.
    let with_crlf = |part: &str| part.replace("\r\n", "\n").replace('\n', "\r\n");
    let only_crlf =
        text.contains('\n') && text.matches('\n').count() == text.matches("\r\n").count();
    let (old, new) = if only_crlf {
        (with_crlf(old), with_crlf(new))
    } else {
        (old.into(), new.into())
    };

    match text.matches(&old).count() {
        0 => Err(Code::NotFound
            .because(format_args!(
                "`old` does not occur in {name}; nothing was changed"
            ))
            .fix("read the file again and copy the text exactly")),
        count if !all && text.find(&old) != text.rfind(&old) => Err(Code::InvalidArgument
            .because(format_args!(
                "`old` occurs {} times in {name}; nothing was changed",
                count.max(2)
            ))
            .fix("include more of the text around it, or set all")),
        count => {
            folder.store(
                text.replace(&old, &new).as_bytes(),
                WriteMode::Overwrite,
                None,
            )?;
            Ok(count)
        }
    }
}

/// The folder that holds the file at `path`, locked so that parallel calls can't lose each other's
/// work.
struct Folder<'a> {
    handle: File,
    path: &'a Path,
    name: &'a OsStr,
}

impl<'a> Folder<'a> {
    fn lock(path: &'a Path, make: bool) -> Result<Self> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return Err(Code::InvalidArgument.because("/ is not a file"));
        };
        let handle = open_folder(parent, make).cannot(format_args!("write {}", path.display()))?;
        // Any other error is a file system that can't lock a folder. The write is still atomic
        // there.
        let deadline = Instant::now() + LOCK_TIMEOUT;
        while let Err(TryLockError::WouldBlock) = handle.try_lock() {
            if Instant::now() > deadline {
                return Err(Code::Busy
                    .because(format_args!(
                        "another program keeps {} locked",
                        parent.display()
                    ))
                    .fix("try again"));
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(Self { handle, path, name })
    }

    fn store(&self, content: &[u8], mode: WriteMode, permissions: Option<u32>) -> Result<()> {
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
            WriteMode::Append => file
                .write_all(content)
                .and_then(|()| finish(&file, permissions))
                .inspect_err(|_| {
                    let _ = file.set_len(metadata.len());
                }),
        }
        .cannot(step)
    }

    fn replace(
        &self,
        content: &[u8],
        previous: Option<&Metadata>,
        permissions: Option<u32>,
    ) -> io::Result<()> {
        let temporary = format!(".cordon-{:016x}", getrandom::u64()?);
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
        let mode = Mode::from(if permissions.is_some() { 0o600 } else { 0o666 });
        let mut file = File::from(rustix::fs::openat(&self.handle, &temporary, flags, mode)?);
        let mut complete = || {
            file.write_all(content)?;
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
