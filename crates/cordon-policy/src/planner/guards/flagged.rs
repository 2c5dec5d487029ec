//! The files that a program on the host may run or obey without being asked.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use crate::config::Account;
use crate::git::{Repository, Search, UserConfig};
use crate::host::{self, Memo};
use crate::paths::Resolved;

/// In lower case. A name stands for all that is beneath it too, and `*` for any text.
const NAMES: &str = "
    .claude .codex .grok .hermes .agents .cursor .cursorrules .gemini .windsurf .continue .aider*
    .mcp.json claude.md claude.local.md agents.md agents.override.md gemini.md opencode.json

    .envrc .envrc.* .env .env.* .direnv mise mise.toml mise.*.toml .mise .mise.toml .mise.*.toml
    mise-tasks .mise-tasks .tool-versions .miserc.toml miserc.toml .rtx.toml .rtx.*.toml
    .cargo rust-toolchain rust-toolchain.toml .npmrc .yarnrc .yarnrc.yml .pnpmfile.cjs

    .vscode *.code-workspace .idea .zed .helix .devcontainer .devcontainer.json .nvim.lua .nvimrc
    .exrc .lazy.lua .dir-locals.el

    .github .gitlab .gitlab-ci.yml .gitea .forgejo .circleci .buildkite .ci .travis.yml .drone.yml
    .woodpecker* jenkinsfile azure-pipelines.yml bitbucket-pipelines.yml

    .gitmodules .gitattributes .githooks .husky .pre-commit-config.yaml lefthook.* .lefthook*
";

/// What mise and direnv obey in every folder beneath the one that holds it: a folder, and the names
/// in that.
const ENVIRONMENT: [(&str, &str); 3] = [
    (
        "",
        ".mise.toml .mise.*.toml mise.toml mise.*.toml .miserc.toml .mise .mise-tasks mise-tasks .rtx.toml .rtx.*.toml \
         .tool-versions .envrc .envrc.* .direnv",
    ),
    (".config", "mise mise.toml mise.*.toml miserc.toml"),
    // A project may be called mise, so this folder does not count as a whole.
    ("mise", "config.toml config.*.toml conf.d tasks"),
];

/// Where a shell finds programs, beside cordon's own `PATH`, which under systemd is short.
const PROGRAM_FOLDERS: &str = "/usr/local/sbin /usr/local/bin /usr/sbin /usr/bin /sbin /bin \
    ~/.local/bin ~/.cargo/bin ~/.local/share/mise/shims";

/// Judges the paths of one workspace.
pub struct Flags {
    workspace: PathBuf,
    names: Names,
    git_config: UserConfig,
    program_folders: Vec<PathBuf>,
    /// What git obeys, with links followed, and those links.
    obeyed: HashSet<PathBuf>,
    /// The folders that a link named `bin` leads to.
    linked_bins: HashSet<PathBuf>,
    /// The folders that have been looked at for a repository and such a link.
    seen: HashSet<PathBuf>,
}

impl Flags {
    pub fn new(workspace: &Path, account: &Account) -> Self {
        let own_path = std::env::var_os("PATH").unwrap_or_default();
        let usual = PROGRAM_FOLDERS
            .split_whitespace()
            .map(|folder| account.absolute(folder, Path::new("/")));
        let folders = usual.chain(std::env::split_paths(&own_path));
        let mut flags = Self {
            workspace: workspace.to_owned(),
            names: Names::new(NAMES),
            git_config: UserConfig::read(&account.home.path, account.config_home()),
            program_folders: folders.filter(|folder| folder.is_absolute()).collect(),
            obeyed: HashSet::new(),
            linked_bins: HashSet::new(),
            seen: HashSet::new(),
        };
        flags.add_obeyed(flags.git_config.obeyed_everywhere());
        flags
    }

    /// Also knows the nested repositories, whose config can name a file anywhere in the workspace.
    pub fn with_nested(mut self) -> Self {
        // The search takes longer than most runs.
        static NESTED: Memo<PathBuf, Vec<Repository>> = Memo::new();
        let search = || {
            Search::default()
                .around(&self.workspace, &|_| true)
                .to_vec()
        };
        for repository in &NESTED.get(self.workspace.clone(), search).0 {
            self.add_obeyed(self.git_config.obeyed_in(repository));
        }
        self
    }

    /// `path` starts at the workspace.
    pub fn runs_on_host(&mut self, path: &Path) -> bool {
        let mut parts = path
            .iter()
            .map(|part| part.to_string_lossy().to_lowercase());
        let absolute = self.workspace.join(path);
        self.look_at_folders_above(&absolute);
        parts.any(|part| self.names.has(&part))
            || self.shadows_a_program(&absolute)
            || absolute
                .ancestors()
                .any(|place| self.obeyed.contains(place))
    }

    /// A shell that has the current folder's `bin/` on its `PATH` would run it in the place of the
    /// system's.
    fn shadows_a_program(&self, path: &Path) -> bool {
        let Some((folder, name)) = path.parent().zip(path.file_name()) else {
            return false;
        };
        let has_namesake = |other: &PathBuf| other != folder && host::is_file(&other.join(name));
        (folder.ends_with("bin") || self.linked_bins.contains(folder))
            && self.program_folders.iter().any(has_namesake)
    }

    fn look_at_folders_above(&mut self, path: &Path) {
        for folder in path.ancestors().skip(1) {
            // Then so are all above it.
            if !self.seen.insert(folder.to_owned()) {
                return;
            }
            let obeyed =
                Repository::at(folder).map(|repository| self.git_config.obeyed_in(&repository));
            self.add_obeyed(obeyed.unwrap_or_default());
            let bin = Resolved::beneath(folder, Path::new("bin"));
            self.linked_bins
                .extend((!bin.links.is_empty()).then_some(bin.path));
        }
    }

    fn add_obeyed(&mut self, paths: Vec<PathBuf>) {
        for Resolved { path, links, .. } in paths.iter().map(|path| Resolved::new(path)) {
            self.obeyed
                .extend(links.into_iter().map(|(link, _)| link).chain([path]));
        }
    }
}

/// The files and folders of mise and direnv that `root` holds.
pub fn environment_files(root: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for (folder, names) in ENVIRONMENT {
        let folder = root.join(folder);
        let entries = host::list(&folder, &host::Names::All).unwrap_or_default();
        let names = Names::new(names);
        let listed = entries
            .iter()
            .filter(|(name, _)| names.has(&name.to_string_lossy()));
        found.extend(listed.map(|(name, _)| folder.join(name)));
    }
    found
}

/// The start of each name, and its end if a `*` stands between them.
struct Names(Vec<(&'static str, Option<&'static str>)>);

impl Names {
    fn new(list: &'static str) -> Self {
        let split = |name: &'static str| {
            name.split_once('*')
                .map_or((name, None), |(start, end)| (start, Some(end)))
        };
        Self(list.split_ascii_whitespace().map(split).collect())
    }

    fn has(&self, name: &str) -> bool {
        self.0.iter().any(|(start, end)| match end {
            Some(end) => name
                .strip_prefix(start)
                .is_some_and(|rest| rest.ends_with(end)),
            None => name == *start,
        })
    }
}
