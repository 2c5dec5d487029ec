//! Makes the commits that are to land, and lets them in once their changes are known.
//!
//! They are made in a scratch layer over the host's repository, where the view's files and so its
//! filters are. A second layer gets them as a pack, and says what they change.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use bstr::ByteSlice;
use cordon_sandbox::plan::Access;
use tokio::task::block_in_place;

use super::super::manifest::History;
use super::super::views::View;
use super::git::{Blob, Git, Place, text};
use super::own_work::{Files, OwnWork};
use super::signatures::Signing;
use super::transfer::{copy_lfs_objects, transfer};
use crate::api::text::listed;
use crate::api::{Cause, Code, JobId, Name, Result};
use crate::store::StagingDir;
use crate::workspace::snapshot::{Content, Node};

/// What the host has already.
const NOT_THE_HOSTS: &str = "--ignore-missing --not --branches --remotes --tags HEAD";

pub enum Goal {
    /// A new branch of this name, with one more commit for what the run has left uncommitted.
    NewBranch(String),
    CurrentBranch,
}

pub struct Proposal {
    scratch: StagingDir,
    pub(in crate::review) reference: String,
    /// Where that is now.
    pub(in crate::review) old_tip: Option<String>,
    pub(in crate::review) tip: String,
    /// Each path that one of its new commits changes, from what to what. Of a node, only the kind is
    /// real.
    pub(in crate::review) paths: BTreeMap<PathBuf, [Option<Node>; 2]>,
    pub(in crate::review) notes: Vec<String>,
    /// The subject of each commit that has been signed for it.
    pub(in crate::review) signed: Vec<String>,
}

impl Git<'_> {
    /// Changes nothing of the host's.
    pub async fn propose(
        self,
        view: &View,
        job: JobId,
        goal: &Goal,
        signing: Signing<'_>,
    ) -> Result<Proposal> {
        view.require_kept()?;
        let history = own_history(view)?;
        let git_dir = &history.git_dir.0;
        let host = self.on_host(view, git_dir, Access::Read)?;
        let (reference, old_tip) = match goal {
            Goal::NewBranch(name) => (host.require_free(name).await?, None),
            Goal::CurrentBranch => host.current_branch().await?,
        };
        let scratch = view.store.staging_dir()?;
        let made = self.in_scratch(view, git_dir, scratch.path.join("made"))?;
        let ends = Vec::from_iter(history.start.iter().chain(&history.head).cloned());
        if view.has_tree() || view.manifest.unfetched {
            // The host may have rebased and pruned even the commit at which the view began.
            let source = self.on_view(view, view.bare_layers()?, git_dir)?;
            transfer(view, &source, &made, &ends, &history.known).await?;
        }
        let [mut start, mut head] = [None, None];
        for (name, found) in [(&history.start, &mut start), (&history.head, &mut head)] {
            if let Some(name) = name {
                *found = Some(
                    made.text(r#"git rev-parse --verify "$1^{commit}""#, &[name])
                        .await?,
                );
            }
        }

        let mut notes = Vec::new();
        let tip = made
            .own_commits(
                view,
                job,
                goal,
                [start.as_deref(), head.as_deref()],
                &mut notes,
            )
            .await?;
        let tip = match goal {
            Goal::NewBranch(_) => tip,
            Goal::CurrentBranch => {
                made.replay(start.as_deref(), &tip, old_tip.as_deref())
                    .await?
            }
        };

        let base = match goal {
            Goal::CurrentBranch => &old_tip,
            Goal::NewBranch(_) => &start,
        };
        let signed = made
            .sign_all(tip, history.known.iter().chain(base), signing)
            .await?;
        let tip = signed.tip;
        notes.extend(signed.note);

        let checked = self.in_scratch(view, git_dir, scratch.path.join("checked"))?;
        transfer(
            view,
            &made,
            &checked,
            std::slice::from_ref(&tip),
            &history.known,
        )
        .await?;
        let mut commits = checked.new_commits("", &tip, base.as_deref()).await?;
        // A merge can take its files from anywhere, so the ends are compared too.
        commits.extend(base.iter().map(|base| format!("{tip} {base}\n")));
        let mut paths = BTreeMap::new();
        for (path, sides) in checked.changes_of(commits.as_bytes()).await? {
            let [from, to] = sides.map(|blob| blob.map(node_like));
            let [first, last] = paths.entry(path).or_insert([from.clone(), None]);
            // One that came and went is listed as deleted.
            if to.is_none() && first.is_none() {
                *first = from;
            }
            *last = to;
        }
        for inner in view.manifest.linked_histories(&paths) {
            notes.extend(self.check_submodule(view, inner).await?);
        }
        Ok(Proposal {
            scratch,
            reference,
            old_tip,
            tip,
            paths,
            notes,
            signed: signed.subjects,
        })
    }

    /// Gives the host all that the proposal's commits need. No ref names them yet.
    pub async fn admit(self, view: &View, proposal: &Proposal) -> Result<()> {
        let history = own_history(view)?;
        let checked = self.in_scratch(
            view,
            &history.git_dir.0,
            proposal.scratch.path.join("checked"),
        )?;
        let host = self.on_host(view, &history.git_dir.0, Access::Write)?;
        transfer(
            view,
            &checked,
            &host,
            std::slice::from_ref(&proposal.tip),
            &history.known,
        )
        .await?;
        let Some(common) = view.manifest.repository().map(|it| it.common) else {
            return Ok(());
        };
        let filtered = view.layers().iter().find_map(|layer| {
            let inner = common.strip_prefix(&layer.host).ok()?;
            Some(
                proposal
                    .scratch
                    .path
                    .join("made")
                    .join(layer.upper)
                    .join(inner),
            )
        });
        let mut sources = [view.upper_path(&common), filtered].into_iter();
        block_in_place(|| sources.try_for_each(|from| copy_lfs_objects(from, &common)))
    }
}

