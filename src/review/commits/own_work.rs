//! Separates a view's work from what the user had not committed when the view began.
//!
//! A run sees the user's files as they are, so its `git add -A` commits those too. The diff does not
//! show them, so they must not land.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::Mode;
use tokio::task::block_in_place;

use super::super::apply::{merge, merge_text};
use super::super::manifest::{Applied, Record};
use super::super::views::View;
use super::git::{Blob, Place, text};
use crate::api::{Context, Name, Result};
use crate::store::remove_tree;
use crate::workspace::snapshot::{Node, Objects, Snapshot, Tree, is_folder};

/// Some paths, each with what a tree has there.
pub type Files = BTreeMap<PathBuf, Option<Blob>>;

pub struct OwnWork<'a> {
    view: &'a View,
    place: &'a Place<'a>,
    /// The commit at which the view began, or the empty tree.
    start: &'a str,
    /// All its files.
    committed: HashMap<PathBuf, Blob>,
    /// The user's version of each file that differed from that commit.
    uncommitted: Files,
    /// What the other branches have changed that the view's commits merge. None of that is taken out.
    merged_in: Files,
    merges: HashMap<(PathBuf, Blob), Option<Blob>>,
    /// The files in which the user's work could not be told from the run's.
    pub mixed: BTreeSet<Name>,
    /// Whether it has taken anything out.
    pub has_removed: bool,
}

impl<'a> OwnWork<'a> {
    /// `in_commits` are the paths that the view's commits change. `others` are the host's commits
    /// that they build on, besides `start`.
    pub async fn new(
        view: &'a View,
        place: &'a Place<'a>,
        start: &'a str,
        in_commits: &BTreeSet<PathBuf>,
        others: &BTreeSet<&str>,
    ) -> Result<Self> {
        let all = place
            .delta(&place.empty_tree().await?, start)
            .await?
            .into_iter();
        let mut this = Self {
            view,
            place,
            start,
            committed: all
                .filter_map(|(path, [_, blob])| Some((path, blob?)))
                .collect(),
            uncommitted: Files::new(),
            merged_in: Files::new(),
            merges: HashMap::new(),
            mixed: BTreeSet::new(),
            has_removed: false,
        };
        for other in others {
            let script = r#"git merge-base "$1" "$2" || git hash-object -t tree /dev/null"#;
            let fork = place.text(script, &[start, other]).await?;
            let changes = place.delta(&fork, other).await?.into_iter();
            this.merged_in
                .extend(changes.map(|(path, [_, new])| (path, new)));
        }
        let bases = block_in_place(|| view.base()).cannot("read the view's snapshot")?;
        let snapshot = bases.of(view.workspace());
        let changed = this.changed().map(|(path, record)| {
            let is_latest = |last: &&Applied| !record.is_pending() && last.view == record.base;
            let last = record.applies.last().filter(is_latest);
            (path, last.map_or(&record.base, |last| &last.base).as_ref())
        });
        let is_known = |snapshot: &Snapshot, path: &Path| {
            snapshot.node(path).is_some()
                || path
                    .ancestors()
                    .all(|it| snapshot.get(it).is_none() || snapshot.node(it).is_some())
        };
        let unchanged = in_commits
            .iter()
            .filter(|path| this.record(path).is_none() && !this.is_in_inner_repository(path));
        let unchanged = unchanged.filter_map(|path| {
            Some((
                path.as_path(),
                snapshot.filter(|it| is_known(it, path))?.node(path),
            ))
        });
        let seen = this.differing(this.blobs(changed.chain(unchanged).collect()).await?);
        // What an earlier apply has left uncommitted is the view's own.
        let objects = view.objects().cannot("open cordon's objects")?;
        let mut applied = Vec::new();
        for path in seen.keys() {
            if let Some(record) = this.record(path).filter(|it| it.is_applied()) {
                let users = block_in_place(|| without_applies(record, &objects));
                applied.push((path.as_path(), users.cannot("read the view's snapshot")?));
            }
        }
        let applied = applied.iter().map(|(path, node)| (*path, node.as_ref()));
        let originals = this.blobs(applied.collect()).await?;
        this.uncommitted = this.differing(seen.into_iter().chain(originals).collect());
        Ok(this)
    }

    /// What the view has at each path that it has changed, without the user's share.
    pub async fn final_files(&mut self) -> Result<Files> {
        let outcomes = self
            .changed()
            .map(|(path, record)| (path, record.outcome()));
        let mut files = self.blobs(outcomes.collect()).await?;
        for (path, blob) in &mut files {
            *blob = self.own_share(path, blob.take()).await?;
        }
        for inner in &self.view.manifest.histories {
            let is_linked = self
                .committed
                .get(&inner.top.0)
                .is_some_and(Blob::is_gitlink);
            if let Some(id) = inner
                .head
                .clone()
                .filter(|_| is_linked && inner.head != inner.start)
            {
                files.insert(
                    inner.top.0.clone(),
                    Some(Blob {
                        mode: "160000".into(),
                        id,
                    }),
                );
            }
        }
        Ok(files)
    }

