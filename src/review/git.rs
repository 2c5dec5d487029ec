//! Runs git for review's own ends. It obeys the repository's config, so it gets a sandbox that
//! holds nothing else.

use std::ffi::OsStr;
use std::ffi::OsString;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::view::View;
use crate::config::{Roots, Settings};
use crate::paths::Resolved;
use crate::plan::{Access, Mount, MountKind, Source};
use crate::planner::{PlanContext, Purpose};
use crate::run::{ProgramSpec, RunSpec, Runner, ShortRun};
use crate::wire::Result;

const TIMEOUT: Duration = Duration::from_secs(300);
const OPTIONS: [&str; 7] = [
    "git",
    "-c",
    "core.hooksPath=/dev/null",
    "-c",
    "core.fsmonitor=false",
    "-c",
    "transfer.fsckObjects=true",
];
const BUNDLE_FOLDER: &str = "/run/commits";

pub struct Git<'a> {
    pub runner: &'a Arc<Runner>,
    pub settings: &'a Arc<Settings>,
}

impl Git<'_> {
    /// The files in the view that git tracks though a pattern ignores them.
    pub async fn tracked_and_ignored(&self, view: &View) -> Result<Vec<PathBuf>> {
        let listing = self
            .run(
                self.on_view(view)?,
                &["ls-files", "-ciz", "--exclude-standard"],
                &[],
                None,
            )
            .await?;
        Ok(paths_in(&listing))
    }

    /// The host's tracked files that are not as they were last committed.
    pub(super) async fn changed_on_host(&self, view: &View) -> Result<Vec<PathBuf>> {
        let context = self.context(view.workspace(), Access::Read, Access::Read)?;
        let args = [
            "diff",
            "--name-only",
            "-z",
            "--no-renames",
            "--ignore-submodules",
            "HEAD",
            "--",
        ];
        Ok(paths_in(&self.run(context, &args, &[], None).await?))
    }

    /// Bundles the commits that the view has and the host has not. Returns whether there are any.
    pub async fn bundle(&self, view: &View) -> Result<bool> {
        let excluded = self.known(view).await?;
        let new = [
            "--ignore-missing",
            "HEAD",
            "--branches",
            "--tags",
            "refs/stash",
            "--stdin",
        ];
        let first = [&["rev-list", "--objects", "--max-count=1"], &new[..]].concat();
        if self
            .run(self.on_view(view)?, &first, &excluded, None)
            .await?
            .is_empty()
        {
            return view.remove_bundle().map(|()| false);
        }
        let create = [&["bundle", "create", "--quiet", "-"], &new[..]].concat();
        self.run(
            self.on_view(view)?,
            &create,
            &excluded,
            Some(&view.new_bundle()?),
        )
        .await
        .map(|_| true)
    }

    /// Lines for `--stdin` that leave out all that the host's refs lead to.
    pub(super) async fn known(&self, view: &View) -> Result<Vec<u8>> {
        // Unlike the commits that they name, tags are not left out by themselves.
        let args = ["rev-parse", "--revs-only", "--not", "--all", "HEAD"];
        self.run(
            self.context(view.workspace(), Access::Read, Access::Read)?,
            &args,
            &[],
            None,
        )
        .await
    }

    /// Fetches these of the view's [refs](View::bundled_refs) into the host's repository. Returns
    /// the names that they have there.
    pub async fn fetch(
        &self,
        view: &View,
        references: Vec<(String, String)>,
    ) -> Result<Vec<String>> {
        if !references.is_empty() {
            let mut context = self.context(view.workspace(), Access::Read, Access::Write)?;
            let kind = MountKind::Private(Source::at(view.bundle_folder())?);
            context.own_mounts.push(Mount {
                path: BUNDLE_FOLDER.into(),
                kind,
            });
            let refspecs: String = references
                .iter()
                .map(|(from, to)| format!("+{from}:{to}\n"))
                .collect();
            let bundle = format!("{BUNDLE_FOLDER}/bundle");
            let only_that = [
                "--no-tags",
                "--no-write-fetch-head",
                "--no-auto-gc",
                "--no-recurse-submodules",
            ];
            let args = [&["fetch", "--quiet", "--stdin"], &only_that[..], &[&bundle]].concat();
            self.run(context, &args, refspecs.as_bytes(), None).await?;
        }
        Ok(references.into_iter().map(|(_, name)| name).collect())
    }

    /// All of it is read-only: the overlays take the place of the grants.
    pub(super) fn on_view(&self, view: &View) -> Result<PlanContext> {
        let context = self.context(view.workspace(), Access::Write, Access::Write)?;
        Ok(PlanContext {
            view: Some(view.read_only()?),
            ..context
        })
    }

    /// `tree` is the access to the work tree, and `history` that to the git folder.
    pub(super) fn context(
        &self,
        workspace: &Path,
        tree: Access,
        history: Access,
    ) -> Result<PlanContext> {
        let profile = self.settings.profile("base")?.without_data();
        let roots = Roots::new(&[workspace.to_owned()], &self.settings.account)?;
        let context = PlanContext::in_folder(self.settings, profile.into(), roots, workspace)?;
        let grants = [(workspace, tree)].into_iter().chain(
            context
                .workspace
                .git_folder()
                .map(|folder| (folder, history)),
        );
        let grants = grants
            .map(|(path, access)| (Resolved::new(path), access))
            .collect();
        Ok(PlanContext {
            purpose: Purpose::Helper,
            grants,
            ..context
        })
    }

    async fn run(
        &self,
        context: PlanContext,
        args: &[&str],
        input: &[u8],
        output: Option<&File>,
    ) -> Result<Vec<u8>> {
        self.run_with(context, Vec::new(), args, input, output)
            .await
    }

    /// Returns standard output, unless that goes to `output`.
    pub(super) async fn run_with(
        &self,
        context: PlanContext,
        variables: Vec<(OsString, OsString)>,
        args: &[&str],
        input: &[u8],
        output: Option<&File>,
    ) -> Result<Vec<u8>> {
        let program = ProgramSpec {
            variables,
            trusted_path_only: true,
            ..ProgramSpec::new(OPTIONS.iter().chain(args))
        };
        let run = ShortRun {
            timeout: TIMEOUT,
            input,
            output,
        };
        Ok(run
            .succeed(self.runner, RunSpec::program(context, program))
            .await?
            .stdout)
    }
}

fn paths_in(listing: &[u8]) -> Vec<PathBuf> {
    let paths = listing
        .split(|byte| *byte == 0)
        .filter(|path| !path.is_empty());
    paths.map(|path| OsStr::from_bytes(path).into()).collect()
}
