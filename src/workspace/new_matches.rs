//! Finds the paths that come to match `hide` or `protect` while a run goes on.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cordon_policy::host::watcher::{ENTRIES, Event, Subscription};
use cordon_policy::planner::{Guard, LaterMatches, PlanContext};
use cordon_sandbox::plan::{MountKind, Plan};

pub struct NewMatches {
    rules: LaterMatches,
    /// What the run sees of the trees in which the rules can match.
    pub trees: Vec<PathBuf>,
}

/// What a look has found.
#[derive(Default)]
pub struct Found {
    pub guards: Vec<Guard>,
    /// Some folder could not be watched, so only another look would tell of a change there.
    pub has_blind_spot: bool,
}

impl NewMatches {
    pub fn new(context: &Arc<PlanContext>, plan: &Plan) -> Self {
        let rules = LaterMatches::new(context);
        let is_folder =
            |kind: &MountKind| matches!(kind, MountKind::Host(inode, _) if inode.folder);
        let shown = plan.mounts.iter().filter(|mount| is_folder(&mount.kind));
        let wanted = rules.trees();
        let in_both = |shown: &Path, wanted: &Path| {
            let [outer, inner] = if wanted.starts_with(shown) {
                [shown, wanted]
            } else {
                [wanted, shown]
            };
            inner.starts_with(outer).then(|| inner.to_owned())
        };
        let mut trees: Vec<_> = shown
            .flat_map(|mount| wanted.iter().filter_map(|tree| in_both(&mount.path, tree)))
            .collect();
        trees.sort();
        trees.dedup_by(|inner, outer| inner.starts_with(outer));
        Self { rules, trees }
    }

    /// What `event` has brought, if that needs a look.
    pub fn arrival<'a>(&self, event: &'a Event) -> Option<&'a Path> {
        let is_in_tree = self.trees.iter().any(|tree| event.path.starts_with(tree));
        // With a `.git`, its folder has become a project.
        let top = event.path.parent().filter(|_| event.path.ends_with(".git"));
        let is_gits = || {
            event
                .path
                .ancestors()
                .skip(1)
                .any(|above| above.ends_with(".git"))
        };
        (event.is_arrival() && is_in_tree && !is_gits()).then(|| top.unwrap_or(&event.path))
    }

    /// Looks at `top` and all that is beneath it, and watches the folders, until `goes_on` says no.
    pub fn look(
        &self,
        top: &Path,
        events: Option<&Subscription>,
        goes_on: &dyn Fn() -> bool,
    ) -> Found {
        let mut found = Found::default();
        let mut pending = vec![(
            top.to_owned(),
            top.symlink_metadata().is_ok_and(|it| it.is_dir()),
        )];
        while let Some((path, is_folder)) = pending.pop().filter(|_| goes_on()) {
            let guard = self.rules.guard_for(&path);
            let is_hidden = guard.as_ref().is_some_and(Guard::hides);
            found.guards.extend(guard);
            if !is_folder || is_hidden || path.ends_with(".git") {
                continue;
            }
            // Watched before it is read, so that no entry slips in between.
            found.has_blind_spot |=
                events.is_none_or(|events| events.watch(&path, ENTRIES).is_err());
            let entries = fs::read_dir(&path).into_iter().flatten().flatten();
            pending.extend(entries.map(|entry| {
                (
                    entry.path(),
                    entry.file_type().is_ok_and(|kind| kind.is_dir()),
                )
            }));
        }
        found
    }
}
