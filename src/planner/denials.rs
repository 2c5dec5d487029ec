//! Reads a run's error output for failures that the sandbox has caused.
//!
//! It consults only the plan. So a denial says nothing of whether a path exists on the host.

use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Planned;
use super::context::PlanContext;
use super::guards::Rule;
use crate::config::allow_command;
use crate::plan::{Access, MountKind, Plan};
use crate::wire::{Denial, DenialKind};

const MAX_DENIALS: usize = 8;
const ABSENT: [&str; 5] = [
    "does not exist",
    "no such file or directory",
    "enoent",
    "directory nonexistent",
    ": not found",
];
const READ_ONLY: [&str; 3] = ["resource busy", "read-only file system", "erofs"];
const FORBIDDEN: [&str; 2] = ["permission denied", "eacces"];
const REFUSED: [&str; 4] = [
    "connection refused",
    "econnrefused",
    "failed to connect",
    "couldn't connect",
];

pub struct DenialDetector {
    plan: Arc<Plan>,
    workspace: PathBuf,
    cwd: PathBuf,
    git_folder: Option<PathBuf>,
    home: PathBuf,
    profile: String,
    is_review: bool,
    published: Vec<NonZeroU16>,
    /// The files of mise and direnv that are protected without a rule.
    environment_files: Vec<PathBuf>,
}

impl DenialDetector {
    pub fn new(context: &PlanContext, planned: &Planned) -> Self {
        let profile = &context.profile;
        Self {
            plan: Arc::clone(&planned.plan),
            workspace: context.workspace.path.clone(),
            cwd: context.workspace.cwd.clone(),
            git_folder: context.workspace.git_folder().map(Path::to_owned),
            home: planned.home.clone(),
            profile: profile.name.clone(),
            is_review: context.view.is_some(),
            published: profile.network.publish.clone(),
            environment_files: planned
                .guards
                .all
                .iter()
                .filter(|guard| matches!(guard.rule, Rule::Environment))
                .map(|guard| guard.target.path.clone())
                .collect(),
        }
    }

    pub fn denials(&self, errors: &str) -> Vec<Denial> {
        let mut denials: Vec<Denial> = Vec::new();
        for denial in errors
            .lines()
            .filter_map(|line| self.read(line))
            .chain(self.loopback(errors))
        {
            if denials.len() < MAX_DENIALS
                && denials
                    .iter()
                    .all(|earlier| earlier.target != denial.target)
            {
                denials.push(denial);
            }
        }
        denials
    }

