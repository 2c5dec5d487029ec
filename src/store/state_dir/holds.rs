//! Keeps a run from changing which rules hold, by making a root a repository or a project's folder.
//!
//! While the file `holds/roots/HASH` exists, the root that it names counts as no repository. While
//! `holds/projects/HASH` does, that project gives no grants. A run that needs such a file has a shared
//! lock on it, so any process can take it back after a crash.

use std::ffi::OsString;
use std::fs::{DirBuilder, File};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use cordon_policy::config::Account;

/// What one run holds. Dropping it takes back whatever no other run needs.
pub struct Holds {
    account: Account,
    files: Vec<File>,
    /// The roots that were no repository when the run began.
    plain_roots: Vec<PathBuf>,
    absent_projects: Vec<PathBuf>,
}

impl Holds {
    pub fn new(account: &Account) -> Self {
        Self {
            account: account.clone(),
            files: Vec::new(),
            plain_roots: Vec::new(),
            absent_projects: Vec::new(),
        }
    }

    /// Sees to it that `root` goes on counting as no repository if this run makes it one.
    pub fn keep_plain(&mut self, root: &Path) -> io::Result<()> {
        self.take(&self.account.plain_root_file(root), root)?;
        self.plain_roots
            .extend((!is_repository(root)).then(|| root.to_owned()));
        Ok(())
    }

    /// Sees to it that the project at `folder` gives no grants if this run makes that folder.
    pub fn keep_absent(&mut self, folder: &Path) -> io::Result<()> {
        self.absent_projects.push(folder.to_owned());
        self.take(&self.account.new_project_file(folder), folder)
    }

    /// A note for each root that has become a repository meanwhile, and each project that has come.
    pub fn notes(&self) -> Vec<String> {
        let note = |root: &PathBuf| {
            format!(
                "{} has become a repository, but its folders stay projects and its mise and \
                 direnv files protected; the operator can end that by removing {}",
                root.display(),
                self.account.plain_root_file(root).display()
            )
        };
        let on_project = |folder: &PathBuf| {
            format!(
                "{} is new, so it gets no grants under [projects]; the operator can end that by \
                 removing {}",
                folder.display(),
                self.account.new_project_file(folder).display()
            )
        };
        let roots = self.plain_roots.iter().filter(|root| is_repository(root));
        let projects = self.absent_projects.iter().filter(|it| exists(it));
        roots.map(note).chain(projects.map(on_project)).collect()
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

    /// Takes back all that no run holds. What has changed meanwhile stays held.
    pub fn sweep(state_folder: &Path) {
        let holds = state_folder.join("holds");
        for kind in fs::read_dir(&holds).into_iter().flatten().flatten() {
            match kind.file_name().to_str() {
                Some("roots") => Self::release(&kind.path(), is_repository),
                Some("projects") => Self::release(&kind.path(), exists),
                _ => {}
            }
        }
    }

    fn release(folder: &Path, has_changed: fn(&Path) -> bool) {
        let entries = fs::read_dir(folder).into_iter();
        for path in entries.flatten().flatten().map(|entry| entry.path()) {
            let release = || {
                let file = File::open(&path)?;
                if file.try_lock().is_ok() && file.metadata()?.nlink() > 0 {
                    let subject = PathBuf::from(OsString::from_vec(fs::read(&path)?));
                    if subject.is_relative() || !has_changed(&subject) {
                        fs::remove_file(&path)?;
                    }
                }
                io::Result::Ok(())
            };
            if let Some(error) = release()
                .err()
                .filter(|error| error.kind() != io::ErrorKind::NotFound)
            {
                tracing::warn!(
                    "can't remove {}; the next run tries again: {error}",
                    path.display()
                );
            }
        }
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

fn is_repository(root: &Path) -> bool {
    exists(&root.join(".git"))
}

fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}
