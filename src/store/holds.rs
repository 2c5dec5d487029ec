//! Changes outside the state that last while runs need them, and that any process takes back after a crash.
//!
//! Each has a file under `holds/` that says what it is. A run that needs it has a shared lock on that file.
//!
//! ```text
//! holds/roots/HASH     a root that counts as no repository; see `Holds::keep_plain`
//! holds/indexes/HASH   a git folder, then the files that are marked in its index; each ends in a NUL
//! ```

use std::ffi::OsStr;
use std::fs::{DirBuilder, File};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::policy::{Account, Index, TrackedHidden};
use crate::wire::text::name_for;

/// How long another git may keep the index locked.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// What one run holds. Dropping it takes back whatever no other run needs.
pub struct Holds {
    account: Account,
    files: Vec<File>,
    /// The roots that were no repository when the run began.
    plain_roots: Vec<PathBuf>,
}

impl Holds {
    pub fn new(account: &Account) -> Self {
        Self { account: account.clone(), files: Vec::new(), plain_roots: Vec::new() }
    }

    /// Sees to it that `root` goes on counting as no repository if this run makes it one.
    pub fn keep_plain(&mut self, root: &Path) -> io::Result<()> {
        self.take(&self.account.plain_root_file(root), root)?;
        self.plain_roots.extend((!is_repository(root)).then(|| root.to_owned()));
        Ok(())
    }

    /// Marks hidden files in the host's index, so that git passes over them.
    pub fn mark(&mut self, hidden: &TrackedHidden) -> io::Result<()> {
        let path = self.account.state_folder.join("holds/indexes").join(name_for(&hidden.git_folder));
        let mut record = self.take(&path, &hidden.git_folder)?;
        rewrite_index(&hidden.git_folder, |index| {
            // A mark that the user has set is not recorded, and so it stays.
            let marked = index.set_skipped(&hidden.files, true);
            record.write_all(&encode(marked.iter().map(PathBuf::as_path)))?;
            Ok(!marked.is_empty())
        })
    }

    /// A note for each root that has become a repository meanwhile.
    pub fn notes(&self) -> Vec<String> {
        let note = |root: &PathBuf| {
            format!(
                "{} has become a repository, but its folders stay projects and its mise and direnv files protected; \
                 the operator can end that by removing {}",
                root.display(),
                self.account.plain_root_file(root).display()
            )
        };
        self.plain_roots.iter().filter(|root| is_repository(root)).map(note).collect()
    }

    /// Returns the file, open to append to.
    fn take(&mut self, path: &Path, subject: &Path) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
        loop {
            let mut file = File::options().append(true).create(true).open(path)?;
            file.lock_shared()?;
            let metadata = file.metadata()?;
            // Its last holder has removed it in between.
            if metadata.nlink() == 0 {
                continue;
            }
            self.files.push(file.try_clone()?);
            if metadata.len() == 0 {
                file.write_all(&encode([subject]))?;
            }
            return Ok(file);
        }
    }

    /// Takes back all that no run holds.
    pub fn sweep(state_folder: &Path) {
        sweep(&state_folder.join("holds/roots"), |root, _| Ok(!is_repository(root)));
        sweep(&state_folder.join("holds/indexes"), |git_folder, files| {
            match rewrite_index(git_folder, |index| Ok(!index.set_skipped(files, false).is_empty())) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
                _ => Ok(true),
            }
        });
    }
}

impl Drop for Holds {
    fn drop(&mut self) {
        for file in &self.files {
            let _ = file.unlock();
        }
        Self::sweep(&self.account.state_folder);
    }
}

/// `take_back` gets the subject and the further paths of each file that nobody holds. It says whether that can go.
fn sweep(folder: &Path, take_back: impl Fn(&Path, &[PathBuf]) -> io::Result<bool>) {
    for path in fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()) {
        let Ok(file) = File::open(&path) else { continue };
        if file.try_lock().is_err() || !file.metadata().is_ok_and(|metadata| metadata.nlink() > 0) {
            continue;
        }
        let release = || {
            let bytes = fs::read(&path)?;
            let fields = bytes.split(|byte| *byte == 0).filter(|field| !field.is_empty());
            let paths: Vec<_> = fields.map(|field| PathBuf::from(OsStr::from_bytes(field))).collect();
            match paths.split_first() {
                Some((subject, rest)) if !take_back(subject, rest)? => Ok(()),
                _ => fs::remove_file(&path),
            }
        };
        if let Err(error) = release() {
            tracing::warn!("can't take back what {} records; the next run tries again: {error}", path.display());
        }
    }
}

/// Changes the index in `git_folder` under git's own lock. `change` says whether there is anything to write.
fn rewrite_index(git_folder: &Path, change: impl FnOnce(&mut Index) -> io::Result<bool>) -> io::Result<()> {
    // Runs write there, so no link is followed.
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let folder = rustix::fs::openat2(CWD, git_folder, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?;
    let deadline = Instant::now() + LOCK_TIMEOUT;
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let lock = loop {
        match rustix::fs::openat(&folder, "index.lock", flags, Mode::from(0o600)) {
            Err(Errno::EXIST) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(5)),
            Err(Errno::EXIST) => return Err(io::Error::other("another git keeps index.lock")),
            other => break File::from(other?),
        }
    };
    let write = || {
        let mut index = Index::read(&git_folder.join("index"))?;
        if !change(&mut index)? {
            return Ok(false);
        }
        index.write_to(&lock)?;
        rustix::fs::renameat(&folder, "index.lock", &folder, "index")?;
        Ok(true)
    };
    let written = write();
    if !matches!(written, Ok(true)) {
        rustix::fs::unlinkat(&folder, "index.lock", AtFlags::empty())?;
    }
    written.map(drop)
}

fn is_repository(root: &Path) -> bool {
    root.join(".git").symlink_metadata().is_ok()
}

fn encode<'a>(paths: impl IntoIterator<Item = &'a Path>) -> Vec<u8> {
    paths.into_iter().flat_map(|path| [path.as_os_str().as_bytes(), b"\0"].concat()).collect()
}
