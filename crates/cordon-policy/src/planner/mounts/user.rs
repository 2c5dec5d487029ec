//! The user's own set-up: the programs on their `PATH`, copies of their settings, and their
//! account.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use cordon_sandbox::plan::{Access, MountKind, SETUP_FOLDER};
use nix::unistd::{Uid, User};
use rustix::fs::CWD;

use super::TreeBuilder;
use crate::host::{self, Memo};
use crate::paths::{Resolved, read_plain_file};
use crate::planner::planned::{QUIET_PROXY, STAND_INS};
use crate::planner::trust::Writable;
use crate::planner::user_config::Dotfiles;

/// Where Omarchy keeps the stubs that install a tool when it is first used.
const STUB_FOLDER: &str = ".local/bin";
/// Anything longer is no stub.
const STUB_BYTES: u64 = 4096;
const GIT_CREDENTIALS: [&str; 2] = [".git-credentials", ".config/git/credentials"];

impl TreeBuilder<'_> {
    /// Grants the folders on the `PATH` that lie beneath home, and git's hooks and templates.
    pub(super) fn grant_users_folders(
        &mut self,
        dotfiles: &Dotfiles,
        writable: &Writable,
        private: &[Resolved],
    ) {
        let home = &self.context.account().home;
        let is_in_home = |path: &Path| {
            path.starts_with(&home.path)
                || home.links.iter().any(|(link, _)| path.starts_with(link))
        };
        let on_path = self
            .context
            .settings
            .search_path
            .iter()
            .map(|folder| (folder, true));
        let of_git = dotfiles.git_grants.iter().map(|path| (path, false));
        for (path, only_in_home) in on_path.chain(of_git) {
            if path.is_relative()
                || (only_in_home && self.layout.access(path) == Some(Access::Read))
            {
                continue;
            }
            let target = Resolved::near(&home.path, path);
            // A link that a run makes in a project leads to no grant, so those need no guard.
            if only_in_home
                && (self.context.account().is_dot_path(path) || !target.links.is_empty())
            {
                self.users_folders.push(target.clone());
            }
            if only_in_home && self.layout.access(path).is_some() {
                continue;
            }
            let is_too_wide = home.path.starts_with(&target.path)
                || private.iter().any(|private| {
                    private.path.starts_with(&target.path) || target.path.starts_with(&private.path)
                });
            if is_too_wide || writable.holds_a_link_to(&target) {
                continue;
            }
            if only_in_home
                && !(target.is_folder() && (is_in_home(path) || is_in_home(&target.path)))
            {
                continue;
            }
            // An earlier `cordon run` can have had any project as its workspace, and have made a
            // link there.
            let is_beyond_projects = |(link, _): &(PathBuf, PathBuf)| {
                link.parent() == Some(&home.path)
                    || self.context.account().is_dot_path(link)
                    || home.links.iter().any(|(to_home, _)| to_home == link)
                    || link.starts_with("/run")
                    || link.starts_with("/nix")
            };
            if only_in_home && !target.links.iter().all(is_beyond_projects) {
                continue;
            }
            if writable.holds(&target.path) {
                // The profile decides whether it is in view.
                self.layout.link(&target.links);
            } else {
                // What can't be granted is a place such as /dev/null, of which a sandbox has its
                // own.
                let _ = self.grant(&target, Access::Read);
            }
        }
    }

    /// A copy of a file that the profile hides is left out.
    pub(super) fn place_copies(&mut self, dotfiles: &Dotfiles, home: &Path, hidden: &[Resolved]) {
        let is_hidden = |path: &Path| hidden.iter().any(|hidden| path.starts_with(&hidden.path));
        let usual = dotfiles
            .copies
            .iter()
            .map(|(place, copy)| (place.under(home), copy));
        let of_git = dotfiles
            .git_copies
            .iter()
            .map(|(place, copy)| (place.clone(), copy));
        for (place, copy) in usual.chain(of_git) {
            if !copy.source.as_deref().is_some_and(is_hidden) {
                self.place_file(&place, &copy.content);
                // The original may lie in a folder that is in view for its programs or hooks.
                if let Some(source) = copy
                    .source
                    .as_ref()
                    .filter(|source| self.is_in_view_for_runtime(source))
                {
                    self.cover(&Resolved::new(source), &copy.content);
                }
            }
        }
        for (file, content) in &dotfiles.covers {
            let is_in_cache = matches!(self.layout.covering(&file.path), Some((_, MountKind::Cache(cache))) if cache.host_copy.is_some());
            if is_in_cache || self.is_in_view_for_runtime(&file.path) {
                let cover = match file.is_folder() {
                    true => MountKind::Mask { folder: true },
                    false => MountKind::File(content.clone()),
                };
                self.layout.replace(&file.path, cover);
            }
        }
        // Git keeps them beside its config, and so perhaps in the folder of its hooks or templates.
        for name in GIT_CREDENTIALS
            .iter()
            .filter(|_| !dotfiles.git_grants.is_empty())
        {
            let file = Resolved::beneath(&self.context.account().home.path, Path::new(name));
            if self.is_in_view_for_runtime(&file.path) {
                self.layout.hide(&file);
            }
        }
        self.place_file(Path::new(QUIET_PROXY), include_bytes!("../quiet-proxy.cjs"));
    }

    pub(super) fn place_file(&mut self, place: &Path, content: &[u8]) {
        let place = self.layout.through_links(place);
        match self.layout.covering(&place) {
            // The profile names this very file, so the run gets it as it is.
            Some((mounted, _)) if *mounted == place => {}
            Some((_, kind)) if kind.is_scratch() => {
                self.layout.replace(
                    &place,
                    MountKind::Copy {
                        content: content.to_vec(),
                        executable: false,
                    },
                );
            }
            None | Some((_, MountKind::EmptyDir)) => self
                .layout
                .replace(&place, MountKind::File(content.to_vec())),
            Some((folder, _)) if self.is_in_view_for_runtime(&place) => {
                let file = Resolved::near(folder, &place);
                self.cover(&file, content);
            }
            Some(_) => {}
        }
    }

    fn is_in_view_for_runtime(&self, path: &Path) -> bool {
        self.layout.access(path) == Some(Access::Read)
            && !self.data.iter().any(|data| path.starts_with(data))
    }

    /// Puts other content in the place of a read-only file of the host's.
    pub(super) fn cover(&mut self, file: &Resolved, content: &[u8]) {
        if file.inode.is_some()
            && !file.is_folder()
            && self.layout.access(&file.path) == Some(Access::Read)
        {
            self.layout
                .replace(&file.path, MountKind::File(content.to_vec()));
        }
    }

    /// Java and ssh take the home folder from the account, and not from `$HOME`.
    pub(super) fn correct_account(&mut self, home: &Path) {
        let path = Path::new("/etc/passwd");
        let text = host::read(path)
            .ok()
            .and_then(|text| String::from_utf8(text).ok());
        if let Some((text, home)) = text.zip(home.to_str())
            && let Some(corrected) = with_home(&text, self.context.account().uid, home)
            && corrected != text
        {
            self.cover(&Resolved::new(path), corrected.as_bytes());
        }
    }

    /// The run's `PATH`: the user's in its order, and then the profile's additions.
    pub(super) fn search_path(&mut self, home: &Path) -> Vec<PathBuf> {
        let real_home = &self.context.account().home.path;
        let stub_folder = real_home.join(STUB_FOLDER);
        let mut path = Vec::new();
        let users = self
            .context
            .settings
            .search_path
            .iter()
            .map(|folder| (folder.clone(), true));
        let added = self
            .context
            .profile
            .env
            .path
            .iter()
            .flat_map(|spec| self.context.expand(spec));
        for (folder, is_users) in users
            .chain(added.map(|folder| (folder, false)))
            .collect::<Vec<_>>()
        {
            if path.contains(&folder) && !is_users {
                continue;
            }
            if folder == stub_folder && self.add_stand_ins(&folder) {
                path.push(STAND_INS.into());
            }
            // What runs have installed is beneath their `$HOME`, which may not be the real one.
            let own = folder
                .strip_prefix(real_home)
                .map(|rest| home.join(rest))
                .ok();
            let has_installs = |own: &PathBuf| {
                matches!(
                    self.layout.covering(&self.layout.through_links(own)),
                    Some((_, MountKind::Cache(_)))
                )
            };
            let own = own.filter(has_installs);
            path.extend(own.clone().filter(|own| *own != folder));
            if is_users || own.is_some_and(|own| own == folder) || host::is_folder(&folder) {
                path.push(folder);
            }
        }
        path
    }

    /// Returns whether `folder` has any stubs.
    fn add_stand_ins(&mut self, folder: &Path) -> bool {
        let names = stubs_in(folder);
        for name in names.iter() {
            let content = include_bytes!("../stub.sh").to_vec();
            self.layout.replace(
                &Path::new(STAND_INS).join(name),
                MountKind::Copy {
                    content,
                    executable: true,
                },
            );
        }
        !names.is_empty()
    }

    pub(super) fn add_setup_folder(&mut self) {
        let bytes = self.context.profile.limits.tmp_bytes();
        self.layout.remove_within(Path::new(SETUP_FOLDER), |_| true);
        self.layout
            .replace(Path::new(SETUP_FOLDER), MountKind::Setup { bytes });
    }
}

