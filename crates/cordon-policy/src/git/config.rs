//! Follows git's config to the other files that git obeys: includes, hooks, and programs that it
//! names.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::unistd::User;

use super::armed::command_in;
use super::carry_back::is_sparse_checkout;
use super::entries::{Entry, Key};
use super::read_text;
use super::repository::{OBEYED, Repository};
use crate::host;
use crate::paths::Resolved;

/// Includes can go in a circle, and a run can write any number of them.
const MAX_FILES: usize = 64;

/// Before a path, it lets the file be absent.
pub const OPTIONAL: &[u8] = b":(optional)";

/// The steps of a rebase that is under way. `git rebase --continue` runs those that say `exec`.
const REBASE_STEPS: &str = "rebase-merge/git-rebase-todo";

/// The system's and the user's git config, which hold in every repository.
pub struct UserConfig {
    home: PathBuf,
    named: Named,
}

/// What some config files name. A relative path starts at the top of the work tree.
#[derive(Clone, Default)]
struct Named {
    /// The files themselves, and all that they include under any condition. They need not exist.
    files: BTreeSet<PathBuf>,
    /// Folders of hooks, and of templates for them.
    folders: Vec<PathBuf>,
    /// The words of command lines. Each may be the path of a script.
    programs: BTreeSet<PathBuf>,
    /// `core.worktree`, by which a submodule's git folder leads to its files.
    work_tree: Option<PathBuf>,
    /// `core.excludesFile`, unless it is set only under a condition.
    excludes: Option<PathBuf>,
    /// The keys that define a remote, a submodule or a hook.
    definitions: Vec<Key>,
}

impl UserConfig {
    /// `config_home` is `~/.config`, or where `XDG_CONFIG_HOME` has moved it.
    pub fn read(home: &Path, config_home: &Path) -> Self {
        let home = home.to_owned();
        let usual = [
            "/etc/gitconfig".into(),
            config_home.join("git/config"),
            home.join(".gitconfig"),
        ];
        let moved = ["GIT_CONFIG_SYSTEM", "GIT_CONFIG_GLOBAL"]
            .into_iter()
            .filter_map(std::env::var_os);
        let mut named = Named {
            excludes: Some(config_home.join("git/ignore")),
            ..Named::default()
        };
        for file in usual.into_iter().chain(moved.map(PathBuf::from)) {
            named.read(file, &home);
        }
        Self { home, named }
    }

    /// The user's own list of files to ignore in `repository`.
    pub fn excludes_file_with(&self, repository: &Repository) -> Option<PathBuf> {
        let named = self
            .named
            .clone()
            .with(&repository.common.join("config"), &self.home);
        Some(repository.top.join(named.excludes?))
    }

    /// The keys of remotes, submodules and hooks, here and in `config` with all that it includes.
    pub fn definitions_with(&self, config: &Path) -> Vec<Key> {
        self.named.clone().with(config, &self.home).definitions
    }

    /// `config`, the `config.worktree` beside it, and all that they include, present or not.
    pub fn files_of(config: &Path, home: &Path) -> BTreeSet<PathBuf> {
        Named::default().with(config, home).files
    }

    /// What git obeys wherever it runs.
    pub fn obeyed_everywhere(&self) -> Vec<PathBuf> {
        let mut obeyed = Vec::new();
        self.named.clone().add_to(&mut obeyed, None);
        obeyed
    }

    /// What git obeys in `repository` besides, present or not.
    pub fn obeyed_in(&self, repository: &Repository) -> Vec<PathBuf> {
        let mut obeyed = Vec::new();
        let mut paths = repository.sensitive_paths();
        for worktree in host::entries(&repository.common.join("worktrees")) {
            paths.extend(OBEYED.map(|name| worktree.join(name)));
        }
        for folder in repository.git_folders() {
            let mut named = Named {
                files: BTreeSet::new(),
                work_tree: None,
                ..self.named.clone()
            };
            named.folders.push(folder.join("hooks"));
            paths.push(folder.join(REBASE_STEPS));
            named.read(folder.join("config"), &self.home);
            named.read(folder.join("config.worktree"), &self.home);
            let top = match named.work_tree.take() {
                Some(tree) if folder != repository.common => Resolved::beneath(&folder, &tree).path,
                _ => repository.top.clone(),
            };
            if top != repository.top {
                paths.push(top.join(".git"));
            }
            named.add_to(&mut obeyed, Some(&top));
        }
        obeyed.extend(paths);
        obeyed
    }
}

impl Named {
    fn with(mut self, config: &Path, home: &Path) -> Self {
        self.read(config.to_owned(), home);
        self.read(config.with_file_name("config.worktree"), home);
        self
    }

