//! Puts a view's work on a new branch of the host's repository.
//!
//! A run can forge any object in its view. So git on the view only proposes a pack, and git on the
//! host's own history says what that pack changes, before any of it is let in.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use tokio::task::block_in_place;

use super::git::Git;
use super::quarantine::{Quarantine, SCRATCH};
use super::tree::{Content, Node, is_folder};
use super::{LISTED_CHANGES, View};
use crate::git::{Head, Repository};
use crate::plan::Access;
use crate::store::remove_tree;
use crate::wire::{Changes, Code, Context, JobId, Name, Result, Review};

const PACK: &str = "pack/pack-view.pack";
const NAMED_PATHS: usize = 10;

type ChangedPaths = BTreeMap<PathBuf, (Option<Node>, Option<Node>)>;

/// A branch that can be made.
pub struct Proposal {
    reference: String,
    tip: String,
    /// Each path that one of its new commits changes, from what to what.
    paths: ChangedPaths,
    notes: Vec<String>,
}

impl Proposal {
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.paths.keys().map(PathBuf::as_path)
    }
}

impl View {
    /// What the run's `HEAD` is called in the view.
    fn own_head(&self) -> &str {
        let Head { branch, commit } = &self.manifest.start;
        let has_written = |path: &Path| {
            self.changed_git_folder()
                .is_some_and(|git| git.file(path).is_ok())
        };
        let head = Repository::of_work_tree(self.workspace())
            .and_then(|it| Some(it.own.strip_prefix(&it.common).ok()?.join("HEAD")));
        if head.is_some_and(|head| has_written(&head)) {
            return "HEAD";
        }
        let moved = branch
            .as_ref()
            .filter(|branch| has_written(branch.as_ref()) || has_written("packed-refs".as_ref()));
        moved.or(commit.as_ref()).map_or("HEAD", String::as_str)
    }

    /// The commit that the view's work ends in. The host may have moved `HEAD` since the bundle was
    /// made.
    pub(super) fn last_commit(&self) -> Result<String> {
        let bundled = self
            .bundled_tips()?
            .into_iter()
            .find(|(_, name)| name == "HEAD");
        let is_plain = |commit: &String| commit.bytes().all(|byte| byte.is_ascii_hexdigit());
        Ok(bundled
            .map(|(commit, _)| commit)
            .filter(is_plain)
            .unwrap_or_else(|| self.own_head().into()))
    }

    /// The files whose state in the view is to be committed, and whether each is there. `added`
    /// are those that its commits have added.
    fn uncommitted<'a>(
        &'a self,
        committed: &'a [PathBuf],
        added: &'a [PathBuf],
    ) -> BTreeMap<&'a Path, bool> {
        let records = &self.manifest.paths;
        let changed = records
            .iter()
            .filter(|(_, record)| record.is_changed() && !record.ignored);
        let paths = changed.map(|(Name(path), _)| path).chain(committed);
        let is_there = |path: &'a PathBuf| {
            let view = records.get(path.as_path())?.view.as_ref();
            Some((path.as_path(), view.is_some() && !is_folder(view)))
        };
        // A file that came and went has left no trace.
        let gone = added.iter().filter(|path| {
            !records.contains_key(path.as_path()) && !self.workspace().join(path).exists()
        });
        paths
            .filter_map(is_there)
            .chain(gone.map(|path| (path.as_path(), false)))
            .collect()
    }

    fn is_in_inner_repository(&self, path: &Path) -> bool {
        let folders = path
            .ancestors()
            .filter(|folder| !folder.as_os_str().is_empty());
        folders
            .into_iter()
            .any(|folder| self.workspace().join(folder).join(".git").exists())
    }
}