    /// Whether the view has changed files that no commit of this repository can hold.
    pub fn has_inner_changes(&self) -> bool {
        let mut pending = self.view.pending(Path::new(""));
        pending.any(|path| self.is_in_inner_repository(path))
    }

    /// Whether a commit may give `path` other content than it had, though the diff shows no change.
    pub fn is_shown(&self, path: &Path) -> bool {
        self.record(path).is_some() || self.uncommitted.contains_key(path)
    }

    pub fn at_start(&self, path: &Path) -> Option<Blob> {
        self.committed.get(path).cloned()
    }

    /// What must change in `commit` to take the user's work out of it.
    pub async fn corrections(&mut self, commit: &str) -> Result<Files> {
        let mut corrections = Files::new();
        for (path, [_, theirs]) in self.place.delta(self.start, commit).await? {
            let own = self.own_share(&path, theirs.clone()).await?;
            corrections.extend((own != theirs).then_some((path, own)));
        }
        Ok(corrections)
    }

    async fn own_share(&mut self, path: &Path, theirs: Option<Blob>) -> Result<Option<Blob>> {
        let origin = self.origin(path, theirs.as_ref()).to_owned();
        let start = self.at_start(&origin);
        let is_changed = self.record(path).is_some();
        let is_users_link = |blob: &Blob| {
            let mut inner = self.view.manifest.histories.iter();
            blob.is_gitlink()
                && inner.any(|it| it.top.0 == path && it.start.as_ref() == Some(&blob.id))
        };
        let own = match (self.uncommitted.get(&origin).cloned(), &theirs) {
            (_, Some(blob)) if is_users_link(blob) => start,
            (None, _) => return Ok(theirs),
            _ if theirs == start => return Ok(theirs),
            (Some(users), _) if self.merged_in.contains_key(path) => {
                if users != self.merged_in[path] {
                    self.mixed.insert(Name(path.to_owned()));
                }
                return Ok(theirs);
            }
            (Some(users), _) if users == theirs => start,
            // It is what the user had staged.
            (Some(Some(_)), Some(_)) if !is_changed => start,
            (Some(Some(users)), Some(blob)) => match self.merge(&origin, &users, blob).await? {
                None => {
                    self.mixed.insert(Name(path.to_owned()));
                    return Ok(theirs);
                }
                merged => merged,
            },
            _ => return Ok(theirs),
        };
        self.has_removed |= own != theirs;
        Ok(own)
    }

    /// Where the user has the file that a commit has at `path`, which differs if the run has moved it.
    fn origin<'p>(&'p self, path: &'p Path, theirs: Option<&Blob>) -> &'p Path {
        if theirs.is_none()
            || self.uncommitted.contains_key(path)
            || self.committed.contains_key(path)
        {
            return path;
        }
        let moved_from = match self.record(path) {
            Some(record) => record.from.as_ref().map(|Name(from)| from),
            // The run has moved it on since that commit.
            None => {
                let mut all = self.uncommitted.iter();
                let same =
                    all.find(|(old, users)| users.as_ref() == theirs && self.record(old).is_some());
                same.map(|(old, _)| old)
            }
        };
        moved_from.map_or(path, PathBuf::as_path)
    }

    /// Makes the change from `users` to `theirs` in the committed version.
    async fn merge(&mut self, path: &Path, users: &Blob, theirs: &Blob) -> Result<Option<Blob>> {
        let key = (path.to_owned(), theirs.clone());
        let is_file = |blob: &Blob| blob.mode.starts_with("100");
        let Some(start) = self
            .at_start(path)
            .filter(|start| [start, users, theirs].into_iter().all(is_file))
        else {
            return Ok(None);
        };
        if let Some(known) = self.merges.get(&key) {
            return Ok(known.clone());
        }
        let mut texts = Vec::new();
        for blob in [users, &start, theirs] {
            // A longer one is not merged.
            texts.push(
                self.place
                    .run(
                        r#"git cat-file blob "$1" | head -c 17000000"#,
                        &[&blob.id],
                        &[],
                    )
                    .await?,
            );
        }
        let mut merged = None;
        if let Some(content) = block_in_place(|| merge_text(&texts[0], &texts[1], &texts[2])) {
            let id = text(
                &self
                    .place
                    .run("git hash-object -w --stdin", &[], &content)
                    .await?,
            );
            let mode = if theirs.mode == users.mode {
                start.mode
            } else {
                theirs.mode.clone()
            };
            merged = Some(Blob { mode, id });
        }
        self.merges.insert(key, merged.clone());
        Ok(merged)
    }

