//! Puts a view in the place of the workspace. Nothing of the host's shows in there, so the guards
//! go by what the view holds.

use std::path::Path;
use std::sync::Arc;

use cordon_sandbox::plan::{Access, MountKind};

use super::TreeBuilder;
use super::layout::Layout;
use crate::api::Result;
use crate::planner::context::{Purpose, ViewLayers};
use crate::planner::guards::Guards;
use crate::planner::guards::later::LaterMatches;

impl TreeBuilder<'_> {
    /// Also makes every other path of the host read-only.
    pub(super) fn put_under_review(&mut self, guards: &mut Guards) -> Result<()> {
        let context = self.context;
        let Some(view) = &context.view else {
            return Ok(());
        };
        let granted = context.workspaces().map(|it| self.layout.access(&it.path));
        let granted = granted.min().flatten();
        let may_only_read = context.purpose == Purpose::ReadFile || context.is_mcp_server;
        if context.is_mcp_server && granted.is_none() {
            self.layout.make_read_only(Path::new("/"));
            return Ok(());
        }
        if !may_only_read || granted.is_none() {
            context.require_whole_workspace(granted)?;
        }
        let mounts = self.layout.paths().into_iter();
        let is_mask = |path: &_| {
            matches!(
                self.layout.covering(path),
                Some((_, MountKind::Mask { .. }))
            )
        };
        let mut hidden: Vec<_> = mounts.filter(|path| is_mask(path.as_path())).collect();
        hidden.extend_from_slice(&view.hidden);
        for (folder, overlay) in &view.overlays {
            self.layout.remove_within(folder, |_| true);
            let mut overlay = overlay.clone();
            if let Some((upper, _)) = overlay
                .upper
                .take_if(|_| context.is_mcp_server && granted != Some(Access::Write))
            {
                overlay.lower.insert(0, upper);
            }
            self.layout.replace(folder, MountKind::Overlay(overlay));
        }
        self.layout.make_read_only(Path::new("/"));

        let rules = LaterMatches::new(&Arc::new(context.clone()));
        if !rules.trees().is_empty() {
            let paths = view
                .paths
                .iter()
                .map(|path| context.workspace.path.join(path));
            guards
                .all
                .extend(paths.filter_map(|path| rules.guard_at(path)));
        }
        for guard in &guards.all {
            match guard.hides() {
                true => hidden.push(guard.target.path.clone()),
                false => self.cover_in(view, &guard.target.path, |_| MountKind::Pin(Access::Read)),
            }
        }
        for path in &hidden {
            self.cover_in(view, path, |folder| MountKind::Mask { folder });
        }
        Ok(())
    }

    /// `kind` is told whether the view has a folder at `path`.
    fn cover_in(&mut self, view: &ViewLayers, path: &Path, kind: impl FnOnce(bool) -> MountKind) {
        let Some((_, found)) = view.find(path) else {
            return;
        };
        let kind = match kind(found.is_dir()) {
            // What it leads to has a guard of its own.
            _ if found.is_symlink() => MountKind::Pin(Access::Read),
            kind => kind,
        };
        let is_open = |layout: &Layout, path: &Path| {
            matches!(
                layout.covering(path),
                Some((_, MountKind::Overlay(_) | MountKind::Pin(Access::Write)))
            )
        };
        match self.layout.covering(path) {
            Some((_, MountKind::Mask { .. })) => return,
            Some((place, MountKind::Overlay(_))) if place == path => return,
            _ => {}
        }
        match kind {
            MountKind::Mask { .. } => self.layout.remove_within(path, |_| true),
            _ if !is_open(&self.layout, path) => return,
            _ => self
                .layout
                .remove_within(path, |mount| matches!(mount.kind, MountKind::Pin(_))),
        }
        // Or a run could move it to a name that the next run's rules would miss.
        for folder in path.ancestors().skip(1) {
            if is_open(&self.layout, folder) {
                self.layout
                    .add_if_free(folder, MountKind::Pin(Access::Write));
            }
        }
        self.layout.replace(path, kind);
    }
}
