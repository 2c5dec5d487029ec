//! Decides what a sandbox's file tree holds: the profile's grants, the sandbox's own folders, and
//! what narrows them.

mod git;
mod grants;
mod layout;
mod narrow;
mod network;
mod own;
mod packages;
mod privacy;
mod sources;
mod user;
mod view;

use std::path::PathBuf;
use std::sync::Arc;

use cordon_sandbox::plan::{Access, Mount, MountKind};

use super::context::{PlanContext, Purpose};
use super::guards::Guards;
use super::planned::GitSetup;
use super::trust::Writable;
use super::user_config::Dotfiles;
use crate::api::Result;
use crate::api::text::printable;
use crate::paths::{Resolved, without_dots};
use layout::Layout;

/// A run can have written a config that names any number of files.
const MAX_NOTES: usize = 3;

pub struct Tree {
    pub mounts: Vec<Mount>,
    pub home: PathBuf,
    pub search_path: Vec<PathBuf>,
    pub dotfiles: Arc<Dotfiles>,
    pub guards: Guards,
    pub git: GitSetup,
    pub absent_sources: Vec<PathBuf>,
    pub notes: Vec<String>,
}

/// A tree while it is being planned. Each of the modules above has some of the steps.
struct TreeBuilder<'a> {
    context: &'a PlanContext,
    layout: Layout,
    /// What `read`, `write` and flags have granted, as opposed to `runtime`.
    data: Vec<PathBuf>,
    /// The access to the home folder's entries, if a grant is or holds it.
    home_access: Option<Access>,
    /// Whether the home folder itself is writable, as it is only for a file tool.
    is_home_open: bool,
    /// The user's folders that runs get by name: tools, caches and those on the `PATH`.
    users_folders: Vec<Resolved>,
}

pub fn lay_out(context: &PlanContext) -> Result<Tree> {
    let purpose = &context.purpose;
    let mut tree = TreeBuilder {
        context,
        layout: Layout::default(),
        data: Vec::new(),
        home_access: None,
        is_home_open: false,
        users_folders: Vec::new(),
    };

    // Grants come first. They add up, so their order among themselves does not matter.
    tree.grant_data(if *purpose == Purpose::ReadFile {
        Access::Read
    } else {
        Access::Write
    })?;
    let mut home = PathBuf::new();
    let private = tree.private_paths();
    let mut dotfiles = Arc::default();
    if purpose.is_program() {
        tree.grant_runtime()?;
        let writable = Writable::of(context);
        dotfiles = Dotfiles::get(context, &writable);
        tree.grant_users_folders(&dotfiles, &writable, &private);
        // After the grants: a host folder that is granted at /tmp takes the place of the scratch
        // one.
        home = tree.add_own_folders();
    }
    // Before anything narrows: a grant within another would otherwise stay, and undo what narrows
    // the outer one.
    tree.layout.simplify();
    if *purpose == Purpose::HostTool {
        tree.show_host();
    }
    tree.close_ways_through_scratch();

    // From here on, no step shows more of the roots.
    let repositories = tree.repositories();
    repositories.iter().for_each(|it| tree.guard_git(it));
    let mut guards = Guards::find(context, &|folder| {
        tree.layout.access(folder).is_some() || tree.layout.grants_within(folder)
    })?;
    guards.all.extend(tree.unnamed_projects());
    tree.guard_projects(&mut guards);
    let mut notes = tree.narrow(&guards);
    let hidden: Vec<_> = guards
        .all
        .iter()
        .filter(|guard| guard.hides())
        .map(|guard| guard.target.clone())
        .collect();
    tree.hide_own_folders(&private);
    if let Purpose::WriteFile(path) = purpose {
        // After the guards, so that it can tell whether one of them covers the path.
        tree.open_home_for(path);
    }
    let mut git = GitSetup::default();
    if *purpose == Purpose::Program {
        for repository in &repositories {
            tree.set_up_git(repository, &guards, &dotfiles, &mut git);
        }
        tree.place_signer(&dotfiles, &mut git);
        // A cache gives way to all of the above, and shows nothing that it withholds.
        tree.place_caches(&home, &[&hidden[..], &private].concat())?;
    }
    if *purpose == Purpose::Helper {
        git.hook_keys = repositories
            .iter()
            .flat_map(|it| tree.hook_keys(it))
            .collect();
    }
    let absent_sources = tree.guard_sources(&dotfiles, &mut guards);
    let mut search_path = Vec::new();
    if purpose.is_program() {
        // After the caches, so that no copy keeps one from its place.
        tree.place_copies(&dotfiles, &home, &hidden);
        tree.correct_account(&home);
        search_path = tree.search_path(&home);
    }
    if *purpose == Purpose::Program {
        repositories
            .iter()
            .for_each(|it| tree.show_other_work_trees(it));
        tree.point_names_at_resolver();
        tree.place_authorities()?;
        search_path.extend(tree.place_package_command());
        notes.extend(context.notes_on_projects());
        notes.extend_from_slice(&dotfiles.notes);
        notes.extend(tree.notes_on_unfollowed(dotfiles.unfollowed.iter().chain(&git.unfollowed)));
    }
    tree.add_packages(&guards);
    tree.put_under_review(&mut guards)?;
    tree.add_state_folders(&home);

    // The checks come last, and see the tree that init will build.
    tree.check_start_folder(&hidden)?;
    tree.check_privacy(&private)?;
    Ok(Tree {
        mounts: tree.layout.into_mounts(),
        home,
        search_path,
        dotfiles,
        guards,
        git,
        absent_sources,
        notes,
    })
}

impl TreeBuilder<'_> {
    /// Git passes over a missing file in silence, and then commits as another author or stages a
    /// secret.
    fn notes_on_unfollowed<'p>(&self, named: impl Iterator<Item = &'p PathBuf>) -> Vec<String> {
        let missing = named.map(|path| without_dots(path)).filter(|path| {
            let covering = self
                .layout
                .covering(&self.layout.through_links(path))
                .map(|(_, kind)| kind);
            covering.is_none_or(|kind| kind.is_scratch() || *kind == MountKind::EmptyDir)
                && !path.starts_with("/dev")
        });
        let note = |path: PathBuf| {
            format!(
                "git does not get {} in this run, since the config that names it lies where runs \
                 can write; the operator can add it to `read` under [files]",
                printable(&path.to_string_lossy(), false)
            )
        };
        missing.take(MAX_NOTES).map(note).collect()
    }
}
