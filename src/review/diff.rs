//! A view's changes as a patch.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use cordon_policy::git::read_text;
use cordon_policy::redact::Redactor;

use super::listing::LISTED_CHANGES;
use super::patch::{LINK_MODE, MAX_TEXT_BYTES, Patch, Side, as_text};
use super::views::{MAX_READ_BYTES, View, ViewSet};
use crate::api::text::name_for;
use crate::api::{Changes, Context, Result};
use crate::store::remove_tree;
use crate::workspace::snapshot::{Node, Objects, unless_absent};

/// Keeps one part of what is written to it, and fails once that is full.
struct Window {
    to_skip: u64,
    room: usize,
    bytes: Vec<u8>,
}

impl ViewSet {
    /// The list that goes with the diff of `path`, if there is such a diff.
    pub fn changes_for_diff(&self, path: &Path, is_live: bool) -> Result<Changes> {
        self.require_kept()?;
        for (part, inner) in self.split(path) {
            part.manifest
                .require_change(inner)
                .map_err(|it| part.prefix.error(it))?;
        }
        let mut changes = self.changes(path, LISTED_CHANGES);
        changes.notes.extend(
            is_live.then(|| "this is a snapshot: a run is on the view, and may change it".into()),
        );
        changes.notes.extend(self.notes_on_left_out());
        Ok(changes)
    }

    /// Writes the patch for what is at or beneath `path`.
    pub fn write_diff(
        &self,
        path: &Path,
        redactor: Option<&Redactor>,
        mut out: impl Write,
    ) -> io::Result<()> {
        let mut shown = self
            .split(path)
            .into_iter()
            .filter(|(part, inner)| self.is_shown(part, inner));
        shown.try_for_each(|(part, inner)| part.write_diff(inner, redactor, &mut out))
    }

    /// At most `length` bytes of the redacted patch, from `offset` on. While a run `is_live`, the page
    /// at 0 makes a patch that the later ones fit.
    pub fn diff_part(
        &self,
        path: &Path,
        redactor: &Redactor,
        is_live: bool,
        offset: u64,
        length: usize,
    ) -> Result<Vec<u8>> {
        let folder = self.parts[0].folder.join("diffs");
        let saved = folder.join(name_for(path));
        let read = || {
            if offset == 0 && is_live {
                fs::create_dir_all(&folder)?;
                let draft = tempfile::NamedTempFile::new_in(&folder)?;
                self.write_diff(path, Some(redactor), BufWriter::new(&draft))?;
                draft.persist(&saved)?;
            } else if offset == 0 {
                remove_tree(&folder)?;
            }
            let mut window = Window {
                to_skip: offset,
                room: length,
                bytes: Vec::new(),
            };
            let written = match unless_absent(File::open(&saved))? {
                Some(mut file) => {
                    window.to_skip -=
                        file.seek(SeekFrom::Start(offset.min(file.metadata()?.len())))?;
                    io::copy(&mut file, &mut window).map(drop)
                }
                None => self.write_diff(path, Some(redactor), &mut window),
            };
            if window.room > 0 {
                written.map(|()| window.bytes)
            } else {
                Ok(window.bytes)
            }
        };
        read().cannot("make the diff")
    }
}

