//! The user that cordon runs as, and where that user's files are.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use nix::unistd::{Uid, User};

use crate::api::text::name_for;
use crate::api::{Code, Result};
use crate::git::Repository;
use crate::host;
use crate::paths::Resolved;

#[derive(Clone, Debug)]
pub struct Account {
    pub uid: Uid,
    pub home: Resolved,
    pub config_folder: PathBuf,
    pub state_folder: PathBuf,
}

impl Account {
    /// This file exists once a browser has signed in to a console at `port`.
    pub fn console_mark(&self, port: u16) -> PathBuf {
        self.console_marks().join(port.to_string())
    }

    pub fn console_marks(&self) -> PathBuf {
        self.state_folder.join("consoles")
    }

    pub fn current() -> Result<Self> {
        let uid = Uid::effective();
        let absolute = |name| {
            env::var_os(name)
                .map(PathBuf::from)
                .filter(|path| path.is_absolute())
        };
        let home = absolute("HOME")
            .or_else(|| Some(User::from_uid(uid).ok()??.dir))
            .ok_or_else(|| {
                Code::Unavailable
                    .because("this user has no home folder")
                    .fix("set HOME")
            })?;
        let folder = |variable, default| {
            absolute(variable)
                .unwrap_or_else(|| home.join(default))
                .join("cordon")
        };
        Ok(Self {
            uid,
            config_folder: folder("XDG_CONFIG_HOME", ".config"),
            state_folder: folder("XDG_STATE_HOME", ".local/state"),
            home: Resolved::new(&home),
        })
    }

    pub fn name(&self) -> OsString {
        env::var_os("USER")
            .or_else(|| Some(User::from_uid(self.uid).ok()??.name.into()))
            .unwrap_or_else(|| self.uid.to_string().into())
    }

    /// Expands a leading `~`, and starts a relative path at `base`.
    pub fn absolute(&self, path: impl AsRef<Path>, base: &Path) -> PathBuf {
        match path.as_ref().strip_prefix("~") {
            Ok(rest) => self.home.path.join(rest),
            Err(_) => base.join(path),
        }
    }

    /// `~/.config`, or where `XDG_CONFIG_HOME` has moved it.
    pub fn config_home(&self) -> &Path {
        self.config_folder.parent().unwrap_or(&self.home.path)
    }

    /// The repository that holds `folder`. One of dot files must not turn every folder beneath home
    /// into all of home.
    pub fn repository_holding(&self, folder: &Path) -> Option<Repository> {
        Repository::find(
            folder
                .ancestors()
                .take_while(|above| !self.home.path.starts_with(above)),
            self.uid,
        )
    }

    /// The top of that repository, or else `folder` itself.
    pub fn project_of(&self, folder: &Path) -> PathBuf {
        self.repository_holding(folder)
            .map_or_else(|| folder.to_owned(), |it| it.top)
    }

    /// Whether `root` counts as no repository.
    pub fn is_plain_root(&self, root: &Path) -> bool {
        host::entry(&root.join(".git")).is_err() || host::exists(&self.plain_root_file(root))
    }

    /// While this file exists, `root` counts as no repository even if it has become one.
    pub fn plain_root_file(&self, root: &Path) -> PathBuf {
        self.state_folder.join("holds/roots").join(name_for(root))
    }

    /// While this file exists, the project at `folder` gets no grants.
    pub fn new_project_file(&self, folder: &Path) -> PathBuf {
        self.state_folder
            .join("holds/projects")
            .join(name_for(folder))
    }

    /// Whether `path` is, or lies in, one of the home folder's dot entries.
    pub fn is_dot_path(&self, path: &Path) -> bool {
        path.strip_prefix(&self.home.path)
            .is_ok_and(|rest| rest.as_os_str().as_encoded_bytes().starts_with(b"."))
    }
}

/// This process's `PATH`.
pub fn own_search_path() -> Vec<PathBuf> {
    env::var_os("PATH")
        .iter()
        .flat_map(env::split_paths)
        .collect()
}
