//! The steps that change the refs of one git folder, in either of git's formats.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bstr::ByteSlice;

use super::super::files::Draft;
use super::super::refs::{Refs, TABLES};
use crate::workspace::snapshot::is_folder;

/// What each ref is to become. `None` removes it.
pub type Updates = BTreeMap<Vec<u8>, Option<Vec<u8>>>;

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

fn joined<'a>(lines: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    lines
        .into_iter()
        .flat_map(|line| [line, b"\n"])
        .flatten()
        .copied()
        .collect()
}
