//! Puts commits on top of the branch that the user is on, and takes them off again.
//!
//! This moves the branch and the index. The files are the journal's business.

use std::path::PathBuf;

use bstr::ByteSlice;
use cordon_sandbox::plan::Access;

use super::super::manifest::Advance;
use super::super::views::View;
use super::git::{Git, Place};
use crate::api::text::listed;
use crate::api::{Code, JobId, Name, Result};

/// Git is in the middle of something while one of these is in its folder.
const UNFINISHED: [&str; 5] = [
    "MERGE_HEAD",
    "rebase-merge",
    "rebase-apply",
    "sequencer",
    "BISECT_LOG",
];
const CURRENT: &str = "git symbolic-ref --quiet HEAD || echo HEAD";

impl Git<'_> {
    /// Fails if the user has staged something that `advance` would overwrite.
    pub async fn check_index(self, view: &View, advance: &Advance) -> Result<()> {
        let host = self.on_host(view, &advance.git_dir.0, Access::Write)?;
        let from = advance.from.clone().unwrap_or(host.empty_tree().await?);
        let checked = host
            .text(
                r#"git read-tree --dry-run -m -i "$1" "$2""#,
                &[&from, &advance.to],
            )
            .await;
        checked.map(drop).map_err(|error| {
            Code::Conflict
                .because(format_args!(
                    "nothing was changed, since the index can't take the commits: {error}"
                ))
                .fix("commit or unstage what you have staged in those files")
        })
    }

    /// Fails if the user has left the branch that `advance` has moved. Its commits would stay, and
    /// their files would be taken from another branch.
    pub async fn check_undo(self, view: &View, advance: &Advance) -> Result<()> {
        let Some(branch) = advance.reference.strip_prefix("refs/heads/") else {
            return Ok(());
        };
        let host = self.on_host(view, &advance.git_dir.0, Access::Read)?;
        if host.text(CURRENT, &[]).await? != advance.reference
            && host.commit(&advance.reference).await?.as_ref() == Some(&advance.to)
        {
            let error =
                format!("nothing was changed, since the commits are on {branch}, and you are not");
            return Err(Code::Conflict
                .because(error)
                .fix("switch to that branch first"));
        }
        Ok(())
    }

    /// Whether the branch still has the commits that `advance` has put there.
    pub async fn has_commits(self, view: &View, advance: &Advance) -> bool {
        match self.on_host(view, &advance.git_dir.0, Access::Read) {
            Ok(host) => host.is_ancestor(&advance.to, &advance.reference).await,
            Err(_) => false,
        }
    }

    /// In a sparse checkout, the files that an undo has removed again must not look deleted.
    pub async fn restore_sparseness(self, view: &View, removed: &[PathBuf]) -> Result<()> {
        let Some(Name(git_dir)) = &view.manifest.git_dir else {
            return Ok(());
        };
        if removed.is_empty() || !git_dir.join("info/sparse-checkout").exists() {
            return Ok(());
        }
        let script = r#"test "$(git config --bool core.sparseCheckout)" = true || exit 0
            xargs -0 git --literal-pathspecs ls-files -z --deleted -- | git update-index -z --skip-worktree --stdin"#;
        let list = bstr::join(
            "\0",
            removed
                .iter()
                .map(|path| path.as_os_str().as_encoded_bytes()),
        );
        let host = self.on_host(view, git_dir, Access::Write)?;
        host.run(script, &[], &list).await.map(drop)
    }

    /// Moves the current branch and the index, forwards or back. It changes nothing unless the
    /// branch is where that expects it.
    pub async fn move_branch(
        self,
        view: &View,
        job: JobId,
        advance: &Advance,
        is_undo: bool,
    ) -> Result<()> {
        let host = self.on_host(view, &advance.git_dir.0, Access::Write)?;
        let mut ends = [advance.from.as_deref().unwrap_or_default(), &advance.to];
        if is_undo {
            ends.reverse();
        }
        let script = format!(
            r#"test "$({CURRENT}) $(git rev-parse --verify --quiet HEAD)" = "$2 $3" || {{ echo "$2 has moved" >&2; exit 1; }}
            empty=$(git hash-object -t tree /dev/null)
            git read-tree -m -i "${{3:-$empty}}" "${{4:-$empty}}"
            git update-ref -m "cordon: $1" $(test "$4" || echo -d) "$2" $4 "$3" ||
                {{ git read-tree -m -i "${{4:-$empty}}" "${{3:-$empty}}"; exit 1; }}"#
        );
        host.text(
            &script,
            &[&job.to_string(), &advance.reference, ends[0], ends[1]],
        )
        .await
        .map(drop)
    }
}

