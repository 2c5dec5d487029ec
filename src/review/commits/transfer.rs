//! Brings commits from one place to another, with all that they need.

use std::collections::BTreeSet;
use std::io::{self, Seek};
use std::path::{Path, PathBuf};

use cordon_policy::git::Repository;
use cordon_sandbox::plan::Access;
use tokio::task::block_in_place;

use super::super::manifest::History;
use super::super::views::View;
use super::git::{Git, Place, lines, text};
use crate::api::{Context, JobId, Name, Result};
use crate::workspace::snapshot::{Hash, Tree, unless_absent};

/// Of the objects that its input names, prints those that the repository has.
const PRESENT: &str = "git cat-file --batch-check='%(objectname)' | while read -r id missing; do \
                       test \"$missing\" || echo $id; done";
/// A pack's header and checksum take this much at most, and an object more than the difference.
const EMPTY_PACK_BYTES: [u64; 2] = [12 + 20, 12 + 32];
const LFS_OBJECTS: &str = "lfs/objects";

/// A ref that a fetch has made.
pub struct Fetched {
    /// That of its repository, from the workspace.
    pub top: Name,
    pub name: String,
    /// If the commits are of a repository that only the view has.
    pub of_new: Option<Name>,
}

/// `known` are commits that both may have.
pub(super) async fn transfer(
    view: &View,
    from: &Place<'_>,
    to: &Place<'_>,
    wanted: &[String],
    known: &BTreeSet<String>,
) -> Result<()> {
    let theirs = format!("{{ cat; git show-ref --head --hash || true; }} | {PRESENT}");
    let theirs = to.run(&theirs, &[], lines("", known).as_bytes()).await?;
    let shared = from.run(PRESENT, &[], &theirs).await?;
    let input = lines("", wanted) + "--not\n" + &text(&shared) + "\n";
    let mut pack = tempfile::tempfile_in(&view.folder).cannot("create a pack")?;
    from.run_into(
        "git pack-objects --quiet --revs --stdout",
        input.as_bytes(),
        &pack,
    )
    .await?;
    let size = pack
        .stream_position()
        .and_then(|size| pack.rewind().map(|()| size))
        .cannot("read a pack")?;
    if !EMPTY_PACK_BYTES.contains(&size) {
        to.run_from("git index-pack --strict --stdin", pack).await?;
    }
    let is_whole = "git rev-list --objects --quiet --stdin --not --all";
    to.run(is_whole, &[], lines("", wanted).as_bytes())
        .await
        .map(drop)
}

impl Git<'_> {
    /// Fetches the view's commits under `refs/cordon/`, in each of its repositories.
    pub async fn fetch(self, view: &View, job: JobId, with_own_head: bool) -> Result<Vec<Fetched>> {
        let mut fetched = Vec::new();
        for history in view.manifest.histories.iter().rev() {
            let is_own = history.top == Name::default();
            let mut refs = history.refs_on_host(job);
            refs.retain(|(name, _)| {
                with_own_head || !is_own || *name != format!("refs/cordon/{job}")
            });
            if refs.is_empty() {
                continue;
            }
            let Name(home) = history.kept_in.as_ref().unwrap_or(&history.git_dir);
            let host = self.on_host(view, home, Access::Write)?;
            if view.manifest.unfetched {
                let source = self.on_view(view, view.bare_layers()?, &history.git_dir.0)?;
                let wanted = Vec::from_iter(refs.iter().map(|(_, id)| id.clone()));
                transfer(view, &source, &host, &wanted, &history.known).await?;
                let common = |git_dir: &Path| {
                    Repository::with_git_folder(view.workspace(), git_dir.into()).common
                };
                let written = view.upper_path(&common(&history.git_dir.0));
                block_in_place(|| copy_lfs_objects(written, &common(home)))?;
            }
            let updates: String = refs
                .iter()
                .map(|(name, id)| format!("update {name} {id}\n"))
                .collect();
            host.run("git update-ref --no-deref --stdin", &[], updates.as_bytes())
                .await?;
            let owner = view
                .manifest
                .histories
                .iter()
                .find(|it| it.git_dir.0 == *home)
                .unwrap_or(history);
            fetched.extend(refs.into_iter().map(|(name, _)| Fetched {
                top: owner.top.clone(),
                name,
                of_new: history.kept_in.as_ref().map(|_| history.top.clone()),
            }));
        }
        Ok(fetched)
    }
}

impl Fetched {
    pub fn note(&self) -> String {
        let Self { top, name, of_new } = self;
        let place = match *top == Name::default() {
            true => name.clone(),
            false => format!("{name} of the repository {top}"),
        };
        match of_new {
            Some(new) => format!("the host has no repository {new}, so its commits are in {place}"),
            None => format!("further commits are in {place}"),
        }
    }
}

impl History {
    /// The name under which each tip is fetched, with what it names.
    fn refs_on_host(&self, job: JobId) -> Vec<(String, String)> {
        let place = |(name, id): (&String, &String)| {
            let place = match name.strip_prefix("refs/").map(|rest| rest.split_once('/')) {
                None => job.to_string(),
                Some(_) if self.tips.get("HEAD") == Some(id) && !name.starts_with("refs/tags/") => {
                    return None;
                }
                Some(Some(("heads", branch))) => format!("branches/{job}/{branch}"),
                Some(Some((kind, rest))) => format!("{kind}/{job}/{rest}"),
                Some(None) => format!("stash/{job}"),
            };
            let is_plain =
                !place.contains(|it: char| it.is_control() || " \"\u{fffd}".contains(it));
            is_plain.then(|| (format!("refs/cordon/{place}"), id.clone()))
        };
        self.tips.iter().filter_map(place).collect()
    }
}

/// Git LFS keeps content beside git's objects, in files that are named for their SHA-256. `from` and
/// `to` are git folders.
pub(super) fn copy_lfs_objects(from: Option<PathBuf>, to: &Path) -> Result<()> {
    let copy = || {
        let Some(from) = from
            .map(|from| unless_absent(Tree::open(&from)))
            .transpose()?
            .flatten()
        else {
            return Ok(());
        };
        let mut pending = unless_absent(from.list(LFS_OBJECTS.as_ref()))?.unwrap_or_default();
        while let Some((path, stat)) = pending.pop() {
            let hash = path
                .file_name()
                .and_then(|name| Hash::parse(name.as_encoded_bytes()));
            match hash.filter(|_| stat.is_file() && !stat.is_sparse) {
                Some(hash) => copy_lfs_object(from.file(&path)?, hash, &Tree::open(to)?)?,
                None if stat.is_folder() && path.iter().count() <= 4 => {
                    pending.extend(from.list(&path)?)
                }
                None => {}
            }
        }
        io::Result::Ok(())
    };
    copy().cannot("copy the objects of Git LFS")
}

fn copy_lfs_object(mut source: std::fs::File, hash: Hash, to: &Tree) -> io::Result<()> {
    let name = hash.to_string();
    let folder = Path::new(LFS_OBJECTS).join(&name[..2]).join(&name[2..4]);
    let (path, draft) = (folder.join(&name), folder.join(format!("{name}.cordon")));
    if to.stat(&path)?.is_some() {
        return Ok(());
    }
    to.make_folders(&folder)?;
    to.remove(&draft)?;
    let mut copy = to.create(&draft)?;
    io::copy(&mut source, &mut copy)?;
    copy.rewind()?;
    if Hash::of(&copy)? != hash {
        return to.remove(&draft);
    }
    rustix::fs::fchmod(&copy, rustix::fs::Mode::from(0o644))?;
    copy.sync_all()?;
    to.rename(&draft, to, &path)
}
