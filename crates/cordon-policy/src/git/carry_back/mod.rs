//! Brings the harmless changes from a run's copy of a git config to the host's file.
//!
//! The copy is hostile input. So only the few keys in [`Judge::is_harmless`] are taken, and only
//! with plain values. Git on the host can't be made to run a program by those, or to use another
//! address than before for a remote that it knows.

#[cfg(test)]
mod tests;
mod values;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use cordon_sandbox::open_no_follow;
use rustix::fs::{AtFlags, OFlags};

use self::values::{is_network_address, is_ref_name, is_refspec_of, is_word};
use super::entries::{Entry, Key, rewrite};
use super::repository::is_work_tree_of;
use super::{MAX_TEXT_BYTES, lock, read_text, read_up_to};
use crate::host;
use crate::paths::open_parent;

/// No real command changes more at once. Judging them takes time.
const MAX_CHANGES: usize = 2000;

type Values = BTreeMap<Key, Vec<Vec<u8>>>;

/// How a run's copy differs from the file as it was when the run began.
pub struct Changes {
    before: Values,
    after: Values,
}

/// What became of the keys that have changed.
#[derive(Debug, Default)]
pub struct Carried {
    /// Each with its values now.
    pub kept: Vec<(Key, Vec<Vec<u8>>)>,
    pub dropped: Vec<Key>,
}

impl Changes {
    pub fn between(before: Vec<Entry>, after: Vec<Entry>) -> Self {
        Self {
            before: by_key(before),
            after: by_key(after),
        }
    }

    pub fn keys(&self) -> BTreeSet<&Key> {
        let all = self.before.keys().chain(self.after.keys());
        all.filter(|key| self.before.get(*key) != self.after.get(*key))
            .collect()
    }

    /// Only those of the key with these [parts](Key::parts).
    pub fn of_key(mut self, parts: (&str, &str)) -> Self {
        for values in [&mut self.before, &mut self.after] {
            values.retain(|key, _| key.parts() == parts);
        }
        self
    }

    /// Applies the harmless ones to the file at `path`. `elsewhere` has the keys of the other
    /// config files that hold in this repository.
    pub fn carry_to(&self, path: &Path, elsewhere: &[Key]) -> io::Result<Carried> {
        let folder = path.parent().unwrap_or(path);
        let place = Place { folder, elsewhere };
        // Most changes are not carried, or have been already, and need no lock.
        let host = read_text(path).and_then(|text| Entry::parse_all(&text));
        let judged = self.judge(&host.map_or_else(|| self.before.clone(), by_key), place);
        if judged.kept.is_empty() {
            return Ok(judged);
        }
        let (folder, name) = open_parent(path)?;
        let lock_name = format!("{}.lock", name.display());
        let lock = lock::take(folder.as_fd(), &lock_name)?;
        let file = open_no_follow(&folder, Path::new(name), OFlags::RDWR);
        let carried = file.and_then(|file| self.apply(&file, &lock, place));
        rustix::fs::unlinkat(&folder, lock_name, AtFlags::empty())?;
        carried
    }

    fn apply(&self, file: &File, mut lock: &File, place: Place<'_>) -> io::Result<Carried> {
        let metadata = file.metadata()?;
        if !metadata.is_file() || metadata.size() > MAX_TEXT_BYTES {
            return Err(io::Error::other("it is no plain file of at most 1 MiB"));
        }
        let unusable = || io::Error::other("the host's file can't be parsed");
        let old = read_up_to(file, MAX_TEXT_BYTES)?;
        let carried = self.judge(&by_key(Entry::parse_all(&old).ok_or_else(unusable)?), place);
        let changes: Vec<_> = carried
            .kept
            .iter()
            .map(|(key, values)| (key, values.iter().map(|it| Some(&it[..])).collect()))
            .collect();
        let new = rewrite(&old, &changes).ok_or_else(unusable)?;
        if new.len() as u64 > MAX_TEXT_BYTES {
            return Err(io::Error::other("it would grow past 1 MiB"));
        }

        // After a crash in the write below, the lock file is still there, and has the whole text.
        lock.write_all(&new)?;
        lock.sync_data()?;
        // In place: a rename would detach the mount that covers this file in every other sandbox.
        let overwrite = |text: &[u8]| {
            file.write_all_at(text, 0)?;
            file.set_len(text.len() as u64)?;
            file.sync_data()
        };
        overwrite(&new).inspect_err(|_| drop(overwrite(&old)))?;
        Ok(carried)
    }

    /// `host` is the file as it is now. Where the host has changed a key too, its value stays.
    fn judge(&self, host: &Values, place: Place<'_>) -> Carried {
        let keys = self.keys();
        let known = self.before.keys().chain(host.keys()).chain(place.elsewhere);
        let judge = Judge {
            changes: self,
            host,
            git_folder: place.folder,
            known: known.filter_map(named_section).collect(),
        };
        let mut carried = Carried::default();
        for key in &keys {
            let is_uncontested = host.get(*key) == self.before.get(*key);
            if host.get(*key) == self.after.get(*key) {
                continue;
            } else if keys.len() <= MAX_CHANGES && is_uncontested && judge.is_harmless(key) {
                carried
                    .kept
                    .push(((*key).clone(), values(&self.after, key).to_vec()));
            } else {
                carried.dropped.push((*key).clone());
            }
        }
        carried
    }
}

