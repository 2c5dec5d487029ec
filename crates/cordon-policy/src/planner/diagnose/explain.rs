//! Says whether a run could do something. The plan decides, and the profile is searched only for
//! the rule to name.

use std::path::{Path, PathBuf};

use cordon_sandbox::plan::{Access, DEVICES, Mount, MountKind};
use rustix::fs::{Access as Permission, access};
use serde::Serialize;

use crate::config::{Host, HostRule, PathSpec, Target, is_public};
use crate::host;
use crate::paths::Resolved;
use crate::planner::Planned;
use crate::planner::context::PlanContext;

#[derive(Serialize)]
pub struct Explanation {
    pub allowed: bool,
    /// With links followed as they would be inside.
    pub target: String,
    pub rule: String,
    /// The file or project that has the rule, if any has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
}

impl PlanContext {
    pub fn explain_path(&self, planned: &Planned, path: &Path, wanted: Access) -> Explanation {
        let path = planned.plan.follow(path, |link| host::read_link(link).ok());
        let (allowed, rule) = self.judge(planned, &path, wanted);
        Explanation {
            allowed,
            target: path.to_string_lossy().into_owned(),
            source: self.source_of(&rule),
            rule,
        }
    }

    pub fn explain_connection(&self, target: &Target) -> Explanation {
        let rules: Vec<_> = self.profile.allowed_hosts().collect();
        let entry = |rule: &HostRule| {
            let mut credentials = self.profile.credentials.iter();
            match credentials.find(|(_, credential)| credential.hosts.contains(rule)) {
                Some((name, _)) => format!("hosts = [\"{rule}\"] under [credentials.{name}]"),
                None => format!("allow = [\"{rule}\"]"),
            }
        };
        let asking = if self.profile.asks() {
            ", so the operator is asked"
        } else {
            ""
        };
        let own = |address| {
            rules
                .iter()
                .find(|rule| rule.address() == Some((address, target.port).into()))
        };
        let (allowed, rule) = match (rules.iter().find(|rule| rule.matches(target)), &target.host) {
            (None, _) => (
                false,
                format!(
                    "no entry of `allow` under [network] matches{asking}; to add one, run {}",
                    self.allow_scope().commands(target)
                ),
            ),
            (Some(rule), Host::Address(address)) => match own(*address) {
                None if !is_public(*address) => (
                    false,
                    "an address that is not public must itself be in `allow`".into(),
                ),
                own => (true, entry(own.unwrap_or(rule))),
            },
            (Some(rule), _) => (
                true,
                format!(
                    "{}, if the name leads to a public or listed address",
                    entry(rule)
                ),
            ),
        };
        Explanation {
            allowed,
            target: target.to_string(),
            source: self.source_of(&rule),
            rule,
        }
    }

    fn source_of(&self, rule: &str) -> Option<String> {
        let projects = &self.settings.projects;
        let mut headings = projects.iter().map(|it| it.folder.to_string());
        if let Some(named) = headings.find(|heading| rule.ends_with(heading)) {
            return Some(named);
        }
        let mut origins = self.settings.catalog.origins(&self.profile.name).ok()?;
        projects
            .of(&self.standing)
            .for_each(|it| origins.add(&it.folder, &it.rules));
        origins.of_rule(rule).map(String::from)
    }

