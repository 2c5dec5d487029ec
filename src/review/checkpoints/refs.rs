//! The refs of one git folder in a state, in either of git's formats.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bstr::ByteSlice;
use cordon_policy::git::Reftable;

use crate::workspace::snapshot::Stored;

pub const STASH: &[u8] = b"refs/stash";
pub const REMOTES: &[u8] = b"refs/remotes/";
pub const TABLES: &str = "reftable/tables.list";

#[derive(Default)]
pub struct Refs {
    /// An object's id, or `ref: ` and a name. `HEAD` is among them.
    pub values: BTreeMap<Vec<u8>, Vec<u8>>,
    /// The lines of the stash's log, oldest first.
    pub stash: Vec<Vec<u8>>,
    pub table: Option<Reftable>,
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