#[derive(Clone, Copy)]
struct Place<'a> {
    /// The git folder that holds the file.
    folder: &'a Path,
    elsewhere: &'a [Key],
}

struct Judge<'a> {
    git_folder: &'a Path,
    changes: &'a Changes,
    host: &'a Values,
    /// The remotes and submodules that the host has, or had.
    known: BTreeSet<(&'a str, &'a [u8])>,
}

impl Judge<'_> {
    fn is_harmless(&self, key: &Key) -> bool {
        let after = &self.changes.after;
        let new = values(after, key);
        let Some(name) = &key.subsection else {
            // `git mv` of a submodule changes it, and `git rm` removes it.
            if key.parts() == ("core", "worktree") {
                let is_submodules = self
                    .git_folder
                    .ancestors()
                    .skip(1)
                    .any(|above| above.ends_with("modules"));
                return is_submodules
                    && new.iter().all(|top| is_work_tree_of(self.git_folder, top));
            }
            // `git refs migrate` has converted the refs themselves, which git can't read without these.
            if key.parts() == ("extensions", "refstorage") {
                let has_tables = host::is_folder(&self.git_folder.join("reftable"));
                return if has_tables {
                    new == [b"reftable"]
                } else {
                    new.is_empty()
                };
            }
            if key.parts() == ("core", "repositoryformatversion") {
                let format = Key {
                    section: "extensions".into(),
                    ..key.sibling("refstorage")
                };
                return new == [b"1"] && after.contains_key(&format) && self.is_harmless(&format);
            }
            return is_sparse_checkout(key)
                && new
                    .iter()
                    .all(|value| value == b"true" || value == b"false");
        };
        match key.parts() {
            ("remote", "url") => self.is_new_remote(name),
            ("remote", "fetch") => {
                let old = values(self.host, key);
                self.is_remote(name)
                    && !new.is_empty()
                    && new
                        .iter()
                        .all(|spec| old.contains(spec) || is_refspec_of(name, spec))
            }
            ("submodule", "url") => self.is_new_submodule(key),
            ("submodule", "active") => {
                new == [b"true"]
                    && (self.host.contains_key(&key.sibling("url")) || self.is_new_submodule(key))
            }
            // Both or neither, or the branch would follow the wrong remote.
            ("branch", "remote" | "merge") => {
                match (
                    values(after, &key.sibling("remote")),
                    values(after, &key.sibling("merge")),
                ) {
                    ([], []) => true,
                    ([remote], [merge]) => {
                        is_ref_name(name)
                            && self.is_remote(remote)
                            && is_ref_name(merge)
                            && merge.starts_with(b"refs/")
                    }
                    _ => false,
                }
            }
            _ => false,
        }
    }

    /// Whether the host will have a remote of this name.
    fn is_remote(&self, name: &[u8]) -> bool {
        let url = remote_url(name);
        // The host may have made it meanwhile, as another remote than the run's.
        let is_the_same = self.changes.before.contains_key(&url)
            || self.host.get(&url) == self.changes.after.get(&url);
        is_word(name) && (self.is_new_remote(name) || (self.host.contains_key(&url) && is_the_same))
    }

    /// A name with a slash or a colon could stand in for a path or an address that the user types.
    fn is_new_remote(&self, name: &[u8]) -> bool {
        is_word(name) && self.has_new_address(&remote_url(name))
    }

    /// Its name becomes a path beneath `.git/modules`.
    fn is_new_submodule(&self, key: &Key) -> bool {
        let name = key.subsection.as_deref().unwrap_or_default();
        is_ref_name(name) && !name.starts_with(b"/") && self.has_new_address(&key.sibling("url"))
    }

    fn has_new_address(&self, url: &Key) -> bool {
        let [address] = values(&self.changes.after, url) else {
            return false;
        };
        named_section(url).is_some_and(|section| !self.known.contains(&section))
            && str::from_utf8(address).is_ok_and(is_network_address)
    }
}

pub fn is_sparse_checkout(key: &Key) -> bool {
    key.subsection.is_none()
        && matches!(
            key.parts(),
            ("core", "sparsecheckout" | "sparsecheckoutcone")
        )
}

/// The remote or submodule that `key` defines. A submodule's `active` can come before its address.
fn named_section(key: &Key) -> Option<(&str, &[u8])> {
    match key.parts() {
        ("remote", _) | ("submodule", "url") => Some((&key.section, key.subsection.as_deref()?)),
        _ => None,
    }
}

fn remote_url(name: &[u8]) -> Key {
    Key {
        section: "remote".into(),
        subsection: Some(name.to_vec()),
        name: "url".into(),
    }
}

fn by_key(entries: Vec<Entry>) -> Values {
    let mut all = Values::new();
    for Entry { key, value } in entries {
        all.entry(key)
            .or_default()
            .push(value.unwrap_or_else(|| b"true".into()));
    }
    all
}

fn values<'a>(all: &'a Values, key: &Key) -> &'a [Vec<u8>] {
    all.get(key).map_or(&[], Vec::as_slice)
}
