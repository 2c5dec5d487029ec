//! Notes where each repository's refs are when a view begins, and finds the new commits afterwards.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use cordon_policy::git::Repository;
use cordon_policy::planner::ViewLayers;
use cordon_sandbox::plan::Access;

use super::super::manifest::History;
use super::super::views::View;
use super::git::{Git, Place, is_id, lines, text};
use crate::api::{Name, Result};

/// By their full names, with `HEAD`.
type Refs = BTreeMap<String, String>;

impl Git<'_> {
    /// `layers` show a tree on which no run has been.
    pub async fn begin_histories(
        self,
        view: &View,
        layers: ViewLayers,
        repositories: &[Repository],
    ) -> Result<Vec<History>> {
        // Another work tree's commits are found in its main repository.
        let has_own_refs = |it: &&Repository| it.own == it.common || it.top == view.workspace();
        let repositories = Vec::from_iter(repositories.iter().filter(has_own_refs));
        let Some(first) = repositories.first() else {
            return Ok(Vec::new());
        };
        let git_dirs = Vec::from_iter(repositories.iter().map(|it| it.own.as_path()));
        let all = refs_of(&self.on_view(view, layers, &first.own)?, &git_dirs).await?;
        let history = |(repository, refs): (&Repository, Refs)| History {
            top: Name(
                repository
                    .top
                    .strip_prefix(view.workspace())
                    .unwrap_or(&repository.top)
                    .to_owned(),
            ),
            git_dir: Name(repository.own.clone()),
            start: refs.get("HEAD").cloned(),
            head: refs.get("HEAD").cloned(),
            known: refs.into_values().collect(),
            ..History::default()
        };
        Ok(repositories.into_iter().zip(all).map(history).collect())
    }

    /// Brings the histories up to date whose git folders hold one of the `changed` files.
    pub async fn update_histories(self, view: &mut View, changed: &[PathBuf]) -> Result<()> {
        let mut histories = view.manifest.histories.clone();
        let is_changed = |history: &History| {
            let common =
                Repository::with_git_folder(view.workspace(), history.git_dir.0.clone()).common;
            changed.iter().any(|path| path.starts_with(&common))
        };
        if !histories.iter().any(is_changed) {
            return Ok(());
        }
        histories.retain(|history| history.kept_in.is_none());
        // The commits that a submodule must have, each with the git folder that names it.
        let mut links = BTreeMap::new();
        for history in histories.iter_mut().filter(|it| is_changed(it)) {
            if !view.has_tree() {
                // The host's refs show in such a view.
                let host = self.on_host(view, &history.git_dir.0, Access::Read)?;
                history.known.extend(
                    refs_of(&host, &[&host.git_dir])
                        .await?
                        .into_iter()
                        .flat_map(Refs::into_values),
                );
            }
            let place = self.on_view(view, view.bare_layers()?, &history.git_dir.0)?;
            let commits = history.find_tips(&place, &links).await?;
            for (path, [_, new]) in place.changes_of(commits.as_bytes()).await? {
                let link = new.filter(|blob| blob.is_gitlink());
                links.extend(
                    link.map(|link| (link.id, (history.top.0.join(path), history.git_dir.clone()))),
                );
            }
        }
        for (id, (top, named_in)) in links {
            if histories.iter().any(|it| {
                it.kept_in.is_none()
                    && (it.top.0 == top
                        || it.known.contains(&id)
                        || it.tips.values().any(|tip| *tip == id))
            }) {
                continue;
            }
            let git_dir = view.workspace().join(&top).join(".git");
            let place = self.on_view(view, view.bare_layers()?, &git_dir)?;
            // One that is on a remote can be had from there.
            let unpushed = place
                .text(
                    r#"git rev-list --max-count=1 "$1" --not --remotes || true"#,
                    &[&id],
                )
                .await?;
            if !unpushed.is_empty() {
                histories.push(History {
                    top: Name(top),
                    git_dir: Name(git_dir),
                    tips: BTreeMap::from([(format!("refs/modules/{id}"), id)]),
                    kept_in: Some(named_in),
                    ..History::default()
                });
            }
        }
        let tips = |all: &[History]| BTreeSet::from_iter(all.iter().flat_map(|it| it.tips.clone()));
        let [now, before] = [&histories, &view.manifest.histories].map(|all| tips(all));
        view.manifest.unfetched =
            !now.is_empty() && (view.manifest.unfetched || !now.is_subset(&before));
        view.manifest.histories = histories;
        Ok(())
    }
}

impl History {
    /// Returns the new commits, one on each line.
    async fn find_tips<T>(
        &mut self,
        place: &Place<'_>,
        links: &BTreeMap<String, T>,
    ) -> Result<String> {
        let mut refs = refs_of(place, &[&place.git_dir])
            .await?
            .pop()
            .unwrap_or_default();
        self.head = refs.get("HEAD").cloned();
        let is_runs_own = |name: &str| {
            ["HEAD", "refs/stash"].contains(&name)
                || name.starts_with("refs/heads/")
                || name.starts_with("refs/tags/")
        };
        refs.retain(|name, id| is_runs_own(name) && !self.known.contains(id));
        let named: HashSet<_> = refs.values().cloned().collect();
        let unnamed = links.keys().filter(|id| !named.contains(*id));
        refs.extend(unnamed.map(|id| (format!("refs/modules/{id}"), id.clone())));
        let mut commits = String::new();
        if !refs.is_empty() {
            let input = lines("", refs.values()) + &lines("^", &self.known);
            commits = text(
                &place
                    .run(
                        "git rev-list --ignore-missing --stdin",
                        &[],
                        input.as_bytes(),
                    )
                    .await?,
            ) + "\n";
        }
        let new: HashSet<_> = commits.lines().collect();
        refs.retain(|name, id| new.contains(&**id) || name.starts_with("refs/tags/"));
        self.tips = refs;
        Ok(commits.trim_start().to_owned())
    }
}

async fn refs_of(place: &Place<'_>, git_dirs: &[&Path]) -> Result<Vec<Refs>> {
    // It fails if there are none, or if a run has removed the repository.
    let script =
        "git version > /dev/null; for GIT_DIR; do git show-ref --head || true; echo end; done";
    let git_dirs = Vec::from_iter(git_dirs.iter().map(|path| path.as_os_str()));
    let listing = text(&place.run_on_paths(script, &git_dirs, &[]).await?);
    let mut all = vec![Refs::new()];
    for line in listing.lines() {
        match (line.split_once(' '), all.last_mut()) {
            (Some((id, name)), Some(refs)) if is_id(id) => {
                drop(refs.insert(name.into(), id.into()))
            }
            _ => all.push(Refs::new()),
        }
    }
    all.pop();
    Ok(all)
}
