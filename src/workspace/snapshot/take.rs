//! Walks a folder on the host, and says what a snapshot is to hold of each path.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io;
use std::path::Path;

use super::node::{Node, Stat, file_clock};
use super::tree::{Tree, is_git, unless_absent};
use super::{Entry, IgnoreRules, Kind, Objects, Progress, Role, Snapshot};

/// An ignored folder or file with more than this is bulk.
const BULK_FILES: usize = 1000;
const BULK_BYTES: u64 = 50_000_000;
/// An ignored file that was small when a job began is followed until it has grown to this.
const GROWN_BYTES: u64 = 10 * BULK_BYTES;
/// These folders of a repository hold large files that are never written again.
const GIT_BULK: [&str; 2] = ["lfs", "annex"];
/// Git changes one of these whenever it commits or switches.
const GIT_STATE: [&str; 5] = ["HEAD", "index", "refs", "packed-refs", "reftable"];

/// What a walk has found. A file has no hash until [`Objects::read_unread`] gives it one.
pub type Entries = Vec<(OsString, Entry)>;

/// Its paths start at `host`.
pub struct Camera<'a> {
    pub host: &'a Tree,
    /// A git folder that need not be called `.git`.
    pub git_folder: Option<&'a Path>,
    pub usage: Usage<'a>,
}

pub enum Usage<'a> {
    /// Git's objects are bulk, since a view links them.
    View { hidden: &'a BTreeSet<OsString> },
    /// It holds git's objects, and the exact modes of folders.
    Checkpoint {
        hides: &'a dyn Fn(&Path) -> bool,
        /// A path that is in here stays as ignored and as left out as it was, whatever a run has
        /// done to the rules since.
        judged: &'a Snapshot,
        /// Is told of each folder before that is listed, and whether it is bulk.
        watch: &'a dyn Fn(&Path, bool),
    },
}

/// What holds for the entries of one folder.
#[derive(Clone, Copy)]
pub struct Above {
    pub role: Role,
    /// It has a `HEAD`.
    pub is_repository: bool,
    /// It lies in an ignored folder that was small when it was judged, and no longer is.
    pub has_grown: bool,
}

impl Above {
    pub const TOP: Self = Self {
        role: Role::Plain,
        is_repository: false,
        has_grown: false,
    };
}

impl Camera<'_> {
    /// Takes a whole snapshot. A file that has the same stamp in `earlier` is not read again.
    pub fn take(
        &self,
        rules: &mut IgnoreRules<'_>,
        earlier: &Snapshot,
        objects: &Objects,
        progress: &Progress,
    ) -> io::Result<Snapshot> {
        let mut entries = Entries::new();
        self.walk(Path::new(""), Above::TOP, rules, &mut entries)?;
        for (path, entry) in &mut entries {
            if let Some(known) = earlier.entries.get(path).filter(|it| it.vouches_for(entry)) {
                entry.kind = known.kind.clone();
            }
        }
        objects.read_unread(self.host, &mut entries, progress)?;
        let snapshot = Snapshot {
            entries: entries.into_iter().collect(),
            hidden: BTreeSet::new(),
        };
        Ok(match self.usage {
            Usage::View { hidden } => snapshot.for_view(hidden.clone()),
            Usage::Checkpoint { .. } => snapshot,
        })
    }

    /// Adds what is at `start` and beneath it to `entries`.
    pub fn walk(
        &self,
        start: &Path,
        above: Above,
        rules: &mut IgnoreRules<'_>,
        entries: &mut Entries,
    ) -> io::Result<()> {
        let now = file_clock();
        let first = match self.host.stat(start) {
            // A folder above has been closed, which is a change of its own.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => None,
            other => other?,
        };
        let mut pending = Vec::from_iter(first.map(|stat| (start.to_owned(), stat, above)));
        while let Some((path, stat, above)) = pending.pop() {
            let known = self.judged(&path, &stat);
            let role = match (above.role, known) {
                _ if is_git(&path) || self.git_folder == Some(&path) => Role::Git,
                (Role::Plain, Some(known)) => known.role,
                (Role::Plain, None) if rules.ignores(&path, stat.is_folder()) => Role::Ignored,
                (role, _) => role,
            };
            let is_large = match (above.role, role) {
                (Role::Plain, Role::Ignored) => is_large(self.host, &path, &stat),
                (Role::Ignored, Role::Ignored) => above.has_grown,
                _ => false,
            };
            let is_held = known.is_some_and(|it| it.kind != Kind::Bulk);
            let is_bulk = match role {
                Role::Git => above.is_repository && self.is_git_bulk(&path),
                _ => is_large && (!is_held || stat.stamp.size > GROWN_BYTES),
            };
            let is_lock =
                role == Role::Git && stat.is_file() && path.extension() == Some("lock".as_ref());
            let kind = if self.hides(&path, known) {
                Kind::Hidden {
                    is_folder: stat.is_folder(),
                }
            } else if is_bulk || (stat.is_sparse && stat.stamp.size > BULK_BYTES) {
                self.announce(&path, &stat, true);
                Kind::Bulk
            } else if is_lock {
                continue;
            } else {
                self.announce(&path, &stat, false);
                let mut inspect = || {
                    if stat.is_folder() {
                        let children = self.host.list(&path)?;
                        let inner = Above {
                            role,
                            is_repository: role == Role::Git
                                && children.iter().any(|(path, _)| path.ends_with("HEAD")),
                            has_grown: is_large,
                        };
                        pending.extend(children.into_iter().map(|(path, it)| (path, it, inner)));
                    }
                    self.node_of(&path, &stat)
                };
                match kind_of(inspect(), stat.is_folder())? {
                    Kind::Node(Node::Special) => continue,
                    kind => kind,
                }
            };
            let entry = Entry {
                kind,
                role,
                stamp: stat.stamp,
                is_settled: stat.stamp.is_settled_at(now),
                has_other_names: stat.has_other_names,
            };
            entries.push((path.into_os_string(), entry));
        }
        Ok(())
    }

    fn judged(&self, path: &Path, stat: &Stat) -> Option<&Entry> {
        let Usage::Checkpoint { judged, .. } = self.usage else {
            return None;
        };
        let fits = |known: &&Entry| {
            known
                .kind
                .is_folder()
                .is_none_or(|it| it == stat.is_folder())
        };
        judged.get(path).filter(fits)
    }

    fn hides(&self, path: &Path, known: Option<&Entry>) -> bool {
        match self.usage {
            Usage::View { hidden } => hidden.contains(path.as_os_str()),
            Usage::Checkpoint { hides, .. } => {
                known.is_some_and(|it| matches!(it.kind, Kind::Hidden { .. })) || hides(path)
            }
        }
    }

    fn is_git_bulk(&self, path: &Path) -> bool {
        GIT_BULK.iter().any(|name| path.ends_with(name))
            || (matches!(self.usage, Usage::View { .. }) && path.ends_with("objects"))
    }

    fn announce(&self, path: &Path, stat: &Stat, is_bulk: bool) {
        if let (Usage::Checkpoint { watch, .. }, true) = (&self.usage, stat.is_folder()) {
            watch(path, is_bulk);
        }
    }

    fn node_of(&self, path: &Path, stat: &Stat) -> io::Result<Node> {
        match self.usage {
            Usage::Checkpoint { .. } if stat.is_folder() => Ok(Node::Folder { mode: stat.mode }),
            _ => self.host.node_of(path, stat),
        }
    }
}

