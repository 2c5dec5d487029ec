//! Puts runs on views, and takes stock when they end.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use tokio::task::block_in_place;

use super::git::Git;
use super::site::{Site, absolute};
use super::{Broker, Call, Settings};
use crate::plan::Access;
use crate::policy::{Planned, Profile, Resolved};
use crate::review::View;
use crate::store::JobRecord;
use crate::wire::{Changes, Code, JobId, Result, Review, Run};

/// With the output, this many still fit in what a client shows its model.
const CHANGES_IN_A_RUN: usize = 100;

/// Which view the caller asks for. The profile may demand a new one anyway.
#[derive(Default)]
pub enum Viewing {
    #[default]
    None,
    New,
    Again(Box<View>),
}

pub fn view_of(record: &JobRecord) -> Result<JobId> {
    record.view.ok_or_else(|| {
        Code::InvalidArgument
            .because(format_args!("{} was no review run, so it has no view", record.id))
            .fix("start one with `review`")
    })
}

impl Call {
    pub(super) async fn site_of_run<'a>(
        &self,
        settings: &'a Settings,
        profile: &'a Profile,
        cwd: Option<&str>,
        review: bool,
        view: Option<JobId>,
    ) -> Result<(Site<'a>, Viewing)> {
        let Some(view) = view else {
            return Ok((
                Site::at(settings, profile, self.roots()?, cwd)?,
                if review { Viewing::New } else { Viewing::None },
            ));
        };
        let view = self.broker.open_view(view).await?;
        let mut site = Site::in_folder(settings, profile, self.roots()?, view.workspace())?;
        // The folder may exist only in the view.
        site.workspace.cwd = Resolved::new(&absolute(settings, &site.roots, cwd.unwrap_or_default())?).path;
        if !site.workspace.cwd.starts_with(view.workspace()) {
            let error = Code::InvalidArgument.because(format_args!("that view is of {}", view.workspace().display()));
            return Err(error.fix("leave `cwd` out"));
        }
        Ok((site, Viewing::Again(view.into())))
    }
}

impl Broker {
    /// Makes `planned` a review run if it is to be one. `id` is its job's.
    pub(super) fn enter_view(
        &self,
        viewing: Viewing,
        id: JobId,
        profile: &Profile,
        planned: &mut Planned,
    ) -> Result<Option<View>> {
        if matches!(viewing, Viewing::None) && !(profile.demands_review() && planned.writes_host()) {
            return Ok(None);
        }
        let (workspace, account) = (&planned.workspace.path.clone(), &self.settings().account);
        let state = Resolved::new(&account.state_folder).path;
        if account.home.path.starts_with(workspace) || state.starts_with(workspace) {
            let error = format!(
                "no view can be made of {}, which holds the home folder or cordon's state",
                workspace.display()
            );
            return Err(Code::Unavailable.because(error).fix("work in a project's folder"));
        }
        if planned.plan.access(workspace) != Some(Access::Write) {
            let error =
                format!("review needs a profile that writes the whole workspace, and {} does not", profile.name);
            return Err(Code::NotAllowed.because(error).fix("use another profile"));
        }
        block_in_place(|| {
            let mut view = match viewing {
                Viewing::Again(view) if view.workspace() == workspace => *view,
                Viewing::Again(view) => {
                    let (old, new) = (view.workspace().display(), workspace.display());
                    return Err(
                        Code::Conflict.because(format_args!("the view is of {old}, but the workspace is now {new}"))
                    );
                }
                _ => View::create(&self.store, id, &planned.workspace)?,
            };
            view.begin_run(planned).map(|()| Some(view))
        })
    }

    /// Also takes stock of a run whose server ended before it could.
    pub async fn open_view(&self, id: JobId) -> Result<View> {
        let mut view = block_in_place(|| View::open(&self.store, id))?;
        if !view.is_sealed() {
            self.seal(&mut view).await?;
        }
        Ok(view)
    }

    /// Adds the changes to the result of a run that has ended, and frees the view for the next.
    pub(super) async fn leave_view(&self, mut view: View, run: &mut Run) {
        run.review = Some(Review::Pending);
        match self.seal(&mut view).await {
            Ok(notes) => {
                let Changes { review, changes, more_changes, ignored_changes, ignored_paths, .. } =
                    view.changes(Path::new(""), CHANGES_IN_A_RUN);
                (run.review, run.changes, run.more_changes, run.ignored_changes) =
                    (Some(review), Some(changes), more_changes, ignored_changes);
                run.ignored_paths = ignored_paths;
                run.notes.extend(notes);
            }
            Err(error) => {
                run.notes.push(format!("the changes are kept, but not listed yet; job_diff tries again: {error}"))
            }
        }
    }

    /// Returns what the caller should know.
    async fn seal(&self, view: &mut View) -> Result<Vec<String>> {
        let (settings, mut notes) = (self.settings(), Vec::new());
        let mut survey = block_in_place(|| view.survey())?;
        if let Some(path) = survey.other_repository(view) {
            notes.push(format!("the run changed {}, and nothing under .git is ever applied", path.display()));
        }
        if !survey.ignored.is_empty() {
            let listing = async {
                Git::on_view(self, &settings, view)?.run(&["ls-files", "-ciz", "--exclude-standard"], None).await
            };
            match listing.await {
                Ok(listing) => {
                    let tracked = listing.split(|byte| *byte == 0).map(|path| Path::new(OsStr::from_bytes(path)));
                    let tracked: HashSet<_> = tracked.flat_map(Path::ancestors).collect();
                    survey.ignored.retain(|path| !tracked.contains(path.as_path()));
                }
                Err(error) => notes.push(format!("files that git tracks may be counted as ignored: {error}")),
            }
        }
        if view.has_new_objects_in_submodule() {
            notes
                .push("commits that were made in a submodule stay in the view; only their files can be applied".into());
        }
        if view.has_new_objects() {
            match self.bundle(&settings, view).await {
                Ok(has_commits) => {
                    view.set_unfetched(has_commits);
                    notes.extend(
                        has_commits.then(|| "there are new commits, which an apply fetches under refs/cordon/".into()),
                    );
                }
                Err(error) => {
                    // It may hold commits, so it must not pass for clean.
                    view.set_unfetched(true);
                    notes.push(format!("if the run made commits, an apply won't fetch them: {error}"));
                }
            }
        }
        block_in_place(|| view.seal(survey)).map(|()| notes)
    }

    /// Bundles the commits that the view has and the host has not. Returns whether there are any.
    async fn bundle(&self, settings: &Settings, view: &View) -> Result<bool> {
        const TIPS: [&str; 3] = ["rev-list", "--no-walk", "--all"];
        let known = Git::on_host(self, settings, view.workspace(), Access::Read)?.run(&TIPS, None).await?;
        let excluded = known.split_inclusive(|byte| *byte == b'\n').flat_map(|line| [b"^", line].concat()).collect();
        let range = Git { input: excluded, ..Git::on_view(self, settings, view)? };
        let new = ["--ignore-missing", "HEAD", "--branches", "--tags", "refs/stash", "--stdin"];
        if range.run(&[&["rev-list", "--max-count=1"], &new[..]].concat(), None).await?.is_empty() {
            return view.remove_bundle().map(|()| false);
        }
        range
            .run(&[&["bundle", "create", "--quiet", "-"], &new[..]].concat(), Some(&view.new_bundle()?))
            .await
            .map(|_| true)
    }
}
