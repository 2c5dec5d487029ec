//! The commits of a submodule land as they were made, so they are checked instead of corrected.

use std::collections::BTreeMap;

use cordon_sandbox::plan::Access;
use tokio::task::block_in_place;

use super::super::manifest::{Advance, History};
use super::super::views::View;
use super::git::{Blob, Git, lines};
use crate::api::text::listed;
use crate::api::{Code, Context, Name, Result};
use crate::workspace::snapshot::{EMPTY, Hash, Node};

impl Git<'_> {
    /// Fails if its commits hold a file of the user's that the diff does not show. Returns a note if
    /// they hold the user's work in a file that the run has changed too.
    pub(super) async fn check_submodule(
        self,
        view: &View,
        inner: &History,
    ) -> Result<Option<String>> {
        let place = match view.has_tree() || view.manifest.unfetched {
            true => self.on_view(view, view.bare_layers()?, &inner.git_dir.0)?,
            false => self.on_host(view, &inner.git_dir.0, Access::Read)?,
        };
        let ends = lines("", &inner.head) + &lines("^", &inner.known);
        let script = "git rev-list --reverse --topo-order --no-merges --ignore-missing --stdin";
        let commits = place.run(script, &[], ends.as_bytes()).await?;
        // What each file was before the first commit that changes it.
        let mut before = BTreeMap::new();
        for (path, [old, new]) in place.changes_of(&commits).await? {
            if !old.iter().chain(&new).any(Blob::is_gitlink) {
                before.entry(inner.top.0.join(path)).or_insert(old);
            }
        }

        let bases = block_in_place(|| view.base()).cannot("read the view's snapshot")?;
        let snapshot = bases.of(view.workspace()).unwrap_or(&EMPTY);
        let (mut unshown, mut mixed) = (Vec::new(), Vec::new());
        for (path, old) in before {
            let record = view.manifest.records.get(path.as_path());
            let Some(record) = record.filter(|it| it.is_pending() || it.is_applied()) else {
                // Otherwise the run has made it, and has removed it again.
                if old.is_some() || snapshot.node(&path).is_some() {
                    unshown.push(Name(path));
                }
                continue;
            };
            let is_committed = match (record.original().and_then(Node::hash), old) {
                (None, _) => true,
                (Some(_), None) => false,
                (seen, Some(old)) => {
                    let content = place
                        .run(
                            r#"git cat-file blob "$1" | head -c 17000000"#,
                            &[&old.id],
                            &[],
                        )
                        .await?;
                    Hash::of(&content[..]).ok() == seen
                }
            };
            mixed.extend((!is_committed).then_some(Name(path)));
        }
        if !unshown.is_empty() {
            let error = format!(
                "nothing was changed, since a submodule's commits hold what the diff does not show, \
                 such as your uncommitted work: {}",
                listed(&unshown)
            );
            return Err(Code::Conflict
                .because(error)
                .fix("resume the view and take that out of its commits, or apply only its files"));
        }
        Ok((!mixed.is_empty()).then(|| {
            format!(
                "a submodule's commits may also hold your uncommitted work in: {}",
                listed(&mixed)
            )
        }))
    }

    /// How to move a submodule to the view's commit. `None` if the user has moved it, or if its
    /// branch would lose commits.
    pub async fn submodule_advance(self, view: &View, inner: &History) -> Result<Option<Advance>> {
        let host = self.on_host(view, &inner.git_dir.0, Access::Read)?;
        let (reference, from) = host.current_branch().await?;
        let (Some(start), Some(head)) = (&inner.start, &inner.head) else {
            return Ok(None);
        };
        let is_onward = reference == "HEAD" || host.is_ancestor(start, head).await;
        Ok((is_onward && from == inner.start).then(|| Advance {
            git_dir: inner.git_dir.clone(),
            reference,
            from,
            to: head.clone(),
        }))
    }
}
