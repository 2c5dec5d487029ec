//! Which paths git's ignore files match. Those of the view count, so a run can add to them.

use std::collections::{HashMap, HashSet};
use std::io::Read;
use std::path::{Path, PathBuf};

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::tree::Tree;
use crate::git::read_text;

const MAX_FILE_BYTES: u64 = 1 << 20;

pub struct Patterns<'a> {
    upper: &'a Tree,
    lower: &'a Tree,
    /// The repository's `info/exclude`, then the user's own file.
    fallbacks: [Gitignore; 2],
    /// Each folder's `.gitignore`. `None` if the folder is itself ignored, which nothing in it can
    /// undo.
    folders: HashMap<PathBuf, Option<Gitignore>>,
    submodules: HashSet<PathBuf>,
}

impl<'a> Patterns<'a> {
    pub fn new(upper: &'a Tree, lower: &'a Tree, git_folder: &Path, users: Option<&Path>) -> Self {
        let users = users.and_then(read_text).unwrap_or_default();
        let exclude = Tree::open(git_folder).map_or(Gitignore::empty(), |git| {
            parse(&git, Path::new("info/exclude"))
        });
        Self {
            upper,
            lower,
            fallbacks: [exclude, compile(&users)],
            folders: HashMap::new(),
            submodules: HashSet::new(),
        }
    }

    pub fn matches(&mut self, path: &Path, is_folder: bool) -> bool {
        let Some(parent) = path.parent() else {
            return false;
        };
        if !self.folders.contains_key(parent) {
            let file = parent.join(".gitignore");
            let layer = if self.upper.metadata(&file).is_ok_and(|own| own.is_some()) {
                self.upper
            } else {
                self.lower
            };
            let patterns = (!self.matches(parent, true)).then(|| parse(layer, &file));
            if self
                .lower
                .metadata(&parent.join(".git"))
                .is_ok_and(|found| found.is_some())
            {
                self.submodules.insert(parent.to_owned());
            }
            self.folders.insert(parent.to_owned(), patterns);
        }
        let mut verdicts = Vec::new();
        for folder in parent.ancestors() {
            let Some(Some(patterns)) = self.folders.get(folder) else {
                return true;
            };
            verdicts.push(patterns.matched(path.strip_prefix(folder).unwrap_or(path), is_folder));
            // The patterns above a submodule don't reach into it.
            if self.submodules.contains(folder) {
                break;
            }
        }
        verdicts.extend(
            self.fallbacks
                .iter()
                .map(|patterns| patterns.matched(path, is_folder)),
        );
        verdicts
            .iter()
            .find(|verdict| !verdict.is_none())
            .is_some_and(|verdict| verdict.is_ignore())
    }
}

/// A file that can't be read matches nothing, and neither does a bad line.
fn parse(tree: &Tree, path: &Path) -> Gitignore {
    let mut bytes = Vec::new();

    let _ = tree
        .file(path)
        .and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes));
    compile(&bytes)
}

fn compile(bytes: &[u8]) -> Gitignore {
    let mut builder = GitignoreBuilder::new("");
    for line in String::from_utf8_lossy(bytes)
        .trim_start_matches('\u{feff}')
        .lines()
    {
        // For git, braces are plain characters.
        let _ = builder.add_line(None, &line.replace('{', "[{]").replace('}', "[}]"));
    }
    builder.build().unwrap_or_else(|_| Gitignore::empty())
}