impl Git<'_> {
    /// Changes nothing of the host's.
    pub async fn propose_branch(&self, view: &View, job: JobId, name: &str) -> Result<Proposal> {
        view.require_kept()?;
        block_in_place(|| remove_tree(&view.folder.join("branch")))
            .cannot("remove an earlier attempt")?;
        let on_host = self.quarantine(
            view,
            "checked",
            self.context(view.workspace(), Access::Read, Access::Read)?,
        )?;
        let reference = on_host.require_free(name).await?;

        let on_view = self.quarantine(view, "made", self.on_view(view)?)?;
        let mut notes = Vec::new();
        let tip = on_view.commit_all(view, job, &mut notes).await?;
        let wanted = [tip.as_bytes(), b"\n", &self.known(view).await?].concat();
        let pack =
            File::create(view.folder.join("branch/checked").join(PACK)).cannot("create a pack")?;
        on_view
            .run(
                &["pack-objects", "--quiet", "--revs", "--stdout"],
                &wanted,
                Some(&pack),
            )
            .await?;

        on_host
            .line(&["index-pack", "--strict", &format!("{SCRATCH}/{PACK}")])
            .await?;
        let known = [
            "--ignore-missing",
            "--not",
            "--branches",
            "--remotes",
            "--tags",
            "HEAD",
        ];
        let mut commits = on_host
            .run(
                &[&["rev-list", "--reverse", "--topo-order", &tip], &known[..]].concat(),
                &[],
                None,
            )
            .await?;
        // A merge can take its files from anywhere, so the ends are compared too.
        if let Some(start) = &view.manifest.start.commit {
            commits.extend(format!("{tip} {start}\n").bytes());
        }
        let each = [
            "diff-tree",
            "--stdin",
            "-r",
            "--diff-merges=first-parent",
            "--root",
            "--no-commit-id",
            "--no-renames",
            "--ignore-submodules=none",
            "-z",
        ];
        let paths = changed_paths(&on_host.run(&each, &commits, None).await?);
        notes.extend(self.notes_on_uncommitted(view, &paths).await);
        Ok(Proposal {
            reference,
            tip,
            paths,
            notes,
        })
    }

    /// The run saw the host's files as they were, and not as they were committed.
    async fn notes_on_uncommitted(&self, view: &View, on_branch: &ChangedPaths) -> Option<String> {
        let changed = self.changed_on_host(view).await.ok()?;
        let was_seen = |path: &Path| {
            view.manifest
                .paths
                .get(path)
                .is_some_and(|record| record.original.is_some())
        };
        let taken = on_branch.iter().filter(|(path, (from, _))| {
            was_seen(path) && (from.is_none() || changed.contains(path))
        });
        let taken: Vec<_> = taken
            .take(NAMED_PATHS)
            .map(|(path, _)| Name(path.clone()).to_string())
            .collect();
        match (taken.is_empty(), changed.is_empty()) {
            (true, true) => None,
            (true, false) => Some(
                "the workspace has uncommitted changes of its own, which are not on the branch"
                    .into(),
            ),
            (false, _) => Some(format!(
                "the workspace has uncommitted work in files that the run changed, and the branch may hold that too: {}",
                taken.join(", ")
            )),
        }
    }

    pub async fn make_branch(
        &self,
        view: &mut View,
        job: JobId,
        proposal: Proposal,
    ) -> Result<Changes> {
        let Proposal {
            reference,
            tip,
            paths,
            mut notes,
        } = proposal;
        let mut on_host = self.quarantine(
            view,
            "checked",
            self.context(view.workspace(), Access::Read, Access::Write)?,
        )?;
        // From here on, git writes to the repository.
        std::mem::swap(&mut on_host.objects, &mut on_host.alternate);
        let wanted = [tip.as_bytes(), b"\n", &self.known(view).await?].concat();
        let place = on_host.objects.join("pack/pack");
        let copy = [
            "pack-objects",
            "--quiet",
            "--revs",
            "--non-empty",
            &place.to_string_lossy(),
        ];
        on_host.run(&copy, &wanted, None).await?;
        // With an empty old value, it fails if somebody has made that branch meanwhile.
        on_host
            .line(&[
                "update-ref",
                "--no-deref",
                "-m",
                &format!("cordon: {job}"),
                &reference,
                &tip,
                "",
            ])
            .await?;

        let mut others = view.bundled_refs(job)?;
        others.retain(|(name, _)| name != "HEAD");
        let fetched = self.fetch(view, others).await?;
        notes.extend(
            fetched
                .iter()
                .map(|name| format!("further commits are in {name}")),
        );
        block_in_place(|| {
            view.manifest.review = Review::Applied;
            view.save()?;
            remove_tree(&view.folder.join("branch")).cannot("remove the pack")?;
            let steps = paths
                .iter()
                .map(|(path, (from, to))| (path.as_path(), from.as_ref(), to.as_ref()));
            let mut changes = view.manifest.list(steps, LISTED_CHANGES);
            changes
                .changes
                .iter_mut()
                .for_each(|change| change.conflict = false);
            let left = view.changes(Path::new(""), 0);
            Ok(Changes {
                reference: Some(reference),
                notes,
                changes: changes.changes,
                more_changes: changes.more_changes,
                ..left
            })
        })
    }
}

