//! The ways in which a view's work reaches the host, each with its files and its commits.

use std::path::{Path, PathBuf};

use tokio::task::block_in_place;

use super::apply::OnChange;
use super::commits::{Goal, Proposal, Signing, own_history};
use super::listing::LISTED_CHANGES;
use super::manifest::{Advance, History};
use super::runs::Views;
use super::views::{View, ViewSet};
use crate::api::{Cause, Changes, Code, JobId, Result, Review};
use crate::workspace::snapshot::is_folder;

/// For each part of a view, the commits that are to land there, if any.
pub struct Proposals(Vec<Option<Proposal>>);

impl Proposals {
    /// The absolute paths that they change.
    pub fn paths<'a>(&'a self, view: &'a ViewSet) -> impl Iterator<Item = PathBuf> {
        let own = |(part, proposal): (&'a View, &'a Proposal)| {
            proposal
                .paths
                .keys()
                .map(|path| part.workspace().join(path))
        };
        self.with_parts(view).flat_map(own)
    }

    /// The subject of each commit that has been signed for them.
    pub fn signed(&self) -> impl Iterator<Item = &String> {
        self.0.iter().flatten().flat_map(|it| &it.signed)
    }

    fn with_parts<'a>(
        &'a self,
        view: &'a ViewSet,
    ) -> impl Iterator<Item = (&'a View, &'a Proposal)> {
        let all = view.parts.iter().zip(&self.0);
        all.filter_map(|(part, proposal)| Some((part, proposal.as_ref()?)))
    }
}

impl Views {
    /// Applies the changes at `paths`, or all, and fetches the view's commits under the name of
    /// `job`.
    pub async fn apply(
        &self,
        view: &mut ViewSet,
        job: JobId,
        paths: Option<&[PathBuf]>,
        on_change: OnChange,
    ) -> Result<Changes> {
        let mut changes = block_in_place(|| view.apply(paths, on_change, LISTED_CHANGES))?;
        // After the files, so that a conflict leaves no ref behind. After a crash in between, the
        // view is still pending.
        for part in &mut view.parts {
            let mut own = Changes::none();
            if let Err(error) = self.fetch(part, job, &mut own).await {
                own.notes.push(format!(
                    "the commits are not fetched; apply again to retry: {error}"
                ));
            }
            part.prefix.add_to(&mut changes, own, LISTED_CHANGES);
        }
        Ok(self.conclude(view, job, changes))
    }

    /// Changes nothing of the host's. A part that has nothing to commit is passed over.
    pub async fn propose(
        &self,
        view: &ViewSet,
        job: JobId,
        goal: &Goal,
        signing: Signing<'_>,
    ) -> Result<Proposals> {
        view.require_kept()?;
        let mut proposals = Vec::new();
        let mut first_excuse = None;
        for part in &view.parts {
            let needs_git = matches!(goal, Goal::NewBranch(_)) && part.manifest.has_pending();
            let may_pass = part.manifest.own_history().is_none() && !needs_git;
            proposals.push(match self.git().propose(part, job, goal, signing).await {
                Ok(proposal) => Some(proposal),
                Err(error) if may_pass || error.cause == Cause::NothingToLand => {
                    first_excuse.get_or_insert(error);
                    None
                }
                Err(error) => return Err(part.prefix.error(error)),
            });
        }
        match first_excuse.filter(|_| proposals.iter().all(Option::is_none)) {
            Some(error) => Err(error),
            None => Ok(Proposals(proposals)),
        }
    }

    pub async fn make_branch(
        &self,
        view: &mut ViewSet,
        job: JobId,
        proposals: Proposals,
    ) -> Result<Changes> {
        let git = self.git();
        let landing = Vec::from_iter(proposals.with_parts(view));
        for (part, proposal) in &landing {
            git.admit(part, proposal).await?;
        }
        // First, since a branch may name a submodule's commits.
        let mut fetched = Vec::new();
        for part in &view.parts {
            fetched.push(git.fetch(part, job, false).await?);
        }
        for (made, (part, proposal)) in landing.iter().enumerate() {
            if let Err(error) = git.make_branch(part, job, proposal).await {
                for (part, proposal) in &landing[..made] {
                    git.remove_branch(part, proposal).await?;
                }
                return Err(part.prefix.error(error));
            }
        }
        block_in_place(|| {
            let mut changes = Changes::none();
            for ((part, proposal), fetched) in view.parts.iter_mut().zip(proposals.0).zip(fetched) {
                part.manifest.review = Review::Applied;
                part.manifest
                    .branches
                    .extend(proposal.iter().map(|it| it.reference.clone()));
                part.save()?;
                let paths = proposal.iter().flat_map(|it| &it.paths);
                let steps =
                    paths.map(|(path, [from, to])| (path.as_path(), from.as_ref(), to.as_ref()));
                let mut own = part.manifest.list(steps, LISTED_CHANGES);
                own.changes.iter_mut().for_each(|it| it.conflict = false);
                if let Some(proposal) = proposal {
                    own.reference = Some(proposal.reference);
                    own.notes = proposal.notes;
                }
                own.notes.extend(fetched.iter().map(|it| it.note()));
                part.prefix.add_to(&mut changes, own, LISTED_CHANGES);
            }
            Ok(self.conclude(view, job, changes))
        })
    }

