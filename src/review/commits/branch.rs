//! Makes a new branch in the host's repository.

use cordon_sandbox::plan::Access;

use super::super::views::View;
use super::git::{Git, Place};
use super::proposal::{Proposal, own_history};
use crate::api::{Code, JobId, Result};

impl Git<'_> {
    pub async fn make_branch(self, view: &View, job: JobId, proposal: &Proposal) -> Result<()> {
        let host = self.on_host(view, &own_history(view)?.git_dir.0, Access::Write)?;
        // With an empty old value, it fails if somebody has made that branch meanwhile.
        let script = r#"git update-ref --no-deref -m "cordon: $1" "$2" "$3" """#;
        host.text(
            script,
            &[&job.to_string(), &proposal.reference, &proposal.tip],
        )
        .await
        .map(drop)
    }

    /// Takes back [`Self::make_branch`], unless the branch has moved since.
    pub async fn remove_branch(self, view: &View, proposal: &Proposal) -> Result<()> {
        let host = self.on_host(view, &own_history(view)?.git_dir.0, Access::Write)?;
        let script = r#"git update-ref --no-deref -d "$1" "$2""#;
        host.text(script, &[&proposal.reference, &proposal.tip])
            .await
            .map(drop)
    }
}

impl Place<'_> {
    /// Returns the branch's full name.
    pub(super) async fn require_free(&self, name: &str) -> Result<String> {
        let reference = format!("refs/heads/{name}");
        let is_special = name.starts_with('-')
            || name.starts_with("refs/")
            || name.contains('\0')
            || ["HEAD", "@"].contains(&name);
        if is_special
            || self
                .text(r#"git check-ref-format "$1""#, &[&reference])
                .await
                .is_err()
        {
            return Err(Code::InvalidArgument
                .because(format_args!("{name:?} can't be the name of a branch")));
        }
        // A branch called origin/main would take the place of the remote's. Before its first commit,
        // the current branch has no ref.
        let script = r#"git for-each-ref --format='%(refname)' "refs/heads/$1" "refs/tags/$1" "refs/remotes/$1"
            test "$(git branch --show-current)" != "$1" || echo "refs/heads/$1""#;
        if let Some(existing) = self.text(script, &[name]).await?.lines().next() {
            return Err(Code::Conflict
                .because(format_args!("{existing} exists, and is never moved"))
                .fix("choose another name"));
        }
        // Git keeps `main/next` in a folder that would need the name of `main`.
        for (end, _) in name.match_indices('/') {
            let other = format!("refs/heads/{}", &name[..end]);
            if self
                .text(r#"git show-ref --verify "$1""#, &[&other])
                .await
                .is_ok()
            {
                let error = Code::Conflict.because(format_args!(
                    "{other} exists, so git can have no {reference}"
                ));
                return Err(error.fix("choose another name"));
            }
        }
        Ok(reference)
    }
}
