//! Finds the files that a run has moved.
//!
//! A move is shown as one, and both its halves land, even if git ignores one of them. So do the
//! ignored files in a folder that has moved.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::super::manifest::Record;
use super::view::View;
use crate::api::Name;
use crate::workspace::snapshot::{Content, Hash, Node, Objects, Snapshot, is_folder};

/// Only files up to this size are compared line by line.
const MAX_COMPARED_BYTES: u64 = 1 << 20;
/// With more on either side, only files of the same name are compared.
const MAX_COMPARED_FILES: usize = 200;
const MAX_NAMESAKES: usize = 10;

/// A deleted file, or an added one.
#[derive(Clone, Copy)]
struct Half<'a> {
    path: &'a Path,
    node: &'a Node,
    ignored: bool,
}

/// How many bytes of a file each distinct line makes up.
type Lines = HashMap<u64, usize>;

struct Finder<'a> {
    view: &'a View,
    objects: Objects,
    hasher: RandomState,
    /// From each new path to its old one.
    moves: BTreeMap<&'a Path, &'a Path>,
    moved: HashSet<&'a Path>,
}

impl View {
    pub(in crate::review) fn find_moves(&mut self, base: &Snapshot) -> io::Result<()> {
        let halves =
            |pick: fn(&Record) -> [&Option<Node>; 2]| {
                Vec::from_iter(self.manifest.records.iter().filter_map(
                    move |(Name(path), record)| {
                        let [Some(node @ Node::File { .. }), None] = pick(record) else {
                            return None;
                        };
                        Some(Half {
                            path,
                            node,
                            ignored: record.ignored,
                        })
                    },
                ))
            };
        let mut deleted = halves(|record| [&record.base, &record.view]);
        deleted.retain(|half| half.node.hash().is_some());
        if deleted.is_empty() {
            return Ok(());
        }
        let mut added = halves(|record| [&record.view, &record.base]);
        added.sort_by_key(|half| half.ignored);
        let mut finder = Finder {
            view: self,
            objects: self.objects()?,
            hasher: RandomState::new(),
            moves: BTreeMap::new(),
            moved: HashSet::new(),
        };
        finder.pair_equal(&deleted, &added);
        finder.pair_similar(&deleted, &added);
        let carried = finder.carried(base);
        let moves = Vec::from_iter(
            finder
                .moves
                .iter()
                .map(|(new, old)| (new.to_path_buf(), old.to_path_buf(), false)),
        );

        for (new, old, is_carried) in moves.into_iter().chain(carried) {
            for (path, from) in [(&old, None), (&new, Some(Name(old.clone())))] {
                if let Some(record) = self.manifest.records.get_mut(path.as_path()) {
                    record.from = from.filter(|_| record.view.as_ref().is_some_and(Node::is_file));
                    record.is_moved_ignored |= std::mem::take(&mut record.ignored);
                    record.is_carried = is_carried;
                }
            }
        }
        Ok(())
    }
}