impl View {
    /// A secret can span lines, so it is the files that are redacted, and not the patch.
    fn write_diff(
        &self,
        path: &Path,
        redactor: Option<&Redactor>,
        out: impl Write,
    ) -> io::Result<()> {
        let config = self
            .manifest
            .repository()
            .and_then(|it| read_text(&it.common.join("config")));
        let uses_sha256 = config
            .is_some_and(|text| String::from_utf8_lossy(&text).contains("objectformat = sha256"));
        let mut patch = Patch {
            out,
            uses_sha256,
            top: self.prefix.0.clone(),
        };
        let objects = self.objects()?;
        let deleted = self
            .manifest
            .differences(path)
            .filter(|(.., to)| to.is_none());
        let deleted: HashMap<_, _> = deleted.map(|(path, from, _)| (path, from)).collect();
        let added = self
            .manifest
            .differences(path)
            .filter(|(_, from, _)| from.is_none());
        let old_path = |new: &Path| {
            Some(self.manifest.records.get(new)?.from.as_ref()?.0.as_path())
                .filter(|old| deleted.contains_key(old))
        };
        let moved: HashMap<_, _> = added
            .filter_map(|(new, ..)| Some((old_path(new)?, new)))
            .collect();

        for (path, from, to) in self
            .manifest
            .differences(path)
            .filter(|(path, ..)| !moved.contains_key(path))
        {
            let old = match old_path(path).filter(|old| moved.get(old) == Some(&path)) {
                Some(old) => (old, deleted[old]),
                None => (path, from),
            };
            let is_same = old
                .1
                .and_then(Node::hash)
                .is_some_and(|hash| to.and_then(Node::hash) == Some(hash));
            let [old, new] =
                [old, (path, to)].map(|(path, node)| self.side(&objects, path, node, is_same));
            let mut sides = [old?, new?];
            redactor.inspect(|redactor| redact(&mut sides, redactor));
            patch.file(sides[0].as_ref(), sides[1].as_ref())?;
        }
        patch.out.flush()
    }

    /// If the content `is_same` on both sides, it is not read.
    fn side<'a>(
        &self,
        objects: &Objects,
        path: &'a Path,
        node: Option<&Node>,
        is_same: bool,
    ) -> io::Result<Option<Side<'a>>> {
        let (mode, bytes) = match node {
            Some(Node::Link { target }) => (LINK_MODE, Ok(target.0.as_os_str().as_bytes().into())),
            Some(node @ Node::File { mode, .. }) => {
                let mode = if mode & 0o100 == 0 {
                    0o100644
                } else {
                    0o100755
                };
                let most = if node.hash().is_some() {
                    MAX_READ_BYTES
                } else {
                    MAX_TEXT_BYTES as u64
                };
                let mut bytes = Vec::new();
                match self.content(objects, path, node)? {
                    _ if is_same => (mode, Ok(bytes)),
                    Some(file) if file.metadata()?.len() <= most => {
                        file.take(most).read_to_end(&mut bytes)?;
                        (mode, Ok(bytes))
                    }
                    _ => (mode, Err("")),
                }
            }
            _ => return Ok(None),
        };
        Ok(Some(Side { path, mode, bytes }))
    }
}

fn redact(sides: &mut [Option<Side<'_>>; 2], redactor: &Redactor) {
    const WITHHELD: &str = " in or around a secret: [REDACTED]";

    let mut has_secret = false;
    for side in sides.iter_mut().flatten() {
        if let Ok(bytes) = &mut side.bytes
            && redactor.finds_any(bytes)
        {
            has_secret = true;
            *bytes = redactor.part(bytes, 0..bytes.len());
        }
    }
    let [old, new] = sides
        .each_ref()
        .map(|side| side.as_ref().and_then(|side| side.bytes.as_ref().ok()));
    // In a binary patch nobody would see the marker, and a change that is not shown would be missed.
    let is_binary = [old, new]
        .into_iter()
        .flatten()
        .any(|bytes| as_text(bytes).is_none());
    if has_secret && (is_binary || old == new) {
        sides
            .iter_mut()
            .flatten()
            .for_each(|side| side.bytes = Err(WITHHELD));
    }
}

impl Write for Window {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let skipped = bytes
            .len()
            .min(self.to_skip.try_into().unwrap_or(usize::MAX));
        let kept = (bytes.len() - skipped).min(self.room);
        self.bytes.extend(&bytes[skipped..skipped + kept]);
        self.to_skip -= skipped as u64;
        self.room -= kept;
        Ok(skipped + kept)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
