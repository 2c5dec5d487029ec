//! Says what would let a run read or write a path. Each hint must work when it is followed.

use std::path::{Path, PathBuf};

use cordon_sandbox::plan::Access;
use rustix::fs::{Access as Permission, access};
use rustix::io::Errno;

use crate::config::is_reserved;
use crate::planner::context::PlanContext;
use crate::planner::guards::Rule;
use crate::planner::planned::Planned;

/// Each method returns the words that follow the path.
pub struct Hints<'a> {
    pub context: &'a PlanContext,
    pub planned: &'a Planned,
}

impl Hints<'_> {
    pub fn for_hidden(&self, path: &Path) -> String {
        format!(
            "is hidden; the operator can take it out of `hide` {}",
            self.section_guarding(path)
        )
    }

    pub fn for_absent(&self, path: &Path) -> String {
        let path = self.on_host(path);
        if self.context.is_private(&path) {
            return "is cordon's own, and no run can be given it".into();
        }
        if self
            .planned
            .guards
            .covering(&path)
            .is_some_and(|guard| guard.hides())
        {
            return self.for_hidden(&path);
        }
        if ["/tmp", "/dev/shm"].iter().any(|it| path.starts_with(it)) {
            return format!(
                "is in a scratch folder, which each run starts with empty; keep what a later call \
                 needs in the workspace. If it is a file of the host's, {}",
                self.how_to("read", &path)
            );
        }
        format!(
            "is outside this run's view. If the host has it, {}",
            self.how_to("read", &path)
        )
    }

    pub fn for_read_only(&self, path: &Path) -> String {
        format!("is read-only; {}", self.how_to_write(path))
    }

    fn how_to_write(&self, path: &Path) -> String {
        let PlanContext {
            workspace, view, ..
        } = self.context;
        let writes_workspace =
            view.is_some() || self.planned.plan.access(&workspace.path) == Some(Access::Write);
        let is_gits = self.context.workspaces().any(|it| {
            path == it.path.join(".git") || it.git_folder().is_some_and(|git| path.starts_with(git))
        });
        match self.planned.guards.covering(path).map(|guard| &guard.rule) {
            Some(Rule::Environment) => "mise or direnv on the host obeys it in every project, so \
                                        only the operator can change it, there"
                .into(),
            Some(Rule::UnnamedProject) => {
                "a call without `cwd` writes no repository, so pass its project as `cwd`".into()
            }
            Some(Rule::UsersSetting) => {
                "it decides what later runs may read, so change it on the host, or under review"
                    .into()
            }
            Some(Rule::OnlyUnderReview(project)) => {
                format!("{project} demands review, so start the run in that project")
            }
            Some(_) => format!(
                "the operator can take it out of `protect` {}",
                self.section_guarding(path)
            ),
            None if is_gits && writes_workspace => {
                "git on the host obeys it, so only the operator can change it, there".into()
            }
            None if view.is_some() && self.is_in_another_project(path) => format!(
                "a review run writes only its workspace, so start a new one with that project in {}",
                if self.context.takes_flags {
                    "--also"
                } else {
                    "`also`"
                }
            ),
            None if view.is_some() => {
                "a review run writes only its workspace, so run this without review".into()
            }
            None => self.how_to_grant_writing(path, writes_workspace),
        }
    }

    fn how_to_grant_writing(&self, path: &Path, writes_workspace: bool) -> String {
        let account = self.context.account();
        // What is to be created can't be granted, but its folder can.
        let folder = path.parent().unwrap_or(path);
        let is_in_view = self.planned.plan.access(folder).is_some();
        if is_in_view && access(folder, Permission::WRITE_OK) == Err(Errno::ACCESS) {
            return "cordon's user can't write there on the host either, so use the workspace or \
                    $HOME"
                .into();
        }
        // These are never granted whole.
        if account.home.path.starts_with(folder)
            || is_reserved(folder)
            || folder == Path::new("/etc")
        {
            let how = self.how_to("write", path);
            return format!(
                "a run can't create or replace an entry of {}. Once it exists on the host, {how}",
                folder.display()
            );
        }
        let how = self.how_to("write", folder);
        if writes_workspace && self.is_in_another_project(folder) && !self.context.takes_flags {
            return format!(
                "a run writes only the workspace of its `cwd`, so start it in that project, or name that \
                 in `also`. Or {how}"
            );
        }
        how
    }

    pub fn how_to(&self, key: &str, path: &Path) -> String {
        let text = path.to_string_lossy();
        let word = shlex::try_quote(&text).unwrap_or_default();
        let flag = self.context.or_pass(format_args!("--{key} {word}"));
        // Only by this spelling does the path also appear in a `$HOME` that is not the real one.
        let home = &self.context.account().home.path;
        let setting = match path.strip_prefix(home) {
            Ok(rest) if self.planned.home != *home => format!("~/{}", rest.display()),
            _ => text.to_string(),
        };
        format!(
            "the operator can add `{key} = [{}]` {}{flag}",
            toml::Value::from(setting),
            self.section()
        )
    }

    /// The run's `$HOME` stands for the real one.
    fn on_host(&self, path: &Path) -> PathBuf {
        let home = &self.context.account().home.path;
        path.strip_prefix(&self.planned.home)
            .map_or_else(|_| path.to_owned(), |rest| home.join(rest))
    }

    fn is_in_another_project(&self, path: &Path) -> bool {
        let account = self.context.account();
        self.context.roots.holding(path, account).is_some()
    }

    /// Where the rule stands that guards `path`.
    fn section_guarding(&self, path: &Path) -> String {
        match self.planned.guards.covering(path).map(|guard| &guard.rule) {
            Some(Rule::Hide(pattern) | Rule::Protect(pattern))
                if let Some(project) = &pattern.project =>
            {
                format!("under {project} in the config")
            }
            _ => self.section(),
        }
    }

    fn section(&self) -> String {
        format!("under [files] in the profile {}", self.context.profile.name)
    }
}