impl<'a> Finder<'a> {
    fn pair_equal(&mut self, deleted: &[Half<'a>], added: &[Half<'a>]) {
        let mut by_hash = HashMap::<_, Vec<_>>::new();
        for old in deleted {
            by_hash.entry(old.node.hash()).or_default().push(*old);
        }
        let size = |old: &Half<'_>| {
            Some(
                self.objects
                    .file(old.node.hash()?)
                    .ok()?
                    .metadata()
                    .ok()?
                    .len(),
            )
        };
        let sizes: HashSet<_> = deleted
            .iter()
            .filter(|old| !old.ignored)
            .filter_map(size)
            .collect();
        let hash = |new: &Half<'_>| match new.node {
            Node::File {
                content: Content::Unread { size, .. },
                ..
            } if sizes.contains(size) && *size <= super::stock::MAX_READ_BYTES => Hash::of(
                self.view
                    .content(&self.objects, new.path, new.node)
                    .ok()??,
            )
            .ok(),
            node => node.hash(),
        };
        let hashed: Vec<_> = added
            .iter()
            .filter_map(|new| Some((*new, hash(new)?)))
            .collect();
        let empty = Hash::of(io::empty()).ok();
        // Namesakes first, since many files can have the same content.
        for needs_name in [true, false] {
            for (new, hash) in &hashed {
                let fits = |old: &Half<'_>| match (old.ignored, new.ignored) {
                    _ if needs_name && old.path.file_name() != new.path.file_name() => false,
                    (false, false) => needs_name || Some(*hash) != empty,
                    (true, true) => needs_name && self.has_lost_plain_folder(old.path),
                    _ => Some(*hash) != empty,
                };
                let Some(olds) = by_hash
                    .get_mut(&Some(*hash))
                    .filter(|_| !self.moves.contains_key(new.path))
                else {
                    continue;
                };
                if let Some(position) = olds.iter().position(fits) {
                    let old = olds.remove(position);
                    self.pair(old.path, new.path);
                }
            }
        }
    }

    fn pair_similar(&mut self, deleted: &[Half<'a>], added: &[Half<'a>]) {
        let deleted = Vec::from_iter(
            deleted
                .iter()
                .filter(|old| !old.ignored && !self.moved.contains(old.path)),
        );
        let added = Vec::from_iter(
            added
                .iter()
                .filter(|new| !self.moves.contains_key(new.path)),
        );
        let mut namesakes = HashMap::<Option<&OsStr>, Vec<_>>::new();
        for new in &added {
            namesakes
                .entry(new.path.file_name())
                .or_default()
                .push(*new);
        }
        let plain = Vec::from_iter(added.iter().copied().filter(|new| !new.ignored));
        let is_few = deleted.len().max(plain.len()) <= MAX_COMPARED_FILES;
        let mut read = HashMap::new();
        for old in deleted {
            let same_name = namesakes.get(&old.path.file_name()).into_iter().flatten();
            let free = same_name
                .filter(|new| !self.moves.contains_key(new.path))
                .take(MAX_NAMESAKES);
            let others = plain
                .iter()
                .filter(|new| is_few && !self.moves.contains_key(new.path));
            let candidates = Vec::from_iter(free.chain(others));
            let Some(lines) = candidates.first().and_then(|_| self.lines(old)) else {
                continue;
            };
            let score = |new: &&Half<'a>| {
                let other = read.entry(new.path).or_insert_with(|| self.lines(new));
                Some((percent_shared(&lines, other.as_ref()?), new.path))
            };
            // Of equals, the first wins.
            let best = candidates
                .into_iter()
                .rev()
                .filter_map(score)
                .max_by_key(|(percent, _)| *percent);
            if let Some((50.., new)) = best {
                self.pair(old.path, new);
            }
            if !is_few {
                read.clear();
            }
        }
    }

    /// What is ignored in the folders that have moved, but for bulk: each new path, its old one, and
    /// whether that lay in an ignored folder.
    fn carried(&self, base: &Snapshot) -> Vec<(PathBuf, PathBuf, bool)> {
        let records = &self.view.manifest.records;
        let is_gone = |folder: &Path| {
            records
                .get(folder)
                .is_some_and(|it| is_folder(it.base.as_ref()) && it.view.is_none())
        };
        let mut folders = BTreeSet::new();
        for (new, old) in &self.moves {
            let same = old
                .iter()
                .rev()
                .zip(new.iter().rev())
                .take_while(|(old, new)| old == new)
                .count();
            let above = old.ancestors().zip(new.ancestors()).skip(1).take(same);
            folders.extend(above.filter(|(old, _)| is_gone(old)));
        }
        let mut carried = BTreeMap::new();
        for (old_folder, new_folder) in folders {
            for (old, record) in self.view.manifest.within(old_folder) {
                let new = new_folder.join(old.strip_prefix(old_folder).unwrap_or(old));
                let has_arrived = records
                    .get(new.as_path())
                    .is_some_and(|it| it.base.is_none() && it.view.is_some());
                if record.ignored
                    && base.node(old).is_some()
                    && has_arrived
                    && !self.moved.contains(old)
                {
                    let is_in_ignored = is_folder(record.base.as_ref())
                        || self.view.manifest.ignored_top(old) != old;
                    carried.insert(old, (new, old.to_owned(), is_in_ignored));
                }
            }
        }
        carried.into_values().collect()
    }

    fn pair(&mut self, old: &'a Path, new: &'a Path) {
        self.moves.insert(new, old);
        self.moved.insert(old);
    }

    /// A folder that ignores itself is some tool's own.
    fn has_lost_plain_folder(&self, path: &Path) -> bool {
        let records = &self.view.manifest.records;
        let folder = path.parent().and_then(|parent| records.get(parent));
        let rules = records.get(path.with_file_name(".gitignore").as_path());
        folder.is_some_and(|it| !it.ignored && it.view.is_none())
            && rules.is_none_or(|it| !it.ignored)
    }

    fn lines(&self, half: &Half<'_>) -> Option<Lines> {
        let file = self
            .view
            .content(&self.objects, half.path, half.node)
            .ok()??;
        let mut bytes = Vec::new();
        file.take(MAX_COMPARED_BYTES + 1)
            .read_to_end(&mut bytes)
            .ok()?;
        let mut lines = Lines::new();
        for line in bytes.split_inclusive(|byte| *byte == b'\n') {
            *lines.entry(self.hasher.hash_one(line)).or_default() += line.len();
        }
        (bytes.len() as u64 <= MAX_COMPARED_BYTES).then_some(lines)
    }
}

fn percent_shared(one: &Lines, other: &Lines) -> usize {
    let shared: usize = one
        .iter()
        .filter_map(|(line, bytes)| Some(*bytes.min(other.get(line)?)))
        .sum();
    let size = |lines: &Lines| lines.values().sum::<usize>();
    100 * shared / size(one).max(size(other)).max(1)
}
