//! Which paths of a workspace git ignores, in each of its repositories.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use cordon_policy::config::Account;
use cordon_policy::git::{IgnoreFile, Index, MAX_TEXT_BYTES, Repository, UserConfig, read_text};
use cordon_policy::paths::{read_plain_file, without_dots};
use rustix::fs::CWD;

/// Where the file with this absolute path really is, if anywhere.
type Locate<'a> = &'a dyn Fn(&Path) -> Option<PathBuf>;

pub struct IgnoreRules<'a> {
    workspace: &'a Path,
    /// The workspace's own.
    repository: Option<&'a Repository>,
    locate: Locate<'a>,
    users: UserConfig,
    /// By their paths from the workspace.
    folders: HashMap<OsString, Rc<Folder>>,
}

/// What holds for the entries of one folder.
#[derive(Clone, Default)]
struct Folder {
    tracked: Option<Rc<Tracked>>,
    /// The last one decides.
    files: Vec<Rc<IgnoreFile>>,
    /// Then no rule in it can bring a file back.
    is_matched: bool,
}

struct Tracked {
    top: PathBuf,
    index_file: Option<PathBuf>,
    ignores_case: bool,
    /// Read only once a rule has matched.
    index: OnceCell<Option<Index>>,
}

impl<'a> IgnoreRules<'a> {
    pub fn new(
        workspace: &'a Path,
        repository: Option<&'a Repository>,
        account: &Account,
        locate: Locate<'a>,
    ) -> Self {
        Self {
            workspace,
            repository,
            locate,
            users: UserConfig::read(&account.home.path, account.config_home()),
            folders: HashMap::new(),
        }
    }

    /// A tracked file is never ignored, and neither is a folder that holds one.
    pub fn ignores(&mut self, path: &Path, is_folder: bool) -> bool {
        let Some(parent) = path.parent() else {
            return false;
        };
        let folder = self.folder(parent);
        let Some(tracked) = &folder.tracked else {
            return false;
        };
        // Once it is read, the index answers sooner than the rules.
        if tracked.index.get().is_some() && tracked.has(path) {
            return false;
        }
        folder.matches(path, is_folder) && !tracked.has(path)
    }

    fn folder(&mut self, path: &Path) -> Rc<Folder> {
        if let Some(known) = self.folders.get(path.as_os_str()) {
            return Rc::clone(known);
        }
        let unknown = path
            .ancestors()
            .take_while(|above| !self.folders.contains_key(above.as_os_str()));
        let mut folder = Rc::default();
        for inner in Vec::from_iter(unknown).into_iter().rev() {
            let above = inner
                .parent()
                .and_then(|parent| self.folders.get(parent.as_os_str()));
            folder =
                Rc::new(self.enter(inner, above.map(|it| Folder::clone(it)).unwrap_or_default()));
            self.folders.insert(inner.into(), Rc::clone(&folder));
        }
        folder
    }

    fn enter(&self, path: &Path, mut folder: Folder) -> Folder {
        folder.is_matched = folder.matches(path, true);
        let is_tracked = || folder.tracked.as_ref().is_some_and(|it| it.has(path));
        if folder.is_matched && !is_tracked() {
            return folder;
        }
        // The rules above a repository don't reach into it.
        if let Some(repository) = self.repository_at(path) {
            let ignores_case = repository.ignores_case();
            let users = self
                .users
                .excludes_file_with(&repository)
                .and_then(|file| read_text(&file));
            let lists = [users, self.read(&repository.common.join("info/exclude"))];
            let parse = |text| Rc::new(IgnoreFile::parse(text, path, ignores_case));
            folder = Folder {
                files: lists.into_iter().flatten().map(parse).collect(),
                is_matched: false,
                tracked: Some(Rc::new(Tracked {
                    top: path.to_owned(),
                    index_file: (self.locate)(&repository.own.join("index")),
                    ignores_case,
                    index: OnceCell::new(),
                })),
            };
        }
        if let Some(tracked) = &folder.tracked {
            let text = self.read(&self.workspace.join(path).join(".gitignore"));
            let parse = |text| Rc::new(IgnoreFile::parse(text, path, tracked.ignores_case));
            folder.files.extend(text.map(parse));
        }
        folder
    }

    /// Unlike [`Repository::of_work_tree`], this also finds one that only a view has.
    pub fn repository_at(&self, path: &Path) -> Option<Repository> {
        if path.as_os_str().is_empty() && self.repository.is_some() {
            return self.repository.cloned();
        }
        let top = self.workspace.join(path);
        let dot_git = top.join(".git");
        let own = match (self.locate)(&dot_git)?.symlink_metadata().ok()?.is_dir() {
            true => dot_git,
            false => {
                let pointer = self.read(&dot_git)?;
                let named = pointer.strip_prefix(b"gitdir: ")?.trim_ascii_end();
                without_dots(&top.join(OsStr::from_bytes(named)))
            }
        };
        Some(Repository::with_git_folder(&top, own))
    }

    fn read(&self, path: &Path) -> Option<Vec<u8>> {
        read_plain_file(CWD, &(self.locate)(path)?, MAX_TEXT_BYTES).ok()
    }
}

impl Folder {
    fn matches(&self, path: &Path, is_folder: bool) -> bool {
        let mut files = self.files.iter().rev();
        self.is_matched || files.find_map(|file| file.verdict(path, is_folder)) == Some(true)
    }
}

impl Tracked {
    fn has(&self, path: &Path) -> bool {
        let index = self
            .index
            .get_or_init(|| Index::read(CWD, self.index_file.as_ref()?).ok());
        let inner = match self.top.as_os_str().is_empty() {
            true => path,
            false => path.strip_prefix(&self.top).unwrap_or(path),
        };
        index.as_ref().is_some_and(|index| index.has(inner))
    }
}
