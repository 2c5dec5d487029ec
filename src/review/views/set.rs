//! All that one review job works on: the view of its workspace, and one of each further project.
//!
//! Its paths start at the workspace, so those of a further project begin like `../lib`.

use std::fs;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use cordon_policy::config::Profile;
use cordon_policy::planner::{PlanContext, ViewLayers};

use super::view::View;
use crate::api::{Changes, Context, JobId, Name, Prefix, Result};
use crate::store::Store;

/// The lock on its first part holds for all.
pub struct ViewSet {
    pub id: JobId,
    /// Never empty. The workspace's comes first.
    pub(in crate::review) parts: Vec<View>,
}

impl ViewSet {
    /// Its id is that of the job that makes it.
    pub(in crate::review) fn create(
        store: &Arc<Store>,
        id: JobId,
        context: &PlanContext,
    ) -> Result<Self> {
        let mut this = Self::of(View::create(store, id, &context.workspace.path)?);
        for project in &context.also {
            let folder = store.part_folder(id, this.parts.len());
            fs::create_dir_all(&folder).cannot(format_args!("create {}", folder.display()))?;
            let mut part = View::in_folder(store, id, folder, None);
            part.manifest.workspace = Name(project.path.clone());
            this.parts[0].manifest.also.push(Name(project.path.clone()));
            this.add(part);
        }
        Ok(this)
    }

    pub(in crate::review) fn of(first: View) -> Self {
        Self {
            id: first.id,
            parts: vec![first],
        }
    }

    pub(in crate::review) fn add(&mut self, mut part: View) {
        part.prefix = Prefix::between(self.workspace(), part.workspace());
        self.parts.push(part);
    }

    pub fn workspace(&self) -> &Path {
        self.parts[0].workspace()
    }

    /// The workspace, and then the further projects.
    pub fn projects(&self) -> Vec<PathBuf> {
        self.parts
            .iter()
            .map(|it| it.workspace().to_owned())
            .collect()
    }

    pub fn require_kept(&self) -> Result<()> {
        self.parts[0].require_kept()
    }

    pub(in crate::review) fn is_running(&self) -> bool {
        self.parts.iter().any(|it| it.manifest.is_running)
    }

    pub(in crate::review) fn has_pending(&self) -> bool {
        self.parts.iter().any(|it| it.manifest.has_pending())
    }

    pub(in crate::review) fn has_trees(&self) -> bool {
        self.parts.iter().all(View::has_tree)
    }

    /// Takes a path as a caller gives it: relative to the workspace, or absolute.
    pub fn inner_path(&self, given: &str) -> PathBuf {
        let Name(path) = Name::from(given.to_owned());
        let path = PathBuf::from_iter(path.components().filter(|it| *it != Component::CurDir));
        let within = |part: &View| {
            let inner = part.prefix.strip(&path, part.workspace())?;
            Some(
                part.prefix
                    .0
                    .join(part.as_meant(inner))
                    .components()
                    .collect(),
            )
        };
        self.parts
            .iter()
            .rev()
            .find_map(within)
            .unwrap_or(path.clone())
    }

    /// The part that has `path`, with its path there. The empty one stands for all of each part.
    pub(in crate::review) fn split<'a>(&'a self, path: &'a Path) -> Vec<(&'a View, &'a Path)> {
        if path.as_os_str().is_empty() {
            return self.parts.iter().map(|part| (part, path)).collect();
        }
        let within = |part: &'a View| Some((part, path.strip_prefix(&part.prefix.0).ok()?));
        Vec::from_iter(self.parts.iter().rev().find_map(within))
    }

    /// Those of `paths` that `part` has, by their paths there.
    pub(in crate::review) fn paths_in(&self, part: &View, paths: &[PathBuf]) -> Vec<PathBuf> {
        let all = paths.iter().flat_map(|path| self.split(path));
        let own = all.filter(|(its, _)| std::ptr::eq(*its, part));
        own.map(|(_, inner)| inner.to_owned()).collect()
    }

    /// While an apply is due, a part that is wholly applied has nothing to show.
    pub(in crate::review) fn is_shown(&self, part: &View, inner: &Path) -> bool {
        part.manifest.has_pending() || !self.has_pending() || !inner.as_os_str().is_empty()
    }

    pub fn changes(&self, path: &Path, most: usize) -> Changes {
        let mut all = Changes::none();
        for (part, inner) in self.split(path) {
            let mut own = part.changes(inner, most);
            if !self.is_shown(part, inner) {
                (own.changes, own.more_changes) = (Vec::new(), None);
            }
            part.prefix.add_to(&mut all, own, most);
        }
        let states = self.parts.iter().map(|it| it.manifest.state());
        all.review = states.fold(all.review, crate::api::Review::and);
        all
    }

    pub(in crate::review) fn notes_on_left_out(&self) -> Vec<String> {
        let mut notes = Vec::new();
        for part in &self.parts {
            notes.extend(
                part.manifest
                    .notes_on_left_out()
                    .map(|it| part.prefix.note(it)),
            );
        }
        notes
    }

    /// The absolute paths of which the diff of `path` shows what the host has or had.
    pub fn shown_of_host<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = PathBuf> {
        self.split(path).into_iter().flat_map(|(part, inner)| {
            part.shown_of_host(inner)
                .map(|it| part.workspace().join(it))
        })
    }

    /// The overlays that show it read-only, for the eyes of a caller who has `profile`.
    pub(in crate::review) fn read_only_layers(&self, profile: &Profile) -> Result<ViewLayers> {
        joined(self.parts.iter().map(|it| it.read_only_layers(profile)))
    }

    /// The same without its guards.
    pub(in crate::review) fn bare_layers(&self) -> Result<ViewLayers> {
        joined(self.parts.iter().map(View::bare_layers))
    }

    /// Makes it ready for its next run. Returns the overlays for that run's plan.
    pub(in crate::review) fn begin_run(&mut self, profile: &Profile) -> Result<ViewLayers> {
        joined(self.parts.iter_mut().map(|it| it.begin_run(profile)))
    }

    /// Its parts belong together, so each stays as it is while any has something pending.
    pub(in crate::review) fn give_up_trees(&mut self) {
        if !self.is_running() && !self.has_pending() {
            self.parts.iter_mut().for_each(View::give_up_tree);
        }
    }
}

fn joined(layers: impl Iterator<Item = Result<ViewLayers>>) -> Result<ViewLayers> {
    let mut layers = layers.collect::<Result<Vec<_>>>()?;
    let mut all = layers.remove(0);
    for other in layers {
        all.overlays.extend(other.overlays);
        all.hidden.extend(other.hidden);
        all.paths = all.paths.iter().chain(&*other.paths).cloned().collect();
    }
    Ok(all)
}