    fn read(&mut self, file: PathBuf, home: &Path) {
        if self.files.len() == MAX_FILES || !self.files.insert(file.clone()) {
            return;
        }
        // Git itself refuses to run with a config that can't be parsed.
        let entries = read_text(&file).and_then(|text| Entry::parse_all(&text));
        for entry in entries.into_iter().flatten() {
            let value = entry.text();
            let path = expand_path(value, home);
            if matches!(entry.key.section.as_str(), "remote" | "submodule" | "hook") {
                self.definitions.push(entry.key.clone());
            }
            match entry.key.parts() {
                _ if value.is_empty() => {}
                ("include", "path") => self.read(file.with_file_name(path), home),
                ("includeif", "path") => {
                    let unconditional = self.excludes.take();
                    self.read(file.with_file_name(path), home);
                    self.excludes = unconditional;
                }
                ("core", "hookspath") | ("init", "templatedir") => self.folders.push(path),
                ("core", "worktree") => self.work_tree = Some(path),
                ("core", "excludesfile") => self.excludes = Some(path),
                _ => command_in(&entry)
                    .into_iter()
                    .for_each(|line| self.add_command(line, home)),
            }
        }
    }

    fn add_command(&mut self, line: &[u8], home: &Path) {
        let line = line.strip_prefix(b"!").unwrap_or(line);
        // Quotes can hold a path with a space in it, or a whole script. So the line is split both
        // ways.
        let quoted = shlex::bytes::split(line).unwrap_or_default();
        let bare = line.split(|byte| byte.is_ascii_whitespace() || b";&|()<>`'\"".contains(byte));
        for word in quoted
            .iter()
            .map(Vec::as_slice)
            .chain(bare)
            .filter(|word| !word.is_empty())
        {
            self.programs.insert(expand_word(word, home));
            // What follows `$(git rev-parse --show-toplevel)` starts with a slash, but at the top
            // of the work tree.
            self.programs
                .extend(word.strip_prefix(b"/").map(|rest| expand_word(rest, home)));
        }
    }

    /// With `top`, that includes the relative ones.
    fn add_to(self, paths: &mut Vec<PathBuf>, top: Option<&Path>) {
        let absolute = |path: PathBuf| match top {
            Some(top) => Some(top.join(path)),
            None => path.is_absolute().then_some(path),
        };
        paths.extend(self.files);
        for word in self.programs {
            // A word such as `sh` counts only if there is a file of that name.
            let has_folder = word.components().nth(1).is_some();
            let counts =
                |path: &PathBuf| host::is_file(path) || (has_folder && !host::is_folder(path));
            paths.extend(absolute(word).filter(counts));
        }
        for folder in self.folders.into_iter().filter_map(absolute) {
            // A hook is often a link to a script that the project tracks.
            let entries = host::list(&folder, &host::Names::All).unwrap_or_default();
            let links = entries.iter().filter(|(_, kind)| kind.is_symlink());
            paths.extend(links.map(|(name, _)| folder.join(name)));
            // Husky's hooks are in `.husky/_`, and each runs its namesake in the folder above.
            match folder.parent() {
                Some(parent) if folder.ends_with("_") => paths.push(parent.to_owned()),
                _ => paths.push(folder),
            }
        }
    }
}

/// A path in a config, as git reads it. A relative one stays so.
pub fn expand_path(text: &[u8], home: &Path) -> PathBuf {
    let path = Path::new(OsStr::from_bytes(
        text.strip_prefix(OPTIONAL).unwrap_or(text),
    ));
    let mut parts = path.iter();
    let start = match parts.next().and_then(OsStr::to_str) {
        Some("~") => Some(home.to_owned()),
        Some("%(prefix)") => Some(install_prefix()),
        Some(first) => first
            .strip_prefix('~')
            .and_then(|name| Some(User::from_name(name).ok()??.dir)),
        None => None,
    };
    start.map_or_else(|| path.to_owned(), |start| start.join(parts.as_path()))
}

/// The folder that holds `bin/git`.
fn install_prefix() -> PathBuf {
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let mut programs = std::env::split_paths(&search_path).map(|folder| folder.join("git"));
    let git = programs.find(|git| git.is_absolute() && host::is_file(git));
    let git = git.map_or("/usr/bin/git".into(), |git| Resolved::new(&git).path);
    git.ancestors().nth(2).unwrap_or(&git).to_owned()
}

/// A word of a command line, which a shell may expand.
fn expand_word(word: &[u8], home: &Path) -> PathBuf {
    let path = expand_path(word, home);
    let mut variables = ["$HOME", "${HOME}"].into_iter();
    let rest = variables.find_map(|start| path.strip_prefix(start).ok());
    rest.map_or_else(|| path.clone(), |rest| home.join(rest))
}

/// Whether git would run nothing from `path` as it is now, though it could.
pub fn is_harmless(path: &Path) -> bool {
    if path.ends_with("config.worktree") {
        let entries = read_text(path)
            .and_then(|text| Entry::parse_all(&text))
            .unwrap_or_default();
        let is_sparse = |entry: &Entry| {
            is_sparse_checkout(&entry.key) || entry.key.parts() == ("index", "sparse")
        };
        return !entries.is_empty() && entries.iter().all(is_sparse);
    }
    let runs_command = |line: &[u8]| {
        let mut words = line
            .split(u8::is_ascii_whitespace)
            .filter(|word| !word.is_empty());
        matches!(words.next(), Some(b"exec" | b"x"))
    };
    path.ends_with(REBASE_STEPS)
        && !read_text(path)
            .unwrap_or_default()
            .split(|byte| *byte == b'\n')
            .any(runs_command)
}
