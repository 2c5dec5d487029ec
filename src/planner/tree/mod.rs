//! Decides what a sandbox's file tree holds: the profile's grants, the sandbox's own folders, and what narrows them.

mod grants;
mod narrow;
mod own;
mod privacy;

use std::fs;
use std::path::{Path, PathBuf};

use super::context::{PlanContext, Purpose};
use super::guards::Guards;
use super::hidden_in_git;
use super::hidden_in_git::TrackedHidden;
use super::layout::Layout;
use crate::plan::{Access, Mount};
use crate::wire::Result;

pub struct Tree {
    pub mounts: Vec<Mount>,
    pub home: PathBuf,
    pub guards: Guards,
    pub tracked_hidden: Vec<TrackedHidden>,
    pub notes: Vec<String>,
}

/// A tree while it is being planned. Each of the modules above has some of the steps.
struct TreeBuilder<'a> {
    context: &'a PlanContext,
    layout: Layout,
    /// The access to the home folder's entries, if a grant is or holds it.
    home_access: Option<Access>,
    /// Whether the home folder itself is writable, as it is only for a file tool.
    is_home_open: bool,
}

pub fn lay_out(context: &PlanContext) -> Result<Tree> {
    let purpose = &context.purpose;
    let mut tree = TreeBuilder {
        context,
        layout: Layout::default(),
        home_access: None,
        is_home_open: false,
    };

    // Grants come first. They add up, so their order among themselves does not matter.
    tree.grant_data(if *purpose == Purpose::ReadFile {
        Access::Read
    } else {
        Access::Write
    })?;
    let mut home = PathBuf::new();
    if purpose.is_program() {
        tree.grant_runtime()?;
        // After the grants: a host folder that is granted at /tmp takes the place of the scratch one.
        home = tree.add_own_folders();
    }
    // Before anything narrows: a grant within another would otherwise stay, and undo what narrows the outer one.
    tree.layout.simplify();
    if *purpose == Purpose::HostTool {
        tree.show_host();
    }
    tree.close_ways_through_scratch();

    // From here on, no step shows more of the roots.
    tree.guard_git();
    let guards = Guards::find(context, &|folder| {
        tree.layout.access(folder).is_some() || tree.layout.grants_within(folder)
    })?;
    let mut notes = tree.narrow(&guards);
    let hidden: Vec<_> = guards
        .all
        .iter()
        .filter(|guard| guard.hides())
        .map(|guard| guard.target.clone())
        .collect();
    let private = tree.hide_own_folders();
    if let Purpose::WriteFile(path) = purpose {
        // After the guards, so that it can tell whether one of them covers the path.
        tree.open_home_for(path);
    }
    let mut tracked_hidden = Vec::new();
    if *purpose == Purpose::Program {
        tracked_hidden = hidden_in_git::accommodate(
            &mut tree.layout,
            &hidden,
            &context.workspace.path,
            &mut notes,
        );
        // A cache gives way to all of the above, and shows nothing that it withholds.
        tree.place_caches(&home, &[&hidden[..], &private].concat())?;
    }
    // The view takes over what is writable by now, so all that is read-only or hidden stays so in it.
    tree.put_under_review()?;
    tree.add_state_folders(&home);

    // The checks come last, and see the tree that init will build.
    tree.check_start_folder(&hidden)?;
    tree.check_privacy(&private)?;
    Ok(Tree {
        mounts: tree.layout.into_mounts(),
        home,
        guards,
        tracked_hidden,
        notes,
    })
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
}
