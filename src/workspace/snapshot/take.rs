//! Takes a snapshot of a folder on the host.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use super::node::{Node, Stat, file_clock};
use super::tree::{Tree, is_git, unless_absent};
use super::{Entry, IgnoreRules, Kind, Objects, Progress, Role, Snapshot};

/// An ignored folder or file with more than this is bulk.
const BULK_FILES: usize = 1000;
const BULK_BYTES: u64 = 50_000_000;
/// These folders of a repository hold files that are never written again.
const GIT_BULK: [&str; 3] = ["objects", "lfs", "annex"];
/// Git changes one of these whenever it commits or switches.
const GIT_STATE: [&str; 5] = ["HEAD", "index", "refs", "packed-refs", "reftable"];

pub struct Camera<'a> {
    pub host: &'a Tree,
    pub objects: &'a Objects,
    pub progress: &'a Progress,
    /// A file that has the same stamp here is not read again.
    pub earlier: &'a Snapshot,
    /// These and the following start at `host`.
    pub hidden: BTreeSet<OsString>,
    /// A git folder that need not be called `.git`.
    pub git_folder: Option<&'a Path>,
}

impl Camera<'_> {
    pub fn take(mut self, rules: &mut IgnoreRules<'_>) -> io::Result<Snapshot> {
        let now = file_clock();
        let top = self
            .host
            .stat(Path::new(""))?
            .ok_or(io::ErrorKind::NotFound)?;
        let mut entries = Vec::new();
        let mut pending = vec![(PathBuf::new(), top, Role::Plain, false)];
        while let Some((path, stat, above, is_in_repository)) = pending.pop() {
            let role = match above {
                _ if is_git(&path) || self.git_folder == Some(&path) => Role::Git,
                Role::Plain if rules.ignores(&path, stat.is_folder()) => Role::Ignored,
                role => role,
            };
            let is_bulk = match role {
                Role::Git => is_in_repository && GIT_BULK.iter().any(|name| path.ends_with(name)),
                Role::Ignored => above == Role::Plain && self.is_bulk(&path, &stat),
                Role::Plain => false,
            };
            let kind = if self.hidden.contains(path.as_os_str()) {
                Kind::Hidden {
                    is_folder: stat.is_folder(),
                }
            } else if is_bulk || (stat.is_sparse && stat.stamp.size > BULK_BYTES) {
                Kind::Bulk
            } else if role == Role::Git
                && stat.is_file()
                && path.extension() == Some("lock".as_ref())
            {
                continue;
            } else {
                let mut inspect = || {
                    if stat.is_folder() {
                        let children = self.host.list(&path)?;
                        let has_head = role == Role::Git
                            && children.iter().any(|(path, _)| path.ends_with("HEAD"));
                        pending.extend(
                            children
                                .into_iter()
                                .map(|(path, stat)| (path, stat, role, has_head)),
                        );
                    }
                    self.host.node_of(&path, &stat)
                };
                match judge(inspect(), stat.is_folder())? {
                    None | Some(Kind::Node(Node::Special)) => continue,
                    Some(kind) => kind,
                }
            };
            let stamp = stat.stamp;
            let entry = Entry {
                kind,
                role,
                stamp,
                is_settled: stamp.is_settled_at(now),
            };
            entries.push((path.into_os_string(), Some(entry)));
        }
        self.read_files(&mut entries)?;

        let entries = entries
            .into_iter()
            .filter_map(|(path, entry)| Some((path, entry?)));
        let entries = std::collections::BTreeMap::from_iter(entries);
        let unread = entries
            .iter()
            .filter(|(_, entry)| matches!(entry.kind, Kind::Hidden { .. }));
        self.hidden.extend(unread.map(|(path, _)| path.clone()));
        Ok(Snapshot {
            entries,
            hidden: self.hidden,
        })
    }

    /// Gives each file its hash. One that has gone meanwhile loses its entry.
    fn read_files(&self, entries: &mut [(OsString, Option<Entry>)]) -> io::Result<()> {
        let mut unread = Vec::new();
        for (path, slot) in entries {
            let Some(Entry {
                kind: Kind::Node(node @ Node::File { .. }),
                stamp,
                ..
            }) = slot
            else {
                continue;
            };
            match self.earlier.entries.get(path) {
                Some(Entry {
                    kind: Kind::Node(known),
                    stamp: then,
                    is_settled: true,
                    ..
                }) if then == stamp => *node = known.clone(),
                _ => unread.push((Path::new(path), slot)),
            }
        }
        self.progress.for_each(&mut unread, |(path, slot)| {
            let kept = self.objects.keep(self.host, path).and_then(|node| {
                node.filter(Node::is_file)
                    .ok_or(io::ErrorKind::NotFound.into())
            });
            let kind = judge(kept, false)?;
            **slot = slot
                .take()
                .zip(kind)
                .map(|(entry, kind)| Entry { kind, ..entry });
            Ok(())
        })
    }

    fn is_bulk(&self, path: &Path, stat: &Stat) -> bool {
        let (mut files, mut bytes) = (0, 0);
        let mut pending = vec![(path.to_owned(), *stat)];
        while let Some((path, stat)) = pending.pop() {
            if stat.is_folder() {
                pending.extend(self.host.list(&path).unwrap_or_default());
                continue;
            }
            files += 1;
            bytes += stat.stamp.size;
            if files > BULK_FILES || bytes > BULK_BYTES {
                return true;
            }
        }
        false
    }
}

/// `None` if it has gone.
fn judge(outcome: io::Result<Node>, is_folder: bool) -> io::Result<Option<Kind>> {
    use io::ErrorKind::{InvalidFilename, PermissionDenied};

    match unless_absent(outcome) {
        Err(error) if matches!(error.kind(), PermissionDenied | InvalidFilename) => {
            Ok(Some(Kind::Hidden { is_folder }))
        }
        other => Ok(other?.map(Kind::Node)),
    }
}

impl Snapshot {
    /// Whether git has neither committed nor switched in `host` since this was taken there. Only
    /// then do its files, refs and objects fit together.
    pub fn is_git_unchanged(&self, host: &Tree) -> io::Result<bool> {
        for (path, entry) in self.iter().filter(|(_, entry)| entry.role == Role::Git) {
            let is_state = path
                .iter()
                .any(|part| GIT_STATE.iter().any(|name| part == *name));
            if is_state && host.stat(path)?.is_none_or(|now| now.stamp != entry.stamp) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether git is at work on the index in `host`, as it is while it switches the files.
    pub fn is_git_busy(&self, host: &Tree) -> bool {
        let indexes = self
            .iter()
            .filter(|(path, entry)| entry.role == Role::Git && path.ends_with("index"));
        let mut locks = indexes.map(|(path, _)| path.with_extension("lock"));
        locks.any(|lock| host.stat(&lock).is_ok_and(|found| found.is_some()))
    }
}
