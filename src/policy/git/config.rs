//! Follows git's config to the other files that git obeys: includes, hooks, and programs that it names.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gix_config::file::Metadata;

use super::read_text;
use super::repository::{OBEYED, Repository};
use crate::policy::account::Account;
use crate::policy::paths::Resolved;

/// Includes can go in a circle, and a run can write any number of them.
const MAX_FILES: usize = 64;

/// The last part, in lower case, of each key whose value is a command line.
const COMMAND_KEYS: &str = "askpass clean cmd command defaultkeycommand driver editor external fsmonitor gitproxy \
    helper packobjectshook pager path process program receivepack smudge sshcommand textconv uploadpack \
    alternaterefscommand difffilter tunnel sendmailcmd tocmd cccmd headercmd update";
/// In these sections, every value can be one.
const COMMAND_SECTIONS: [&str; 2] = ["alias", "pager"];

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
    /// The words of command lines that look like paths.
    programs: Vec<PathBuf>,
    /// `core.worktree`, by which a submodule's git folder leads to its files.
    work_tree: Option<PathBuf>,
}

impl UserConfig {
    pub fn read(account: &Account) -> Self {
        let home = account.home.path.clone();
        let usual =
            ["/etc/gitconfig".into(), home.join(".gitconfig"), account.config_folder.with_file_name("git/config")];
        let moved = ["GIT_CONFIG_SYSTEM", "GIT_CONFIG_GLOBAL"].into_iter().filter_map(std::env::var_os);
        let mut named = Named::default();
        for file in usual.into_iter().chain(moved.map(PathBuf::from)) {
            named.read(file, &home);
        }
        Self { home, named }
    }

    /// What git obeys wherever it runs.
    pub fn obeyed_everywhere(&self) -> Vec<PathBuf> {
        self.named.clone().into_paths(None)
    }

    /// What git obeys in `repository` besides, present or not.
    pub fn obeyed_in(&self, repository: &Repository) -> Vec<PathBuf> {
        let mut paths = repository.sensitive_paths();
        for worktree in fs::read_dir(repository.common.join("worktrees")).into_iter().flatten().flatten() {
            paths.extend(OBEYED.map(|name| worktree.path().join(name)));
        }
        for folder in repository.git_folders() {
            let mut named = Named { files: BTreeSet::new(), work_tree: None, ..self.named.clone() };
            named.folders.push(folder.join("hooks"));
            named.read(folder.join("config"), &self.home);
            named.read(folder.join("config.worktree"), &self.home);
            let top = match named.work_tree.take() {
                Some(tree) if folder != repository.common => Resolved::beneath(&folder, &tree).path,
                _ => repository.top.clone(),
            };
            if top != repository.top {
                paths.push(top.join(".git"));
            }
            paths.extend(named.into_paths(Some(&top)));
        }
        paths
    }
}

impl Named {
    fn read(&mut self, file: PathBuf, home: &Path) {
        if self.files.len() == MAX_FILES || !self.files.insert(file.clone()) {
            return;
        }
        let parse =
            |text: Vec<u8>| gix_config::File::from_bytes_no_includes(&text, Metadata::api(), Default::default()).ok();
        // Git itself refuses to run with a config that can't be parsed.
        let Some(config) = read_text(&file).and_then(parse) else { return };
        for section in config.sections() {
            let name = section.header().name().to_string().to_lowercase();
            for (key, value) in section.body() {
                let path = expand(&value, home);
                match (name.as_str(), key.to_lowercase().as_str()) {
                    _ if value.is_empty() => {}
                    ("include" | "includeif", "path") => self.read(file.with_file_name(path), home),
                    ("core", "hookspath") | ("init", "templatedir") => self.folders.push(path),
                    ("core", "worktree") => self.work_tree = Some(path),
                    (section, key) if is_command(section, key) => self.add_command(&value, home),
                    _ => {}
                }
            }
        }
    }

    fn add_command(&mut self, line: &[u8], home: &Path) {
        let words = shlex::bytes::split(line.strip_prefix(b"!").unwrap_or(line)).unwrap_or_default();
        let paths = words.iter().filter(|word| !word.starts_with(b"-") && word.iter().any(|byte| b"/.".contains(byte)));
        self.programs.extend(paths.map(|word| expand(word, home)));
    }

    /// With `top`, that includes the relative ones.
    fn into_paths(self, top: Option<&Path>) -> Vec<PathBuf> {
        let absolute = |path: PathBuf| match top {
            Some(top) => Some(top.join(path)),
            None => path.is_absolute().then_some(path),
        };
        let mut paths = Vec::from_iter(self.files);
        paths.extend(self.programs.into_iter().filter_map(absolute).filter(|program| !program.is_dir()));
        for folder in self.folders.into_iter().filter_map(absolute) {
            // A hook is often a link to a script that the project tracks.
            let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
            let links = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink()));
            paths.extend(links.map(|link| link.path()));
            // Husky's hooks are in `.husky/_`, and each runs its namesake in the folder above.
            match folder.parent() {
                Some(parent) if folder.ends_with("_") => paths.push(parent.to_owned()),
                _ => paths.push(folder),
            }
        }
        paths
    }
}

fn is_command(section: &str, key: &str) -> bool {
    let is_listed = COMMAND_KEYS.split_whitespace().any(|listed| listed == key);
    COMMAND_SECTIONS.contains(&section) || (is_listed && (section, key) != ("submodule", "path"))
}

fn expand(text: &[u8], home: &Path) -> PathBuf {
    let path = Path::new(OsStr::from_bytes(text));
    let rest = ["~", "$HOME", "${HOME}"].into_iter().find_map(|start| path.strip_prefix(start).ok());
    rest.map_or_else(|| path.to_owned(), |rest| home.join(rest))
}
