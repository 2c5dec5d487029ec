//! Finds the paths at which a private tree may differ from its snapshot.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use super::super::manifest::LeftOut;
use crate::workspace::snapshot::{Kind, Role, Snapshot, Stat, Tree, is_git, unless_absent};

/// An apply would write all its zeroes.
const MAX_SPARSE_BYTES: u64 = 1 << 30;

#[derive(Clone, Copy, PartialEq)]
pub enum ScanMode {
    /// No run is on the view.
    Final,
    /// A run may be changing it, and must not notice.
    Live,
}

#[derive(Default)]
pub struct Scan {
    /// With the folders above them.
    pub touched: BTreeMap<PathBuf, Touched>,
    /// The files that have changed in git folders, but for an index.
    pub in_git: Vec<PathBuf>,
    pub left_out: BTreeMap<PathBuf, LeftOut>,
}

#[derive(Clone, Copy)]
pub struct Touched {
    /// `None` if the view has nothing there.
    pub stat: Option<Stat>,
    /// Whether the lower layer may have something there.
    pub is_over_lower: bool,
}

pub struct Scanner<'a> {
    pub upper: &'a Tree,
    pub lower: &'a Tree,
    pub base: &'a Snapshot,
    pub mode: ScanMode,
}

impl Scanner<'_> {
    pub fn scan(&self) -> io::Result<Scan> {
        let mut scan = Scan::default();
        let mut seen = HashSet::with_capacity(self.base.entries.len());
        // Where nothing of the lower layer shows any more.
        let mut covered = Vec::new();
        let top = self
            .upper
            .stat(Path::new(""))?
            .ok_or(io::ErrorKind::NotFound)?;
        let mut pending = vec![(PathBuf::new(), top, true, false)];
        while let Some((path, mut stat, is_over_lower, is_in_git)) = pending.pop() {
            let known = self.base.entries.get_key_value(path.as_os_str());
            seen.extend(known.map(|(key, _)| key.as_os_str()));
            let entry = known.map(|(_, entry)| entry);
            let is_in_git = is_in_git || entry.is_some_and(|it| it.role == Role::Git);
            match entry.map(|it| &it.kind) {
                Some(Kind::Hidden { .. }) => continue,
                Some(Kind::Bulk) if is_in_git => continue,
                None if !is_in_git && is_git(&path) => {
                    scan.left_out.insert(path, LeftOut::GitFolder);
                    continue;
                }
                _ => {}
            }
            let is_touched = entry.is_none_or(|it| it.kind == Kind::Bulk || it.stamp != stat.stamp);
            if is_touched && self.mode == ScanMode::Final {
                stat = self.make_readable(&path, stat)?;
            }
            let is_over_folder =
                is_over_lower && (is_touched || stat.is_folder()) && self.lower.is_folder(&path)?;
            if stat.is_folder() {
                match self.allow_for_run(self.upper.list(&path)) {
                    Err(error) if error.kind() == io::ErrorKind::InvalidFilename => {
                        scan.left_out.insert(path, LeftOut::TooDeep);
                        continue;
                    }
                    children => {
                        let children = children?.into_iter().flatten();
                        pending.extend(
                            children.map(|(path, stat)| (path, stat, is_over_folder, is_in_git)),
                        );
                    }
                }
            }
            if !is_touched {
                continue;
            }
            if is_in_git {
                scan.in_git.extend(
                    Some(path).filter(|path| !stat.is_folder() && !path.ends_with("index")),
                );
            } else if stat.is_sparse && stat.stamp.size > MAX_SPARSE_BYTES {
                scan.left_out.insert(path, LeftOut::Sparse);
            } else {
                if is_over_folder
                    && (!stat.is_folder()
                        || self.upper.folder(&path).is_ok_and(|it| it.is_opaque()))
                {
                    covered.push(path.clone());
                }
                let stat = Some(stat).filter(|stat| !stat.is_whiteout);
                scan.touched.insert(
                    path,
                    Touched {
                        stat,
                        is_over_lower,
                    },
                );
            }
        }

        let gone = self.base.iter().filter(|(path, entry)| {
            matches!(entry.kind, Kind::Node(_)) && !seen.contains(path.as_os_str())
        });
        for (path, entry) in gone {
            match entry.role {
                Role::Git => scan.in_git.push(path.to_owned()),
                _ => scan.add_gone(path.to_owned()),
            }
        }
        while let Some(folder) = covered.pop() {
            for (path, stat) in self.lower.list(&folder).unwrap_or_default() {
                if !is_git(&path) && self.base.get(&path).is_none_or(|it| it.role != Role::Git) {
                    covered.extend(stat.is_folder().then(|| path.clone()));
                    if !seen.contains(path.as_os_str()) {
                        scan.add_gone(path);
                    }
                }
            }
        }
        scan.add_folders_above(self.upper)?;
        scan.touched.remove(Path::new(""));
        Ok(scan)
    }

    /// A run that is on the view may remove or close a folder at any moment.
    fn allow_for_run<T>(&self, outcome: io::Result<T>) -> io::Result<Option<T>> {
        match outcome {
            Err(error)
                if self.mode == ScanMode::Live
                    && error.kind() == io::ErrorKind::PermissionDenied =>
            {
                Ok(None)
            }
            other => unless_absent(other),
        }
    }

    /// A run can take its owner's permissions from a file, which could then be neither shown nor
    /// applied.
    fn make_readable(&self, path: &Path, stat: Stat) -> io::Result<Stat> {
        let needed = if stat.is_folder() { 0o700 } else { 0o400 };
        if !(stat.is_folder() || stat.is_file()) || stat.mode & needed == needed {
            return Ok(stat);
        }
        self.upper.set_mode(path, stat.mode | needed)?;
        Ok(self.upper.stat(path)?.unwrap_or(stat))
    }
}

impl Scan {
    fn add_gone(&mut self, path: PathBuf) {
        let is_left_out =
            !self.left_out.is_empty() && path.ancestors().any(|it| self.left_out.contains_key(it));
        if !is_left_out {
            self.touched.entry(path).or_insert(Touched {
                stat: None,
                is_over_lower: true,
            });
        }
    }

    fn add_folders_above(&mut self, upper: &Tree) -> io::Result<()> {
        let mut missing = HashSet::new();
        for path in self.touched.keys() {
            for above in path.ancestors().skip(1) {
                if self.touched.contains_key(above) || !missing.insert(above) {
                    break;
                }
            }
        }
        for path in Vec::from_iter(missing.into_iter().map(Path::to_owned)) {
            let stat = upper.stat(&path)?;
            self.touched.insert(
                path,
                Touched {
                    stat,
                    is_over_lower: true,
                },
            );
        }
        Ok(())
    }
}