pub fn own_history(view: &View) -> Result<&History> {
    view.manifest.own_history().ok_or_else(|| {
        let error = format!("{} is no git repository", view.workspace().display());
        Code::InvalidArgument
            .because(error)
            .fix("apply its files instead")
    })
}

impl Place<'_> {
    /// The view's commits without the user's uncommitted work. Returns the last.
    async fn own_commits(
        &self,
        view: &View,
        job: JobId,
        goal: &Goal,
        [start, head]: [Option<&str>; 2],
        notes: &mut Vec<String>,
    ) -> Result<String> {
        let empty = self.empty_tree().await?;
        let start_tree = start.unwrap_or(&empty);
        let (mut listing, mut in_commits) = (String::new(), BTreeSet::new());
        if let Some(head) = head {
            listing = self.new_commits("--parents", head, start).await?;
            let commits: String = listing
                .lines()
                .flat_map(|line| [line.split(' ').next().unwrap_or(line), "\n"])
                .collect();
            in_commits.extend(
                self.changes_of(commits.as_bytes())
                    .await?
                    .into_iter()
                    .map(|(path, _)| path),
            );
        }
        let own = BTreeSet::from_iter(listing.lines().flat_map(|line| line.split(' ').next()));
        let others = listing
            .split_whitespace()
            .filter(|id| !own.contains(id) && Some(*id) != start);
        let mut work = OwnWork::new(view, self, start_tree, &in_commits, &others.collect()).await?;
        let mut copies = HashMap::<&str, Option<String>>::new();
        for line in listing.lines() {
            let mut ids = line.split(' ');
            let commit = ids.next().unwrap_or_default();
            let parents = Vec::from_iter(
                ids.filter_map(|id| copies.get(id).cloned().unwrap_or(Some(id.into()))),
            );
            let corrections = work.corrections(commit).await?;
            let is_as_it_was = corrections.is_empty() && parents.iter().eq(line.split(' ').skip(1));
            if !is_as_it_was {
                let tree = self.tree_with(commit, &corrections).await?;
                copies.insert(commit, self.copy_commit(commit, &tree, &parents).await?);
            }
        }
        let mut tip = head.and_then(|head| copies.remove(head).unwrap_or(Some(head.into())));

        let last = tip.clone().unwrap_or(empty.clone());
        let mut unshown = self.delta(start_tree, &last).await?;
        unshown.retain(|path, [_, new]| {
            new.as_ref().is_some_and(|it| !it.is_gitlink()) && !work.is_shown(path)
        });
        if let Goal::NewBranch(_) = goal {
            let mut files = work.final_files().await?;
            files.extend(
                unshown
                    .into_keys()
                    .map(|path| (path.clone(), work.at_start(&path))),
            );
            tip = self.commit_rest(job, tip, &last, &files).await?;
            notes.extend(work.has_inner_changes().then(|| {
                "files in a submodule or a nested repository are not on the branch".into()
            }));
        } else if !unshown.is_empty() {
            let names = listed(&Vec::from_iter(unshown.into_keys().map(Name)));
            let error = format!(
                "nothing was changed, since the commits change what the diff does not show: {names}"
            );
            return Err(Code::Conflict
                .because(error)
                .fix("make a branch instead, and read its commits"));
        }
        notes.extend(work.has_removed.then(|| {
            "your own uncommitted changes, which the run saw, are left out of the commits".into()
        }));
        if !work.mixed.is_empty() {
            let names = listed(&Vec::from_iter(&work.mixed));
            notes.push(format!("you had uncommitted work in files that the run changed, and the commits hold that too: {names}"));
        }
        tip.filter(|tip| Some(&**tip) != start).ok_or_else(|| {
            Code::InvalidArgument.because(match goal {
                Goal::NewBranch(_) => {
                    "the view has neither a commit nor a change to put on a branch"
                }
                Goal::CurrentBranch if work.has_removed => {
                    "the view's commits hold nothing but your own uncommitted changes"
                }
                Goal::CurrentBranch => "the view has no commit to put on the current branch; those that it made before an apply and a resume are under refs/cordon/",
            }).caused_by(Cause::NothingToLand)
        })
    }

    /// Oldest first, each on a line.
    async fn new_commits(&self, options: &str, tip: &str, start: Option<&str>) -> Result<String> {
        let script =
            format!(r#"git rev-list --reverse --topo-order {options} "$1" {NOT_THE_HOSTS} $2 --"#);
        let listing = self
            .run(&script, &[tip, start.unwrap_or_default()], &[])
            .await?;
        Ok(String::from_utf8_lossy(&listing).into_owned())
    }

    /// Adds a commit with `files` to `tip`, unless they change nothing.
    async fn commit_rest(
        &self,
        job: JobId,
        tip: Option<String>,
        last: &str,
        files: &Files,
    ) -> Result<Option<String>> {
        let tree = self.tree_with(last, files).await?;
        let script = r#"test "$2" != "$(git rev-parse "$1^{tree}")" || exit 0
            git var GIT_AUTHOR_IDENT > /dev/null 2>&1 || name='-c user.name=cordon -c user.email=cordon@localhost'
            git $name commit-tree --no-gpg-sign -m "$3" "$2" ${4:+-p} $4"#;
        let message = format!("Add the uncommitted changes of {job}");
        let commit = self
            .text(
                script,
                &[last, &tree, &message, tip.as_deref().unwrap_or_default()],
            )
            .await?;
        Ok(Some(commit).filter(|it| !it.is_empty()).or(tip))
    }

    async fn tree_with(&self, base: &str, files: &Files) -> Result<String> {
        let mut input = Vec::new();
        let none = Blob {
            mode: "0".into(),
            id: "0".repeat(base.len()),
        };
        // Removals come first, as a folder may have taken a file's place.
        let (removed, present): (Vec<_>, Vec<_>) =
            files.iter().partition(|(_, blob)| blob.is_none());
        for (path, blob) in removed.into_iter().chain(present) {
            let Blob { mode, id } = blob.as_ref().unwrap_or(&none);
            input.extend(
                [
                    format!("{mode} {id}\t").as_bytes(),
                    path.as_os_str().as_bytes(),
                    b"\0",
                ]
                .concat(),
            );
        }
        let script =
            r#"scratch read-tree "$1"; scratch update-index -z --index-info; scratch write-tree"#;
        Ok(text(&self.run(script, &[base], &input).await?))
    }

    /// Gives `commit` another tree and other parents. If that leaves it without a change, it is
    /// dropped, and its parent is returned.
    pub(super) async fn copy_commit(
        &self,
        commit: &str,
        tree: &str,
        parents: &[String],
    ) -> Result<Option<String>> {
        let script = r#"tree() { git rev-parse --verify --quiet "$1^{tree}" || git hash-object -t tree /dev/null; }
            test "$2" = "$(tree "$3")" && test "$(tree "$1")" != "$(tree "$1^")" && test $# -le 3 || git cat-file commit "$1""#;
        let mut args = vec![commit, tree];
        args.extend(parents.iter().map(String::as_str));
        let original = self.run(script, &args, &[]).await?;
        let Some((header, message)) = original.split_once_str("\n\n") else {
            return Ok(parents.first().cloned());
        };
        let mut copy =
            format!("tree {tree}\n{}", super::git::lines("parent ", parents)).into_bytes();
        // A signature would no longer fit.
        let is_kept = |line: &&[u8]| {
            ["author ", "committer ", "encoding "]
                .iter()
                .any(|name| line.starts_with(name.as_bytes()))
        };
        for line in header.lines().filter(is_kept) {
            copy.extend([line, b"\n"].concat());
        }
        copy.extend([b"\n", message].concat());
        Ok(Some(text(
            &self
                .run("git hash-object -t commit -w --stdin", &[], &copy)
                .await?,
        )))
    }
}

fn node_like(blob: Blob) -> Node {
    match &*blob.mode {
        "120000" => Node::Link {
            target: Name::default(),
        },
        _ => Node::File {
            mode: 0,
            content: Content::Unread {
                size: 0,
                modified: (0, 0),
            },
        },
    }
}
