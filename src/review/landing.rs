//! The ways in which a view's work reaches the host, each with its files and its commits.

use std::path::{Path, PathBuf};

use tokio::task::block_in_place;

use super::apply::OnChange;
use super::commits::{Goal, Proposal, own_history};
use super::listing::LISTED_CHANGES;
use super::manifest::{Advance, History};
use super::runs::Views;
use super::views::View;
use crate::api::{Changes, Code, JobId, Result, Review};
use crate::workspace::snapshot::is_folder;

impl Views {
    /// Applies the changes at `paths`, or all, and fetches the view's commits under the name of
    /// `job`.
    pub async fn apply(
        &self,
        view: &mut View,
        job: JobId,
        paths: Option<&[PathBuf]>,
        on_change: OnChange,
    ) -> Result<Changes> {
        let mut changes = block_in_place(|| view.apply(paths, on_change, LISTED_CHANGES))?;
        // After the files, so that a conflict leaves no ref behind. After a crash in between, the
        // view is still pending.
        if let Err(error) = self.fetch(view, job, &mut changes).await {
            changes.notes.push(format!(
                "the commits are not fetched; apply again to retry: {error}"
            ));
        }
        Ok(self.conclude(view, job, changes))
    }

    /// Changes nothing of the host's.
    pub async fn propose(&self, view: &View, job: JobId, goal: &Goal) -> Result<Proposal> {
        self.git().propose(view, job, goal).await
    }

    pub async fn make_branch(
        &self,
        view: &mut View,
        job: JobId,
        proposal: Proposal,
    ) -> Result<Changes> {
        let git = self.git();
        git.admit(view, &proposal).await?;
        // First, since the branch may name a submodule's commits.
        let fetched = git.fetch(view, job, false).await?;
        git.make_branch(view, job, &proposal).await?;
        block_in_place(|| {
            view.manifest.review = Review::Applied;
            view.save()?;
            let steps = proposal
                .paths
                .iter()
                .map(|(path, [from, to])| (path.as_path(), from.as_ref(), to.as_ref()));
            let mut changes = view.manifest.list(steps, LISTED_CHANGES);
            changes
                .changes
                .iter_mut()
                .for_each(|change| change.conflict = false);
            changes.reference = Some(proposal.reference);
            changes.notes = proposal.notes;
            changes.notes.extend(fetched.iter().map(|it| it.note()));
            Ok(self.conclude(view, job, changes))
        })
    }

    /// Merges all files, and moves the current branch.
    pub async fn advance(
        &self,
        view: &mut View,
        job: JobId,
        proposal: Proposal,
    ) -> Result<Changes> {
        let git = self.git();
        let advance = Advance {
            git_dir: own_history(view)?.git_dir.clone(),
            reference: proposal.reference.clone(),
            from: proposal.old_tip.clone(),
            to: proposal.tip.clone(),
        };
        block_in_place(|| view.check_apply(OnChange::Merge))?;
        git.admit(view, &proposal).await?;
        git.check_index(view, &advance).await?;
        // The files come first. After a crash they are uncommitted, and this can be repeated.
        let mut changes = block_in_place(|| view.apply(None, OnChange::Merge, LISTED_CHANGES))?;
        if let Err(error) = git.move_branch(view, job, &advance, false).await {
            block_in_place(|| {
                view.undo(view.manifest.transactions, 0)?;
                view.manifest.review = Review::Pending;
                view.save()
            })?;
            return Err(Code::Conflict.because(format_args!("nothing was changed: {error}")));
        }
        if advance.from.as_ref() != Some(&advance.to) {
            view.manifest.advances.push(advance);
            block_in_place(|| view.save())?;
        }
        if let Err(error) = self.fetch(view, job, &mut changes).await {
            changes.notes.push(format!(
                "not all other commits are fetched; apply again to retry: {error}"
            ));
        }
        let linked = view.manifest.linked_histories(&proposal.paths);
        for inner in Vec::from_iter(linked.into_iter().cloned()) {
            if let Err(error) = self.advance_submodule(view, job, &inner).await {
                changes.notes.push(format!(
                    "the submodule {} stays on its commit, so its files show as uncommitted: {}",
                    inner.top,
                    error.summary()
                ));
            }
        }
        changes.reference = Some(proposal.reference);
        changes.notes.extend(proposal.notes);
        Ok(self.conclude(view, job, changes))
    }

    async fn advance_submodule(&self, view: &mut View, job: JobId, inner: &History) -> Result<()> {
        let advance = self.git().submodule_advance(view, inner).await?;
        let advance = advance.ok_or_else(|| {
            Code::Conflict.because("it is not at a commit that the view's build on")
        })?;
        self.git().move_branch(view, job, &advance, false).await?;
        view.manifest.advances.push(advance);
        block_in_place(|| view.save())
    }

    /// Takes back every apply of the view.
    pub async fn undo(&self, view: &mut View, job: JobId) -> Result<Changes> {
        let git = self.git();
        for advance in &view.manifest.advances {
            git.check_undo(view, advance).await?;
        }
        let records = view.manifest.within(Path::new(""));
        let added = records.filter(|(_, it)| {
            it.is_applied() && it.original().is_none() && !is_folder(it.outcome())
        });
        let added = Vec::from_iter(added.map(|(path, _)| path.to_owned()));
        let mut changes = block_in_place(|| view.undo(0, LISTED_CHANGES))?;
        while let Some(advance) = view.manifest.advances.pop() {
            if let Err(error) = git.move_branch(view, job, &advance, true).await
                && git.has_commits(view, &advance).await
            {
                changes.notes.push(format!(
                    "the commits stay on {}, so the restored files show as uncommitted: {error}",
                    advance.reference
                ));
            }
            block_in_place(|| view.save())?;
        }
        if let Err(error) = git.restore_sparseness(view, &added).await {
            changes
                .notes
                .push(format!("run `git sparse-checkout reapply`, since {error}"));
        }
        Ok(changes)
    }

    async fn fetch(&self, view: &mut View, job: JobId, changes: &mut Changes) -> Result<()> {
        for fetched in self.git().fetch(view, job, true).await? {
            match fetched.top == Default::default() && fetched.name == format!("refs/cordon/{job}")
            {
                true => changes.reference = Some(fetched.name),
                false => changes.notes.push(fetched.note()),
            }
        }
        if std::mem::take(&mut view.manifest.unfetched) {
            if !view.manifest.has_pending() {
                view.manifest.review = Review::Applied;
            }
            block_in_place(|| view.save())?;
        }
        Ok(())
    }

    /// Says what has not landed, and lets the view's tree go if it can.
    fn conclude(&self, view: &mut View, job: JobId, mut changes: Changes) -> Changes {
        block_in_place(|| {
            let left = view.changes(Path::new(""), 0);
            if let (Review::Pending, Some(count)) = (left.review, left.more_changes) {
                changes.notes.push(format!(
                    "not applied: {count} more of the view's changes, which are still pending"
                ));
            }
            changes.notes.extend(left.not_applied());
            changes.notes.extend(view.manifest.notes_on_left_out());
            view.give_up_tree();
            if left.review != Review::Pending
                && let Err(error) = self.store.count_view(job, view.id)
            {
                tracing::warn!("{error}");
            }
            Changes {
                review: left.review,
                ignored_changes: left.ignored_changes,
                ignored_paths: left.ignored_paths,
                ..changes
            }
        })
    }
}
