//! Reads a run's error output for failures that the sandbox has caused.
//!
//! It goes by the plan. So a denial says nothing of whether a file exists on the host.

use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cordon_sandbox::plan::{Access, MountKind};

use super::hints::Hints;
use crate::api::{Denial, DenialKind};
use crate::config::is_reserved;
use crate::git::Repository;
use crate::host;
use crate::paths::without_dots;
use crate::planner::context::PlanContext;
use crate::planner::planned::Planned;

const MAX_DENIALS: usize = 8;
const ABSENT: [&str; 6] = [
    "does not exist",
    "no such file",
    "can't cd to",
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

/// What debuggers and sanitizers say beside the word `ptrace`.
const NOT_TRACED: [&str; 4] = [
    "not permitted",
    "could not trace",
    "failed",
    "does not work under",
];

#[derive(Clone)]
pub struct DenialDetector {
    pub context: Arc<PlanContext>,
    pub planned: Arc<Planned>,
}

impl DenialDetector {
    pub fn denials(&self, errors: &str) -> Vec<Denial> {
        let mut denials: Vec<Denial> = Vec::new();
        for denial in errors
            .lines()
            .filter_map(|line| self.read(line))
            .chain(self.loopback(errors))
            .chain(self.git_folder(errors))
        {
            if denials.len() < MAX_DENIALS
                && denials
                    .iter()
                    .all(|earlier| earlier.target != denial.target)
            {
                denials.push(denial);
            }
        }
        super::facilities::explain(errors, &mut denials);
        super::packages::explain(&self.context, errors, &mut denials);
        denials
    }

    /// Git does not always say which folder it has missed, but the `.git` of the work tree does.
    fn git_folder(&self, errors: &str) -> Option<Denial> {
        errors.contains("not a git repository").then_some(())?;
        let plan = &self.planned.plan;
        let mut tops = self
            .context
            .workspace
            .cwd
            .ancestors()
            .take_while(|folder| !self.context.account().home.path.starts_with(folder));
        let (top, folder) = tops.find_map(|top| Some((top, Repository::named_in(top)?)))?;
        // A linked worktree needs its whole repository.
        let folder = folder
            .ancestors()
            .nth(2)
            .filter(|_| {
                folder
                    .parent()
                    .is_some_and(|above| above.ends_with("worktrees"))
            })
            .unwrap_or(&folder);
        if plan.access(folder).is_some() {
            return None;
        }
        let mut hint = format!(
            "git keeps this work tree's data in {}, which is outside this run's view; {}",
            folder.display(),
            self.hints().how_to("write", folder)
        );
        if plan.access(top).is_none() {
            hint += &format!("; the run must also start in {}", top.display());
        }
        Some(Denial::new(DenialKind::Read, folder.display(), hint))
    }

    /// Whether `path` goes up, and into a folder that the caller could list anyway.
    fn names_neighbour(&self, path: &str) -> bool {
        let ups = path.split('/').take_while(|part| *part == "..").count();
        let start = PathBuf::from_iter(path.split('/').take(ups + 1));
        let folder = without_dots(&self.context.workspace.cwd.join(start));
        let is_callers = self.context.takes_flags || self.context.is_in_a_root(&folder);
        // The project's own folder of that name is the likelier one.
        let has_own = |name| host::is_folder(&self.context.workspace.cwd.join(name));
        ups > 0
            && is_callers
            && !folder.file_name().is_some_and(has_own)
            && host::is_folder(&folder)
    }

    fn hints(&self) -> Hints<'_> {
        Hints {
            context: &self.context,
            planned: &self.planned,
        }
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
                .context
                .profile
                .network
                .publish
                .iter()
                .any(|port| port.get() == SocketAddr::port(&address))
            {
                return Denial::new(
                    DenialKind::Network,
                    address,
                    format_args!("no run of this workspace listens on {address} yet"),
                );
            }
            let commands = self.context.allow_scope().commands(address);
            let service = if self.context.takes_flags {
                ""
            } else {
                " A server that later calls are to reach must be started by exec with service: true."
            };
            let hint = format!(
                "{address} is the run's own.{service} If a server on the host itself was meant, \
                 the operator can run {commands}"
            );
            Denial::new(DenialKind::Network, address, hint)
        };
        addresses
            .filter(|address| {
                self.planned
                    .plan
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
        let PlanContext {
            profile,
            workspace,
            view,
            ..
        } = &*self.context;
        let plan = &self.planned.plan;
        let is_about_tracing = (lower.contains("ptrace") && says(&NOT_TRACED))
            || says(&[
                "could not trace the inferior",
                "leaksanitizer has encountered a fatal error",
            ]);
        if is_about_tracing && !plan.allow_ptrace {
            let hint = format!(
                "debuggers and AddressSanitizer's leak check need ptrace; the operator can add \
                 `allow = [\"ptrace\"]` under [syscalls] in the profile {}",
                profile.name
            );
            return Some(Denial::new(DenialKind::Syscall, "ptrace", hint));
        }
        if let Some((_, folder)) = line
            .split_once("alternate object path: ")
            .or(line.split_once("error: object directory "))
        {
            let folder = folder
                .split(" does not exist")
                .next()
                .map(Path::new)
                .filter(|folder| folder.is_absolute())?;
            let folder = without_dots(folder);
            let hint = format!("{} {}", folder.display(), self.hints().for_absent(&folder));
            return plan
                .access(&folder)
                .is_none()
                .then(|| Denial::new(DenialKind::Read, folder.display(), hint));
        }
        if let Some((host, _)) = lower
            .strip_prefix("ssh: connect to host ")
            .and_then(|rest| rest.split_once(" port 22: "))
        {
            let hint = format!(
                "a run has none of your SSH keys. For git, the operator can add `\"https://{host}/OWNER/NAME\" = \"SECRET\"` under [git.remotes] in the profile {}",
                profile.name
            );
            return Some(Denial::new(DenialKind::Git, host, hint));
        }
        if view.is_some() && says(&["cross-device link", "exdev"]) {
            let hint = "under review, a folder that holds large ignored files is renamed as if to \
                        another disk; use `mv OLD NEW`, which copes with that, and then `git add -A`";
            return Some(Denial::new(DenialKind::Rename, "folder", hint));
        }
        let absent = says(&ABSENT);
        let read_only = says(&READ_ONLY);
        let forbidden = says(&FORBIDDEN);
        // The command may have left its folder, so that a relative path means another than it seems
        // to. One that names a neighbouring project hardly does.
        let path = (absent || read_only || forbidden)
            .then(|| last_path(line))?
            .filter(|path| !absent || path.starts_with('/') || self.names_neighbour(path))?;
        let path = plan.follow(&workspace.cwd.join(path), |_| None);

        let (kind, hint) = match plan.covering(&path).map(|mount| &mount.kind) {
            Some(MountKind::Mask { .. }) if forbidden => {
                (DenialKind::Read, self.hints().for_hidden(&path))
            }
            None
            | Some(
                MountKind::Host(_, Access::Read)
                | MountKind::Layered { .. }
                | MountKind::Pin(_)
                | MountKind::EmptyDir
                | MountKind::Redirect(_),
            ) if read_only => (DenialKind::Write, self.hints().for_read_only(&path)),
            None | Some(MountKind::Scratch { .. } | MountKind::EmptyDir)
                if absent && !plan.leads_on(&path) =>
            {
                (DenialKind::Read, self.hints().for_absent(&path))
            }
            _ if absent
                && path.starts_with("/dev")
                && is_reserved(&path)
                && !path.starts_with("/dev/fd") =>
            {
                let hint = "is no device that a run has, and none can be granted";
                (DenialKind::Host, hint.into())
            }
            _ => return None,
        };
        Some(Denial::new(
            kind,
            path.display(),
            format_args!("{} {hint}", path.display()),
        ))
    }
}

/// Messages begin with the program's own path and end with the one that failed, quoted or before a
/// colon.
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