    /// A connection to the run's own loopback never meets the proxy, which would have named it.
    fn loopback(&self, errors: &str) -> Vec<Denial> {
        let lower = errors.to_ascii_lowercase();
        if !REFUSED.iter().any(|phrase| lower.contains(phrase)) {
            return Vec::new();
        }
        let mentions = ["127.0.0.1", "localhost"]
            .into_iter()
            .flat_map(|host| lower.split(host).skip(1));
        let ports = mentions.filter_map(|rest| {
            let digits = [":", " port ", "', port="]
                .into_iter()
                .find_map(|before| rest.strip_prefix(before))?;
            digits
                .split(|character: char| !character.is_ascii_digit())
                .next()?
                .parse::<NonZeroU16>()
                .ok()
        });
        let addresses = ports.map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port.get())));
        let denial = |address| {
            if self
                .published
                .iter()
                .any(|port| port.get() == SocketAddr::port(&address))
            {
                return Denial::new(
                    DenialKind::Publish,
                    address,
                    format_args!("no run of this workspace listens on {address} yet"),
                );
            }
            let command = allow_command(&self.profile, address);
            let hint = format!(
                "{address} is the run's own. If the host's was meant, the operator can run `{command}`"
            );
            Denial::new(DenialKind::Network, address, hint)
        };
        addresses
            .filter(|address| {
                self.plan
                    .listeners
                    .iter()
                    .all(|listener| listener.address != *address)
            })
            .map(denial)
            .collect()
    }

    fn read(&self, line: &str) -> Option<Denial> {
        let lower = line.to_ascii_lowercase();
        let says = |phrases: &[&str]| phrases.iter().any(|phrase| lower.contains(phrase));
        if lower.contains("config") && lower.contains(".git/") && says(&READ_ONLY) {
            let hint = "git could not save a setting, whatever its exit code: .git/config is read-only in every profile, \
                        since git on the host obeys it. Pass the setting with `git -c KEY=VALUE`, or have the operator \
                        run that git command on the host";
            return Some(Denial::new(DenialKind::Write, ".git/config", hint));
        }
        if let Some(host) = lower
            .strip_prefix("ssh: could not resolve hostname ")
            .and_then(|rest| rest.split(':').next())
        {
            let hint = format!(
                "SSH can't leave a sandbox. For git, the operator can add `\"https://{host}/OWNER/NAME\" = \"SECRET\"` under [git.remotes] in the profile {}",
                self.profile
            );
            return Some(Denial::new(DenialKind::Git, host, hint));
        }
        if self.is_review && says(&["cross-device link", "exdev"]) {
            let hint = "under review, an existing folder is renamed as if to another disk; use `mv OLD NEW`, which \
                        copes with that, and then `git add -A`";
            return Some(Denial::new(DenialKind::Rename, "folder", hint));
        }
        let absent = says(&ABSENT);
        let read_only = says(&READ_ONLY);
        let forbidden = says(&FORBIDDEN);
        // The command may have left its folder, so that a relative path means another than it seems to.
        let path = (absent || read_only || forbidden)
            .then(|| last_path(line))?
            .filter(|path| !absent || path.starts_with('/'))?;
        let path = self.plan.follow(&self.cwd.join(path), |_| None);

        let (kind, hint) = match self.plan.covering(&path).map(|mount| &mount.kind) {
            Some(MountKind::Mask { .. }) if forbidden => (
                DenialKind::Read,
                format!(
                    "is hidden; the operator can take it out of `hide` {}",
                    self.section()
                ),
            ),
            None | Some(MountKind::Host(_, Access::Read) | MountKind::Passage) if read_only => (
                DenialKind::Write,
                format!("is read-only; {}", self.how_to_write(&path)),
            ),
            None | Some(MountKind::Scratch { .. } | MountKind::Passage)
                if absent && !self.plan.leads_on(&path) =>
            {
                (
                    DenialKind::Read,
                    format!(
                        "is outside this run's view. If the host has it, {} (or likewise `write`)",
                        self.how_to("read", &path)
                    ),
                )
            }
            _ => return None,
        };
        Some(Denial::new(
            kind,
            path.display(),
            format_args!("{} {hint}", path.display()),
        ))
    }

    fn how_to_write(&self, path: &Path) -> String {
        let in_workspace = path.starts_with(&self.workspace);
        let is_gits = path == self.workspace.join(".git")
            || self
                .git_folder
                .iter()
                .any(|folder| path.starts_with(folder));
        if self
            .environment_files
            .iter()
            .any(|file| path.starts_with(file))
        {
            "mise or direnv on the host obeys it in every project, so only the operator can change it, there".into()
        } else if is_gits && self.writes_workspace() {
            "git on the host obeys it, so only the operator can change it, there".into()
        } else if in_workspace && self.writes_workspace() {
            format!(
                "the operator can take it out of `protect` {}",
                self.section()
            )
        } else if self.is_review {
            "a review run writes only its workspace, so run this without `review`".into()
        } else {
            // What is to be created can't be granted, but its folder can.
            self.how_to(
                "write",
                path.parent()
                    .filter(|folder| !self.home.starts_with(folder))
                    .unwrap_or(path),
            )
        }
    }

    fn writes_workspace(&self) -> bool {
        self.is_review || self.plan.access(&self.workspace) == Some(Access::Write)
    }

    fn how_to(&self, key: &str, path: &Path) -> String {
        let text = path.to_string_lossy();
        let setting = toml::Value::from(&*text);
        let word = shlex::try_quote(&text).unwrap_or_default();
        format!(
            "the operator can add `{key} = [{setting}]` {}, or pass --{key} {word}",
            self.section()
        )
    }

    fn section(&self) -> String {
        format!("under [files] in the profile {}", self.profile)
    }
}

/// Messages begin with the program's own path and end with the one that failed, quoted or before a colon.
fn last_path(line: &str) -> Option<&str> {
    let quoted = line.split(['\'', '"', '`', '‘', '’']).skip(1).step_by(2);
    if let Some((_, rest)) = line.rsplit_once("n't ") {
        return last_path(rest);
    }
    let before_colon = || {
        let fields = line
            .rsplit(": ")
            .map(|field| field.trim().split(" (os error").next().unwrap_or_default());
        let mut words = fields.filter_map(|field| {
            if field.starts_with('/') {
                Some(field)
            } else {
                field.rsplit(' ').next()
            }
        });
        words.find(|word| word.contains('/')).filter(|word| {
            !line.starts_with(&format!("{word}: ")) || line.matches(": ").count() == 1
        })
    };
    quoted
        .filter(|text| !text.is_empty())
        .last()
        .or_else(before_colon)
        .filter(|path| !path.contains("://") && path.len() < 1024)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_path_that_failed_is_found_in_the_messages_of_common_programs() {
        for line in [
            "cat: /a/b c: No such file or directory",
            "touch: cannot touch '/a/b c': Read-only file system",
            "mkdir: cannot create directory ‘/a/b c’: Read-only file system",
            "/bin/bash: line 1: /a/b c: No such file or directory",
            "/usr/bin/python3: can't open file '/a/b c': [Errno 2] No such file or directory",
            "FileNotFoundError: [Errno 2] No such file or directory: '/a/b c'",
            "Error: EROFS: read-only file system, open '/a/b c'",
            "cp: cannot copy 'x' to '/a/b c': Read-only file system",
        ] {
            assert_eq!(last_path(line), Some("/a/b c"), "{line}");
        }
        assert_eq!(
            last_path("sh: 1: cannot create ../b: Read-only file system"),
            Some("../b")
        );
        assert_eq!(last_path("/bin/sh: 1: nonesuch: not found"), None);
    }
}