impl Quarantine<'_> {
    /// Returns the branch's full name.
    async fn require_free(&self, name: &str) -> Result<String> {
        let reference = format!("refs/heads/{name}");
        let is_special = name.starts_with('-')
            || name.starts_with("refs/")
            || name.contains('\0')
            || ["HEAD", "@"].contains(&name);
        if is_special || self.line(&["check-ref-format", &reference]).await.is_err() {
            return Err(Code::InvalidArgument
                .because(format_args!("{name:?} can't be the name of a branch")));
        }
        // A branch called origin/main would take the place of the remote's.
        let taken = ["heads", "tags", "remotes"].map(|kind| format!("refs/{kind}/{name}"));
        let existing = self
            .line(&[
                "for-each-ref",
                "--count=1",
                "--format=%(refname)",
                &taken[0],
                &taken[1],
                &taken[2],
            ])
            .await?;
        // Before its first commit, the current branch has no ref.
        let current = self.line(&["branch", "--show-current"]).await?;
        if !existing.is_empty() || current == name {
            let existing = if existing.is_empty() {
                &reference
            } else {
                &existing
            };
            return Err(Code::Conflict
                .because(format_args!("{existing} exists, and is never moved"))
                .fix("choose another name"));
        }
        // Git keeps `main/next` in a folder that would need the name of `main`.
        for (end, _) in name.match_indices('/') {
            let other = format!("refs/heads/{}", &name[..end]);
            if self.line(&["show-ref", "--verify", &other]).await.is_ok() {
                let error = Code::Conflict.because(format_args!(
                    "{other} exists, so git can have no {reference}"
                ));
                return Err(error.fix("choose another name"));
            }
        }
        Ok(reference)
    }

    /// Commits what the run has left uncommitted, on top of its own commits. Returns the last
    /// commit.
    async fn commit_all(&self, view: &View, job: JobId, notes: &mut Vec<String>) -> Result<String> {
        let parent = self
            .line(&[
                "rev-list",
                "--max-count=1",
                "--ignore-missing",
                &view.last_commit()?,
                "--",
            ])
            .await?;
        let parent = Some(&*parent).filter(|name| !name.is_empty());
        let start = view.manifest.start.commit.as_deref();
        self.line(&["read-tree", parent.unwrap_or("--empty")])
            .await?;
        let before = self.line(&["write-tree"]).await?;

        let mut committed = BTreeMap::new();
        if let Some((start, parent)) = start.zip(parent) {
            committed = changed_paths(
                &self
                    .run(&["diff-tree", "-r", "-z", start, parent], &[], None)
                    .await?,
            );
        }
        let added: Vec<_> = committed
            .iter()
            .filter(|(_, (from, _))| from.is_none())
            .map(|(path, _)| path.clone())
            .collect();
        let committed: Vec<_> = committed.into_keys().collect();
        let mut files = view.uncommitted(&committed, &added);
        if files
            .extract_if(.., |path, _| view.is_in_inner_repository(path))
            .count()
            > 0
        {
            notes
                .push("changes in a submodule or a nested repository are not on the branch".into());
        }
        // Removals come first, as a folder may have taken a file's place.
        for (flag, wanted) in [("--force-remove", false), ("--add", true)] {
            let paths = files.iter().filter(|(_, is_there)| **is_there == wanted);
            let list: Vec<_> = paths
                .flat_map(|(path, _)| [path.as_os_str().as_bytes(), b"\0"].concat())
                .collect();
            self.run(
                &["update-index", flag, "--replace", "-z", "--stdin"],
                &list,
                None,
            )
            .await?;
        }

        let tree = self.line(&["write-tree"]).await?;
        if tree == before {
            let nothing = || {
                Code::InvalidArgument
                    .because("the view has neither a commit nor a change to put on a branch")
            };
            return parent
                .filter(|_| parent != start)
                .map(String::from)
                .ok_or_else(nothing);
        }
        let message = format!("Add the uncommitted changes of {job}");
        let mut args = vec!["commit-tree", "--no-gpg-sign", "-m", &message, &tree];
        args.extend(parent.into_iter().flat_map(|parent| ["-p", parent]));
        if self.line(&["var", "GIT_AUTHOR_IDENT"]).await.is_err() {
            args.splice(
                ..0,
                [
                    "-c",
                    "user.name=cordon",
                    "-c",
                    "user.email=cordon@localhost",
                ],
            );
        }
        self.line(&args).await
    }
}

/// Reads `git diff-tree -z` of one commit after another. Of a node, only the kind is real.
fn changed_paths(listing: &[u8]) -> ChangedPaths {
    let node = |mode: Option<&[u8]>| match mode? {
        b"000000" => None,
        b"120000" => Some(Node::Link {
            target: Name::default(),
        }),
        _ => Some(Node::File {
            mode: 0,
            content: Content::Stamp(String::new()),
        }),
    };
    let mut paths = BTreeMap::new();
    let mut fields = listing.split(|byte| *byte == 0);
    while let Some((header, path)) = fields.next().zip(fields.next()) {
        let (from, to) = (node(header.get(1..7)), node(header.get(8..14)));
        let path = PathBuf::from(OsStr::from_bytes(path));
        let (first, last) = paths.entry(path).or_insert((from.clone(), None));
        // One that came and went is listed as deleted.
        if to.is_none() && first.is_none() {
            *first = from;
        }
        *last = to;
    }
    paths
}