/// The names of the scripts in `folder` that have mise install a tool, and then run one of their
/// own name.
fn stubs_in(folder: &Path) -> Arc<[PathBuf]> {
    static MEMO: Memo<PathBuf, Arc<[PathBuf]>> = Memo::new();
    let is_stub = |script: &Path| {
        let text = String::from_utf8(read_plain_file(CWD, script, STUB_BYTES).ok()?).ok()?;
        let name = script.file_name()?.to_str()?;
        let mut words =
            text.split(|character: char| character.is_whitespace() || "\"'=".contains(character));
        Some(text.starts_with("#!") && text.contains("mise use") && words.any(|word| word == name))
    };
    let find = || {
        let entries = host::entries(&Resolved::new(folder).path);
        let scripts = entries
            .iter()
            .filter(|script| is_stub(script) == Some(true));
        scripts
            .filter_map(|script| script.file_name().map(PathBuf::from))
            .collect()
    };
    MEMO.get(folder.to_owned(), find).0
}

/// `passwd` with `home` as the home folder of `uid`. An account from a directory service is added,
/// since a run can't reach that service.
fn with_home(passwd: &str, uid: Uid, home: &str) -> Option<String> {
    if home.contains([':', '\n']) {
        return None;
    }
    let number = uid.to_string();
    let mut lines: Vec<Vec<&str>> = passwd
        .lines()
        .map(|line| line.split(':').collect())
        .collect();
    let mut added = String::new();
    match lines
        .iter_mut()
        .find(|fields| fields.len() == 7 && fields[2] == number)
    {
        Some(fields) => fields[5] = home,
        None => {
            let User {
                name, gid, shell, ..
            } = User::from_uid(uid).ok()??;
            added = format!("{name}:x:{uid}:{gid}::{home}:{}\n", shell.display());
        }
    }
    Some(
        lines
            .iter()
            .map(|fields| fields.join(":") + "\n")
            .chain([added])
            .collect(),
    )
}
