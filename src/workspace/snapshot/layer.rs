//! One folder of a workspace, as a [`Tracker`](super::Tracker) last saw it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::io;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use super::events::Touch;
use super::stored::{self, Item};
use super::take::{Above, Entries, is_large};
use super::{
    Content, Entry, Hash, Kind, Node, Objects, Progress, Role, Snapshot, Tree, is_folder, is_git,
};

/// Its other paths start at `folder`.
#[derive(Default)]
pub struct Layer {
    pub folder: PathBuf,
    pub snapshot: Snapshot,
    /// The size of all its files.
    pub bytes: u64,
    /// How many of its paths are bulk.
    pub bulk: usize,
    /// The files with further hard links. No event vouches for these.
    pub linked: BTreeSet<PathBuf>,
    /// Where git's rules, or the size of an ignored folder, may now say something else.
    pub to_judge: BTreeSet<PathBuf>,
    listings: HashMap<OsString, Hash>,
    /// The folders whose listings are out of date.
    stale: BTreeSet<OsString>,
}

impl Layer {
    pub fn empty(folder: PathBuf) -> Self {
        Self {
            folder,
            ..Self::default()
        }
    }

    /// Goes on from an `earlier` snapshot, whose listings may be lost.
    pub fn adopt(&mut self, earlier: Snapshot) {
        let entries = || earlier.entries.iter();
        let folders = entries().filter(|(_, entry)| is_folder(entry.kind.node()));
        let linked = earlier
            .iter()
            .filter(|(path, entry)| is_linked(path, entry));
        self.bytes = entries().map(|(_, entry)| size_of(entry)).sum();
        self.bulk = entries().filter(|(_, it)| it.kind == Kind::Bulk).count();
        self.stale = folders.map(|(path, _)| path.clone()).collect();
        self.linked = linked.map(|(path, _)| path.to_owned()).collect();
        self.snapshot = earlier;
    }

    /// The absolute paths of the files whose stamps no longer vouch for them.
    pub fn outdated_files(&self) -> io::Result<Vec<PathBuf>> {
        let host = Tree::open(&self.folder)?;
        let is_file = |(_, entry): &(_, &Entry)| entry.kind.hash().is_some();
        let files = Vec::from_iter(self.snapshot.iter().filter(is_file));
        // Neighbours share the look-up of their folder.
        let runs = files.chunk_by(|(one, _), (other, _)| one.parent() == other.parent());
        let mut runs = Vec::from_iter(runs.map(|run| (run, Vec::new())));
        Progress::default().for_each(&mut runs, |(run, outdated)| {
            let folder = run[0].0.parent().and_then(|path| host.folder(path).ok());
            for (path, entry) in *run {
                let stat = folder
                    .as_ref()
                    .zip(path.file_name())
                    .and_then(|(it, name)| it.stat_entry(name).ok());
                if !entry.is_settled || stat.is_none_or(|stat| stat.stamp != entry.stamp) {
                    outdated.push(self.folder.join(path));
                }
            }
            Ok(())
        })?;
        Ok(runs
            .into_iter()
            .flat_map(|(_, outdated)| outdated)
            .collect())
    }

    pub fn is_in_bulk(&self, absolute: &Path) -> bool {
        let inner = absolute.strip_prefix(&self.folder);
        inner.is_ok_and(|path| self.start_for(path) != path)
    }