    /// Merges all files, and moves the current branches.
    pub async fn advance(
        &self,
        view: &mut ViewSet,
        job: JobId,
        proposals: Proposals,
    ) -> Result<Changes> {
        let git = self.git();
        block_in_place(|| view.check_apply(OnChange::Merge))?;
        let mut advances = Vec::new();
        for (number, (part, proposal)) in view.parts.iter().zip(&proposals.0).enumerate() {
            let Some(proposal) = proposal else { continue };
            let advance = Advance {
                git_dir: own_history(part)?.git_dir.clone(),
                reference: proposal.reference.clone(),
                from: proposal.old_tip.clone(),
                to: proposal.tip.clone(),
            };
            git.admit(part, proposal).await?;
            let checked = git.check_index(part, &advance).await;
            checked.map_err(|error| part.prefix.error(error))?;
            advances.push((number, advance));
        }
        // The files come first. After a crash they are uncommitted, and this can be repeated.
        let mut changes = block_in_place(|| view.apply(None, OnChange::Merge, LISTED_CHANGES))?;
        if let Err(error) = self.move_branches(view, job, &advances).await {
            block_in_place(|| {
                view.undo(view.parts[0].manifest.transactions, 0)?;
                view.parts.iter_mut().try_for_each(|part| {
                    part.manifest.review = Review::Pending;
                    part.save()
                })
            })?;
            return Err(Code::Conflict.because(format_args!("nothing was changed: {error}")));
        }
        for (number, advance) in advances {
            if advance.from.as_ref() != Some(&advance.to) {
                view.parts[number].manifest.advances.push(advance);
                block_in_place(|| view.parts[number].save())?;
            }
        }
        for (part, proposal) in view.parts.iter_mut().zip(proposals.0) {
            let own = self.follow_up(part, job, proposal).await;
            part.prefix.add_to(&mut changes, own, LISTED_CHANGES);
        }
        Ok(self.conclude(view, job, changes))
    }

    /// All of them or none. Each comes with the number of its part.
    async fn move_branches(
        &self,
        view: &ViewSet,
        job: JobId,
        advances: &[(usize, Advance)],
    ) -> Result<()> {
        for (moved, (number, advance)) in advances.iter().enumerate() {
            let part = &view.parts[*number];
            if let Err(error) = self.git().move_branch(part, job, advance, false).await {
                for (number, advance) in &advances[..moved] {
                    self.git()
                        .move_branch(&view.parts[*number], job, advance, true)
                        .await?;
                }
                return Err(part.prefix.error(error));
            }
        }
        Ok(())
    }

    /// What is left to do once a part's branch has moved: its other commits, and its submodules.
    async fn follow_up(&self, view: &mut View, job: JobId, proposal: Option<Proposal>) -> Changes {
        let mut changes = Changes::none();
        if let Err(error) = self.fetch(view, job, &mut changes).await {
            changes.notes.push(format!(
                "not all other commits are fetched; apply again to retry: {error}"
            ));
        }
        let Some(proposal) = proposal else {
            return changes;
        };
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
        changes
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
    pub async fn undo(&self, view: &mut ViewSet, job: JobId) -> Result<Changes> {
        let mut added = Vec::new();
        for part in &view.parts {
            for advance in &part.manifest.advances {
                let checked = self.git().check_undo(part, advance).await;
                checked.map_err(|error| part.prefix.error(error))?;
            }
            let records = part.manifest.within(Path::new(""));
            let own = records.filter(|(_, it)| {
                it.is_applied() && it.original().is_none() && !is_folder(it.outcome())
            });
            added.push(Vec::from_iter(own.map(|(path, _)| path.to_owned())));
        }
        let mut changes = block_in_place(|| view.undo(0, LISTED_CHANGES))?;
        for (part, added) in view.parts.iter_mut().zip(added) {
            let notes = self.undo_in_git(part, job, &added).await?;
            changes
                .notes
                .extend(notes.into_iter().map(|note| part.prefix.note(note)));
        }
        Ok(changes)
    }

    /// `removed` are the files that the undo has taken away. Returns notes.
    async fn undo_in_git(
        &self,
        view: &mut View,
        job: JobId,
        removed: &[PathBuf],
    ) -> Result<Vec<String>> {
        let git = self.git();
        let mut notes = Vec::new();
        while let Some(advance) = view.manifest.advances.pop() {
            if let Err(error) = git.move_branch(view, job, &advance, true).await
                && git.has_commits(view, &advance).await
            {
                notes.push(format!(
                    "the commits stay on {}, so the restored files show as uncommitted: {error}",
                    advance.reference
                ));
            }
            block_in_place(|| view.save())?;
        }
        if let Err(error) = git.restore_sparseness(view, removed).await {
            notes.push(format!("run `git sparse-checkout reapply`, since {error}"));
        }
        Ok(notes)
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
    fn conclude(&self, view: &mut ViewSet, job: JobId, mut changes: Changes) -> Changes {
        block_in_place(|| {
            let left = view.changes(Path::new(""), 0);
            if let (Review::Pending, Some(count)) = (left.review, left.more_changes) {
                changes.notes.push(format!(
                    "not applied: {count} more of the view's changes, which are still pending"
                ));
            }
            changes.notes.extend(left.not_applied());
            changes.notes.extend(view.notes_on_left_out());
            view.give_up_trees();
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
