//! What a search passes over: what git ignores and does not track, and what `.ignore` or
//! `.rgignore` lists.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use cordon_policy::git::{IgnoreFile, Index, Repository};
use rustix::fs::CWD;

/// Files for searches alone. They go before git's, and the last before the first.
const SEARCH_FILES: [&str; 2] = [".ignore", ".rgignore"];

/// The rules that hold in one folder. In each list, the last file that has a verdict decides.
#[derive(Clone, Default)]
pub struct Rules {
    for_searches: Vec<Arc<IgnoreFile>>,
    gits: Vec<Arc<IgnoreFile>>,
    repository: Option<Arc<WorkTree>>,
    /// Git ignores the folder, which is searched only for the files that it tracks there.
    only_tracked: bool,
}

struct WorkTree {
    repository: Repository,
    ignores_case: bool,
    /// Read only if something is ignored.
    index: OnceLock<Option<Index>>,
}

impl Rules {
    /// Those in a folder that the caller has named, and which is therefore not skipped.
    pub fn in_named(folder: &Path) -> Self {
        let mut above: Vec<_> = folder.ancestors().collect();
        above.reverse();
        let enter = |rules: Self, folder| rules.with_files_of(folder);
        let mut rules = above.into_iter().fold(Self::default(), enter);
        let top = rules.repository.as_ref().map(|it| &*it.repository.top);
        for file in rules.for_searches.iter_mut().chain(&mut rules.gits) {
            *file = file.opened_for(folder, top).into();
        }
        rules
    }

    /// Those in `folder`, which lies directly in this one. `None` if it is skipped.
    pub fn inside(&self, folder: &Path) -> Option<Self> {
        let only_tracked = match verdict(&self.for_searches, folder, true) {
            Some(true) => return None,
            Some(false) => false,
            None => self.git_ignores(folder, true),
        };
        let rules = Self {
            only_tracked,
            ..self.clone()
        };
        (!only_tracked || self.tracks(folder)).then(|| rules.with_files_of(folder))
    }

    pub fn skip_file(&self, file: &Path) -> bool {
        verdict(&self.for_searches, file, false)
            .unwrap_or_else(|| self.git_ignores(file, false) && !self.tracks(file))
    }

    fn with_files_of(mut self, folder: &Path) -> Self {
        let add = |list: &mut Vec<_>, file: PathBuf, ignores_case| {
            let file = IgnoreFile::read(&file, folder, ignores_case);
            list.extend((!file.is_empty()).then(|| Arc::new(file)));
        };
        // No rule of an outer repository holds in an inner one.
        if let Some(repository) = Repository::of_work_tree(folder) {
            let ignores_case = repository.ignores_case();
            self.gits.clear();
            self.only_tracked = false;
            add(
                &mut self.gits,
                repository.common.join("info/exclude"),
                ignores_case,
            );
            let index = OnceLock::new();
            self.repository = Some(Arc::new(WorkTree {
                repository,
                ignores_case,
                index,
            }));
        }
        let ignores_case = self.repository.as_ref().is_some_and(|it| it.ignores_case);
        add(&mut self.gits, folder.join(".gitignore"), ignores_case);
        for name in SEARCH_FILES {
            add(&mut self.for_searches, folder.join(name), false);
        }
        self
    }

    fn git_ignores(&self, path: &Path, is_folder: bool) -> bool {
        self.only_tracked || verdict(&self.gits, path, is_folder) == Some(true)
    }

    /// Whether git tracks `path`, or anything beneath it.
    fn tracks(&self, path: &Path) -> bool {
        self.repository.as_deref().is_some_and(
            |WorkTree {
                 repository, index, ..
             }| {
                let index =
                    index.get_or_init(|| Index::read(CWD, &repository.own.join("index")).ok());
                let inner = path.strip_prefix(&repository.top).unwrap_or(path);
                index
                    .as_ref()
                    .is_some_and(|index| index.tracked(inner).next().is_some())
            },
        )
    }
}

fn verdict(files: &[Arc<IgnoreFile>], path: &Path, is_folder: bool) -> Option<bool> {
    files
        .iter()
        .rev()
        .find_map(|file| file.verdict(path, is_folder))
}