    /// Where a walk must start to take in a change at `path`: in a folder that it has listed.
    pub fn start_for<'p>(&self, path: &'p Path) -> &'p Path {
        let is_listed = |folder| is_folder(self.snapshot.node(folder));
        let mut places = path.ancestors();
        let start = places.find(|place| place.parent().is_none_or(is_listed));
        start.unwrap_or(path)
    }

    /// `sizes` remembers which ignored folders are large.
    pub fn above(
        &mut self,
        start: &Path,
        host: &Tree,
        sizes: &mut HashMap<PathBuf, bool>,
    ) -> Above {
        let Some((parent, entry)) = start
            .parent()
            .and_then(|it| Some((it, self.snapshot.get(it)?)))
        else {
            return Above::TOP;
        };
        let is_ignored = |it: &&Path| {
            self.snapshot
                .get(it)
                .is_some_and(|it| it.role == Role::Ignored)
        };
        let top = parent.ancestors().take_while(is_ignored).last();
        let measure = |top| {
            host.stat(top)
                .is_ok_and(|it| it.is_some_and(|it| is_large(host, top, &it)))
        };
        let grown = top.filter(|top| *sizes.entry(top.into()).or_insert_with(|| measure(top)));
        let above = Above {
            role: entry.role,
            is_repository: self.snapshot.get(&parent.join("HEAD")).is_some(),
            has_grown: grown.is_some(),
        };
        self.to_judge.extend(grown.map(Path::to_owned));
        above
    }

    /// Gives `entries` the hashes that still hold.
    pub fn reuse_hashes(&self, entries: &mut Entries, touched: &BTreeMap<PathBuf, Touch>) {
        for (path, entry) in entries.iter_mut().filter(|(_, entry)| entry.is_unread()) {
            let path = Path::new(path);
            let Some(known) = self.snapshot.get(path) else {
                continue;
            };
            let (old, new) = (known.stamp, entry.stamp);
            // Git touches a pack whenever it finds an object there, and views link to it.
            let is_same_object = is_git_object(path, known)
                && known.kind.hash().is_some()
                && (old.inode, old.size) == (new.inode, new.size);
            let holds = match touched.get(path) {
                Some(Touch::Written) => false,
                Some(Touch::Attributes) => is_same_object,
                _ => known.vouches_for(entry) || (is_same_object && old.modified == new.modified),
            };
            if holds
                && let Kind::Node(Node::File { content, .. }) = &mut entry.kind
                && let Some(hash) = known.kind.hash()
            {
                *content = Content::Sha256(hash);
            }
        }
    }

    pub fn bytes_within(&self, top: &Path) -> u64 {
        self.within(top).map(|(_, entry)| size_of(entry)).sum()
    }

    /// Puts `entries` in the place of all that it has at and beneath `starts`. Returns whether that
    /// has changed what is ignored or left out.
    pub fn replace(&mut self, starts: &[PathBuf], mut entries: Entries) -> bool {
        entries.sort_unstable_by(|(one, _), (other, _)| one.cmp(other));
        let known = starts.iter().flat_map(|start| self.within(start));
        let mut gone = Vec::from_iter(known.map(|(path, _)| path));
        gone.sort();
        let mut found = entries.iter().map(|(path, _)| path).peekable();
        gone.retain(|path| {
            while found.next_if(|new| new < path).is_some() {}
            found.peek() != Some(path)
        });
        let gone = Vec::from_iter(gone.into_iter().cloned());
        for path in gone {
            let old = self.snapshot.entries.remove(&path);
            self.note_change(Path::new(&path), old.as_ref(), None);
        }
        let mut is_judged_anew = false;
        for (path, new) in entries {
            let old = self.snapshot.entries.get_mut(&path);
            let facts = |it: &Entry| (it.role, it.stamp.size, it.has_other_names);
            match old {
                Some(old) if old.kind == new.kind && facts(old) == facts(&new) => *old = new,
                _ => {
                    let old = self.snapshot.entries.insert(path.clone(), new.clone());
                    let verdict = |it: &Entry| (it.role, it.kind.node().is_some());
                    is_judged_anew |= old.as_ref().is_some_and(|it| verdict(it) != verdict(&new));
                    self.note_change(Path::new(&path), old.as_ref(), Some(&new));
                }
            }
        }
        is_judged_anew
    }

    fn note_change(&mut self, path: &Path, old: Option<&Entry>, new: Option<&Entry>) {
        self.bytes = self.bytes + new.map_or(0, size_of) - old.map_or(0, size_of);
        let is_bulk = |entry: Option<&Entry>| entry.is_some_and(|it| it.kind == Kind::Bulk);
        self.bulk = self.bulk + usize::from(is_bulk(new)) - usize::from(is_bulk(old));
        match new.is_some_and(|it| is_linked(path, it)) {
            true => self.linked.insert(path.to_owned()),
            false => self.linked.remove(path),
        };
        for place in path.ancestors().skip(1) {
            self.stale.insert(place.into());
        }
        if old
            .into_iter()
            .chain(new)
            .any(|it| is_folder(it.kind.node()))
        {
            self.stale.insert(path.into());
        }
        let parent = path.parent().unwrap_or(path);
        let is_in_git = old.or(new).is_some_and(|it| it.role == Role::Git);
        if path.ends_with(".gitignore") || (is_git(path) && old.is_some() != new.is_some()) {
            self.to_judge.insert(parent.to_owned());
        } else if is_in_git && path.ends_with("info/exclude") {
            self.to_judge.insert(PathBuf::new());
        } else if is_bulk(new) {
            self.to_judge.insert(path.to_owned());
        }
    }

    /// The outermost paths that git ignores. A new index may track one of them.
    pub fn ignored_tops(&self) -> impl Iterator<Item = PathBuf> {
        let role = |path: &Path| self.snapshot.get(path).map(|entry| entry.role);
        let ignored = self
            .snapshot
            .iter()
            .filter(|(_, entry)| entry.role == Role::Ignored);
        let tops =
            ignored.filter(move |(path, _)| path.parent().and_then(role) == Some(Role::Plain));
        tops.map(|(path, _)| path.to_owned())
    }

    /// Stores the listings that have changed.
    pub fn store(&mut self, objects: &Objects) -> io::Result<Item> {
        // From the end, so that each folder comes after those in it.
        while let Some(folder) = self.stale.last().cloned() {
            if is_folder(self.snapshot.node(Path::new(&folder))) {
                let hash = stored::write(objects, &self.children(&folder))?;
                self.listings.insert(folder, hash);
            } else {
                self.listings.remove(&folder);
            }
            self.stale.pop_last();
        }
        let top = self.snapshot.entries.get_key_value(OsStr::new(""));
        let top = top.ok_or(io::ErrorKind::NotFound)?;
        Ok(self.item(top))
    }

    fn item(&self, (path, entry): (&OsString, &Entry)) -> Item {
        let listing = is_folder(entry.kind.node()).then(|| self.listings.get(path));
        Item::of(entry, listing.flatten().copied())
    }

    fn children(&self, folder: &OsStr) -> Vec<(&[u8], Item)> {
        let prefix = prefix_of(Path::new(folder));
        let mut children = Vec::new();
        let mut rest = self
            .snapshot
            .entries
            .range::<OsStr, _>((Excluded(&*prefix), Unbounded));
        while let Some(found @ (path, _)) = rest.next()
            && let Some(name) = path.as_bytes().strip_prefix(prefix.as_bytes())
        {
            let Some(slash) = name.iter().position(|byte| *byte == b'/') else {
                children.push((name, self.item(found)));
                continue;
            };
            // Past all that is in that folder: `0` is the byte after `/`.
            let next = OsString::from_vec([prefix.as_bytes(), &name[..slash], b"0"].concat());
            rest = self
                .snapshot
                .entries
                .range::<OsStr, _>((Included(&*next), Unbounded));
        }
        children
    }

    fn within(&self, top: &Path) -> impl Iterator<Item = (&OsString, &Entry)> + use<'_> {
        let (entries, prefix) = (&self.snapshot.entries, prefix_of(top));
        let inner = entries.range::<OsStr, _>((Excluded(&*prefix), Unbounded));
        let inner =
            inner.take_while(move |(path, _)| path.as_bytes().starts_with(prefix.as_bytes()));
        entries
            .get_key_value(top.as_os_str())
            .into_iter()
            .chain(inner)
    }
}

impl Snapshot {
    /// Has each file be read again whose content is no longer among the `objects`.
    pub(super) fn distrust_lost(&mut self, objects: &Objects) -> io::Result<()> {
        let mut all = Vec::from_iter(self.entries.values_mut());
        Progress::default().for_each(&mut all, |entry| {
            let is_lost = |hash| !objects.has(hash, entry.stamp.size);
            if entry.kind.hash().is_some_and(is_lost) {
                // No file has that stamp.
                entry.stamp.inode = 0;
            }
            Ok(())
        })
    }
}

/// What the paths in `folder` start with.
fn prefix_of(folder: &Path) -> OsString {
    folder.join("").into_os_string()
}

pub fn size_of(entry: &Entry) -> u64 {
    match entry.kind.node() {
        Some(node) if node.is_file() => entry.stamp.size,
        _ => 0,
    }
}

pub fn is_linked(path: &Path, entry: &Entry) -> bool {
    entry.has_other_names && entry.kind.node().is_some() && !is_git_object(path, entry)
}

/// Git never writes one again.
fn is_git_object(path: &Path, entry: &Entry) -> bool {
    entry.role == Role::Git && path.iter().rev().nth(2) == Some("objects".as_ref())
}
