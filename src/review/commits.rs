//! The commits that a view's runs made. They leave as a bundle, since no file under `.git` is
//! copied back.

use std::fs::File;
use std::io;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use super::View;
use super::tree::Tree;
use crate::store::remove_tree;
use crate::wire::{Context, JobId, Result, Review};

const MAX_HEADER_BYTES: u64 = 1 << 20;

impl View {
    /// Whether a run has added to the repository's objects. Only then can there be new commits.
    pub fn has_new_objects(&self) -> bool {
        self.changed_git_folder()
            .is_some_and(|git| git.is_folder(Path::new("objects")).unwrap_or(false))
    }

    pub fn has_new_objects_in_submodule(&self) -> bool {
        let Some(git) = self.changed_git_folder() else {
            return false;
        };
        let mut pending = vec![PathBuf::from("modules")];
        while let Some(folder) = pending.pop() {
            if folder.ends_with("objects") {
                return true;
            }
            pending.extend(git.children(&folder).into_iter().flatten());
        }
        false
    }

    pub(super) fn changed_git_folder(&self) -> Option<Tree> {
        self.manifest.git_folder.as_ref()?;
        let part = self
            .manifest
            .inner_git_folder()
            .map_or("git".into(), |inner| Path::new("upper").join(inner));
        Tree::open(&self.folder.join(part)).ok()
    }

    /// Holds nothing but the file `bundle`.
    pub fn bundle_folder(&self) -> PathBuf {
        self.folder.join("commits")
    }

    /// An empty file in the place of any earlier bundle.
    pub fn new_bundle(&self) -> Result<File> {
        self.remove_bundle()?;
        self.tree("commits")
            .and_then(|folder| folder.create(Path::new("bundle")))
            .cannot("create the bundle")
    }

    pub fn remove_bundle(&self) -> Result<()> {
        remove_tree(&self.bundle_folder()).cannot("remove the earlier bundle")
    }

    /// Takes effect with the next change to the manifest.
    pub fn set_unfetched(&mut self, unfetched: bool) {
        self.manifest.unfetched = unfetched;
    }

    /// Call it after an apply, once the commits have been fetched too. Returns the view's state.
    pub fn note_fetched(&mut self) -> Result<Review> {
        if self.manifest.unfetched {
            self.manifest.unfetched = false;
            if !self.manifest.has_pending() {
                self.manifest.review = Review::Applied;
            }
            self.save()?;
        }
        Ok(self.manifest.state())
    }

    /// Each commit that the bundle has a name for, and that name.
    pub(super) fn bundled_tips(&self) -> Result<Vec<(String, String)>> {
        let header = match File::open(self.bundle_folder().join("bundle")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            other => BufReader::new(other.cannot("read the bundle")?.take(MAX_HEADER_BYTES)),
        };
        let lines = header
            .split(b'\n')
            .map_while(|line| line.ok().filter(|line| !line.is_empty()));
        let tips = lines
            .flat_map(String::from_utf8)
            .filter(|line| !line.starts_with(['#', '@', '-']));
        let split = |line: String| {
            line.split_once(' ')
                .map(|(commit, name)| (commit.into(), name.into()))
        };
        Ok(tips.filter_map(split).collect())
    }

    /// What to fetch from the bundle, and under which name: `HEAD`, and each other ref that is new.
    pub fn bundled_refs(&self, job: JobId) -> Result<Vec<(String, String)>> {
        let tips = self.bundled_tips()?;
        let head = tips
            .iter()
            .find(|(_, name)| name == "HEAD")
            .map(|(commit, _)| commit);
        let others = tips
            .iter()
            .filter(|(commit, _)| Some(commit) != head)
            .filter_map(|(_, name)| {
                let place = match name
                    .strip_prefix("refs/")
                    .filter(|rest| !rest.contains([':', '*']))?
                    .split_once('/')
                {
                    Some(("heads", branch)) => format!("branches/{job}/{branch}"),
                    Some(("tags", tag)) => format!("tags/{job}/{tag}"),
                    _ => format!("stash/{job}"),
                };
                Some((name.clone(), format!("refs/cordon/{place}")))
            });
        Ok(head
            .map(|_| ("HEAD".to_owned(), format!("refs/cordon/{job}")))
            .into_iter()
            .chain(others)
            .collect())
    }
}