impl Place<'_> {
    pub(super) async fn is_ancestor(&self, older: &str, newer: &str) -> bool {
        let script = r#"git merge-base --is-ancestor "$1" "$2""#;
        self.text(script, &[older, newer]).await.is_ok()
    }

    /// Its full name, and its commit.
    pub(super) async fn current_branch(&self) -> Result<(String, Option<String>)> {
        if let Some(name) = UNFINISHED
            .iter()
            .find(|name| self.git_dir.join(name).exists())
        {
            let error = format!(
                "nothing was changed, since git is in the middle of something: it has {name}"
            );
            return Err(Code::Conflict
                .because(error)
                .fix("finish or abort that first"));
        }
        Ok((self.text(CURRENT, &[]).await?, self.commit("HEAD").await?))
    }

    /// Repeats the commits from `start` to `tip` on top of `onto`, as a rebase would. Returns the last.
    pub(super) async fn replay(
        &self,
        start: Option<&str>,
        tip: &str,
        onto: Option<&str>,
    ) -> Result<String> {
        let refuse = |cause: String| {
            Code::Conflict
                .because(format_args!("nothing was changed, since {cause}"))
                .fix("make a branch instead, and merge or rebase that")
        };
        if let Some(start) = start
            && !self.is_ancestor(start, tip).await
        {
            return Err(refuse(
                "the run has rewritten or left the history that it began with".into(),
            ));
        }
        let Some(onto) = onto.filter(|onto| Some(*onto) != start) else {
            return match (start, onto) {
                (Some(_), None) => Err(refuse("the current branch has no commit".into())),
                _ => Ok(tip.into()),
            };
        };
        let script = r#"git rev-list --reverse --first-parent --parents "$1" --not "$2" $3 --"#;
        let listing = self
            .text(script, &[tip, onto, start.unwrap_or_default()])
            .await?;
        let mut current = onto.to_owned();
        for line in listing.lines() {
            let ids = Vec::from_iter(line.split(' ').map(String::from));
            let (commit, parent) = (&ids[0], ids.get(1));
            if parent == Some(&current) {
                current.clone_from(commit);
                continue;
            }
            // Git merges from the common ancestor, so the current tree is given the commit's parent.
            let script = r#"export GIT_AUTHOR_NAME=cordon GIT_AUTHOR_EMAIL=cordon GIT_COMMITTER_NAME=cordon GIT_COMMITTER_EMAIL=cordon
                ours=$(git commit-tree --no-gpg-sign -m - "$1^{tree}" ${3:+-p} $3)
                git merge-tree --write-tree --name-only --no-messages --allow-unrelated-histories -z "$ours" "$2" || test $? = 1"#;
            let args = [&*current, commit, parent.map_or("", String::as_str)];
            let merged = self.run(script, &args, &[]).await?;
            let mut fields = merged
                .split_str("\0")
                .filter(|field| !field.is_empty())
                .map(|field| field.to_str_lossy());
            let tree = fields.next().unwrap_or_default();
            let clashes = Vec::from_iter(fields);
            if !clashes.is_empty() {
                return Err(refuse(format!(
                    "the commits clash with the current branch in: {}",
                    listed(&clashes)
                )));
            }
            let parents = Vec::from_iter(
                [current.clone()]
                    .into_iter()
                    .chain(ids.iter().skip(2).cloned()),
            );
            current = self
                .copy_commit(commit, &tree, &parents)
                .await?
                .unwrap_or(current);
        }
        Ok(current)
    }
}
