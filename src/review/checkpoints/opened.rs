//! Gives their owner's rights back to the files and folders that a run has closed, for as long as an
//! undo needs them.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use cordon_sandbox::open_no_follow;
use rustix::fs::{CWD, OFlags};

use super::reach::Reach;
use crate::workspace::snapshot::Tree;

/// The modes that absolute paths get when this is dropped.
#[derive(Default)]
pub struct Opened(pub BTreeMap<PathBuf, u32>);

impl Opened {
    pub fn open(&mut self, path: &Path) {
        let opened = change_mode(path, |found| {
            let needed = if found.is_dir() { 0o700 } else { 0o400 };
            found.permissions().mode() | needed
        });
        self.0.extend(opened.map(|mode| (path.to_owned(), mode)));
    }

    pub fn open_all(&mut self, top: &Path, reach: &Reach) {
        let mut pending = vec![top.to_owned()];
        while let Some(path) = pending.pop() {
            if !reach.is_ruled(&path) {
                self.open(&path);
                let entries = Tree::open(&path).and_then(|folder| folder.entries());
                pending.extend(
                    entries
                        .into_iter()
                        .flatten()
                        .map(|(name, _)| path.join(name)),
                );
            }
        }
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        for (path, mode) in self.0.iter().rev() {
            change_mode(path, |_| *mode);
        }
    }
}

/// Returns the mode that it had, if that was another. No link is followed.
fn change_mode(path: &Path, new: impl Fn(&fs::Metadata) -> u32) -> Option<u32> {
    let handle = open_no_follow(CWD, path, OFlags::PATH).ok()?;
    let found = handle
        .metadata()
        .ok()
        .filter(|it| it.is_dir() || it.is_file())?;
    let [old, new] = [found.permissions().mode(), new(&found)].map(|mode| mode & 0o7777);
    (old != new).then_some(())?;
    // `fchmod` takes no descriptor of this kind, and a closed file has no other.
    let by_descriptor = format!("/proc/self/fd/{}", handle.as_raw_fd());
    fs::set_permissions(by_descriptor, Permissions::from_mode(new)).ok()?;
    Some(old)
}
