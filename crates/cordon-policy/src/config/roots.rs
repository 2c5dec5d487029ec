//! The folders that the operator offers, and the workspace of one call within them.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::Account;
use crate::api::{Cause, Code, Error, Result};
use crate::git::Repository;
use crate::host;
use crate::paths::Resolved;

/// Never empty. One that is or holds the home folder leaves out home's dot entries.
#[derive(Clone, Debug, PartialEq)]
pub struct Roots(Vec<Resolved>);

/// Where one call works.
#[derive(Clone, Debug, PartialEq)]
pub struct Workspace {
    /// The git work tree that holds `cwd`, else `cwd`.
    pub path: PathBuf,
    pub cwd: PathBuf,
    pub repository: Option<Repository>,
}

impl Roots {
    /// Takes absolute paths, at least one.
    pub fn new(paths: &[PathBuf], account: &Account) -> Result<Self> {
        let resolve = |path: &PathBuf| {
            let root = Resolved::new(path);
            if !root.is_folder() {
                let error = Code::NotFound
                    .because(format_args!("the root {} is not a folder", path.display()));
                return Err(error.fix("create it, or name another"));
            }
            if is_reserved(&root.path) || (account.uid.is_root() && root.path == Path::new("/etc"))
            {
                let error = Code::NotAllowed
                    .because(format_args!("{} can't be a root", root.path.display()));
                return Err(error.fix("start cordon in a project's folder, or name one"));
            }
            Ok(root)
        };
        match paths.iter().map(resolve).collect::<Result<Vec<_>>>()? {
            roots if roots.is_empty() => Err(Code::InvalidArgument.because("there is no root")),
            roots => Ok(Self(roots)),
        }
    }

    /// These, and the roots of `others`.
    pub fn and(mut self, others: Self) -> Self {
        self.0.extend(others.0);
        self
    }

    /// The one root of a command that was started by hand in `folder`: its repository, else itself.
    pub fn around(folder: &Path, account: &Account) -> Result<Self> {
        let folder = Resolved::new(folder);
        let top = account
            .repository_holding(&folder.path)
            .map_or(folder.path.clone(), |repository| repository.top);
        let mut roots = Self::new(&[top], account)?;
        roots.0[0].links = folder.links;
        Ok(roots)
    }

    /// What these roots have in common with `paths`, if anything.
    pub fn narrowed(&self, paths: &[PathBuf], account: &Account) -> Option<Self> {
        let mut common = Vec::new();
        for path in paths.iter().map(|path| Resolved::new(path)) {
            // A run could have planted a link inside a root, and would then choose what the path
            // means.
            if path
                .links
                .iter()
                .any(|(link, _)| self.holding(link, account).is_some())
            {
                continue;
            }
            if self.holding(&path.path, account).is_some() {
                common.extend(Some(path).filter(Resolved::is_folder));
            } else {
                common.extend(
                    self.iter()
                        .filter(|root| root.path.starts_with(&path.path))
                        .cloned(),
                );
            }
        }
        (!common.is_empty()).then_some(Self(common))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Resolved> {
        self.0.iter()
    }

    /// Where relative paths start.
    pub fn first(&self) -> &Path {
        &self.0[0].path
    }

    /// The outermost root that offers `path`, which holds no links.
    pub fn holding(&self, path: &Path, account: &Account) -> Option<&Path> {
        let offers = |root: &&Path| {
            path.starts_with(root)
                && !(account.home.path.starts_with(root) && account.is_dot_path(path))
        };
        self.iter()
            .map(|root| root.path.as_path())
            .filter(offers)
            .min()
    }

    /// The workspace of a call that works in `cwd`.
    pub fn workspace(&self, cwd: &Path, account: &Account) -> Result<Workspace> {
        let resolved = Resolved::new(cwd);
        let root = self
            .holding(&resolved.path, account)
            .ok_or_else(|| self.outside(cwd))?;
        if !resolved.is_folder() {
            let error = Code::NotFound.because(format_args!(
                "the working folder {} does not exist or is no folder",
                cwd.display()
            ));
            return Err(error
                .fix("create it first, or name another")
                .caused_by(Cause::NoWorkingFolder));
        }
        Workspace::holding(&resolved.path, root, &resolved.path, account)
    }

    /// The workspace of a call that works on the file at `path`, which holds no links and need not
    /// exist.
    pub fn workspace_of_file(&self, path: &Path, account: &Account) -> Result<Workspace> {
        let root = self.holding(path, account).unwrap_or(self.first());
        Workspace::holding(path, root, root, account)
    }

    /// Says nothing of whether `path` exists, or where a link leads.
    pub fn outside(&self, path: &Path) -> Error {
        let roots: Vec<_> = self
            .iter()
            .map(|root| root.path.to_string_lossy())
            .collect();
        let error = format!(
            "{} is outside the roots, or leads out of them, or is a dot file of the home folder",
            path.display()
        );
        Code::AccessDenied
            .because(error)
            .fix(format_args!("use a path beneath {}", roots.join(" or ")))
            .caused_by(Cause::OutsideRoots)
    }
}

impl Workspace {
    /// The folder that holds the repository's objects and refs, if this is a git work tree.
    pub fn git_folder(&self) -> Option<&Path> {
        self.repository
            .as_ref()
            .map(|repository| repository.common.as_path())
    }

    /// For a linked work tree the main one, or the git folder if there is none. Else its own path.
    pub fn main_folder(&self) -> &Path {
        match self.git_folder().filter(|it| !it.starts_with(&self.path)) {
            Some(common) if common.ends_with(".git") => common.parent().unwrap_or(common),
            common => common.unwrap_or(&self.path),
        }
    }

    fn holding(path: &Path, root: &Path, cwd: &Path, account: &Account) -> Result<Self> {
        let candidates = path
            .ancestors()
            .take_while(|ancestor| ancestor.starts_with(root) && *ancestor != account.home.path);
        let repository = Repository::find(candidates, account.uid);
        let top = repository
            .as_ref()
            .map_or(cwd, |repository| &repository.top)
            .to_owned();
        // Without capabilities, root could neither write there nor get git to trust it.
        if let Ok(metadata) = host::target(&top)
            && account.uid.is_root()
            && metadata.uid() != 0
        {
            let error = format!(
                "cordon runs as root, but {} belongs to uid {}",
                top.display(),
                metadata.uid()
            );
            return Err(Code::NotAllowed
                .because(error)
                .fix("run cordon as its owner"));
        }
        Ok(Self {
            path: top,
            cwd: cwd.to_owned(),
            repository,
        })
    }
}

/// Whether a sandbox has its own version of `path`, which the host's must not replace.
pub fn is_reserved(path: &Path) -> bool {
    let is_device = path.starts_with("/dev") && !path.starts_with("/dev/shm");
    path == Path::new("/") || path == Path::new("/run") || path.starts_with("/proc") || is_device
}
