//! A view's changes as a patch in git's format. It is always UTF-8: any other content goes as a
//! binary patch.

use std::fs::File;
use std::io::{BufWriter, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

use flate2::Compression;
use flate2::read::ZlibEncoder;
use sha1::{Digest, Sha1};
use sha2::Sha256;
use similar::udiff::UnifiedHunkHeader;
use similar::{Algorithm, ChangeTag};

use super::View;
use super::tree::{Content, Node, Tree};
use crate::wire::name::quoted;
use crate::wire::{Context, Result};

const CONTEXT_LINES: usize = 3;
/// After this long the diff of one file is still right, but no longer the shortest.
const TIMEOUT: Duration = Duration::from_secs(2);
/// Comparing lines takes many times their size in memory.
pub(super) const MAX_TEXT_BYTES: usize = 16 << 20;
const LINK_MODE: u32 = 0o120000;
const BASE85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";

/// A file or link on one side of a change.
struct Side {
    mode: u32,
    /// `None` if it was too costly to keep.
    bytes: Option<Vec<u8>>,
}

struct Patch<W> {
    out: W,
    /// Names an object as the repository does. Git checks a binary patch against those names.
    object_name: fn(&[u8]) -> String,
}

impl View {
    /// The patch for what is at or beneath `path`. It is made once, so that its pages fit together.
    pub fn diff(&self, path: &Path) -> Result<File> {
        self.require_kept()?;
        self.manifest.require_change(path)?;
        let file = self
            .folder
            .join("diffs")
            .join(hex::encode(Sha256::digest(path.as_os_str().as_bytes())));
        let make = || {
            if !file.exists() && self.lock.is_none() {
                let mut own = tempfile::tempfile_in(&self.folder)?;
                self.write_diff(path, BufWriter::new(&own))?;
                return own.rewind().map(|()| own);
            }
            if !file.exists() {
                let temporary = file.with_file_name("draft");
                self.tree("diffs")?;
                let mut out = BufWriter::new(File::create(&temporary)?);
                self.write_diff(path, &mut out)?;
                out.into_inner()?.sync_data()?;
                fs::rename(temporary, &file)?;
            }
            File::open(&file)
        };
        make().cannot(format_args!("make the diff of {}", self.id))
    }

    pub(super) fn write_diff(&self, path: &Path, out: impl Write) -> io::Result<()> {
        let object_name = if self.uses_sha256() {
            object_name::<Sha256>
        } else {
            object_name::<Sha1>
        };
        let mut patch = Patch { out, object_name };
        let upper = self.tree("upper")?;
        for (path, from, to) in self.manifest.differences(path) {
            let old = Side::of(from, |digest| {
                digest
                    .map(|name| self.blob(name))
                    .filter(|blob| blob.exists())
                    .map(fs::read)
            })?;
            // An ignored file that is asked for by name is read now, unless it is large.
            let new = Side::of(to, |digest| {
                let read = |file: File| {
                    let mut bytes = Vec::new();
                    (&file).read_to_end(&mut bytes).map(|_| bytes)
                };
                let is_small = |file: &File| {
                    file.metadata()
                        .is_ok_and(|it| it.len() <= MAX_TEXT_BYTES as u64)
                };
                upper
                    .file(path)
                    .ok()
                    .filter(|file| digest.is_some() || is_small(file))
                    .map(read)
            })?;
            match (&old, &new) {
                (Some(a), Some(b)) if (a.mode == LINK_MODE) != (b.mode == LINK_MODE) => {
                    patch.file(path, old.as_ref(), None)?;
                    patch.file(path, None, new.as_ref())?;
                }
                _ => patch.file(path, old.as_ref(), new.as_ref())?,
            }
        }
        patch.out.flush()
    }

    fn uses_sha256(&self) -> bool {
        let config = |folder: &crate::wire::Name| {
            io::read_to_string(
                Tree::open(&folder.0)?
                    .file(Path::new("config"))?
                    .take(1 << 20),
            )
        };
        self.manifest
            .git_folder
            .iter()
            .flat_map(config)
            .any(|text| text.contains("objectformat = sha256"))
    }
}

impl Side {
    fn of(
        node: Option<&Node>,
        read: impl FnOnce(Option<&str>) -> Option<io::Result<Vec<u8>>>,
    ) -> io::Result<Option<Self>> {
        Ok(match node {
            Some(Node::File { mode, content }) => Some(Self {
                mode: if mode & 0o100 == 0 {
                    0o100644
                } else {
                    0o100755
                },
                bytes: read(if let Content::Sha256(digest) = content {
                    Some(digest)
                } else {
                    None
                })
                .transpose()?,
            }),
            Some(Node::Link { target }) => Some(Self {
                mode: LINK_MODE,
                bytes: Some(target.0.as_os_str().as_bytes().into()),
            }),
            _ => None,
        })
    }
}

impl<W: Write> Patch<W> {
    fn file(&mut self, path: &Path, old: Option<&Side>, new: Option<&Side>) -> io::Result<()> {
        let modes = match (old, new) {
            (None, Some(new)) => format!("new file mode {:o}\n", new.mode),
            (Some(old), None) => format!("deleted file mode {:o}\n", old.mode),
            (Some(old), Some(new)) if old.mode != new.mode => {
                format!("old mode {:o}\nnew mode {:o}\n", old.mode, new.mode)
            }
            _ => String::new(),
        };
        let [before, after] =
            [old, new].map(|side| side.map_or(Some(&[][..]), |side| side.bytes.as_deref()));
        let is_same = before.is_some() && before == after;
        if is_same && modes.is_empty() {
            return Ok(());
        }
        let a = label("a", path);
        let b = label("b", path);
        write!(self.out, "diff --git {a} {b}\n{modes}")?;
        let a = old.map_or("/dev/null", |_| &a);
        let b = new.map_or("/dev/null", |_| &b);
        let (Some(before), Some(after)) = (before, after) else {
            return writeln!(self.out, "Binary files {a} and {b} differ");
        };
        if is_same && old.is_some() && new.is_some() {
            return Ok(());
        }

        let name = |side: Option<&Side>, bytes| match ((self.object_name)(bytes), side) {
            (name, Some(_)) => name,
            (name, None) => "0".repeat(name.len()),
        };
        let kept_mode = new
            .filter(|_| modes.is_empty())
            .map(|side| format!(" {:o}", side.mode))
            .unwrap_or_default();
        writeln!(
            self.out,
            "index {}..{}{kept_mode}",
            name(old, before),
            name(new, after)
        )?;
        match (as_text(before), as_text(after)) {
            _ if is_same => Ok(()),
            (Some(before), Some(after)) => {
                writeln!(self.out, "--- {a}\n+++ {b}")?;
                self.hunks(before, after)
            }
            _ => self.literal(after),
        }
    }

    fn hunks(&mut self, before: &str, after: &str) -> io::Result<()> {
        // For git a lone carriage return ends no line.
        let [old, new] = [before, after].map(|text| text.split_inclusive('\n').collect::<Vec<_>>());
        let edits = similar::capture_diff_slices_deadline(
            Algorithm::Myers,
            &old,
            &new,
            Some(Instant::now() + TIMEOUT),
        );
        for hunk in similar::group_diff_ops(edits, CONTEXT_LINES) {
            writeln!(self.out, "{}", UnifiedHunkHeader::new(&hunk))?;
            for change in hunk.iter().flat_map(|edit| edit.iter_changes(&old, &new)) {
                let (sign, line): (ChangeTag, &str) = (change.tag(), change.value());
                let ending = if line.ends_with('\n') {
                    ""
                } else {
                    "\n\\ No newline at end of file\n"
                };
                write!(self.out, "{sign}{line}{ending}")?;
            }
        }
        Ok(())
    }

    /// The new content, deflated, in lines of base 85 that each begin with a letter for their
    /// length.
    fn literal(&mut self, bytes: &[u8]) -> io::Result<()> {
        writeln!(self.out, "GIT binary patch\nliteral {}", bytes.len())?;
        let mut deflated = ZlibEncoder::new(bytes, Compression::fast());
        let mut chunk = Vec::new();
        while let length @ 1.. = (&mut deflated).take(52).read_to_end(&mut chunk)? {
            let mut line = vec![BASE85[9 + length]];
            chunk.resize(length.next_multiple_of(4), 0);
            for word in chunk.as_chunks().0.iter().copied().map(u32::from_be_bytes) {
                line.extend(
                    (0..5)
                        .rev()
                        .map(|place| BASE85[(word / 85_u32.pow(place) % 85) as usize]),
                );
            }
            line.push(b'\n');
            self.out.write_all(&line)?;
            chunk.clear();
        }
        writeln!(self.out)
    }
}

fn as_text(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes)
        .ok()
        .filter(|text| text.len() <= MAX_TEXT_BYTES && !text.contains('\0'))
}

fn label(side: &str, path: &Path) -> String {
    let path = Path::new(side).join(path);
    let is_plain = |text: &&str| {
        text.bytes()
            .all(|byte| byte.is_ascii_graphic() && !b"\"\\".contains(&byte))
    };
    path.to_str()
        .filter(is_plain)
        .map_or_else(|| quoted(&path), String::from)
}

fn object_name<D: Digest>(bytes: &[u8]) -> String {
    hex::encode(
        D::new_with_prefix(format!("blob {}\0", bytes.len()))
            .chain_update(bytes)
            .finalize(),
    )
}