    fn judge(&self, planned: &Planned, path: &Path, wanted: Access) -> (bool, String) {
        let files = &self.profile.files;
        let writing = wanted == Access::Write;

        let guard = planned.guards.covering(path);
        let no_grant = || {
            let unseen = guard
                .filter(|guard| guard.hides())
                .map(|guard| guard.rule.to_string())
                .or_else(|| self.own_reason(path));
            unseen.unwrap_or_else(|| {
                format!(
                    "no entry of `{}` under [files] holds it",
                    if writing { "write" } else { "read" }
                )
            })
        };
        let Some(Mount { path: top, kind }) = planned.plan.covering(path) else {
            return (false, no_grant());
        };
        match kind {
            MountKind::Redirect(_) => (
                !writing,
                "git on the host obeys it, so a run writes a scratch copy, from which only \
                 harmless keys are carried back"
                    .into(),
            ),
            MountKind::TempOverlay { .. } => (
                !writing,
                "git on the host obeys it, so what a run writes there is lost when it ends".into(),
            ),
            MountKind::Copy { .. } => (
                !writing,
                "a run gets a scratch copy without the secrets, as [settings] says".into(),
            ),
            MountKind::Cgroup => (
                !writing,
                "a run sees its own cgroup there, read-only".into(),
            ),
            MountKind::Host(_, granted) if *granted < wanted => {
                let is_gits = self
                    .workspace
                    .repository
                    .iter()
                    .flat_map(|it| it.sensitive_paths())
                    .any(|it| path.starts_with(it));
                let git = is_gits.then(|| {
                    "git on the host obeys it, so it is read-only in every profile".to_owned()
                });
                (
                    false,
                    guard
                        .map(|guard| guard.rule.to_string())
                        .or(git)
                        .unwrap_or_else(no_grant),
                )
            }
            MountKind::Cache(cache) => {
                let withheld = !writing && cache.host_copy.is_none() && host::exists(path);
                let effect = if withheld {
                    "the host's copy is not shown"
                } else {
                    "the host's copy is never written"
                };
                let key = if cache.holds_programs {
                    "installs.folders"
                } else {
                    "cache"
                };
                (!withheld, format!("{key} = [\"{}\"]; {effect}", cache.name))
            }
            MountKind::File(_) => (
                !writing,
                "a run gets a read-only copy that cordon has adapted".into(),
            ),
            MountKind::Host(..) if is_refused_by_mode(path, writing) => {
                (false, "the file's own permissions".into())
            }
            MountKind::Host(..) if writing && self.profile.demands_review() => {
                let inside = [Some(&*self.workspace.path), self.workspace.git_folder()]
                    .iter()
                    .flatten()
                    .any(|top| path.starts_with(top));
                (
                    inside,
                    "review = true: a run writes a view of its workspace, and nothing else".into(),
                )
            }
            MountKind::Host(..) => {
                let lists = [
                    ("write", &files.write),
                    ("read", &files.read),
                    ("runtime", &files.runtime),
                ];
                let grant = |path: &Path| {
                    lists
                        .iter()
                        .find_map(|(key, specs)| self.grant_for(key, specs, path))
                };
                let in_git_folder = self
                    .workspace
                    .git_folder()
                    .is_some_and(|folder| path.starts_with(folder));
                let of_worktree = || {
                    Some(
                        grant(&self.workspace.path).filter(|_| in_git_folder)?
                            + ", with its git folder",
                    )
                };
                (
                    true,
                    grant(path)
                        .or_else(of_worktree)
                        .or_else(|| {
                            holds(planned.search_path.clone(), path)
                                .then(|| "its folder is on the PATH".into())
                        })
                        .unwrap_or_else(|| format!("a granted link leads to {}", top.display())),
                )
            }
            // A file of the host's that has the same name is another file.
            MountKind::Scratch { .. } | MountKind::Setup { .. }
                if writing
                    && !host::exists(path)
                    && path.parent().is_some_and(|it| planned.plan.leads_on(it)) =>
            {
                (
                    true,
                    format!(
                        "{} is scratch: what a run writes there is lost when it ends",
                        top.display()
                    ),
                )
            }
            MountKind::Scratch { .. } => (
                false,
                format!("{}; a run has its own, empty {}", no_grant(), top.display()),
            ),
            MountKind::Proc => (!writing, "a run has its own, read-only /proc".into()),
            MountKind::Devices => (
                DEVICES
                    .iter()
                    .chain(&["stdin", "stdout", "stderr"])
                    .any(|name| top.join(name) == path),
                format!("a run has only these devices: {}", DEVICES.join(", ")),
            ),
            _ => (false, no_grant()),
        }
    }

    fn own_reason(&self, path: &Path) -> Option<String> {
        if self.is_private(path) {
            return Some("cordon's config, state and secrets are never shown".into());
        }
        (self.account().uid.is_root() && path.starts_with("/etc"))
            .then(|| "root sees only `etc_for_root` of /etc".into())
    }

    fn grant_for(&self, key: &str, specs: &[PathSpec], path: &Path) -> Option<String> {
        let holds = |spec: &&PathSpec| holds(self.expand(spec), path);
        specs
            .iter()
            .find(holds)
            .map(|spec| format!("{key} = [\"{spec}\"]"))
    }
}

fn holds(folders: impl IntoIterator<Item = PathBuf>, path: &Path) -> bool {
    folders
        .into_iter()
        .any(|folder| path.starts_with(Resolved::new(&folder).path))
}

/// For a file that is to be made, its folder's mode counts.
fn is_refused_by_mode(path: &Path, writing: bool) -> bool {
    let existing = path
        .ancestors()
        .find(|place| !writing || host::exists(place))
        .unwrap_or(path);
    access(
        existing,
        if writing {
            Permission::WRITE_OK
        } else {
            Permission::READ_OK
        },
    ) == Err(rustix::io::Errno::ACCESS)
}