    /// Has git store these versions of files, through its filters.
    async fn blobs(&self, versions: Vec<(&Path, Option<&Node>)>) -> Result<Files> {
        let mut files: Files = versions
            .iter()
            .map(|(path, _)| (path.to_path_buf(), None))
            .collect();
        let present: Vec<_> = versions
            .into_iter()
            .filter_map(|(path, node)| Some((path, node.filter(|it| !is_folder(Some(it)))?)))
            .collect();
        let Some(scratch) = self.place.scratch.as_ref().filter(|_| !present.is_empty()) else {
            return Ok(files);
        };
        let folder = scratch.join("files");
        block_in_place(|| self.lay_out(&folder, &present))
            .cannot("copy the changed files for git")?;
        let list: Vec<_> = present
            .iter()
            .flat_map(|(path, _)| [path.as_os_str().as_bytes(), b"\0"].concat())
            .collect();
        let script = r#"scratch read-tree "$1"; scratch update-index --add --replace -z --stdin; scratch write-tree"#;
        let tree = text(
            &self
                .place
                .with_files(&folder)?
                .run(script, &[self.start], &list)
                .await?,
        );
        let mut delta = self.place.delta(self.start, &tree).await?;
        for (path, _) in present {
            let blob = delta
                .remove(path)
                .map_or_else(|| self.at_start(path), |[_, new]| new);
            files.insert(path.to_owned(), blob);
        }
        Ok(files)
    }

    fn lay_out(&self, folder: &Path, versions: &[(&Path, &Node)]) -> io::Result<()> {
        remove_tree(folder)?;
        let tree = Tree::open_or_create(folder)?;
        let objects = self.view.objects()?;
        for (path, node) in versions {
            tree.make_folders(path.parent().unwrap_or(path))?;
            match node {
                Node::Link { target } => tree.make_link(path, target)?,
                Node::File { mode, .. } => {
                    let kept = self.view.keep_version(&objects, path, Some(node))?;
                    let hash = kept
                        .as_ref()
                        .and_then(Node::hash)
                        .ok_or(io::ErrorKind::InvalidData)?;
                    rustix::fs::fchmod(
                        objects.check_out(hash, *mode, &tree, path)?,
                        Mode::from(mode | 0o400),
                    )?;
                }
                Node::Folder { .. } | Node::Special => {}
            }
        }
        Ok(())
    }

    fn differing(&self, mut files: Files) -> Files {
        files.retain(|path, blob| {
            let start = self.committed.get(path);
            blob.as_ref() != start && !start.is_some_and(Blob::is_gitlink)
        });
        files
    }

    fn changed(&self) -> impl Iterator<Item = (&'a Path, &'a Record)> {
        let all = self.view.manifest.within(Path::new(""));
        all.filter(|(path, _)| self.record(path).is_some())
    }

    /// If the view has changed `path` in a way that a commit can hold.
    fn record(&self, path: &Path) -> Option<&'a Record> {
        let record = self.view.manifest.records.get(path)?;
        let is_change = record.is_pending() || record.is_applied();
        // As with `git mv`, a tracked file stays tracked in an ignored folder.
        let was_tracked = |Name(from): &Name| self.committed.contains_key(from);
        (is_change
            && !record.ignored
            && (!record.is_moved_ignored || record.from.as_ref().is_some_and(was_tracked))
            && !self.is_in_inner_repository(path))
        .then_some(record)
    }

    fn is_in_inner_repository(&self, path: &Path) -> bool {
        let manifest = &self.view.manifest;
        let mut folders = path
            .ancestors()
            .filter(|folder| !folder.as_os_str().is_empty());
        folders.any(|folder| {
            manifest.histories.iter().any(|it| it.top.0 == folder)
                || self.committed.get(folder).is_some_and(Blob::is_gitlink)
                || (!manifest.left_out.is_empty()
                    && manifest
                        .left_out
                        .contains_key(folder.join(".git").as_path()))
        })
    }
}

/// The file with all that the user has done to it, before and between the applies, and without those.
fn without_applies(record: &Record, objects: &Objects) -> io::Result<Option<Node>> {
    let mut users = record.original().cloned();
    let next_bases = record.applies.iter().skip(1).map(|next| &next.base);
    for (applied, next) in record.applies.iter().zip(next_bases.chain([&record.base])) {
        if applied.view != *next {
            let sides = [&applied.view, &users, next].map(Option::as_ref);
            // If the two can't be told apart, all of it counts as the user's.
            users = merge(objects, sides)?.or_else(|| next.clone());
        }
    }
    Ok(users)
}
