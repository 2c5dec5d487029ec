//! Notes on what running jobs need outside the state, so that any process can take it back after a
//! crash.
//!
//! Each is a file that holds one path. A run that needs it has a shared lock on that file.
//!
//! ```text
//! holds/roots/HASH     a root that counts as no repository while the file exists
//! holds/indexes/HASH   a git folder whose index may have cordon's marks
//! ```

use std::ffi::OsString;
use std::fs::{DirBuilder, File};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::config::Account;
use crate::git::Marks;
use crate::wire::text::name_for;

/// What one run holds. Dropping it takes back whatever no other run needs.
pub struct Holds {
    account: Account,
    files: Vec<File>,
    marks: Vec<Marks>,
    /// The roots that were no repository when the run began.
    plain_roots: Vec<PathBuf>,
}

impl Holds {
    pub fn new(account: &Account) -> Self {
        Self {
            account: account.clone(),
            files: Vec::new(),
            marks: Vec::new(),
            plain_roots: Vec::new(),
        }
    }

    /// Sees to it that `root` goes on counting as no repository if this run makes it one.
    pub fn keep_plain(&mut self, root: &Path) -> io::Result<()> {
        self.take(&self.account.plain_root_file(root), root)?;
        self.plain_roots
            .extend((!is_repository(root)).then(|| root.to_owned()));
        Ok(())
    }

    /// Marks hidden `files` in the host's index, so that git passes over them.
    pub fn mark(&mut self, git_folder: &Path, files: &[PathBuf]) -> io::Result<()> {
        self.take(
            &self
                .account
                .state_folder
                .join("holds/indexes")
                .join(name_for(git_folder)),
            git_folder,
        )?;
        let marks = Marks::hold(git_folder)?;
        let added = marks.add(files);
        self.marks.push(marks);
        added
    }

    /// A note for each root that has become a repository meanwhile.
    pub fn notes(&self) -> Vec<String> {
        let note = |root: &PathBuf| {
            format!(
                "{} has become a repository, but its folders stay projects and its mise and \
                 direnv files protected; the operator can end that by removing {}",
                root.display(),
                self.account.plain_root_file(root).display()
            )
        };
        self.plain_roots
            .iter()
            .filter(|root| is_repository(root))
            .map(note)
            .collect()
    }

    fn take(&mut self, path: &Path, subject: &Path) -> io::Result<()> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(path.parent().unwrap_or(path))?;
        loop {
            let file = File::options()
                .write(true)
                .create(true)
                .truncate(false)
                .open(path)?;
            file.lock_shared()?;
            // Its last holder may have removed it in between.
            if file.metadata()?.nlink() > 0 {
                file.write_all_at(subject.as_os_str().as_bytes(), 0)?;
                self.files.push(file);
                return Ok(());
            }
        }
    }

    /// Takes back all that no run holds.
    pub fn sweep(state_folder: &Path) {
        sweep(&state_folder.join("holds/roots"), |root| {
            Ok(!is_repository(root))
        });
        sweep(
            &state_folder.join("holds/indexes"),
            Marks::release_abandoned,
        );
    }
}

impl Drop for Holds {
    fn drop(&mut self) {
        for marks in self.marks.drain(..) {
            // After a failure, the sweep tries again and says why.
            let _ = marks.release();
        }
        for file in &self.files {
            let _ = file.unlock();
        }
        Self::sweep(&self.account.state_folder);
    }
}

/// `take_back` gets the path in each file that nobody holds. It says whether the file can go.
fn sweep(folder: &Path, take_back: impl Fn(&Path) -> io::Result<bool>) {
    for path in fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
    {
        let Ok(file) = File::open(&path) else {
            continue;
        };
        if file.try_lock().is_err() || !file.metadata().is_ok_and(|metadata| metadata.nlink() > 0) {
            continue;
        }
        let release = || {
            let subject = PathBuf::from(OsString::from_vec(fs::read(&path)?));
            if subject.is_relative() || take_back(&subject)? {
                fs::remove_file(&path)
            } else {
                Ok(())
            }
        };
        if let Err(error) = release() {
            tracing::warn!(
                "can't take back what {} records; the next run tries again: {error}",
                path.display()
            );
        }
    }
}

fn is_repository(root: &Path) -> bool {
    root.join(".git").symlink_metadata().is_ok()
}