/// Whether it is bulk, if git ignores it.
pub(super) fn is_large(host: &Tree, path: &Path, stat: &Stat) -> bool {
    let (mut files, mut bytes) = (0, 0);
    let mut pending = vec![(path.to_owned(), *stat)];
    while let Some((path, stat)) = pending.pop() {
        if stat.is_folder() {
            pending.extend(host.list(&path).unwrap_or_default());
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

/// What has gone meanwhile counts as special, and so gets no entry.
fn kind_of(outcome: io::Result<Node>, is_folder: bool) -> io::Result<Kind> {
    use io::ErrorKind::{InvalidFilename, PermissionDenied};

    match unless_absent(outcome) {
        Err(error) if matches!(error.kind(), PermissionDenied | InvalidFilename) => {
            Ok(Kind::Closed { is_folder })
        }
        other => Ok(Kind::Node(other?.unwrap_or(Node::Special))),
    }
}

impl Objects {
    /// Adds the content of each file that has no hash yet. One that has gone loses its entry.
    pub(super) fn read_unread(
        &self,
        host: &Tree,
        entries: &mut Entries,
        progress: &Progress,
    ) -> io::Result<()> {
        let mut unread = Vec::from_iter(entries.iter_mut().filter(|(_, it)| it.is_unread()));
        progress.for_each(&mut unread, |(path, entry)| {
            let kept = self.keep(host, Path::new(path));
            let file = kept.map(|node| node.filter(Node::is_file).unwrap_or(Node::Special));
            entry.kind = kind_of(file, false)?;
            Ok(())
        })?;
        entries.retain(|(_, entry)| entry.kind != Kind::Node(Node::Special));
        Ok(())
    }
}

impl Snapshot {
    /// Makes it fit for a checkout, without the content of `hidden` or of what could not be read.
    pub fn for_view(mut self, mut hidden: BTreeSet<OsString>) -> Self {
        let is_beneath = |path: &Path| {
            path.ancestors()
                .skip(1)
                .any(|it| hidden.contains(it.as_os_str()))
        };
        if !hidden.is_empty() {
            self.entries.retain(|path, _| !is_beneath(path.as_ref()));
        }
        for (path, entry) in &mut self.entries {
            let is_unread = matches!(entry.kind, Kind::Hidden { .. } | Kind::Closed { .. });
            if is_unread || hidden.contains(path) {
                let is_folder = entry.kind.is_folder().unwrap_or(true);
                entry.kind = Kind::Hidden { is_folder };
                hidden.insert(path.clone());
            } else if let Kind::Node(Node::Folder { mode }) = &mut entry.kind {
                *mode |= 0o700;
            }
        }
        Self { hidden, ..self }
    }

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
