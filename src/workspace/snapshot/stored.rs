//! A snapshot among the objects: each folder is a listing, which names its files and the listings of
//! its folders by their hashes.
//!
//! So a state costs only the listings that have changed, and two states are compared by reading only
//! those. The **root** lists the folders that make up the workspace, by their absolute paths.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use super::{Entry, Hash, Kind, Node, Objects, Role, Snapshot, Stamp, file_clock};

/// An [`Entry`] without what is particular to one inode.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Item {
    pub kind: Kind,
    pub role: Role,
    /// That of a file's content.
    pub size: u64,
    pub listing: Option<Hash>,
}

pub(super) type Listing = BTreeMap<OsString, Item>;

/// What each path was, and what it has become.
pub type Differences = BTreeMap<PathBuf, [Option<Item>; 2]>;

/// One folder of the workspace, as it was. Its paths start there.
pub struct Stored<'a> {
    objects: &'a Objects,
    pub folder: PathBuf,
    top: Item,
    listings: RefCell<HashMap<Hash, Rc<Listing>>>,
}

/// Objects that are needed. The two kinds are apart, since a file can hold the bytes of a listing.
#[derive(Default)]
pub struct Marks {
    listings: HashSet<Hash>,
    files: HashSet<Hash>,
}

impl Item {
    pub(super) fn of(entry: &Entry, listing: Option<Hash>) -> Self {
        Self {
            kind: entry.kind.clone(),
            role: entry.role,
            size: entry.kind.hash().map_or(0, |_| entry.stamp.size),
            listing,
        }
    }

    pub fn node(&self) -> Option<&Node> {
        self.kind.node()
    }
}

impl<'a> Stored<'a> {
    /// The workspace's own folder comes first.
    pub fn all(objects: &'a Objects, root: Hash) -> io::Result<Vec<Self>> {
        let open = |(folder, top): (OsString, Item)| Self {
            objects,
            folder: folder.into(),
            top,
            listings: RefCell::default(),
        };
        Ok(read(objects, root)?.into_iter().map(open).collect())
    }

    pub fn get(&self, path: &Path) -> io::Result<Option<Item>> {
        let (item, is_at_path) = self.nearest(path)?;
        Ok(is_at_path.then_some(item))
    }

    pub fn has(&self, path: &Path) -> io::Result<bool> {
        Ok(self.nearest(path)?.1)
    }

    /// Whether `path` is or lies in something of which it has no content.
    pub fn leaves_out(&self, path: &Path) -> io::Result<bool> {
        Ok(self.nearest(path)?.0.node().is_none())
    }

    /// The last item on the way to `path`, and whether that is the whole way.
    fn nearest(&self, path: &Path) -> io::Result<(Item, bool)> {
        let mut item = self.top.clone();
        for name in path {
            match self.listing(Some(&item))?.get(name) {
                Some(inner) => item = inner.clone(),
                None => return Ok((item, false)),
            }
        }
        Ok((item, true))
    }

    /// `None` if no file is there.
    pub fn content(&self, path: &Path) -> io::Result<Option<Vec<u8>>> {
        let hash = self.get(path)?.and_then(|item| item.kind.hash());
        hash.map(|hash| self.objects.read(hash)).transpose()
    }

    /// The paths of what is directly in `folder`.
    pub fn children(&self, folder: &Path) -> io::Result<Vec<PathBuf>> {
        let listing = self.listing(self.get(folder)?.as_ref())?;
        Ok(listing.keys().map(|name| folder.join(name)).collect())
    }

    /// What is at `top` and beneath it.
    pub fn within(&self, top: &Path) -> io::Result<BTreeMap<PathBuf, Item>> {
        let all = self.compare(top, [None, self.get(top)?])?.into_iter();
        Ok(all
            .filter_map(|(path, [_, it])| Some((path, it?)))
            .collect())
    }

    /// At `top` and beneath it. Where either side leaves a folder out, only that folder is named.
    pub fn differences(&self, later: &Self, top: &Path) -> io::Result<Differences> {
        self.compare(top, [self.get(top)?, later.get(top)?])
    }

