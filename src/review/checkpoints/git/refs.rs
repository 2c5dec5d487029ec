//! The refs of one git folder, in either of git's formats: reading them from a state, and the steps
//! that change them.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bstr::ByteSlice;
use cordon_policy::git::Reftable;

use super::super::files::Draft;
use crate::workspace::snapshot::{Stored, is_folder};

pub const STASH: &[u8] = b"refs/stash";
pub const REMOTES: &[u8] = b"refs/remotes/";
const TABLES: &str = "reftable/tables.list";

/// What each ref is to become. `None` removes it.
pub type Updates = BTreeMap<Vec<u8>, Option<Vec<u8>>>;

#[derive(Default)]
pub struct Refs {
    /// An object's id, or `ref: ` and a name. `HEAD` is among them.
    pub values: BTreeMap<Vec<u8>, Vec<u8>>,
    /// The lines of the stash's log, oldest first.
    pub stash: Vec<Vec<u8>>,
    table: Option<Reftable>,
}

impl PartialEq for Refs {
    fn eq(&self, other: &Self) -> bool {
        (&self.values, &self.stash) == (&other.values, &other.stash)
    }
}

impl Refs {
    /// A run may have written anything there. What git could not read counts as absent.
    pub fn read(state: &Stored<'_>, folder: &Path) -> io::Result<Self> {
        let mut refs = Self::default();
        if let Some(list) = state.content(&folder.join(TABLES))? {
            let table =
                |name| state.content(&folder.join("reftable").join(OsStr::from_bytes(name)));
            let tables: io::Result<Option<Vec<_>>> = list.lines().map(table).collect();
            if let Some(table) = tables?.and_then(|tables| Reftable::parse(&tables).ok()) {
                (refs.values, refs.stash) = (table.refs.clone(), table.stash.clone());
                refs.table = Some(table);
            }
        } else if state.content(&folder.join("refs/heads"))?.is_none() {
            refs.read_files(state, folder)?;
        }
        refs.values.retain(|name, _| is_ref_name(name));
        Ok(refs)
    }

    fn read_files(&mut self, state: &Stored<'_>, folder: &Path) -> io::Result<()> {
        let text = |path: &Path| state.content(path).map(Option::unwrap_or_default);
        for line in text(&folder.join("packed-refs"))?.lines() {
            let entry = line.split_once_str(" ");
            self.values
                .extend(entry.map(|(id, name)| (name.to_vec(), id.to_vec())));
        }
        let loose = state.within(&folder.join("refs"))?.into_keys();
        for path in loose.chain([folder.join("HEAD")]) {
            if let (Some(value), Ok(name)) = (state.content(&path)?, path.strip_prefix(folder)) {
                let name = name.as_os_str().as_bytes().to_vec();
                self.values.insert(name, value.trim_ascii_end().to_vec());
            }
        }
        self.stash = text(&folder.join("logs/refs/stash"))?
            .lines()
            .map(<[u8]>::to_vec)
            .collect();
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    /// The branch that `HEAD` is on.
    pub fn branch(&self) -> Option<&[u8]> {
        self.values.get(&b"HEAD"[..])?.strip_prefix(b"ref: ")
    }
}

/// Each with what has become of it. Those that an undo never moves are left out.
pub fn changed_refs(states: [&Stored<'_>; 2], folder: &Path) -> io::Result<Vec<String>> {
    let (before, after) = (
        Refs::read(states[0], folder)?,
        Refs::read(states[1], folder)?,
    );
    let describe = |name: &Vec<u8>| {
        let change = match (before.values.get(name), after.values.get(name)) {
            _ if name.starts_with(REMOTES) || name.starts_with(b"refs/cordon/") => return None,
            (None, _) => "added",
            (_, None) => "deleted",
            (old, new) if old != new || (name == STASH && before.stash != after.stash) => "moved",
            _ => return None,
        };
        Some(format!("{} {change}", name.as_bstr()))
    };
    let names = BTreeSet::from_iter(before.values.keys().chain(after.values.keys()));
    Ok(names.into_iter().filter_map(describe).collect())
}

impl Draft<'_> {
    /// `now` is what `folder` has. With `stash`, that becomes the stash's log.
    pub(super) fn update_refs(
        &mut self,
        folder: &Path,
        now: &Refs,
        updates: &Updates,
        stash: Option<&[Vec<u8>]>,
    ) -> io::Result<()> {
        if updates.is_empty() && stash.is_none() {
            return Ok(());
        }
        if let Some(table) = &now.table {
            let (name, bytes) = table.table_for(updates, stash)?;
            let list = self.now.content(&folder.join(TABLES))?.unwrap_or_default();
            self.write(&folder.join("reftable").join(&name), &bytes)?;
            return self.write(
                &folder.join(TABLES),
                &joined(list.lines().chain([name.as_bytes()])),
            );
        }
        for (name, value) in updates {
            let name = OsStr::from_bytes(name);
            let (path, log) = (folder.join(name), folder.join("logs").join(name));
            match value {
                Some(value) => {
                    // Git leaves the folders of the refs that it has removed.
                    for (inner, item) in self.now.within(&path)? {
                        if is_folder(item.node()) {
                            self.revert.step(&inner)?.to = None;
                        }
                    }
                    self.write(&path, &joined([&value[..]]))?;
                }
                None => [path, log]
                    .iter()
                    .try_for_each(|file| self.remove_file(file))?,
            }
        }
        self.unpack(&folder.join("packed-refs"), updates)?;
        match stash {
            Some([]) | None => Ok(()),
            Some(lines) => self.write(
                &folder.join("logs/refs/stash"),
                &joined(lines.iter().map(Vec::as_slice)),
            ),
        }
    }

    fn remove_file(&mut self, path: &Path) -> io::Result<()> {
        let step = self.revert.step(path)?;
        step.to.take_if(|node| !is_folder(Some(node)));
        Ok(())
    }

    /// Takes the refs that are to go out of `packed-refs`.
    fn unpack(&mut self, file: &Path, updates: &Updates) -> io::Result<()> {
        let Some(text) = self.now.content(file)? else {
            return Ok(());
        };
        let mut is_kept = true;
        let kept = joined(text.lines().filter(|line| {
            // Such a line belongs to the tag above it.
            if !line.starts_with(b"^") {
                let name = line.split_once_str(" ").map(|(_, name)| name);
                is_kept = name.and_then(|name| updates.get(name)) != Some(&None);
            }
            is_kept
        }));
        match kept == text {
            true => Ok(()),
            false => self.write(file, &kept),
        }
    }
}

/// It becomes a path in the git folder, so it must not lead to a hook or the config.
fn is_ref_name(name: &[u8]) -> bool {
    let is_plain = |part: &[u8]| {
        !part.is_empty()
            && !part.starts_with(b".")
            && !part.ends_with(b".lock")
            && !part.contains(&0)
    };
    name == b"HEAD" || (name.starts_with(b"refs/") && name.split_str("/").all(is_plain))
}

fn joined<'a>(lines: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    lines
        .into_iter()
        .flat_map(|line| [line, b"\n"])
        .flatten()
        .copied()
        .collect()
}
