//! The commits that a view's runs made. They leave as a bundle, since no file under `.git` is copied back.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use super::View;
use super::tree::Tree;
use crate::store::remove_tree;
use crate::wire::{Context, JobId, Result};

const MAX_HEADER_BYTES: u64 = 1 << 20;

impl View {
    /// Whether a run has added to the repository's objects. Only then can there be new commits.
    pub fn has_new_objects(&self) -> bool {
        let (layer, objects) =
            if self.git_folder_apart().is_some() { ("git", "objects") } else { ("upper", ".git/objects") };
        let is_there = |layer: Tree| layer.is_folder(Path::new(objects));
        self.manifest.git_folder.is_some() && Tree::open(&self.folder.join(layer)).and_then(is_there).unwrap_or(false)
    }

    /// Holds nothing but the file `bundle`.
    pub fn bundle_folder(&self) -> PathBuf {
        self.folder.join("commits")
    }

    /// An empty file in the place of any earlier bundle.
    pub fn new_bundle(&self) -> Result<File> {
        let folder = self.bundle_folder();
        let create = remove_tree(&folder).and_then(|()| fs::create_dir(&folder));
        create.and_then(|()| File::create_new(folder.join("bundle"))).cannot("create the bundle")
    }

    /// Takes effect with the next change to the manifest.
    pub fn set_unfetched(&mut self, unfetched: bool) {
        self.manifest.unfetched = unfetched;
    }

    /// What to fetch from the bundle, and under which name: `HEAD`, and each branch that has other commits.
    pub fn bundled_refs(&self, job: JobId) -> Result<Vec<(String, String)>> {
        let header = match File::open(self.bundle_folder().join("bundle")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            other => BufReader::new(other.cannot("read the bundle")?.take(MAX_HEADER_BYTES)),
        };
        let lines = header.split(b'\n').map_while(|line| line.ok().filter(|line| !line.is_empty()));
        let lines: Vec<_> = lines.filter_map(|line| String::from_utf8(line).ok()).collect();
        let tips: Vec<_> = lines
            .iter()
            .filter(|line| !line.starts_with(['#', '@', '-']))
            .flat_map(|line| line.split_once(' '))
            .collect();

        let head = tips.iter().find(|(_, name)| *name == "HEAD").map(|(commit, _)| *commit);
        let others = tips.iter().filter(|(commit, _)| Some(*commit) != head).filter_map(|(_, name)| {
            let branch = name.strip_prefix("refs/heads/").filter(|branch| !branch.contains([':', '*']))?;
            Some(((*name).to_owned(), format!("refs/cordon/branches/{job}/{branch}")))
        });
        Ok(head.map(|_| ("HEAD".to_owned(), format!("refs/cordon/{job}"))).into_iter().chain(others).collect())
    }
}
