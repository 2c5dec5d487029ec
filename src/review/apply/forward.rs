//! An apply of a view, in all its parts or in none.

use std::path::PathBuf;

use super::super::views::{View, ViewSet};
use super::journal::Step;
use super::steps::{Draft, OnChange};
use crate::api::text::listed;
use crate::api::{Changes, Context, Result, Review};
use crate::workspace::snapshot::{Objects, is_folder};

impl ViewSet {
    /// With nothing pending, what the user has put back since an apply is due again.
    pub fn renew_reverted(&mut self) -> Result<()> {
        if self.has_pending() {
            return Ok(());
        }
        self.parts.iter_mut().try_for_each(View::renew_reverted)
    }

    /// The absolute paths that an apply of `paths` takes.
    pub fn choose(&self, paths: Option<&[PathBuf]>) -> Result<Vec<PathBuf>> {
        let mut chosen = Vec::new();
        for part in &self.parts {
            let own = paths.map(|paths| self.paths_in(part, paths));
            let own = part
                .choose(own.as_deref())
                .map_err(|it| part.prefix.error(it))?;
            chosen.extend(own.iter().map(|path| part.workspace().join(path)));
        }
        Ok(chosen)
    }

    /// Fails as an apply of everything would, and changes nothing.
    pub(in crate::review) fn check_apply(&self, on_change: OnChange) -> Result<()> {
        let objects = self.parts[0].objects().cannot("open cordon's objects")?;
        self.drafts(None, on_change, &objects).map(drop)
    }

    /// Without `paths`, applies every change but those to files that git ignores.
    pub(in crate::review) fn apply(
        &mut self,
        paths: Option<&[PathBuf]>,
        on_change: OnChange,
        most: usize,
    ) -> Result<Changes> {
        let _turn = self.parts[0].take_turn()?;
        let objects = self.parts[0].objects().cannot("open cordon's objects")?;
        let (mut steps, mut manifests, mut remarks) = (Vec::new(), Vec::new(), Vec::new());
        for draft in self.drafts(paths, on_change, &objects)? {
            steps.push(draft.steps.into_values().collect());
            manifests.push(draft.manifest);
            remarks.push((draft.merged, draft.stranded));
        }
        let steps = self.transact(&objects, steps, |number, steps| {
            let mut manifest = std::mem::take(&mut manifests[number]);
            for step in steps {
                manifest.note(step, remarks[number].0.contains(&step.path.0));
            }
            manifest.review = match manifest.has_pending() {
                true => Review::Pending,
                false => Review::Applied,
            };
            manifest
        })?;

        let mut all = Changes::none();
        for ((part, steps), (merged, stranded)) in self.parts.iter().zip(steps).zip(remarks) {
            let taken = steps.iter().filter(|step| step.from != step.to);
            let taken =
                taken.map(|step| (step.path.0.as_path(), step.from.as_ref(), step.to.as_ref()));
            let is_named =
                |step: &&Step| merged.contains(&step.path.0) && !is_folder(step.to.as_ref());
            let merged = steps.iter().filter(is_named).take(most);
            let note = |names| {
                format!("not moved with its folder, since the host has changed it: {names}")
            };
            let own = Changes {
                merged: merged.map(|step| step.path.to_string()).collect(),
                notes: Vec::from_iter((!stranded.is_empty()).then(|| note(listed(&stranded)))),
                ..part.manifest.list(taken, most)
            };
            part.prefix.add_to(&mut all, own, most);
        }
        Ok(all)
    }

    fn drafts<'a>(
        &'a self,
        paths: Option<&[PathBuf]>,
        on_change: OnChange,
        objects: &'a Objects,
    ) -> Result<Vec<Draft<'a>>> {
        let draft = |part: &'a View| {
            let own = paths.map(|paths| self.paths_in(part, paths));
            let draft = part.draft(own.as_deref(), on_change, objects);
            draft.map_err(|error| part.prefix.error(error))
        };
        self.parts.iter().map(draft).collect()
    }
}