    fn compare(&self, top: &Path, items: [Option<Item>; 2]) -> io::Result<Differences> {
        let mut differences = Differences::new();
        let mut pending = vec![(top.to_owned(), items)];
        while let Some((path, [old, new])) = pending.pop() {
            let is_known = [&old, &new]
                .into_iter()
                .flatten()
                .all(|it| it.node().is_some());
            if is_known && old != new {
                let listing = |item: &Option<Item>| match item.as_ref().and_then(|it| it.listing) {
                    Some(hash) => Ok(Listing::from_iter(read(self.objects, hash)?)),
                    None => io::Result::Ok(Listing::new()),
                };
                let (mut olds, mut news) = (listing(&old)?, listing(&new)?);
                for name in BTreeSet::from_iter(olds.keys().chain(news.keys()).cloned()) {
                    let pair = [olds.remove(&name), news.remove(&name)];
                    if pair[0] != pair[1] {
                        pending.push((path.join(name), pair));
                    }
                }
            }
            if old.as_ref().map(|it| &it.kind) != new.as_ref().map(|it| &it.kind) {
                differences.insert(path, [old, new]);
            }
        }
        Ok(differences)
    }

    /// It has no stamps, so its files count as just written.
    pub fn to_snapshot(&self) -> io::Result<Snapshot> {
        let stamp = Stamp {
            modified: file_clock(),
            ..Stamp::default()
        };
        let entry = |(path, item): (PathBuf, Item)| {
            let entry = Entry {
                kind: item.kind,
                role: item.role,
                stamp,
                is_settled: false,
                has_other_names: false,
            };
            (path.into_os_string(), entry)
        };
        Ok(Snapshot {
            entries: self.within(Path::new(""))?.into_iter().map(entry).collect(),
            ..Snapshot::default()
        })
    }

    fn listing(&self, folder: Option<&Item>) -> io::Result<Rc<Listing>> {
        let Some(hash) = folder.and_then(|item| item.listing) else {
            return Ok(Rc::default());
        };
        if let Some(known) = self.listings.borrow().get(&hash) {
            return Ok(Rc::clone(known));
        }
        let listing = Rc::new(Listing::from_iter(read(self.objects, hash)?));
        self.listings.borrow_mut().insert(hash, Rc::clone(&listing));
        Ok(listing)
    }
}

impl Marks {
    /// Adds what the state at `root` needs beyond the `known`, and returns the size of that.
    ///
    /// It runs within a sweep, and so can't open the [`Objects`]. A listing that is lost needs nothing.
    pub fn add(&mut self, objects: &Path, root: Hash, known: &Self) -> u64 {
        let mut bytes = 0;
        let mut pending = vec![root];
        while let Some(hash) = pending.pop() {
            if known.listings.contains(&hash) || !self.listings.insert(hash) {
                continue;
            }
            let stored = std::fs::read(Objects::path_in(objects, hash)).unwrap_or_default();
            bytes += stored.len() as u64;
            for (_, item) in parse(&stored).unwrap_or_default() {
                pending.extend(item.listing);
                let is_new = |hash| !known.files.contains(&hash) && self.files.insert(hash);
                bytes += item.size * u64::from(item.kind.hash().is_some_and(is_new));
            }
        }
        bytes
    }

    pub fn absorb(&mut self, other: Self) {
        self.listings.extend(other.listings);
        self.files.extend(other.files);
    }

    pub fn into_hashes(self) -> impl Iterator<Item = Hash> {
        self.listings.into_iter().chain(self.files)
    }
}

pub(super) fn write(objects: &Objects, items: &[(&[u8], Item)]) -> io::Result<Hash> {
    objects.add_bytes(&postcard::to_stdvec(items).map_err(io::Error::other)?)
}

fn read(objects: &Objects, hash: Hash) -> io::Result<Vec<(OsString, Item)>> {
    parse(&objects.read(hash)?)
}

fn parse(bytes: &[u8]) -> io::Result<Vec<(OsString, Item)>> {
    use std::os::unix::ffi::OsStringExt;

    let items: Vec<(Vec<u8>, Item)> = postcard::from_bytes(bytes).map_err(io::Error::other)?;
    let named = |(name, item)| (OsString::from_vec(name), item);
    Ok(items.into_iter().map(named).collect())
}
